"""Ratings for the completion benchmarks: sources, biases and the error."""

from typing import NamedTuple

import numpy as np

from jaxspec import datasets
from jaxspec.datasets import Ratings

SOURCES = '"100k", "1m", "generated" (the shape of MovieLens 10M) or the path of ratings.dat'


class Biases(NamedTuple):
    """The baseline prediction users[u] + items[i], mean included."""

    users: np.ndarray
    items: np.ndarray

    def at(self, ratings: Ratings) -> np.ndarray:
        return self.users[ratings.users] + self.items[ratings.items]


def load(source: str) -> tuple[Ratings, Ratings]:
    """Training and test ratings."""
    return generated() if source == "generated" else datasets.movielens(source)


def generated() -> tuple[Ratings, Ratings]:
    """About ten million whole stars from biases, 20 factors and noise, with skewed popularity."""
    generator, sizes, rank = np.random.default_rng(0), (71_567, 10_677), 20
    popularity = [generator.lognormal(0, skew, n) for skew, n in zip((1, 1.5), sizes, strict=True)]
    draws = [generator.choice(len(p), 11_500_000, p=p / p.sum()) for p in popularity]
    pairs = generator.permutation(np.unique(np.ravel_multi_index(draws, sizes)))[:10_000_000]
    users, items = (index.astype(np.int32) for index in np.unravel_index(pairs, sizes))

    def draw(side: int) -> np.ndarray:
        return generator.standard_normal(sizes[side], np.float32)[(users, items)[side]]

    stars = 3.5 + 0.4 * (draw(0) + draw(1)) + 0.7 * generator.standard_normal(len(users))
    for factor in range(rank):
        stars += 0.35 / (1 + factor) ** 0.7 * draw(0) * draw(1)
    table, cut = (users, items, stars.round().clip(1, 5).astype(np.float32)), len(users) // 10
    return Ratings(*(x[cut:] for x in table)), Ratings(*(x[:cut] for x in table))


def fit_biases(train: Ratings, test: Ratings, ridge: float = 5.0) -> Biases:
    """Ridge regression by alternation. `test` only says how many ids there are."""
    sizes = [1 + max(train[side].max(), test[side].max()) for side in (0, 1)]
    counts = [np.bincount(train[side], minlength=sizes[side]) + ridge for side in (0, 1)]
    mean, biases = train.ratings.mean(dtype=float), [np.zeros(size) for size in sizes]
    for side in (1, 0) * 5:
        rest = train.ratings - mean - biases[1 - side][train[1 - side]]
        biases[side] = np.bincount(train[side], rest, sizes[side]) / counts[side]
    return Biases((biases[0] + mean).astype(np.float32), biases[1].astype(np.float32))


def rmse(predictions: np.ndarray, test: Ratings) -> float:
    """The root mean square error, with predictions clipped to the range of the stars."""
    clipped = np.clip(predictions, test.ratings.min(), test.ratings.max())
    return float(np.sqrt(np.mean((clipped - test.ratings) ** 2, dtype=float)))
