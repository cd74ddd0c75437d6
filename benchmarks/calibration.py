"""Do the 95% intervals hold the truth? Targets: 92% of 200 runs, and an error bar under twice the
true error. Arguments choose among the matrices."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import scipy.special

import jaxspec as js
from benchmarks import problems
from benchmarks.harness import print_table
from benchmarks.problems import Problem

RUNS, ROWS = 200, 400
FUNCTIONS = {
    "log": (js.functions.log, np.log),
    "inverse": (js.functions.inverse, np.reciprocal),
    "square root": (js.functions.power(0.5), np.sqrt),
    "exp": (js.functions.exp, np.exp),
    "entropy": (js.functions.xlogx, lambda x: -scipy.special.entr(x)),
}


def cases() -> Iterator[tuple[str, Problem]]:
    for name in ("Chem97ZtZ", "bcsstk27", "1138_bus"):
        yield name, problems.real(name)
    yield "grid 100²", problems.grid(100, 2, 0.01)
    bulk = np.random.default_rng(0).uniform(1, 2, ROWS)
    spectra = {
        "clustered": np.repeat([0.01, 1, 5, 10], ROWS // 4) * (1 + bulk / 50),
        "graded": np.geomspace(1e-3, 1, ROWS),
        "outlier below": np.r_[1e-3, bulk[1:]],
        "outliers above": np.r_[bulk[3:], 300, 1000, 2000],
    }
    for name, values in spectra.items():
        yield name, problems.with_spectrum(values, np.float32)


def cell(problem: Problem, name: str) -> str:
    """Coverage, and the reported error over the true one, both as root mean squares."""
    f, exact = FUNCTIONS[name]
    values = problem.eigenvalues
    # exp is of the matrix scaled to end at 20, and the entropy is of the matrix scaled to a state.
    scale = {"exp": 20 / values.max(), "entropy": 1 / values.sum()}.get(name, 1.0)
    operator, truth = js.as_operator(problem.matrix) * scale, exact(scale * values).sum()
    keys = jax.random.split(jax.random.key(0), RUNS)
    result = jax.vmap(lambda key: js.estimate(f, operator, key=key, method=js.Chebyshev()))(keys)
    if not result.ok.all():
        return f"refused {np.mean(~result.ok):.0%}"
    errors = np.asarray(result.value, np.float64) - truth
    ratio = np.sqrt(np.mean(np.asarray(result.stderr, np.float64) ** 2) / np.mean(errors**2))
    mark = "*" if np.median(result.floor / result.stderr) > 0.7 else ""
    return f"{np.mean(abs(errors) <= result.half_width()):.1%}, {ratio:.2f}{mark}"


def rows(chosen: list[str]) -> Iterator[list[Any]]:
    for name, problem in cases():
        if name in chosen or not chosen:
            yield [name, *(cell(problem, function) for function in FUNCTIONS)]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_table(["matrix", *FUNCTIONS], rows(sys.argv[1:]))
    print("* Round-off and truncation, not probe noise, make up most of the error bar.")
