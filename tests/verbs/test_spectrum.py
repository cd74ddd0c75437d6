"""`spectrum`, its plots, and second-order analysis of a network, against dense results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats
from matrices import estimator

import jaxspec as js

ROWS = 200
KEY = jax.random.key(0)
VALUES = np.geomspace(0.1, 5, ROWS)
VECTORS = scipy.stats.ortho_group.rvs(ROWS, random_state=0)
MATRIX = (VECTORS * VALUES) @ VECTORS.T


def assert_near_gaussians(x, y, values, width):
    """Sixteen probes estimate tr f(A) with a variance of at most Σ f(λ)² / 8."""
    terms = scipy.stats.norm.pdf(np.asarray(x)[:, None], values, width) / len(values)
    stderr = np.sqrt(np.sum(terms**2, axis=1) / 8)
    assert np.all(abs(y - terms.sum(axis=1)) < 4 * stderr + 1e-6)


@pytest.fixture(scope="module")
def spectrum():
    return estimator.spectrum(MATRIX, key=KEY)


def test_error_bars_match_the_scatter():
    found = [
        estimator.spectrum(MATRIX, key=key).estimate(jnp.log) for key in jax.random.split(KEY, 100)
    ]
    scores = np.array([(each.value - np.log(VALUES).sum()) / each.stderr for each in found])
    assert abs(scores.mean()) < 0.4
    assert 0.75 < scores.std() < 1.35


def test_log_trace_exp_takes_scales_of_either_sign(spectrum):
    scales = np.array([[0.0, 0.5], [-2.0, 200.0]])
    exact = scipy.special.logsumexp(scales[..., None] * VALUES, axis=-1)
    error = abs(spectrum.log_trace_exp(scales) - exact)
    # One eigenvalue carries the last sum, so 16 probes leave it a noise of 35%.
    assert np.all(error <= np.array([[1e-12, 0.02], [0.05, 1.4]]))


def test_counts_and_densities(spectrum):
    edges = np.array([0.3, 1.0, 2.0, 4.0])
    exact = np.histogram(VALUES, edges)[0]
    assert np.all(abs(spectrum.count(edges[:-1], edges[1:]) - exact) < 4 * np.sqrt(exact / 8))
    assert spectrum.count() == pytest.approx(ROWS)
    x, y = spectrum.density()
    assert np.trapezoid(y, x) == pytest.approx(1)
    assert y.min() > -1e-9
    x, y = spectrum.density(width=0.2)
    assert_near_gaussians(x, y, VALUES, 0.2)


def test_an_atom_at_an_end_keeps_its_mass():
    values = np.append(np.zeros(ROWS - 10), np.arange(1, 11))
    found = estimator.spectrum(np.diag(values), key=KEY)
    x, y = found.density()
    assert np.trapezoid(y[x < 0.5], x[x < 0.5]) == pytest.approx(0.95, abs=1e-3)
    assert found.count(2.5, 6.5) == pytest.approx(4, abs=0.02)
    assert found.estimate(jnp.log).status == js.Status.unresolved


def test_what_the_moments_cannot_resolve_is_refused(spectrum):
    noiseless = estimator.spectrum(np.diag(VALUES), key=KEY)

    def step(sharpness):
        return lambda x: jnp.tanh(jnp.asarray(sharpness) * (x - 0.5))

    assert noiseless.sum(step(np.array(3.0))) == pytest.approx(np.tanh(3 * (VALUES - 0.5)).sum())
    for f in (step(np.array(300.0)), step(np.array(1e9))):
        with pytest.raises(js.Refusal, match="do not resolve"):
            noiseless.sum(f)
    with pytest.raises(js.Refusal, match="do not resolve"):
        spectrum.density(width=0.001)


def test_bad_input(spectrum):
    with pytest.raises(js.Refusal, match="not Hermitian"):
        estimator.spectrum(np.triu(MATRIX), key=KEY)
    quiet = estimator.spectrum(np.triu(MATRIX), key=KEY, throw=False)
    assert np.isnan([quiet.sum(jnp.log), quiet.count()]).all()
    assert "refused" in repr(quiet)
    assert "200 eigenvalues" in repr(spectrum)
    for call, message in [
        (lambda: spectrum.count(2, 1), "lower ≤ upper"),
        (lambda: spectrum.density(width=0), "positive"),
        (lambda: estimator.spectrum(MATRIX, key=KEY, method=js.Lanczos()), "one degree"),
        (lambda: estimator.spectrum(MATRIX, observable=np.eye(3), key=KEY), "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("method", [js.Chebyshev(12, chunk=5), js.Exact()], ids=["probes", "exact"])
def test_an_observable_and_its_gradients(method):
    parts = np.random.default_rng(1).normal(size=(2, 2, 12, 12))
    A, observable = (x + x.conj().T for x in parts[0] + 1j * parts[1])
    values, vectors = np.linalg.eigh(A / 5)
    exact = np.trace(observable @ (vectors * np.exp(values)) @ vectors.conj().T).real

    def total(t):
        operator = js.as_operator(A / 5).shift(t[0])
        return estimator.spectrum(operator, jnp.exp, t[1] * observable, key=KEY, method=method).sum(
            jnp.exp
        )

    value, gradient = jax.jit(jax.value_and_grad(total))(jnp.array([0.0, 1.0]))
    np.testing.assert_allclose([value, *gradient], exact, rtol=1e-5)


def test_the_hessian_of_a_trained_network():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3))
    y = np.sin(x @ [1.0, -0.5, 0.3]) + 0.1 * rng.normal(size=60)

    def predict(w):
        return jnp.tanh(x @ w[:60].reshape(3, 20)) @ w[60:]

    def misfit(outputs):
        return jnp.sum((outputs - y) ** 2) / (2 * 0.1**2)

    def loss(w, key=None):
        return misfit(predict(w)) + w @ w / 2

    w = js.minimize(loss, 0.3 * rng.normal(size=80), optax.adam(0.02), key=KEY, steps=500).params
    values = np.linalg.eigvalsh(jax.jit(jax.hessian(loss))(w))
    width = 0.02 * values.max()
    grid, density = estimator.spectrum(js.operators.Hessian(loss, w), key=KEY).density(width=width)
    assert_near_gaussians(grid, density, values, width)

    priors = np.geomspace(0.3, 300, 100)
    curvature = js.operators.GaussNewton(predict, misfit, w)
    found = estimator.spectrum(curvature, lambda x: jnp.log(x + priors[0]), key=KEY)
    logdets = jax.vmap(lambda prior: found.sum(lambda x: jnp.log(x + prior)))(priors)
    values = np.linalg.svd(jax.jit(jax.jacobian(predict))(w) / 0.1, compute_uv=False) ** 2
    exact = np.log(np.append(values, np.zeros(20)) + priors[:, None]).sum(axis=1)
    fit = 80 * np.log(priors) - priors * float(w @ w)
    best = np.argmax(fit - exact)
    assert 0 < best < 99
    assert priors[np.argmax(fit - logdets)] == pytest.approx(priors[best], rel=0.25)


def test_plots_draw_what_they_are_given(spectrum):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    first, second, third = figure.subplots(3)
    assert js.plot.density(spectrum, first, label="A") is first
    np.testing.assert_array_equal(first.lines[0].get_ydata(), spectrum.density()[1])
    estimate = spectrum.estimate(jnp.log)
    band = js.plot.convergence([estimate], second, exact=1.0).collections[0].get_paths()[0]
    np.testing.assert_allclose(np.unique(band.vertices[:, 1]), estimate.interval())
    fit = js.minimize(lambda x, key: x**2, 1.0, optax.sgd(0.25), key=KEY, steps=3)
    drawn = js.plot.history(fit, third).lines[0].get_xydata()
    np.testing.assert_allclose(drawn, [[0, 1], [1, 0.25], [2, 0.0625]])
