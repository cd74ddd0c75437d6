"""The exact path beside JAX's Cholesky and SciPy's splu: python -m benchmarks.exact [--full]"""

import argparse
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from benchmarks import problems
from benchmarks.harness import print_machine, print_table, timed, warm_seconds

DEFINITE = (
    "1138_bus",
    "Chem97ZtZ",
    "bcsstk27",
    "bcsstk16",
    "s3rmt3m3",
    "bcsstk18",
    "Dubcova1",
    "shallow_water1",
)
FIRST_CALL = """
import time, jax, jax.numpy as jnp, numpy as np, jaxspec as js
A = jax.block_until_ready(jax.device_put(np.eye({rows}, dtype="float32") + np.float32(0.1)))
start = time.perf_counter()
jax.block_until_ready({call})
print(time.perf_counter() - start)
"""


def cholesky_logdet(matrix: jax.Array) -> jax.Array:
    return 2 * jnp.sum(jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))))


def first_call(call: str, rows: int) -> float:
    """The seconds of one call in a fresh process, compilation included."""
    program = FIRST_CALL.format(rows=rows, call=call)
    return float(subprocess.check_output([sys.executable, "-c", program]))


def dense(sizes: tuple[int, ...]) -> Iterator[list[Any]]:
    for rows in sizes:
        matrix = jnp.asarray(problems.kernel(problems.matern, rows, 3, 10, 0.1).matrix)
        row: list[Any] = [rows]
        for transform in (jax.jit, lambda fn: jax.jit(jax.value_and_grad(fn))):
            seconds = functools.partial(warm_seconds, repeats=max(3, 20_000 // rows // 2))
            ours, theirs = (seconds(transform(fn), matrix) for fn in (js.logdet, cholesky_logdet))
            row += [1e3 * ours, ours / theirs]
        ours, theirs = (first_call(f"{f}(A)", rows) for f in ("js.logdet", "jnp.linalg.slogdet"))
        yield [*row, ours, ours / theirs]


def sparse(cases: dict[str, Callable[[], problems.Problem]]) -> Iterator[list[Any]]:
    exact = jax.jit(functools.partial(js.logdet, method=js.Exact()))
    gradient, ratios = jax.jit(jax.grad(exact)), []
    for name, make in cases.items():
        problem = problems.Problem(make().matrix.astype(np.float64))
        A = js.as_operator(problem.matrix)
        value, first = timed(exact, A)
        ours = warm_seconds(exact, A, repeats=3)
        ratios.append(ours / problem.best_splu_seconds())
        error = abs(float(value) / problem.factored_logdet() - 1)
        default = js.estimate(js.functions.log, A, key=jax.random.key(0), throw=True).method
        slower = warm_seconds(gradient, A, repeats=3) / ours
        yield [name, default, error, first, 1e3 * ours, ratios[-1], slower]
    yield ["geometric mean", "", "", "", "", statistics.geometric_mean(ratios), ""]


def decision(cases: dict[str, Callable[[], Any]]) -> Iterator[list[Any]]:
    """What it costs to look at a large pattern and to leave it to the estimator."""
    for name, make in cases.items():
        matrix = make()
        A, converting = timed(js.as_operator, matrix)
        _, deciding = timed(js.Auto().choose, js.functions.log, A)
        yield [name, f"{matrix.nnz:,}", converting, deciding]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="add the largest sizes")
    full = parser.parse_args().full
    print_machine("scipy")
    print_table(
        [
            "dense rows",
            "value, ms",
            "÷ Cholesky",
            "with gradient, ms",
            "÷ Cholesky",
            "first call, s",
            "÷ slogdet",
        ],
        dense((10, 100, 500, 1000, 2000, 4000)),
    )
    header = ["default", "relative error", "first call, s", "ms", "÷ splu", "gradient ÷ value"]
    narrow = {
        "path 100,000": lambda: problems.grid(100_000, 1, 0.01),
        "strip 20 × 5,000": lambda: problems.strip(20, 5000),
        "strip 60 × 1,000": lambda: problems.strip(60, 1000),
    }
    if full:
        narrow["path 1,000,000"] = lambda: problems.grid(1_000_000, 1, 0.01)
    with jax.enable_x64(True):
        real = {name: functools.partial(problems.real, name) for name in DEFINITE}
        print_table(["matrix", *header], sparse(real))
        print_table(["narrow band", *header], sparse(narrow))
    large = {
        "grid 1415²": lambda: problems.grid(1415, 2, 1).matrix,
        "random graph": lambda: problems.random_graph(1_430_000).matrix,
    }
    print_table(["pattern", "nonzeros", "as_operator, s", "choice of method, s"], decision(large))


if __name__ == "__main__":
    main()
