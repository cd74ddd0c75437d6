"""A matrix stored entry by entry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax.devices import placed
from jaxspec.arrays import adjoint_matmul, floating, matmul
from jaxspec.operators.base import AbstractOperator


class AbstractDense(AbstractOperator):
    """A matrix whose every product is a pass over all its entries."""

    @property
    def is_dense(self) -> bool:
        return True


class Dense(AbstractDense):
    """A two-dimensional array.

    Args:
        matrix: any array of numbers. Integers and half precision become float32 or wider.

    Example:
        >>> (js.operators.Dense([[2, 1], [1, 2]]) @ jnp.ones(2)).tolist()
        [3.0, 3.0]
    """

    matrix: Array

    def __init__(self, matrix: ArrayLike) -> None:
        self.matrix = floating(matrix)
        if self.matrix.ndim != 2:
            raise ValueError(
                f"A matrix has two axes, but this array has shape {self.matrix.shape}. "
                "Use jax.vmap for a batch of matrices, or Diagonal for a diagonal."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return (self.matrix.shape[0], self.matrix.shape[1])

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    def matmat(self, block: Array) -> Array:
        return matmul(self.matrix, block)

    def rmatmat(self, block: Array) -> Array:
        return adjoint_matmul(self.matrix, block)

    def to_dense(self) -> Array:
        return self.matrix

    def diagonal(self) -> Array:
        return jnp.diagonal(self.matrix)

    def entries_at(self, rows: Array, cols: Array) -> Array:
        return self.matrix[rows, cols]

    def radii(self) -> Array:
        return jnp.sum(abs(self._off_diagonal()), axis=1)

    def squares(self, weights: Array) -> Array:
        entries = self._off_diagonal()
        return jnp.sum(((weights[:, None] * entries) * (entries.conj() * weights[None, :])).real)

    def column_squares(self, weights: Array) -> Array:
        return jnp.sum(weights[:, None] * (self.matrix * self.matrix.conj()).real, axis=0)

    def sharded(self, axis: str) -> Dense:
        return Dense(placed(self.matrix, axis))

    def symmetrized(self) -> Dense:
        return Dense(_hermitian(self.matrix))

    def _off_diagonal(self) -> Array:
        return jnp.where(jnp.eye(*self.shape, dtype=bool), 0, self.matrix)


@jax.custom_jvp
def _hermitian(matrix: Array) -> Array:
    return matrix


@_hermitian.defjvp
def _hermitian_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _hermitian(*primals), (tangents[0] + tangents[0].T.conj()) / 2
