"""Where the nonzeros are: static, on the host, and shared by all matrices that agree on it."""

import functools
import hashlib
import weakref
from collections.abc import Callable
from typing import Any, Concatenate

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

# Listing this many terms of a product takes the host a few seconds and about a gigabyte.
_MOST_TERMS = 2**25


class Pattern:
    """The positions of a matrix in canonical CSR form: by row, then by column, and each once.

    Patterns are equal when their contents are, so they can be static arguments of `jax.jit`.
    Make them with `Pattern.of`, which returns the existing one with all that was derived from it.
    """

    def __init__(self, shape: tuple[int, int], indptr: np.ndarray, columns: np.ndarray) -> None:
        self.shape, self.indptr, self.columns = shape, indptr, columns
        indptr.flags.writeable = columns.flags.writeable = False
        self.digest = _digest(shape, indptr, columns)
        self.memo: dict[Any, Any] = {}
        # The nonzeros last read from the host. Where values are traced, they can guide a choice.
        self.seen: np.ndarray | None = None

    @staticmethod
    def of(shape: tuple[int, ...], indptr: np.ndarray, columns: np.ndarray) -> Pattern:
        """The pattern with these canonical CSR arrays, which it copies."""
        if max(*shape, len(columns)) >= 2**31 - 1:
            raise ValueError(
                f"A sparse matrix is limited to 2³¹ − 2 rows, columns and nonzeros, but this one "
                f"has shape {shape} and {len(columns)} nonzeros. Wrap its product in Matvec."
            )
        rows, width = map(int, shape)
        pattern = Pattern((rows, width), np.array(indptr, np.int32), np.array(columns, np.int32))
        return _known.setdefault(pattern.digest, pattern)

    @staticmethod
    def holding(
        shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray
    ) -> tuple[Pattern, np.ndarray]:
        """The pattern of these coordinates, which may repeat, and the position of each in it."""
        keys = rows.astype(np.int64) * shape[1] + columns
        keys, positions = np.unique(keys, return_inverse=True)
        indptr = np.searchsorted(keys, np.arange(shape[0] + 1, dtype=np.int64) * shape[1])
        return Pattern.of(shape, indptr, keys % max(shape[1], 1)), positions.astype(np.int32)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self.digest == other.digest

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern.of, (self.shape, self.indptr, self.columns)

    def __repr__(self) -> str:
        return f"Pattern({self.shape[0]}×{self.shape[1]}, {self.size} nonzeros)"

    @property
    def size(self) -> int:
        """The number of stored entries."""
        return len(self.columns)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of entries in each row."""
        return np.diff(self.indptr)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(self.shape[0], dtype=np.int32), self.lengths)

    @functools.cached_property
    def diagonal(self) -> np.ndarray:
        """The position of each diagonal entry, or `size` where it is not stored."""
        positions = np.full(min(self.shape), self.size, np.int32)
        stored = np.flatnonzero(self.rows == self.columns)
        positions[self.columns[stored]] = stored
        return positions

    @functools.cached_property
    def transposed(self) -> tuple[Pattern, np.ndarray]:
        """The pattern of the transpose, and the position here of each of its entries."""
        flipped = self.to_scipy(np.arange(self.size, dtype=np.int32)).tocsc()
        return Pattern.of(self.shape[::-1], flipped.indptr, flipped.indices), flipped.data

    def to_scipy(self, values: np.ndarray) -> Any:
        """A SciPy CSR array that shares these index arrays, which are read-only."""
        return scipy.sparse.csr_array((values, self.columns, self.indptr), shape=self.shape)


_known: weakref.WeakValueDictionary[bytes, Pattern] = weakref.WeakValueDictionary()


def _digest(shape: tuple[int, int], indptr: np.ndarray, columns: np.ndarray) -> bytes:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(indptr.data)
    digest.update(columns.data)
    return digest.digest()


def per_pattern[**Arguments, Result](
    derive: Callable[Concatenate[Pattern, Arguments], Result],
) -> Callable[Concatenate[Pattern, Arguments], Result]:
    """Cache a function of a pattern and hashable arguments for as long as the pattern lives."""

    @functools.wraps(derive)
    def cached(pattern: Pattern, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        key = (derive, args, *kwargs.items())
        if key not in pattern.memo:
            pattern.memo[key] = derive(pattern, *args, **kwargs)
        return pattern.memo[key]

    return cached


@per_pattern
def union(first: Pattern, second: Pattern) -> tuple[Pattern, np.ndarray, np.ndarray]:
    """The pattern of a sum, and where each entry lies in each term (`size` if it is absent)."""
    tags = first.to_scipy(np.ones(first.size, np.int8)) + second.to_scipy(
        np.full(second.size, 2, np.int8)
    )
    sources = []
    for term, bit in ((first, 1), (second, 2)):
        source = np.full(tags.nnz, term.size, np.int32)
        source[tags.data & bit > 0] = np.arange(term.size)
        sources.append(source)
    return Pattern.of(first.shape, tags.indptr, tags.indices), sources[0], sources[1]


@per_pattern
def product_terms(
    first: Pattern, second: Pattern
) -> tuple[Pattern, np.ndarray, np.ndarray, np.ndarray] | None:
    """The pattern of a product and, for each term a_ik b_kj, where a_ik, b_kj and its sum lie.

    None if the terms are too many to list.
    """
    counts = second.lengths[first.columns]
    if counts.sum() > _MOST_TERMS:
        return None
    left = np.repeat(np.arange(first.size, dtype=np.int32), counts)
    offsets = second.indptr[first.columns] - (np.cumsum(counts) - counts)
    right = (offsets[left] + np.arange(len(left))).astype(np.int32)
    shape = (first.shape[0], second.shape[1])
    pattern, targets = Pattern.holding(shape, first.rows[left], second.columns[right])
    return pattern, left, right, targets


def take(values: Array, positions: np.ndarray | Array) -> Array:
    """values[positions] along the first axis, with zeros where a position is len(values)."""
    if len(values) == 0:
        return jnp.zeros(positions.shape + values.shape[1:], values.dtype)
    return values.at[jnp.asarray(positions)].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    )
