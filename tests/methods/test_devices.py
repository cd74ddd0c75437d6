"""Sharded calls on four simulated devices, two real processes, and export to accelerators."""

import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from matrices import KEY, grid_laplacian, with_spectrum

import jaxspec as js

MATRIX = with_spectrum(np.geomspace(0.1, 3, 512))
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute)(-start)?\(")


def program(matrix, axis=None):
    method = js.Chebyshev(precondition=False, max_degree=256, probe_axis=axis)
    both = jax.value_and_grad(lambda a, key: js.logdet(a, key=key, method=method, throw=False))
    return jax.jit(both).lower(matrix, KEY).compile()


@pytest.fixture(scope="module")
def on_one_device():
    compiled = program(MATRIX)
    return compiled(MATRIX, KEY), compiled.memory_analysis()


def sharded(shape, kind, rows, axis, on_one_device):
    mesh = jax.make_mesh(shape, ("rows", "probes"), axis_types=(kind, kind))
    with jax.set_mesh(mesh):
        matrix = jax.device_put(MATRIX, NamedSharding(mesh, PartitionSpec(rows)))
        compiled = program(matrix, axis)
        value, gradient = compiled(matrix, KEY)
    np.testing.assert_allclose(value, on_one_device[0][0], rtol=1e-11)
    np.testing.assert_allclose(gradient, on_one_device[0][1], atol=1e-11)
    return compiled, gradient


def test_probes_on_four_devices_do_not_communicate_in_the_recurrence(on_one_device):
    compiled, _ = sharded((1, 4), AxisType.Auto, None, "probes", on_one_device)
    collectives = [line for line in compiled.as_text().splitlines() if COLLECTIVE.search(line)]
    assert collectives
    assert not [line for line in collectives if "while/body" in line]


def test_rows_on_four_devices_hold_a_quarter_of_the_matrix_and_of_its_gradient(on_one_device):
    compiled, gradient = sharded((4, 1), AxisType.Explicit, "rows", None, on_one_device)
    assert gradient.addressable_shards[0].data.shape == (128, 512)
    assert "f64[512,512]" not in compiled.as_text()


def test_rows_and_probes_on_one_mesh(on_one_device):
    compiled, _ = sharded((2, 2), AxisType.Auto, "rows", "probes", on_one_device)
    assert "f64[512,512]" not in compiled.as_text()


WORKER = """
import sys, jax, numpy as np
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize("127.0.0.1:" + sys.argv[1], 2, int(sys.argv[2]))
import jaxspec as js
matrix = np.diag(np.linspace(1, 2, 24, dtype=np.float32)) + np.float32(0.05)
method = js.Chebyshev(max_degree=64, probe_axis="probes")
with jax.set_mesh(jax.make_mesh((2,), ("probes",))):
    print(float(js.logdet(matrix, key=jax.random.key(0), method=method)))
"""


def test_two_processes_agree_with_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    commands = ([sys.executable, "-c", WORKER, port, str(index)] for index in range(2))
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        values = [float(worker.communicate(timeout=120)[0].split()[-1]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    matrix = np.diag(np.linspace(1, 2, 24, dtype=np.float32)) + np.float32(0.05)
    alone = js.logdet(matrix, key=KEY, method=js.Chebyshev(max_degree=64))
    np.testing.assert_allclose(values, alone, rtol=1e-5)


@pytest.mark.parametrize("operator", [jnp.eye(64), grid_laplacian(8)], ids=["dense", "sparse"])
def test_verbs_export_for_accelerators_without_a_host_callback(operator):
    operator, vector = js.as_operator(operator.astype(np.float32)), jnp.ones(64, jnp.float32)

    def total(shift, key):
        matrix, options = operator.shift(shift), {"key": key, "throw": False}
        results = [
            js.logdet(matrix, **options),
            js.trace_inverse(matrix, **options),
            js.log_trace_exp(matrix, **options),
            js.nuclear_norm(matrix, smoothing=0.1, **options),
            js.bounds(matrix, **options).upper,
            js.solve(matrix, vector, **options),
            js.apply(jnp.tanh, matrix, vector, **options),
            js.gaussian_logpdf(vector, covariance=matrix, **options),
            js.diagonal(jnp.exp, matrix, **options),
            js.spectrum(matrix, **options).sum(jnp.exp),
        ]
        return sum(jnp.sum(result) for result in results)

    with jax.enable_x64(False):
        export = jax.export.export(jax.jit(jax.value_and_grad(total)), platforms=["cuda", "tpu"])
        assert "xla_ffi_python" not in export(jnp.float32(1), KEY).mlir_module()
