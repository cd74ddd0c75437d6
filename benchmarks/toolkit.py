"""Densities, counts, diagonals, products, temperatures and centrality, beside other libraries.

    python -m benchmarks.toolkit [density] [diagonal] [apply] [temperatures] [centrality]

For random estimates, the gain at equal error is the ratio of seconds × mean squared error, and each
peer runs at the number of steps that is best for it. jaxspec runs with its defaults, in float32.
"""

import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import imate
import jax
import jax.numpy as jnp
import networkx
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import scipy.stats
from jax.experimental import sparse
from matfree import decomp, funm, stochtrace

import jaxspec as js
from benchmarks import problems
from benchmarks.harness import print_machine, print_table, timed, warm_seconds
from jaxspec import datasets
from jaxspec.applications import networks

PROBES, SIDE, SHIFT = 16, 200, 0.1
KEY = jax.random.key(0)
Rows = Iterator[list[Any]]


class Score(NamedTuple):
    """Seconds × mean squared error, the two factors, and the settings."""

    cost: float
    seconds: float
    error: float
    label: str

    def __str__(self) -> str:
        return f"{1e3 * self.seconds:.3g} ms, error {self.error**0.5:.2g}{self.label}"


def score(run: Callable[[int], Any], truth: Any, unit: Any, label: str = "") -> Score:
    """Over twelve seeds after a warm-up, with errors in units of `unit`."""
    timed(run, 0)
    values, times = zip(*(timed(run, seed) for seed in range(1, 13)), strict=True)
    error = float(np.nan_to_num(np.mean(((np.array(values) - truth) / unit) ** 2), nan=np.inf))
    return Score(statistics.median(times) * error, statistics.median(times), error, label)


def best(scores: Iterator[Score]) -> Score:
    """The least cost in a series of growing effort, which ends at the first rise."""
    least = next(scores)
    for found in scores:
        if found.cost > least.cost:
            break
        least = found
    return least


def compiled(fn: Callable[..., Any], *arguments: Any) -> Callable[[int], Any]:
    """`fn(*arguments, key)` under `jit`, as a function of a seed."""
    return functools.partial(lambda fn, seed: fn(*arguments, jax.random.key(seed)), jax.jit(fn))


def grid() -> tuple[Any, np.ndarray, np.ndarray]:
    """A shifted Laplacian, its eigenvalues (side, side), and the eigenvectors of one axis."""
    values, vectors = np.linalg.eigh(2 * np.eye(SIDE) - np.eye(SIDE, k=1) - np.eye(SIDE, k=-1))
    return problems.grid(SIDE, 2, SHIFT).matrix, values[:, None] + values + SHIFT, vectors


def density_rows() -> Rows:
    """imate takes one point for each run, except through shifts, so it is given those."""
    scattered = problems.adjacency(problems.power_law(3000))
    cases = {
        f"grid, {SIDE**2:,} rows": (grid()[0], grid()[1].ravel()),
        "power-law graph, 3,000 rows": (scattered, np.linalg.eigvalsh(scattered.toarray())),
    }
    for name, (matrix, values) in cases.items():
        for quantity in ("density", "counts"):
            ours, theirs = _against_imate(matrix, values, quantity)
            yield [name, quantity, ours, theirs, theirs.cost / ours.cost]


def _against_imate(matrix: Any, values: np.ndarray, quantity: str) -> tuple[Score, Score]:
    edges = np.linspace(values.min(), values.max(), 17, dtype=float)
    centers, step = (edges[1:] + edges[:-1]) / 2, float(edges[1] - edges[0])
    shifted = imate.AffineMatrixFunction(scipy.sparse.csr_matrix(matrix))
    shifts = -centers.astype(matrix.dtype)
    if quantity == "density":
        truth = scipy.stats.norm.pdf(centers[:, None], values, step / 2).mean(axis=1)
        peer = functools.partial(imate.density, mu=0.0, sigma=step / 2)
    else:
        truth = np.histogram(values, edges)[0]
        peer = functools.partial(imate.eigencount, interval=[-step / 2, step / 2])

    def ours(operator: Any, key: jax.Array) -> jax.Array:
        if quantity == "counts":
            return js.spectrum(operator, key=key, method=js.Chebyshev()).count(
                edges[:-1], edges[1:]
            )
        # The default degree suits a plot at full resolution. This one suits the width.
        bell = functools.partial(jax.scipy.stats.norm.pdf, loc=centers[8], scale=step / 2)
        return js.spectrum(operator, bell, key=key, method=js.Chebyshev()).density(
            centers, step / 2
        )[1]

    def theirs(steps: int, seed: int) -> Any:
        options = {"min_num_samples": PROBES, "max_num_samples": PROBES, "seed": seed + 1}
        found = peer(shifted, method="slq", parameters=shifts, lanczos_degree=steps, **options)
        return found[0] if quantity == "density" else found

    unit = truth.mean()
    runs = (
        (functools.partial(theirs, steps), f", {steps} steps") for steps in (20, 30, 45, 90, 180)
    )
    # The error of a count does not fall steadily with the steps, so all of them are tried.
    tuned = min(score(run, truth, unit, label) for run, label in runs)
    return score(compiled(ours, js.as_operator(matrix)), truth, unit), tuned


def lanczos(f: Callable[..., Any], steps: int) -> Callable[..., jax.Array]:
    """matfree's f(A)v, as a function of v and a BCOO matrix."""
    product = funm.funm_lanczos_sym(
        funm.dense_funm_sym_eigh(f), decomp.tridiag_sym(steps, reortho="none")
    )
    return functools.partial(product, lambda v, matrix: matrix @ v)


def diagonal_rows() -> Rows:
    """The error is relative, entry by entry. matfree runs Hutchinson's estimator or XNysDiag."""
    matrix, values, vectors = grid()
    cases = [("grid", "1/x", matrix, (vectors**2 @ (1 / values) @ vectors.T**2).ravel())]
    graphs = {
        "Minnesota": datasets.graph("minnesota").astype(np.float32),
        "power-law graph": problems.adjacency(problems.power_law(3000)),
    }
    for name, graph in graphs.items():
        values, vectors = np.linalg.eigh(graph.toarray().astype(float))
        cases.append((name, "exp", graph, vectors**2 @ np.exp(values)))
    for name, label, matrix, truth in cases:
        ours, theirs = _diagonals(jnp.exp if label == "exp" else jnp.reciprocal, matrix, truth)
        yield [name, label, ours, theirs, theirs.cost / ours.cost]


def _diagonals(f: Callable[..., Any], matrix: Any, truth: np.ndarray) -> tuple[Score, Score]:
    sampler = stochtrace.sampler_signs(jnp.zeros(len(truth)), num=PROBES)
    estimators = {
        "plain": stochtrace.estimator_monte_carlo(stochtrace.monte_carlo_diagonal(), sampler),
        "XNysDiag": stochtrace.estimator_leave_one_out(
            stochtrace.leave_one_out_xnysdiag(), sampler
        ),
    }

    def theirs(name: str, steps: int) -> Score:
        def run(stored: Any, key: jax.Array) -> jax.Array:
            return estimators[name](lanczos(f, steps), key, stored)

        stored = sparse.BCOO.from_scipy_sparse(matrix)
        return score(compiled(run, stored), truth, truth, f", {name}, {steps} steps")

    tuned = min(best(theirs(name, steps) for steps in (4, 7, 12, 20)) for name in estimators)
    run = compiled(
        lambda operator, key: js.diagonal(f, operator, key=key, method=js.Chebyshev()),
        js.as_operator(matrix),
    )
    return score(run, truth, truth), tuned


def apply_rows(rtol: float = 1e-4) -> Rows:
    """matfree takes the fewest Lanczos steps that meet `rtol`, found with the exact answer."""
    rng, matrix = np.random.default_rng(0), grid()[0]
    graph = problems.adjacency(problems.power_law(20_000))
    for columns in (1, 16):
        block = rng.normal(size=(SIDE**2, columns))
        exact = scipy.sparse.linalg.splu(matrix.astype(float).tocsc()).solve(block)
        yield ["grid", "1/x", columns, *_products(jnp.reciprocal, matrix, block, exact, rtol)]
        block = rng.normal(size=(20_000, columns))
        exact = scipy.sparse.linalg.expm_multiply(graph.astype(float), block)
        # In float32, `apply` refuses this tolerance as below its round-off.
        with jax.enable_x64():
            cells = _products(jnp.exp, graph.astype(float), block, exact, rtol)
        yield ["power-law graph, float64", "exp", columns, *cells]


def _products(f: Callable, matrix: Any, block: Any, exact: np.ndarray, rtol: float) -> list[Any]:
    def error(found: Any) -> float:
        return float(np.max(np.linalg.norm(found - exact, axis=0) / np.linalg.norm(exact, axis=0)))

    block, stored = jnp.asarray(block), sparse.BCOO.from_scipy_sparse(matrix)
    for steps in (12, 15, 18, 22, 27, 33, 40, 48, 60):
        theirs = jax.jit(jax.vmap(lanczos(f, steps), (1, None), 1))
        if (peer_error := error(theirs(block, stored))) <= rtol:
            break
    ours = jax.jit(
        lambda operator, block: js.apply(f, operator, block, rtol, method=js.Chebyshev())
    )
    operator = js.as_operator(matrix)
    seconds, peer_seconds = warm_seconds(ours, operator, block), warm_seconds(theirs, block, stored)
    return [
        Score(0, seconds, error(ours(operator, block)) ** 2, ""),
        Score(0, peer_seconds, peer_error**2, f", {steps} steps"),
        peer_seconds / seconds,
    ]


def temperature_rows() -> Rows:
    """Fifty values of log tr exp(βA), for β up to 1, beside `log_trace_exp` at β = 1."""
    betas = jnp.linspace(0.02, 1, 50)
    many = jax.jit(
        lambda A: js.spectrum(A, jnp.exp, key=KEY, method=js.Chebyshev()).log_trace_exp(betas)
    )
    one = jax.jit(lambda A: js.log_trace_exp(A, key=KEY, method=js.Chebyshev()))
    cases = {"grid, −5 A": -5 * grid()[0], "Facebook": datasets.graph("facebook")}
    for name, matrix in cases.items():
        fifty, hardest = (warm_seconds(run, js.as_operator(matrix)) for run in (many, one))
        yield [name, 1e3 * fifty, 1e3 * hardest, fifty / hardest]


def centrality_rows() -> Rows:
    """Both start from the networkx graph."""
    graph = networkx.from_scipy_sparse_array(datasets.graph("facebook"))
    exact, peer_seconds = timed(networkx.subgraph_centrality, graph)
    run = functools.partial(networks.log_subgraph_centrality, graph, key=KEY, method=js.Chebyshev())
    (found, first), seconds = timed(run), warm_seconds(run)
    correlation = scipy.stats.spearmanr(found, [exact[node] for node in graph]).statistic
    yield [first, seconds, peer_seconds, peer_seconds / seconds, f"{correlation:.6f}"]


TABLES = {
    "density": (["matrix", "16 values of", "jaxspec", "imate", "gain (4)"], density_rows),
    "diagonal": (["matrix", "diagonal of", "jaxspec", "matfree", "gain (4)"], diagonal_rows),
    "apply": (["matrix", "apply", "columns", "jaxspec", "matfree", "gain (2)"], apply_rows),
    "temperatures": (["matrix", "fifty, ms", "hardest, ms", "ratio (≤ 1.5)"], temperature_rows),
    "centrality": (
        ["first call, s", "later, s", "networkx, s", "gain (20)", "rank correlation (0.99)"],
        centrality_rows,
    ),
}

if __name__ == "__main__":
    print_machine("imate", "matfree", "networkx")
    for table in sys.argv[1:] or TABLES:
        print_table(TABLES[table][0], TABLES[table][1]())
