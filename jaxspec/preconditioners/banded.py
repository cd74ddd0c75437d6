"""A block bidiagonal inverse factor, for rows that have places on a line."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.arrays import matmul
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.preconditioners.congruence import unless_cancelled, whitened_trace
from jaxspec.preconditioners.diagonal import log_product
from jaxspec.preconditioners.whitening import (
    inverse_order,
    knows_entries,
    look_up,
    whitening_rows,
    windowed_trace,
)


@eqx.filter_jit
def banded(operator: AbstractOperator, positions: Array) -> Preconditioner:
    """Whitens each block of consecutive rows, in the order of `positions`, given the block before.

    Gaps, repeats and a varying diagonal cost nothing. The work is linear in the size.

    Args:
        operator: a positive definite operator that has `entries_at`.
        positions: a number for each row.

    Returns:
        The preconditioner, which is exact up to 64 rows.

    Example:
        >>> A = js.operators.Toeplitz([2, 1])
        >>> print(f"{js.operators.banded(A, A.positions()).logdet:.3f}")
        1.099
    """
    size = len(positions)
    width = min(size, 32)
    order = jnp.argsort(positions)

    def whiten(window: Array) -> Array:
        rows = order[jnp.clip(window, 0, size - 1)]
        covariance = look_up(operator, rows[:, None], rows[None, :])
        return whitening_rows(covariance, (window >= 0) & (window < size), width)

    weights = jax.lax.map(whiten, _places(size, width), batch_size=64)
    pivots = jnp.diagonal(weights, width, 1, 2).real
    return Preconditioner(BlockBidiagonal(weights, order), -2 * log_product(pivots.ravel()[:size]))


def _places(size: int, width: int) -> Array:
    """The places on the line of each block and of the one before it. Some lie past its ends."""
    return width * jnp.arange(-1, -(-size // width) - 1)[:, None] + jnp.arange(2 * width)[None, :]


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


@whitened_trace.register
def _(W: BlockBidiagonal, A: AbstractOperator) -> Array | None:
    if not knows_entries(A):
        return None
    size, (count, width, _) = len(W.order), W.weights.shape
    places = _places(size, width)
    is_row = (jnp.arange(count * width) < size).reshape(count, width, 1)
    weights = jnp.where(is_row & ((places >= 0) & (places < size))[:, None], W.weights, 0)
    windows = W.order[jnp.clip(places, 0, size - 1)]
    sizes = jnp.sum(abs(weights) ** 2 * abs(look_up(A, windows, windows))[:, None])
    return unless_cancelled(windowed_trace(weights, windows, A), width * sizes, size)
