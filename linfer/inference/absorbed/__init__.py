"""Inference for models with absorbed effects."""
