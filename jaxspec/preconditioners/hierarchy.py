"""The coarse levels of a sparse matrix. pyamg finds them on the host, and they are then kept.

Each level's rows are split into fine and coarse ones, with an interpolation P from the coarse rows
that is the identity on them. The next level's matrix is PᴴAP.
"""

import importlib.util
import math
from typing import Any

import equinox as eqx
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.typing import ArrayLike

from jaxspec.operators.sparse.pattern import Pattern
from jaxspec.preconditioners.windows import strongest, windowed

# pyamg has no build for some versions of Python, where this preconditioner is then not chosen.
_HAS_PYAMG = importlib.util.find_spec("pyamg") is not None
# A dense factor of this many rows costs less than one more level, in compilation above all.
_COARSEST = 400
# Positive couplings add up to 0.6 of the diagonal in a Matérn precision, and 0.05 in a Laplacian.
_SECOND_ORDER = 0.2
# A cycle gains four digits in 4 to 30 iterations on meshes, and not in 100 on shells and frames.
_MOST_CYCLES = 50
# Refreshing the coarse matrices may cost as much as this many products with A.
_MOST_WORK = 5000
_ABSENT = np.iinfo(np.int32).max


class Level(eqx.Module):
    """Pᴴ, the pattern of PᴴAP, and `count` colors that differ within each row of that."""

    weights: ArrayLike
    colors: ArrayLike
    restriction: Pattern = eqx.field(static=True)
    coarse: Pattern = eqx.field(static=True)
    count: int = eqx.field(static=True)


class Hierarchy(eqx.Module):
    """The levels, and the plan of a sparse inverse factor G of each level's fine rows.

    G has a row for each row of A, which is whitened on the last level that it reaches. Its columns
    are the rows of all the levels, one level after another.
    """

    levels: tuple[Level, ...]
    windows: Any
    """The columns in each row of G: −1 for padding, some earlier fine rows, and the row itself."""
    places: Any
    """Where the entries among a window's rows are, in the nonzeros of all the levels."""
    slots: Any
    """Where G's nonzeros are, in the windows."""
    cancellation: ArrayLike
    """How much larger each diagonal entry of the last level would be if nothing cancelled."""
    factor: Pattern = eqx.field(static=True)
    source: Pattern = eqx.field(static=True)


def coarsened(pattern: Pattern, values: np.ndarray) -> Hierarchy | None:
    """The hierarchy of these nonzeros, or None if it would not be a good one."""
    if not _HAS_PYAMG or pattern.shape[0] <= _COARSEST:
        return None
    A = _compact(pattern.to_scipy(values.real / values.real.max()))
    # The slightest shift lets a singular Laplacian stand for all of its shifts.
    A.data[pattern.diagonal] *= 1 + 1e-10
    is_second_order = A.data[A.data > 0].sum() < (1 + _SECOND_ORDER) * A.trace()
    with np.errstate(all="ignore"):
        steps = (_classical if is_second_order else _aggregated)(A.copy())
    return _planned(A, pattern, steps, 4 if is_second_order else 8) if steps else None


def _classical(A: Any) -> list[tuple[np.ndarray, Any]]:
    """The coarse rows and P of each level, after Ruge and Stüben (1987)."""
    import pyamg

    splitting: Any = "RS", {"second_pass": True}
    solver = pyamg.ruge_stuben_solver(A, CF=splitting, max_coarse=_coarsest(A), max_levels=16)
    return [(np.flatnonzero(level.splitting), level.P) for level in solver.levels[:-1]]


def _aggregated(A: Any) -> list[tuple[np.ndarray, Any]]:
    """The same by root-node aggregation (Manteuffel and others, 2017), if its cycle converges."""
    import pyamg

    options: Any = {
        "strength": ("classical", {"theta": 0.25, "norm": "min"}),
        "smooth": ("energy", {"degree": 3, "maxiter": 6}),
        "improve_candidates": None,
    }
    solver: Any = pyamg.rootnode_solver(A, max_coarse=_coarsest(A), **options)
    if solver.levels[-1].A.shape[0] > _coarsest(A) or not np.isfinite(solver.levels[-1].A.sum()):
        return []
    right = np.sqrt(A.diagonal()) * np.random.default_rng(0).standard_normal(A.shape[0])
    cycle = solver.aspreconditioner()
    failed = scipy.sparse.linalg.cg(A, right, rtol=1e-4, maxiter=_MOST_CYCLES, M=cycle)[1]
    return [] if failed else [(level.Cpts, level.P) for level in solver.levels[:-1]]


def _coarsest(A: Any) -> int:
    """A product with the dense factor then costs less than one with A."""
    return max(_COARSEST, math.isqrt(2 * A.shape[0]))


def _planned(A: Any, source: Pattern, steps: list, width: int) -> Hierarchy | None:
    from pyamg.graph import vertex_coloring

    size, sizes, levels, work = A.shape[0], A.diagonal(), [], 0
    windows, places = np.full((size, width), -1, np.int32), np.zeros((size, width, width), np.int32)
    pattern, origins, rows_before, entries_before = source, np.arange(size), 0, 0
    for kept, P in steps:
        is_fine = np.bincount(kept, minlength=A.shape[0]) == 0
        # The determinant rests on this identity, so it is imposed and not assumed.
        identity = scipy.sparse.eye_array(A.shape[0], format="csr")
        P = scipy.sparse.diags_array(1.0 * is_fine) @ _compact(P) + identity[:, kept]
        R = _compact(P.T)
        reach = _compact(abs(R) @ (pattern.to_scipy(np.ones(pattern.size)) @ abs(P)))
        work += int(np.diff(reach.indptr).max()) * pattern.size
        if work > _MOST_WORK * source.size or not np.isfinite(R.data).all():
            return None
        coarse = Pattern.of(reach.shape, reach.indptr, reach.indices)
        links = coarse.to_scipy(np.ones(coarse.size, bool))
        colors = vertex_coloring(links.T.tocsr() @ links)
        restriction = Pattern.of(R.shape, R.indptr, R.indices)
        levels.append(Level(R.data, colors, restriction, coarse, int(colors.max()) + 1))

        own = _windows(A, np.flatnonzero(is_fine), width)
        windows[origins[is_fine]] = np.where(own < 0, -1, own + rows_before)
        numbers = pattern.to_scipy(np.arange(1, pattern.size + 1, dtype=np.int32))
        found = numbers[np.repeat(own, width), np.tile(own, width).ravel()].reshape(
            -1, width, width
        )
        places[origins[is_fine]] = np.where(found > 0, found - 1 + entries_before, _ABSENT)
        rows_before, entries_before = rows_before + A.shape[0], entries_before + pattern.size
        A, pattern, origins, sizes = R @ (A @ P), coarse, origins[kept], abs(R) @ sizes
    if len(origins) > _coarsest(source):
        return None
    windows[origins, -1], places[origins] = rows_before + np.arange(len(origins)), _ABSENT
    factor, slots = windowed(windows, rows_before + len(origins))
    cancellation = sizes / np.maximum(A.diagonal(), 1e-12 * sizes)
    return Hierarchy(tuple(levels), windows, places, slots, cancellation, factor, source)


def _windows(A: Any, rows: np.ndarray, width: int) -> np.ndarray:
    """For each of these rows, the earlier ones of them that it is tied to most, and then itself."""
    ties = scipy.sparse.tril(A[rows][:, rows], -1, "csr").tocoo()
    root = np.sqrt(abs(A.diagonal()[rows]) + np.finfo(float).tiny)
    strength = np.minimum(abs(ties.data) / (root[ties.row] * root[ties.col]), 0.99)
    chosen = strongest(ties.row, ties.col, strength, len(rows), width)
    return np.where(chosen < 0, -1, rows[chosen]).astype(np.int32)


def _compact(matrix: Any) -> Any:
    """A sorted copy, with the types that pyamg needs."""
    matrix = scipy.sparse.csr_array(matrix)
    arrays = matrix.data.astype(float), matrix.indices.astype("i"), matrix.indptr.astype("i")
    matrix = scipy.sparse.csr_array(arrays, matrix.shape)
    matrix.sort_indices()
    return matrix
