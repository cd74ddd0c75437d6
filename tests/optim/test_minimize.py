import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxspec import Refusal
from jaxspec.optim import inverse_time, minimize, project, svrg

KEY = jax.random.key(0)
SGD = optax.sgd(0.1)
CAP = 1.0


def exact(x):
    return jnp.sum((x - 2) ** 2)


def noisy(x, key):
    return exact(x) + jnp.sum(jax.random.normal(key, x.shape, x.dtype) * x**2) / 4


class Setup(eqx.Module):
    point: jax.Array
    label: str = eqx.field(static=True)


def test_a_module_keeps_its_settings_and_python_floats_are_fitted():
    class Model(eqx.Module):
        weight: jax.Array
        index: jax.Array
        rate: float
        activation: object

    def loss(params, key):
        model = params["model"]
        return model.activation(model.weight[model.index] - 2 * model.rate) + exact(params["shift"])

    model = Model(jnp.zeros(2, jnp.float32), jnp.array(1), 0.5, jnp.square)
    fit = minimize(loss, {"model": model, "shift": 0.0, "none": None}, SGD, key=KEY, steps=100)
    model = fit.params["model"]
    np.testing.assert_allclose(model.weight, np.float32([0, 1]), atol=1e-6, strict=True)
    assert (model.index, model.rate, model.activation) == (1, 0.5, jnp.square)
    assert fit.params["shift"] == pytest.approx(2)
    assert fit.losses.shape == (100,) and fit.losses[0] == 5 and fit.aux is None
    assert repr(fit).startswith("Fit(100 steps, loss 5 -> ") and "'shift': 2." in repr(fit)


@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [(optax.adam(0.1), 400), (optax.lbfgs(), 12), (optax.chain(svrg(10), SGD), 200)],
    ids=["adam", "lbfgs", "svrg"],
)
def test_complex_parameters(optimizer, steps):
    target = np.array([1 + 2j, -1j])

    def distance(z, key=None):
        return jnp.sum(np.array([1, 3]) * jnp.abs(z - target) ** 2)

    start = jnp.zeros(2, complex)
    fit = minimize(distance, start, optimizer, key=KEY, steps=steps, exact_loss=distance)
    np.testing.assert_allclose(fit.params, target, atol=1e-6)


def test_a_line_search_sees_the_key_of_its_step():
    def loss(x, key):
        # An offset that changed between trials would swamp the decrease.
        return jnp.sum(np.array([1.0, 30.0]) * (x - 2) ** 2) + 1e3 * jax.random.normal(key)

    fit = minimize(loss, jnp.zeros(2, jnp.float32), optax.lbfgs(), key=KEY, steps=12)
    np.testing.assert_allclose(fit.params, np.float32([2, 2]), atol=1e-4, strict=True)
    assert len(set(fit.losses.tolist())) == 12


def test_batches_are_cycled():
    def loss(x, key, batch):
        return exact(x), batch

    data = {"x": np.arange(6).reshape(3, 2), "y": np.arange(3.0)}
    fit = minimize(loss, 0.0, SGD, key=KEY, steps=5, data=data, has_aux=True)
    np.testing.assert_array_equal(fit.aux["x"], data["x"][[0, 1, 2, 0, 1]])
    np.testing.assert_array_equal(fit.aux["y"], [0, 1, 2, 0, 1])


def test_prepare_is_refreshed_and_shared_by_both_draws_of_svrg():
    def prepare(x, key):
        label = "traced" if isinstance(x, jax.core.Tracer) else "eager"
        return Setup(x, label), jax.random.normal(key), "a leaf that is no array"

    def loss(x, key, prepared):
        setup, noise, _ = prepared
        return exact(x) + (noise + setup.point) * x, (x, setup.point, noise, jax.random.normal(key))

    optimizer = optax.chain(svrg(4), SGD)
    options = dict(exact_loss=exact, has_aux=True, prepare=prepare, prepare_every=3)
    x, point, noise, loss_noise = minimize(loss, 1.0, optimizer, key=KEY, steps=7, **options).aux
    np.testing.assert_array_equal(point, x[np.array([0, 0, 0, 3, 3, 3, 6])])
    np.testing.assert_allclose(x, 2 - 0.8 ** np.arange(7))
    assert len({*noise.tolist(), *loss_noise.tolist()}) == 3 + 7


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x, key, previous: jnp.array(1) if previous is None else previous + 1,
        lambda x, key, previous=np.array(0): previous + 1,  # noqa: B008
    ],
)
def test_prepare_is_warm_started(prepare):
    def loss(x, key, prepared):
        return exact(x), prepared

    fit = minimize(loss, 0.0, SGD, key=KEY, steps=5, has_aux=True, prepare=prepare, prepare_every=2)
    assert fit.aux.tolist() == [1, 1, 2, 2, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_a_run_resumes_from_a_checkpoint(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")

    def loss(x, key, batch, prepared):
        return noisy(x, key) + batch * prepared.point @ x**2

    def prepare(x, key):
        return Setup(x * jax.random.uniform(key), "set-up")

    def run(params, steps, state=None):
        optimizer = optax.chain(svrg(4, anchor="mean"), optax.adam(inverse_time(5.0)))
        options = dict(exact_loss=exact, data=np.arange(3.0), prepare=prepare, prepare_every=5)
        return minimize(loss, params, optimizer, key=KEY, steps=steps, state=state, **options)

    whole, first, blank = (run(jnp.ones(2), steps) for steps in [14, 7, 0])
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "fit", (first.params, first.state))
        params, state = checkpointer.restore(tmp_path / "fit", (blank.params, blank.state))
    second = run(params, 7, state)
    assert eqx.tree_equal((second.params, second.state), (whole.params, whole.state))
    np.testing.assert_array_equal(np.r_[first.losses, second.losses], whole.losses)


def test_repeated_calls_trace_once_and_a_new_learning_rate_is_noticed():
    traces = []

    def loss(x, key, prepared):
        traces.append("loss")
        return exact(x)

    def prepare(x, key):
        traces.append("prepare")
        return x

    def run(x, seed, rate, state=None):
        optimizer = optax.chain(svrg(2), optax.sgd(rate))
        options = dict(exact_loss=exact, prepare=prepare, state=state)
        return minimize(loss, x, optimizer, key=jax.random.key(seed), steps=1, **options)

    fit = run(0.0, 0, 0.1)
    run(1.0, 1, 0.1)
    run(fit.params, 0, 0.1, fit.state)
    assert sorted(traces) == ["loss", "prepare"]
    assert run(0.0, 0, 0.25).params == 1


def test_progress_bar(capsys):
    pytest.importorskip("tqdm")
    traces = []

    def loss(x, key):
        traces.append(x.shape)
        return exact(x)

    for _ in range(2):
        minimize(loss, 0.0, SGD, key=KEY, steps=205, progress=True)
        shown = capsys.readouterr().err
        assert "205/205" in shown and "loss" in shown
    assert len(traces) == 1


def test_the_loop_has_no_host_callback():
    def program(progress):
        optimizer = optax.chain(svrg(5), SGD)
        options = dict(key=KEY, steps=3, exact_loss=exact, throw=False, progress=progress)
        return str(jax.make_jaxpr(lambda x: minimize(noisy, x, optimizer, **options))(jnp.ones(2)))

    assert "callback" not in program(False)
    assert "callback" in program(True)


def test_a_loss_that_is_not_finite_is_reported():
    def run(x, optimizer=SGD, **options):
        return minimize(lambda x, key: jnp.log(x), x, optimizer, key=KEY, steps=6, **options)

    # The iterates are 0.5, 0.3 and −0.03.
    with pytest.raises(FloatingPointError, match="loss is not finite at step 2"):
        run(0.5)
    with pytest.raises(Refusal, match="not finite"):
        eqx.filter_jit(lambda x: run(x).params)(jnp.array(0.5))
    with pytest.raises(Refusal, match="parameters are not finite at step 0"):
        minimize(lambda x, key: jnp.sqrt(x), 0.0, SGD, key=KEY, steps=1)
    fit = run(0.5, throw=False)
    assert not fit.ok and "NOT FINITE" in repr(fit)
    assert jnp.isfinite(fit.losses[:3]).tolist() == [True, True, False]


def test_vmap_keeps_the_full_gradient_occasional():
    calls = []

    def counted(x):
        jax.debug.callback(lambda: calls.append(None))
        return exact(x)

    def run(key):
        optimizer = optax.chain(svrg(5), SGD)
        return minimize(noisy, jnp.ones(2), optimizer, key=key, steps=10, exact_loss=counted).params

    jax.vmap(run)(jax.random.split(KEY, 3)).block_until_ready()
    jax.effects_barrier()
    assert len(calls) == 2


def test_sharding_is_kept():
    def exact(p):
        return jnp.sum((p["split"] - 2) ** 2) + jnp.sum((p["whole"] - p["split"]) ** 2)

    def loss(p, key):
        return exact(p) * jax.random.uniform(key, minval=0.5, maxval=1.5)

    def run(params):
        optimizer = optax.chain(svrg(3, anchor="mean"), optax.adam(0.1))
        return minimize(loss, params, optimizer, key=jax.random.key(0), steps=7, exact_loss=exact)

    params = {"split": jnp.arange(8.0), "whole": jnp.ones(8)}
    expected = run(params).params
    for kind in [AxisType.Auto, AxisType.Explicit]:
        mesh = jax.make_mesh((4,), ("rows",), (kind,))
        specs = {"split": PartitionSpec("rows"), "whole": PartitionSpec()}
        shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
        with jax.set_mesh(mesh):
            fit = run(jax.device_put(params, shardings))
        for name, sharding in shardings.items():
            assert fit.params[name].sharding.is_equivalent_to(sharding, 1)
            np.testing.assert_allclose(fit.params[name], expected[name], atol=1e-5)
        state = fit.state.optimizer[0]
        for tree in [state.anchor, state.anchor_grad, state.mean]:
            assert tree["split"].sharding.is_equivalent_to(shardings["split"], 1)


def sam(**options):
    return optax.contrib.sam(SGD, optax.sgd(0.01), **options)


def plain(x, key):
    return exact(x)


PAIR = optax.LookaheadParams.init_synced(0.0)


@pytest.mark.parametrize(
    ("optimizer", "loss", "params"),
    [
        (optax.chain(svrg(10), optax.MultiSteps(SGD, 2)), noisy, 0.0),
        (optax.MultiSteps(optax.chain(SGD, optax.contrib.reduce_on_plateau(0.9)), 2), plain, 0.0),
        (optax.lookahead(SGD, 5, 0.5), plain, PAIR),
        (optax.chain(optax.clip(1), sam()), plain, 0.0),
        (sam(opaque_mode=True), plain, 0.0),
    ],
    ids=["svrg, then MultiSteps", "keywords through MultiSteps", "lookahead", "sam", "opaque sam"],
)
def test_wrappers_reach_the_optimum(optimizer, loss, params):
    fit = minimize(loss, params, optimizer, key=KEY, steps=300, exact_loss=exact)
    np.testing.assert_allclose(jax.tree.leaves(fit.params), 2, rtol=1e-8)


@pytest.mark.parametrize(
    ("optimizer", "params", "message"),
    [
        (optax.MultiSteps(optax.chain(svrg(), SGD), 2), 0.0, "before `optax.MultiSteps`"),
        (optax.chain(optax.MultiSteps(svrg(), 2), SGD), 0.0, "before them, not inside"),
        (optax.lookahead(SGD, 5, 0.5), 0.0, "LookaheadParams.init_synced"),
        (optax.lookahead(optax.lbfgs(), 5, 0.5), PAIR, "do not pass on"),
        (optax.chain(svrg(), sam()), 0.0, "do not pass on"),
        (optax.chain(svrg(), optax.lbfgs()), 0.0, "with a line search"),
        (sam(), 0.0, "multiple of its `sync_period`"),
    ],
)
def test_wrappers_that_cannot_work_say_why(optimizer, params, message):
    with pytest.raises((ValueError, Refusal), match=message):
        minimize(plain, params, optimizer, key=KEY, steps=3, exact_loss=exact)


def test_a_numpy_learning_rate_and_multisteps_trace_once():
    traces = []

    def loss(x, key):
        traces.append(x.dtype)
        return exact(x)

    params, state = jnp.zeros(2, jnp.float32), None
    for _ in range(2):
        optimizer = optax.MultiSteps(optax.adam(np.float64(0.1)), 2)
        params, _, _, state = minimize(loss, params, optimizer, key=KEY, steps=2, state=state)
    assert traces == [np.float32]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(steps=-1), "`steps` must be an integer"),
        (dict(steps=1e3), "`steps` must be an integer"),
        (dict(steps=10**12), "`steps` must be an integer from 0 to 2,147"),
        (dict(prepare_every=0), "`prepare_every` must be"),
        (dict(params=1), "nothing to optimize"),
        (dict(data=(np.ones(3), np.ones(4))), "same leading axis"),
        (dict(data=1.0), "same leading axis"),
        (dict(optimizer=svrg(5)), "pass `exact_loss`"),
        (dict(prepare=lambda x, key, previous: Setup(x, str(type(previous)))), "same structure"),
    ],
)
def test_bad_arguments(options, message):
    defaults = dict(params=1.0, optimizer=SGD, key=KEY, steps=1)
    with pytest.raises(ValueError, match=message):
        minimize(lambda x, key, **_: exact(x), **defaults | options)


def test_a_new_function_inside_an_optimizer_is_not_mistaken_for_an_old_one(monkeypatch):
    for cap in [0.25, 0.125]:
        monkeypatch.setitem(globals(), "CAP", cap)
        optimizer = optax.chain(SGD, project(lambda x: jnp.minimum(x, CAP)))
        assert minimize(noisy, 0.0, optimizer, key=KEY, steps=1).params == cap
