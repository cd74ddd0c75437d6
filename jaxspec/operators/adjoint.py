"""Transposes. A Hermitian matrix is its own adjoint, so they know all that it knows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.operators.algebra import Annotated
from jaxspec.operators.base import AbstractOperator, Preconditioner


class Adjoint(Annotated):
    """The conjugate transpose, which `A.H` gives.

    Example:
        >>> A = js.operators.Dense([[1.0, 2.0], [3.0, 4.0]])
        >>> A.H.to_dense().tolist()
        [[1.0, 3.0], [2.0, 4.0]]
    """

    @property
    def shape(self) -> tuple[int, int]:
        return (self.operator.shape[1], self.operator.shape[0])

    @property
    def H(self) -> AbstractOperator:
        return self.operator

    def matmat(self, block: Array) -> Array:
        return self.operator.rmatmat(block)

    def rmatmat(self, block: Array) -> Array:
        return self.operator.matmat(block)

    def to_dense(self) -> Array:
        return self.operator.to_dense().T.conj()

    def to_sparse(self) -> Any:
        sparse = self.operator.to_sparse()
        return sparse and sparse.H

    def diagonal(self) -> Array | None:
        return _conjugated(self.operator.diagonal())

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        return _conjugated(self.operator.entries_at(cols, rows))

    def column_squares(self, weights: Array) -> Array | None:
        # The wrapped operator's sums are linear in their weights, and these are the transposed map.
        ones = jnp.ones(self.shape[1], self.real_dtype)
        squares, transpose = jax.vjp(self.operator.column_squares, ones)
        return None if squares is None else transpose(weights.astype(squares.dtype))[0]


class Conjugate(Annotated):
    """The entrywise complex conjugate. `A.T` is that of `A.H`.

    Example:
        >>> js.operators.Dense([[1 + 2j]]).H.T.to_dense().tolist()
        [[(1-2j)]]
    """

    def matmat(self, block: Array) -> Array:
        return self.operator.matmat(block.conj()).conj()

    def rmatmat(self, block: Array) -> Array:
        return self.operator.rmatmat(block.conj()).conj()

    def to_dense(self) -> Array:
        return self.operator.to_dense().conj()

    def to_sparse(self) -> Any:
        return _conjugated(self.operator.to_sparse())

    def diagonal(self) -> Array | None:
        return _conjugated(self.operator.diagonal())

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        return _conjugated(self.operator.entries_at(rows, cols))

    def preconditioner(self, key: Array, shift: Array | None = None) -> Preconditioner | None:
        found = self.operator.preconditioner(key, shift)
        return found and Preconditioner(Conjugate(found.factor), found.logdet)

    def symmetrized(self) -> Conjugate:
        return Conjugate(self.operator.symmetrized())


def _conjugated[Tree](tree: Tree) -> Tree:
    return jax.tree.map(jnp.conj, tree)
