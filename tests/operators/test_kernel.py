"""The three ways in which a kernel matrix is held, against the plain formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.operators import Dense, Kernel, kernel

X, V = np.random.default_rng(0).normal(size=(2, 11, 14))
LENGTHS = np.linspace(2, 5, 14)


def tilted(lengths):
    """It is not symmetric, so a derivative that mistakes a side is seen."""
    return lambda a, b: jnp.exp(-jnp.sum(((a - b) / lengths) ** 2) + a[0] / lengths[0])


def pairwise(k, x):
    return jax.vmap(jax.vmap(k, (None, 0)), (0, None))(x, x)


@pytest.fixture(params=["small", "cached", "tiled"])
def store(request, monkeypatch):
    monkeypatch.setattr(kernel, "_TILE", (3, 4))
    monkeypatch.setattr(kernel, "PAIRS", 1)
    monkeypatch.setattr(kernel, "_SMALL_BYTES", 10**6 if request.param == "small" else 0)
    return request.param != "tiled"


def test_two_orders_of_derivative_through_a_chain_of_products(store):
    def actual(lengths, x):
        K = Kernel(tilted(lengths), x, store=store).staged()
        return jnp.sum(V * K.rmatmat(K.matmat(V)))

    def expected(lengths, x):
        return jnp.sum((pairwise(tilted(lengths), x) @ V) ** 2)

    def derivatives(form):
        def slope(lengths):
            return jax.grad(form)(lengths, X) @ LENGTHS

        both = jax.value_and_grad(form, (0, 1))(LENGTHS, X)
        return both, jax.jvp(slope, (LENGTHS,), (V[0],)), jax.grad(slope)(LENGTHS)

    results = (jax.tree.leaves(jax.jit(lambda f=f: derivatives(f))()) for f in (actual, expected))
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-10)


def test_a_cached_kernel_has_a_symmetric_derivative(monkeypatch):
    monkeypatch.setattr(kernel, "_SMALL_BYTES", 0)

    def form(metric):
        K = Kernel(lambda a, b: a @ metric @ b, X[:, :2]).shift(1)
        return V[:, 0] @ js.solve(K, V[:, 1], method=js.Chebyshev())

    def expected(metric):
        K = X[:, :2] @ (metric + metric.T) @ X[:, :2].T / 2 + np.eye(11)
        return V[:, 0] @ jnp.linalg.solve(K, V[:, 1])

    np.testing.assert_allclose(*(jax.grad(f)(np.eye(2)) for f in (form, expected)), rtol=1e-8)


@pytest.mark.parametrize("points", [X > 0, np.arange(11), X.reshape(11, 2, 7)])
def test_points_of_any_dtype_and_shape(points):
    def overlap(a, b):
        return jnp.sum(1.0 * a * b)

    K, matrix = Kernel(overlap, points, store=False), pairwise(overlap, points)
    np.testing.assert_allclose(K.to_dense(), matrix, atol=1e-12)
    np.testing.assert_allclose(K @ V, matrix @ V, atol=1e-12)


@pytest.mark.parametrize(("store", "copies"), [(False, 1 / 50), (True, 1.02)])
def test_a_large_kernel_and_its_gradient_hold_the_matrix_at_most_once(store, copies, optimized):
    size = 8191

    def form(lengths, x, block):
        operator = Kernel(tilted(lengths), x, store=store).symmetrized().staged()
        return jnp.sum(block * operator.matmat(block))

    points = np.zeros((size, 2))
    compiled = jax.jit(jax.grad(form, (0, 1, 2))).lower(LENGTHS[:2], points, points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < copies * size**2 * 8


def test_a_kernel_is_stored_only_when_it_fits():
    def stores(size):
        return Kernel(jnp.minimum, np.zeros(size, np.float32)).store

    assert stores(40_000) and not stores(41_000)


def test_a_cached_kernel_gives_the_density_and_the_gradient_of_a_dense_one(monkeypatch):
    x = np.random.default_rng(0).normal(size=(60, 3))

    monkeypatch.setattr(kernel, "_SMALL_BYTES", 0)

    def draw(form):
        def density(lengths):
            K = form(Kernel(lambda a, b: jnp.exp(-jnp.sum(((a - b) / lengths) ** 2)), x))
            return js.gaussian_logpdf(
                x[:, 0], covariance=K.shift(0.1), key=jax.random.key(0), method=js.Chebyshev()
            )

        return np.append(*jax.value_and_grad(density)(LENGTHS[:3]))

    np.testing.assert_allclose(draw(lambda K: K), draw(lambda K: Dense(K.to_dense())), rtol=1e-7)


@pytest.mark.parametrize("root", [jnp.linalg.norm, lambda gap: jnp.sum(gap**2) ** 0.5])
def test_a_distance_is_differentiable_in_its_lengths_where_points_coincide(root):
    x = X[[0, 1, 1, 2], :1]

    def total(length, x):
        K = Kernel(lambda a, b: jnp.exp(-root((a - b) / length)), x)
        return K.to_dense().sum() + K.diagonal().sum()

    def expected(length):
        return jnp.exp(-abs(x - x.T) / length).sum()

    actual, wanted = (
        jax.jit(jax.value_and_grad(jax.grad(f)))(2.0) for f in (lambda t: total(t, x), expected)
    )
    np.testing.assert_allclose(actual, wanted)
    with pytest.raises(RuntimeError, match="root of 0"):
        jax.block_until_ready(jax.jit(jax.grad(total, 1))(2.0, x))


def test_a_distance_is_differentiable_in_points_that_are_apart():
    def k(a, b):
        return jnp.linalg.norm(a - b)

    actual = jax.jit(jax.grad(lambda x: Kernel(k, x, V[:1]).to_dense().sum()))(X)
    np.testing.assert_allclose(actual, (X - V[0]) / np.linalg.norm(X - V[0], axis=1)[:, None])
