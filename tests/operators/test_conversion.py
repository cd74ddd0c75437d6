"""No value may wrap around, move, or come out from under its mask on its way into an operator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

from jaxspec import operators as ops

EYE = np.eye(3, dtype=np.float32)
# Each makes an operator with this diagonal.
FORMS = {
    "dense": lambda d: ops.as_operator(np.ma.diag(d) if np.ma.isMA(d) else np.diag(d)),
    "list": lambda d: ops.as_operator([d[:1], d[:1]]),
    "diagonal": ops.Diagonal,
    "toeplitz": ops.Toeplitz,
    "shift": lambda d: ops.Dense(0 * EYE).shift(d[0]),
    "scale": lambda d: ops.Dense(EYE) * d[0],
    "sum": lambda d: ops.Dense(0 * EYE[:1]) + d[None],
    "values": lambda d: ops.Sparse(EYE).with_values(d),
    "arguments": lambda d: ops.Matvec(jnp.multiply, EYE[0], args=(d,)),
    "weights": lambda d: ops.Gram(EYE, d),
}


@pytest.fixture(autouse=True)
def single_precision():
    with jax.enable_x64(False):
        yield


@pytest.mark.parametrize("form", FORMS)
def test_values_are_rounded_or_refused(form):
    for values in (np.full(3, 5 * 10**9), np.full(3, 2**63 + 1, np.uint64), np.full(3, 10**30)):
        np.testing.assert_allclose(FORMS[form](values).to_dense()[0, 0], float(values[0]), 1e-6)
    for size in (1e50, 1e-50):
        with pytest.raises(ValueError, match="beyond the range"):
            FORMS[form](np.full(3, size))
    with pytest.raises(ValueError, match="masked"):
        FORMS[form](np.ma.masked_equal([-999.0, 1, 1], -999))


def test_sparse_integers_do_not_wrap_around():
    for value, dtype in ((100, np.int8), (5 * 10**9, np.int64)):
        twice = scipy.sparse.coo_array((np.full(2, value, dtype), ([0, 0], [0, 0])))
        np.testing.assert_allclose(ops.as_operator(twice).values, [2 * value])


def test_a_negligible_entry_may_underflow():
    np.testing.assert_array_equal(ops.Diagonal(np.array([1, 1e-200])).entries, [1, 0])


def test_a_data_frame_is_its_numbers():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [5 * 10**9, 0], "b": [0, 1]}, dtype="Int64")
    np.testing.assert_array_equal(ops.as_operator(frame).matrix, [[5e9, 0], [0, 1]])
    with pytest.raises(ValueError, match="missing values"):
        ops.as_operator(frame.where(frame > 0))


JAX_SPARSE = {
    "shared indices": lambda: BCOO((jnp.arange(3.0)[:, None], jnp.array([[[1]]])), shape=(3, 3)),
    "shared data": lambda: BCOO((jnp.ones((1, 1)), jnp.arange(3)[:, None, None]), shape=(3, 3)),
    "negative": lambda: BCOO((jnp.ones(3), jnp.array([[-1, 0], [0, -2], [-7, 1]])), shape=(3, 3)),
    "int8": lambda: BCOO((jnp.ones((200, 1)), jnp.ones((200, 1, 1), "int8")), shape=(200, 3)),
    "int8 rows": lambda: BCSR(
        (jnp.ones(2), jnp.array([0, 2], "int8"), jnp.array([0, 1, 1, 2], "int8")), shape=(3, 3)
    ),
}


@pytest.mark.parametrize("name", JAX_SPARSE)
def test_jax_sparse_arrays_are_what_todense_gives(name):
    matrix = JAX_SPARSE[name]()
    expected = jax.jit(lambda x: x.todense())(matrix)
    for convert in (
        lambda x: ops.as_operator(x).to_dense(),
        jax.jit(lambda x: ops.as_operator(x).to_dense()),
    ):
        np.testing.assert_array_equal(convert(matrix), expected)


def rbf(a, b):
    return jnp.exp(-jnp.sum((a - b) ** 2) / 1e10)


@pytest.mark.parametrize("times", [1.7e9 + 60.0 * np.arange(50), 1_700_000_000_000 + np.arange(50)])
def test_points_that_rounding_would_move_are_refused(times):
    for points in (times, np.c_[times, np.arange(50)]):
        with pytest.raises(ValueError, match="move the points"):
            ops.Kernel(rbf, points)
        assert ops.Kernel(rbf, points - times[0] * (points > 50)).shape == (50, 50)


def test_ordinary_points_are_accepted():
    for shape in ((40_000,), (40_000, 3)):
        assert ops.Kernel(rbf, np.random.default_rng(0).normal(size=shape)).dtype == np.float32


def test_integer_points_do_not_wrap_around_and_can_be_labels():
    np.testing.assert_allclose(ops.Kernel(rbf, [0, 10**5]).to_dense()[0, 1], np.exp(-1), 1e-6)
    table = jnp.arange(10.0**4)
    assert ops.Kernel(lambda i, j: table[i] * table[j], [1, 9000]).to_dense()[0, 1] == 9000
