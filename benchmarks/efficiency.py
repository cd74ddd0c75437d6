"""Time × mean squared error against the best peer at its best number of steps.

Arguments choose among the tables: logdet, gradients, functions, scaling and plot.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.special

import jaxspec as js
from benchmarks import peers, problems
from benchmarks.harness import print_machine, print_table, timed, warm_seconds
from benchmarks.peers import Run
from benchmarks.problems import Problem

LOG = js.functions.log
STEPS = (3, 6, 12, 25, 50, 100, 200, 400, 800)
MATRICES: dict[str, Callable[[], Problem]] = {
    **{
        name: functools.partial(problems.real, name)
        for name in ("Chem97ZtZ", "1138_bus", "bcsstk27", "bcsstk16", "Dubcova1", "shallow_water1")
    },
    "grid 1000²": lambda: problems.grid(1000, 2, 0.1),
    "grid 60³": lambda: problems.grid(60, 3, 0.05),
    "regular 4,000": lambda: problems.laplacian(problems.regular(4000), 0.1),
    "power law 4,000": lambda: problems.laplacian(problems.power_law(4000), 0.1),
    "RBF 4,000": lambda: problems.kernel(problems.rbf, 4000, 2, 10, 0.01),
    "Matérn 4,000": lambda: problems.kernel(problems.matern, 4000, 6, 2, 0.01),
}
_TOO_BIG_TO_FACTOR = ("grid 60³", "grid 1000²")


class Score(NamedTuple):
    """One call's time and mean squared error."""

    seconds: float
    error: float
    label: str = ""

    @property
    def cost(self) -> float:
        return self.seconds * self.error if self.error >= 0 else math.inf


def score(run: Run, truth: Any, budget: float, least: int) -> Score:
    """Up to 200 seeds within `budget` seconds, and at least `least`.

    A peer's scatter over its own probes, where it reports one, gives its variance more closely than
    a few seeds could. The seeds then give its bias.
    """
    timed(run, 0)
    errors, variances, times = [], [], []
    while len(times) < least or (sum(times) < budget and len(times) < 200):
        (value, stderr), seconds = timed(run, len(times) + 1)
        errors.append(np.asarray(value, np.float64) - truth)
        variances.append(float(stderr) ** 2)
        times.append(seconds)
    error, variance = np.sum(np.square(errors)) / len(times), np.mean(variances)
    if np.isfinite(variance):
        error = variance + max(np.mean(errors) ** 2 - variance / len(times), 0)
    return Score(float(np.mean(times)), float(error))


def tuned(
    make: Callable[[int], Run | None], label: str, truth: Any, start: int
) -> tuple[Score, int]:
    """A peer at its best steps, by walking each way from `STEPS[start]` while that helps."""

    @functools.cache
    def at(index: int) -> Score:
        run = make(STEPS[index]) if 0 <= index < len(STEPS) else None
        if run is None:
            return Score(math.inf, math.inf)
        return score(run, truth, 0.5, 3)._replace(label=f"{label}, {STEPS[index]}")

    best = start
    for direction in (1, -1):
        while best + direction >= 0 and at(best + direction).cost < at(best).cost:
            best += direction
        if best != start:
            break
    return at(best), best


def best_peer(problem: Problem, name: str, truth: Any, gradient: str | None = None) -> Score:
    matrix = problem.matrix
    makers = {} if gradient else {"imate": functools.partial(peers.imate_run, matrix, name)}
    # On large sparse matrices these run imate's estimator several times slower: see speed.py.
    if matrix.shape[0] < 20_000 or gradient or name == "xlogx":
        # Its gradient stores a dense matrix for each step and probe: 51 GB at 4,000 rows.
        if problem.is_sparse or not gradient:
            makers["matfree"] = lambda steps: peers.matfree_run(matrix, name, steps, gradient)
        for rank in (0,) if problem.is_sparse else (15, 200):
            makers[f"linear_operator{f' rank {rank}' * bool(rank)}"] = functools.partial(
                peers.linear_operator_run, matrix, name, gradient=gradient, rank=rank
            )
    scores, start = [], 3
    for label, make in makers.items():
        found, start = tuned(make, label, truth, start)
        scores.append((found, functools.partial(make, STEPS[start])))
    # The least of many noisy scores is too low, so the winner is scored again on fresh seeds.
    winner, make = min(scores, key=lambda pair: pair[0].cost)
    run = make()
    return score(lambda seed: run(1000 + seed), truth, 1.0, 12)._replace(label=winner.label)


def ours(function: Callable[..., Any], truth: Any, *arguments: Any) -> Score:
    compiled = jax.jit(function)
    keys = [jax.random.key(seed) for seed in range(201)]
    return score(lambda seed: (compiled(*arguments, keys[seed]), math.nan), truth, 1.0, 12)


def logdet(operator: Any, method: js.Chebyshev, key: jax.Array) -> jax.Array:
    return js.logdet(operator, key=key, method=method)


def logdet_rows(names: list[str]) -> Iterator[list[Any]]:
    gains = []
    for name in names:
        problem, seconds = MATRICES[name](), "–"
        if name in _TOO_BIG_TO_FACTOR:
            truth = np.log(problem.eigenvalues).sum()
        else:
            truth, seconds = timed(problem.factored_logdet)
            seconds *= 1e3
        operator, peer = js.as_operator(problem.matrix), best_peer(problem, "log", truth)
        methods = (js.Chebyshev(), js.Chebyshev().prepare(LOG, operator, key=jax.random.key(999)))
        found = [ours(logdet, truth, operator, method) for method in methods]
        gains.append([peer.cost / one.cost for one in found])
        cells = (f"{1e3 * one.seconds:.3g} ms ± {one.error**0.5:.2g}" for one in (peer, *found))
        yield [name, seconds, peer.label, *cells, *gains[-1]]
    yield ["geometric mean", *[""] * 5, *np.exp(np.log(gains).mean(axis=0))]


def gradient_rows() -> Iterator[list[Any]]:
    def in_shift(operator: Any, key: jax.Array) -> jax.Array:
        return jax.grad(lambda s: js.logdet(operator.shift(s), key=key, method=js.Chebyshev()))(
            jnp.zeros((), operator.dtype)
        )

    def in_entries(operator: Any, key: jax.Array) -> jax.Array:
        return jax.tree.leaves(
            jax.grad(lambda a: js.logdet(a, key=key, method=js.Chebyshev()))(operator)
        )[0]

    for name in ("Chem97ZtZ", "bcsstk27", "power law 4,000", "Matérn 4,000"):
        problem = MATRICES[name]()
        inverse, operator = np.linalg.inv(problem.dense()), js.as_operator(problem.matrix)
        stored = inverse[problem.matrix.tocoo().coords] if problem.is_sparse else inverse
        row: list[Any] = [name]
        for gradient, function, truth in (
            ("shift", in_shift, inverse.trace()),
            ("entries", in_entries, stored),
        ):
            peer = best_peer(problem, "log", truth, gradient)
            row += [peer.label, peer.cost / ours(function, truth, operator).cost]
        yield row


def function_rows() -> Iterator[list[Any]]:
    grid, graph = problems.grid(300, 2, 0.1), Problem(problems.adjacency(problems.power_law(3000)))
    laplacian = problems.laplacian(problems.power_law(3000), 0.0).matrix
    state = Problem(laplacian / laplacian.trace())
    data = Problem(np.random.default_rng(0).normal(size=(3000, 2000)).astype(np.float32))
    cases = [
        ("inverse", "grid 300²", grid, js.trace_inverse, np.reciprocal),
        ("inverse", "bcsstk27", problems.real("bcsstk27"), js.trace_inverse, np.reciprocal),
        ("exp", "grid 300²", grid, functools.partial(js.spectral_sum, jnp.exp), np.exp),
        ("exp", "power law 3,000", graph, functools.partial(js.spectral_sum, jnp.exp), np.exp),
        (
            "xlogx",
            "graph state 3,000",
            state,
            functools.partial(js.spectral_sum, js.functions.xlogx),
            lambda x: -scipy.special.entr(abs(x)),
        ),
        ("nuclear", "Gaussian 3,000 × 2,000", data, js.nuclear_norm, np.sqrt),
    ]
    for name, label, problem, verb, exact in cases:
        if name == "nuclear":
            problem.known_eigenvalues = np.linalg.eigvalsh(problem.dense().T @ problem.dense())
        truth = exact(problem.eigenvalues).sum()
        peer = best_peer(problem, name, truth)
        found = ours(
            lambda a, key, verb=verb: verb(a, key=key, method=js.Chebyshev()),
            truth,
            js.as_operator(problem.matrix),
        )
        yield [name, label, peer.label, peer.cost / found.cost]


def scaling_rows() -> Iterator[list[Any]]:
    for side in (316, 1000, 3162):
        problem, rows, key = problems.grid(side, 2, 0.1), side**2, jax.random.key(0)
        operator, converting = timed(js.as_operator, problem.matrix)
        compiled, compiling = timed(
            lambda a=operator, k=key: jax.jit(logdet).lower(a, js.Chebyshev(), k).compile()
        )
        value = compiled(operator, js.Chebyshev(), key)
        seconds = warm_seconds(compiled, operator, js.Chebyshev(), key, repeats=1)
        error = float(value) / np.log(problem.eigenvalues).sum() - 1
        memory = compiled.memory_analysis().temp_size_in_bytes
        yield [
            f"{rows:,}",
            converting + compiling,
            seconds,
            1e9 * seconds / rows,
            memory / rows,
            error,
        ]


def plot(path: str = "docs/images/error-against-time.svg") -> None:
    """Error against time on Dubcova1: more steps for the peers, more probes for jaxspec."""
    import matplotlib.pyplot as plt

    problem = problems.real("Dubcova1")
    truth, operator = problem.factored_logdet(), js.as_operator(problem.matrix)
    methods = [js.Chebyshev(probes) for probes in (8, 16, 64)]
    curves = {
        "jaxspec": [ours(logdet, truth, operator, method) for method in methods],
        "jaxspec, prepared": [
            ours(logdet, truth, operator, method.prepare(LOG, operator, key=jax.random.key(999)))
            for method in methods
        ],
    }
    for make in (peers.imate_run, peers.matfree_run, peers.linear_operator_run):
        runs = (make(problem.matrix, "log", steps) for steps in STEPS[1:6])
        curves[make.__name__.removesuffix("_run")] = [score(run, truth, 1.0, 6) for run in runs]
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for (label, scores), marker in zip(curves.items(), itertools.cycle("osv^D")):
        points = np.array([(one.seconds, one.error**0.5) for one in scores])
        axes.loglog(*points.T, marker=marker, label=label)
    axes.set(xlabel="seconds", ylabel="root mean square error", title="log det of Dubcova1")
    axes.legend()
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_machine("imate", "matfree", "linear_operator")
    chosen = sys.argv[1:] or ["logdet", "gradients", "functions", "scaling"]
    if "logdet" in chosen:
        header = ["matrix", "factorization, ms", "best peer, steps", "peer", "one call", "prepared"]
        names = [name for name in chosen if name in MATRICES] or list(MATRICES)
        print_table(
            [*header, "gain, one call (10; each 2)", "prepared (20; each 4)"], logdet_rows(names)
        )
    if "gradients" in chosen:
        print_table(
            ["matrix", "best peer", "gain in a shift (10)", "best peer", "in the entries (10)"],
            gradient_rows(),
        )
    if "functions" in chosen:
        print_table(["f", "matrix", "best peer, steps", "gain (4)"], function_rows())
    if "scaling" in chosen:
        header = [
            "rows",
            "set-up and compilation, s",
            "call, s",
            "ns a row",
            "bytes a row",
            "relative error",
        ]
        print_table(header, scaling_rows())
    if "plot" in chosen:
        plot()
