"""`completion.fit` against softImpute: python -m benchmarks.completion [SOURCE].

softImpute is given every advantage: its penalty and rank are tuned beforehand, and it stops as soon
as the test error is good enough. The time of `fit` includes compilation and the choice of penalty.
"""

import argparse
import time
from collections.abc import Iterator

import jax
import numpy as np
import scipy.sparse

from benchmarks import ratings
from benchmarks.harness import print_machine, print_table, timed
from jaxspec.applications import completion
from jaxspec.datasets import Ratings

PENALTY, RANK, MOST_SECONDS = 20.0, 80, 25.0
# Test errors on MovieLens 1M: that of softImpute, and the target for `fit`.
PEER_ERROR, TARGET_ERROR = 0.8604, 0.858


def soft_impute(residuals: scipy.sparse.csr_array, accelerate: bool) -> Iterator[tuple]:
    """Factors (L, V) of each iterate L Vᵀ, with one warm subspace iteration a step.

    Mazumder, Hastie and Tibshirani (2010); with Nesterov's momentum, Yao and Kwok (2015).
    """
    rows, columns = residuals.shape
    start = np.random.default_rng(0).standard_normal((columns, RANK), np.float32)
    current = previous = np.zeros((rows, RANK), np.float32), start
    blocks = [(first, residuals[first : first + 256].tocoo()) for first in range(0, rows, 256)]
    places = [(first, block.row * columns + block.col) for first, block in blocks]
    errors = residuals.copy()
    for step in range(10_000):
        left, right = current
        if accelerate:
            momentum = step / (step + 3)
            left = np.hstack([(1 + momentum) * left, -momentum * previous[0]])
            right = np.hstack([right, previous[1]])
        # Dense blocks that stay in cache are faster than gathering a pair of rows for each rating.
        fitted = [(left[first : first + 256] @ right.T).take(at) for first, at in places]
        errors.data = residuals.data - np.concatenate(fitted)
        image = errors @ current[1] + left @ (right.T @ current[1])
        basis = image @ _singular(image)[1]
        projected = errors.T @ basis + right @ (left.T @ basis)
        values, whitening = _singular(projected)
        shrunk = whitening * values * np.maximum(values - PENALTY, 0)
        previous, current = current, (basis @ shrunk, projected @ whitening)
        yield current


def _singular(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """σ and V / σ of a tall block, from its Gram matrix, which is faster than QR."""
    squares, vectors = np.linalg.eigh((block.T @ block).astype(float))
    return np.sqrt(squares).astype(np.float32), (vectors / np.sqrt(squares)).astype(np.float32)


def run_peer(train: Ratings, test: Ratings, accelerate: bool) -> tuple[float, float, int]:
    """The least test error, and the seconds and steps to it or to `PEER_ERROR`."""
    start = time.perf_counter()
    biases = ratings.fit_biases(train, test)
    entries = train.ratings - biases.at(train), (train.users, train.items)
    residuals = scipy.sparse.csr_array(entries, (len(biases.users), len(biases.items)))
    history, seconds = [], 0.0
    for step, (left, right) in enumerate(soft_impute(residuals, accelerate), 1):
        seconds += time.perf_counter() - start
        products = np.einsum("ik,ik->i", left[test.users], right[test.items])
        history.append((ratings.rmse(biases.at(test) + products, test), seconds, step))
        if history[-1][0] <= PEER_ERROR or seconds > MOST_SECONDS:
            break
        start = time.perf_counter()
    return min(history)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="1m", help=ratings.SOURCES)
    source = parser.parse_args().source
    train, test = ratings.load(source)
    print_machine("numpy", "scipy")

    def run_fit(name: str, seed: int, penalty: float | None = None) -> tuple:
        model, seconds = timed(
            lambda: completion.fit(*train, key=jax.random.key(seed), penalty=penalty)
        )
        error = ratings.rmse(model.predict(test.users, test.items), test)
        return name, model.penalty, f"{error:.4f}", seconds

    first = run_fit("`fit`, first call", 0)
    rows = [first, run_fit("`fit`, compiled, another key", 1)]
    rows.append(
        run_fit("`fit`, compiled, penalty given", 2, PENALTY if source == "1m" else first[1])
    )
    baseline = ratings.rmse(ratings.fit_biases(train, test).at(test), test)
    rows.append(("biases alone", "", f"{baseline:.4f}", ""))
    targets = [("test RMSE of `fit`", f"≤ {TARGET_ERROR}", first[2])]
    # The peer's settings, and the targets, belong to MovieLens 1M.
    peers = {"softImpute": False, "accelerated softImpute": True} if source == "1m" else {}
    for name, accelerate in peers.items():
        error, seconds, steps = run_peer(train, test, accelerate)
        rows.append((f"{name}, {steps} steps", PENALTY, f"{error:.4f}", seconds))
        targets.append((f"time of the first call / {name}", "≤ 0.5", first[3] / seconds))
    print_table(["method", "penalty", "test RMSE", "seconds"], rows)
    if peers:
        print_table(["figure", "target", "measured"], targets)


if __name__ == "__main__":
    main()
