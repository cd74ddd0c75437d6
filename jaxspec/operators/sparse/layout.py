"""The arrangement of the nonzeros in which XLA multiplies a block quickly.

XLA's fastest sparse product is a sum of gathers, unrolled over a table that gives every row the
same number of slots (the ELL format). One table would pad every row to the longest, so the rows
are cut into tiers: the first holds the first few entries of every row, and each further tier holds
the next few entries of the rows that have more. What is then left of the longest rows is cut into
segments of equal width, which are summed by a scatter.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxspec._jax.sparse_product import Tier
from jaxspec.operators.sparse.pattern import Pattern, per_pattern

# Costs in units of one slot of a product, measured on a CPU with 16 columns. Those for a tier and
# for a unit of its width stand for compilation, and keep the programs for small matrices small.
_ROW_COST = 4
_SEGMENT_COST = 10
_TIER_COST = 100_000
_WIDTH_COST = 5_000
_MOST_UNROLLED = 96
_SEGMENT_WIDTHS = (1, 2, 4, 8, 16, 32)


class Layout(NamedTuple):
    """The tiers, and for each the positions in CSR order at which its lines start and end."""

    tiers: tuple[Tier, ...]
    spans: tuple[tuple[np.ndarray, np.ndarray], ...]


@per_pattern
def layout(pattern: Pattern) -> Layout:
    """The cheapest tiers for a pattern."""
    return arranged(pattern, *widths_for(pattern.lengths))


def arranged(pattern: Pattern, widths: tuple[int, ...], segment_width: int) -> Layout:
    """The tiers of these widths."""
    rows = np.arange(pattern.shape[0], dtype=np.int32)
    starts, ends = pattern.indptr[:-1], pattern.indptr[1:]
    tiers, spans = [], []

    def add(starts: np.ndarray, ends: np.ndarray, width: int, **indices: np.ndarray) -> None:
        slots = starts[:, None] + np.arange(width, dtype=np.int32)
        # Padding repeats the row's last column, whose line of the block is already in cache.
        np.minimum(slots, ends[:, None] - 1, out=slots)
        tiers.append(Tier(pattern.columns.take(slots, mode="clip"), **indices))
        spans.append((starts, ends))

    add(starts, ends, widths[0])
    starts = starts + widths[0]
    for width in widths[1:]:
        longer = np.flatnonzero(starts < ends)
        links = np.full(len(rows), len(longer), np.int32)
        links[longer] = np.arange(len(longer))
        rows, starts, ends = (np.append(x[longer], np.int32(0)) for x in (rows, starts, ends))
        add(starts, ends, width, rows=rows, links=links)
        starts = starts + width
    if segment_width:
        counts = np.maximum(-((starts - ends) // segment_width), 0)
        targets = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
        ranks = (np.arange(len(targets)) - (np.cumsum(counts) - counts)[targets]).astype(np.int32)
        starts = starts[targets] + ranks * segment_width
        add(starts, ends[targets], segment_width, rows=rows[targets], targets=targets)
    return Layout(tuple(tiers), tuple(spans))


def widths_for(lengths: np.ndarray) -> tuple[tuple[int, ...], int]:
    """The widths of the tiers and of the segments (0 for none), by dynamic programming."""
    sizes, counts = np.unique(lengths, return_counts=True)
    longest = int(sizes[-1])

    def table(lines: int, width: int, line_cost: int) -> int:
        return lines * (width + line_cost) + _TIER_COST + _WIDTH_COST * width

    @functools.cache
    def cheapest(done: int) -> tuple[int, tuple[int, ...], int]:
        if done >= longest:
            return 0, (), 0
        left = np.maximum(sizes - done, 0)
        lines = int(counts[left > 0].sum()) if done else len(lengths)
        plans = []
        for end in range(done + 1, min(longest, _MOST_UNROLLED) + 1):
            cost, widths, segments = cheapest(end)
            plans.append(
                (cost + table(lines, end - done, _ROW_COST), (end - done, *widths), segments)
            )
        # Segments are added one by one, and too many would lose digits in a long row.
        least = min(math.sqrt(longest - done) / 2, 16)
        for width in (width for width in _SEGMENT_WIDTHS if done and width >= least):
            plans.append((table(int(counts @ -(-left // width)), width, _SEGMENT_COST), (), width))
        return min(plans)

    return cheapest(0)[1:]
