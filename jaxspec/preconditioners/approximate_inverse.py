"""The factored sparse approximate inverse of Kolotilina and Yeremin (1993).

Row i of G is the last row of L⁻¹, where LLᴴ is A restricted to a few earlier rows and then i.
G A Gᴴ then has a unit diagonal, and G is triangular, so its determinant is known exactly.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.core import Tracer

from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.sandwich import Sandwich
from jaxspec.operators.sparse import couplings
from jaxspec.operators.sparse.coloring import descend
from jaxspec.operators.sparse.operator import Sparse
from jaxspec.operators.sparse.pattern import Pattern, per_pattern, take
from jaxspec.preconditioners.congruence import congruence
from jaxspec.preconditioners.whitening import SparseFactor, look_up, whitening_rows
from jaxspec.preconditioners.windows import strongest, windowed

_WIDEST_ROW = 32
# The entries of the small systems that are held at once.
_CHUNK_ENTRIES = 2**18
# The multiplications allowed on the host, a few seconds' worth, for the pattern and the colors.
_PATTERN_WORK = 100_000_000
_COLORING_WORK = 500_000_000


class _Plan(NamedTuple):
    """G's `pattern`, each row's `windows` of columns, and where each nonzero is among those.

    A window starts with −1 for padding and ends with the row itself.
    """

    pattern: Pattern
    windows: np.ndarray
    positions: np.ndarray


def inverse_factor(operator: AbstractOperator, pattern: Pattern) -> Preconditioner | None:
    """G for an operator with this pattern off its diagonal, or None if it is diagonal."""
    if _plan(pattern).pattern.size == pattern.shape[0]:
        return None
    return _inverse_factor(operator, pattern)


@functools.partial(jax.jit, static_argnums=1)
def _inverse_factor(operator: AbstractOperator, pattern: Pattern) -> Preconditioner:
    plan, matrix = _plan(pattern), jax.lax.stop_gradient(operator).to_sparse()
    (size, width), count = plan.windows.shape, matrix.pattern.size

    # Looking entries up is most of the cost, and Cholesky's factorization reads only one triangle.
    below, beside = np.tril_indices(width)
    triangle = np.zeros((width, width), np.int32)
    triangle[below, beside] = np.arange(len(below))

    def whiten(gram: Array, windows: Array) -> tuple[Array, Array]:
        rows = jnp.maximum(windows, 0)
        places = matrix.places(rows[:, below], rows[:, beside])
        lower = take(matrix.values, places)
        weights = jax.vmap(whitening_rows, (0, 0, None))(lower[:, triangle], windows >= 0, 1)[:, 0]
        weights = jnp.where(windows >= 0, weights, 0)
        terms = weights[:, below] * weights[:, beside].conj()
        return gram.at[places].add(terms, mode="drop"), weights

    # Equal chunks, the last one padded, compile once where `batch_size` would compile twice.
    chunks = -(-size * width**2 // _CHUNK_ENTRIES)
    windows = jnp.pad(jnp.asarray(plan.windows), ((0, -size % chunks), (0, 0)), constant_values=-1)
    gram = jnp.zeros(count, matrix.dtype)
    gram, weights = jax.lax.scan(whiten, gram, windows.reshape(chunks, -1, width))
    weights, half = weights.reshape(-1, width)[:size], matrix.with_values(gram)
    gram = (half + half.H).plus_diagonal(-half.diagonal())
    factor = Sparse((take(weights.ravel(), plan.positions), plan.pattern))
    logdet = -2 * jnp.sum(jnp.log(weights[:, -1].real))
    return Preconditioner(InverseFactor(factor, gram.values, gram.pattern), logdet)


@per_pattern
def _plan(pattern: Pattern) -> _Plan:
    """For each row, the earlier rows within two steps to which the pattern ties it most."""
    size = pattern.shape[0]
    most = min(_WIDEST_ROW, max(8, 2 * pattern.size // max(size, 1)))
    # Hubs come first, so that their many entries are covered by the short rows at the other end.
    hubs = pattern.lengths > 2 * _WIDEST_ROW + pattern.size // max(size, 1)
    rank = np.arange(size) - size * hubs
    ties = couplings.structural(pattern)
    onward = scipy.sparse.diags_array(~hubs * np.float32(0.5), format="csr") @ ties
    if couplings.work(ties, onward).sum() <= _PATTERN_WORK:
        ties = ties + couplings.pruned_product(ties, onward, 4 * _WIDEST_ROW)
    ties = ties.tocoo()
    earlier = rank[ties.col] < rank[ties.row]
    rows, columns, strength = ties.row[earlier], ties.col[earlier], ties.data[earlier]
    nearest_first = strength * (0.4 + 1e-3 / abs(rows - columns))
    windows = strongest(rows, columns, nearest_first, size, most)
    windows = windows[:, -np.sum(windows >= 0, axis=1).max(initial=1) :]
    factor, positions = windowed(windows, size)
    return _Plan(factor, windows, positions)


class InverseFactor(SparseFactor):
    """G, held constant under differentiation."""

    def matmat(self, block: Array) -> Array:
        return jax.lax.stop_gradient(self.operator).matmat(block)

    def rmatmat(self, block: Array) -> Array:
        return jax.lax.stop_gradient(self.operator).rmatmat(block)


class Whitened(Sandwich):
    """G A Gᴴ. Its large entries are where A has none, so it needs colors of its own."""

    def fitted_colors(self, count: int) -> Array | None:
        outer: Any = self.outer
        factor, source = outer.operator, outer.source
        entries = look_up(self.inner, jnp.asarray(source.rows), jnp.asarray(source.columns))
        if entries is None or isinstance(entries + factor.values[0], Tracer):
            return self.colors(count)
        matrix = source.to_scipy(np.where(source.rows == source.columns, 0, entries))
        matrix = matrix + scipy.sparse.diags_array(np.asarray(self.inner.diagonal()))
        product = factor = factor.pattern.to_scipy(np.asarray(factor.values))
        for right in (matrix, factor.conj().T.tocsr()):
            if couplings.work(product, right).sum() > _COLORING_WORK:
                return self.inner.fitted_colors(count)
            product = couplings.pruned_product(product, right, 3 * _WIDEST_ROW)
        product.data = np.fmin(abs(product.data), 1).astype(np.float32)
        return jnp.asarray(descend(product, count))


congruence.register(InverseFactor, Whitened)
