"""Graph measures against networkx and dense eigenvalues."""

import itertools

import jax
import numpy as np
import pytest
import scipy.special

import jaxspec as js
from jaxspec.applications import networks

nx = pytest.importorskip("networkx")
KEY = jax.random.key(0)


def log_index(graph, edges=()):
    matrix = nx.to_numpy_array(nx.Graph([*graph.edges, *edges]), weight=None)
    return scipy.special.logsumexp(np.linalg.eigvalsh(matrix))


@pytest.mark.parametrize("method", [js.Chebyshev(34), js.Exact()], ids=["probes", "exact"])
def test_a_weighted_graph_gives_the_numbers_of_networkx(method):
    graph = nx.relabel_nodes(nx.karate_club_graph(), lambda node: f"member {33 - node}")
    graph.add_edge("member 3", "member 3", weight=5)
    exact = nx.subgraph_centrality(graph)
    found = networks.log_subgraph_centrality(graph, key=KEY, method=method)
    np.testing.assert_allclose(
        np.exp(found), [exact[node] for node in networks.adjacency(graph)[1]]
    )
    connectivity = networks.natural_connectivity(graph, method=js.Exact())
    assert connectivity == pytest.approx(np.log(nx.estrada_index(graph) / 34))


def test_every_form_of_graph_gives_one_matrix():
    expected = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 1]])
    edges = [(30, 30), (20, 10), (10, 20), (20, 30)]
    operator, nodes = networks.adjacency(np.array(edges))
    assert nodes == [10, 20, 30]
    for found in (operator, networks.adjacency(nx.MultiGraph(sorted(edges)))[0]):
        np.testing.assert_array_equal(found.to_dense(), expected)
    weighted = nx.karate_club_graph()
    found = networks.adjacency(weighted, "weight")[0].to_dense()
    np.testing.assert_array_equal(found, nx.to_numpy_array(weighted))
    for directed in (nx.DiGraph(edges), np.triu(expected)):
        with pytest.raises(ValueError, match="directed"):
            networks.natural_connectivity(directed, key=KEY)


def test_tables_and_two_by_two_arrays_are_read_as_meant():
    pandas = pytest.importorskip("pandas")
    path = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    table = pandas.DataFrame({"from": ["a", "b"], "to": ["b", "c"]})
    forms = table, pandas.DataFrame(path, list("abc"), list("abc")), [(0, 1), (1, 2)]
    for graph in forms:
        np.testing.assert_array_equal(networks.adjacency(graph)[0].to_dense(), path)
    assert networks.adjacency(table)[1] == ["a", "b", "c"]
    np.testing.assert_array_equal(networks.adjacency(np.eye(2))[0].to_dense(), np.eye(2))
    mistakes = {
        "ambiguous": np.array([[0, 2], [2, 0]]),
        "two columns": table.assign(weight=1),
        "NaN": [("a", "b"), ("b", np.nan), ("a", "c")],
        "masked": np.ma.masked_equal([[0, 1], [1, 2], [2, -999]], -999),
    }
    for message, graph in mistakes.items():
        with pytest.raises((ValueError, TypeError), match=message):
            networks.adjacency(graph)
    with pytest.raises(ValueError, match="only 3 pairs"):
        networks.edges_to_add(table, 10**9, key=KEY)


def test_added_edges_beat_random_and_degree_based_ones():
    graph = nx.random_geometric_graph(60, 0.2, seed=0)
    free = list(nx.non_edges(graph))
    by_degree = sorted(free, key=lambda pair: -graph.degree[pair[0]] * graph.degree[pair[1]])
    picked = networks.edges_to_add(graph, 8, key=KEY)
    assert len(set(picked)) == 8
    assert not any(u == v or graph.has_edge(u, v) for u, v in picked)
    rivals = [by_degree[:8], *(np.random.default_rng(s).choice(free, 8) for s in range(10))]
    assert log_index(graph, picked) > max(log_index(graph, edges) for edges in rivals)

    allowed = [*by_degree[-8:], *itertools.islice(graph.edges, 3), by_degree[-1][::-1]]
    picked = networks.edges_to_add(graph, 8, key=KEY, candidates=allowed)
    assert set(map(frozenset, picked)) == set(map(frozenset, by_degree[-8:]))
    with pytest.raises(ValueError, match="only 7"):
        networks.edges_to_add(graph, 8, key=KEY, candidates=allowed[1:])
