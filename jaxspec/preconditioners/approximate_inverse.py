"""The factored sparse approximate inverse of Kolotilina and Yeremin (1993).

Row i of G is the last row of L⁻¹, where LLᴴ is A restricted to a few earlier rows and then i.
G A Gᴴ then has a unit diagonal, and G is triangular, so its determinant is known exactly.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.core import Tracer

from jaxspec.operators.algebra import Wrapper
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.sandwich import Sandwich
from jaxspec.operators.sparse import couplings
from jaxspec.operators.sparse.coloring import descend
from jaxspec.operators.sparse.operator import Sparse
from jaxspec.operators.sparse.pattern import Pattern, per_pattern, take
from jaxspec.preconditioners.congruence import congruence
from jaxspec.preconditioners.whitening import look_up, whitening_rows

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
    plan = _plan(pattern)
    size, width = plan.windows.shape

    # Looking entries up is most of the cost, and Cholesky's factorization reads only one triangle.
    below, beside = np.tril_indices(width)
    places = np.zeros((width, width), np.int32)
    places[below, beside] = np.arange(len(below))

    def whiten(window: Array) -> Array:
        rows = jnp.maximum(window, 0)
        lower = look_up(operator, rows[below], rows[beside])
        return whitening_rows(lower[places], window >= 0, 1)[0]

    # Equal chunks, the last one padded, compile once where `batch_size` would compile twice.
    chunks = -(-size * width**2 // _CHUNK_ENTRIES)
    windows = jnp.pad(jnp.asarray(plan.windows), ((0, -size % chunks), (0, 0)))
    weights = jax.lax.map(jax.vmap(whiten), windows.reshape(chunks, -1, width))
    weights = jax.lax.stop_gradient(weights).reshape(-1, width)[:size]
    factor = Sparse((take(weights.ravel(), plan.positions), plan.pattern))
    logdet = -2 * jnp.sum(jnp.log(weights[:, -1].real))
    return Preconditioner(InverseFactor(factor, pattern), logdet)


@per_pattern
def _plan(pattern: Pattern) -> _Plan:
    """For each row, the earlier rows within two steps to which the pattern ties it most."""
    size = pattern.shape[0]
    most = min(_WIDEST_ROW, max(8, 2 * pattern.size // max(size, 1))) - 1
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
    # One key sorts by row, then by strength, which is below 2, and then by nearness.
    order = np.argsort(rows - strength * (0.4 + 1e-3 / abs(rows - columns)), kind="stable")
    rows, columns = rows[order], columns[order]
    places = np.arange(len(rows)) - np.searchsorted(rows, np.arange(size))[rows]
    kept = places < most
    windows = np.full((size, places[kept].max(initial=-1) + 2), -1, np.int32)
    windows[rows[kept], -2 - places[kept]] = columns[kept]
    windows[:, -1] = np.arange(size)
    positions = np.flatnonzero(windows >= 0)
    indptr = np.pad(np.cumsum(np.sum(windows >= 0, axis=1)), (1, 0))
    factor: Any = scipy.sparse.csr_array(
        (positions, windows.flat[positions], indptr), pattern.shape
    )
    factor.sort_indices()
    return _Plan(Pattern.of(pattern.shape, factor.indptr, factor.indices), windows, factor.data)


class InverseFactor(Wrapper):
    """G, held constant under differentiation, and the pattern of the matrix that it whitens."""

    source: Pattern = eqx.field(static=True)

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
