"""Sparse matrices: a pattern that lives on the host, and nonzeros that JAX can trace."""
