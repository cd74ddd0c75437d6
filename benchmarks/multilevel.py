"""Ill-conditioned meshes and the noise of gradients, with `method=js.Chebyshev()` in float64.

python -m benchmarks.multilevel [PART ...] [--old FOLDER]

The parts are `value`, `gradient` and `refinement`, which run by default, and `cube` and `splu`.
With `--old`, a subprocess measures the jaxspec in that folder too.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial

import jaxspec as js
from benchmarks.harness import print_machine, print_table, timed
from benchmarks.meshes import diffusion, matern_field
from jaxspec import datasets

KEY, LOG = jax.random.key(0), js.functions.log


def kernel(rows: int) -> np.ndarray:
    points = np.random.default_rng(0).uniform(0, 4, (rows, 2))
    distances = 3**0.5 * scipy.spatial.distance.cdist(points, points)
    return (1 + distances) * np.exp(-distances) + 0.01 * np.eye(rows)


# The constants were tuned on other sizes, shifts and contrasts.
MATRICES: dict[str, Callable[[], Any]] = {
    "grid 120² + 1e-6": lambda: diffusion(120, 2, 1e-6),
    "free grid 24³ + 1e-4": lambda: diffusion(24, 3, 1e-4, free=True),
    "contrast 1,000, 100²": lambda: diffusion(100, 2, 1e-4, 1e3),
    "Matérn field 70², graded": lambda: matern_field(70, 0.2),
    "1138_bus": lambda: scipy.sparse.csr_array(datasets.matrix("1138_bus")),
    "dense Matérn kernel 2,000": lambda: kernel(2000),
}
CASES = {"value": list(MATRICES)[:5], "gradient": [list(MATRICES)[k] for k in (0, 3, 5)]}


def factored_logdet(matrix: Any) -> float:
    options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    factor = scipy.sparse.linalg.splu(matrix.tocsc(), diag_pivot_thresh=0, **options)
    return np.log(factor.U.diagonal()).sum()


def draws(fn: Callable[..., Any], *args: Any, count: int) -> tuple[list[Any], float]:
    """The results for `count` keys, or as few as four if they are slow, and the seconds of one."""
    runs = []
    for key in jax.random.split(KEY, count):
        runs.append(timed(fn, *args, key))
        if len(runs) >= 4 and sum(run[1] for run in runs[1:]) > 3:
            break
    return [run[0] for run in runs], statistics.median(run[1] for run in runs[1:])


def value(name: str) -> dict[str, float]:
    matrix = MATRICES[name]()
    A = js.as_operator(matrix)
    method = js.Chebyshev().prepare(LOG, A, key=KEY)
    results, seconds = draws(lambda key: js.estimate(LOG, A, key=key, method=method), count=24)
    errors = np.array([result.value for result in results]) - factored_logdet(matrix)
    products = statistics.median(int(result.matvecs) for result in results)
    return {"seconds": seconds, "square": float(np.mean(errors**2)), "products": products}


def gradient(name: str) -> dict[str, float]:
    """The variance of the gradient in all the entries, over its squared norm."""
    A = js.as_operator(MATRICES[name]())
    method = js.Chebyshev().prepare(LOG, A, key=KEY)
    slope = jax.jit(
        jax.grad(lambda A, method, key: js.logdet(A, key=key, method=method, throw=False))
    )
    results, seconds = draws(slope, A, method, count=6)
    entries = np.stack([jax.tree.leaves(result)[0].ravel() for result in results])
    variance = entries.var(axis=0, ddof=1).sum()
    norm = np.sum(entries.mean(axis=0) ** 2) - variance / len(entries)
    return {"seconds": seconds, "square": float(variance), "relative": float(variance / abs(norm))}


MEASURES = {"value": value, "gradient": gradient}


def measured_in(folder: Path, part: str) -> dict[str, dict[str, float]]:
    """A part's figures for the jaxspec in `folder`. The benchmarks are still these."""
    start = (
        f"import sys; sys.path.insert(0, {str(folder)!r}); import jaxspec; del sys.path[0]; "
        "from benchmarks.multilevel import main; main()"
    )
    command = [sys.executable, "-c", start, part, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare(part: str, folder: Path | None) -> None:
    old, gains = measured_in(folder, part) if folder else {}, []

    def rows() -> Iterator[list[Any]]:
        for name in CASES[part]:
            new, before = MEASURES[part](name), []
            if name in old:
                cost = old[name]["seconds"] * old[name]["square"]
                gains.append(cost / (new["seconds"] * new["square"]))
                before = [*old[name].values(), gains[-1]]
            yield [name, *new.values(), *before]

    last = "products" if part == "value" else "relative variance"
    columns = ["seconds", "squared error", last]
    more = [*(f"old {column}" for column in columns), "gain in time × error²"] if old else []
    print_table([f"{part} of log det, prepared", *columns, *more], rows())
    if answered := [gain for gain in gains if np.isfinite(gain)]:
        print(f"Geometric mean gain: {statistics.geometric_mean(answered):.3g}\n")


def modes(side: int, axes: int) -> np.ndarray:
    line = 2 - 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1))
    return sum(np.meshgrid(*[line] * axes, sparse=True))


def refinement() -> Iterator[list[Any]]:
    for side in (100, 316, 1000):
        A = js.as_operator(diffusion(side, 2, 1e-6))
        result = js.estimate(LOG, A, key=KEY, method=js.Chebyshev().prepare(LOG, A, key=KEY))
        error = float(result.value) / np.log(modes(side, 2) + 1e-6).sum() - 1
        yield [f"{side**2:,}", int(result.matvecs), int(result.degree), abs(error)]


def cube() -> Iterator[list[Any]]:
    """One unprepared call, with its set-up and compilation. Run it alone, for the memory."""
    matrix, spectrum = diffusion(100, 3, 0), modes(100, 3) + 1e-4
    start = time.perf_counter()
    A = js.as_operator(matrix)
    both = jax.value_and_grad(lambda s, A: js.logdet(A.shift(s), key=KEY, method=js.Chebyshev()))
    found = np.array(jax.jit(both)(1e-4, A))
    errors = abs(found / [np.log(spectrum).sum(), np.sum(1 / spectrum)] - 1)
    yield [time.perf_counter() - start, gigabytes(), *map(float, errors)]


def splu() -> Iterator[list[Any]]:
    """Ever larger cubes, until one takes a quarter of the minute that the 100³ grid is allowed."""
    side, seconds = 20, 0.0
    while seconds < 15:
        seconds = timed(factored_logdet, diffusion(side, 3, 1e-4))[1]
        yield [f"{side}³", seconds, gigabytes()]
        side += 10


def gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


TABLES = {
    "refinement": (
        ["rows of a square grid + 1e-6", "products", "degree", "relative error"],
        refinement,
    ),
    "cube": (["100³ + 1e-4: seconds", "GB", "relative error", "of the slope"], cube),
    "splu": (["cube", "seconds of splu", "GB"], splu),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*MEASURES, *TABLES])
    parser.add_argument("--old", type=Path, help="a folder that holds another version of jaxspec")
    parser.add_argument("--json", action="store_true", help="print one part's figures alone")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if options.json:
        (part,) = options.parts
        print(json.dumps({name: MEASURES[part](name) for name in CASES[part]}))
        return
    print_machine("pyamg")
    for part in options.parts or [*MEASURES, "refinement"]:
        if part in MEASURES:
            compare(part, options.old)
        else:
            print_table(TABLES[part][0], TABLES[part][1]())


if __name__ == "__main__":
    main()
