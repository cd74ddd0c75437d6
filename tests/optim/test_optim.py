import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from jaxspec import Refusal
from jaxspec.optim import capped_simplex, inverse_time, minimize, project, svrg

KEY = jax.random.key(0)
CURVATURE = np.array([1.0, 2.0, 3.0])
CENTER = np.array([0.5, -1.0, 0.25])
BOXED_OPTIMUM = np.clip(CENTER, 0, 1)
BOX = project(lambda params: jax.tree.map(lambda leaf: leaf.clip(0, 1), params))


def exact(x):
    return jnp.sum(CURVATURE * (x - CENTER) ** 2) / 2


def noisy(x, key):
    """Noise in the slope, which SVRG cancels at once, and in the curvature, which it does not."""
    slope, curvature = jax.random.normal(key, (2, 3), x.dtype)
    return exact(x) + slope @ x + curvature @ x**2 / 4


def step(optimizer, x, state, key, other_key=None):
    def sample_grad(p):
        return jax.grad(noisy)(p, key if other_key is None else other_key)

    updates, state = optimizer.update(
        jax.grad(noisy)(x, key), state, x, sample_grad=sample_grad, full_grad=jax.grad(exact)
    )
    return optax.apply_updates(x, updates), state


def test_projected_sgd_has_squared_error_inverse_in_time():
    def squared_errors(learning_rate):
        def loss(x, key):
            return noisy(x, key), jnp.sum((x - BOXED_OPTIMUM) ** 2)

        def run(key):
            optimizer = optax.chain(optax.sgd(learning_rate), BOX)
            return minimize(loss, jnp.ones(3), optimizer, key=key, steps=2001, has_aux=True).aux

        return jax.vmap(run)(jax.random.split(KEY, 200))[:, [100, 2000]]

    def slope_and_stderr(errors):
        relative = errors.std(0) / errors.mean(0) / np.sqrt(len(errors))
        early, late = errors.mean(0)
        return np.log(late / early) / np.log(20), np.linalg.norm(relative) / np.log(20)

    slope, stderr = slope_and_stderr(squared_errors(inverse_time(1.0)))
    assert abs(slope + 1) < 4 * stderr
    slope, stderr = slope_and_stderr(squared_errors(0.01))
    assert abs(slope + 1) > 4 * stderr


@pytest.mark.parametrize("anchor", ["last", "mean"])
def test_svrg_converges_linearly_to_round_off(anchor):
    optimizer = optax.chain(svrg(20, anchor=anchor), optax.sgd(0.1), BOX)

    def advance(carry, key):
        x, state = step(optimizer, *carry, key)
        return (x, state), jnp.linalg.norm(x - BOXED_OPTIMUM)

    x = jnp.ones(3)
    _, errors = jax.lax.scan(advance, (x, optimizer.init(x)), jax.random.split(KEY, 700))
    assert np.all(errors[np.array([100, 200, 300])] < np.array([1e-2, 1e-4, 1e-6]))
    assert errors[-1] < 1e-14


@pytest.mark.parametrize(("anchor", "expected"), [("last", [0, 3, 6]), ("mean", [0, 2, 5])])
def test_full_gradient_is_taken_once_a_period_at_the_anchor(anchor, expected):
    anchors = []

    def full_grad(x):
        anchors.append(float(x))
        return 10 * x

    optimizer = svrg(3, anchor=anchor)
    state = optimizer.init(jnp.array(0.0))
    for x in jnp.arange(8.0):
        update, state = optimizer.update(
            2 * x, state, x, sample_grad=lambda p: 2 * p, full_grad=full_grad
        )
        assert update == 2 * x - 2 * anchors[-1] + 10 * anchors[-1]
    assert anchors == expected


@pytest.mark.parametrize("anchor", ["last", "mean"])
def test_svrg_refuses_an_altered_gradient(anchor):
    x = jnp.ones(3)
    late = optax.chain(optax.clip(0.5), svrg(5, anchor=anchor))
    with pytest.raises(Refusal, match="must come first"):
        eqx.filter_jit(step)(late, x, late.init(x), KEY)
    with pytest.raises(ValueError, match="must come first"):
        minimize(noisy, x, late, key=KEY, steps=1, exact_loss=exact)
    first = svrg(5, anchor=anchor)
    with pytest.raises(Refusal, match="the key and the batch"):
        step(first, x, first.init(x), KEY, jax.random.key(1))
    unchecked = svrg(5, anchor=anchor, check=False)
    step(unchecked, x, unchecked.init(x), KEY, jax.random.key(1))


def test_svrg_state_survives_donated_parameters():
    optimizer, x = svrg(5, anchor="mean"), jnp.ones(3)
    state = optimizer.init(x)
    _, later = step(optimizer, x, state, KEY)
    x.delete()
    for kept in [state.anchor, state.mean, later.anchor, later.mean]:
        np.testing.assert_array_equal(kept, 1)


def test_chain_takes_a_module_with_leaves_that_are_not_arrays():
    class Model(eqx.Module):
        weight: jax.Array
        activation: object
        bias: None = None

    gradient = eqx.filter_grad(lambda model: model.activation(model.weight - 3).sum())
    model = Model(jnp.zeros(2, jnp.float32), jnp.square)
    optimizer = optax.chain(svrg(2, anchor="mean"), optax.sgd(0.1), BOX)

    @eqx.filter_jit
    def advance(model, state):
        updates, state = optimizer.update(
            gradient(model), state, model, sample_grad=gradient, full_grad=gradient
        )
        return eqx.apply_updates(model, updates), state

    model, state = advance(model, optimizer.init(eqx.filter(model, eqx.is_array)))
    np.testing.assert_allclose(model.weight, 0.6, rtol=1e-6)
    model, _ = advance(model, state)
    np.testing.assert_array_equal(model.weight, np.ones(2, np.float32), strict=True)


def test_rounding_does_not_leave_the_box():
    lower, upper = np.float32(1e-8), np.float32(3.3)
    optimizer = project(lambda p: jnp.clip(p, lower, upper))
    x = jax.random.uniform(KEY, (1000,), jnp.float32, lower, upper)

    @jax.jit
    def land(push):
        return optax.apply_updates(x, optimizer.update(push, optimizer.init(x), x)[0])

    for push, bound in [(-9, lower), (9, upper)]:
        landed = land(jnp.full_like(x, push))
        assert lower <= landed.min() and landed.max() <= upper
        np.testing.assert_allclose(landed, bound, atol=1e-6)


def test_inverse_time():
    assert [inverse_time(2.0)(t) for t in range(2)] == [1 / 2, 1 / 4]
    assert inverse_time(2.0, start=10)(0) == 1 / 20


@given(
    st.lists(st.floats(-3, 3) | st.sampled_from([0.0, 1.0, 1e3]), min_size=7, max_size=7),
    st.floats(0.01, 6.99) | st.integers(0, 7),
)
def test_capped_simplex_matches_a_root_finder(w, total):
    w = np.array(w)
    tau = brentq(
        lambda tau: np.clip(w - tau, 0, 1).sum() - total, -5, 1002, xtol=1e-14, maxiter=999
    )
    np.testing.assert_allclose(capped_simplex(w, total), np.clip(w - tau, 0, 1), atol=1e-11)


def test_capped_simplex_on_pytrees_integers_and_huge_weights():
    result = capped_simplex({"a": np.array([5, 0]), "b": (0, None)}, 2)
    np.testing.assert_allclose([*result["a"], result["b"][0]], [1, 0.5, 0.5])
    result = capped_simplex(jnp.array([1e30, 1e9, 1e9, -1e30], jnp.float32), 2)
    np.testing.assert_allclose(result, np.float32([1, 0.5, 0.5, 0]), rtol=2**-22, strict=True)


def test_capped_simplex_derivatives_and_traced_total():
    w = jnp.array([5.0, 0.3, 0.1, -4.0])
    in_w, in_total = jax.jit(jax.jacrev(capped_simplex, (0, 1)))(w, 2.0)
    free = np.array([0, 1, 1, 0])
    np.testing.assert_allclose(in_w, np.diag(free) - np.outer(free, free) / 2)
    np.testing.assert_allclose(in_total, free / 2)
    assert jnp.isnan(capped_simplex(w, jnp.array(5.0))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: svrg(0), "positive integer"),
        (lambda: svrg(5, anchor="first"), '"last" or "mean"'),
        (lambda: svrg(5).update(1.0, None, 1.0), "sample_grad"),
        (lambda: optax.masked(svrg(5), [True, False]).init([1.0, 2.0]), "all the parameters"),
        (lambda: BOX.update(1.0, None), "needs the parameters"),
        (lambda: inverse_time(0), "must be positive"),
        (lambda: capped_simplex(np.ones(3), 4), "cannot sum"),
        (lambda: capped_simplex(np.ones(3, complex), 1), "real"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
