"""The search for bounds from several vectors at once, which large dense matrices use."""

import jax
import numpy as np
from matrices import KEY

import jaxspec as js
from jaxspec.methods import bounds

# An isolated eigenvalue at each end is what a search is most likely to miss.
VALUES = np.concatenate([[0.8], np.linspace(1, 2, 998), [2.2]])


def certified(operator, steps, count):
    def one(key):
        never = np.False_
        return bounds.search(operator, key, np.float64(1), steps, lambda _: never).certified

    return jax.jit(lambda keys: jax.lax.map(one, keys))(jax.random.split(KEY, count))


def test_eight_vectors_certify_tighter_bounds_than_one_in_as_many_steps():
    alone = certified(js.operators.Diagonal(VALUES), 8, 50)
    together = certified(js.operators.Dense(np.diag(VALUES)), 8, 50)
    assert together.lower.max() <= 0.8 and together.upper.min() >= 2.2
    assert together.upper.mean() - 2.2 < 0.6 * (alone.upper.mean() - 2.2)


def test_the_failure_probability_holds_for_several_vectors(monkeypatch):
    monkeypatch.setattr(bounds, "FAILURE_PROBABILITY", 0.2)
    found = certified(js.operators.Dense(np.diag(VALUES)), 4, 200)
    assert np.mean((found.lower > 0.8) | (found.upper < 2.2)) <= 0.2
