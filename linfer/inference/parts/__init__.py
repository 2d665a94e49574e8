"""Inference for models whose distribution has several linear predictors."""
