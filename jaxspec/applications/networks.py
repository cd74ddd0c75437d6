"""Measures of an undirected graph that count its closed walks, through exp(A).

A graph is a networkx graph, an array or a DataFrame with one edge in each row, or an adjacency
matrix in any form that `as_operator` takes. To use the weights of the first two, pass
`adjacency(graph, weight)[0]`.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.core import Tracer

from jaxspec._jax.derivatives import constant
from jaxspec._jax.memory import require_memory
from jaxspec.applications.ids import distinct
from jaxspec.functions import relative_exp
from jaxspec.methods.base import AbstractMethod
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.checks import as_key, as_square, inspect
from jaxspec.methods.status import Status
from jaxspec.operators import AbstractOperator
from jaxspec.probes import positive_integer
from jaxspec.verbs.calling import DEFAULT_METHOD
from jaxspec.verbs.entries import diagonal, entries, log_diagonal_exp
from jaxspec.verbs.products import apply
from jaxspec.verbs.sums import log_trace_exp

__all__ = [
    "adjacency",
    "edges_to_add",
    "log_estrada_index",
    "log_subgraph_centrality",
    "natural_connectivity",
]

_DIRECTED = (
    "The graph is directed, and these measures need an undirected one. Pass "
    "graph.to_undirected(), or A + A.T for a matrix."
)
# Each round of `edges_to_add` finds this many columns of exp(A).
_POOL = 64


def adjacency(graph: Any, weight: Any = None) -> tuple[AbstractOperator, Sequence[Hashable]]:
    """The adjacency matrix as an operator, and the node of each of its rows.

    Args:
        graph: A networkx graph; an array, a list or a DataFrame with two columns, whose rows are
            edges; or a matrix, which is taken as it is. An edge that is listed twice counts once.
        weight: An attribute of a networkx graph, or a number for each row of edges. As in
            networkx, every edge counts 1 without it.

    Returns:
        The operator and the nodes. Rows of edges have the nodes that they mention, in order.

    Example:
        >>> from jaxspec.applications import networks
        >>> networks.adjacency([("b", "a"), ("b", "c")])[1]
        ['a', 'b', 'c']
    """
    if hasattr(graph, "is_directed"):  # networkx and pandas are not dependencies.
        return _from_networkx(graph, weight)
    if hasattr(graph, "columns"):
        return _from_table(graph, weight)
    if _lists_edges(graph, weight):
        return _from_edges(graph, weight)
    if weight is not None:
        raise ValueError("The entries of a matrix are its weights already: leave out `weight`.")
    operator = as_square(graph)
    if operator.shape[0]:
        directed = _inspect(constant(operator), jax.random.key(0)).status == Status.not_hermitian
        if not isinstance(directed, Tracer) and directed:
            raise ValueError(_DIRECTED)
    return operator, range(operator.shape[0])


def log_estrada_index(
    graph: Any, *, key: Array | None = None, method: AbstractMethod = DEFAULT_METHOD
) -> Array:
    """log tr exp(A). The index itself overflows float32 once an eigenvalue passes 88.

    Args:
        graph: An undirected graph, in any form that `adjacency` takes.
        key: Draws the probes.
        method: How the answer is computed.

    Returns:
        A scalar.

    Example:
        >>> from jaxspec.applications import networks
        >>> print(f"{networks.log_estrada_index([(0, 1)], method=js.Exact()):.3f}")
        1.127
    """
    return log_trace_exp(adjacency(graph)[0], key=key, method=method)


def natural_connectivity(
    graph: Any, *, key: Array | None = None, method: AbstractMethod = DEFAULT_METHOD
) -> Array:
    """log(tr exp(A) / n), which grows with the number of alternative routes.

    Args:
        graph: An undirected graph, in any form that `adjacency` takes.
        key: Draws the probes.
        method: How the answer is computed.

    Returns:
        A scalar.

    Example:
        >>> from jaxspec.applications import networks
        >>> print(f"{networks.natural_connectivity([(0, 1)], method=js.Exact()):.3f}")
        0.434
    """
    operator, nodes = adjacency(graph)
    if not nodes:
        raise ValueError("A graph with no nodes has no natural connectivity.")
    return log_trace_exp(operator, key=key, method=method) - math.log(len(nodes))


def log_subgraph_centrality(
    graph: Any, *, key: Array | None = None, method: AbstractMethod = DEFAULT_METHOD
) -> Array:
    """log exp(A)_ii for each node: its closed walks, with those of length k weighted by 1/k!.

    Args:
        graph: An undirected graph, in any form that `adjacency` takes.
        key: Draws the probes.
        method: How the answer is computed.

    Returns:
        A vector, in the order of `adjacency(graph)[1]`.

    Example:
        >>> from jaxspec.applications import networks
        >>> print(f"{networks.log_subgraph_centrality([(0, 1)], method=js.Exact())[0]:.3f}")
        0.434
    """
    return log_diagonal_exp(adjacency(graph)[0], key=key, method=method)


def edges_to_add(
    graph: Any, k: int, *, key: Array, candidates: Any = None, rounds: int = 16
) -> list[tuple[Hashable, Hashable]]:
    """k new edges of weight 1 that raise the natural connectivity, as pairs of nodes.

    The slope of tr exp(A) in an edge is 2 exp(A)_ij. Each round takes its share of the edges by
    that slope, on the graph so far.

    Args:
        graph: An undirected graph, in any form that `adjacency` takes.
        k: How many edges to add.
        key: Draws the probes that find central nodes.
        candidates: The pairs of nodes that may be joined. Without it, each edge has one end among
            the 64 most central nodes.
        rounds: How many times the slopes are computed.

    Returns:
        The edges, in the order in which they were chosen.

    Example:
        >>> from jaxspec.applications import networks
        >>> networks.edges_to_add([("a", "b"), ("b", "c")], 1, key=key)
        [('a', 'c')]
    """
    (operator, nodes), key = adjacency(graph), as_key(key)
    size, k = len(nodes), positive_integer(k, "k")
    if k > math.comb(size, 2):
        raise ValueError(f"Cannot add {k:,} edges: there are only {math.comb(size, 2):,} pairs.")
    require_memory(16 * _POOL * k, f"{k:,} edges", "Lower k.")
    share = -(-k // positive_integer(rounds, "rounds"))
    pairs = None if candidates is None else _rows_of(candidates, nodes)
    picked, exhausted = np.zeros((0, 2), int), np.zeros(size, bool)
    priority = np.zeros(size)
    if pairs is None and size > _POOL:
        priority = np.asarray(diagonal(relative_exp, operator, key=key))
    while len(picked) < k:
        if exhausted.all() or (pairs is not None and not len(pairs)):
            raise ValueError(f"Cannot add {k} edges: only {len(picked)} of those allowed are new.")
        key = jax.random.fold_in(key, 5)
        current = operator + _Edges.of(picked, k, operator)
        if pairs is not None and size > _POOL:
            priority = _screen(current, pairs, key)
        priority, wanted = np.where(exhausted, -np.inf, priority), min(share, k - len(picked))
        found, priority, full = _round(current, pairs, priority, wanted, key)
        exhausted[full] = True
        picked = np.vstack([picked, found])
    return [(nodes[i], nodes[j]) for i, j in picked.tolist()]


def _round(
    operator: AbstractOperator,
    pairs: np.ndarray | None,
    priority: np.ndarray,
    wanted: int,
    key: Array,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best new edges from the top nodes, the next priorities, and the nodes with none left."""
    size, pool = len(priority), np.argsort(-priority, stable=True)[:_POOL]
    units = jax.nn.one_hot(pool, size, dtype=operator.dtype, axis=0)
    walks = np.asarray(apply(relative_exp, operator, units, key=key).real)
    free = np.asarray(_neighbors(operator, units) == 0)
    if pairs is not None:
        free = free & (_matrix(pairs, np.ones(len(pairs)), size)[:, pool].toarray() > 0)
    other, place = np.nonzero(free & (np.arange(size)[:, None] != pool))
    # An edge within the pool is listed from both of its ends.
    best = np.argsort(-walks[other, place], stable=True)[: 2 * wanted]
    found = np.sort(np.stack([other[best], pool[place[best]]], axis=1), axis=1)
    first = np.sort(np.unique(found, axis=0, return_index=True)[1])[:wanted]
    # By Cauchy and Schwarz, exp(A)_jj ≥ exp(A)_ji² / exp(A)_ii: the pool follows the new edges.
    own = walks[pool, np.arange(len(pool))]
    priority = np.max(walks**2 / np.maximum(own, 1e-4 * abs(own).max() + 1e-30), axis=1)
    return found[first], priority, np.delete(pool, np.unique(place))


class _Edges(AbstractOperator):
    """A fixed number of edges, some of weight 0, so that adding one does not compile afresh."""

    ends: Array
    weights: Array
    size: int = eqx.field(static=True)

    @classmethod
    def of(cls, pairs: np.ndarray, capacity: int, like: AbstractOperator) -> _Edges:
        ends = jnp.asarray(np.pad(pairs, ((0, capacity - len(pairs)), (0, 0))))
        return cls(ends, jnp.asarray(np.arange(capacity) < len(pairs), like.dtype), like.shape[0])

    @property
    def shape(self) -> tuple[int, int]:
        return (self.size, self.size)

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def matmat(self, block: Array) -> Array:
        across = self.weights[:, None, None] * block[self.ends[:, ::-1]]
        return jnp.zeros_like(block).at[self.ends].add(across)


_inspect = eqx.filter_jit(inspect)
_neighbors = eqx.filter_jit(lambda operator, units: operator.matmat(units))


def _screen(operator: AbstractOperator, pairs: np.ndarray, key: Array) -> np.ndarray:
    """For each node, a noisy slope of the best candidate that starts there."""
    slopes = entries(relative_exp, operator, *pairs.T, key=key, method=Chebyshev(_POOL))
    best = np.full(operator.shape[0], -np.finfo(float).max)
    np.maximum.at(best, pairs[:, 0], np.asarray(slopes.real))
    return best


def _rows_of(pairs: Any, nodes: Sequence[Hashable]) -> np.ndarray:
    """Distinct pairs of nodes as pairs of rows, the lesser first."""
    row = {node: index for index, node in enumerate(nodes)}
    pairs = np.ma.asarray(pairs).tolist() if hasattr(pairs, "shape") else pairs
    try:
        rows = np.array([(row[u], row[v]) for u, v in pairs], int).reshape(-1, 2)
    except KeyError as error:
        raise ValueError(f"A candidate ends at {error}, which is not in the graph.") from error
    return np.unique(np.sort(rows, axis=1), axis=0)


def _from_networkx(graph: Any, weight: Any) -> tuple[AbstractOperator, list[Hashable]]:
    if graph.is_directed():
        raise ValueError(_DIRECTED)
    row = {node: index for index, node in enumerate(graph)}
    edges = list(graph.edges(data=weight, default=1) if weight else graph.edges())
    pairs = np.array([(row[edge[0]], row[edge[1]]) for edge in edges], int).reshape(-1, 2)
    weights = np.array([edge[2] if weight else 1 for edge in edges], float)
    matrix = _matrix(pairs, weights, len(row))
    return as_square(matrix if weight else matrix.sign()), list(row)


def _from_table(table: Any, weight: Any) -> tuple[AbstractOperator, Sequence[Hashable]]:
    nodes = list(table.columns)
    if nodes == list(table.index) and nodes != [0, 1]:
        return adjacency(table.to_numpy(float), weight)[0], nodes
    if len(nodes) != 2:
        raise ValueError(
            f"A DataFrame of edges has two columns, not {len(nodes)}: pass "
            "adjacency(table[[source, target]], table[weight])[0]. In that of an adjacency matrix, "
            "the index equals the columns."
        )
    rows = list(table.itertuples(index=False, name=None))
    return adjacency(table.to_numpy() if nodes == [0, 1] else rows, weight)


def _lists_edges(graph: Any, weight: Any) -> bool:
    """Whether the rows are edges. Only 2 × 2 integers could also be a matrix."""
    is_list = isinstance(graph, list | tuple)
    if not (is_list or eqx.is_array(graph)) or isinstance(graph, Tracer):
        return False
    rows = np.asarray(graph) if is_list else graph
    if rows.shape != (2, 2):
        return rows.shape[1:] == (2,)
    if weight is not None or rows.dtype.kind in "OSTU" or isinstance(graph[0], tuple):
        return True
    if rows.dtype.kind not in "iu" or rows.tolist() == [[0, 1], [1, 0]]:
        return False
    if rows[0, 1] == rows[1, 0] or rows.max() <= 1:
        raise ValueError(
            f"{rows.tolist()} is ambiguous: an adjacency matrix, or two edges. Pass floats for a "
            "matrix, or a list of tuples for edges."
        )
    return True


def _from_edges(edges: Any, weight: Any) -> tuple[AbstractOperator, list[Hashable]]:
    weights = np.ma.asarray(np.ones(len(edges)) if weight is None else weight, float).filled(np.nan)
    if weights.shape != (len(edges),):
        raise ValueError(f"`weight` needs one number for each of {len(edges)} edges, not {weight}.")
    nodes, rows = distinct("graph", edges)
    pairs, first, same = np.unique(np.sort(rows, 1), axis=0, return_index=True, return_inverse=True)
    if not np.array_equal(weights[first][same.ravel()], weights, equal_nan=True):
        raise ValueError("An edge is listed twice with different weights. " + _DIRECTED)
    return as_square(_matrix(pairs, weights[first], len(nodes))), nodes.tolist()


def _matrix(pairs: np.ndarray, weights: np.ndarray, size: int) -> Any:
    """The symmetric matrix of these edges. A loop counts once, and parallel edges add."""
    across = pairs[:, 0] != pairs[:, 1]
    ends = np.vstack([pairs, pairs[across, ::-1]]).T
    return scipy.sparse.csr_array((np.append(weights, weights[across]), ends), (size, size))
