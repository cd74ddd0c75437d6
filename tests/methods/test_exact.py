"""The exact method through the verbs: its refusals, its error bars and its special points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from matrices import KEY, eigenvalues, grid_laplacian, needs_data, rbf, with_spectrum

import jaxspec as js
from jaxspec import datasets
from jaxspec.operators import Diagonal, Gram, Kronecker, Matvec, Sparse

EXACT, LOG, Status = js.Exact(), js.functions.log, js.Status
GRID = grid_laplacian(10)
PATTERN = Sparse(GRID)


def changed(matrix, row, column, value):
    matrix = matrix.copy()
    matrix[row, column] = value
    return matrix


GOOD = GRID.toarray() + np.eye(100)
BAD = [
    (changed(GOOD, 3, 4, np.nan), [Status.not_finite]),
    (changed(GOOD, 3, 3, np.inf), [Status.not_finite]),
    (np.triu(GOOD), [Status.not_hermitian]),
    (changed(GOOD, 3, 3, -1), [Status.not_positive]),
    (GRID.toarray(), [Status.not_positive, Status.singular]),
]


@pytest.mark.parametrize(
    "convert", [js.as_operator, lambda A: PATTERN.with_values(A[GRID.nonzero()])]
)
def test_bad_matrices_are_refused_and_their_neighbors_in_a_batch_are_right(convert, optimized):
    def value(A):
        result = js.estimate(LOG, convert(A), method=EXACT)
        return result.value, result

    batch = np.stack([GOOD, *(matrix for matrix, _ in BAD)])
    gradients, results = jax.jit(jax.vmap(jax.grad(value, has_aux=True)))(batch)
    np.testing.assert_allclose(results.value[0], np.linalg.slogdet(GOOD)[1], rtol=1e-13)
    at = GRID.nonzero()
    np.testing.assert_allclose(gradients[0][at], np.linalg.inv(GOOD)[at], atol=1e-13)
    for number, (_, causes) in enumerate(BAD, start=1):
        assert any((results.status == cause)[number] for cause in causes), number
        assert np.isnan(results.value[number]) and np.isnan(gradients[number][at]).all()


@pytest.mark.parametrize(
    ("A", "cause"),
    [
        (scipy.sparse.csr_array(np.triu(GOOD)), "not Hermitian"),
        (scipy.sparse.csr_array((100, 100)), "not positive definite"),
        (Diagonal(np.array([1.0, 0.0])), "not positive definite"),
        (Gram(np.ones((2, 100)), np.array([-1.0, 0.5])).shift(1.0), "not positive definite"),
        (Kronecker(np.triu(np.ones((10, 10))), np.eye(10)).shift(1.0), "not Hermitian"),
        (Matvec(lambda v: v + v**3, np.zeros(5)), "not linear"),
    ],
)
def test_structured_matrices_are_checked_too(A, cause):
    with pytest.raises(js.Refusal, match=cause):
        js.logdet(A, method=EXACT)


def test_round_off_is_the_error_bar_until_the_dtype_cannot_hold_the_answer(optimized):
    for noise, scale in [(1e-2, 1), (1e-3, 1), (1, 1e20), (1, 1e-20)]:
        matrix = (scale * rbf(300, noise)).astype(np.float32)
        result = js.estimate(LOG, matrix, method=EXACT)
        error = abs(result.value - np.log(eigenvalues(matrix)).sum())
        assert result.ok and error <= 4 * result.stderr < 2e-4 * abs(result.value)
    for noise in (1e-5, 1e-6):
        with pytest.raises(js.Refusal, match="float64"):
            js.logdet(rbf(300, noise).astype(np.float32), method=EXACT)


def test_the_gradient_in_a_complex_matrix_is_hermitian():
    matrix = with_spectrum(np.linspace(1, 2, 6), np.complex128)
    gradient = jax.grad(lambda A: js.logdet(A, method=EXACT))(matrix)
    np.testing.assert_allclose(gradient, np.linalg.inv(matrix).conj(), atol=1e-13)


def test_an_infinite_derivative_is_refused_and_a_finite_one_is_not():
    factor = np.random.default_rng(0).normal(size=(2, 6)) / 4
    values = np.linalg.eigvalsh(factor @ factor.T)

    def entropy(A):
        return js.von_neumann_entropy(A, method=EXACT)

    for A in (js.as_operator(factor.T @ factor), Gram(factor)):
        np.testing.assert_allclose(entropy(A), -values @ np.log(values), atol=1e-13)
        with pytest.raises(js.Refusal, match="derivative"):
            jax.grad(lambda shift, A=A: entropy(A.shift(shift)))(0.0)
    slope = jax.grad(lambda scale: entropy(Gram(scale * factor)))(1.0)
    np.testing.assert_allclose(slope, -2 * values @ (1 + np.log(values)))


def test_singular_values_that_are_small_repeated_or_zero():
    left, right = (np.linalg.qr(rbf(rows, 1))[0][:, :4] for rows in (6, 4))
    norm = jax.jit(jax.value_and_grad(lambda X: js.nuclear_norm(X, method=EXACT)))
    for values in ([1, 1e-4, 1e-4, 1e-4], [2, 2, 0, 0], [0, 0, 0, 0]):
        X = ((left * values) @ right.T).astype(np.float32)
        value, gradient = norm(X)
        np.testing.assert_allclose([value, np.sum(gradient * X)], sum(values), rtol=2e-6)
        assert np.linalg.norm(gradient, 2) <= 1 + 1e-5


def test_the_curvature_of_a_schatten_norm_at_repeated_singular_values():
    X, change = np.eye(5, 3), np.random.default_rng(0).normal(size=(5, 3))
    curvature = jax.jit(jax.hessian(lambda t: js.schatten_norm(X + t * change, 3, method=EXACT)))
    near = [np.linalg.norm(np.linalg.svdvals(X + t * change), 3) for t in (-1e-4, 0, 1e-4)]
    np.testing.assert_allclose(curvature(0.0), np.dot(near, [1, -2, 1]) / 1e-8, rtol=1e-5)


@needs_data
@pytest.mark.parametrize("name", ["1138_bus", "s3rmt3m3", "bcsstk18"])
def test_the_default_answers_for_ill_conditioned_real_matrices(name):
    matrix = scipy.sparse.csc_array(datasets.matrix(name))
    pivots = scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A", 0).U.diagonal()
    value = js.logdet(matrix, key=jax.random.key(0))
    np.testing.assert_allclose(value, np.log(abs(pivots)).sum(), rtol=1e-8)


def lollipop(head):
    """The adjacency of a clique with a tail, 101 nodes in all."""
    matrix = np.eye(101, k=1) + np.eye(101, k=-1)
    matrix[:head, :head] = 1 - np.eye(head)
    return np.float32(matrix)


RAMP = np.float32(np.diag(np.arange(-50, 51)) + np.eye(101, k=1) + np.eye(101, k=-1))
UNITS = np.eye(101, dtype=np.float32)


def test_small_entries_of_the_exponential_are_right_in_float32():
    @jax.jit
    def answers(A, v):
        form, slope = jax.value_and_grad(js.quadratic_form, 1)(jnp.exp, A, v)
        return form, jnp.trace(slope), js.apply(jnp.exp, A, v), js.diagonal(jnp.exp, A)

    for A, row, known in ((lollipop(30), 100, 1.5906), (RAMP, 50, 2.419)):
        form, slope, image, diagonal = answers(A, UNITS[row])
        # With entries that are all positive, the series has no cancellation.
        expected = term = np.eye(101) * np.exp(-50)
        for k in range(1, 300):
            expected = expected + (term := term @ (A + 50 * UNITS) / k)
        np.testing.assert_allclose([form, slope], known, rtol=2e-4)
        np.testing.assert_allclose(diagonal, expected.diagonal(), rtol=1e-4)
        np.testing.assert_allclose(image, expected[row], atol=1e-4 * expected[row].max())


def test_a_log_diagonal_is_exact_with_a_key_unless_its_entries_underflow():
    with_key, without = (js.log_diagonal_exp(lollipop(30), key=key) for key in (KEY, None))
    np.testing.assert_array_equal(with_key, without)
    np.testing.assert_allclose(with_key[-1], np.log(1.5906), atol=1e-4)
    steep = np.diag(np.linspace(0, 150, 101, dtype=np.float32))
    found = js.log_diagonal_exp(steep, key=KEY)
    np.testing.assert_array_equal(found, js.log_diagonal_exp(steep, key=KEY, method=js.Chebyshev()))
    np.testing.assert_allclose(found[:2], [0, 1.5], atol=0.01)


def test_a_form_that_round_off_would_swamp_is_refused():
    A = with_spectrum(np.linspace(0, 50, 101), np.float32)
    with pytest.raises(js.Refusal, match="float64"):
        js.quadratic_form(jnp.exp, A, np.linalg.eigh(A).eigenvectors[:, 0])


def test_a_diagonal_near_a_zero_of_an_oscillating_function_is_refused():
    def wave(x):
        return jnp.cos(100 * x)

    crest, zero = (with_spectrum(np.r_[np.full(100, x), 60], np.float32) for x in (np.pi, 3.1576))
    values, vectors = np.linalg.eigh(crest.astype(float))
    np.testing.assert_allclose(js.diagonal(wave, crest), vectors**2 @ np.cos(100 * values), 1e-3)
    with pytest.raises(js.Refusal, match="float64"):
        js.diagonal(wave, zero)


def test_a_solve_is_refused_when_its_error_passes_one_percent():
    b = np.random.default_rng(0).normal(size=300).astype(np.float32)
    good, bad = (rbf(300, noise).astype(np.float32) for noise in (1e-2, 1e-4))
    truth = np.linalg.solve(good.astype(float), b)
    assert np.linalg.norm(js.solve(good, b, method=EXACT) - truth) < 1e-3 * np.linalg.norm(truth)
    with pytest.raises(js.Refusal, match="float64"):
        js.solve(bad, b, method=EXACT)
