"""Selection against exhaustive search and exact greedy choices."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial

import jaxspec as js
from jaxspec.applications import selection
from jaxspec.applications.selection.exchange import Subset, volume

KEY = jax.random.key(0)
POINTS = np.random.default_rng(0).normal(size=(40, 3))
SIMILARITY = np.exp(-scipy.spatial.distance.cdist(POINTS, POINTS, "sqeuclidean") / 8)


def logdet(matrix, items):
    return np.linalg.slogdet(matrix[np.ix_(items, items)])[1]


def greedy(worth, count, k):
    items = []
    for _ in range(k):
        items.append(max(set(range(count)) - set(items), key=lambda j: worth([*items, j])))
    return items


def test_exchanges_end_where_no_swap_helps():
    subset = Subset(lambda item: SIMILARITY[item], np.ones(40), 8, 1e-16)
    assert subset.fill(volume())
    start = subset.logdet
    subset.exchange(volume())
    members = list(subset.members)
    assert start < subset.logdet == pytest.approx(logdet(SIMILARITY, members))
    for slot, item in itertools.product(range(8), range(40)):
        swapped = [*members[:slot], item, *members[slot + 1 :]]
        assert logdet(SIMILARITY, swapped) < subset.logdet + 2e-4


def test_diverse_does_as_well_as_greedy_on_an_unstored_kernel():
    kernel = js.operators.Kernel(
        lambda x, y: jnp.exp(-jnp.sum((x - y) ** 2) / 8), POINTS, store=False
    )
    quality = np.linspace(0.5, 2, 40)
    matrix = np.outer(quality, quality) * SIMILARITY
    picked = selection.diverse(kernel, 8, key=KEY, quality=quality)
    assert len(picked) == 8
    assert np.all(np.diff(picked) > 0)
    rival = greedy(lambda items: logdet(matrix, items), 40, 8)
    assert logdet(matrix, picked) >= logdet(matrix, rival)


def test_the_relaxation_alone_finds_a_diverse_set():
    weights = selection._relax(selection._Volume(js.as_operator(SIMILARITY / 0.3)), 40, 8, KEY, 60)
    assert weights.sum() == pytest.approx(8)
    draws = (np.random.default_rng(seed).choice(40, 8, replace=False) for seed in range(200))
    assert logdet(SIMILARITY, np.argsort(-weights)[:8]) > max(logdet(SIMILARITY, x) for x in draws)


def test_a_optimal_finds_the_best_sensors_on_a_path():
    precision = 2.05 * np.eye(30) - np.eye(30, k=1) - np.eye(30, k=-1)
    sensors = np.arange(28, -1, -2)

    def variance(items):
        readings = np.bincount(sensors[list(items)], minlength=30)
        return np.trace(np.linalg.inv(precision + np.diag(readings) / 0.1))

    picked = selection.a_optimal(precision, sensors, 2, key=KEY, noise=0.1)
    assert variance(picked) == pytest.approx(
        min(map(variance, itertools.combinations(range(15), 2)))
    )
    assert variance(picked) < variance(greedy(lambda items: -variance(items), 15, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: selection.diverse(SIMILARITY, 41, key=KEY), "41 of 40"),
        (lambda: selection.diverse(POINTS @ POINTS.T, 4, key=KEY), "rank 3"),
        (lambda: selection.diverse(np.triu(SIMILARITY), 4, key=KEY), "not Hermitian"),
        (lambda: selection.diverse(2 - SIMILARITY, 4, key=KEY), "semidefinite"),
        (lambda: selection.diverse(SIMILARITY, 4, key=KEY, quality=np.zeros(40)), "positive"),
        (lambda: selection.a_optimal(np.eye(3), [0, 3], 1, key=KEY), "from 0 to 2"),
        (lambda: selection.a_optimal(np.eye(3), [0, 1], 1, key=KEY, noise=0), "positive variance"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, js.Refusal), match=message):
        call()
