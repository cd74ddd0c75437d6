"""What the default method chooses. Tracing shows that, so little here is compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from matrices import KEY, grid_laplacian, with_spectrum

import jaxspec as js
from jaxspec.applications import gp
from jaxspec.operators import Diagonal, Gram, Kronecker, Matvec

LOG = js.functions.log
SMALL = with_spectrum(np.linspace(1, 2, 6))


def cube(side):
    line = scipy.sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return js.as_operator(functools.reduce(scipy.sparse.kronsum, [line] * 3))


def is_exact(make, f=LOG, **options):
    chosen = []
    jax.eval_shape(lambda: chosen.append(js.Auto(**options).choose(f, make())))
    return isinstance(chosen[0], js.Exact)


@pytest.mark.parametrize(
    ("make", "for_log", "for_exp"),
    [
        (lambda: jnp.eye(100), True, True),
        (lambda: jnp.eye(4000), True, False),
        (lambda: jnp.eye(50_000), False, False),
        (lambda: grid_laplacian(100), True, False),
        (lambda: cube(40), False, False),
        (lambda: Diagonal(jnp.ones(10**7)), True, True),
        (lambda: Kronecker(jnp.eye(500), jnp.eye(500)).shift(1.0), True, True),
        (lambda: Gram(jnp.ones((20, 10**5))).shift(1.0), True, True),
        (lambda: Matvec(lambda v: 2 * v, jnp.zeros(200)), True, True),
        (lambda: Matvec(lambda v: 2 * v, jnp.zeros(10**5)), False, False),
    ],
)
def test_it_is_exact_where_that_is_cheap(make, for_log, for_exp):
    assert (is_exact(make), is_exact(make, jnp.exp)) == (for_log, for_exp)


def test_a_factorization_stays_within_the_memory_limit():
    assert not is_exact(lambda: jnp.eye(1000), memory=2**20)
    with pytest.raises(ValueError, match="too large for Exact"):
        js.logdet(SMALL, method=js.Exact(memory=100))
    with pytest.raises(ValueError, match="number of bytes"):
        js.Auto(memory=-1)


def test_a_sharded_operator_is_never_gathered():
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        A = js.as_operator(np.eye(8)).sharded("rows")
    assert isinstance(js.Auto().choose(LOG, A), js.Chebyshev)
    with pytest.raises(TypeError, match=r"sharded.*pass a key"):
        js.logdet(A)


def test_with_no_key_the_answer_is_exact_or_asks_for_one():
    result = js.estimate(LOG, SMALL)
    assert result.method == "exact"
    np.testing.assert_allclose(result.value, np.linalg.slogdet(SMALL)[1], rtol=1e-13)
    with pytest.raises(TypeError, match=r"too large.*pass a key"):
        js.logdet(Matvec(lambda v: 2 * v, np.zeros(10**6)))


def test_the_estimator_that_is_given_runs_and_is_prepared_only_if_it_will():
    method = js.Auto(js.Lanczos(), memory=0)
    assert (
        jax.eval_shape(lambda: js.estimate(LOG, SMALL, key=KEY, method=method)).method == "lanczos"
    )
    assert js.Auto().prepare(LOG, SMALL, key=KEY).estimator.setup is None
    prepared = jax.eval_shape(lambda: js.Auto(memory=0).prepare(LOG, SMALL, key=KEY))
    assert prepared.estimator.setup is not None


def test_every_verb_answers_a_small_matrix_without_a_key():
    values, vectors = np.linalg.eigh(SMALL)
    v, inverse, root = np.arange(6.0), np.linalg.inv(SMALL), (vectors * values**0.5) @ vectors.T
    density = -(v @ inverse @ v + np.log(2 * np.pi * values).sum()) / 2
    pairs = [
        (js.trace_inverse(SMALL), np.trace(inverse)),
        (js.solve(SMALL, v, 1e-10), inverse @ v),
        (js.apply(jnp.sqrt, SMALL, v), root @ v),
        (js.quadratic_form(jnp.sqrt, SMALL, v), v @ root @ v),
        (js.gaussian_logpdf(v, covariance=SMALL), density),
        (js.diagonal(jnp.reciprocal, SMALL), np.diag(inverse)),
        (js.entries(jnp.sqrt, SMALL, [0, 1], [2, 5]), root[[0, 1], [2, 5]]),
        (js.log_diagonal_exp(SMALL), np.log(vectors**2 @ np.exp(values))),
        (js.bounds(SMALL), (1, 2)),
        (js.spectrum(SMALL).sum(jnp.log), np.log(values).sum()),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_a_gaussian_process_keeps_to_its_memory_limit():
    x = np.linspace(0, 10, 3000)

    def holds_the_matrix(memory):
        def value(noise):
            return gp.log_likelihood(gp.RBF(), x, np.sin(x), noise, key=KEY, memory=memory)

        return "[3000,3000]" in str(jax.make_jaxpr(value)(0.1))

    assert holds_the_matrix(None) and not holds_the_matrix(2**24)
