"""Arrangements of the nonzeros in which XLA multiplies a block quickly."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.operators.sparse.pattern import Pattern, constant, per_pattern, take


class Segments:
    """Rows cut into segments of equal width."""

    def __init__(self, pattern: Pattern) -> None:
        self.shape = pattern.shape
        width = int(np.clip(pattern.lengths.max(initial=1), 1, 8))
        counts = np.maximum(-(-pattern.lengths // width), 1)
        self.owners = np.repeat(np.arange(self.shape[0], dtype=np.int32), counts)
        rank = np.arange(pattern.size) - pattern.indptr[pattern.rows]
        segment = (np.cumsum(counts) - counts)[pattern.rows] + rank // width
        self.sources = np.full((width, len(self.owners)), pattern.size, np.int32)
        self.sources[rank % width, segment] = np.arange(pattern.size)
        self.columns = np.append(pattern.columns, np.int32(0))[self.sources]

    def pack(self, values: Array) -> Array:
        return take(values, self.sources)

    def product(self, packed: Array, block: Array) -> Array:
        if 0 in self.shape:
            return jnp.zeros((self.shape[0], block.shape[1]), jnp.result_type(packed, block))
        terms = [
            v[:, None] * block.at[c].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for v, c in zip(packed, constant(self.columns), strict=True)
        ]
        total = sum(terms[1:], terms[0])
        if len(self.owners) == self.shape[0]:
            return total
        return jax.ops.segment_sum(total, constant(self.owners), self.shape[0], True)


@per_pattern
def layout(pattern: Pattern) -> Segments:
    """The fastest layout for a pattern."""
    return Segments(pattern)
