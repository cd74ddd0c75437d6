"""Time at equal work: 16 plain probes and 24 products, in float32.

Arguments choose among the sparse matrices, and `dense` alone leaves them all out.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxspec as js
from benchmarks import peers, problems
from benchmarks.harness import print_machine, print_table, timed, warm_seconds
from benchmarks.problems import Problem

STEPS, KEY, MEMORY = 24, jax.random.key(0), 10e9


def elements(side: int) -> Problem:
    """The 27-point pattern of trilinear finite elements on a cube."""
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    stencil = scipy.sparse.kron(scipy.sparse.kron(line, line, "csr"), line, "csr")
    matrix = 28 * scipy.sparse.eye_array(side**3) - stencil
    return Problem(scipy.sparse.csr_array(matrix, dtype=np.float32))


SPARSE: dict[str, Callable[[], Problem]] = {
    "grid 500²": lambda: problems.grid(500, 2, 0.1),
    "grid 100³": lambda: problems.grid(100, 3, 0.2),
    "elements 47³": lambda: elements(47),
    "power law 200,000": lambda: problems.laplacian(problems.power_law(200_000), 1.0),
}


def plain(bounds: tuple[float, float] | None = None) -> Callable[..., jax.Array]:
    method = js.Chebyshev(js.probes.Rademacher(peers.PROBES), js.degree.Fixed(2 * STEPS), bounds)
    return lambda operator, key: js.logdet(operator, key=key, method=method)


def memory(function: Any, *arguments: Any) -> int:
    return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def sparse_rows(names: list[str]) -> Iterator[list[Any]]:
    for name in names:
        matrix = SPARSE[name]().matrix
        operator, value = js.as_operator(matrix), jax.jit(plain())
        first = timed(value, operator, KEY)[1]
        both = jax.jit(jax.value_and_grad(plain()))
        ours, with_gradient = (warm_seconds(f, operator, KEY) for f in (value, both))
        imate = warm_seconds(peers.imate_run(matrix, "log", STEPS), 0, repeats=3)
        function, arguments = peers.matfree_function(matrix, "log", STEPS)
        theirs = jax.jit(jax.value_and_grad(function, has_aux=True))
        matfree = warm_seconds(jax.jit(function), *arguments, KEY, repeats=1)
        needed = memory(theirs, *arguments, KEY)
        faster: Any = f"it needs {needed / 1e9:.0f} GB"
        if needed < MEMORY:
            faster = warm_seconds(theirs, *arguments, KEY, repeats=1) / with_gradient
        ratios = [imate / ours, matfree / ours, faster, needed / memory(both, operator, KEY)]
        yield [name, 1e3 * ours, *ratios, with_gradient / ours, first]


def dense_rows() -> Iterator[list[Any]]:
    @jax.jit
    def bare(matrix: jax.Array, block: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, STEPS, lambda _, block: matrix @ block, block)

    for rows in (4_000, 10_000):
        # A Wigner matrix has its spectrum in [−0.4, 0.4] around the shift.
        noise = jax.random.normal(KEY, (rows, rows)) * 0.2 / (2 * rows) ** 0.5
        matrix = noise + noise.T + 0.6 * jnp.eye(rows)
        floor = warm_seconds(bare, matrix, noise[:, : peers.PROBES])
        given, found = (warm_seconds(jax.jit(plain(b)), matrix, KEY) for b in ((0.15, 1.05), None))
        yield [f"{rows:,}", 1e3 * floor, floor / given, floor / found]


if __name__ == "__main__":
    print_machine("imate", "matfree")
    js.as_operator(np.eye(2)).to_dense().block_until_ready()
    print_table(
        [
            "matrix",
            "value, ms",
            "× imate (target 3)",
            "× matfree (10)",
            "gradient × matfree (10)",
            "memory × less (10)",
            "gradient ÷ value (≤ 4)",
            "first call, s (≤ 3)",
        ],
        sparse_rows([name for name in sys.argv[1:] or SPARSE if name != "dense"]),
    )
    header = [
        "dense rows",
        "bare products, ms",
        "share of their speed, bounds given (0.8)",
        "bounds found",
    ]
    print_table(header, dense_rows())
