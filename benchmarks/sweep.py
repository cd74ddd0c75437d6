"""The time to log det A within 0.1%, at every size: python -m benchmarks.sweep [PICTURE] [--full]

An estimator is tried at each of a few settings. Its time is that of the best, times the number of
runs whose mean would bring its noise within the error, and a setting whose bias is too large does
not count. Times leave out compilation and the conversion of the matrix.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxspec as js
from benchmarks import peers, problems
from benchmarks.exact import cholesky_logdet
from benchmarks.harness import print_machine, print_table, timed, warm_seconds
from benchmarks.problems import Problem

ERROR = 1e-3
STEPS = (6, 12, 25, 50, 100)
FAMILIES: dict[str, Callable[[int], Problem]] = {
    "dense": problems.wishart,
    "kernel": lambda rows: problems.kernel(problems.matern, rows, 2, 10, 0.1),
    "2-D grid": lambda rows: problems.grid(round(rows ** (1 / 2)), 2, 0.05),
    "3-D grid": lambda rows: problems.grid(round(rows ** (1 / 3)), 3, 0.05),
    "graph": problems.random_graph,
}
QUICK = {"dense": (100, 700, 4000), "sparse": (100, 2000, 40_000, 1_000_000)}
FULL = {
    "dense": (100, 300, 1000, 3000, 10_000, 20_000),
    "sparse": (100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000),
}
CONTENDERS = ("jaxspec", "Exact", "Chebyshev", "dense Cholesky", "splu", "imate", "matfree")

type Run = Callable[[int], tuple[Any, Any]]


def time_to_error(run: Run, truth: float) -> float:
    """The seconds until the root mean square error is within `ERROR`, or infinity."""
    _, first = timed(run, 0)
    results = [timed(run, seed) for seed in range(1, 3 if first > 0.5 else 9)]
    values, errors = np.array([result for result, _ in results], float).T
    variance = np.mean(errors**2)
    # Only the bias that three standard errors of the mean cannot explain counts against a run.
    bias = max(abs(values.mean() - truth) - 3 * math.sqrt(variance / len(values)), 0)
    room = (ERROR * truth) ** 2 - bias**2
    if not room > 0:
        return math.inf
    return statistics.median(seconds for _, seconds in results) * max(1, variance / room)


def best_setting(runs: Iterable[Run], truth: float) -> float:
    """More steps are tried until they stop paying."""
    best = math.inf
    for run in runs:
        seconds = time_to_error(run, truth)
        if best <= seconds and best < math.inf:
            break
        best = seconds
    return best


def contenders(problem: Problem, remaining: set[str]) -> tuple[str, dict[str, float]]:
    """What the default chose, and the time of each remaining contender."""
    matrix, A, key = problem.matrix, js.as_operator(problem.matrix), jax.random.key(0)

    def ours(method: Any) -> Run:
        call = jax.jit(functools.partial(js.estimate, js.functions.log, method=method))

        def run(seed: int) -> tuple[Any, Any]:
            result = call(A, key=keys[seed])
            return result.value, result.stderr

        return run

    keys = list(jax.random.split(key, 9))
    choice = js.Auto().choose(js.functions.log, A)
    truth = reference(problem, ours(js.Chebyshev()))
    timers = {
        "Chebyshev": lambda: time_to_error(ours(js.Chebyshev()), truth),
        "Exact": lambda: time_to_error(ours(js.Exact()), truth),
        "dense Cholesky": lambda: warm_seconds(
            jax.jit(cholesky_logdet), jnp.asarray(problem.dense(), matrix.dtype), repeats=3
        ),
        "splu": problem.best_splu_seconds,
        "imate": lambda: best_setting((peers.imate_run(matrix, "log", n) for n in STEPS), truth),
        "matfree": lambda: best_setting(
            (peers.matfree_run(matrix, "log", n) for n in STEPS if n < A.shape[0]), truth
        ),
    }
    chosen = type(choice).__name__
    seconds = {name: timer() for name, timer in timers.items() if name in remaining | {chosen}}
    # The default compiles to the very program of the method that it chooses.
    return chosen, {"jaxspec": seconds[chosen], **seconds}


def reference(problem: Problem, estimator: Run) -> float:
    """A large graph has no formula and no factor. Its estimate is 100 times within the error."""
    if problem.known_eigenvalues is not None:
        return np.log(problem.known_eigenvalues).sum()
    if problem.is_sparse and problem.matrix.shape[0] > 10_000:
        return np.mean([estimator(seed)[0] for seed in range(2)], dtype=float)
    return problem.factored_logdet()


def sweep(family: str, sizes: dict[str, tuple[int, ...]], patience: float) -> Iterator[tuple]:
    """A contender is dropped once its next time, extrapolated, would exceed `patience`."""
    is_dense = family in ("dense", "kernel")
    remaining = set(CONTENDERS) - ({"splu"} if is_dense else set())
    growth = {"Exact": 3, "dense Cholesky": 3, "splu": 3}
    if family.endswith("grid"):
        growth |= {"Exact": 2, "splu": 1.5} if family == "2-D grid" else {"Exact": 2.3, "splu": 2}
    ladder = sizes["dense" if is_dense else "sparse"]
    for size, following in zip(ladder, (*ladder[1:], ladder[-1]), strict=True):
        problem = FAMILIES[family](size)
        chosen, seconds = contenders(problem, remaining)
        yield problem.matrix.shape[0], chosen, seconds
        if size >= 1000:
            powers = {name: growth.get(name, 1 + is_dense) for name in seconds}
            ahead = {name: seconds[name] * (following / size) ** powers[name] for name in seconds}
            remaining -= {name for name in ahead if patience < ahead[name] < math.inf}


def draw(results: dict[str, list[tuple]], path: Path) -> None:
    figure, panels = plt.subplots(1, len(results), figsize=(13, 3.2), sharey=True, layout="tight")
    for panel, (family, points) in zip(panels, results.items(), strict=True):
        for number, name in enumerate(("dense Cholesky", "splu", "imate", "matfree", "jaxspec")):
            line = [(rows, seconds.get(name, math.nan)) for rows, _, seconds in points]
            style = {"color": "black", "lw": 2.5} if name == "jaxspec" else {"color": f"C{number}"}
            panel.loglog(*zip(*line, strict=True), marker=".", label=name, **style)
        panel.set(title=family, xlabel="rows")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("seconds to log det A within 0.1%")
    panels[0].legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=Path("results/sweep.svg"))
    parser.add_argument("--full", action="store_true", help="more sizes, and slower contenders")
    options = parser.parse_args()
    sizes, patience = (FULL, 60) if options.full else (QUICK, 4)
    results: dict[str, list[tuple]] = {family: [] for family in FAMILIES}

    def rows() -> Iterator[list[Any]]:
        for family, points in results.items():
            for size, chosen, seconds in sweep(family, sizes, patience):
                points.append((size, chosen, seconds))
                cells = (1e3 * seconds[name] if name in seconds else "–" for name in CONTENDERS)
                ratio = seconds["jaxspec"] / min(seconds.values())
                yield [family, f"{size:,}", chosen, *cells, ratio]

    print_machine("scipy", "imate", "matfree")
    print_table(["matrix", "rows", "default", *(f"{x}, ms" for x in CONTENDERS), "÷ best"], rows())
    draw(results, options.picture)


if __name__ == "__main__":
    main()
