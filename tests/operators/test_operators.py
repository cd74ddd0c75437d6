"""One contract for every operator: whatever it computes or claims agrees with its dense matrix."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxspec import operators as ops
from jaxspec.operators import kernel
from jaxspec.operators.rescaled import Rescaled, rescaled

N = 6
RNG = np.random.default_rng(0)
G, H = RNG.normal(size=(2, N, N))
Z = G + 1j * H
POINTS = RNG.normal(size=(N, 2))
LAG = np.subtract.outer(np.arange(N), np.arange(N))
BAND = abs(LAG) <= 1
REPEATS = np.array([4, 0, 4, -1, 2, 4])
MASK = np.array([True, False, True, True, False, True])
BATCHES = [POINTS[:2], POINTS[2:4], POINTS[4:5]]


def hermitian(matrix):
    return (matrix + matrix.conj().T) / 2


def toeplitz(column):
    return jnp.where(LAG < 0, column[abs(LAG)].conj(), column[abs(LAG)])


def banded(matrix):
    return ops.Sparse(scipy.sparse.csr_array(BAND * 1.0)).with_values(matrix[BAND])


def gaussian(t):
    return lambda a, b: t[0, 0] * jnp.exp(-jnp.sum(((a - b) * t[1, :2]) ** 2))


def pairwise(k, x, x2):
    return jax.vmap(jax.vmap(k, (None, 0)), (0, None))(x, x2)


def like(t, array):
    return jnp.asarray(array, t.dtype)


def predict(params, x):
    return jnp.tanh(x @ params["b"]) * params["a"][0] + params["a"][1]


def params(t):
    return {"a": t[0, :2], "b": t[1, :4].reshape(2, 2)}


def cosh(outputs, batch=None):
    return jnp.sum(jnp.cosh(outputs))


def flat_predict(t):
    return lambda p: predict({"a": p[:2], "b": p[2:].reshape(2, 2)}, like(t, POINTS[:5])).ravel()


def flat(t):
    return jnp.concatenate([t[0, :2], t[1, :4]])


def gauss_newton(t):
    jacobian = jax.jacfwd(flat_predict(t))(flat(t))
    return jacobian.T @ (jnp.cosh(flat_predict(t)(flat(t)))[:, None] * jacobian)


def batches(t):
    return [like(t, batch) for batch in BATCHES]


class Reversal(ops.AbstractOperator):
    """The least that a user can write."""

    weight: jax.Array
    shape = (N, N)

    @property
    def dtype(self):
        return self.weight.dtype

    def matmat(self, block):
        return self.weight * block[::-1]


def lopsided(t):
    """Hermitian at the point G, with derivatives that are not."""
    return t - like(t, G - hermitian(G))


def twisted(t):
    return lopsided(t) + 1j * like(t, H - H.T)


# Each case maps a real N × N array to an operator and to the matrix that it stands for.
HERMITIAN = {
    "dense": lambda t: (ops.Dense(lopsided(t)), lopsided(t)),
    "dense complex": lambda t: (ops.Dense(twisted(t)), twisted(t)),
    "diagonal": lambda t: (ops.Diagonal(t[0]), jnp.diag(t[0])),
    "sparse": lambda t: (banded(lopsided(t)), BAND * lopsided(t)),
    "sparse gram": lambda t: (
        ops.Gram(banded(t), t[0] ** 2).shift(1),
        (BAND * t).T @ (t[0, :, None] ** 2 * BAND * t) + like(t, np.eye(N)),
    ),
    "transposed": lambda t: (
        ops.Dense(twisted(t)).shift(t[0, 0]).T,
        twisted(t).T + t[0, 0] * like(t, np.eye(N)),
    ),
    "matvec": lambda t: (ops.Matvec(lambda v: twisted(t) @ v, t[0]), twisted(t)),
    "custom": lambda t: (Reversal(t[0, 0]), t[0, 0] * like(t, np.eye(N)[::-1])),
    "gram": lambda t: (ops.Gram(t[:4], t[5, :4]), t[:4].T @ (t[5, :4, None] * t[:4])),
    "sandwich": lambda t: (ops.Sandwich(t[:4], twisted(t)), t[:4] @ twisted(t) @ t[:4].T),
    "shifted": lambda t: (
        (ops.Dense(lopsided(t)) + ops.Diagonal(t[0])).shift(t[1, 1]),
        lopsided(t) + jnp.diag(t[0] + t[1, 1]),
    ),
    "scaled": lambda t: (-ops.Dense(twisted(t)) / t[0, 0], -twisted(t) / t[0, 0]),
    "sum": lambda t: (ops.Dense(t) + ops.Dense(t).T, t + t.T),
    "difference": lambda t: (
        ops.Toeplitz(t[0]) - ops.Dense(lopsided(t)),
        toeplitz(t[0]) - lopsided(t),
    ),
    "bounded": lambda t: (ops.Dense(lopsided(t)).with_bounds(-5, 5), lopsided(t)),
    "rescaled": lambda t: (
        Rescaled(ops.Dense(lopsided(t)), t[0]),
        t[0, :, None] * lopsided(t) * t[0, None],
    ),
    "toeplitz": lambda t: (2 * ops.Toeplitz(t[0]) + ops.Toeplitz(t[1]), toeplitz(2 * t[0] + t[1])),
    "convolution": lambda t: (
        ops.Convolution(lambda offset: jnp.pad(t[0], (0, 9))[abs(offset[0])], (len(t),)),
        toeplitz(t[0]),
    ),
    "preconditioned": lambda t: (ops.Preconditioned(ops.Toeplitz(t[0]), None), toeplitz(t[0])),
    "toeplitz complex": lambda t: (ops.Toeplitz(twisted(t)[0]), toeplitz(twisted(t)[0])),
    "kronecker": lambda t: (
        2 * ops.Kronecker(twisted(t)[:2, :2], ops.Toeplitz(t[0, :3]), lopsided(t)[4:, 4:]),
        2 * jnp.kron(jnp.kron(twisted(t)[:2, :2], toeplitz(t[0])[:3, :3]), lopsided(t)[4:, 4:]),
    ),
    "kronecker of skew": lambda t: (
        ops.Kronecker(*[(t - t.T)[:2, :2]] * 2),
        jnp.kron(*[(t - t.T)[:2, :2]] * 2),
    ),
    "submatrix mask": lambda t: (
        3 * ops.Submatrix(ops.Toeplitz(t[0]), MASK),
        3 * toeplitz(t[0])[MASK][:, MASK],
    ),
    "submatrix repeats": lambda t: (
        ops.Submatrix(ops.Dense(twisted(t)).shift(20), REPEATS),
        (twisted(t) + like(t, 20 * np.eye(N)))[REPEATS][:, REPEATS],
    ),
    "kernel stored": lambda t: (
        ops.Kernel(gaussian(t), t[:, 2:4]),
        pairwise(gaussian(t), t[:, 2:4], t[:, 2:4]),
    ),
    "kernel tiled": lambda t: (
        ops.Kernel(lambda a, b: a @ twisted(t)[:2, :2] @ b, t[:5, 2:4], store=False),
        t[:5, 2:4] @ twisted(t)[:2, :2] @ t[:5, 2:4].T,
    ),
    "hessian": lambda t: (
        ops.Hessian(lambda p, x: cosh(predict(p, x)), params(t), batches(t)),
        jax.hessian(lambda p: cosh(flat_predict(t)(p)))(flat(t)),
    ),
    "gauss-newton": lambda t: (
        ops.GaussNewton(predict, cosh, params(t), like(t, POINTS[:5, None])),
        gauss_newton(t),
    ),
}
GENERAL = {
    "dense wide": lambda t: (ops.Dense(twisted(t)[:4]), twisted(t)[:4]),
    "transpose": lambda t: (ops.Dense(twisted(t)[:4]).T, twisted(t)[:4].T),
    "sparse lopsided": lambda t: (1j * banded(t).H, 1j * (BAND * t).T),
    "product": lambda t: (ops.Dense(t[:4]) @ ops.Toeplitz(t[0]), t[:4] @ toeplitz(t[0])),
    "kronecker wide": lambda t: (
        ops.Kronecker(t[:2, :3], t[2:, :2]),
        jnp.kron(t[:2, :3], t[2:, :2]),
    ),
    "submatrix wide": lambda t: (ops.Submatrix(t, MASK, REPEATS), t[MASK][:, REPEATS]),
    "kernel wide": lambda t: (
        ops.Kernel(gaussian(t), t[:3, :2], t[1:, 2:4], store=False),
        pairwise(gaussian(t), t[:3, :2], t[1:, 2:4]),
    ),
}
CASES = HERMITIAN | GENERAL

# What each must know. The methods may answer None, so a correct operator can still be a poor one.
STORED = frozenset({"entries", "diagonal", "squares", "radii", "bounds"})
KNOWN = {
    **dict.fromkeys(["dense", "dense complex", "bounded"], STORED | {"columns"}),
    **dict.fromkeys(["shifted", "scaled", "transposed"], STORED),
    **dict.fromkeys(["toeplitz", "toeplitz complex", "preconditioned"], STORED | {"colors"}),
    **{name: {"entries", "diagonal"} for name in ["kernel stored", "kernel tiled", "sum"]},
    **{name: {"entries", "columns"} for name in ["dense wide", "transpose"]},
    **{name: {"entries"} for name in ["kronecker wide", "submatrix wide", "kernel wide"]},
    **{name: {"entries", "diagonal", "bounds"} for name in ["difference", "kronecker"]},
    "diagonal": STORED | {"to_sparse"},
    "sparse": STORED | {"to_sparse", "columns", "colors"},
    "sparse gram": {"to_sparse", "diagonal", "bounds"},
    "sparse lopsided": {"to_sparse", "entries", "columns"},
    "submatrix mask": STORED - {"radii"} | {"colors"},
    "submatrix repeats": STORED - {"radii"},
    "gram": {"diagonal"},
    "rescaled": {"diagonal", "squares", "bounds"},
    "convolution": {"bounds"},
    "gauss-newton": {"bounds"},
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(kernel, "_TILE", (2, 2))


def assert_pairs_agree(pairs):
    for name, (actual, expected) in pairs.items():
        if actual is not None:
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10, err_msg=name)


def products(operator, matrix):
    """Results of the operator, each beside what its matrix gives."""
    height, width = matrix.shape
    right, left = np.resize(Z, (width, 2)), np.resize(Z.T, (height, 2))
    rows, cols, weights = np.arange(height)[:, None], np.arange(width)[None], abs(left[:, 0])
    return {
        "matmat": (operator.matmat(jnp.asarray(right)), matrix @ right),
        "rmatmat": (operator.rmatmat(jnp.asarray(left)), matrix.conj().T @ left),
        "staged": (operator.staged() @ right.real[:, 0], matrix @ right.real[:, 0]),
        "to_sparse": ((sparse := operator.to_sparse()) and sparse.to_dense(), matrix),
        "to_dense": (operator.to_dense(), matrix),
        "entries": (operator.entries_at(jnp.asarray(rows), jnp.asarray(cols)), matrix),
        "columns": (operator.column_squares(jnp.asarray(weights)), weights @ abs(matrix) ** 2),
    }


def knowledge(operator, matrix):
    weights = jnp.arange(1.0, len(matrix) + 1)
    off = matrix - jnp.diag(jnp.diag(matrix))
    block = np.resize(G, (len(matrix), 2))
    scaled = weights[:, None] * matrix * weights[None]
    return {
        "diagonal": (operator.diagonal(), jnp.diag(matrix)),
        "squares": (operator.squares(weights), weights @ (off * off.conj()).real @ weights),
        "rescaled": (rescaled(operator, weights).staged() @ block, scaled @ block),
        "symmetrized": (operator.symmetrized().staged() @ block, hermitian(matrix) @ block),
    }


@pytest.mark.parametrize("name", CASES)
def test_contract(name):
    def pairs(t):
        operator, matrix = CASES[name](t)
        assert (operator.shape, operator.dtype) == (matrix.shape, matrix.dtype)
        # Flattening and rebuilding is what passing through `jit` does.
        operator = jax.tree.map(lambda leaf: leaf, operator)
        more = knowledge(operator, matrix) if name in HERMITIAN else {}
        return products(operator, matrix) | more

    def gradient(t, side):
        def total(t):
            chosen = {key: pair for key, pair in pairs(t).items() if pair[0] is not None}
            keys = chosen.keys() & {"matmat", "diagonal", "squares", "symmetrized"}
            return sum(jnp.sum(jnp.cos(chosen[key][side].real + 1)) for key in sorted(keys))

        return jax.grad(total)(t)

    @jax.jit
    def run(t):
        operator, matrix = CASES[name](t)
        claims = (
            (operator.bounds(), operator.radii(), operator.colors(3)) if name in HERMITIAN else ()
        )
        return pairs(t) | {"gradient": (gradient(t, 0), gradient(t, 1))}, claims, matrix

    results, claims, matrix = jax.device_get(run(G))
    assert_pairs_agree(results)
    known = {key for key, (answer, _) in results.items() if answer is not None}
    if claims:
        bounds, radii, colors = claims
        known |= {key for key, x in {"radii": radii, "colors": colors}.items() if x is not None}
        known |= {"bounds"} if np.isfinite(bounds.lower) else set()
        spectrum = np.linalg.eigvalsh(matrix)
        assert bounds.lower - 1e-10 <= spectrum[0] and spectrum[-1] <= bounds.upper + 1e-10
        assert radii is None or np.all(radii + abs(np.diag(matrix)) >= abs(matrix).sum(1) - 1e-10)
        assert colors is None or (len(colors) == len(matrix) and set(colors) <= {0, 1, 2})
    assert known >= KNOWN.get(name, set())


@pytest.mark.parametrize("name", CASES)
def test_batches_of_operators_in_single_precision(name):
    def images(t):
        operator, matrix = CASES[name](t)
        block = like(t, np.resize(H, (matrix.shape[1], 2)))
        return operator.staged().matmat(block), matrix @ block

    actual, expected = jax.jit(jax.vmap(images))(np.float32([G, H]))
    assert actual.dtype == expected.dtype and np.finfo(actual.dtype).bits == 32
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.max(np.abs(expected)))


def test_structure_gives_tight_bounds_and_distinct_colors():
    grid = ops.Toeplitz(np.r_[2.0, -1.0, np.zeros(8)])
    part = ops.Submatrix(grid, [8, 0, 4, 2]).shift(1)
    bounds = jax.jit(lambda: (part.bounds(), ops.Kronecker(grid, grid).bounds()))()
    np.testing.assert_allclose(bounds, [(1, 5), (0, 16)], atol=1e-12)
    np.testing.assert_array_equal(part.colors(3), [0, 0, 2, 1])


def test_a_hermitian_part_does_not_inherit_the_bounds_of_a_lopsided_whole():
    whole = ops.Dense(np.array([[0.0, 0, 0], [0, 0, 1], [5, 1, 0]])).with_bounds(0, 0)
    assert jax.jit(lambda: ops.Submatrix(whole, [1, 2]).bounds())().upper >= 1


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_toeplitz_squares_survive_extreme_scales(scale):
    A, weights = ops.Toeplitz(np.float32(scale * G[0])), np.full(N, 1 / scale, "float32")
    squares = jax.jit(ops.Toeplitz.squares)(A, weights)
    np.testing.assert_allclose(squares, np.sum(G[0][abs(LAG[LAG != 0])] ** 2), rtol=1e-5)


def test_a_traced_index_out_of_range_gives_nan():
    product = jax.jit(lambda rows: ops.Submatrix(G, rows) @ jnp.ones(2))
    assert np.isfinite(product(np.array([0, -N]))).all()
    assert np.isnan(product(np.array([0, N]))).all()


@pytest.mark.parametrize("name", ["matvec", "kernel stored", "hessian", "gauss-newton"])
def test_functions_written_afresh_do_not_recompile(name):
    traces = []
    run = jax.jit(lambda operator: traces.append(operator.shape))
    for t in (G, H):
        run(CASES[name](jnp.asarray(t))[0])
    assert len(traces) == 1


def equinox_model():
    return eqx.nn.MLP(2, 1, 2, 1, activation=jnp.tanh, key=jax.random.key(0))


def flax_model():
    # Flax 0.12.12 does not import under jax 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    return nnx.Linear(2, 2, param_dtype=jnp.float64, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("make", [equinox_model, flax_model])
def test_curvature_of_a_model(make):
    model = make()
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)
    vector, unravel = jax.flatten_util.ravel_pytree(arrays)

    def loss(model):
        return cosh(jax.vmap(model)(POINTS))

    expected = jax.jit(jax.hessian(lambda p: loss(eqx.combine(unravel(p), rest))))(vector)
    actual = jax.jit(lambda operator: operator.to_dense())(ops.Hessian(loss, model))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.Dense(G[0]), "two axes"),
        (lambda: ops.Toeplitz(G), "first column"),
        (lambda: ops.Kronecker(), "at least one"),
        (lambda: ops.Submatrix(G, [0, N]), "do not fit"),
        (lambda: ops.Submatrix(G, MASK[1:]), "needs 6 entries"),
        (lambda: ops.Submatrix(G, [0.5]), "integers"),
        (lambda: ops.Submatrix(G[:2], [0]), "cols"),
        (lambda: jax.jit(lambda mask: ops.Submatrix(G, mask))(MASK), "traced mask"),
        (lambda: ops.Kernel(jnp.subtract, POINTS), "scalar"),
        (lambda: ops.Kernel(jnp.dot, POINTS[:0]), "at least one point"),
        (lambda: ops.Hessian(jnp.sin, G), "scalar"),
        (lambda: ops.Hessian(jnp.sin, 1.0), "floating-point arrays"),
        (lambda: ops.Hessian(cosh, G, (G, G[1:])), "first axis"),
        (lambda: ops.Hessian(cosh, G, []), "nonempty"),
        (lambda: ops.Matvec(jnp.flip, jax.ShapeDtypeStruct((10**9,), "float32")), "the limit is"),
        (lambda: ops.Kronecker(*[G] * 12), "the limit is"),
        (lambda: ops.Convolution(jnp.sum, (1000, 1000, 1000)), "the limit is"),
        (lambda: ops.Sparse(scipy.sparse.coo_array((10**9, 10**9))), "the limit is"),
        (lambda: (lambda r: ops.Matvec(lambda v: r[...] @ v, G[0]))(jax.new_ref(G)), "jax.Ref"),
        (lambda: (lambda r: ops.Kernel(lambda a, b: r[0, 0], G))(jax.new_ref(G)), "jax.Ref"),
        (lambda: ops.Dense(jax.new_ref(G)), "jax.Ref"),
        (lambda: ops.Dense(G) + ops.Dense(G[1:]), "Cannot add"),
        (lambda: ops.Dense(G).shift(G[0]), "Diagonal"),
    ],
)
def test_bad_input_is_explained(build, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        build()


@pytest.mark.parametrize("dimension", [3, 20, 40])
def test_sums_over_coordinates_keep_their_values_and_derivatives(dimension):
    points = jnp.asarray(np.resize(G, (3, dimension)) / dimension**0.5)

    def k(scales):
        def entry(a, b):
            gap = (a - b) * scales[:1]
            terms = jnp.linalg.norm(gap + scales), gap @ b, a @ b, jnp.sum(jnp.tanh(gap) ** 2 / 2)
            return sum(map(jnp.sin, terms)) + jnp.sum(a > b) + jnp.sum(gap[:, None] * gap[None])

        return entry

    def run(matrix):
        return jax.jit(jax.value_and_grad(lambda *args: jnp.sum(matrix(*args) ** 3), (0, 1)))(
            points[0], points
        )

    actual = run(lambda scales, x: ops.Kernel(k(scales), x).to_dense())
    expected = run(lambda scales, x: pairwise(k(scales), x, x))
    jax.tree.map(np.testing.assert_allclose, actual, expected)


@pytest.mark.parametrize("name", HERMITIAN)
def test_a_transpose_knows_what_the_matrix_knows(name):
    def known(side):
        A, first = side(CASES[name](jnp.asarray(G))[0]), jnp.zeros(1, int)
        answers = A.diagonal(), A.radii(), A.entries_at(first, first), A.positions(), A.to_sparse()
        return [x is None for x in (*answers, A.squares(jnp.ones(A.shape[0])))], A.is_dense

    found = []
    jax.eval_shape(lambda: found.extend(map(known, (lambda A: A, lambda A: A.T))))
    assert found[0] == found[1]


@pytest.mark.parametrize(("curvatures", "lower"), [([1.0, 0, 2], 0), ([1.0, -0.01, 2], -np.inf)])
def test_gauss_newton_claims_to_be_semidefinite_only_for_a_convex_loss(curvatures, lower):
    A = ops.GaussNewton(jnp.sin, lambda y: jnp.asarray(curvatures) @ y**2, jnp.ones(3))
    assert jax.jit(lambda A: A.bounds())(A).lower == lower and not A.proves_bounds


def test_a_function_that_closes_over_a_tracer_does_not_leak_it():
    with jax.checking_leaks():
        product = jax.jit(lambda t: jax.jit(lambda A: A @ G[0])(ops.Matvec(lambda v: t @ v, G[0])))
        np.testing.assert_allclose(product(G), G @ G[0])
