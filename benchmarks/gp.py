"""Gaussian processes against GPyTorch: python -m benchmarks.gp [EXPERIMENT ...].

The default experiments, million, sound and humidity, take ten minutes. The others are `gradient`
and `uci`, on the sets named by --sets, and `paper`. On two cores, `uci` takes hours for kin40k.
Times include compilation, so leave JAX's persistent cache off.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import sys
import time
import unittest.mock
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.spatial

import jaxspec as js
from benchmarks.harness import print_machine, print_table, timed
from jaxspec import datasets
from jaxspec.applications import gp
from jaxspec.applications.gp import objective

Row = tuple[Any, ...]
History = list[tuple[float, np.ndarray]]


def exact_loss(x: np.ndarray, y: np.ndarray, theta: Any) -> float:
    """−log p(y) / n for an RBF kernel on sorted whole x, by banded Cholesky in float64."""
    length, variance, noise = map(float, theta)
    band = np.zeros((min(int(8 * length) + 2, len(x)), len(x)))
    for lag, row in enumerate(band):
        row[: len(x) - lag] = variance * np.exp(
            -(((x[lag:] - x[: len(x) - lag]) / length) ** 2) / 2
        )
    band[0] += noise
    root = scipy.linalg.cholesky_banded(band, lower=True, check_finite=False)
    form = y @ scipy.linalg.cho_solve_banded((root, True), y, check_finite=False)
    return form / (2 * len(x)) + np.log(root[0]).mean() + np.log(2 * np.pi) / 2


def exact_optimum(x: np.ndarray, y: np.ndarray, near: Any, box: Any = None) -> float:
    """The least exact loss, from a start close to it. `box` limits the log parameters."""
    return scipy.optimize.minimize(
        lambda logs: exact_loss(x, y, np.exp(logs)),
        np.log(near),
        method="L-BFGS-B",
        bounds=box,
        tol=1e-7,
    ).fun


def parameters(model: Any) -> np.ndarray:
    """The length scales, the variance and the noise."""
    return np.hstack(jax.tree.leaves((model.kernel, model.noise))).astype(float)


def scores(posterior: gp.Posterior, x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """The posterior's predictions, `judged`."""
    variances = posterior.variance(x) + posterior.noise
    return judged(np.asarray(posterior.mean(x)), np.asarray(variances), y)


def judged(means: np.ndarray, variances: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Mean absolute error over that of the mean, test log-likelihood, and 95% coverage."""
    errors = means - y
    density = -np.mean(errors**2 / variances + np.log(2 * np.pi * variances)) / 2
    covered = np.mean(errors**2 < 1.96**2 * variances)
    return float(abs(errors).mean() / abs(y - y.mean()).mean()), float(density), float(covered)


def within(steps: Iterator[tuple[float, np.ndarray]], seconds: float, most: int = 10**6) -> History:
    """The steps up to the first that ends after `seconds`."""
    history = [next(steps)]
    while history[-1][0] < seconds and len(history) < most:
        history.append(next(steps))
    return history


def fit_history(kernel: Any, x: np.ndarray, y: np.ndarray, **options: Any) -> History:
    """Seconds and parameters for each model that `fit` holds on all the rows, and for its last."""
    history, start, moved = [], time.perf_counter(), objective.moved

    def spy(model: Any, step: Any) -> Any:
        if isinstance(step, np.ndarray) and len(model.residuals) == len(y):
            history.append((time.perf_counter() - start, parameters(model)))
        return moved(model, step)

    with unittest.mock.patch.object(objective, "moved", spy):
        last = parameters(gp.fit(kernel, x, y, key=jax.random.key(0), **options))
    return [*history, (time.perf_counter() - start, last)]


def series(data: datasets.Split, length: float, spacing: float, seconds: float) -> Iterator[Row]:
    """Both libraries from one start, scored by the exact loss and by one posterior's formulas."""
    from benchmarks import gpytorch_peer

    x, y, *test = data
    ours = fit_history(gp.RBF(length, y.var()), x, y, noise=0.1 * y.var(), grid=1, guess=False)
    best = exact_optimum(x, y, ours[-1][1])

    def rows(library: str, history: History, first: int, goal: float) -> Iterator[Row]:
        excesses = [exact_loss(x, y, theta) - best for _, theta in history]
        close = [step for step, excess in enumerate(excesses) if excess < goal][:1]
        # `fit` decides when it is done. The peer has no such rule, and gets its best step.
        end = {len(history) - 1: "end"} if history is ours else {np.argmin(excesses): "best"}
        labels = dict.fromkeys(close, f"first within {goal}") | end
        for step, label in labels.items():
            taken, (*kernel, noise) = history[step]
            scored = scores(gp.condition(gp.RBF(*kernel), x, y, noise, grid=1), *test)
            yield f"{library}, {label}", taken, first + step, excesses[step], *scored

    yield from rows("jaxspec", ours, 0, 5e-4)
    nodes = int(np.ptp(x) / spacing)
    peer = gpytorch_peer.interpolated_rbf(x[:, None] / length, y / y.std(), nodes)
    units = np.array([length, y.var(), y.var()])
    yield from rows("GPyTorch", [(t, units * theta) for t, theta in within(peer, seconds)], 1, 3e-3)


SERIES = "library", "seconds", "steps", "loss − optimum", "test error", "test log p", "95% covers"


def sound(options: argparse.Namespace) -> None:
    """Targets: within 5e-4 of the optimum, test error 0.19, and a tenth of GPyTorch's time."""
    print_table(SERIES, series(datasets.sound(), 30, 3, options.seconds or 150))


def centered_humidity() -> datasets.Split:
    """Humidity less its mean, with 300 random hours held out."""
    x, y = datasets.humidity()
    held = np.random.default_rng(0).permutation(len(x)) < 300
    y = y - y[~held].mean()
    return datasets.Split(x[~held], y[~held], x[held], y[held])


def humidity(options: argparse.Namespace) -> None:
    """Targets: within 5e-4 of the optimum in a tenth of GPyTorch's time, and calibrated."""
    print_table(SERIES, series(centered_humidity(), 10, 1.5, options.seconds or 150))


def _million() -> Row:
    random = np.random.default_rng(0)
    field = scipy.ndimage.gaussian_filter(random.normal(size=(1000, 1000)), 8 / 2**0.5, mode="wrap")
    field = (field / field.std()).ravel()
    x, y = np.indices((1000, 1000)).reshape(2, -1).T, field + 0.1 * random.normal(size=10**6)
    posterior, seconds = timed(lambda: gp.fit(gp.RBF(), x, y, grid=1, key=jax.random.key(0)))
    error = float(np.std(posterior.mean(x) - field))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return seconds, len(posterior.losses) - 1, gigabytes, *parameters(posterior), error


def million(_: argparse.Namespace) -> None:
    """Target: a 1,000 × 1,000 grid in under 4 GB. The truth is length 8, variance 1, noise 0.01."""
    header = "seconds", "steps", "peak GB", "length", "variance", "noise", "error of the mean"
    # A process of its own, for the peak memory.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print_table(header, [pool.submit(_million).result()])


def standardized(name: str) -> datasets.Split:
    """A UCI set in units of its training rows."""
    x, y, x_test, y_test = datasets.uci(name)
    center, spread = x.mean(axis=0), np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    x, x_test = ((each - center) / spread for each in (x, x_test))
    return datasets.Split(x, (y - y.mean()) / y.std(), x_test, (y_test - y.mean()) / y.std())


def exact_matern(x: np.ndarray, y: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The loss per point and its gradient in log θ, by dense Cholesky in float64."""
    length, variance, noise = theta
    scaled = 3**0.5 / length * scipy.spatial.distance.cdist(x, x)
    matrix = variance * (1 + scaled) * np.exp(-scaled)
    matrix[np.diag_indices(len(x))] += noise
    root = scipy.linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False)
    weights, logdet = scipy.linalg.cho_solve((root, False), y), 2 * np.log(np.diag(root)).sum()
    upper = scipy.linalg.lapack.dpotri(root, overwrite_c=True)[0]
    change = variance * scaled**2 * np.exp(-scaled)
    in_length = 2 * np.vdot(upper.T, change) - weights @ change @ weights
    in_noise = noise * (np.trace(upper) - weights @ weights)
    loss = y @ weights + logdet + len(x) * np.log(2 * np.pi)
    return np.array([loss, in_length, len(x) - y @ weights - in_noise, in_noise]) / (2 * len(x))


def gradient(options: argparse.Namespace) -> None:
    """Target: the mean of 8 draws is the exact value, within a few standard errors."""
    theta = np.array([3, 0.5, 0.01])

    @jax.jit
    @jax.value_and_grad
    def draw(logs: jax.Array, x: jax.Array, y: jax.Array, key: jax.Array) -> jax.Array:
        length, variance, noise = jnp.exp(logs)
        return -gp.log_likelihood(
            gp.Matern(1.5, length, variance), x, y, noise, key=key, method=js.Chebyshev()
        ) / len(y)

    def rows(name: str) -> Iterator[Row]:
        x, y = (each[: options.points or 10_000] for each in standardized(name)[:2])
        runs = [timed(draw, np.log(theta), x, y, jax.random.key(seed)) for seed in range(8)]
        draws = np.array([np.append(*result) for result, _ in runs], float)
        errors = draws.std(axis=0, ddof=1) / len(draws) ** 0.5
        labels = "loss", "∂ log length", "∂ log variance", "∂ log noise"
        columns = labels, exact_matern(x, y, theta), draws.mean(axis=0), errors
        for label, exact, mean, error in zip(*columns, strict=True):
            yield (
                name,
                label,
                f"{exact:.5f}",
                f"{mean:.5f}",
                error,
                (mean - exact) / error,
                runs[-1][1],
            )

    header = "set", "quantity", "exact", "mean", "standard error", "z", "seconds a draw"
    print_table(header, (row for name in options.sets for row in rows(name)))


def exact_scores(data: datasets.Split, theta: np.ndarray) -> tuple[float, float, float]:
    """The predictions of a Matérn-3/2 kernel with ARD, by dense Cholesky in float64, `judged`."""
    (x, y, x_test, y_test), (*lengths, variance, noise) = data, theta.astype(float)

    def covariance(rows: np.ndarray) -> np.ndarray:
        matrix = scipy.spatial.distance.cdist(3**0.5 * rows / lengths, 3**0.5 * x / lengths)
        for row in matrix:
            row[:] = variance * (1 + row) * np.exp(-row)
        return matrix.T

    matrix = covariance(x)
    matrix[np.diag_indices(len(x))] += noise
    root = scipy.linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
    right = np.column_stack([y, covariance(x_test)])
    white = scipy.linalg.solve_triangular(root, right, lower=True, check_finite=False)
    variances = variance + noise - np.sum(white[:, 1:] ** 2, axis=0)
    return judged(white[:, 0] @ white[:, 1:], variances, y_test)


def uci(options: argparse.Namespace) -> None:
    """Targets: GPyTorch's test log-likelihood after 100 steps in a third of its time, or better."""
    from benchmarks import gpytorch_peer

    def rows(name: str) -> Iterator[Row]:
        x, y, *test = standardized(name)
        x, y = x[: options.points], y[: options.points]

        def row(label: str, steps: int, seconds: float, theta: np.ndarray) -> Row:
            print(name, label, steps, seconds, theta.tolist(), file=sys.stderr)
            return name, label, seconds, steps, *exact_scores(datasets.Split(x, y, *test), theta)

        ours = fit_history(gp.Matern(1.5, np.ones(x.shape[1])), x, y)
        yield row("jaxspec", len(ours) - 1, *ours[-1])
        peer = within(gpytorch_peer.matern(x, y, options.stock), options.seconds or np.inf, 100)
        yield row("GPyTorch", len(peer), *peer[-1])
        early = [step for step in ours if step[0] <= peer[-1][0] / 3]
        if 0 < len(early) < len(ours):
            yield row("jaxspec, within a third", len(early) - 1, *early[-1])

    header = "set", "library", "seconds", "steps", "test error", "test log p", "95% covers"
    print_table(header, (row for name in options.sets for row in rows(name)))


BOX = np.log([[1, 60], [0.01, 5], [0.003, 2]])


def descend(x: np.ndarray, y: np.ndarray, starts: np.ndarray, name: str, products: int) -> Any:
    """Projected SGD from each start, with one plain probe a step and no preconditioner."""
    probes = js.probes.Rademacher(1)
    laws = {"unbiased": js.degree.Optimal, "Fixed": js.degree.Fixed}

    def loss(logs: jax.Array, key: jax.Array) -> jax.Array:
        length, variance, noise = jnp.exp(logs)
        K = gp.covariance(gp.RBF(length, variance), x, noise, grid=1)
        method: Any = js.Lanczos(probes, products)
        if name in laws:
            bounds = jax.lax.stop_gradient((0.99 * noise, K.bounds().upper))
            method = js.Chebyshev(probes, laws[name](2 * products), bounds, max_degree=2048)
        weights = js.solve(jax.lax.stop_gradient(K), y, 1e-3, method=js.Chebyshev())
        return (weights @ (2 * y - K @ weights) + js.logdet(K, key=key, method=method)) / (
            2 * len(y)
        )

    optimizer = optax.chain(
        optax.clip_by_global_norm(0.5),
        optax.sgd(optax.cosine_decay_schedule(0.5, 150)),
        js.optim.project(lambda logs: jnp.clip(logs, *BOX.T)),
    )
    return [
        js.minimize(loss, jnp.log(start), optimizer, key=jax.random.key(seed), steps=150).params
        for seed, start in enumerate(starts)
    ]


def paper(options: argparse.Namespace) -> None:
    """The paper's claim: at equal products, biased estimators stall at a worse exact loss."""
    starts = np.exp(
        np.random.default_rng(0).uniform(*np.log([[3, 0.3, 0.03], [30, 3, 0.5]]), (8, 3))
    )

    def rows(label: str, data: datasets.Split) -> Iterator[Row]:
        x, y = (each[: options.points] for each in data[:2])
        y = y / y.std()
        best = exact_optimum(x, y, [8, 1, 0.03], BOX)
        for name in ("unbiased", "Fixed", "Lanczos"):
            ends = np.exp(descend(x, y, starts, name, options.products))
            excesses = [exact_loss(x, y, end) - best for end in ends]
            yield label, name, options.products, *np.quantile(excesses, [0, 0.5, 1])

    header = "data", "estimator", "products a probe", "least excess loss", "median", "most"
    sets = {"sound": datasets.sound(), "humidity": centered_humidity()}
    print_table(header, (row for item in sets.items() for row in rows(*item)))


def main() -> None:
    """Run the experiments named on the command line."""
    known = {run.__name__: run for run in (million, sound, humidity, gradient, uci, paper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", help=", ".join(known))
    parser.add_argument("--sets", nargs="+", default=["pol", "elevators", "kin40k"])
    parser.add_argument("--points", type=int, help="training rows for gradient, uci and paper")
    parser.add_argument("--seconds", type=float, help="GPyTorch's time for each data set")
    parser.add_argument("--stock", action="store_true", help="GPyTorch's own kernel, in uci")
    parser.add_argument("--products", type=int, default=15, help="for each probe, in paper")
    options = parser.parse_args()
    if unknown := set(options.experiments) - set(known):
        parser.error(f"no experiment is named {', '.join(unknown)}")
    print_machine("gpytorch")
    for name in options.experiments or list(known)[:3]:
        print(f"## {name}\n\n{known[name].__doc__}\n")
        known[name](options)


if __name__ == "__main__":
    main()
