"""`diagonal` and `entries`, against dense matrix functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats
from matrices import estimator

import jaxspec as js

KEY = jax.random.key(0)
ROWS = 60
VECTORS = scipy.stats.unitary_group.rvs(ROWS, random_state=0)


def with_values(values):
    return (VECTORS * values) @ VECTORS.conj().T


@pytest.mark.parametrize("spike", [0.0, 9.0], ids=["even", "dominated"])
@pytest.mark.parametrize("offset", [0.0, -2.0], ids=["positive", "of both signs"])
def test_entries_are_unbiased(spike, offset):
    values = np.append(np.linspace(-2, 2, ROWS - 1), spike)
    rows, cols = np.arange(ROWS)[:, None], (np.arange(ROWS)[:, None] + np.arange(3)) % ROWS
    matrix, offsets = with_values(values), jnp.array([offset])
    exact = with_values(np.exp(values) + offset)[rows, cols]
    draws = np.array(
        [
            estimator.entries(lambda x: jnp.exp(x) + offsets[0], matrix, rows, cols, key=key)
            for key in jax.random.split(KEY, 60)
        ]
    )
    stderr = draws.std(axis=0, ddof=1) / len(draws) ** 0.5
    assert 0.75 < np.mean(abs(draws.mean(axis=0) - exact) ** 2 / stderr**2) < 1.35
    assert np.median(draws.std(axis=0)) < 0.6
    assert offset or draws[:, :, 0].real.min() > 0


def test_small_entries_of_exp_survive_float32():
    """A clique with a tail: the diagonal spans 26 orders of magnitude."""
    matrix = np.eye(80, k=1)
    matrix[:64, :64] = np.triu(np.ones((64, 64)), 1)
    matrix += matrix.T
    exact = np.linalg.matrix_power(scipy.linalg.expm(matrix / 64), 64).diagonal()
    operator = js.as_operator(scipy.sparse.csr_array(matrix, dtype=np.float32))
    found = estimator.diagonal(jnp.exp, operator, key=KEY)
    assert found.dtype == np.float32
    assert np.all(abs(np.log(found / exact)) < 1.4)
    np.testing.assert_allclose(found[:66], exact[:66], rtol=1e-3)


def test_the_inverse_of_a_badly_scaled_matrix_and_its_gradient():
    scales = np.geomspace(1e-4, 1e4, 10)
    matrix = np.outer(scales, scales) * scipy.linalg.toeplitz(0.5 ** np.arange(10))
    inverse = np.linalg.inv(matrix / np.outer(scales, scales)) / np.outer(scales, scales)

    def total(matrix):
        found = estimator.diagonal(js.functions.inverse, matrix, key=KEY)
        return found[3], found

    gradient, found = jax.jit(jax.grad(total, has_aux=True))(matrix)
    np.testing.assert_allclose(found, inverse.diagonal(), rtol=1e-10)
    unit = np.outer(scales, scales) / inverse[3, 3]
    np.testing.assert_allclose(unit * gradient, -unit * np.outer(*inverse[[3, 3]]), atol=1e-8)


def test_exact_entries_and_bad_input():
    values, exact = np.linspace(1, 2, ROWS), js.Exact()
    matrix = with_values(values)

    def pair(matrix, rows):
        return estimator.entries(jnp.log, matrix, rows, 2, method=exact)

    np.testing.assert_allclose(pair(matrix, [0, -1]), with_values(np.log(values))[[0, -1], 2])
    with pytest.raises(js.Refusal, match="not positive definite"):
        pair(-matrix, [0, 1])
    with pytest.raises(IndexError, match="60 rows"):
        pair(matrix, [0, ROWS])
    with pytest.raises(RuntimeError, match="outside the matrix"):
        jax.jit(pair)(matrix, jnp.array([0, ROWS])).block_until_ready()
    with pytest.raises(TypeError, match="integers"):
        pair(matrix, [0.5])
    assert estimator.diagonal(jnp.exp, np.zeros((0, 0)), key=KEY).shape == (0,)
