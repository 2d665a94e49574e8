"""The marginal likelihood, which selects variance components, smoothing parameters and shapes, and its optimiser."""
