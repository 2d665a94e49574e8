"""Step solvers: each minimises a penalised quadratic approximation, for one iteration of IRLS."""
