"""Gaussian processes against dense formulas in NumPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from matrices import KEY, keys

import jaxspec as js
from jaxspec.applications import gp
from jaxspec.applications.gp import fitting, objective
from jaxspec.applications.gp import posterior as posterior_module


@eqx.filter_jit
def pairwise(kernel, left, right):
    return jax.vmap(jax.vmap(kernel.__call__, (None, 0)), (0, None))(left, right)


def gram(kernel, left, right=None):
    right = left if right is None else right
    left, right = (np.asarray(x, float).reshape(len(x), -1) for x in (left, right))
    return np.asarray(pairwise(kernel, left, right))


def dense_posterior(kernel, x, y, noise, at):
    cross = gram(kernel, x, at)
    weights = np.linalg.solve(gram(kernel, x) + noise * np.eye(len(x)), cross)
    return weights.T @ y, gram(kernel, at) - cross.T @ weights


def mesh(*sizes):
    return np.indices(sizes).reshape(len(sizes), -1).T


@pytest.fixture(scope="module")
def series():
    """Integer times, unsorted, with gaps and repeats, and a smooth signal."""
    random = np.random.default_rng(0)
    times = random.integers(400, size=300)
    return times, np.sin(times / 9) + np.cos(times / 23) + 0.2 * random.normal(size=300)


@pytest.mark.parametrize("nu", [0.5, 1, 1.5, 2.5, 3, 3.5])
def test_matern_is_the_bessel_formula(nu):
    kernel, offset = gp.Matern(nu, [0.5, 2.0], 3.0), np.array([0.3, -1.1])
    s = np.sqrt(2 * nu) * np.linalg.norm(offset / [0.5, 2.0])
    expected = 3 * 2 ** (1 - nu) / scipy.special.gamma(nu) * s**nu * scipy.special.kv(nu, s)
    np.testing.assert_allclose(kernel(offset, 0 * offset), expected, rtol=1e-12)
    closer = np.linalg.norm(offset / 9 / [0.5, 2.0]) * np.sqrt(2 * nu)
    ratio = scipy.special.kv(nu, closer) / scipy.special.kv(nu, s) / 9**nu
    np.testing.assert_allclose(kernel(offset / 9, 0 * offset), expected * ratio, rtol=1e-12)
    at_zero = jax.jit(jax.grad(lambda kernel: kernel(offset, offset)))(kernel)
    np.testing.assert_allclose([*at_zero.lengthscale, at_zero.variance], [0, 0, 1], atol=1e-12)


@pytest.mark.parametrize("nu", [1.5, 2, 2.5, 4.5])
def test_matern_has_its_derivatives_at_coincident_points(nu):
    """They are the moments of its spectral density, which is Student's t."""
    derivative, points = (lambda x: gp.Matern(nu)(x, 0.0)), np.array([0, 1e-30, 1e-12], np.float32)
    for order in range(1, min(int(2 * nu), 7)):
        derivative = jax.jacfwd(derivative)
        expected = (1j**order).real * scipy.stats.t(2 * nu).moment(order)
        with jax.enable_x64(False):
            found = jax.jit(jax.vmap(derivative))(points)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-8)


def test_the_curvature_of_a_mean_at_a_training_point():
    mean = gp.condition(gp.Matern(2.5), [0, 3], [1, 0], 0.1).mean
    assert jax.jit(jax.grad(jax.grad(lambda x: mean(x)[0])))(0.0) == pytest.approx(-1.5179, 1e-4)


def test_sums_and_products_take_numbers_and_functions():
    kernel = 2 * gp.RBF(0.5) * gp.Custom(lambda a, b, c: c + a @ b, c=3) + (lambda a, b: a @ b) + 1
    np.testing.assert_allclose(kernel(np.ones(1), np.full(1, 2.0)), 10 * np.exp(-2) + 3)


def test_a_composite_kernel_shows_its_values():
    kernel = 2 * sum([gp.RBF(0.5), gp.Custom(np.dot, c=[3, 4])])
    assert repr(kernel) == "(RBF(lengthscale=0.5, variance=1) + Custom(dot, c=[3, 4])) * 2"


def tilted(left, right):
    """Stationary, but not even in each coordinate alone."""
    return jnp.exp(-(jnp.sum(left - right) ** 2) / 9 - jnp.sum((left - right) ** 2) / 20)


SHUFFLED = np.random.default_rng(0).permutation(72)
LAYOUTS = {
    "gaps and repeats": (gp.Matern(1.5, 0.3), 1.7e9 + 0.1 * (SHUFFLED[:50] // 2), 0.1, 1e-5),
    "kronecker": (gp.RBF([1.0, 4.0], 2.0), mesh(9, 8)[SHUFFLED] * [0.5, 2], [0.5, 2], 1e-12),
    "convolution": (gp.RBF() + tilted, mesh(9, 8)[SHUFFLED[:60]], 1, 1e-12),
    "interpolated": (gp.RBF(2.0), np.random.default_rng(0).uniform(-3, 3, (50, 2)), 0.25, 1e-4),
}


@pytest.mark.parametrize(("kernel", "x", "grid", "error"), LAYOUTS.values(), ids=LAYOUTS)
def test_grids_give_the_kernel_matrix(kernel, x, grid, error):
    matrix = jax.jit(lambda: gp.covariance(kernel, x, 0.1, grid=grid).to_dense())()
    np.testing.assert_allclose(matrix, gram(kernel, x) + 0.1 * np.eye(len(x)), atol=error)


def test_the_likelihood_and_its_gradient_are_unbiased():
    x = mesh(16, 15)[np.random.default_rng(0).permutation(240)[:200]]
    y = np.sin(x @ [0.3, 0.2]) + 0.1 * np.random.default_rng(1).normal(size=200)
    distances = np.linalg.norm(x[:, None] - x[None], axis=-1)

    def exact(theta):
        s = np.sqrt(3) * distances / theta[0]
        matrix = theta[1] * (1 + s) * np.exp(-s) + theta[2] * np.eye(200)
        return scipy.stats.multivariate_normal.logpdf(y, cov=matrix)

    def estimate(theta, key):
        options = {"key": key, "grid": 1, "method": js.Chebyshev()}
        return gp.log_likelihood(gp.Matern(1.5, *theta[:2]), x, y, theta[2], **options)

    theta, draw = np.array([4.0, 0.7, 0.02]), jax.jit(jax.value_and_grad(estimate))
    draws = np.array([np.append(*draw(theta, key)) for key in keys(50)])
    slopes = [(exact(theta + step) - exact(theta - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    errors = draws.std(axis=0, ddof=1) / 50**0.5
    assert np.all(abs(draws.mean(axis=0) - [exact(theta), *slopes]) < 4 * errors)
    assert np.all(errors < 0.02 * abs(draws.mean(axis=0)))


def test_the_posterior_is_the_dense_one(series, monkeypatch):
    kernel, at = gp.RBF(12.0, 0.8), np.array([-30, 7, 8, 150, 151, 410])
    posterior = gp.condition(kernel, *series, 0.05, grid=1)
    mean, covariance = dense_posterior(kernel, *series, 0.05, at)
    np.testing.assert_allclose(posterior.mean(at), mean, atol=1e-8)
    np.testing.assert_allclose(posterior.variance(at), np.diag(covariance), rtol=1e-6)

    def assert_distributed(samples):
        white = np.linalg.solve(np.linalg.cholesky(covariance), (samples - mean[None]).T)
        assert abs(white.mean(axis=1)).max() < 4 / 400**0.5
        assert abs(np.cov(white) - np.eye(6)).max() < 4 * (2 / 400) ** 0.5

    assert_distributed(posterior.sample(at, KEY, 400))
    # The routes for many points, on few.
    monkeypatch.setattr(posterior_module, "_DENSE_SAMPLES", 0)
    monkeypatch.setattr(posterior_module, "_DIRECT_ENTRIES", 0)
    np.testing.assert_allclose(posterior.mean(at), mean, atol=1e-8)
    assert_distributed(posterior.sample(at, KEY, 400))


def test_interpolation_is_accurate_or_refused(series):
    x, y = series[0] + np.random.default_rng(0).uniform(size=300), series[1]
    mean, _ = dense_posterior(gp.RBF(12.0), x, y, 0.05, x[:5] + 0.3)
    posterior = gp.condition(gp.RBF(12.0), x, y, 0.05, grid=1)
    np.testing.assert_allclose(posterior.mean(x[:5] + 0.3), mean, atol=1e-4)
    with pytest.raises(js.Refusal, match="finer"):
        gp.covariance(gp.RBF(0.4), x, 0.05, grid=1)


def test_fit_finds_the_optimum_at_any_scale_in_float32(series):
    pandas = pytest.importorskip("pandas")
    times, values = series
    squares = (times[:, None] - times[None]) ** 2

    def exact(logs):
        length, variance, noise = np.exp(logs)
        matrix = variance * np.exp(-squares / (2 * length**2)) + noise * np.eye(300)
        centered = values - values.mean()
        return (centered @ np.linalg.solve(matrix, centered) + np.linalg.slogdet(matrix)[1]) / 2

    best = scipy.optimize.minimize(exact, np.log([15, 1, 0.04]), method="L-BFGS-B").fun

    def excess(posterior, scale):
        found = [posterior.kernel.lengthscale, posterior.kernel.variance, posterior.noise]
        return exact(np.log(np.array(found, float) / [3600, scale**2, scale**2])) - best

    for scale in (1e-6, 1e6):
        x, y = pandas.Series(1_700_000_000 + 3600 * times), pandas.Series(scale * (values + 500))
        with jax.enable_x64(False):
            posterior = gp.fit(gp.RBF(), x, y, key=KEY)
            predictions = np.asarray(posterior.mean(x))
        assert excess(posterior, scale) < 0.1
        assert len(posterior.losses) < 15 and predictions.dtype == np.float32
        assert np.std(predictions / scale - values - 500) < 0.21

    with jax.enable_x64(False):
        noisy = [gp.fit(gp.RBF(), x, y, key=key, method=js.Chebyshev(64)) for key in keys(8)]
        assert np.mean([excess(each, scale) for each in noisy]) < 0.1
        with pytest.warns(UserWarning, match="not converged"):
            gp.fit(gp.RBF(), x, y, key=KEY, steps=1)
        with pytest.warns(UserWarning, match="float64"):
            gp.fit(gp.RBF(), x, np.sin(times / 9), key=KEY)


def test_a_fit_to_smooth_data_keeps_above_round_off_as_its_kernel_grows(monkeypatch):
    # Without noise, the likelihood favors ever longer and larger kernels, which float32 refuses.
    monkeypatch.setattr(fitting, "_PILOT_ABOVE", 0)
    x = np.random.default_rng(0).normal(size=(700, 4))
    y = np.sin(x[:, 0]) * x[:, 1] + np.tanh(x[:, 2] + x[:, 3])
    with jax.enable_x64(False), pytest.warns(UserWarning, match="float64"):
        posterior = gp.fit(gp.Matern(1.5, np.ones(4)), x[:600], y[:600], method=js.Exact())
    matrix = gram(posterior.kernel, x[:600])
    round_off = np.finfo(np.float32).eps * np.sqrt(np.sum(matrix**2) / 600)
    assert 150 < posterior.noise / round_off < 300
    means, _ = dense_posterior(posterior.kernel, x[:600], y[:600], posterior.noise, x[600:])
    assert np.median(abs(means - y[600:])) < 0.03


def test_a_start_that_round_off_refuses_gets_more_noise(series, monkeypatch):
    times, values = series
    with jax.enable_x64(False):
        usual = gp.fit(gp.RBF(), times, values, key=KEY)
        lifted = objective.lifted
        # With a tenth of the usual floor, the first starts are refused.
        monkeypatch.setattr(objective, "lifted", lambda model, room: lifted(model, room - 2.3))
        fitted = gp.fit(gp.RBF(15.0), times, values, key=KEY, noise=1e-12, guess=False)
    np.testing.assert_allclose(fitted.noise, usual.noise, rtol=0.05)


def test_unix_times_are_right_or_refused_with_any_kernel(series):
    times, y = 1_700_000_003 + 7 * series[0], series[1]

    def custom(a, b):
        return jnp.exp(-jnp.sum((a - b) ** 2) / (2 * 84**2))

    expected = gram(gp.RBF(84.0), times) + 0.05 * np.eye(300)
    with jax.enable_x64(False):
        traced = jax.jit(lambda x: gp.covariance(gp.RBF(84.0), x, 0.05).to_dense())(times)
        on_grid = jax.jit(lambda: gp.covariance(custom, times, 0.05, grid=7).to_dense())()
        for kernel in (custom, gp.RBF(1e6, 1e3) + custom):
            with pytest.raises(js.Refusal, match="moves the points"):
                gp.covariance(kernel, times, 0.05)
        with pytest.raises(js.Refusal, match="moves the points"):
            gp.log_likelihood(custom, times, y, 0.05, method=js.Exact())
        with pytest.raises(js.Refusal, match="moves the points"):
            gp.covariance(gp.RBF(84.0), np.append(times, 0), 0.05)
    np.testing.assert_allclose([traced, on_grid], [expected, expected], atol=1e-5)


def test_the_three_calls_agree_on_the_mean_and_leave_masked_rows_out(series):
    x, y = series[0], series[1] + 10
    hidden = np.ma.masked_equal([*x, 5, -999], -999), np.ma.masked_equal([*y, -999, 0], -999)
    with jax.enable_x64(False):
        fitted = gp.fit(gp.RBF(), *hidden, key=KEY)
        parameters = fitted.kernel, *hidden, fitted.noise
        again = gp.condition(*parameters)
        value = gp.log_likelihood(*parameters, method=js.Exact())
        means = [each.mean([5, 900]) for each in (fitted, again)]
    expected = dense_posterior(fitted.kernel, x, y - y.mean(), fitted.noise, [5, 900])[0] + y.mean()
    np.testing.assert_allclose(means, [expected, expected], rtol=1e-4)
    matrix = gram(fitted.kernel, x) + fitted.noise * np.eye(300)
    exact = scipy.stats.multivariate_normal.logpdf(y - y.mean(), cov=matrix)
    assert value == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("grid", [None, 25], ids=["scattered", "interpolated"])
def test_a_posterior_is_restored_into_a_template_of_the_same_shape(tmp_path, grid):
    x, other = np.random.default_rng(0).uniform(0, 500, (2, 12, 1))
    x[:2, 0] = other[:2, 0] = 0, 510
    x, y, path = x + 4_512_345.678, np.sin(x[:, 0] / 99), tmp_path / "posterior.eqx"
    expected, _ = dense_posterior(gp.RBF(99.0), x, y, 0.1, x + 3)
    with jax.enable_x64(False):
        eqx.tree_serialise_leaves(path, gp.condition(gp.RBF(99.0), x, y, 0.1, grid=grid, mean=0))
        template = gp.condition(gp.RBF(200.0), other, 0 * y, 1.0, grid=grid)
        restored = eqx.tree_deserialise_leaves(path, template)
        found = restored.mean(x + 3), jax.jit(lambda posterior: posterior.mean(x + 3))(restored)
        gp.save(path.with_suffix(".npz"), restored)
        assert eqx.tree_equal(gp.load(path.with_suffix(".npz"), gp.RBF()), restored)
        if grid:
            wider = gp.condition(gp.RBF(200.0), 2 * other, y, 1.0, grid=grid)
            with pytest.raises(RuntimeError, match="shape"):
                eqx.tree_deserialise_leaves(path, wider)
    np.testing.assert_allclose(found, [expected, expected], atol=1e-3 if grid else 1e-5)


def test_known_noise_and_a_trend_are_universal_kriging(series):
    random, x, at = np.random.default_rng(1), series[0][:60], np.array([7, 150, 900])
    variances, height = random.uniform(0.02, 0.3, 60), 4e6 + random.normal(size=60)
    y = np.sin(x / 30) + 2 * (height - 4e6) + 50 + variances**0.5 * random.normal(size=60)
    H, new = np.column_stack([np.ones(60), height - 4e6]), np.array([[1, 0], [1, 3], [1, -9.0]])
    squares = (x[:, None] - x[None]) ** 2

    def kriging(logs):
        C = np.exp(logs[1] - squares / (2 * np.exp(2 * logs[0]))) + np.diag(variances)
        solved = np.linalg.solve(C, H)
        beta = np.linalg.solve(H.T @ solved, solved.T @ y)
        return -scipy.stats.multivariate_normal.logpdf(y - H @ beta, cov=C), C, solved, beta

    options, trend = {"grid": 1, "trend": height}, 4e6 + new[:, 1]
    fitted = gp.fit(gp.RBF(), x, y, noise=variances, method=js.Exact(), **options)
    np.testing.assert_array_equal(fitted.noise, variances)
    logs = np.log([fitted.kernel.lengthscale, fitted.kernel.variance])
    loss, C, solved, beta = kriging(logs)
    assert loss < scipy.optimize.minimize(lambda logs: kriging(logs)[0], logs).fun + 0.01
    found = gp.log_likelihood(fitted.kernel, x, y, variances, method=js.Exact(), **options)
    assert found == pytest.approx(-loss)
    np.testing.assert_allclose(
        gp.covariance(fitted.kernel, x, variances, grid=1).to_dense(), C, 0, 1e-9
    )

    cross = gram(fitted.kernel, x, at)
    weights, rest = np.linalg.solve(C, cross), new - cross.T @ solved
    covariance = gram(fitted.kernel, at) - cross.T @ weights
    variance = np.diag(covariance + rest @ np.linalg.solve(H.T @ solved, rest.T))
    for each in (fitted, gp.condition(fitted.kernel, x, y, fitted.noise, **options)):
        np.testing.assert_allclose(each.mean(at, trend=trend), weights.T @ y + rest @ beta)
    np.testing.assert_allclose(fitted.variance(at, trend=trend), variance, rtol=1e-6)
    draws = fitted.sample(at, KEY, 3200, trend=trend)
    np.testing.assert_allclose(draws.var(axis=0), variance, rtol=4 * (2 / 3200) ** 0.5)
    with pytest.raises(TypeError, match="Pass `trend`"):
        fitted.mean(at)


class Linear(eqx.Module):
    weights: jax.Array

    def __call__(self, left, right):
        return (left @ self.weights) * (right @ self.weights)


def test_fit_trains_ard_and_the_parameters_of_a_users_kernel():
    random = np.random.default_rng(0)
    x = random.normal(size=(80, 2))
    y = np.sin(2 * x[:, 0]) + 3 * x[:, 1] + 0.05 * random.normal(size=80)
    kernel = gp.RBF(np.ones(2)) + Linear(jnp.array([0.5, 0.5]))
    fitted = gp.fit(kernel, x, y, method=js.Exact()).kernel
    assert fitted.left.lengthscale[1] > 10 * fitted.left.lengthscale[0]
    assert abs(abs(fitted.right.function.weights[1]) - 3) < 0.5


X, Y = np.arange(4.0), np.ones(4)
MISTAKES = {
    "NaN or infinite values, the first in row 2": lambda: gp.fit(gp.RBF(), X, [1, 1, np.nan, 1]),
    r"y must have shape \(4,\)": lambda: gp.condition(gp.RBF(), X, Y[:3], 0.1),
    "times in a unit": lambda: gp.condition(gp.RBF(), X.astype("datetime64[s]"), Y, 0.1),
    "noise must be positive": lambda: gp.condition(gp.RBF(), X, Y, 0.0),
    "lengthscale must be positive": lambda: gp.RBF(-1.0),
    "`nu` is": lambda: gp.Matern(0.7),
    "2 length scales": lambda: gp.condition(gp.RBF([1, 2]), X, Y, 0.1),
    "is the spacing": lambda: gp.condition(gp.RBF(), X, Y, 0.1, grid=X),
    "wider spacing": lambda: gp.condition(gp.RBF(), X, Y, 0.1, grid=1e-9),
    "stationary": lambda: gp.condition(lambda a, b: a @ b, X, Y, 0.1, grid=1),
    "Close over": lambda: jax.jit(lambda x: gp.condition(gp.RBF(), x, Y, 0.1, grid=1))(X),
    "limit is 1,000,000 points": lambda: gp.covariance(gp.RBF(), np.zeros(10**6 + 1), 0.1),
    "too large": lambda: gp.fit(gp.RBF(), np.broadcast_to(1.0, 10**12), Y),
    "x has masked entries": lambda: gp.covariance(gp.RBF(), np.ma.masked_equal(X, 1), 0.1),
    "at least one point": lambda: gp.fit(gp.RBF(), [], [], key=KEY),
    "pass one key": lambda: gp.log_likelihood(gp.RBF(), X, Y, 0.1, key=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
