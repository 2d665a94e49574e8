"""Data frame adapters, typed columns, and chunked or partitioned row access for the solvers."""
