"""Smooth terms: bases and their penalties."""
