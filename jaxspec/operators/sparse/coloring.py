"""Colors for probing: rows that are strongly coupled should not share one.

With a probe of random signs on each color, the variance of the estimate of tr f(A) is twice the sum
of |f(A)_ij|² over the pairs i ≠ j of one color. `couplings` models those entries.
"""

from typing import Any

import numpy as np

from jaxspec.operators.sparse import couplings
from jaxspec.operators.sparse.lattice import lattice_colors, sampled_weights
from jaxspec.operators.sparse.pattern import Pattern, per_pattern

# Primes, so that one of them has nothing in common with the strides of a mesh.
_BATCH_COUNTS = (53, 59, 61, 67)
_SWEEPS = 4
_TWO_STEP_WEIGHT = 0.5
# The multiplications allowed for a term of the series: about a second's worth.
_SERIES_WORK = 30_000_000


@per_pattern
def structural_colors(pattern: Pattern, count: int) -> np.ndarray:
    """Colors from the pattern alone: a lattice on a grid, and otherwise a local minimum."""
    model = couplings.structural(pattern)
    colors = lattice_colors(model, count)
    return descend(model, count) if colors is None else colors


def weighted_colors(pattern: Pattern, values: np.ndarray, count: int) -> np.ndarray:
    """The better of a lattice and a local minimum, for the couplings that these nonzeros give."""
    model = couplings.weighted(pattern, values)
    local = descend(couplings.series(model, np.arange(model.shape[0]), 3, _SERIES_WORK, 64), count)
    lattice = lattice_colors(model, count)
    if lattice is None:
        return local
    rows, columns, weights = sampled_weights(model)
    return min(lattice, local, key=lambda colors: weights[colors[rows] == colors[columns]].sum())


def descend(entries: Any, count: int) -> np.ndarray:
    """Gives batches of rows in turn the color on which each has the least weight.

    The weight is M + cM² for M = |entries|², whose second term stands for the longer paths. It is
    never formed, since a hub would fill it: `field` holds (I + cM) times the indicators of the
    colors, so a sweep costs about one block product. Consecutive rows are colored one after the
    other, which on a mesh grows regular patches.
    """
    size, random = entries.shape[0], np.random.default_rng(0)
    weights = _weights(entries)
    returns = _TWO_STEP_WEIGHT * (weights * weights).sum(axis=1)
    # Rows start without a color, in a column of their own, so that the first sweep is greedy.
    colors = np.full(size, count, np.int32)
    field = np.zeros((size, count + 1), np.float32)
    batches = _batches(weights)

    for rows, strip, (first, second) in batches * _SWEEPS:
        costs, old = strip @ field, colors[rows]
        own = np.arange(len(rows)), old
        costs[own] -= returns[rows]
        # Ties are broken at random, which keeps the colors equally common, but never by moving.
        costs = np.maximum(costs, 1e-30) * (1 + 1e-3 * random.random(costs.shape, np.float32))
        costs[own] *= 0.99
        new = np.argmin(costs[:, :count], axis=1)
        # Two neighbors that move to one color together would chase each other forever.
        yields = second[(new[first] == new[second]) & (old[second] < count)]
        new[yields] = old[yields]
        moved = np.flatnonzero(new != old)
        neighbors = strip[moved]
        for sign, color in ((-1, old[moved]), (1, new[moved])):
            field[rows[moved], color] += sign
            places = neighbors.indices.astype(np.int64) * (count + 1)
            places += np.repeat(color, np.diff(neighbors.indptr))
            np.add.at(field.ravel(), places, sign * _TWO_STEP_WEIGHT * neighbors.data)
        colors[rows] = new
    return colors


def _weights(entries: Any) -> Any:
    """|entries|² off the diagonal, made symmetric."""
    weights = entries.copy()
    rows = np.repeat(np.arange(weights.shape[0], dtype=np.int32), np.diff(weights.indptr))
    weights.data = np.where(rows == weights.indices, 0, abs(weights.data) ** 2 / 2)
    return weights + weights.T


def _batches(weights: Any) -> list[tuple[np.ndarray, Any, tuple[np.ndarray, np.ndarray]]]:
    """Every k-th row, its strip of the weights, and the pairs of neighbors within the batch."""
    size = weights.shape[0]
    sampled = np.random.default_rng(0).integers(size, size=1024)
    sample = weights[sampled].tocoo()
    offsets = sample.col - sampled[sample.row]
    step = min(_BATCH_COUNTS, key=lambda step: sample.data[offsets % step == 0].sum())
    batches = []
    for start in range(min(step, size)):
        rows = np.arange(start, size, step)
        strip = weights[rows]
        inside = np.flatnonzero(strip.indices % step == start)
        first = np.searchsorted(strip.indptr, inside, "right") - 1
        second = strip.indices[inside] // step
        batches.append((rows, strip, (first[first < second], second[first < second])))
    return batches
