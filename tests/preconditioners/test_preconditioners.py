"""A preconditioner's determinant must be exact, its factor finite, and its effect large."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec import operators as ops
from jaxspec.preconditioners import residual, strong, whitened_trace, whitening
from jaxspec.preconditioners.congruence import congruence

N = 192
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
POINTS = RNG.uniform(size=(N, 2))
DISTANCES = np.linalg.norm(POINTS[:, None] - POINTS[None], axis=-1)
SMOOTH = np.exp(-(DISTANCES**2)) + 1e-2 * np.eye(N)
PHASES = np.exp(1j * np.arange(N))
G = RNG.normal(size=(N, N))
WISHART = G @ G.T / N + np.eye(N)
COLUMN = np.exp(-((np.arange(N) / 6) ** 2))
SCATTERED = RNG.choice(N, 150)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(residual, "_TILE", (50, 72))
    monkeypatch.setattr(whitening, "_MOST_TERMS", 30 * N * 9)


def by_products(matrix):
    return ops.Matvec(lambda v: jnp.asarray(matrix) @ v, matrix[0]).shift(0)


def rough(a, b):
    return jnp.exp(-jnp.linalg.norm(a - b))


@jax.jit
def preconditioned(operator):
    factor, logdet = operator.preconditioner(KEY)
    product = congruence(factor, operator).symmetrized().staged()
    trace = whitened_trace(factor, operator)
    return operator.to_dense(), factor.to_dense(), logdet, product.to_dense(), trace


def assert_exact(factor, logdet):
    assert np.isfinite(factor).all() and logdet.dtype == np.finfo(factor.dtype).dtype
    expected = -2 * np.linalg.slogdet(np.asarray(factor, np.complex128))[1]
    eps = np.finfo(factor.dtype).eps
    np.testing.assert_allclose(logdet, expected, rtol=10 * eps, atol=50 * len(factor) * eps)


# Each operator has a condition number above 500, and comes with the most that may be left of it.
CASES = {
    "dense": (lambda: ops.Dense(SMOOTH), 5),
    "dense complex": (lambda: ops.Dense(PHASES[:, None] * SMOOTH * PHASES.conj()), 5),
    "kernel": (lambda: (2 * ops.Kernel(rough, POINTS)).shift(1e-3), 3),
    "products": (lambda: by_products(PHASES[:, None] * SMOOTH * PHASES.conj()), 2),
    "transpose": (lambda: ops.Toeplitz(COLUMN * PHASES).shift(1e-2).T, 1.1),
    "gram": (lambda: ops.Gram(G[:10]).shift(1e-2), 1.01),
    "toeplitz": (lambda: ops.Toeplitz(COLUMN * PHASES).shift(1e-2), 1.1),
    "grid with gaps and repeats": (
        lambda: ops.Submatrix(ops.Toeplitz(COLUMN), SCATTERED) + ops.Diagonal(POINTS[:150, 0] / 50),
        1.5,
    ),
    "kronecker": (
        lambda: ops.Kronecker(SMOOTH[:12, :12], ops.Toeplitz((COLUMN * PHASES)[:9])).shift(1e-2),
        1 + 1e-8,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_determinant_is_exact_and_the_condition_number_falls(name):
    build, limit = CASES[name]
    matrix, factor, logdet, product, trace = jax.device_get(preconditioned(build()))
    assert_exact(factor, logdet)
    np.testing.assert_allclose(product, factor @ matrix @ factor.conj().T, atol=1e-9)
    assert np.linalg.cond(matrix) > 500 and np.linalg.cond(product) < limit
    # Products alone do not give a diagonal, and the factor of a Kronecker product leaves no noise.
    if name not in ("products", "kronecker"):
        np.testing.assert_allclose(trace, np.trace(product).real)


def test_the_probes_are_left_little_of_a_kernels_gradient():
    matrix = np.exp(-DISTANCES) + 1e-2 * np.eye(N)
    gradient = jax.jit(jax.grad(lambda K: js.logdet(K, key=KEY, method=js.Chebyshev())))(matrix)
    inverse = np.linalg.inv(matrix)
    # With no control variate, 16 probes leave more noise than there is gradient.
    assert np.linalg.norm(gradient - inverse) < 0.4 * np.linalg.norm(inverse)


FAMILIES = {
    "vecchia": ops.Dense,
    "nystrom": by_products,
    "banded": lambda matrix: ops.Toeplitz(matrix[0, np.argsort(-abs(matrix[0]))]),
    "kronecker": lambda matrix: ops.Kronecker(matrix[:9, :9], np.eye(4, dtype=matrix.dtype)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_any_finite_hermitian_matrix_gives_a_finite_factor(family):
    spike = SMOOTH - 0.5 * np.outer(np.eye(N)[7], np.eye(N)[7])
    matrices = [1e-20 * SMOOTH, 1e20 * SMOOTH, -SMOOTH, spike, G + G.T, 0 * G, 0 * G + 1]
    for matrix in matrices:
        _, factor, logdet, *_ = jax.device_get(preconditioned(FAMILIES[family](np.float32(matrix))))
        assert factor.dtype == np.float32
        assert_exact(factor, logdet)


@pytest.mark.parametrize("family", ["vecchia", "nystrom"])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_scale_does_not_weaken_it(family, scale):
    product = preconditioned(FAMILIES[family](np.float32(scale * SMOOTH)))[3]
    assert np.linalg.cond(product) < 5


def test_traces_are_exact_when_the_work_is_skipped_and_unknown_when_it_is_not():
    def traces(matrix):
        factor, _ = jax.lax.stop_gradient(ops.Dense(matrix)).preconditioner(KEY)
        product = congruence(factor, ops.Dense(matrix))
        total = jnp.sum(product.diagonal()) + product.squares(jnp.ones(N))
        return total, product.bounds()

    run = jax.jit(jax.value_and_grad(traces, has_aux=True))
    (total, bounds), gradient = run(WISHART)
    weights = np.outer(*[np.diag(WISHART) ** -0.5] * 2)
    scaled = WISHART * weights
    np.testing.assert_allclose(total, np.sum(scaled**2))
    np.testing.assert_allclose(gradient, weights * (2 * scaled - np.eye(N)))
    assert np.linalg.eigvalsh(scaled)[-1] <= bounds.upper < np.inf

    (total, bounds), gradient = run(SMOOTH)
    assert np.isnan(total) and not gradient.any() and bounds == (-np.inf, np.inf)


def test_the_circulant_gathers_the_spectrum():
    operator = ops.Toeplitz(COLUMN[:-1] * PHASES[:-1]).shift(1e-2)

    @jax.jit
    def run():
        factor, logdet = strong(operator)
        return factor.to_dense(), logdet, congruence(factor, operator).to_dense()

    factor, logdet, product = jax.device_get(run())
    assert_exact(factor, logdet)
    assert np.mean(abs(np.log(np.linalg.eigvalsh(product))) < np.log(2)) > 0.8


def test_the_winner_of_each_group_of_columns_names_its_slice():
    scores = np.random.default_rng(0).uniform(-1, 1, (5, 24)).astype(np.float32)
    scores[:, :3] = abs(scores[:, :3])
    winners, slices = np.asarray(residual._winners(scores, 8)), scores.reshape(5, 8, 3)
    np.testing.assert_allclose(winners, slices.max(axis=1), rtol=1e-6)
    np.testing.assert_array_equal(winners.view(np.int32) & 7, slices.argmax(axis=1))
