"""Constraints, by projection onto a convex set."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxspec.optim.trees import updated_part


def project(projection: Callable[[Any], Any]) -> optax.GradientTransformation:
    """Turn the update u into Π(θ + u) − θ, so that applying it lands in the set. Chain it last.

    Args:
        projection: Π, from parameters to parameters: `capped_simplex`, or any of
            `optax.projections`.

    Returns:
        A transformation for `optax.chain`.

    Example:
        >>> box = js.optim.project(lambda x: jnp.clip(x, 0, 1))
        >>> print(box.update(jnp.array(5.0), (), jnp.array(0.25))[0])
        0.75
    """

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("`project` needs the parameters: call update(grads, state, params).")
        params = updated_part(params, updates)
        target = projection(optax.apply_updates(params, updates))
        return jax.tree.map(_step_to, target, params), state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)


def _step_to(target: Array, origin: Array) -> Array:
    """target − origin, rounded so that adding it to `origin` does not pass `target`.

    In float32, 1 + (1e-8 − 1) is 0, which would break a bound meant to keep a variance positive.
    """
    target = jnp.asarray(target, jnp.result_type(origin))
    # Without the barrier, the compiler cancels a constant origin and the rounding goes unseen.
    step = lax.optimization_barrier(target - origin)
    passes = jnp.real((origin + step - target) * jnp.conj(jnp.sign(step))) > 0
    return jnp.where(passes, step * (1 - jnp.finfo(step.dtype).eps), step)


def capped_simplex(w: Any, total: ArrayLike) -> Any:
    """The nearest point to `w` whose entries lie in [0, 1] and sum to `total`.

    This is the convex hull of the ways to choose `total` items. The point is clip(w − τ, 0, 1) for
    the τ that gives the sum. It is differentiable in both arguments.

    Args:
        w: a real array or a pytree of them, taken as one vector.
        total: the sum, from 0 to the number of entries.

    Returns:
        The point, in the form of `w`. It is NaN if an array `total` is out of reach.

    Example:
        >>> js.optim.capped_simplex(jnp.array([5.0, 0.0, 0.0]), 2).round(3).tolist()
        [1.0, 0.5, 0.5]
    """
    flat, unravel = ravel_pytree(jax.tree.map(lambda leaf: 1.0 * jnp.asarray(leaf), w))
    if jnp.iscomplexobj(flat) or flat.size == 0:
        raise ValueError("`capped_simplex` needs at least one weight, and real ones.")
    if isinstance(total, Real) and not 0 <= float(total) <= flat.size:
        raise ValueError(f"{flat.size} weights in [0, 1] cannot sum to total={total}.")
    wide = jnp.promote_types(flat.dtype, jnp.float32)
    return unravel(_capped_simplex(flat.astype(wide), jnp.asarray(total, wide)).astype(flat.dtype))


@jax.jit
def _capped_simplex(w: Array, total: Array) -> Array:
    # Measured from the ⌈total⌉-th largest weight, τ is in [−1, 0] however large the weights are.
    rank = jnp.clip(jnp.ceil(total).astype(int), 1, w.size)
    w = w - jnp.sort(lax.stop_gradient(w))[w.size - rank]

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        too_much = jnp.clip(w - middle, 0, 1).sum() > total
        return jnp.where(too_much, middle, low), jnp.where(too_much, high, middle)

    zero = jnp.zeros((), w.dtype)
    _, tau = lax.fori_loop(0, jnp.finfo(w.dtype).bits, bisect, (zero - 1, zero))
    # One Newton step on the entries that are off their bounds carries the derivative of τ.
    free = (w - tau > 0) & (w - tau < 1)
    point = jnp.where(free, w - tau, w - tau >= 1)
    point = jnp.where(free, point - (point.sum() - total) / jnp.maximum(free.sum(), 1), point)
    feasible = (total >= 0) & (total <= w.size) & ~jnp.isnan(w).any()
    return jnp.where(feasible, jnp.clip(point, 0, 1), jnp.nan)
