"""Operators whose rows or data are spread over four simulated devices."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from matrices import KEY, grid_laplacian

import jaxspec as js
from jaxspec.operators import GaussNewton, Gram, Hessian, Kernel

RANDOM = np.random.default_rng(0)
POINTS, DATA = RANDOM.normal(size=(1022, 2)), RANDOM.normal(size=(2048, 24)) / 20
# 1,089 rows do not divide among the devices.
SPARSE = js.as_operator(grid_laplacian(33))


def mesh(rows, kind=AxisType.Explicit):
    return jax.make_mesh((rows, 4 // rows), ("rows", "probes"), axis_types=(kind, kind))


def run(build, parameters, *fixed, **options):
    """log det (A + I), its gradient, and the bytes that the program takes on one device."""
    method = js.Chebyshev(max_degree=128, **options)

    def loss(parameters, *fixed):
        return js.logdet(build(parameters, *fixed).shift(1.0), key=KEY, method=method, throw=False)

    compiled = jax.jit(jax.value_and_grad(loss)).lower(parameters, *fixed).compile()
    memory = compiled.memory_analysis()
    value, gradient = compiled(parameters, *fixed)
    assert np.isfinite(value)
    return value, gradient, memory.argument_size_in_bytes + memory.temp_size_in_bytes, compiled


def assert_same(found, expected):
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-11)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-11)
    jax.tree.map(close, found[1], expected[1])


def test_sparse_rows_exchange_only_a_halo_and_combine_with_sharded_probes():
    def build(values, matrix):
        return matrix.with_values(values)

    alone = run(build, SPARSE.values, SPARSE)
    with jax.set_mesh(mesh(4)):
        sharded = SPARSE.sharded("rows")
        value, gradient, memory, compiled = run(build, sharded.values, sharded)
    assert gradient.addressable_shards[0].data.size == gradient.size / 4
    assert_same((value, np.asarray(gradient)[np.asarray(sharded.values) != 0]), alone)
    assert memory < 0.5 * alone[2]
    assert "all-to-all" in compiled.as_text()
    assert "f64[1092,16]" not in compiled.as_text()

    with jax.set_mesh(mesh(2, AxisType.Auto)):
        assert_same(run(build, SPARSE.values, SPARSE.sharded("rows"), probe_axis="probes"), alone)


@settings(max_examples=6)
@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 0.5), st.integers(0, 99))
def test_any_sharded_pattern_is_the_same_matrix(rows, columns, density, seed):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(rows, columns)) * (random.random((rows, columns)) < density)
    matrix[rows // 3 : rows // 2 + 1], matrix[0] = 0, 1
    with jax.set_mesh(mesh(4)):
        sharded = js.as_operator(scipy.sparse.csr_array(matrix)).sharded("rows")
        found = eqx.filter_jit(lambda a: (a.to_dense(), a.H.to_dense()))(sharded)
    np.testing.assert_allclose(found[0], matrix, atol=1e-14)
    np.testing.assert_allclose(found[1], matrix.T, atol=1e-14)


def test_rows_of_very_uneven_lengths_are_sharded_in_tiers():
    lengths = np.minimum(RANDOM.zipf(1.7, 60_001), 3000)
    rows = np.repeat(np.arange(len(lengths)), np.sort(lengths))
    entries = RANDOM.normal(size=len(rows)), (rows, RANDOM.integers(0, 5000, len(rows)))
    matrix, block = scipy.sparse.csr_array(entries, (60_001, 5000)), RANDOM.normal(size=(5000, 2))
    with jax.set_mesh(mesh(4)):
        sharded = js.as_operator(matrix).sharded("rows")
        assert len(sharded.parts.layout.tiers) > 1
        np.testing.assert_allclose(sharded @ block, matrix @ block, atol=1e-11)


@pytest.mark.parametrize(("store", "kind"), [(True, AxisType.Auto), (False, AxisType.Explicit)])
def test_kernel_rows(store, kind):
    def build(raw, points):
        def k(x, y):
            return jnp.exp(-jnp.sum((x - y) ** 2 / jax.nn.softplus(raw))) / 20

        return Kernel(k, points, store=store)

    raw = jnp.array([0.3, -0.2])
    alone = run(build, raw, POINTS, precondition=False)
    with jax.set_mesh(mesh(4, kind)):
        found = run(lambda *args: build(*args).sharded("rows"), raw, POINTS, precondition=False)
    assert_same(found, alone)
    # At this size, most of a tiled kernel's memory is one tile.
    assert found[2] < (0.5 if store else 0.75) * alone[2]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_kernel_follows_its_sharded_points_without_a_current_mesh(kind):
    def matrix(points):
        kernel = Kernel(lambda x, y: x @ y, points)
        assert kernel.axis == "rows"
        return kernel.to_dense()

    line = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    points = jax.device_put(POINTS[:64], NamedSharding(line, PartitionSpec("rows")))
    for call in (matrix, jax.jit(matrix)):
        np.testing.assert_allclose(call(points), POINTS[:64] @ POINTS[:64].T, atol=1e-14)


def test_no_device_holds_a_whole_dense_matrix_under_the_default_preconditioner():
    matrix = np.exp(-((POINTS[:320, :1] - POINTS[:320, 0]) ** 2))
    alone = run(js.as_operator, matrix)
    with jax.set_mesh(mesh(4)):
        found = run(js.as_operator, jax.device_put(matrix, PartitionSpec("rows")))
    np.testing.assert_allclose(found[0], alone[0], rtol=1e-9)
    np.testing.assert_allclose(found[1], alone[1], atol=1e-7)
    assert "[320,320]" not in found[3].as_text()


def test_the_data_of_a_gram_matrix_and_of_curvature():
    def build(parameters, batches, shard=lambda operator: operator):
        weights, factor = parameters
        hessian = Hessian(lambda w, x: jnp.sum(jax.nn.softplus(x @ w)), weights, batches)
        newton = GaussNewton(
            lambda w, x: jnp.tanh(x @ w), lambda out, x: out @ out / 9, weights, batches
        )
        return shard(hessian + newton) + Gram(factor)

    weights, batches = jnp.linspace(-1, 1, 24), DATA.reshape(2, 1024, 24)
    alone = run(build, (weights, DATA), batches, precondition=False)
    with jax.set_mesh(mesh(4)):
        found = run(
            functools.partial(build, shard=lambda operator: operator.sharded("rows")),
            (weights, jax.device_put(DATA, PartitionSpec("rows"))),
            jax.device_put(batches, PartitionSpec(None, "rows")),
            precondition=False,
        )
    assert_same(found, alone)
    assert found[1][1].addressable_shards[0].data.shape == (512, 24)
    assert found[2] < 0.32 * alone[2]


def test_mistakes_in_sharding_are_named():
    with pytest.raises(ValueError, match="set_mesh"):
        SPARSE.sharded("rows")
    with jax.set_mesh(mesh(4)):
        with pytest.raises(ValueError, match="does not divide"):
            js.as_operator(np.eye(6)).sharded("rows")
        with pytest.raises(ValueError, match="outside jit"):
            jax.jit(lambda a: a.sharded("rows"))(SPARSE)
