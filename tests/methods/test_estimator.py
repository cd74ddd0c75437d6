"""The estimate and its gradient are unbiased, with each kind of variance reduction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from matrices import (
    KEY,
    agrees,
    eigenvalues,
    estimator,
    grid_laplacian,
    keys,
    rbf,
    with_shift_gradient,
    with_spectrum,
)

import jaxspec as js
from jaxspec.degree import Adapted, Custom, Fixed, Optimal
from jaxspec.functions import exp, inverse, log, power
from jaxspec.methods.chebyshev.expand import expand
from jaxspec.operators import Interval
from jaxspec.probes import Colored, Rademacher

SPECTRUM = np.geomspace(0.1, 3, 24)
SPARSE = grid_laplacian(32) + 0.2 * scipy.sparse.eye_array(1024)


def plain(degree):
    return js.Chebyshev(Rademacher(8), degree, (0.1, 3.0), max_degree=256)


@pytest.mark.parametrize(
    "law, unbiased",
    [
        (Optimal(4), True),
        (Adapted(4), True),
        (Custom(lambda j: scipy.stats.geom.sf(j, 1 / 5)), True),
        (Fixed(4), False),
    ],
    ids=lambda x: type(x).__name__,
)
def test_random_degrees_are_unbiased_where_a_fixed_one_is_not(law, unbiased):
    operator = js.as_operator(with_spectrum(SPECTRUM))
    result, gradients = with_shift_gradient(log, operator, keys(20_000), plain(law))
    assert agrees(result.value, np.log(SPECTRUM).sum()) == unbiased
    assert agrees(gradients, (1 / SPECTRUM).sum()) == unbiased
    # Cost follows the degree drawn, which is rounded up to a group of four moments.
    assert np.mean(result.degree) < 7
    np.testing.assert_array_equal(result.matvecs, 8 * result.degree // 2)


@pytest.mark.parametrize(
    "method",
    [
        js.Chebyshev(4, max_degree=256),
        js.Chebyshev(4, deflate=3, max_degree=256),
        js.Lanczos(4, 12),
    ],
    ids=["default", "deflated", "Lanczos"],
)
def test_gradient_in_complex_entries_is_hermitian_and_right(method):
    matrix = with_spectrum(SPECTRUM[::2], np.complex128)
    both = jax.value_and_grad(lambda a, key: estimator.logdet(a, key=key, method=method))
    values, gradients = jax.jit(jax.vmap(both, in_axes=(None, 0)))(matrix, keys(3000))
    np.testing.assert_allclose(gradients, gradients.mT.conj(), atol=1e-12)
    assert agrees(values, np.log(SPECTRUM[::2]).sum())
    assert agrees(gradients, np.linalg.inv(matrix).T)


def test_gradient_in_sparse_values_is_right():
    operator, exact = js.as_operator(SPARSE), np.linalg.inv(SPARSE.toarray())[SPARSE.nonzero()]
    gradient = jax.grad(lambda values, key: estimator.logdet(operator.with_values(values), key=key))
    gradients = jax.jit(jax.vmap(gradient, in_axes=(None, 0)))(operator.values, keys(300))
    assert agrees(gradients[:, ::100], exact[::100])
    matrix = scipy.sparse.csr_array((np.asarray(gradients[0]), SPARSE.indices, SPARSE.indptr))
    assert abs(matrix - matrix.T).max() < 1e-12


def test_gradient_in_the_power_at_whole_powers():
    matrix = with_spectrum(SPECTRUM[::2])
    slope = jax.grad(lambda p, key: estimator.spectral_sum(power(p), matrix, key=key))
    slopes = jax.jit(jax.vmap(slope, in_axes=(None, 0)))
    for p in (1.0, 2.0):
        exact = np.sum(SPECTRUM[::2] ** p * np.log(SPECTRUM[::2]))
        np.testing.assert_allclose(slopes(p, keys(4)), exact, rtol=1e-6)


def errors(f, matrix, truth, method):
    result = jax.vmap(lambda key: estimator.estimate(f, matrix, key=key, method=method))(keys(200))
    assert agrees(result.value, truth)
    lower, upper = result.interval()
    assert np.mean((lower <= truth) & (truth <= upper)) >= 0.9
    error = np.sqrt(np.mean((result.value - truth) ** 2))
    assert np.sqrt(np.mean(result.stderr**2)) < 2 * error
    return error


@pytest.mark.parametrize(
    "f, matrix, gain",
    [
        (log, SPARSE, 5),
        (log, rbf(400, 1e-2), 5),
        (inverse, with_spectrum(np.linspace(1, 2, 400)), 10),
        (exp, with_spectrum(np.r_[np.linspace(-1, 1, 398), 9, 10]), 100),
    ],
    ids=["colors", "preconditioner", "control variates", "deflation"],
)
def test_default_has_less_error_than_plain_probes_and_an_honest_error_bar(f, matrix, gain):
    values = f(eigenvalues(matrix))
    dense = np.asarray(js.as_operator(matrix).to_dense())
    vectors = np.linalg.eigh(dense)[1]
    off_diagonal = np.sum(values**2) - np.sum((vectors**2 @ values) ** 2)
    assert errors(f, matrix, values.sum(), js.Chebyshev()) < np.sqrt(2 * off_diagonal / 16) / gain


def test_degree_follows_the_spectrum_and_not_only_its_ends():
    def degree(values):
        operator = js.operators.Matvec(lambda v: jnp.fft.ifft(values * jnp.fft.fft(v)), values)
        return estimator.estimate(log, operator, key=KEY).degree

    spread = np.linspace(1, 1000, 4096)
    assert degree(spread) < 0.75 * degree(np.where(spread < 900, 1, spread))


def test_chunks_do_not_change_the_result():
    operator = js.as_operator(with_spectrum(SPECTRUM))
    probes = Colored(np.arange(24) % 3, repeats=6)
    whole, chunked = (
        with_shift_gradient(
            inverse, operator, keys(2), js.Chebyshev(probes, deflate=6, chunk=chunk)
        )
        for chunk in (None, 4)
    )
    np.testing.assert_allclose(whole[0].value, chunked[0].value, rtol=1e-10)
    np.testing.assert_allclose(whole[1], chunked[1], rtol=1e-10)


def test_equal_keys_cancel_the_noise_of_a_difference():
    nearby = SPARSE + 1e-3 * scipy.sparse.eye_array(1024)
    first, second = (estimator.estimate(log, matrix, key=KEY) for matrix in (SPARSE, nearby))
    exact = np.log1p(1e-3 / eigenvalues(SPARSE)).sum()
    assert abs(second.value - first.value - exact) < 0.05 * first.stderr


def test_float32_series_keeps_the_slope_at_a_large_condition_number():
    lower = 2e-6
    interval = Interval(jnp.float32(lower), jnp.float32(1))
    coefficients = np.asarray(expand(log, interval, 2**14).coefficients, np.float64)
    degrees = np.arange(2**14)
    slope = -np.sum(coefficients * (-1.0) ** degrees * degrees**2) * 2 / (1 - lower)
    np.testing.assert_allclose(slope, 1 / lower, rtol=1e-3)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_bounds_hold_the_spectrum_closely(scale):
    matrix = with_spectrum(scale * np.geomspace(0.01, 1, 200), np.float32)
    lower, upper = jax.vmap(lambda key: estimator.bounds(matrix, key=key))(keys(100))
    assert np.all((0.0049 * scale <= lower) & (lower <= 0.01 * scale))
    assert np.all((scale <= upper) & (upper <= 1.051 * scale))


def test_exact_second_derivatives_hold_at_repeated_eigenvalues():
    matrix = with_spectrum([1.0, 1.0, 1.0, 2.0, 2.0])
    ours = jax.hessian(lambda a: estimator.trace_inverse(a, method=js.Exact()))(matrix)
    reference = jax.hessian(lambda a: jnp.trace(jnp.linalg.inv((a + a.T) / 2)))(matrix)
    np.testing.assert_allclose(ours, reference, atol=1e-9)


def test_lanczos_survives_breakdown():
    operator = js.as_operator(3 * np.eye(40))
    result, gradients = with_shift_gradient(log, operator, keys(2), js.Lanczos())
    np.testing.assert_allclose(result.value, 40 * np.log(3))
    np.testing.assert_allclose(gradients, 40 / 3)


def test_batches_that_share_a_dense_preconditioner_meet_the_tolerance():
    values = np.geomspace(0.01, 30, 96)

    def logdet(matrix):
        result = estimator.estimate(js.functions.log, matrix, key=KEY, atol=1.5)
        return result.value, result

    matrix = with_spectrum(values)
    gradient, result = jax.grad(logdet, has_aux=True)(matrix)
    assert result.ok and result.probes > 16
    assert abs(result.value - np.log(values).sum()) < 4 * result.stderr < 3.1
    inverse = np.linalg.inv(matrix)
    # One batch of 16 probes would err by more than the size of the gradient.
    assert np.linalg.norm(gradient - inverse) < 0.6 * np.linalg.norm(inverse)
