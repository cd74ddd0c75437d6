"""Host-side models of how strongly a function of a sparse matrix couples each pair of rows.

They rest on log A = log c − (N + N²/2 + N³/3 + …) for N = I − A/c, with A scaled to a unit
diagonal. All matrices here are SciPy CSR arrays in single precision.
"""

from typing import Any

import numpy as np
import scipy.sparse

from jaxspec.operators.sparse.pattern import Pattern

# Multiplications in one strip of a product, which bounds its memory.
_STRIP_WORK = 2**23


def structural(pattern: Pattern) -> Any:
    """N for a matrix of this pattern with equal entries, whose diagonal barely dominates them."""
    return _scaled(pattern, np.ones(pattern.size, np.float32), pattern.lengths)


def weighted(pattern: Pattern, values: np.ndarray) -> Any:
    """N for these nonzeros, with c such that the series converges."""
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    diagonal = np.pad(abs(values), (0, 1))[pattern.diagonal]
    # A matrix without a diagonal, such as an adjacency matrix, is yet to be shifted.
    totals = np.bincount(pattern.rows, abs(values), pattern.shape[0])
    scaled = _scaled(pattern, values, np.where(diagonal > 0, diagonal, totals))
    vector, largest = np.random.default_rng(0).standard_normal(len(diagonal), np.float32), 0.0
    for _ in range(12):
        vector /= np.linalg.norm(vector) + 1e-30
        vector = vector + scaled @ vector
        largest = float(np.linalg.norm(vector))
    center = max(1.0, largest / 2)
    identity = scipy.sparse.eye_array(len(diagonal), format="csr").astype(np.float32)
    return (1 - 1 / center) * identity - scaled / center


def series(couplings: Any, rows: np.ndarray, terms: int, budget: int, per_row: int) -> Any:
    """These rows of N + N²/2 + …, up to `terms` or a product of more `work` than the `budget`."""
    power = total = couplings[rows]
    for order in range(2, terms + 1):
        if work(power, couplings).sum() > budget:
            break
        power = pruned_product(power, couplings, per_row)
        total = total + power / order
    return total


def work(left: Any, right: Any) -> np.ndarray:
    """The multiplications in each row of left @ right."""
    totals = np.cumsum(np.diff(right.indptr)[left.indices], dtype=np.int64)
    return np.diff(np.pad(totals, (1, 0))[left.indptr])


def pruned_product(left: Any, right: Any, per_row: int) -> Any:
    """The largest entries of left @ right: at most `per_row` for each row, on average."""
    ends = np.flatnonzero(np.diff(np.cumsum(work(left, right)) // _STRIP_WORK)) + 1
    strips = []
    for start, end in zip((0, *ends), (*ends, left.shape[0]), strict=True):
        strip = left[start:end] @ right
        excess = strip.nnz - per_row * (end - start)
        if excess > 0:
            sizes = abs(strip.data)
            strip.data[sizes <= np.partition(sizes, excess - 1)[excess - 1]] = 0
            strip.eliminate_zeros()
        strips.append(strip.copy())  # A copy lets go of the space that was pruned.
    return scipy.sparse.vstack(strips, format="csr")


def _scaled(pattern: Pattern, values: np.ndarray, diagonal: np.ndarray) -> Any:
    """a_ij / √(d_i d_j) off the diagonal, and no larger than 1, as in a definite matrix."""
    root = np.sqrt(np.where(diagonal > 0, diagonal, 1)).astype(np.finfo(values.dtype).dtype)
    entries = values / np.maximum(root[pattern.rows] * root[pattern.columns], abs(values))
    entries[pattern.diagonal[pattern.diagonal < pattern.size]] = 0
    return pattern.to_scipy(entries.astype(np.complex64 if entries.dtype.kind == "c" else "f"))
