"""Likelihoods with a linear predictor for each of several parameters."""
