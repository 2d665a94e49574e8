"""Components of the objective function: links, families, losses and penalties. None accesses the design matrix."""
