"""Sparse matrices: a pattern that lives on the host, and nonzeros that JAX can trace."""

from jaxspec.operators.sparse.formats import from_jax_sparse, is_jax_sparse
from jaxspec.operators.sparse.operator import Sparse

__all__ = ["Sparse", "from_jax_sparse", "is_jax_sparse"]
