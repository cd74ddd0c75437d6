"""Random estimates with derivatives: one, or as many as it takes to meet a tolerance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax import derivatives
from jaxspec._jax.control_flow import is_traced, while_loop
from jaxspec._jax.derivatives import constant
from jaxspec._jax.staging import pipeline, stage
from jaxspec.methods.estimate import Estimate, error_bar
from jaxspec.methods.status import combined

type Draw = Callable[..., Estimate]
"""`draw(*problem, key)`, one estimate. It need support only `jax.grad`."""

# So many estimates have eight repeats of each color, which all agree on a pair once in 128 times.
_TRUSTED = 4


class Tolerance(NamedTuple):
    """Stop when the 95% half-width is within atol + rtol · |value|, or at `max_probes`."""

    rtol: Array
    atol: Array
    max_probes: Array

    def missed(self, estimate: Estimate) -> Array:
        """For each entry, whether its interval is still too wide."""
        return estimate.half_width() > self.atol + self.rtol * abs(estimate.value)


@pipeline
def drawn(draw: Draw, problem: tuple, key: Array, tolerance: Tolerance | None) -> Estimate:
    """One estimate, or with a tolerance the mean of several, with derivatives of every order."""
    if tolerance is None:
        value, result = derivatives.differentiable(_once, draw, problem, key)
    else:
        value, result = derivatives.differentiable(_until, draw, problem, key, tolerance)
    return result.replace(value=value)


def _once(draw: Draw, problem: tuple, key: Array) -> tuple[Array, Estimate]:
    result = draw(*problem, key)
    return result.value, constant(result)


def _until(draw: Draw, problem: tuple, key: Array, tolerance: Tolerance) -> tuple[Array, Estimate]:
    return derivatives.with_adjoint(_forward, _backward, problem, draw, key, tolerance)


class _Pool(NamedTuple):
    """The mean of `count` estimates, their standard deviation, and the key of the next."""

    estimate: Estimate
    deviation: Array
    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    key: Array
    unfinished: Array


def _forward(problem: tuple, draw: Draw, key: Array, tolerance: Tolerance) -> tuple[tuple, Array]:
    def add(pool: _Pool) -> _Pool:
        return _pooled(pool, drawn(draw, problem, pool.key, None), tolerance)

    if is_traced(problem, key):
        like = eqx.filter_eval_shape(drawn, draw, problem, key, None)
        start = _empty(jax.tree.map(jnp.zeros_like, like), key)
    else:
        first = draw(*problem, key)
        start = _pooled(_empty(first, key), first, tolerance)
    pool = while_loop(lambda pool: pool.unfinished, add, start)
    return (pool.estimate.value, pool.estimate), pool.count


@stage
def _empty(like: Estimate, key: Array) -> _Pool:
    return _Pool(like, jnp.zeros_like(like.stderr), jnp.int32(0), key, jnp.asarray(True))


@stage
def _pooled(pool: _Pool, new: Estimate, tolerance: Tolerance) -> _Pool:
    old, count = pool.estimate, pool.count + 1
    share = 1 / count.astype(new.stderr.dtype)
    scatter = jnp.hypot((1 - share) * old.scatter, share * new.scatter)
    noise = jnp.hypot((1 - share) * _noise(old), share * _noise(new))
    floor = (1 - share) * old.floor + share * new.floor
    freedom = count * jnp.maximum(new.freedom * (_noise(new) / _nonzero(new.stderr)) ** 4, 1)
    step = jnp.sqrt(share) * abs(new.value - old.value)
    deviation = jnp.sqrt(1 - share) * jnp.hypot(pool.deviation, step)
    # The repeats of each estimate may agree on a pair of rows while the estimates differ.
    between = deviation / jnp.sqrt(jnp.maximum(count - 1, 1).astype(share.dtype))
    noise = jnp.where(count < _TRUSTED, noise, scatter)
    differ = between > 2 * jnp.hypot(noise, floor)
    noise, freedom = jnp.where(differ, between, noise), jnp.where(differ, count - 1, freedom)
    stderr, freedom = error_bar(noise, freedom, floor)
    had = pool.count > 0
    mean = new.replace(
        value=(1 - share) * old.value + share * new.value,
        stderr=stderr,
        status=combined(old.status, new.status),
        degree=jnp.maximum(old.degree, new.degree),
        probes=had * old.probes + new.probes,
        matvecs=had * old.matvecs + new.matvecs,
        freedom=freedom,
        floor=floor,
        scatter=scatter,
    )
    # Probes cannot help if there is no probe noise, or if the floor alone is too high.
    could_help = (stderr > 1.05 * floor) & (stderr < jnp.inf)
    affordable = mean.probes + new.probes <= tolerance.max_probes
    unfinished = mean.ok & jnp.any(tolerance.missed(mean) & could_help) & affordable
    return _Pool(mean, deviation, count, _next(pool.key), unfinished)


def _noise(estimate: Estimate) -> Array:
    share = estimate.floor / _nonzero(estimate.stderr)
    return estimate.stderr * jnp.sqrt(jnp.maximum(1 - share**2, 0))


def _nonzero(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)


def _next(key: Array) -> Array:
    return jax.random.fold_in(key, 2**31 - 1)


def _backward(
    count: Array, cotangents: tuple, moving: Any, problem: tuple, draw: Draw, key: Array, _: Any
) -> Any:
    leaves, rest = eqx.partition(problem, moving)

    def term(leaves: tuple, key: Array) -> Array:
        value = drawn(draw, eqx.combine(leaves, rest), key, None).value
        return jnp.sum(value * cotangents[0]).real / count.astype(value.real.dtype)

    def add(_: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
        total, key = state
        return jax.tree.map(jnp.add, total, jax.grad(term)(leaves, key)), _next(key)

    return lax.fori_loop(jnp.int32(0), count, add, (jax.tree.map(jnp.zeros_like, leaves), key))[0]
