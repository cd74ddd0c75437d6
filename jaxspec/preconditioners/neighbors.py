"""A sparse inverse factor on neighbors in space, for points in few dimensions (Vecchia, 1988)."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.spatial
from jax import Array

from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.preconditioners.diagonal import log_product
from jaxspec.preconditioners.whitening import RowSparse, look_up, whitening_rows


def earlier_neighbors(points: np.ndarray, count: int = 20) -> np.ndarray:
    """For each point, `count` near points that precede it in a random order, and then itself.

    Early points are far apart, so the windows cover every scale. Missing neighbors are −1.
    """
    size = len(points)
    order = np.random.default_rng(0).permutation(size)
    windows = np.full((size, count + 1), -1, np.int32)
    windows[:, -1] = np.arange(size)
    start = 1
    while start < size:
        # A batch sees only the batches before it, which one tree can hold.
        stop = start + 1 + start // 4 * (start > count)
        rows = np.sort(order[start:stop])
        tree = scipy.spatial.KDTree(points[order[:start]], balanced_tree=False)
        found = min(count, start)
        nearest = tree.query(points[rows], found, workers=-1)[1]
        windows[rows, :found] = order[np.reshape(nearest, (-1, found))]
        start = stop
    return windows


def whitened_by_neighbors(operator: AbstractOperator, windows: Array) -> Preconditioner:
    """Whitens each row given the others in its window, for an operator that knows its entries."""

    def whiten(window: Array) -> Array:
        rows = jnp.maximum(window, 0)
        return whitening_rows(look_up(operator, rows[:, None], rows[None, :]), window >= 0, 1)[0]

    weights = jax.lax.map(whiten, windows, batch_size=256)
    factor = RowSparse(weights, jnp.maximum(windows, 0))
    return Preconditioner(factor, -2 * log_product(weights[:, -1].real))
