"""One contract for every exact factorization: its answers and their derivatives are NumPy's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import jaxspec as js
from jaxspec.methods.exact import plans
from jaxspec.methods.exact.ordering import ordering
from jaxspec.operators import Diagonal, Gram, Kronecker, Matvec, Sparse

ROWS = 72
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape) + 1j * RANDOM.normal(size=shape)


def definite(rows):
    root = normal(rows, rows) / rows**0.5
    return root @ root.conj().T + np.eye(rows)


def arrow(rows):
    """A shuffled path, with one row that is coupled to all."""
    matrix = scipy.sparse.diags_array([normal(rows - 1) / 4], offsets=[1]).tolil()
    matrix[0, 1:] = normal(rows - 1) / rows
    order = RANDOM.permutation(rows)
    matrix = (matrix + matrix.conj().T + 2 * scipy.sparse.eye_array(rows)).tocsr()
    return matrix[order][:, order]


DENSE, ARROW, LEFT, RIGHT = definite(ROWS), Sparse(arrow(ROWS)), definite(8), definite(9)
WIDE, LINE = normal(3, ROWS), np.linspace(1, 2, ROWS)
UNSHIFTED = np.where(np.arange(ROWS) == 5, 0, LINE)

# At t = 0 the dense matrix and the first Kronecker factor have one eigenvalue, repeated.
FAMILIES = {
    "dense": lambda t: js.as_operator(np.eye(ROWS) + t * DENSE),
    "formed": lambda t: Matvec(lambda v: v + t * (DENSE @ v), np.zeros(ROWS, complex)),
    "banded": lambda t: ARROW.with_values(ARROW.values * (1 + t * abs(ARROW.values))).shift(t),
    "diagonal": lambda t: Diagonal(LINE + t * LINE**2),
    "kronecker": lambda t: Kronecker(np.eye(8) + t * LEFT, RIGHT + t * RIGHT @ RIGHT).shift(1 + t),
    "gram": lambda t: (2 * Gram(WIDE + t * WIDE**2)).shift(1 + t),
    "low rank": lambda t: Gram(WIDE, (1 + t) * np.array([1, 2, -1e-4])) + Diagonal(UNSHIFTED + t),
}
BLOCK, AT = normal(ROWS, 2), (np.array([0, 3, 70, 9]), np.array([0, 50, 2, 50]))


def check(answers, reference, family):
    """The values, and the first two derivatives of a sum of them, against central differences."""
    matrix, step = jax.jit(lambda t: family(t).to_dense()), 1e-4

    def total(t):
        values = answers(family(t))
        return sum(jnp.sum(value * (1 + 2j)).real for value in values[0]), values

    both = jax.jit(lambda t: jax.jvp(jax.grad(total, has_aux=True), (t,), (1.0,), has_aux=True))
    slope, curvature, (values, status) = both(0.0)
    assert status == js.Status.ok
    near = [reference(np.asarray(matrix(t))) for t in step * np.arange(-2, 3)]
    for value, expected in zip(values, near[2], strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-9, atol=1e-12)
    totals = np.array([sum(np.sum(x * (1 + 2j)).real for x in each) for each in near])
    np.testing.assert_allclose(slope, totals @ [1, -8, 0, 8, -1] / (12 * step), rtol=1e-7)
    np.testing.assert_allclose(curvature, totals @ [-1, 16, -30, 16, -1] / (12 * step**2), 1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_factorizations_agree_with_numpy(name):
    def answers(A):
        found = next(plans.factorizations(A)).build()
        solution, entries = found.solve(BLOCK), found.inverse_entries(*AT)
        return (found.logdet(), solution, found.inverse_trace(), entries), found.status

    def reference(A):
        inverse = np.linalg.inv(A)
        return np.linalg.slogdet(A)[1], inverse @ BLOCK, np.trace(inverse), inverse[AT]

    check(answers, reference, FAMILIES[name])


@pytest.mark.parametrize("name", ["dense", "diagonal", "kronecker", "gram"])
def test_traces_of_any_function_agree_with_numpy(name):
    def answers(A):
        found = min(plans.spectra(A), key=lambda plan: plan.work).build()
        return (found.trace(js.functions.power(0.5)),), found.status

    check(answers, lambda A: (np.sqrt(np.linalg.eigvalsh(A)).sum(),), FAMILIES[name])


def test_products_with_a_function_of_a_kronecker_product_agree_with_numpy():
    def answers(A):
        found, root = next(plans.diagonalizations(A)).build(), js.functions.power(0.5)
        product = functools.partial(found.product, root)
        return (product(BLOCK), found.entries(product, *AT)), found.status

    def reference(A):
        root = scipy.linalg.sqrtm(A)
        return root @ BLOCK, root[AT]

    check(answers, reference, lambda t: FAMILIES["kronecker"](t + 0.5))


def test_the_inverse_on_the_pattern_comes_from_the_recurrence():
    at = ARROW.pattern.rows, ARROW.pattern.columns
    entries = jax.jit(lambda A: next(plans.factorizations(A)).build().inverse_entries(*at))(ARROW)
    np.testing.assert_allclose(entries, np.linalg.inv(ARROW.to_dense())[at], atol=1e-13)


def test_a_dense_row_widens_the_front_by_one():
    assert ordering(Sparse(arrow(2000)).pattern).front == 2
