"""Sparse inverse Cholesky factors: each row is whitened given a few earlier rows (Vecchia, 1988).

The factor is triangular in some order of the rows, so its determinant is known exactly whatever
rounding does to its entries.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.arrays import matmul
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.preconditioners import (
    log_product,
    scalings,
)


def banded(operator: AbstractOperator, positions: Array) -> Preconditioner:
    """Whitens each block of consecutive rows, in the order of `positions`, given the block before.

    Gaps, repeats and a varying diagonal cost nothing. The work is linear in the size.
    """
    size = len(positions)
    width = min(size, 32)
    order = jnp.argsort(positions)
    places = width * jnp.arange(-1, -(-size // width) - 1)[:, None] + jnp.arange(2 * width)[None, :]

    def whiten(window: Array) -> Array:
        rows = order[jnp.clip(window, 0, size - 1)]
        covariance = look_up(operator, rows[:, None], rows[None, :])
        return whitening_rows(covariance, (window >= 0) & (window < size), width)

    weights = jax.lax.map(whiten, places, batch_size=64)
    pivots = jnp.diagonal(weights, width, 1, 2).real
    return Preconditioner(BlockBidiagonal(weights, order), -2 * log_product(pivots.ravel()[:size]))


def look_up(operator: AbstractOperator, rows: Array, cols: Array) -> Array:
    """`entries_at`, for an operator that must know them."""
    entries = operator.entries_at(rows, cols)
    if entries is None:
        raise TypeError(f"This preconditioner needs entries, which {operator} cannot look up.")
    return entries


def whitening_rows(covariance: Array, present: Array, count: int) -> Array:
    """The last rows of L⁻¹ for LLᴴ = covariance, or of Jacobi's scaling if there is no such L."""
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    covariance = jnp.where(present[:, None] & present[None, :], covariance, identity)
    root = jax.lax.linalg.cholesky(covariance, symmetrize_input=False)
    rows = jax.lax.linalg.triangular_solve(root, identity[-count:], lower=True)
    scaling = scalings(jnp.diagonal(covariance))[0]
    return jnp.where(jnp.isfinite(rows).all(), rows, identity[-count:] * scaling[None, :])


def inverse_order(order: Array) -> Array:
    """The place of each row in `order`."""
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


class RowSparse(AbstractOperator):
    """A square matrix whose row i holds weights[:, i] in columns[:, i], chosen at run time."""

    weights: Array
    columns: Array

    @property
    def shape(self) -> tuple[int, int]:
        return (self.weights.shape[1], self.weights.shape[1])

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def matmat(self, block: Array) -> Array:
        def add(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
            return total + term[0][:, None] * block[term[1]], None

        zeros = jnp.zeros(block.shape, jnp.result_type(self.dtype, block))
        return jax.lax.scan(add, zeros, (self.weights, self.columns))[0]


class BlockBidiagonal(AbstractOperator):
    """With rows and columns taken in `order`, block k is weights[k] times blocks k − 1 and k."""

    weights: Array
    adjoint_weights: Array
    """For blocks k and k + 1. XLA is four times slower with weights that it must transpose."""
    order: Array

    def __init__(self, weights: Array, order: Array) -> None:
        before, own = jnp.split(jax.lax.stop_gradient(weights), 2, axis=2)
        after = jnp.pad(before[1:], ((0, 1), (0, 0), (0, 0)))
        self.adjoint_weights = jnp.concatenate([own, after], axis=1).mT.conj()
        self.weights, self.order = weights, order

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.order), len(self.order))

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def matmat(self, block: Array) -> Array:
        return self._product(self.weights, block, 1)

    def rmatmat(self, block: Array) -> Array:
        return self._product(self.adjoint_weights, block, 0)

    def _product(self, weights: Array, block: Array, lag: int) -> Array:
        count, width, _ = weights.shape
        padding = lag * width, (count + 1 - lag) * width - len(block)
        blocks = jnp.pad(block[self.order], (padding, (0, 0))).reshape(
            count + 1, width, block.shape[1]
        )
        windows = jnp.concatenate([blocks[:-1], blocks[1:]], axis=1)
        image = matmul(jax.lax.stop_gradient(weights), windows)
        return jax.lax.collapse(image, 0, 2)[inverse_order(self.order)]
