"""Projection on the dummies of absorbed effects, which are never formed as a matrix."""
