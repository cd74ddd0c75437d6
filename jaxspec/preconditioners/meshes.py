"""Whether a sparse matrix is that of an ill-conditioned mesh, from cheap signs on the host.

On a mesh, the rows of a derivative sum to zero. What is left of a typical row's sum is a shift, and
a fixed boundary adds about 5 / length² of the diagonal to the least eigenvalue.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse.csgraph
from jax import Array

from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.devices import is_spread
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sparse.operator import Sparse
from jaxspec.operators.sparse.pattern import Pattern, per_pattern
from jaxspec.preconditioners.hierarchy import Hierarchy, coarsened

# Least eigenvalues, as shares of the diagonal. Below the first, a prepared hierarchy may pay. Below
# the second it pays in one call, set-up and all. Below the last, Jacobi's scaling may be refused.
_SMALL, _VERY_SMALL, _NEAR_REFUSAL = 2e-3, 1e-4, 2e-6
# On fewer rows, a call's compilation takes longer than all its products.
_LEAST_ROWS = 10_000
# A front through an expander holds a third of the rows or more, and its coarse levels fill in.
_LEAST_LENGTH = 6
# The sample of rows whose sums are looked at.
_SAMPLE = 1024


def for_many_calls(A: Sparse) -> Hierarchy | None:
    """A new hierarchy for a concrete matrix, if one may pay once it is prepared."""
    values = np.asarray(A.values)
    suits = _typical_sum(A.pattern, values, 0) < _SMALL and _length(A.pattern) >= _LEAST_LENGTH
    return coarsened(A.pattern, values) if suits else None


def for_one_call(A: Sparse, shift: Array | None) -> Hierarchy | None:
    """The pattern's hierarchy, if A + diag(shift) repays it at once.

    Traced values are taken for those last seen on the pattern. A traced shift is taken to be
    large, unless a small one could be refused.
    """
    pattern, is_known = A.pattern, not is_traced(shift)
    values = pattern.seen if is_traced(A) else A.values
    if values is None or A.shape[0] < _LEAST_ROWS or jnp.iscomplexobj(A.values) or is_spread(A):
        return None
    values, limit = np.asarray(values), _VERY_SMALL if is_known else _NEAR_REFUSAL
    amount = np.asarray(shift).real if is_known and shift is not None else 0
    if not (typical := _typical_sum(pattern, values, amount)) < limit:
        return None
    constant = (values.sum(dtype=float) + np.mean(amount) * A.shape[0]) / values[
        pattern.diagonal
    ].sum()
    if (
        _length(pattern) < _LEAST_LENGTH
        or min(constant, typical + 5 / _length(pattern) ** 2) > limit
    ):
        return None
    return _kept(pattern, values)


def _kept(pattern: Pattern, values: np.ndarray) -> Hierarchy | None:
    """One hierarchy for all values that are alike, since each new one is compiled anew."""
    sample = abs(np.random.default_rng(0).choice(values, _SAMPLE))
    sample = np.log(sample / sample.max() + 1e-12)
    if coarsened not in pattern.memo or np.std(sample - pattern.memo[coarsened][0]) > 1:
        pattern.memo[coarsened] = sample, coarsened(pattern, values)
    return pattern.memo[coarsened][1]


def is_nearly_singular(A: AbstractOperator) -> Array:
    """Whether most rows nearly sum to zero, for values that are known only at run time."""
    sums, diagonal = A @ jnp.ones(A.shape[0], A.dtype), A.diagonal()
    return jnp.count_nonzero(abs(sums) < _SMALL * diagonal) > A.shape[0] // 2  # pyright: ignore


def _typical_sum(pattern: Pattern, values: np.ndarray, shift: Any) -> float:
    """The median size of a row's sum over its diagonal entry, or ∞ if an entry is unfit."""
    size = pattern.shape[0]
    if not size or pattern.diagonal.max() == pattern.size:
        return np.inf
    rows = np.random.default_rng(0).integers(size, size=_SAMPLE)
    sums = pattern.to_scipy(values)[rows] @ np.ones(size) + np.broadcast_to(shift, size)[rows]
    diagonal = values[pattern.diagonal[rows]].real
    typical = np.median(abs(sums) / diagonal) if diagonal.min() > 0 else np.inf
    is_fit = (
        typical < _SMALL and np.isfinite(values).all() and values[pattern.diagonal].real.min() > 0
    )
    return float(typical) if is_fit else np.inf


@per_pattern
def _length(pattern: Pattern) -> float:
    """The rows over the widest front of a breadth-first search: about the side of a grid."""
    graph = pattern.to_scipy(np.ones(pattern.size))
    starts = np.unique(scipy.sparse.csgraph.connected_components(graph)[1], return_index=True)[1]
    depths = scipy.sparse.csgraph.dijkstra(graph, indices=starts, unweighted=True, min_only=True)
    return pattern.shape[0] / np.unique(depths, return_counts=True)[1].max()
