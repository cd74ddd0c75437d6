"""The plan of a sparse inverse factor: for each row, a window of the columns that it may use.

A window starts with −1 for padding, and ends with the row itself.
"""

from typing import Any

import numpy as np
import scipy.sparse

from jaxspec.operators.sparse.pattern import Pattern


def strongest(
    rows: np.ndarray, columns: np.ndarray, strength: np.ndarray, size: int, width: int
) -> np.ndarray:
    """Windows of each row's strongest ties, for a `strength` from 0 to under 1."""
    order = np.argsort(rows - strength, kind="stable")
    rows, columns = rows[order], columns[order]
    places = np.arange(len(rows)) - np.searchsorted(rows, np.arange(size))[rows]
    kept = places < width - 1
    windows = np.full((size, width), -1, np.int32)
    windows[rows[kept], -2 - places[kept]] = columns[kept]
    windows[:, -1] = np.arange(size)
    return windows


def windowed(windows: np.ndarray, columns: int) -> tuple[Pattern, np.ndarray]:
    """The factor's pattern, and where each of its nonzeros is among the windows."""
    slots, shape = np.flatnonzero(windows >= 0), (len(windows), columns)
    indptr = np.pad(np.cumsum(np.sum(windows >= 0, axis=1)), (1, 0))
    factor: Any = scipy.sparse.csr_array((slots, windows.flat[slots], indptr), shape)
    factor.sort_indices()
    return Pattern.of(shape, factor.indptr, factor.indices), factor.data
