"""Matrices with a small block for each level of some grouping factors, and their factorisations."""
