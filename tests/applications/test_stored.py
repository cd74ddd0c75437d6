"""What earlier releases stored still opens.

stored/ holds a recommender that 0.3.0 pickled, with its answers, and the leaves of a run that it
stopped after 30 steps, under their paths in the tree. It also holds a posterior in format 1.
"""

import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxspec as js
from jaxspec.applications import gp

STORED = Path(__file__).with_name("stored")
RECOMMENDER = STORED / "recommender-0.3.0.pickle"
USERS = ["user 3", "user 11", "a stranger"]


def run(params, steps, state=None):
    def exact(p):
        return jnp.sum((p - jnp.arange(3.0)) ** 2)

    def loss(p, key):
        return exact(p) + p @ jax.random.normal(key, (3,))

    box = js.optim.project(lambda p: jnp.clip(p, -5, 5))
    optimizer = optax.chain(js.optim.svrg(period=7), optax.adam(0.05), box)
    key = jax.random.key(1)
    return js.minimize(loss, params, optimizer, key=key, steps=steps, exact_loss=exact, state=state)


def test_an_old_recommender_opens_in_a_process_that_imports_only_pickle():
    script = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"
    again = subprocess.check_output([sys.executable, "-c", script], input=RECOMMENDER.read_bytes())
    model, expected = pickle.loads(again), json.loads(RECOMMENDER.with_suffix(".json").read_text())
    np.testing.assert_allclose(model.predict(USERS, [0, 5, 7]), expected["predict"], rtol=1e-6)
    assert model.top_k(USERS, 4).tolist() == expected["top_k"]
    words = {word for _, word, _ in pickletools.genops(again) if isinstance(word, str)}
    modules = {word for word in words if word.startswith(("jax", "scipy"))}
    assert modules == {"jaxspec.applications.completion"} and "_Ids" not in words


def test_a_recommender_from_the_future_is_refused():
    model = pickle.loads(RECOMMENDER.read_bytes())
    with pytest.raises(ValueError, match="Upgrade jaxspec"):
        model.__setstate__(model.__getstate__() | {"format": 2})


def test_an_old_run_resumes():
    with jax.enable_x64(False), np.load(STORED / "run-0.3.0.npz") as leaves:
        blank = run(jnp.zeros(3), 0)
        params, state = jax.tree.map_with_path(
            lambda path, _: jnp.asarray(leaves[jax.tree_util.keystr(path)]),
            (blank.params, blank.state),
        )
        assert len(jax.tree.leaves((params, state))) == len(leaves) - 1
        np.testing.assert_allclose(run(params, 20, state).params, leaves["after 50"], 1e-4, 1e-6)


def test_a_posterior_of_format_1_opens_and_is_saved_whole(tmp_path):
    path, kernel = STORED / "posterior-1.npz", gp.Matern(2.5) + 1
    posterior = gp.load(path, kernel)
    np.testing.assert_allclose(posterior.mean([1e9 + 2.5], trend=[3]), 0.6361253, rtol=1e-5)
    gp.save(tmp_path / "again", posterior)
    assert eqx.tree_equal(gp.load(tmp_path / "again", kernel), posterior)
    with pytest.raises(ValueError, match=r"has the form.*nu=2\.5"):
        gp.load(path, gp.Matern(1.5) + 1)


def prepared_run(params, steps, state=None):
    K = js.as_operator(np.exp(-abs(np.subtract.outer(*2 * [np.linspace(0, 10, 60)]))))
    method = js.Chebyshev().prepare(js.functions.log, K.shift(1.0), key=jax.random.key(0))

    def prepare(shift, key):
        return method.prepare(js.functions.log, K.shift(shift), key=key)

    def loss(shift, key, prepared):
        return 20 * shift - js.logdet(K.shift(shift), key=key, method=prepared)

    options = dict(key=jax.random.key(1), state=state, prepare=prepare, prepare_every=20)
    return js.minimize(loss, params, optax.adam(0.05), steps=steps, **options)


def test_a_run_with_a_prepared_method_resumes_with_fresh_set_up():
    leaves = np.load(STORED / "prepared-run-0.3.0.npz")
    blank = js.optim.FitState(0, optax.adam(0.05).init(jnp.ones(())), prepared=None)
    params, state = jax.tree.map_with_path(
        lambda path, _: jnp.asarray(leaves[jax.tree_util.keystr(path)]), (1.0, blank)
    )
    assert len(jax.tree.leaves((params, state))) == sum(".prepared" not in name for name in leaves)
    fit = prepared_run(params, 170, state)
    assert fit.state.step == 200
    # The root of tr (K + shift)⁻¹ = 20.
    assert abs(fit.params - 2.499) < 0.05
