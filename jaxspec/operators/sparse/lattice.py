"""Periodic colorings of grids, such as (x + 3y) mod 8, found from the offsets of the entries."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxspec.operators.sparse import couplings

_SAMPLED_ROWS = 256
_MOST_LATTICES = 2_000


def lattice_colors(model: Any, count: int) -> np.ndarray | None:
    """The cosets of the lattice with the least same-color weight, or None if this is no grid."""
    size = model.shape[0]
    random = np.random.default_rng(0)
    strides = _strides(model, random.permutation(size)[:4096])
    if strides is None or count ** len(strides) >= 2**62:
        return None
    rows, columns, weights = sampled_weights(model)
    steps = _coordinates(columns, strides) - _coordinates(rows, strides)
    # Steps that agree modulo `count` lie in the same coset of every lattice.
    keys = np.ravel_multi_index(tuple(steps % count), (count,) * len(strides))
    _, examples, kinds = np.unique(keys, return_index=True, return_inverse=True)
    steps, weights = steps[:, examples], np.bincount(kinds, weights)
    lattices = list(itertools.islice(_lattices(len(strides), count), _MOST_LATTICES + 1))
    if len(lattices) > _MOST_LATTICES:
        lattices = [_cyclic(random, len(strides), count) for _ in range(_MOST_LATTICES)]
    best = min(lattices, key=lambda basis: weights[_cosets(steps, basis) == 0].sum())
    return _cosets(_coordinates(np.arange(size, dtype=np.int32), strides), best)


def _strides(model: Any, rows: np.ndarray) -> list[int] | None:
    """The distance in rows of a step along each axis, if most of these rows share their offsets."""
    strip = model[rows].tocoo()
    offsets, counts = np.unique(abs(strip.col - rows[strip.row]), return_counts=True)
    common = (counts > len(rows) / 2) & (offsets > 0)
    if counts[common].sum() <= 0.9 * counts[offsets > 0].sum():
        return None
    # The offsets along an axis cluster around its stride, within the reach of the axes before it.
    offsets, strides, reach = offsets[common], [1], 0
    while len(offsets):
        cluster = offsets[offsets <= offsets[0] + 2 * reach]
        if cluster[0] > reach + 1:
            strides.append(int(cluster[0] + cluster[-1]) // 2)
        reach, offsets = cluster[-1], offsets[len(cluster) :]
    return strides


def sampled_weights(model: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, column and square of the entries of a long series, in a sample of the rows."""
    rows = np.random.default_rng(0).permutation(model.shape[0])[:_SAMPLED_ROWS]
    total = couplings.series(model, rows, terms=6, budget=20_000_000, per_row=256).tocoo()
    return rows[total.row], total.col, abs(total.data) ** 2 * (rows[total.row] != total.col)


def _coordinates(rows: np.ndarray, strides: list[int]) -> np.ndarray:
    """The place of each row on the grid, with shape (axes, rows)."""
    coordinates = np.empty((len(strides), len(rows)), np.int32)
    for axis in reversed(range(len(strides))):
        coordinates[axis], rows = np.divmod(rows, strides[axis])
    return coordinates


def _lattices(axes: int, count: int) -> Iterator[np.ndarray]:
    """Every lattice with `count` cosets, as a lower triangular basis in Hermite's normal form."""
    if axes == 1:
        yield np.array([[count]], np.int32)
        return
    for period in (each for each in range(1, count + 1) if count % each == 0):
        for lower in _lattices(axes - 1, count // period):
            for skew in itertools.product(*map(range, np.diagonal(lower))):
                basis = np.pad(lower, (0, 1))
                basis[-1] = (*skew, period)
                yield basis


def _cyclic(random: np.random.Generator, axes: int, count: int) -> np.ndarray:
    """A random lattice whose cosets are (x + a y + b z + …) mod count."""
    basis = np.eye(axes, dtype=np.int32)
    basis[:, 0] = (count, *random.integers(count, size=axes - 1))
    return basis


def _cosets(coordinates: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """A number for the coset of each point, which is 0 on the lattice itself."""
    cosets = np.zeros(coordinates.shape[1], np.int32)
    for axis in reversed(range(len(basis))):
        multiple, remainder = np.divmod(coordinates[axis], basis[axis, axis])
        coordinates = coordinates[:axis] - basis[axis, :axis, None] * multiple
        cosets = cosets * basis[axis, axis] + remainder
    return cosets
