"""Formula parsing and construction of design matrices."""
