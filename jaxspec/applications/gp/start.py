"""Starting values, from how targets differ between neighbors at each scale."""

import numpy as np
import scipy.spatial

from jaxspec.applications.gp.kernels import Guess

_ANCHORS = 512


def guess(points: np.ndarray, residuals: np.ndarray) -> tuple[Guess, float]:
    """Values for a kernel, and a noise variance."""
    points, residuals = points.astype(np.float64), residuals.astype(np.float64)
    variance = float(np.mean(residuals**2)) or 1.0
    spread = np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), 1)
    length, nugget = _half_range(points, residuals)
    lengths = np.full(points.shape[1], length)
    if points.shape[1] > 1:
        lengths = spread * _half_range(points / spread, residuals)[0]
    noise = float(np.clip(nugget / 2, 0.01 * variance, 0.5 * variance))
    return Guess(length, lengths, variance - noise), noise


def _half_range(points: np.ndarray, residuals: np.ndarray) -> tuple[float, float]:
    """The distance at which the variogram is halfway up, and its value for nearest neighbors.

    Neighbors are sought in ever smaller random subsets, so they lie ever further apart.
    """
    order = np.random.default_rng(0).permutation(len(points))
    size, distances, variogram = len(points), [], []
    while size >= 2:
        anchors = order[-_ANCHORS:]
        tree = scipy.spatial.KDTree(points[order[:size]], balanced_tree=False, compact_nodes=False)
        gaps, found = map(np.asarray, tree.query(points[anchors], 2))
        other = np.arange(len(anchors)), (order[found[:, 0]] == anchors).astype(int)
        distances.append(np.median(gaps[other]))
        variogram.append(np.mean((residuals[anchors] - residuals[order[found[other]]]) ** 2) / 2)
        size //= 2
    apart = [(d, v) for d, v in zip(distances, variogram, strict=True) if d > 0]
    if not apart:
        return 1.0, variogram[0] if variogram else 0.0
    halfway = (variogram[0] + residuals.var()) / 2
    return next((float(d) for d, v in apart if v >= halfway), float(apart[-1][0])), variogram[0]
