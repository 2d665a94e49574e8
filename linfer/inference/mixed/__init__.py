"""Inference that is particular to mixed models."""
