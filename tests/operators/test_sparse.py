import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal

from jaxspec.operators import Sparse, as_operator
from jaxspec.operators.rescaled import rescaled
from jaxspec.operators.sparse import layout
from jaxspec.operators.sparse.pattern import Pattern
from jaxspec.preconditioners import conditioned, strong

close = functools.partial(assert_allclose, rtol=1e-10, atol=1e-11)


def normal(*shape, dtype=float):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return real + 1j * imaginary if dtype is complex else real


def random(shape, dtype=float, density=0.25):
    return sp.random_array(shape, density=density, dtype=dtype, rng=0, format="csr")


def definite(size, dtype=float):
    half = random((size, size), dtype, 0.1)
    return sp.csr_array(half + half.conj().T + sp.diags_array(np.linspace(6, 9, size)))


def grid(*sides):
    lines = (sp.diags_array([-1.0, 2.01, -1.0], offsets=[-1, 0, 1], shape=(n, n)) for n in sides)
    return sp.csr_array(functools.reduce(sp.kronsum, lines))


def same_color_variance(matrix, colors):
    """The variance of log det from one probe on each color."""
    scaling = np.diag(matrix) ** -0.5
    values, vectors = np.linalg.eigh(scaling[:, None] * matrix * scaling)
    log = (vectors * np.log(values)) @ vectors.T
    np.fill_diagonal(log, 0)
    return 2 * np.sum(log[np.equal.outer(colors, colors)] ** 2)


def gain(matrix, colors):
    """The variance of eight plain probes over that of eight colors."""
    plain = same_color_variance(matrix, np.zeros(len(matrix))) / 8
    return plain / same_color_variance(matrix, np.asarray(colors))


@pytest.fixture
def tiered(monkeypatch):
    """A small complex matrix in the layout of a large uneven one: two tiers, then segments."""
    monkeypatch.setattr(layout, "widths_for", lambda lengths: ((2, 1), 2))
    dense = normal(9, 11, dtype=complex) * (np.arange(11) < np.arange(9)[:, None])
    operator = Sparse(dense)
    assert len(operator.staged().tiers) == 3
    return operator, dense


# Reading.


@pytest.mark.parametrize("form", ["coo_array", "csc_array", "csr_matrix", "lil_array", "bsr_array"])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, complex])
def test_every_scipy_form_gives_the_same_operator(form, dtype):
    dense = np.array([[0, 1, 0], [0, 0, 0], [1, 0, 1]], dtype)
    operator = as_operator(getattr(sp, form)(dense))
    assert operator.pattern is Sparse(dense).pattern
    assert operator.dtype == (dtype if dtype in (np.float32, complex) else float)
    assert_array_equal(operator.values, [1, 1, 1])


def test_repeated_and_unsorted_entries_are_summed_and_the_input_is_left_alone():
    data, columns = np.array([1.0, 2, 3, 4]), np.array([2, 0, 2, 1], np.int32)
    csr = sp.csr_array((data.copy(), columns.copy(), [0, 3, 3, 4]), shape=(3, 3))
    coo = sp.coo_array((data.copy(), ([0, 0, 0, 2], columns.copy())), shape=(3, 3))
    for matrix in (csr, coo):
        assert_array_equal(Sparse(matrix).values, [2, 4, 4])
        assert_array_equal(matrix.data, data)
    assert_array_equal(csr.indices, columns)


def test_changing_the_input_later_leaves_the_operator_alone():
    matrix = random((20, 30))
    operator, expected = Sparse(matrix), matrix.toarray()
    matrix.data[:], matrix.indices[:] = 0, 0
    close(jax.jit(Sparse.to_dense)(operator), expected)


def test_an_equal_pattern_does_not_recompile():
    traces = []
    run = jax.jit(lambda operator: traces.append(0) or operator.values)
    for operator in (Sparse(grid(4)), Sparse(2 * grid(4).tocoo())):
        run(operator)
        run(pickle.loads(pickle.dumps(operator)))
    assert len(traces) == 1
    run(Sparse(grid(4)[::-1]))
    assert len(traces) == 2


@pytest.mark.parametrize("form", [BCOO, BCSR])
def test_jax_sparse_arrays_with_concrete_or_traced_indices(form):
    # Unsorted, with a repeat, and with padding that holds a value.
    data, expected = jnp.array([1.0, 2, 3, 4, 9]), np.array([[2.0, 0, 4], [0, 4, 0]])
    rows, columns = np.array([0, 0, 0, 1, 2]), np.array([2, 0, 2, 1, 3])
    indices = [np.c_[rows, columns]] if form is BCOO else [columns, np.array([0, 3, 4])]
    indices, kinds, weights = list(map(jnp.asarray, indices)), [], normal(2, 3)

    def loss(data, indices):
        operator = as_operator(form((data, *indices), shape=(2, 3)))
        kinds.append(type(operator))
        return jnp.sum(weights * (operator @ jnp.eye(3)))

    both = jax.value_and_grad(loss)
    for value, gradient in (
        jax.jit(lambda x: both(x, indices))(data),
        jax.jit(both)(data, indices),
    ):
        close(value, np.sum(weights * expected))
        close(gradient, [*weights[rows[:4], columns[:4]], 0])
    assert [kind is Sparse for kind in kinds] == [True, False]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="two axes"):
        as_operator(sp.coo_array(np.ones(3)))
    with pytest.raises(ValueError, match=r"must have shape \(7,\)"):
        Sparse(grid(3)).with_values(np.ones(9))
    with pytest.raises(TypeError, match="concrete indices"):
        jax.jit(Sparse)(BCOO((np.ones(1), np.zeros((1, 2), int)), shape=(2, 2)))


# Products.


@pytest.mark.parametrize(
    "matrix",
    [random((12, 17), complex), random((17, 12)), sp.csr_array((3, 3)), sp.csr_array((0, 0))],
    ids=["wide complex", "tall", "zero", "empty"],
)
def test_products_and_knowledge_match_the_dense_matrix(matrix):
    dense, (height, width) = matrix.toarray(), matrix.shape
    x, y, weights = normal(width, 3), normal(height, 2), abs(normal(height))

    @jax.jit
    def run(operator, weights):
        staged = operator.staged()
        entries = operator.entries_at(jnp.arange(height)[:, None], jnp.arange(width)[None, :])
        return (
            (operator @ x, staged @ x, operator.rmatmat(y), staged.rmatmat(y)),
            (operator.to_dense(), entries, operator.T.to_dense().T),
            (operator.diagonal(), operator.column_squares(weights)),
        )

    expected = (
        (dense @ x,) * 2 + (dense.conj().T @ y,) * 2,
        (dense,) * 3,
        (np.diag(dense), weights @ abs(dense) ** 2),
    )
    jax.tree.map(close, run(Sparse(matrix), weights), expected)


def test_square_knowledge_and_sums_of_different_patterns():
    first, second, weights = random((12, 12), complex), grid(12), abs(normal(12))

    @jax.jit
    def run(first, second, weights):
        total = 2 * first - second + first
        assert type(total) is Sparse
        return rescaled(total, weights).to_dense(), total.radii(), total.squares(weights)

    dense = (3 * first - second).toarray()
    off = abs(dense - np.diag(np.diag(dense)))
    expected = np.outer(weights, weights) * dense, off.sum(axis=1), weights @ off**2 @ weights
    jax.tree.map(close, run(Sparse(first), Sparse(second), weights), expected)


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 30_000)), min_size=1, max_size=3))
def test_the_layout_holds_each_entry_once_with_little_padding(groups):
    lengths = np.concatenate(
        [np.full(min(count, 90_000 // (n + 1)), n) for n, count in groups] + [[1]]
    )
    indptr = np.append(0, np.cumsum(lengths))
    columns = np.arange(indptr[-1]) - np.repeat(indptr[:-1], lengths)
    pattern = Pattern.of((len(lengths), 300), indptr, columns)
    seen, slots = [], 0
    for tier, (starts, ends) in zip(*layout.layout(pattern), strict=True):
        places = starts[:, None] + np.arange(tier.columns.shape[1])
        filled = places < ends[:, None]
        rows = np.arange(len(starts)) if tier.rows is None else tier.rows
        assert_array_equal(tier.columns[filled], columns[places[filled]])
        assert_array_equal(rows[filled.nonzero()[0]], pattern.rows[places[filled]])
        seen, slots = [*seen, places[filled]], slots + places.size
    assert_array_equal(np.sort(np.concatenate(seen)), np.arange(pattern.size))
    assert slots <= 2 * pattern.size + 32 * len(lengths)


@pytest.mark.parametrize("columns", [3, 70])
def test_first_and_second_derivatives_match_the_dense_matrix(tiered, columns):
    operator, _ = tiered
    block = normal(11, columns, dtype=complex)

    def derivatives(prepare):
        def loss(values, block):
            matrix = prepare(operator.with_values(values))
            image = matrix.rmatmat(matrix.matmat(block))
            return jnp.vdot(image, image).real

        point = (operator.values, block)
        return jax.jit(
            lambda: jax.jvp(jax.grad(loss, (0, 1)), point, (point[0] ** 2, 1j * block))
        )()

    expected = derivatives(lambda matrix: as_operator(matrix.to_dense()))
    jax.tree.map(close, derivatives(Sparse.staged if columns > 3 else lambda x: x), expected)


def test_vmap_over_blocks_and_over_values(tiered):
    operator, dense = tiered
    blocks, scales = normal(11, 2, 4), np.array([1.0, -2.0])

    @jax.jit
    def run(operator):
        over_blocks = jax.vmap(operator.matmat, in_axes=2)(blocks)
        return over_blocks, jax.vmap(lambda scale: (operator * scale) @ blocks[..., 0])(scales)

    products = np.einsum("ij,jkb->bik", dense, blocks)
    jax.tree.map(close, run(operator), (products, scales[:, None, None] * products[0]))


def test_products_and_their_gradients_export_for_accelerators(tiered):
    operator, _ = tiered

    def loss(values, block):
        return jnp.sum(abs(operator.with_values(values).staged() @ block))

    export = jax.export.export(jax.jit(jax.grad(loss, (0, 1))), platforms=["cpu", "cuda", "tpu"])
    assert "custom_call" not in export(operator.values, normal(11, 2)).mlir_module()


@pytest.mark.parametrize("columns", [16, 64])
def test_the_gradient_in_the_nonzeros_stores_nothing_for_each_probe(columns):
    matrix = sp.diags_array(np.ones(21), offsets=np.arange(-10, 11), shape=(4000, 4000))
    leaves, indices = eqx.partition(Sparse(matrix).symmetrized().staged(), eqx.is_inexact_array)

    def gradient(leaves, indices, block):
        return jax.vjp(lambda x: eqx.combine(x, indices).matmat(block), leaves)[1](block)

    compiled = jax.jit(gradient).lower(leaves, indices, normal(4000, columns)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * matrix.nnz * columns / 4


@pytest.mark.parametrize("stored", ["both triangles", "an extra zero"])
def test_the_symmetrized_gradient_is_that_of_the_hermitian_part(stored):
    matrix = definite(8, complex)
    if stored == "an extra zero":
        coo, (row, column) = matrix.tocoo(), np.argwhere(matrix.toarray() == 0)[0]
        matrix = sp.coo_array(([*coo.data, 0], ([*coo.row, row], [*coo.col, column])))
    block, weights = normal(8, 2, dtype=complex), normal(2, 8, dtype=complex).T

    def gradient(prepare):
        loss = jax.value_and_grad(lambda a: jnp.sum(weights * (prepare(a) @ block)).real)
        return jax.jit(loss)(Sparse(matrix))

    expected = gradient(lambda a: (a.to_dense() + a.to_dense().conj().T) / 2)
    jax.tree.map(close, gradient(lambda a: a.symmetrized().staged()), expected)


# Colors.


def test_a_grid_gets_a_lattice_and_a_shuffled_grid_a_worse_but_useful_coloring():
    matrix, order = grid(17, 19), np.random.default_rng(0).permutation(17 * 19)
    colors = np.asarray(Sparse(matrix).colors(8))
    y, x = np.divmod(np.arange(17 * 19), 17)
    known = gain(matrix.toarray(), (x + 3 * y) % 8)
    assert gain(matrix.toarray(), colors) >= known * (1 - 1e-9)
    shuffled = matrix[order][:, order]
    assert known / 2 < gain(shuffled.toarray(), Sparse(shuffled).colors(8)) < known


def test_fitted_colors_follow_the_entries_and_need_concrete_ones():
    # Every pair is stored, so the pattern says nothing.
    dense = grid(8, 8).toarray() + 1e-9
    operator = Sparse(dense)
    assert gain(dense, operator.fitted_colors(8)) > 4 * gain(dense, operator.colors(8))
    assert_array_equal(jax.jit(lambda a: a.fitted_colors(8))(operator), operator.colors(8))


@pytest.mark.parametrize(
    "matrix",
    [
        sp.csr_array((5, 5)),
        sp.eye_array(1),
        sp.eye_array(70),
        sp.eye_array(70, k=1),
        random((30, 30), complex),
        grid(9, 9) * np.nan,
        (grid(9, 9) * 1e30).astype(np.float32),
    ],
    ids=["zero", "one row", "diagonal", "one triangle", "complex", "not finite", "huge"],
)
@pytest.mark.filterwarnings("error")
def test_any_square_matrix_can_be_colored(matrix):
    for count in (1, 6):
        for colors in (Sparse(matrix).colors(count), Sparse(matrix).fitted_colors(count)):
            assert colors.shape == matrix.shape[:1]
            assert set(np.asarray(colors)) <= set(range(count))


# The inverse factor.


@jax.jit
def dense_factor(operator, shift):
    factor, logdet = strong(operator, shift)
    return factor.to_dense(), logdet


def test_the_inverse_factor_is_triangular_and_gives_a_unit_diagonal():
    matrix, shift = definite(20, complex), np.linspace(0, 1, 20)
    factor, logdet = map(np.asarray, dense_factor(Sparse(matrix), shift))
    assert not np.triu(factor, 1).any()
    close(logdet, -2 * np.linalg.slogdet(factor)[1])
    close(np.diag(factor @ (matrix.toarray() + np.diag(shift)) @ factor.conj().T), 1)


def test_a_hub_does_not_widen_the_inverse_factor():
    star = 2 * np.eye(100)
    star[:, 60] = star[60, :] = 1
    star[60, 60] = 60
    # With the hub first, the factor can hold every entry of the matrix in rows of bounded width.
    factor, logdet = map(np.asarray, dense_factor(Sparse(star), 0.0))
    assert np.all(factor[:, 60] != 0)
    assert np.count_nonzero(factor, axis=1).max() <= 8
    close(logdet, -2 * np.linalg.slogdet(factor)[1])


def test_the_inverse_factor_lowers_the_condition_number_and_the_variance():
    matrix = grid(8, 8, 8)
    operator, dense = Sparse(matrix), matrix.toarray()
    whitened = conditioned(operator, strong(operator))
    white = np.asarray(jax.jit(lambda a: a.to_dense())(whitened))
    assert np.linalg.cond(white) < np.linalg.cond(dense) / 4
    variance = same_color_variance(white, np.asarray(whitened.fitted_colors(8)))
    assert variance < same_color_variance(dense, np.asarray(operator.colors(8)))
    assert variance < same_color_variance(white, np.asarray(operator.colors(8))) / 2


def test_the_inverse_factor_is_invertible_whatever_the_values():
    operator = Sparse(grid(5, 4).astype(np.float32))
    for values in (operator.values * scale for scale in (0, -1, 1e30, 1e-30)):
        for shift in (0, -4):
            factor, logdet = dense_factor(operator.with_values(values), np.float32(shift))
            assert factor.dtype == np.float32
            assert np.isfinite(factor).all()
            assert_allclose(logdet, -2 * np.log(np.diag(factor)).sum(), rtol=1e-5, atol=1e-4)


def test_a_diagonal_matrix_has_no_inverse_factor():
    assert strong(Sparse(sp.eye_array(9))) is None
    assert strong(Sparse(sp.csr_array((0, 0)))) is None


def test_an_eager_product_keeps_its_indices_on_the_device():
    operator, block = Sparse(grid(30, 30)), jnp.ones((900, 2))
    expected = operator @ block
    with jax.transfer_guard("disallow"):
        image = operator @ block
    close(image, expected)
