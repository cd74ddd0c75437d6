"""The order in which a sparse matrix is eliminated. All of this runs on the host, once a pattern.

Rows are eliminated a block at a time. The *front* is the set of later rows that are coupled to an
eliminated one. It is never wider than the band, and a dense row that comes last adds only 1 to it.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.csgraph import reverse_cuthill_mckee

from jaxspec.operators.sparse.pattern import Pattern, per_pattern

# A front this wide costs 100 million operations a row, and a search for the order stops at it.
HOPELESS = 8192
# The levels of a random graph pass that width within a few steps, and those of a mesh never do.
LEVELS = 24
# A row with this many times the mean number of entries would bring all its neighbors into a level.
DENSE_ROW = 10
NOTHING = np.iinfo(np.int32).max


class Ordering(NamedTuple):
    """The rows in the order of elimination, and the shape of the work."""

    rows: np.ndarray
    block: int
    front: int

    @property
    def steps(self) -> int:
        """The number of blocks."""
        return -(-len(self.rows) // self.block)


class Schedule(NamedTuple):
    """Index arrays with one row for each block. `NOTHING` pads them.

    A row keeps one slot of the front from when it joins until it is eliminated. A block's *panel*
    holds its rows of A: first the columns of the block, then one for each slot.
    """

    rows: np.ndarray
    """The rows of the block."""
    slots: np.ndarray
    """The slots that they leave."""
    entries: np.ndarray
    """The positions, among A's values, of the entries in the panel."""
    places: np.ndarray
    """Their places in the flattened panel."""


@per_pattern
def ordering(pattern: Pattern) -> Ordering:
    """The given order of a symmetric pattern or reverse Cuthill–McKee's, with dense rows last."""
    is_dense = pattern.lengths > DENSE_ROW * max(pattern.size / pattern.shape[0], 3)
    inner, border = np.flatnonzero(~is_dense), np.flatnonzero(is_dense)
    graph = pattern.to_scipy(np.ones(pattern.size, np.int8))
    graph = graph[inner][:, inner] if len(border) else graph
    orders = [inner]
    if not _spreads(graph):
        orders.append(inner[reverse_cuthill_mckee(graph, symmetric_mode=True)])
    candidates = (_blocked(pattern, np.concatenate([order, border])) for order in orders)
    return min(candidates, key=lambda candidate: candidate.front)


def _spreads(graph: Any) -> bool:
    """Whether a search from a typical row soon meets a hopeless level. It reads few of the rows."""
    seen, level = np.zeros(graph.shape[0], bool), np.array([graph.shape[0] // 2])
    for _ in range(LEVELS if graph.shape[0] > HOPELESS else 0):
        seen[level] = True
        neighbors = np.unique(graph[level].indices)
        level = neighbors[~seen[neighbors]]
        if len(level) > 4 * HOPELESS:
            return True
    return False


def _spans(pattern: Pattern, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the rank of its first neighbor and its own. It is in the front in between."""
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order), dtype=np.int32)
    first, filled = rank.copy(), pattern.lengths > 0
    first[filled] = np.minimum.reduceat(rank[pattern.columns], pattern.indptr[:-1][filled])
    return np.minimum(first, rank), rank


def _blocked(pattern: Pattern, order: np.ndarray) -> Ordering:
    first, _ = _spans(pattern, order)
    front = np.cumsum(np.bincount(first, minlength=len(order)) - 1)
    # Narrower blocks are all overhead, and wider ones add operations that the front does not need.
    block = int(min(np.clip(front.max() // 32 * 16, 32, 128), len(order)))
    return Ordering(order, block, int(front[block - 1 :: block].max(initial=1)))


@per_pattern
def schedule(pattern: Pattern) -> Schedule:
    """Where each row and each entry goes."""
    order, block, front = plan = ordering(pattern)
    first, rank = _spans(pattern, order)
    joins, leaves = first // block, rank // block
    slot = _slots(joins, leaves, plan)
    entries = np.flatnonzero(leaves[pattern.rows] <= leaves[pattern.columns])
    rows, columns = pattern.rows[entries], pattern.columns[entries]
    column = np.where(leaves[rows] == leaves[columns], rank[columns] % block, block + slot[columns])
    places = rank[rows] % block * (block + front) + column
    return Schedule(
        *_grouped(leaves[order], plan.steps, order, slot[order]),
        *_grouped(leaves[rows], plan.steps, entries, places),
    )


def _slots(joins: np.ndarray, leaves: np.ndarray, plan: Ordering) -> np.ndarray:
    """A slot for each row that is ever in the front. Free slots wait in a queue, so the k-th row
    to join takes the slot of the (k − front)-th to leave."""
    members = np.flatnonzero(joins < leaves)
    joining = members[np.argsort(joins[members], kind="stable")]
    leaving = members[np.argsort(leaves[members], kind="stable")]
    heir_of = np.arange(len(joins))
    heir_of[joining[plan.front :]] = leaving[: max(len(members) - plan.front, 0)]
    for _ in range(plan.steps.bit_length()):
        heir_of = heir_of[heir_of]
    slot = np.full(len(joins), NOTHING, np.int64)
    slot[joining[: plan.front]] = np.arange(min(plan.front, len(members)))
    return slot[heir_of]


def _grouped(groups: np.ndarray, count: int, *arrays: np.ndarray) -> list[np.ndarray]:
    """Each array as a table with one row for each group, padded with `NOTHING`."""
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups, minlength=count)
    is_used = np.arange(sizes.max(initial=1))[None, :] < sizes[:, None]
    tables = [np.full(is_used.shape, NOTHING, np.int32) for _ in arrays]
    for table, array in zip(tables, arrays, strict=True):
        table[is_used] = array[order]
    return tables
