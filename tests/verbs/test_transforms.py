"""The verbs under JAX's transformations and settings."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from matrices import KEY, agrees, covers, estimator, grid_laplacian, keys, with_spectrum

import jaxspec as js
from jaxspec.functions import log, power

SPECTRUM = np.linspace(0.5, 3, 24)
MATRIX = with_spectrum(SPECTRUM)
SMALL = js.Chebyshev(max_degree=256)


@pytest.fixture
def compilations():
    events = []

    def record(name, seconds, **_):
        if name.endswith("backend_compile_duration"):
            events.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


def test_a_bad_member_of_a_batch_leaves_the_others_right():
    batch = np.stack([MATRIX, -MATRIX, 2 * MATRIX])
    result = jax.vmap(lambda a: estimator.estimate(log, a, key=KEY))(batch)
    truth = np.log(SPECTRUM).sum() + np.array([0, 0, 24 * np.log(2)])
    assert list(covers(result, truth)) == [True, False, True]
    assert np.isnan(result.value[1])


def test_a_refusal_reaches_the_caller_of_a_gradient():
    def gradient(throw):
        return jax.jit(jax.grad(lambda a: estimator.logdet(a, key=KEY, throw=throw)))(-MATRIX)

    with pytest.raises(js.Refusal, match="not positive definite"):
        estimator.logdet(-MATRIX, key=KEY)
    with pytest.raises(RuntimeError, match="not positive definite"):
        gradient(True).block_until_ready()
    assert np.isnan(gradient(False)).all()


def test_new_keys_values_and_lambdas_compile_nothing(compilations):
    def call(seed):
        rate = jnp.asarray(1.0 + seed)
        matrix = js.as_operator((1 + seed) * grid_laplacian(6)).shift(0.1 * seed)
        result = estimator.estimate(lambda x: jnp.exp(-rate * x), matrix, key=jax.random.key(seed))
        assert covers(result, np.exp(-rate * np.linalg.eigvalsh(matrix.to_dense())).sum())

    call(1)
    assert compilations
    compilations.clear()
    call(2)
    assert not compilations


def test_higher_derivatives_agree_with_exact_in_the_mean():
    direction = np.random.default_rng(0).normal(size=(24, 24))
    skew = direction - direction.T

    def derivatives(key, method):
        def loss(theta):
            matrix = MATRIX + theta[0] * direction / 20 + 0.1 * theta[1] ** 2 * np.eye(24)
            matrix -= jax.lax.stop_gradient(theta[0]) * skew / 40
            return estimator.spectral_sum(
                power(theta[1]), matrix, key=key, method=method, throw=False
            )

        def scanned(theta):
            return jax.lax.scan(lambda total, _: (total + loss(theta), None), 0.0, length=1)[0]

        theta = jnp.array([0.1, 0.7])
        slope = jax.jvp(loss, (theta,), (jnp.ones(2),))[1]
        of_norm = jax.grad(lambda theta: jnp.sum(jax.grad(scanned)(theta) * theta))(theta)
        return jnp.concatenate([slope[None], jax.hessian(loss)(theta).ravel(), of_norm])

    exact = jax.jit(derivatives)(KEY, js.Exact())
    assert agrees(jax.jit(jax.vmap(derivatives, in_axes=(0, None)))(keys(300), SMALL), exact)


def test_gradients_reach_what_a_matvec_closes_over():
    def loss(layer, order, method):
        def product(v):
            weight = layer.weight[order]
            return {"x": weight.T @ (weight @ v["x"]) + v["x"]}

        operator = js.operators.Matvec(product, {"x": jnp.zeros(6)})
        return estimator.logdet(operator, key=KEY, method=method)

    layer, order = eqx.nn.Linear(6, 5, key=KEY), jnp.array([3, 1, 0])
    ours, exact = (jax.jit(jax.grad(loss))(layer, order, m).weight for m in (SMALL, js.Exact()))
    assert abs(exact).max() > 0.1
    np.testing.assert_allclose(ours, exact, atol=1e-8)


def test_gradient_with_a_tolerance():
    def value(shift):
        result = estimator.estimate(
            log, MATRIX + shift * np.eye(24), key=KEY, atol=0.03, method=SMALL
        )
        return result.value, result

    gradient, result = jax.grad(value, has_aux=True)(0.0)
    assert result.probes > 16
    assert covers(result, np.log(SPECTRUM).sum())
    np.testing.assert_allclose(gradient, (1 / SPECTRUM).sum(), rtol=1e-2)


def test_gradient_memory_grows_with_neither_degree_nor_nonzeros_times_probes():
    band = scipy.sparse.diags_array([1.0] * 61, offsets=range(-30, 31), shape=(4000, 4000))
    operator, probes = js.as_operator(band).shift(70.0), 128

    def temporaries(degree):
        method = js.Chebyshev(
            js.probes.Rademacher(probes), js.degree.Fixed(degree), max_degree=6000
        )
        gradient = jax.jit(
            jax.grad(lambda a: estimator.logdet(a, key=KEY, method=method, throw=False))
        )
        return gradient.lower(operator).compile().memory_analysis().temp_size_in_bytes

    low = temporaries(50)
    assert temporaries(5000) <= 1.01 * low
    assert low < band.nnz * probes * 8 / 2


def test_prepared_objective_is_smooth_and_matches_its_gradient():
    laplacian = js.as_operator(grid_laplacian(24))
    method = js.Chebyshev().prepare(log, laplacian.shift(0.5), key=KEY)
    both = jax.jit(
        jax.value_and_grad(lambda s: estimator.logdet(laplacian.shift(s), key=KEY, method=method))
    )
    for shift in (0.48, 0.5, 0.52):
        difference = (both(shift + 1e-5)[0] - both(shift - 1e-5)[0]) / 2e-5
        np.testing.assert_allclose(both(shift)[1], difference, rtol=1e-8)


def test_default_precision_old_keys_and_nan_debugging():
    with jax.enable_x64(False), jax.debug_nans(True):
        both = jax.value_and_grad(lambda a, key: estimator.trace_inverse(a, key=key))
        value, gradient = both(MATRIX.astype(np.float32), jax.random.PRNGKey(0))
        assert value.dtype == gradient.dtype == np.float32
        assert value == both(MATRIX.astype(np.float32), jax.random.key(0))[0]
    np.testing.assert_allclose(value, (1 / SPECTRUM).sum(), rtol=0.02)


def test_a_users_own_operator():
    class Chain(js.operators.AbstractOperator):
        coupling: jax.Array
        shape: tuple[int, int] = (12, 12)
        dtype: np.dtype = eqx.field(static=True, default=np.dtype(float))

        def matmat(self, block):
            return block + self.coupling * (jnp.roll(block, 1, 0) + jnp.roll(block, -1, 0))

    cosines = 2 * np.cos(2 * np.pi * np.arange(12) / 12)
    slope = jax.grad(lambda c: estimator.logdet(Chain(c), key=KEY))(0.3)
    np.testing.assert_allclose(slope, np.sum(cosines / (1 + 0.3 * cosines)), rtol=1e-6)
