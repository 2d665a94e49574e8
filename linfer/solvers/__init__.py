"""Solvers that compute estimates from a dataset and a loss."""
