"""Sharp functions, cancellation, singular points and hidden noise: each is right, or refused."""

import jax
import jax.numpy as jnp
import networkx
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from matrices import KEY, estimator, grid_laplacian, keys, with_spectrum

import jaxspec as js
from jaxspec.functions import inverse, log, power

GRID = grid_laplacian(20).astype(np.float32)
VALUES, VECTORS = np.linalg.eigh(GRID.toarray().astype(float))
VALUES, UNIT = np.maximum(VALUES, 0), np.eye(400)[210]


def sharp(xp, weights, x):
    waves = xp.cos(100 * x), xp.cos(750 * x), xp.cos(60 * xp.sqrt(x)), xp.cos(750 * xp.sqrt(x))
    fermi, peak = xp.exp(-xp.logaddexp(0, 1000 * (x - 3))), xp.exp(-(((x - 4) / 8e-3) ** 2) / 2)
    return xp.sum(weights * xp.stack([*waves, fermi, peak], axis=-1), axis=-1)


@pytest.mark.parametrize("rtol", [None, 1e-2])
def test_sharp_and_oscillating_functions_are_resolved(rtol):
    for weights in np.eye(6, dtype=np.float32):
        found = estimator.apply(lambda x, w=weights: sharp(jnp, w, x), GRID, UNIT, rtol, key=KEY)
        exact = VECTORS @ (sharp(np, weights, VALUES) * VECTORS[210])
        assert np.linalg.norm(found - exact) < 3e-3 * np.linalg.norm(exact), weights


def test_a_root_of_a_singular_matrix_meets_its_tolerance():
    exact = VECTORS @ (np.sqrt(VALUES) * VECTORS[210])
    found = estimator.apply(power(0.5), GRID, UNIT, 1e-3)
    assert np.linalg.norm(found - exact) < 1e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("method", [js.Chebyshev(), js.Auto()], ids=["Chebyshev", "Auto"])
def test_a_form_far_below_the_largest_exponential(method):
    lollipop = np.pad(networkx.to_numpy_array(networkx.lollipop_graph(30, 20)), (0, 51))
    ladder = np.diag(np.arange(-50.0, 51)) + np.eye(101, k=1) + np.eye(101, k=-1)
    for matrix, row, exact in [(lollipop, 49, 1.590637), (ladder, 50, 2.419226)]:
        unit, single = np.eye(101)[row], matrix.astype(np.float32)
        found = js.quadratic_form(jnp.exp, single, unit, key=KEY, method=method)
        np.testing.assert_allclose(found, exact, rtol=2e-4)


def test_rtol_is_relative_to_the_result():
    with pytest.raises(js.Refusal, match="float64"):
        estimator.apply(jnp.exp, -5000 * GRID, UNIT, 1e-4)
    found = estimator.apply(jnp.exp, -5000 * GRID.astype(float), UNIT, 1e-4)
    np.testing.assert_allclose(found, 1 / 400, rtol=1e-4)


def test_sums_over_singular_values_without_smoothing():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 64)))[0] for rows in (100, 64))
    spiked = ((left * np.r_[1, np.full(63, 1e-4)]) @ right).astype(np.float32)
    np.testing.assert_allclose(js.nuclear_norm(spiked, key=KEY), 1.0063, rtol=1e-5)
    with pytest.raises(js.Refusal, match="too close to 0"):
        estimator.nuclear_norm(spiked, key=KEY)
    assert js.nuclear_norm(0 * spiked) == 0
    assert abs(estimator.nuclear_norm(0 * spiked, key=KEY)) < 1e-5


@pytest.mark.parametrize("method", [js.Chebyshev(), js.Auto()], ids=["Chebyshev", "Auto"])
def test_an_infinite_derivative_is_refused(method):
    @jax.jit
    @jax.grad
    def slope(shift):
        return js.von_neumann_entropy(js.as_operator(GRID).shift(shift), key=KEY, method=method)

    np.testing.assert_allclose(slope(0.01), -np.sum(np.log(VALUES + 0.01) + 1), rtol=0.02)
    with pytest.raises(js.Refusal, match=r"^.{0,70}The derivative is infinite"):
        slope(0.0).block_until_ready()


def test_a_count_beside_a_cluster_is_refused_and_has_a_range():
    values = np.r_[0.05 * np.random.default_rng(0).normal(size=197), np.geomspace(1.5, 3000, 203)]
    found = estimator.spectrum(scipy.sparse.diags_array(values), key=KEY)
    with pytest.raises(js.Refusal, match="count_range"):
        found.count(1, None)
    lower, upper = found.count_range(np.array([1, 500]), None)
    assert np.all((lower <= np.array([203, 48])) & (upper >= np.array([203, 48])))
    assert upper[1] - lower[1] < 30
    assert found.count(500, None) == pytest.approx(48, abs=1)


def test_a_gauss_newton_matrix_is_known_to_be_semidefinite():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(30, 3)).astype("f"), rng.normal(size=80).astype("f")

    def predict(w):
        return 5 * jnp.tanh(x @ w[:60].reshape(3, 20)) @ w[60:]

    def resolved(x):
        return jnp.log(x + 0.01)

    curvature = js.operators.GaussNewton(predict, lambda y: y @ y / 2, weights)
    result = estimator.spectrum(curvature, resolved, key=KEY).estimate(resolved)
    singular = np.linalg.svdvals(np.asarray(jax.jit(jax.jacobian(predict))(weights), float))
    exact = np.log(singular**2 + 0.01).sum() + 50 * np.log(0.01)
    assert result.ok and abs(result.value - exact) < 4 * result.stderr


@pytest.mark.parametrize("f", [log, inverse], ids=["log", "inverse"])
def test_error_bars_hold_a_pair_of_rows_that_the_repeats_agree_on(f):
    weak = 1e-4 * scipy.sparse.random_array((600, 600), density=0.005, rng=0)
    matrix = (scipy.sparse.eye_array(600) + weak + weak.T).tolil()
    colors = np.asarray(js.as_operator(matrix).colors(8))
    method, (i, j) = js.Chebyshev(js.probes.Colored(colors)), np.flatnonzero(colors == 0)[:2]
    matrix[i, j] = matrix[j, i] = 0.99
    truth, operator = f(np.linalg.eigvalsh(matrix.toarray())).sum(), js.as_operator(matrix)
    results = [js.estimate(f, operator, key=key, method=method) for key in keys(40)]
    assert sum(abs(x.value - truth) <= x.half_width() for x in results) >= 37
    pooled = js.estimate(f, operator, key=KEY, method=method, atol=1.0)
    assert pooled.ok and abs(pooled.value - truth) < 4 * pooled.stderr


@pytest.mark.parametrize("f", [inverse, log], ids=["positive", "of both signs"])
def test_entries_have_error_bars_that_hold_and_a_tolerance(f):
    operator, rows = js.as_operator(GRID.astype(float)).shift(0.2), np.arange(399)[:, None]
    exact = ((VECTORS * f(VALUES + 0.2)[None, :]) @ VECTORS.T)[rows, rows + np.arange(2)]
    arguments = f, operator, rows, rows + np.arange(2)
    results = [estimator.estimate_entries(*arguments, key=key) for key in keys(8)]
    errors = np.array([abs(x.value - exact) for x in results])
    assert np.all(np.mean(errors <= [x.half_width() for x in results], axis=(0, 1)) >= 0.92)
    assert np.mean([x.stderr**2 for x in results]) < 4 * np.mean(errors**2)
    tight = estimator.estimate_entries(*arguments, key=KEY, atol=0.1)
    assert tight.ok and tight.probes > 16 and np.mean(abs(tight.value - exact) <= 0.1) > 0.95


def test_options_are_kept_or_refused():
    shifted = GRID + scipy.sparse.eye_array(400, dtype=np.float32)
    assert js.estimate(log, shifted, key=KEY, method=js.Chebyshev(probes=95)).probes == 95
    for call in (js.bounds, lambda *args, **kwargs: js.solve(*args, UNIT, **kwargs)):
        with pytest.raises(ValueError, match="only traces"):
            call(shifted, key=KEY, method=js.Lanczos())


def test_absurd_sizes_are_refused_with_the_limit():
    large = js.operators.Matvec(lambda v: v, jax.ShapeDtypeStruct((10**7,), np.float32))
    for call in [
        lambda: js.degree.Adapted(10**9),
        lambda: js.Chebyshev(probes=10**9),
        lambda: js.logdet(large, key=KEY, method=js.Chebyshev(probes=10**5)),
        lambda: js.logdet(large, key=KEY, method=js.Lanczos(steps=1000)),
    ]:
        with pytest.raises(ValueError, match="limit"):
            call()


def test_an_ill_conditioned_matrix_is_not_called_singular():
    with pytest.raises(js.Refusal, match=r"ill-conditioned.*Exact.*max_degree") as refusal:
        estimator.trace_inverse(with_spectrum(np.geomspace(1e-9, 1, 400)), key=KEY)
    assert "singular" not in str(refusal.value)


def test_no_advice_changes_the_answer_of_a_matrix_that_is_not_hermitian():
    matrix = np.array([[1, 0.9], [-0.9, 1]])
    with pytest.raises(js.Refusal, match=r"Gram\(A\)") as refusal:
        js.logdet(matrix)
    assert "A.T" not in str(refusal.value)
    np.testing.assert_allclose(js.logdet(js.operators.Gram(matrix)) / 2, np.log(1.81))


def test_the_noise_of_a_named_law_is_not_taken_for_round_off():
    spectrum = np.linspace(0.2, 3, 60)
    method = js.Chebyshev(js.probes.Rademacher(4), js.degree.Optimal(3), (0.1, 3.5), max_degree=128)
    A = js.as_operator(np.diag(spectrum))
    draws = jax.vmap(lambda key: js.spectral_sum(log, A, key=key, method=method))(keys(400))
    assert abs(draws.mean() - np.log(spectrum).sum()) < 4 * draws.std() / 400**0.5
