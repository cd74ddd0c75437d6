"""Matrix completion, and the penalties on singular values behind it."""

import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxspec as js
from jaxspec import datasets
from jaxspec.applications import completion
from jaxspec.applications.completion import alternating

KEY = jax.random.key(0)


def planted(shape, rank, noise, density):
    """A matrix with biases, the mask of what is seen, and noisy (users, items, ratings)."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1])) / rank**0.5
    truth += 3 + 0.5 * rng.normal(size=(shape[0], 1)) + 0.5 * rng.normal(size=shape[1])
    seen = rng.random(shape) < density
    return truth, seen, (*seen.nonzero(), (truth + noise * rng.normal(size=shape))[seen])


TRUTH, SEEN, RATINGS = planted((120, 80), rank=3, noise=0.2, density=0.3)
USERS, ITEMS, VALUES = RATINGS
GRID = np.arange(120)[:, None], np.arange(80)[None, :]


def error(model, truth=TRUTH, seen=SEEN):
    return np.sqrt(np.mean((model.predict(*(~seen).nonzero()) - truth[~seen]) ** 2))


@pytest.fixture(scope="module")
def model():
    return completion.fit(*RATINGS, key=KEY)


def test_the_chosen_penalty_beats_the_noise_and_other_penalties(model):
    assert error(model) < 0.2
    for factor in (0.1, 10):
        other = completion.fit(*RATINGS, key=KEY, penalty=factor * model.penalty)
        assert error(other) > 1.2 * error(model)


def test_giving_the_chosen_penalty_gives_the_same_fit(model):
    again = completion.fit(*RATINGS, key=jax.random.key(1), penalty=model.penalty)
    assert error(again) == pytest.approx(error(model), rel=0.05)


def test_exact_entries_are_recovered():
    assert error(completion.fit(USERS, ITEMS, TRUTH[SEEN], key=KEY)) < 1e-2


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_not_fitted(seed):
    noise = np.random.default_rng(seed).normal(size=len(VALUES))
    model = completion.fit(USERS, ITEMS, noise, key=jax.random.key(seed))
    # The noise in the two biases alone is about (1/24 + 1/36)^½ = 0.26.
    assert error(model, 0 * TRUTH) < 0.3


def test_a_huge_penalty_leaves_the_ridge_regression_on_biases():
    design = np.hstack([np.eye(120)[USERS], np.eye(80)[ITEMS]])
    normal = design.T @ design + 5 * np.eye(200)
    biases = np.linalg.solve(normal, design.T @ (VALUES - VALUES.mean()))
    expected = VALUES.mean() + biases[:120, None] + biases[None, 120:]
    model = completion.fit(*RATINGS, key=KEY, penalty=1e30)
    np.testing.assert_allclose(model.predict(*GRID), expected, atol=0.02)
    np.testing.assert_allclose(model.predict(GRID[0], -1), VALUES.mean() + biases[:120, None], 0.01)
    np.testing.assert_allclose(model.predict(-1, np.arange(80)), VALUES.mean() + biases[120:], 0.01)
    assert model.predict(999, 999) == pytest.approx(VALUES.mean())


def test_order_repeats_and_the_kind_of_id_do_not_matter(model):
    order = np.random.default_rng(1).permutation(2 * len(VALUES))
    names = np.array([f"user {index:03}" for index in range(120)], object)
    users, items = np.tile(names[USERS], 2), np.tile(2**60 + ITEMS, 2)
    ratings = np.concatenate([VALUES - 1, VALUES + 1])
    other = completion.fit(list(users[order]), items[order], ratings[order], key=KEY)
    predictions = other.predict(names[:, None], (2**60 + GRID[1]).astype(np.uint64))
    np.testing.assert_allclose(predictions, model.predict(*GRID), atol=1e-6)
    assert other.predict("a stranger", 2**60) == pytest.approx(model.predict(-1, 0))
    np.testing.assert_array_equal(other.top_k("user 007", 3), 2**60 + model.top_k(7, 3))
    with pytest.raises(TypeError, match="same type"):
        other.predict(7, 2**60)


def test_units_do_not_matter(model):
    other = completion.fit(USERS, ITEMS, 1e6 * VALUES - 5e8, key=KEY)
    assert other.penalty == pytest.approx(1e6 * model.penalty)
    np.testing.assert_allclose((other.predict(*GRID) + 5e8) / 1e6, model.predict(*GRID), atol=1e-6)


def test_float32_stays_float32_and_is_clipped(model):
    other = completion.fit(USERS, ITEMS, VALUES.astype(np.float32), key=KEY, clip=(2, 4))
    assert other.predict(*GRID).dtype == np.float32
    np.testing.assert_allclose(other.predict(*GRID), model.predict(*GRID).clip(2, 4), atol=0.02)


def test_top_k_ranks_unrated_items_first(model):
    scores = model.predict(*GRID)
    expected = np.argsort(-np.where(SEEN, scores - 100, scores), axis=1)
    np.testing.assert_array_equal(model.top_k(np.arange(120), 80), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).top_k(5, 4), expected[5, :4])
    np.testing.assert_array_equal(
        model.top_k([-1], 5), np.argsort(-model.predict(-1, GRID[1]))[:, :5]
    )
    assert model.top_k([], 3).shape == (0, 3) and model.predict([], []).shape == (0,)
    for k in (0, 81):
        with pytest.raises(ValueError, match="k"):
            model.top_k(0, k)


def test_the_rank_grows_when_it_is_used_up():
    truth, seen, ratings = planted((160, 160), rank=36, noise=0.05, density=0.85)
    tail = np.linalg.svd(truth, compute_uv=False)[33:]
    assert error(completion.fit(*ratings, key=KEY), truth, seen) < np.linalg.norm(tail) / 160 / 2


def test_one_rating():
    with jax.enable_x64(False):
        model = completion.fit(["ann"], ["film"], [4], key=KEY)
    np.testing.assert_array_equal(model.predict(["ann", "bob"], "film"), [4, 4])


HUGE = np.broadcast_to(np.int8(1), 10**12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ratings": [1, np.nan]}, "`ratings`.*NaN.*index 1"),
        ({"ratings": [None, 1]}, "`ratings`.*NaN.*index 0"),
        ({"ratings": np.ma.array([1, 2], mask=[0, 1])}, "masked"),
        ({"ratings": ["1", "2"]}, "real numbers"),
        ({"ratings": [1]}, "lengths"),
        ({"ratings": [[1], [2]]}, "vectors"),
        ({"users": [0, np.nan]}, "`users`.*NaN"),
        ({"items": ["a", None]}, "`items`.*missing"),
        ({"items": ["a", np.nan]}, "`items`.*NaN"),
        ({"items": ["1", 1]}, "all numbers or all strings"),
        ({"users": np.ma.array([0, 1], mask=[0, 1])}, "`users`.*masked"),
        ({"users": [], "items": [], "ratings": []}, "empty"),
        ({"users": HUGE, "items": HUGE, "ratings": HUGE}, "too large.*memory"),
        ({"penalty": -1}, "`penalty`"),
        ({"penalty": np.nan}, "`penalty`"),
        ({"clip": (5, 1)}, "`clip`"),
        ({"clip": 5}, "`clip`"),
        ({"key": 0}, "key"),
    ],
)
def test_bad_input_is_refused(change, message):
    given = {"users": [0, 1], "items": [0, 1], "ratings": [1, 2], "key": KEY} | change
    with pytest.raises((ValueError, TypeError), match=message):
        completion.fit(**given)


@pytest.mark.skipif("JAXSPEC_DATA" not in os.environ, reason="needs MovieLens")
def test_movielens():
    train, test = datasets.movielens("100k")
    predictions = completion.fit(*train, key=KEY, clip=(1, 5)).predict(test.users, test.items)
    # Biases alone give 0.95, and the smoothed nuclear norm on what they leave gives 0.935.
    assert np.sqrt(np.mean((predictions - test.ratings) ** 2)) < 0.925


def test_sweeps_descend_to_a_stationary_point():
    matrix = js.operators.Sparse(scipy.sparse.coo_array((VALUES - 3, (USERS, ITEMS))))
    f = js.functions.SpectralFunction(lambda square: 3 * jnp.sqrt(square + 0.1))
    seen = alternating.observe(matrix, np.ones(len(VALUES)))
    factors = alternating.start(matrix, 31, 1.0, np.random.default_rng(0))
    objectives = []
    for _ in range(150):
        factors = alternating.sweep(f, 2.0, seen, factors)
        left, values, right, a, b = map(np.asarray, factors)
        errors = np.zeros(SEEN.shape)
        errors[SEEN] = (left * values @ right.T + a[:, None] + b)[SEEN] - (VALUES - 3)
        objectives.append(
            np.sum(errors**2) / 2 + 3 * np.sqrt(values**2 + 0.1).sum() + a @ a + b @ b
        )
    assert np.diff(objectives).max() < 1e-9 * objectives[-1]
    slopes = 3 * values / np.sqrt(values**2 + 0.1)
    np.testing.assert_allclose(errors @ right, -left * slopes, atol=0.02)
    np.testing.assert_allclose(errors.sum(axis=0), -2 * b, atol=0.02)


def spiked(dtype):
    rng = np.random.default_rng(0)
    unit = 1j if dtype is complex else 1
    left, right, bulk = (
        rng.normal(size=shape) + unit * rng.normal(size=shape)
        for shape in ((60, 4), (4, 90), (60, 90))
    )
    return jnp.asarray(left @ right + 0.02 * bulk)


@pytest.mark.parametrize("dtype", [float, complex])
def test_subspace_bounds_the_nuclear_norm_and_follows_its_gradient(dtype):
    X = spiked(dtype)
    left, values, right = np.linalg.svd(X, full_matrices=False)
    exact, slope = np.sqrt(values**2 + 1).sum(), left * (values / np.sqrt(values**2 + 1)) @ right
    value, gradient = jax.value_and_grad(js.nuclear_norm)(
        X, smoothing=1.0, key=KEY, method=js.Subspace(8)
    )
    assert exact < value < exact * (1 + 1e-3)
    assert np.linalg.norm(gradient.conj() - slope) < 0.03 * np.linalg.norm(slope)


def test_preparing_a_subspace_again_refines_it():
    A, method, values = jnp.diag(0.8 ** jnp.arange(30.0)), js.Subspace(5, iterations=1), []
    for _ in range(40):
        method = method.prepare(jnp.sqrt, A, key=KEY)
        values.append(js.spectral_sum(jnp.sqrt, A, key=KEY, method=method))
    eigenvalues = np.diag(A)
    best = np.sqrt(eigenvalues[:5]).sum() + 25 * np.sqrt(eigenvalues[5:].mean())
    assert values[-1] == pytest.approx(best, rel=1e-6) and values[0] > best * (1 + 1e-3)
    for bad, status in ((-A, js.Status.not_positive), (A.at[0, 9].set(1), js.Status.not_hermitian)):
        assert js.estimate(jnp.sqrt, bad, key=KEY, method=method).status == status


def test_subspace_needs_a_diagonal():
    operator = js.operators.Matvec(lambda v: 2 * v, jnp.ones(9))
    with pytest.raises(ValueError, match="diagonal"):
        js.logdet(operator, key=KEY, method=js.Subspace(2))


def test_a_nuclear_norm_on_a_networks_weights():
    """A teacher of rank 2: the penalty finds that rank, and SVRG removes the surrogate's bias."""
    rng = np.random.default_rng(0)
    inputs = jnp.asarray(rng.normal(size=(200, 48)))
    teacher = rng.normal(size=(48, 2)) @ rng.normal(size=(2, 32)) / 20
    outputs = jnp.tanh(inputs @ teacher) + 0.3 * rng.normal(size=(200, 32))

    def loss(weights, key=KEY, method=js.Subspace(6)):  # noqa: B008
        misfit = jnp.sum((jnp.tanh(inputs @ weights) - outputs) ** 2) / 400
        return misfit + 0.3 * js.nuclear_norm(weights, smoothing=4e-3, key=key, method=method)

    def exact_loss(weights):
        return loss(weights, method=js.Exact())

    def train(*first):
        optimizer = optax.chain(*first, optax.sgd(0.15, momentum=0.6))
        start = jnp.asarray(rng.normal(size=(48, 32)) / 7)
        return js.minimize(loss, start, optimizer, key=KEY, steps=300, exact_loss=exact_loss).params

    plain, corrected = train(), train(js.optim.svrg(10))
    values = np.linalg.svd(plain, compute_uv=False)
    assert values[2] < 0.1 * values[1]
    assert np.linalg.norm(plain - corrected) < 0.05 * np.linalg.norm(corrected)
    gradient = jax.jit(jax.grad(exact_loss))
    assert np.linalg.norm(gradient(corrected)) < 1e-2 * np.linalg.norm(gradient(plain))
