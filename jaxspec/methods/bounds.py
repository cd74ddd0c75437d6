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

from jaxspec._jax.control_flow import cond, while_loop
from jaxspec._jax.fusion import stored
from jaxspec._jax.staging import stage
from jaxspec.arrays import inner
from jaxspec.operators.base import AbstractOperator, Interval

FAILURE_PROBABILITY = 1e-4

# Each round adds this many steps, or a sixth of those so far, which wastes a twelfth on average.
_FIRST_STEPS = 8
# A large dense product takes this many columns for about the time of one.
_STARTS, _ROWS_FOR_STARTS = 8, 1000
# Each end is bracketed by this many cuts into this many sections.
_ROUNDS, _FINE_ROUNDS, _SECTIONS = 6, 11, 32
RESOLUTION = 16 / _SECTIONS**_ROUNDS
"""How finely the ends are located, relative to the largest eigenvalue."""
NODES = 24
"""The size of the Gauss quadrature that a search leaves behind."""


class Search(NamedTuple):
    """What Lanczos has found after `steps` products with each start vector."""

    certified: Interval
    """Holds the spectrum, except with `FAILURE_PROBABILITY`."""
    hull: Interval
    """The extreme Ritz values, which the spectrum reaches."""
    earlier: Interval
    """The same, one round before."""
    steps: Array
    matvecs: Array
    tridiagonal: Array
    """The start of the first vector's diagonal and off-diagonal, of shape (2, NODES)."""


class _Lanczos(NamedTuple):
    previous: Array
    current: Array
    beta: Array
    tridiagonals: Array  # (2, start vectors, limit)


def search(
    operator: AbstractOperator,
    key: Array,
    scale: Array,
    limit: int,
    enough: Callable[[Search], Array],
    skip: Array | bool = False,
) -> Search:
    """Run Lanczos until it has found `enough`, for at most `limit` steps; for none if `skip`.

    `scale` is a typical eigenvalue, which keeps squared norms in range. `enough` is a pytree.
    """
    rows = operator.shape[0]
    width = _STARTS if operator.is_dense and rows >= _ROWS_FOR_STARTS else 1
    overlap = (FAILURE_PROBABILITY / 2) ** (1 / width) / math.sqrt(2 * rows / math.pi)
    nothing, needed = _unsearched(scale.dtype), scale.dtype.type(overlap**-2)

    def extend(state: tuple) -> tuple:
        _, found, lanczos = state
        lanczos, steps = _advance(operator, scale, lanczos, found.steps)
        return *_judge(lanczos.tridiagonals, steps, scale, needed, found.hull, enough), lanczos

    def run() -> Search:
        lanczos = _start((rows, width), operator.dtype, max(limit, NODES), key)
        return while_loop(lambda state: state[0], extend, (True, nothing, lanczos))[1]

    return cond(skip, lambda: nothing, run)


def _unsearched(dtype: np.dtype) -> Search:
    anywhere, none = Interval(dtype.type(-np.inf), dtype.type(np.inf)), np.int32(0)
    return Search(anywhere, anywhere, anywhere, none, none, np.zeros((2, NODES), dtype))  # pyright: ignore


@stage
def _start(shape: tuple[int, int], dtype: np.dtype, limit: int, key: Array) -> _Lanczos:
    start = stored(jax.random.normal(key, shape, dtype))
    start *= lax.rsqrt(inner(start, start))[None, :]
    zeros = jnp.zeros((2, shape[1], limit), start.real.dtype)
    return _Lanczos(jnp.zeros_like(start), start, jnp.zeros((1, shape[1]), zeros.dtype), zeros)


@stage
def _advance(
    operator: AbstractOperator, scale: Array, lanczos: _Lanczos, done: Array
) -> tuple[_Lanczos, Array]:
    """One round of Lanczos' recurrence on A / scale, and the number of steps so far."""
    _, width, limit = lanczos.tridiagonals.shape
    floor = jnp.finfo(scale.dtype).eps ** 2

    def step(index: Array, state: _Lanczos) -> _Lanczos:
        previous, current, beta, tridiagonals = state
        image = operator.matmat(current) / scale - beta * previous
        alpha = inner(current, image)[None, :]
        image = image - alpha * current
        beta = jnp.maximum(jnp.sqrt(inner(image, image))[None, :], floor)
        # At a breakdown, any unit vector starts a block whose Ritz values are as true as before.
        following = jnp.where(beta > floor, image / beta, current)
        column = jnp.vstack([alpha, beta])
        tridiagonals = lax.dynamic_update_index_in_dim(tridiagonals, column, index, 2)
        return _Lanczos(current, following, beta, tridiagonals)

    more = jnp.maximum(_FIRST_STEPS if width == 1 else _FIRST_STEPS // 2, done // 6)
    steps = jnp.minimum(done + more, limit)
    return lax.fori_loop(done, steps, step, lanczos), steps


@stage
def _judge(
    tridiagonals: Array,
    steps: Array,
    scale: Array,
    needed: Array,
    earlier: Interval,
    enough: Callable[[Search], Array],
) -> tuple[Array, Search]:
    """Whether to go on, and what the steps so far show."""
    _, width, limit = tridiagonals.shape
    # Telling a singular matrix from an ill-conditioned one takes all the digits of float64.
    rounds = jnp.where(abs(earlier.lower) < 1e-4 * earlier.upper, _FINE_ROUNDS, _ROUNDS)
    rounds = rounds if scale.dtype == np.float64 else _ROUNDS
    diagonals, couplings = tridiagonals
    each = jax.vmap(_ends, (0, 0, None, None, None))(diagonals, couplings, steps, needed, rounds)
    ends = scale * each.max(axis=0)
    # Breakdowns leave entries of ε² in place of zeros.
    ends = jnp.where(abs(ends) < 8 * jnp.finfo(ends.dtype).eps ** 2 * scale, 0, ends)
    certified, hull = Interval(-ends[0], ends[1]), Interval(-ends[2], ends[3])
    first = scale * tridiagonals[:, 0, :NODES]
    found = Search(certified, hull, earlier, steps, steps * width, first)
    return ~enough(found) & (steps < limit) & jnp.isfinite(hull.upper), found


def _ends(
    diagonal: Array, off_diagonal: Array, steps: Array, certain: Array, rounds: Array | int
) -> Array:
    """The certified upper ends for −A and A, and then their largest Ritz values.

    Each is the point past which a condition on p_j(t) holds, and all four are narrowed together.
    """
    dtype = diagonal.dtype
    signs = jnp.array([[-1], [1], [-1], [1]], dtype)
    needed = certain * jnp.array([[1], [1], [0], [0]], dtype)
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
    low, width = lax.fori_loop(0, rounds, narrow, (jnp.full((4, 1), -size), 4 * size))
    return jnp.where(low < 2.9 * size, low + width * (needed > 0), jnp.inf)[:, 0]


def quadrature(found: Search) -> tuple[Array, Array]:
    """Gauss's nodes and weights for the start vector's spectral measure, from the first steps."""
    index, (diagonal, off_diagonal) = jnp.arange(NODES), found.tridiagonal
    diagonal = jnp.where(index < found.steps, diagonal, diagonal[0])
    below = jnp.diag(jnp.where(index[1:] < found.steps, off_diagonal[:-1], 0), -1)
    points, vectors = jnp.linalg.eigh(jnp.diag(diagonal) + below + below.T)
    return points, vectors[0] ** 2
