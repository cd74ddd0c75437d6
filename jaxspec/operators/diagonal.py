"""Diagonal matrices."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec.arrays import floating
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sparse.operator import Sparse


class Diagonal(AbstractOperator):
    """The matrix diag(entries).

    Args:
        entries: a vector.

    Example:
        >>> js.operators.Diagonal([1, 2]).to_dense().tolist()
        [[1.0, 0.0], [0.0, 2.0]]
    """

    entries: Array

    def __init__(self, entries: ArrayLike) -> None:
        self.entries = floating(entries)
        if self.entries.ndim != 1:
            raise ValueError(f"Diagonal takes a vector, not shape {self.entries.shape}.")

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.entries), len(self.entries))

    @property
    def dtype(self) -> np.dtype:
        return self.entries.dtype

    def matmat(self, block: Array) -> Array:
        return self.entries[:, None] * block

    def to_sparse(self) -> Sparse:
        return Sparse.from_diagonal(self.entries)

    def diagonal(self) -> Array:
        return self.entries

    def entries_at(self, rows: Array, cols: Array) -> Array:
        return jnp.where(rows == cols, self.entries[rows], 0)

    def radii(self) -> Array:
        return jnp.zeros_like(self.entries.real)

    def squares(self, weights: Array) -> Array:
        return jnp.zeros((), self.real_dtype)
