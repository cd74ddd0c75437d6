"""Log determinants that are easy to get wrong, through each library at its usual settings.

A result is *right* within four of its own standard errors of the float64 reference, plus 1e-5 of
the size of the terms. linear_operator reports no error, so its scatter over seeds stands in.
*Refused* is an exception, and *NaN* is a result that is not finite. A finite result for a matrix
that has no log determinant is *wrong*.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

import jaxspec as js
from benchmarks import peers, problems
from benchmarks.harness import print_machine, print_table
from benchmarks.problems import Matrix, with_spectrum

ROWS, SEEDS, STEPS = 1000, 5, 30


def cases() -> Iterator[tuple[str, Matrix, bool]]:
    """A name, a matrix, and whether it has a log determinant that its dtype can resolve."""
    bulk, identity = np.linspace(1, 4, ROWS), np.eye(ROWS)
    factor = np.random.default_rng(0).normal(size=(ROWS, 2))
    good, small = with_spectrum(bulk).matrix, problems.kernel(problems.rbf, 32, 1, 10, 0).matrix
    spoiled = good.copy()
    spoiled[3, 7] = spoiled[7, 3] = np.nan
    yield "3I", 3 * identity, True
    yield "rank 2 plus I", factor @ factor.T + identity, True
    yield "5 × 5", with_spectrum(np.arange(1.0, 6)).matrix, True
    yield (
        "one negative eigenvalue",
        with_spectrum(np.r_[-1e-3, np.geomspace(1e-2, 4, 1999)]).matrix,
        False,
    )
    yield "singular Laplacian", problems.laplacian(problems.power_law(ROWS), 0).matrix, False
    yield "a NaN entry", spoiled, False
    yield "one triangle stored", np.triu(good), False
    yield "float32 RBF, noise 1e-6", problems.kernel(problems.rbf, 1500, 1, 10, 1e-6).matrix, False
    yield "float32 RBF, noise 1e-2", problems.kernel(problems.rbf, 1500, 1, 10, 1e-2).matrix, True
    yield "K ⊗ K + I", np.kron(small, small) + np.eye(1024), True
    yield "float32, times 1e-20", (1e-20 * good).astype(np.float32), True
    yield "float32, times 1e20", (1e20 * good).astype(np.float32), True
    for name in ("1138_bus", "bcsstk27"):
        yield name, problems.real(name).matrix, True


def jaxspec_run(matrix: Matrix, *_: Any) -> peers.Run:
    def run(seed: int) -> tuple[Any, Any]:
        result = js.estimate(
            js.functions.log, matrix, key=jax.random.key(seed), throw=True, method=js.Chebyshev()
        )
        return result.value, result.stderr

    return run


def verdict(make: Callable[..., Any], matrix: Matrix, terms: np.ndarray | None) -> str:
    try:
        run = make(matrix)
        values, errors = np.array([run(seed) for seed in range(SEEDS)], np.float64).T
    except RuntimeError, ValueError:
        return "refused"
    if not np.isfinite(values).all():
        return "NaN"
    if terms is None:
        return "**wrong**"
    errors = np.where(np.isnan(errors), values.std(ddof=1), errors)
    misses = abs(values - terms.sum()) > 4 * errors + 1e-5 * abs(terms).sum()
    return f"**wrong** by {np.median(values) - terms.sum():.3g}" if misses.mean() > 0.5 else "right"


def rows() -> Iterator[list[str]]:
    makers = [
        jaxspec_run,
        lambda matrix: peers.matfree_run(
            matrix, "log", min(STEPS, matrix.shape[0]), reortho="full"
        ),
        lambda matrix: peers.imate_run(matrix, "log", STEPS),
        lambda matrix: peers.linear_operator_run(matrix, "log", STEPS, rank=0),
    ]
    for name, matrix, defined in cases():
        dense = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
        terms = np.log(np.linalg.eigvalsh(dense.astype(np.float64))) if defined else None
        yield [name, *(verdict(make, matrix, terms) for make in makers)]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_machine("matfree", "imate", "linear_operator")
    print_table(["matrix", "jaxspec", "matfree", "imate", "linear_operator"], rows())
