"""solve, apply, quadratic_form and gaussian_logpdf against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from matrices import estimator

import jaxspec as js

KEY = jax.random.key(0)
SIZE = 40


def hermitian(values, imaginary=0):
    real, other = np.random.default_rng(0).normal(size=(2, SIZE, SIZE))
    basis = np.linalg.qr(real + imaginary * other)[0]
    matrix = (basis * values) @ basis.T.conj()
    return (matrix + matrix.T.conj()) / 2


def function_of(f, matrix):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * f(values)) @ vectors.T.conj()


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


SPECTRUM = np.geomspace(0.01, 1, SIZE)
MATRIX = hermitian(SPECTRUM)
VECTOR = np.random.default_rng(1).normal(size=SIZE)
BLOCK = np.random.default_rng(2).normal(size=(SIZE, 3)) * [1, 0, 1e-30]


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_solve_meets_its_tolerance_in_each_column(scale):
    matrix, block = (scale * MATRIX).astype(np.float32), BLOCK * [1, 1, 1e20]
    found = estimator.solve(matrix, block, 1e-4)
    residuals = np.linalg.norm(matrix.astype(float) @ np.asarray(found) - block, axis=0)
    assert found.dtype == np.float32
    assert np.all(residuals <= 1e-4 * np.linalg.norm(block, axis=0))


REFUSALS = {
    "not positive definite": (hermitian(np.append(SPECTRUM[1:], -0.1)), BLOCK, 1e-4),
    "not Hermitian": (np.tril(MATRIX), BLOCK, 1e-4),
    "matrix holds a NaN": (MATRIX + np.diag(np.append(SPECTRUM[1:], np.nan)), BLOCK, 1e-4),
    "vector holds a NaN": (MATRIX, BLOCK * [1, np.nan, 1], 1e-4),
    "did not converge": (MATRIX, BLOCK, 1e-10),
    "singular|not positive definite": (hermitian(np.append(SPECTRUM[1:], 0)), BLOCK, 1e-4),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_solve_refuses(message):
    matrix, block, rtol = REFUSALS[message]
    with pytest.raises(js.Refusal, match=message):
        estimator.solve(matrix.astype(np.float32), block, rtol)


def test_solve_has_implicit_derivatives_in_a_complex_matrix():
    matrix, right = hermitian(SPECTRUM, 1j), VECTOR + 1j * VECTOR[::-1]

    def derivatives(solve):
        def loss(matrix, right):
            return jnp.sum(jnp.sin(solve(matrix, right) / 100).real)

        return jax.jit(lambda *x: jax.jvp(jax.grad(loss, (0, 1)), x, x))(matrix, right)

    expected = derivatives(lambda A, b: jnp.linalg.solve((A + A.T.conj()) / 2, b))
    for pair in zip(*map(jax.tree.leaves, (derivatives(estimator.solve), expected)), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-8)


def test_a_refused_solve_spoils_only_its_own_gradient():
    def loss(shift):
        return estimator.solve(js.as_operator(MATRIX).shift(shift), VECTOR, throw=False) @ VECTOR

    slopes = jax.jit(jax.vmap(jax.grad(loss)))(np.array([0.0, -0.5]))
    np.testing.assert_allclose(slopes, [-np.sum(np.linalg.solve(MATRIX, VECTOR) ** 2), np.nan])


@pytest.mark.parametrize("method", [js.Chebyshev(), js.Exact()], ids=["Chebyshev", "Exact"])
def test_apply_meets_its_tolerance_on_complex_vectors(method):
    block = BLOCK + 1j * BLOCK[::-1]
    expected = function_of(lambda x: x**-0.5, MATRIX) @ block
    for rtol in (1e-2, 1e-10):
        found = estimator.apply(js.functions.power(-0.5), MATRIX, block, rtol, method=method)
        assert np.all(
            np.linalg.norm(found - expected, axis=0) <= rtol * np.linalg.norm(expected, axis=0)
        )
    with pytest.raises(js.Refusal, match="not positive definite"):
        estimator.apply(js.functions.power(-0.5), -MATRIX, block, 1e-2, method=method)


def test_apply_refuses_a_tolerance_below_round_off():
    with pytest.raises(js.Refusal, match="did not converge"):
        estimator.apply(js.functions.power(-0.5), MATRIX, BLOCK + 0j, 1e-17)


def test_apply_is_unbiased_where_a_fixed_degree_is_not():
    def score(law):
        method = js.Chebyshev(degree=law, max_degree=512)
        draws = jax.vmap(
            lambda key: estimator.apply(jnp.log, MATRIX, VECTOR, key=key, method=method)
        )(jax.random.split(KEY, 500))
        sums = draws @ VECTOR - VECTOR @ function_of(np.log, MATRIX) @ VECTOR
        return abs(sums.mean()) / (sums.std() / 500**0.5)

    survival = np.minimum(0.85 ** (np.arange(400) - 4), 1)
    assert score(js.degree.Custom(survival)) < 4
    assert score(js.degree.Custom(1.0 * (np.arange(400) <= np.ceil(survival.sum())))) > 10


def test_quadratic_form_has_the_exact_gradients():
    def results(method):
        def form(matrix, vector, rate):
            return estimator.quadratic_form(
                lambda x: jnp.tanh(rate * x), matrix, vector, key=KEY, method=method
            )

        return jax.tree.leaves(jax.value_and_grad(form, (0, 1, 2))(MATRIX, VECTOR, 3.0))

    found, expected = results(js.Chebyshev()), results(js.Exact())
    np.testing.assert_allclose(expected[0], VECTOR @ function_of(np.tanh, 3 * MATRIX) @ VECTOR)
    assert all(relative_error(*pair) < 1e-3 for pair in zip(found, expected, strict=True))


def test_gaussian_logpdf_has_the_exact_value_and_second_derivative():
    # With a probe for each row, only the random degree is left.
    method = js.Chebyshev(probes=SIZE)

    def density(shift):
        covariance = js.as_operator(MATRIX).shift(shift)
        return estimator.gaussian_logpdf(BLOCK, covariance=covariance, key=KEY, method=method).sum()

    found = jax.jit(lambda s: jax.jvp(jax.value_and_grad(density), (s,), (1.0,)))(0.0)
    inverse = np.linalg.inv(MATRIX)
    solutions = inverse @ BLOCK
    value = scipy.stats.multivariate_normal.logpdf(BLOCK.T, cov=MATRIX).sum()
    slope = (np.sum(solutions**2) - 3 * np.trace(inverse)) / 2
    curvature = 1.5 * np.sum(inverse**2) - np.sum(solutions * (inverse @ solutions))
    np.testing.assert_allclose(np.ravel(found), [value, slope, slope, curvature], rtol=1e-4)


def test_a_markov_random_field_is_fitted_through_its_precision():
    path = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(24, 24))
    laplacian = scipy.sparse.kronsum(path, path)
    values, vectors = np.linalg.eigh(laplacian.toarray())
    modes = np.random.default_rng(0).normal(size=576) / np.sqrt(0.5 + 2 * values)
    C, G = js.as_operator(scipy.sparse.eye_array(576)), js.as_operator(laplacian)

    def exact(logs):
        precisions = np.exp(logs[0]) + np.exp(logs[1]) * values
        return -scipy.stats.norm.logpdf(modes, scale=precisions**-0.5).sum()

    @jax.jit
    @jax.value_and_grad
    def loss(logs):
        a, b = jnp.exp(logs)
        return -estimator.gaussian_logpdf(vectors @ modes, precision=a * C + b * G, key=KEY)

    fitted = scipy.optimize.minimize(loss, np.zeros(2), jac=True, method="L-BFGS-B")
    best = scipy.optimize.minimize(exact, np.zeros(2)).fun
    assert exact(fitted.x) < best + 0.1 and abs(fitted.fun - best) < 1


def test_empty_input_gives_empty_output():
    assert estimator.solve(np.zeros((0, 0)), np.zeros(0)).shape == (0,)
    assert estimator.quadratic_form(jnp.exp, MATRIX, np.zeros((SIZE, 0)), key=KEY).shape == (0,)
    assert estimator.gaussian_logpdf(np.zeros(0), covariance=np.zeros((0, 0)), key=KEY) == 0


MISTAKES = {
    r"vector of shape \(40,\)": lambda: estimator.solve(MATRIX, VECTOR[1:]),
    "between 0 and 1": lambda: estimator.solve(MATRIX, VECTOR, -1e-3),
    "pass one key": lambda: estimator.apply(jnp.exp, MATRIX, VECTOR),
    "only traces": lambda: estimator.apply(jnp.exp, MATRIX, VECTOR, key=KEY, method=js.Lanczos()),
    "exactly one": lambda: estimator.gaussian_logpdf(VECTOR, key=KEY),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
