"""Inference from a fitted model: covariances, tests, intervals, marginal effects and influence."""
