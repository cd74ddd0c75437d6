"""The experiment of Han, Avron and Shin (2018): python -m benchmarks.paper_completion FOLDER.

Minimizes λ tr (XXᵀ + εI)^½ + ½ Σ_observed (X_ij − R_ij)² over a dense X, where R is the ratings
less their biases, and X plus the biases is projected onto [0, 5]. The target is the objective after
20 steps of accelerated exact gradient descent, and every method gets the time that those take. Each
first tries the same four settings for a quarter of that time, and keeps the best. The clock leaves
out compilation, tuning and the exact evaluations for the plots.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.stats
from jax import Array
from matplotlib.figure import Figure

import jaxspec as js
from benchmarks import ratings
from benchmarks.harness import print_machine, print_table, timed
from jaxspec.datasets import Ratings

# The step size, in units of 1/(1 + λ/√ε), and the momentum, in units of Nesterov's t/(t + 3).
SETTINGS = ((1.0, 1.0), (1.0, 0.0), (1 / 4, 0.0), (1 / 16, 0.0))
MAX_DEGREE = 1024
# The arrays of X's size that SVRG holds at its peak.
DENSE_COPIES = 14


class Problem(NamedTuple):
    """X has a row for each item and a column for each user."""

    train: Ratings
    biases: ratings.Biases
    penalty: Array
    smoothing: Array

    def objective(self, X: Array, method: Any, key: Array | None = None) -> Array:
        norm = js.nuclear_norm(X, smoothing=self.smoothing, key=key, method=method, throw=False)
        errors = self.predict(X, self.train) - self.train.ratings
        return self.penalty * norm + jnp.sum(errors**2) / 2

    def predict(self, X: Array, pairs: Ratings) -> Array:
        return X[pairs.items, pairs.users] + self.biases.at(pairs)

    def project(self, X: Array) -> Array:
        baseline = self.biases.items[:, None] + self.biases.users[None, :]
        return optax.projections.projection_box(X, -baseline, 5 - baseline)

    def gram(self, X: Array) -> js.operators.AbstractOperator:
        """The operator whose square root `nuclear_norm` sums."""
        return js.operators.Gram(X if len(X) >= X.shape[1] else X.T).shift(self.smoothing)


class Contender(NamedTuple):
    """A method, how it follows X from step to step, and SVRG's period, or 0 for no SVRG."""

    method: Any
    follow: Callable[[Any, Problem, Array, Array], Any]
    period: int = 0
    warm_up: int = 0
    """Steps before SVRG's first anchor."""


class Point(NamedTuple):
    seconds: float
    steps: int
    objective: float
    error: float


def unchanged(method: Any, problem: Problem, X: Array, key: Array) -> Any:
    return method


def widened(method: js.Chebyshev, problem: Problem, X: Array, key: Array) -> js.Chebyshev:
    """Bounds that hold every iterate so far, so that SVRG's two draws share their series."""
    upper = js.bounds(problem.gram(X), key=key, throw=False, method=js.Chebyshev()).upper
    return eqx.tree_at(lambda m: m.bounds[1], method, replace_fn=lambda b: jnp.maximum(b, upper))


def refined(method: js.Subspace, problem: Problem, X: Array, key: Array) -> js.Subspace:
    return method.prepare(jnp.sqrt, problem.gram(X), key=key)


def contenders(problem: Problem, options: argparse.Namespace) -> dict[str, Contender]:
    def chebyshev(law: js.degree.AbstractLaw, period: int = 0) -> Contender:
        bounds = problem.smoothing, 2 * problem.smoothing
        probes = js.probes.Rademacher(options.probes)
        return Contender(js.Chebyshev(probes, law, bounds, max_degree=MAX_DEGREE), widened, period)

    def tabulated(law: Any) -> js.degree.Custom:
        return js.degree.Custom(law.sf(np.arange(MAX_DEGREE) - 1))

    mean, rows = options.degree, min(map(len, problem.biases))
    subspace = js.Subspace(min(options.rank, rows // 8), iterations=1)
    subspace = subspace.prepare(jnp.sqrt, np.eye(rows, dtype="float32"), key=jax.random.key(1))
    return {
        "GD": Contender(js.Exact(), unchanged),
        "SGD-DET": chebyshev(js.degree.Fixed(mean)),
        "SGD": chebyshev(js.degree.Optimal(mean)),
        "SVRG": chebyshev(js.degree.Optimal(mean), period=10),
        "SGD-Poisson": chebyshev(tabulated(scipy.stats.poisson(mean))),
        "SGD-NegBin": chebyshev(tabulated(scipy.stats.nbinom(5, 5 / (5 + mean)))),
        "Subspace": Contender(subspace, refined),
        # The surrogate's bias matters only near the end, and each anchor costs a step of GD.
        "Subspace-SVRG": Contender(subspace, refined, period=4, warm_up=17),
    }


def optimizer(problem: Problem, period: int, setting: Array) -> Any:
    rate = setting[0] / (1 + problem.penalty / jnp.sqrt(problem.smoothing))
    return optax.chain(
        js.optim.svrg(period, check=False) if period else optax.identity(),
        optax.sgd(rate, momentum=setting[1], nesterov=True),
        js.optim.project(problem.project),
    )


@eqx.filter_jit(donate="all-except-first")
def step(given: tuple, X: Array, state: Any) -> tuple[Array, Any, Any]:
    problem, (method, follow, period, _), setting, key = given
    follow_key, key = jax.random.split(key)
    method = follow(method, problem, X, follow_key)
    sample_grad = jax.jit(jax.grad(lambda X: problem.objective(X, method, key)))
    full_grad = jax.grad(lambda X: problem.objective(X, js.Exact()))
    updates, state = optimizer(problem, period, setting).update(
        sample_grad(X), state, X, sample_grad=sample_grad, full_grad=full_grad
    )
    return optax.apply_updates(X, updates), state, method


def iterates(problem: Problem, contender: Contender, setting: tuple) -> Iterator[tuple]:
    """The seconds so far, the steps and X, from X = 0."""
    (rate, momentum), seconds = setting, 0.0
    X = jnp.zeros((len(problem.biases.items), len(problem.biases.users)), jnp.float32)
    state = optimizer(problem, 0, jnp.zeros(2)).init(X)
    for steps in range(1, 10**6):
        now = np.array([rate, momentum * steps / (steps + 3)], np.float32)
        period = contender.period if steps > contender.warm_up else 0
        if period and steps == contender.warm_up + 1:
            state = js.optim.svrg(period).init(X), *state[1:]
        given = problem, contender._replace(period=period, warm_up=0), now, jax.random.key(steps)
        (X, state, method), elapsed = timed(step, given, X, state)
        contender, seconds = contender._replace(method=method), seconds + elapsed
        yield seconds, steps, X


@jax.jit
def evaluate(problem: Problem, X: Array, test: Ratings) -> tuple[Array, Array]:
    return problem.objective(X, js.Exact()), problem.predict(X, test)


def record(run: Iterator, score: Callable, limit: tuple[float, float], gap: float) -> list[Point]:
    """Points at times that grow by `gap` (1: only the last), to a `limit` on seconds and steps."""
    points, due = [], limit[0] / gap**9 if limit[0] < math.inf else 0.0
    for seconds, steps, X in run:
        last = seconds >= limit[0] or steps >= limit[1] or not jnp.isfinite(X[0, 0])
        if last or (seconds >= due and gap > 1):
            points.append(Point(seconds, steps, *score(X)))
            due = seconds * gap
        if last:
            break
    return points


def race(problem: Problem, test: Ratings, options: argparse.Namespace) -> Iterator[tuple]:
    """The name, the best setting and the curve of each method, GD first."""

    def score(X: Array) -> tuple[float, float]:
        objective, predictions = evaluate(problem, X, test)
        return float(np.nan_to_num(objective, nan=np.inf)), ratings.rmse(predictions, test)

    field, limit = contenders(problem, options), (math.inf, options.steps)
    for name in dict.fromkeys(["GD", *(options.methods or field)]):
        # Compile both phases before the clock starts.
        for warm_up in {0, field[name].warm_up}:
            next(iterates(problem, field[name]._replace(warm_up=warm_up), SETTINGS[0]))
        usual = SETTINGS[-1 if isinstance(field[name].method, js.Chebyshev) else 0]
        trials, short = {usual: math.inf}, (limit[0] / 4, limit[1] / 4)
        for setting in () if options.untuned else SETTINGS:
            run = iterates(problem, field[name], setting)
            trials[setting] = record(run, score, short, 1)[-1].objective
        for best in sorted(trials, key=trials.get):
            curve = record(iterates(problem, field[name], best), score, limit, 1.3)
            # A step that is too long may diverge only after the trial. The next best then runs.
            if curve[-1].objective <= trials[best]:
                break
        if name == "GD":
            limit = min(curve[-1].seconds, options.seconds), math.inf
        yield name, best, curve


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = zip(figure.subplots(1, 2), (2, 3), ("objective", "test RMSE"), strict=True)
    for axes, column, label in panels:
        tables = {name: np.array(curve) for name, curve in curves.items()}
        for name, table in tables.items():
            axes.plot(table[:, 0], table[:, column], ".-", label=name)
        values = np.concatenate([table[:, column] for table in tables.values()])
        # The range shows where every method starts, and cuts off those that diverge.
        low, high = np.nanmin(values), np.nanmax([table[0, column] for table in tables.values()])
        axes.set(xlabel="seconds", ylabel=label, ylim=(1.05 * low - 0.05 * high, 2 * high - low))
    axes.legend()
    figure.savefig(path, dpi=150)


def fitting(sets: tuple[Ratings, Ratings], gigabytes: float) -> tuple[Ratings, Ratings]:
    """The ratings, or those among as many of the busiest users and items as memory allows."""
    ids = [np.concatenate([part[side] for part in sets]) for side in (0, 1)]
    counts = [np.bincount(side) for side in ids]
    room = gigabytes * 1e9 / (4 * DENSE_COPIES)
    if math.prod(map(len, counts)) <= room:
        return sets
    sizes = np.array([np.count_nonzero(count) for count in counts])
    sizes = (sizes * min(1, math.sqrt(room / sizes.prod()))).astype(int)
    ranks = [np.argsort(np.argsort(-count, kind="stable")).astype(np.int32) for count in counts]

    def cut(part: Ratings) -> Ratings:
        users, items = ranks[0][part.users], ranks[1][part.items]
        kept = (users < sizes[0]) & (items < sizes[1])
        return Ratings(users[kept], items[kept], part.ratings[kept])

    return cut(sets[0]), cut(sets[1])


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the plots go")
    parser.add_argument("--data", default="100k", help=ratings.SOURCES)
    parser.add_argument("--memory", type=float, default=6, help="GB; larger data is cut to fit")
    parser.add_argument("--penalty", type=float, help="λ: 14 for 100k, and otherwise 20")
    parser.add_argument("--smoothing", type=float, default=25, help="ε")
    parser.add_argument("--degree", type=int, default=15, help="the mean degree")
    parser.add_argument("--probes", type=int, default=100)
    parser.add_argument("--rank", type=int, default=256, help="of Subspace; at most rows / 8")
    parser.add_argument("--steps", type=int, default=20, help="of GD, which set the target")
    parser.add_argument("--seconds", type=float, default=math.inf, help="a cap for the others")
    parser.add_argument("--methods", nargs="+", help="those to run beside GD; by default all")
    parser.add_argument("--untuned", action="store_true", help="use the settings that won on 1m")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    options.folder.mkdir(parents=True, exist_ok=True)
    train, test = fitting(ratings.load(options.data), options.memory)
    biases = ratings.fit_biases(train, test)
    penalty = options.penalty or (14 if options.data == "100k" else 20)
    weights = jnp.float32(penalty), jnp.float32(options.smoothing)
    problem = jax.device_put(Problem(train, biases, *weights))
    print_machine("optax")
    print(f"{len(biases.items):,} × {len(biases.users):,}, {len(train.ratings):,} ratings\n")
    curves: dict[str, list[Point]] = {}

    def rows() -> Iterator[tuple]:
        for name, (rate, momentum), curve in race(problem, test, options):
            curves[name] = curve
            end, target = curve[-1], curves["GD"][-1]
            reached = [point.seconds for point in curve if point.objective <= target.objective]
            speedup = target.seconds / reached[0] if reached else "not reached"
            figures = f"{end.objective:,.0f}", f"{end.error:.4f}"
            yield name, rate, momentum, end.steps, end.seconds, *figures, speedup

    header = ["method", "step", "momentum", "steps", "seconds", "objective", "test RMSE"]
    print_table([*header, "times sooner than GD (target on 1M: 2, aim 6)"], rows())
    laws = ("SGD-Poisson", "SGD-NegBin")
    plot({n: c for n, c in curves.items() if n not in laws}, options.folder / "methods.png")
    plot(
        {n: c for n, c in curves.items() if n in ("GD", "SGD", *laws)}, options.folder / "laws.png"
    )


if __name__ == "__main__":
    main()
