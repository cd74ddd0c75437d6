"""Sparse inverse Cholesky factors: each row is whitened given a few earlier rows (Vecchia, 1988).

The factor is triangular in some order of the rows, so its determinant is known exactly whatever
rounding does to its entries.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.arrays import matmul, rows_at
from jaxspec.operators.algebra import Wrapper
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sparse.pattern import Pattern, take, union
from jaxspec.preconditioners.congruence import unless_cancelled, whitened_trace
from jaxspec.preconditioners.diagonal import unit_scaling

# Up to this many terms stay in a CPU's cache, so a product needs no loop over the slots.
_MOST_TERMS = 2**18
# The entries among the rows of windows that are looked up at once.
_MOST_ENTRIES = 2**23


def knows_entries(A: AbstractOperator) -> bool:
    """Whether A has `entries_at`."""
    first = jnp.zeros(1, int)
    return eqx.filter_eval_shape(lambda A: A.entries_at(first, first), A) is not None


def look_up(operator: AbstractOperator, rows: Array, cols: Array) -> Array:
    """`entries_at`, for an operator that must know them."""
    entries = operator.entries_at(rows, cols)
    if entries is None:
        raise TypeError(f"This preconditioner needs entries, which {operator} cannot look up.")
    return entries


def whitening_rows(covariance: Array, present: Array, count: int) -> Array:
    """The last rows of L⁻¹ for LLᴴ = covariance, or of Jacobi's scaling if there is no such L."""
    identity = np.eye(len(covariance), dtype=covariance.dtype)
    covariance = jnp.where(present[:, None] & present[None, :], covariance, identity)
    root = jax.lax.linalg.cholesky(covariance, symmetrize_input=False)
    rows = jax.lax.linalg.triangular_solve(root, identity[-count:], lower=True)
    return jnp.where(
        jnp.isfinite(rows[-1, -1]), rows, identity[-count:] * unit_scaling(covariance[-count:])
    )


def inverse_order(order: Array) -> Array:
    """The place of each row in `order`."""
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


def on_pattern(A: AbstractOperator, pattern: Pattern) -> Array | None:
    """The entries of A at the places of `pattern`, if it is sparse and has no others."""
    if (matrix := A.to_sparse()) is None or matrix.pattern == pattern:
        return matrix and matrix.values
    joint, _, places = union(pattern, matrix.pattern)
    return take(matrix.values, places) if joint == pattern else None


class SparseFactor(Wrapper):
    """A constant W for a sparse matrix, with the entries of WᴴW on that matrix's pattern."""

    gram: Array
    """Transposed, so that tr W A Wᴴ = Σ gram_ij a_ij."""
    source: Pattern = eqx.field(static=True)

    @property
    def column_norms(self) -> Array:
        """The square roots of the diagonal of WᴴW."""
        return jnp.sqrt(take(self.gram, self.source.diagonal).real)

    def staged(self) -> AbstractOperator:
        return jax.lax.stop_gradient(self.operator).staged()


@whitened_trace.register
def _(W: SparseFactor, A: AbstractOperator) -> Array | None:
    if (values := on_pattern(A, W.source)) is None:
        return None
    terms = (jax.lax.stop_gradient(W.gram) * values).real
    return unless_cancelled(terms.sum(), abs(terms).sum(), A.shape[0])


class RowSparse(AbstractOperator):
    """A square matrix whose row i holds weights[i] in columns[i], chosen at run time."""

    weights: Array
    columns: Array

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.weights), len(self.weights))

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def matmat(self, block: Array) -> Array:
        def add(total: Array, weights: Array, columns: Array) -> Array:
            return total + jnp.sum(weights[..., None] * rows_at(block, columns), axis=1)

        return self._over_slots(add, block)

    def rmatmat(self, block: Array) -> Array:
        def add(total: Array, weights: Array, columns: Array) -> Array:
            terms = weights.conj()[..., None] * block[:, None]
            return total.at[columns].add(
                terms, mode="promise_in_bounds", wrap_negative_indices=False
            )

        return self._over_slots(add, block)

    def _over_slots(self, add: Callable[[Array, Array, Array], Array], block: Array) -> Array:
        """All the slots of the rows at once if their terms are few, or else one after another."""
        zeros = jnp.zeros(block.shape, jnp.result_type(self.dtype, block))
        if block.size * self.weights.shape[1] <= _MOST_TERMS:
            return add(zeros, self.weights, self.columns)
        slots = self.weights.T[..., None], self.columns.T[..., None]
        return jax.lax.scan(lambda total, slot: (add(total, *slot), None), zeros, slots)[0]


@whitened_trace.register
def _(W: RowSparse, A: AbstractOperator) -> Array | None:
    return windowed_trace(W.weights[:, None], W.columns, A) if knows_entries(A) else None


def windowed_trace(weights: Array, windows: Array, A: AbstractOperator) -> Array:
    """Σ_k tr w_k A[window_k, window_k] w_kᴴ, where each w_k holds some rows of a factor."""

    @jax.checkpoint
    def part(chunk: tuple[Array, Array]) -> Array:
        rows, window = chunk
        entries = look_up(A, window[:, :, None], window[:, None, :])
        return jnp.sum(matmul(rows, entries) * rows.conj()).real

    count = -(-windows.size * windows.shape[1] // _MOST_ENTRIES)

    def chunks(array: Array) -> Array:
        padding = [(0, -len(array) % count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(count, -1, *array.shape[1:])

    return jax.lax.map(part, (chunks(jax.lax.stop_gradient(weights)), chunks(windows))).sum()
