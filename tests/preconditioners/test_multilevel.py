"""The multilevel preconditioner: an exact determinant, a low degree, and no need to ask for it."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

import jaxspec as js
from jaxspec import preconditioners
from jaxspec.preconditioners import hierarchy, meshes

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("pyamg"), reason="needs pyamg")

KEY, KEYS = jax.random.key(0), jax.random.split(jax.random.key(1), 60)
SIDE, SHIFT = 26, 1e-7


def free_grid(side):
    step = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    return sp.csr_array(sp.kronsum(step.T @ step, step.T @ step))


GRID = free_grid(SIDE)
L, IDENTITY = js.as_operator(GRID), sp.eye_array(SIDE**2)
MODES = np.add.outer(*[2 - 2 * np.cos(np.pi * np.arange(SIDE) / SIDE)] * 2).ravel()


def assert_unbiased(samples, expected):
    assert abs(samples.mean() - expected) < 4 * samples.std() / len(samples) ** 0.5 + 1e-7 * abs(
        expected
    )


def test_a_fourth_order_complex_matrix_has_its_determinant_and_trace_exactly():
    phases = sp.diags_array(np.exp(1e-5j * np.arange(SIDE**2)))
    root = GRID + 0.01 * IDENTITY
    matrix = phases @ root @ root @ phases.conj()
    W = preconditioners.multilevel_for_many_calls(js.as_operator(matrix))
    moved = js.as_operator(matrix + 0.3 * GRID)
    factor, trace = jax.jit(lambda W: (W.to_dense(), preconditioners.whitened_trace(W, moved)))(
        W.factor
    )
    factor = np.asarray(factor)
    np.testing.assert_allclose(W.logdet, -2 * np.linalg.slogdet(factor)[1])
    np.testing.assert_allclose(trace, np.vdot(factor, factor @ (matrix + 0.3 * GRID)).real)
    spectrum = np.linalg.eigvalsh(factor @ matrix @ factor.conj().T)
    assert spectrum[-1] / spectrum[0] < 100  # It is 640,000 for the matrix.


@pytest.fixture(scope="module")
def logdet():
    method = js.Chebyshev().prepare(js.functions.log, L.shift(SHIFT), key=KEY)

    def one(shift, key):
        result = js.estimate(js.functions.log, L.shift(shift), key=key, method=method)
        return result.value, result

    compiled = jax.jit(jax.grad(one, has_aux=True))
    return lambda shift, keys: jax.tree.map(
        lambda *each: np.stack(each), *(compiled(shift, key) for key in keys)
    )


@pytest.mark.parametrize("shift", [SHIFT, 1.5 * SHIFT, 1e-10, 1.0])
def test_log_det_and_its_slope_are_unbiased_wherever_the_shift_moves(logdet, shift):
    (slopes, results), expected = logdet(shift, KEYS), np.log(MODES + shift).sum()
    assert results.degree.max() < 100
    assert_unbiased(results.value, expected)
    assert_unbiased(slopes, np.sum(1 / (MODES + shift)))
    assert np.mean(abs(results.value - expected) < 2.3 * results.stderr) > 0.88
    # The lowest mode carries the slope, and 16 probes alone would leave 35% of noise.
    assert slopes.std() < 0.15 * slopes.mean()


@pytest.mark.parametrize("shift", [0.0, 1e-16, -1e-6])
def test_a_singular_matrix_is_refused(logdet, shift):
    slopes, results = logdet(shift, KEYS[:3])
    assert np.isnan(slopes).all() and np.isnan(results.value).all()


@pytest.fixture
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(meshes, "_LEAST_ROWS", 0)


@pytest.mark.usefixtures("small_counts_as_large")
def test_an_unprepared_call_serves_the_inverse():
    A, method = L.shift(SHIFT), js.Chebyshev()
    inverse, pairs = np.linalg.inv((GRID + SHIFT * IDENTITY).toarray()), ([0, 5, 300], [0, 9, 600])
    traces = [js.estimate(js.functions.inverse, A, key=key, method=method) for key in KEYS[:20]]
    assert_unbiased(np.array([each.value for each in traces]), np.trace(inverse))
    assert traces[0].degree < 100 and traces[0].stderr < 1e-2 * traces[0].value
    found = js.estimate_entries(js.functions.inverse, A, *pairs, key=KEY, method=method)
    assert np.all(abs(found.value - inverse[pairs]) < 5 * found.stderr)
    np.testing.assert_allclose(found.value, inverse[pairs], rtol=0.05)


@pytest.mark.usefixtures("small_counts_as_large")
def test_under_jit_the_values_decide_at_run_time():
    @jax.jit
    def product(shift):
        A = L.shift(shift)
        return preconditioners.conditioned(A, A.preconditioner(KEY)).to_dense()

    spectrum = np.linalg.eigvalsh(product(SHIFT))
    assert spectrum[-1] / spectrum[0] < 20
    assert np.count_nonzero(product(0.5)) == GRID.nnz


def test_it_is_not_chosen_where_it_does_not_pay(monkeypatch):
    rows, random = 10_000, np.random.default_rng(0)
    edges = sp.csr_array(
        (np.ones(3 * rows), random.integers(rows, size=(2, 3 * rows))), (rows, rows)
    )
    expander = sp.csgraph.laplacian(edges + edges.T)
    grid, tiny = js.as_operator(free_grid(100)), jnp.asarray(1e-6)
    assert meshes.for_one_call(grid, tiny) is not None
    assert meshes.for_one_call(grid, jnp.asarray(0.01)) is None
    assert meshes.for_one_call(js.as_operator(expander), tiny) is None
    assert meshes.for_many_calls(js.as_operator(expander).shift(tiny).to_sparse()) is None
    monkeypatch.setattr(hierarchy, "_HAS_PYAMG", False)
    assert meshes.for_many_calls(L) is None
