"""Alternatives to the model-based covariance: sandwich, bootstrap and quantile regression estimators."""
