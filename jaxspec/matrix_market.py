"""A strict reader of Matrix Market files: the matrix that was written, or the reason why not."""

import bz2
import gzip
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array, csr_array

# An empty matrix of this size takes 1 GB, and one block of probes for it takes tens.
MAX_ROWS = 100_000_000

_OPENERS = {".gz": gzip.open, ".bz2": bz2.open}
_COLUMNS = {
    "real": [("value", float)],
    "double": [("value", float)],
    "integer": [("value", np.int64)],
    "unsigned-integer": [("value", np.uint64)],
    "complex": [("value", float), ("imaginary part", float)],
    "pattern": [],
}
_MIRRORS = {
    "general": None,
    "symmetric": np.positive,
    "hermitian": np.conj,
    "skew-symmetric": np.negative,
}


def read(path: str | os.PathLike[str]) -> csr_array | np.ndarray:
    """The matrix in a file, which may end in .gz or .bz2, as float64 or complex128.

    The coordinate format gives a sparse array, in which repeated entries add.
    """
    opener = _OPENERS.get(Path(path).suffix, open)
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        lines = filter(str.strip, file)
        is_sparse, field, symmetry = _banner(next(lines, ""))
        lines = (line for line in lines if not line.lstrip().startswith("%"))
        shape, count = _sizes(next(lines, ""), is_sparse, symmetry)
        indices = [("row", np.int64), ("column", np.int64)] if is_sparse else []
        table = _table(lines, np.dtype(indices + _COLUMNS[field]), field)
    if len(table) != count:
        raise ValueError(f"The header promises {count:,} entries, but there are {len(table):,}.")

    values = np.ones(count) if field == "pattern" else table["value"].astype(float)
    if field == "complex":
        values = values + 1j * table["imaginary part"]
    if is_sparse:
        rows, columns = _positions(table, shape)
    elif symmetry == "general":
        return values.reshape(shape, order="F")
    else:
        columns, rows = np.triu_indices(shape[0], symmetry == "skew-symmetric")
    matrix = _mirrored(coo_array((values, (rows, columns)), shape), symmetry)
    return matrix if is_sparse else matrix.toarray()


def _banner(line: str) -> tuple[bool, str, str]:
    match line.lower().lstrip("% \t").split():
        case ["matrixmarket", "matrix", "coordinate" | "array" as form, field, symmetry] if (
            field in _COLUMNS and symmetry in _MIRRORS and (form, field) != ("array", "pattern")
        ):
            return form == "coordinate", field, symmetry
    raise ValueError(
        "A Matrix Market file is UTF-8 text that starts with a line such as "
        f"'%%MatrixMarket matrix coordinate real symmetric', not {line.strip()[:80]!a}."
    )


def _sizes(line: str, is_sparse: bool, symmetry: str) -> tuple[tuple[int, int], int]:
    """The shape, and the number of entries that follow."""
    words, names = line.split(), ["rows", "columns", "entries"][: 2 + is_sparse]
    if len(words) != len(names) or not all(map(str.isdecimal, words)):
        raise ValueError(
            f"The line after the comments must count the {', '.join(names)}, in whole numbers "
            f"between spaces, but it is {line.strip()[:80]!a}."
        )
    rows, columns, *count = map(int, words)
    if max(rows, columns) > MAX_ROWS:
        raise ValueError(f"The matrix is {rows:,} by {columns:,}; the limit is {MAX_ROWS:,} rows.")
    if symmetry != "general" and rows != columns:
        raise ValueError(f"A {symmetry} matrix is square, not {rows:,} by {columns:,}.")
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    dense = rows * columns if symmetry == "general" else triangle
    return (rows, columns), count[0] if is_sparse else dense


def _table(lines: Iterator[str], columns: np.dtype, field: str) -> np.ndarray:
    if (first := next(lines, None)) is None:
        return np.zeros(0, columns)
    try:
        return np.loadtxt(itertools.chain([first], lines), columns, comments="%", ndmin=1)
    except ValueError as error:
        raise ValueError(
            f"Among the entries, {str(error).partition(';')[0].rstrip('.')}. Under the header "
            f"'{field}', each line holds {', '.join(columns.names or ())}, between spaces. Write "
            "real numbers as in 4.5 or 0.45E+01, and indices and integers as in 45."
        ) from None


def _positions(table: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = table["row"] - 1, table["column"] - 1
    outside = (rows < 0) | (rows >= shape[0]) | (columns < 0) | (columns >= shape[1])
    if outside.any():
        raise ValueError(
            f"The entry {table[outside][0]} lies outside the {shape[0]:,} by {shape[1]:,} matrix. "
            "Indices count from 1."
        )
    return rows, columns


def _mirrored(stored: coo_array, symmetry: str) -> csr_array:
    """The whole matrix, from one entry of each pair across the diagonal."""
    if (mirror := _MIRRORS[symmetry]) is None:
        return csr_array(stored)
    if symmetry == "skew-symmetric" and stored.diagonal().any():
        raise ValueError("A skew-symmetric matrix has a zero diagonal, and this one does not.")
    off = stored.row != stored.col
    image = csr_array((mirror(stored.data[off]), (stored.col[off], stored.row[off])), stored.shape)
    rows, columns = (image.astype(bool) * stored.astype(bool)).nonzero()
    if len(rows):
        raise ValueError(
            f"A {symmetry} file stores one triangle, but this one has both triangles: entry "
            f"({rows[0] + 1}, {columns[0] + 1}) and its mirror. Change the header to 'general'."
        )
    return csr_array(stored + image)
