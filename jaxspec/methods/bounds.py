"""An interval that holds the spectrum: proved by structure, or certified by Lanczos.

Ritz values lie inside the spectrum, so they bound nothing. But Lanczos from a unit vector u yields
the orthonormal polynomials p_j of u's spectral measure, and that measure has mass at most
1 / Σ p_j(t)² beyond any t outside the Ritz values. A Gaussian u overlaps a given eigenvector by
less than δ with probability δ √(2n/π). So where Σ p_j(t)² ≥ 1/δ², t is a bound except with that
probability (after van Dorsselaer, Hochstenbach and van der Vorst, 2000).

The outermost bound from k independent vectors fails only if all k do. So δ can be far larger, and
eight vectors need well under half the steps of one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec.arrays import inner
from jaxspec.methods.passenger import Passenger, shared_product
from jaxspec.operators import AbstractOperator, Interval

FAILURE_PROBABILITY = 1e-4

_FIRST_STEPS = 8
# A large dense product takes this many columns for about the time of one.
_STARTS, _ROWS_FOR_STARTS = 8, 1000
_SECTIONS, _ROUNDS = 32, 6
RESOLUTION = 16 / _SECTIONS**_ROUNDS
"""How finely the ends are located, relative to the largest eigenvalue."""


class Search(NamedTuple):
    """What Lanczos has found after `steps` products."""

    certified: Interval
    """Holds the spectrum, except with `FAILURE_PROBABILITY`."""
    hull: Interval
    """The extreme Ritz values, which the spectrum reaches."""
    steps: Array
    matvecs: Array
    diagonal: Array
    off_diagonal: Array
    """The first start vector's tridiagonal matrix, padded with zeros."""
    passenger: Passenger | None


def search(
    operator: AbstractOperator,
    key: Array,
    scale: Array,
    limit: int,
    enough: Callable[[Search], Array],
    skip: Array,
    passenger: Passenger | None = None,
) -> Search:
    """Run Lanczos until it has found `enough`, for at most `limit` steps; for none if `skip`.

    `scale` is a typical eigenvalue, which keeps squared norms in range.
    """
    rows, real = operator.shape[0], operator.real_dtype
    floor = jnp.finfo(real).eps ** 2
    width = _STARTS if operator.is_dense and rows >= _ROWS_FOR_STARTS else 1
    overlap = (FAILURE_PROBABILITY / 2) ** (1 / width) / math.sqrt(2 * rows / math.pi)

    def step(index: Array, state: tuple) -> tuple:
        previous, current, beta, diagonals, off_diagonals, passenger = state
        image, passenger = shared_product(operator, current, passenger)
        image = image / scale - beta * previous
        alpha = inner(current, image)
        image = image - alpha[None, :] * current
        beta = jnp.sqrt(inner(image, image))[None, :]
        # At a breakdown, any unit vector starts a block whose Ritz values are as true as before.
        following = jnp.where(beta > floor, image / jnp.maximum(beta, floor), current)
        beta = jnp.maximum(beta, floor)
        entries = diagonals.at[:, index].set(alpha), off_diagonals.at[:, index].set(beta[0])
        return current, following, beta, *entries, passenger

    def extend(state: tuple) -> tuple:
        _, found, lanczos = state
        more = jnp.maximum(_FIRST_STEPS if width == 1 else _FIRST_STEPS // 2, found.steps // 6)
        steps = jnp.minimum(found.steps + more, limit)
        lanczos = lax.fori_loop(found.steps, steps, step, lanczos)
        *_, beta, diagonals, off_diagonals, passenger = lanczos
        each = jax.vmap(lambda a, b: _ends(a, b, steps, overlap))(diagonals, off_diagonals)
        ends = scale * each.max(axis=0)
        certified, hull = Interval(-ends[0], ends[1]), Interval(-ends[2], ends[3])
        first = scale * diagonals[0], scale * off_diagonals[0]
        found = Search(certified, hull, steps, steps * width, *first, passenger)
        return enough(found) | (steps >= limit) | jnp.isnan(beta).any(), found, lanczos

    def run(nothing: Search) -> Search:
        start = jax.random.normal(key, (rows, width), operator.dtype)
        start /= jnp.sqrt(inner(start, start))[None, :]
        zeros = jnp.zeros((width, limit), real)
        lanczos = (jnp.zeros_like(start), start, zeros[:, :1].T, zeros, zeros, passenger)
        return lax.while_loop(lambda state: ~state[0], extend, (skip, nothing, lanczos))[1]

    return lax.cond(skip, lambda nothing: nothing, run, unsearched(real, limit, passenger))


def unsearched(dtype: np.dtype, limit: int, passenger: Passenger | None) -> Search:
    """The state before the first step."""
    zeros, infinity = jnp.zeros(limit, dtype), jnp.asarray(jnp.inf, dtype)
    anywhere = Interval(-infinity, infinity)
    return Search(anywhere, anywhere, jnp.int32(0), jnp.int32(0), zeros, zeros, passenger)


def _ends(diagonal: Array, off_diagonal: Array, steps: Array, overlap: float) -> Array:
    """The certified upper ends for −A and A, and then their largest Ritz values.

    Each is the point past which a condition on p_j(t) holds, and all four are narrowed together.
    """
    dtype = diagonal.dtype
    signs = jnp.array([[-1], [1], [-1], [1]], dtype)
    needed = jnp.array([[overlap**-2], [overlap**-2], [0], [0]], dtype)
    grid = jnp.arange(1, _SECTIONS + 1, dtype=dtype)[None, :]

    def beyond(points: Array) -> Array:
        def step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            quotient, square, total = state
            # Sturm's test: t exceeds every Ritz value if each p_j(t) / p_{j−1}(t) is positive.
            ratio = (points - signs * diagonal[index] - quotient) / off_diagonal[index]
            square = jnp.minimum(square * jnp.minimum(ratio, 1e9) ** 2, 1e19 + needed)
            total = jnp.where(ratio > 0, total + square, -jnp.inf)
            return off_diagonal[index] / ratio, square, total

        ones = jnp.ones_like(points)
        return lax.fori_loop(0, steps, step, (0 * ones, ones, ones))[2] >= needed

    def narrow(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, width = bracket
        width = width / _SECTIONS
        misses = jnp.sum(~beyond(low + width * grid), axis=1, keepdims=True, dtype=dtype)
        return low + width * misses, width

    size = jnp.max(abs(diagonal) + 2 * off_diagonal)
    low, width = lax.fori_loop(0, _ROUNDS, narrow, (jnp.full((4, 1), -size), 4 * size))
    return jnp.where(low < 2.9 * size, low + width * (needed > 0), jnp.inf)[:, 0]


def quadrature(found: Search, nodes: int) -> tuple[Array, Array]:
    """Gauss's nodes and weights for the start vector's spectral measure, from the first steps."""
    index = jnp.arange(min(nodes, len(found.diagonal)))
    diagonal = jnp.where(index < found.steps, found.diagonal[index], found.diagonal[0])
    below = jnp.diag(jnp.where(index[1:] < found.steps, found.off_diagonal[index[:-1]], 0), -1)
    points, vectors = jnp.linalg.eigh(jnp.diag(diagonal) + below + below.T)
    return points, vectors[0] ** 2
