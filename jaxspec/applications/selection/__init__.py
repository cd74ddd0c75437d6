"""Choosing k of n items by a spectral sum: relax to weights in [0, 1], descend, and round."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jaxspec import optim
from jaxspec._jax.memory import require_memory
from jaxspec.applications.selection.exchange import Subset, explained, volume
from jaxspec.methods.auto import Auto
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.checks import as_key, as_square, inspect
from jaxspec.methods.status import raising
from jaxspec.operators import AbstractOperator, Dense, Gram, as_operator
from jaxspec.probes import positive_integer
from jaxspec.verbs.products import solve
from jaxspec.verbs.sums import logdet, trace_inverse

__all__ = ["a_optimal", "diverse"]

# Dense matrices of these sizes take seconds: a logdet at each step, and two solves for each sensor.
_SHORTLIST, _SENSOR_SHORTLIST = 1024, 4096
# Columns are read this many at a time, which bounds the memory.
_COLUMNS = 128
# Weights stay this far from 0 and 1, and pivots this far above 0, which bounds κ and the gradient.
_MARGIN = 0.02


def diverse(
    similarity: Any, k: int, *, key: Array, quality: ArrayLike | None = None, steps: int = 60
) -> np.ndarray:
    """The sorted indices of k items S with a large log det L_SS, for L_ij = q_i · s_ij · q_j.

    The similarity s is a real positive semidefinite matrix or operator, and the quality q is
    positive. The relaxation log det(W^½ L W^½ + I − W) equals log det L_SS at whole weights. It is
    climbed for `steps` on up to 1,024 items. Its rounding and the greedy choice are both improved
    by exchanges over all items, and the better one is returned. Memory is O(nk).

    Args:
        similarity: The n × n matrix s.
        k: How many items to choose.
        key: Draws the probes, and the items of the relaxation.
        quality: The n numbers q. The default is 1.
        steps: The steps of the relaxation. With 0 it is skipped.

    Returns:
        k indices, in increasing order.

    Example:
        >>> from jaxspec.applications import selection
        >>> x = np.array([0.0, 0.1, 0.2, 1.0])
        >>> selection.diverse(np.exp(-abs(x[:, None] - x[None])), 2, key=key, steps=0).tolist()
        [0, 3]
    """
    operator, key = as_square(similarity), as_key(key)
    rows, k = operator.shape[0], _count(k, operator.shape[0])
    q = np.ones(rows) if quality is None else np.ma.filled(np.ma.asarray(quality, float), np.nan)
    if q.shape != (rows,) or not np.all((q > 0) & (q < np.inf)):
        raise ValueError(f"`quality` holds one positive, finite number for each of {rows} items.")
    if operator.dtype != operator.real_dtype:
        raise ValueError("The similarity must be real. For complex features, use its real part.")
    everything, diagonal = np.arange(rows), operator.diagonal()
    if diagonal is None:
        diagonal = np.hstack(
            [_block(operator, part, part).diagonal() for part in _parts(everything)]
        )
    diagonal = q * np.asarray(diagonal) * q
    if not np.all((diagonal >= 0) & (diagonal < np.inf)):
        raise ValueError("The similarity of each item to itself must be finite and not negative.")

    def column(item: int) -> np.ndarray:
        entries = q * _block(operator, everything, np.array([item]))[:, 0] * q[item]
        if not np.all(entries**2 <= 1.01 * diagonal * diagonal[item]):
            raise ValueError(
                "The similarity is not finite and positive semidefinite: two items are more alike "
                "than each is to itself. For distances d, use a kernel such as exp(−d²)."
            )
        return entries

    empty = functools.partial(Subset, column, diagonal, k, float(jnp.finfo(operator.dtype).eps))
    greedy, order = empty(), np.asarray(jax.random.permutation(key, rows))
    is_full = greedy.fill(volume())
    chosen = np.isin(order, greedy.members)
    items = np.sort(order[np.argsort(~chosen, stable=True)][: max(_SHORTLIST, 2 * k)])
    matrix = (
        q[items, None] * np.hstack([_block(operator, items, x) for x in _parts(items)]) * q[items]
    )
    if not is_full:
        raise ValueError(
            f"The similarity has rank {np.sum(greedy.members >= 0)} to working precision, so "
            f"every {k} items have determinant 0. Lower k, or use as_operator(similarity).shift(s)."
        )
    # In these units the last greedy pick neither gains nor loses, which centers the relaxation.
    unit = max(1 / greedy.inverse[-1, -1], _MARGIN * np.median(diagonal[greedy.members]))
    shortlisted = Dense(jnp.asarray(matrix / unit, operator.dtype))
    raising(jnp.ones(()), eqx.filter_jit(inspect)(shortlisted, key).status)

    subsets = [greedy]
    if steps and k < rows:
        preference, rounded = np.zeros(rows), empty()
        preference[items] = _MARGIN + _relax(_Volume(shortlisted), len(items), k, key, steps)
        subsets += [rounded] if rounded.fill(volume(preference)) else []
    for subset in subsets:
        subset.exchange(volume())
    return np.sort(max(subsets, key=lambda subset: subset.logdet).members)


def a_optimal(
    precision: Any, sensors: Any, k: int, *, key: Array, noise: float = 1.0, steps: int = 60
) -> np.ndarray:
    """The sorted positions in `sensors` of k that leave little variance, tr (P + SᵀS / noise)⁻¹.

    The convex relaxation shortlists 4,096 sensors. Those are rounded with their exact
    covariances, greedily and then by exchanges.

    Args:
        precision: The prior's positive definite precision P.
        sensors: A vector of the coordinates that can be read, or a matrix S with one row for each
            sensor.
        k: How many sensors to choose.
        key: Draws the probes and the shortlist.
        noise: The variance of a reading.
        steps: The steps of the relaxation. With 0 it is skipped.

    Returns:
        k indices into `sensors`, in increasing order.

    Example:
        >>> from jaxspec.applications import selection
        >>> selection.a_optimal(np.diag([9.0, 1.0, 4.0]), [0, 1, 2], 1, key=key, steps=0).tolist()
        [1]
    """
    prior, key = as_square(precision), as_key(key)
    readings = _readings(sensors, prior)
    count, k = readings.shape[0], _count(k, readings.shape[0])
    if np.ndim(noise) or not 0 < noise < np.inf:
        raise ValueError(f"`noise` is one positive variance, not {noise}.")
    descent_key, sample_key = jax.random.split(key)
    loss = _Variance(prior, readings, jnp.asarray(noise, prior.real_dtype))
    weights = _relax(loss, count, k, descent_key, steps) + _MARGIN * k / count
    # The weights of near substitutes are spread thin, so the largest would all lie together.
    lottery = np.log(weights) + np.asarray(jax.random.gumbel(sample_key, (count,)))
    items = np.sort(np.argsort(-lottery)[: max(_SENSOR_SHORTLIST, 2 * k)])

    # With X = P⁻¹Sᵀ, a set T lowers the trace by tr (S X + noise · I)_TT⁻¹ (XᵀX)_TT.
    def covariances(part: np.ndarray) -> np.ndarray:
        once = solve(prior, readings.rmatmat(_units(count, part, prior.dtype)))
        return np.stack([readings @ once, readings @ solve(prior, once)])[:, items]

    G, H = np.concatenate([covariances(part) for part in _parts(items)], axis=2).astype(float)
    G, H = (G + G.T) / 2 + noise * np.eye(len(items)), (H + H.T) / 2

    def rounded(preference: np.ndarray | float) -> tuple[float, list[int]]:
        subset = Subset(lambda item: G[item], G.diagonal(), k, 0.0)
        if not subset.fill(explained(H, preference)):
            raise ValueError(
                "`noise` is below the round-off of the prior. Raise it, or use float64."
            )
        subset.exchange(explained(H))
        return np.sum(subset.inverse * H[np.ix_(subset.members, subset.members)]), [*subset.members]

    return np.sort(items[max(rounded(1.0), rounded(weights[items]))[1]])


class _Volume(eqx.Module):
    matrix: Dense

    def __call__(self, weights: Array, key: Array) -> Array:
        weights = _MARGIN + (1 - 2 * _MARGIN) * weights.astype(self.matrix.dtype)
        root = jnp.sqrt(weights)
        relaxed = root[:, None] * self.matrix.matrix * root[None, :] + jnp.diag(1 - weights)
        return -logdet(relaxed, key=key, throw=False)


class _Variance(eqx.Module):
    prior: AbstractOperator
    readings: AbstractOperator
    noise: Array

    def __call__(self, weights: Array, key: Array) -> Array:
        posterior = self.prior + Gram(self.readings, weights.astype(self.noise.dtype) / self.noise)
        return trace_inverse(posterior, key=key, method=Auto(Chebyshev(deflate=0)), throw=False)


def _relax(loss: Callable, count: int, k: int, key: Array, steps: int) -> np.ndarray:
    """Weights in [0, 1] with sum k. They only guide a rounding that is exact, so a step that is
    refused is skipped."""
    if steps == 0:
        return np.full(count, k / count)
    start = jnp.full(count, k / count)
    fit = optim.minimize(loss, start, _descent(k, steps), key=key, steps=steps, throw=False)
    return np.asarray(fit.params, float)


@functools.cache
def _descent(k: int, steps: int) -> optax.GradientTransformation:
    """Projected descent in steps of a set length. A new optimizer would compile afresh."""

    def direction(gradient: Any, _: Any) -> Array:
        centered = gradient - gradient.mean()
        centered /= jnp.max(abs(centered))
        return jnp.nan_to_num(centered / jnp.linalg.norm(centered))

    return optax.chain(
        optax.stateless(direction),
        optax.sgd(optax.linear_schedule(0.25 * k**0.5, 0.0, steps)),
        optim.project(lambda weights: optim.capped_simplex(weights, k)),
    )


def _count(k: int, most: int) -> int:
    if positive_integer(k, "k") > most:
        raise ValueError(f"Cannot choose {k} of {most} items.")
    require_memory(8 * int(k) * (2 * most + 8 * int(k)), f"{k:,} of {most:,} items", "Lower k.")
    return int(k)


def _readings(sensors: Any, prior: AbstractOperator) -> AbstractOperator:
    size = prior.shape[0]
    if len(np.shape(sensors)) == 1:
        places = np.asarray(sensors)
        is_whole = places.dtype.kind in "iu" and not np.ma.is_masked(sensors)
        if not is_whole or np.any((places < 0) | (places >= size)):
            raise ValueError(f"A vector of sensors holds whole numbers from 0 to {size - 1}.")
        ones, count = np.ones(len(places), prior.real_dtype), len(places)
        sensors = scipy.sparse.csr_array((ones, (np.arange(count), places)), (count, size))
    readings = as_operator(sensors)
    if readings.shape[1] != size or "c" in (readings.dtype.kind, prior.dtype.kind):
        raise ValueError(
            f"The precision and the sensors must be real, with {size} columns each, not "
            f"{prior!r} and {readings!r}."
        )
    return readings


def _parts(items: np.ndarray) -> list[np.ndarray]:
    return np.array_split(items, -(-len(items) // _COLUMNS))


def _units(rows: int, items: ArrayLike, dtype: np.dtype) -> Array:
    return jax.nn.one_hot(items, rows, dtype=dtype, axis=0)


def _block(operator: AbstractOperator, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    return np.asarray(_entries(operator, rows, cols), float)


@eqx.filter_jit
def _entries(operator: AbstractOperator, rows: Any, cols: Any) -> Array:
    known = operator.entries_at(rows[:, None], cols[None, :])
    if known is not None:
        return known
    return operator.matmat(_units(operator.shape[1], cols, operator.dtype))[rows]
