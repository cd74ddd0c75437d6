"""One contract for every degree law, and the optimality of the two that claim it."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxspec.degree import Adapted, Custom, Fixed, Optimal

DEGREES = np.arange(2048)
LAWS = {
    "optimal": Optimal,
    "adapted": Adapted,
    "fixed": Fixed,
    "poisson": lambda mean: Custom(lambda j: scipy.stats.poisson.sf(j - 1, mean)),
    "geometric": lambda mean: Custom((mean / (mean + 1)) ** DEGREES),
    "negative binomial": lambda mean: Custom(scipy.stats.nbinom.sf(DEGREES - 1, 5, 5 / (5 + mean))),
}
means, rhos = st.integers(1, 40), st.floats(1.05, 1.5)


def survival(name, mean, magnitudes, rho):
    return np.asarray(LAWS[name](mean).survival(jnp.asarray(magnitudes), jnp.asarray(rho)))


def weighted_variance(magnitudes, survival):
    used = slice(1, 150)
    return np.sum(magnitudes[used] ** 2 * (1 / np.maximum(survival[used], 1e-300) - 1))


@pytest.mark.parametrize("name", LAWS)
@given(mean=means, rho=rhos)
def test_law_sums_to_one_and_has_its_mean(name, mean, rho):
    chances = -np.diff(survival(name, mean, rho**-DEGREES, rho), append=0)
    assert chances.min() >= -1e-12
    np.testing.assert_allclose(chances.sum(), 1)
    np.testing.assert_allclose(chances @ DEGREES, mean)


@pytest.mark.parametrize("other", ["poisson", "geometric", "negative binomial"])
@given(mean=means, rho=rhos)
def test_optimal_has_less_variance_than_other_laws(other, mean, rho):
    magnitudes = rho**-DEGREES
    best, rival = (survival(name, mean, magnitudes, rho) for name in ("optimal", other))
    assert weighted_variance(magnitudes, best) < weighted_variance(magnitudes, rival)


@given(mean=means, rho=rhos)
def test_adapted_equals_optimal_on_geometric_coefficients_and_beats_it_on_log(mean, rho):
    geometric, log = rho**-DEGREES, rho**-DEGREES / np.maximum(DEGREES, 1)
    optimal = survival("optimal", mean, geometric, rho)
    np.testing.assert_allclose(survival("adapted", mean, geometric, rho), optimal, atol=1e-9)
    adapted = survival("adapted", mean, log, rho)
    assert weighted_variance(log, adapted) < weighted_variance(log, optimal)


@given(seed=st.integers(0, 1000))
def test_adapted_follows_the_isotonic_regression(seed):
    magnitudes = np.random.default_rng(seed).uniform(size=2048) * 0.9**DEGREES * (DEGREES < 100)
    shape = np.sqrt(scipy.optimize.isotonic_regression(magnitudes[1:] ** 2, increasing=False).x)
    scale = scipy.optimize.brentq(lambda c: np.minimum(c * shape, 1).sum() - 12, 0, 1e6)
    found = survival("adapted", 12, magnitudes, 1.1)
    np.testing.assert_allclose(found[1:], np.minimum(scale * shape, 1), atol=1e-9)


def test_a_survival_function_that_is_off_by_one_is_refused():
    with pytest.raises(ValueError, match=r"sf\(j - 1\)"):
        Custom(scipy.stats.poisson.sf(DEGREES, 3))
