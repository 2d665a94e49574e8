"""Models with absorbed effects: each step is a weighted least squares fit of the within design."""
