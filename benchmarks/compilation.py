"""Time to a first answer, beside matfree: each figure from a fresh process with no cache.

Targets: a first call within 1.5 times matfree's, a further shape within matfree's, a gradient that
compiles within twice matfree's time, and a dense matrix within 1.5 times the sparse one.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from benchmarks import problems
from benchmarks.harness import print_machine, print_table, timed

REPEATS, STEPS = 3, 30
SETTINGS = ("first call", "further shape", "gradient", "dense first call", "dense gradient")


def ours(matrix: Any) -> tuple[Callable[..., Any], tuple]:
    def logdet(operator: Any, key: jax.Array) -> jax.Array:
        return js.logdet(operator, key=key, method=js.Chebyshev())

    return logdet, (js.as_operator(matrix),)


def matfree(matrix: Any) -> tuple[Callable[..., Any], tuple]:
    from benchmarks import peers  # It imports PyTorch, which the other processes can do without.

    function, arguments = peers.matfree_function(matrix, "log", STEPS)
    return lambda *args: function(*args)[0], arguments


def seconds(library: str, setting: str) -> float:
    """One measurement, in this process."""
    problem, key = {"jaxspec": ours, "matfree": matfree}[library], jax.random.key(0)
    jax.block_until_ready(jnp.zeros(2) + 1)
    matrix = problems.grid(300, 2, 0.01).matrix
    if setting.startswith("dense"):
        matrix = np.asarray(problems.grid(30, 2, 0.01).dense(), np.float32)
    function, arguments = problem(matrix)
    if setting.endswith("gradient"):
        return timed(lambda: jax.jit(jax.grad(function)).lower(*arguments, key).compile())[1]
    call = jax.jit if library == "matfree" else lambda function: function  # Ours compiles itself.
    first = timed(call(function), *arguments, key)[1]
    if setting != "further shape":
        return first
    function, arguments = problem(problems.grid(301, 2, 0.01).matrix)
    return timed(call(function), *arguments, key)[1]


def row(setting: str) -> list[Any]:
    def fresh(library: str) -> float:
        command = [sys.executable, "-m", "benchmarks.compilation", library, setting]
        return float(subprocess.check_output(command))

    pairs = [(fresh("jaxspec"), fresh("matfree")) for _ in range(REPEATS)]
    own, theirs = map(statistics.median, zip(*pairs, strict=True))
    return [setting, own, theirs, own / theirs]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(seconds(*sys.argv[1:]))
    else:
        print_machine("matfree")
        print_table(["setting", "jaxspec, s", "matfree, s", "ratio"], map(row, SETTINGS))
