"""Public model constructors, which validate options and connect formulas, solvers and results."""
