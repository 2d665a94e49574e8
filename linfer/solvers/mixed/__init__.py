"""Mixed models: one marginal likelihood over variance components, smoothing parameters and shapes."""
