"""Sparse inverse Cholesky factors: each row is whitened given a few earlier rows (Vecchia, 1988).

The factor is triangular in some order of the rows, so its determinant is known exactly whatever
rounding does to its entries.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.operators.base import AbstractOperator
from jaxspec.preconditioners.diagonal import scalings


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
