"""More probes, until the error bar meets a tolerance."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax import derivatives
from jaxspec._jax.derivatives import constant
from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import AbstractMethod, Estimate, error_bar
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators import AbstractOperator

Problem = tuple[AbstractMethod, SpectralFunction, AbstractOperator]


class Tolerance(NamedTuple):
    """Stop when the 95% half-width is within atol + rtol · |value|, or at `max_probes`."""

    rtol: Array
    atol: Array
    max_probes: Array


def once(problem: Problem, key: Array) -> Estimate:
    """One estimate, whose value has derivatives of every order."""
    return _with_value(*derivatives.scalar(_split_once, problem, key))


def until(problem: Problem, key: Array, tolerance: Tolerance) -> Estimate:
    """The mean of independent estimates."""
    method, f, operator = problem
    setup_key, key = jax.random.split(key)
    problem = method, f, method.for_reuse(f, operator, setup_key)
    return _with_value(*derivatives.scalar(_pooled, problem, key, tolerance))


def _split_once(problem: Problem, key: Array) -> tuple[Array, Estimate]:
    method, f, operator = problem
    result = method.estimate(f, operator, key)
    return result.value, constant(result)


def _with_value(value: Array, result: Estimate) -> Estimate:
    return eqx.tree_at(lambda result: result.value, result, value)


def _merged(pool: Estimate, count: Array, new: Estimate) -> Estimate:
    """The mean of `count` + 1 estimates, given that of the first `count`."""
    share = 1 / (count + 1).astype(pool.value.dtype)
    parts, freedoms = [], []
    for weight, part in ((1 - share, pool), (share, new)):
        noisy = 1 - (part.floor / jnp.where(part.stderr > 0, part.stderr, 1)) ** 2
        parts.append(weight * part.stderr * jnp.sqrt(jnp.maximum(noisy, 0)))
        freedoms.append(jnp.maximum(part.freedom * noisy**2, 1))
    floor = (1 - share) * pool.floor + share * new.floor
    stderr, freedom = error_bar(jnp.hypot(*parts), (count > 0) * freedoms[0] + freedoms[1], floor)
    return Estimate(
        pool.value + share * (new.value - pool.value),
        stderr,
        combined(pool.status, new.status),
        new.bounds,
        jnp.maximum(pool.degree, new.degree),
        pool.probes + new.probes,
        pool.matvecs + new.matvecs,
        freedom,
        floor,
    )


def _forward(problem: Problem, key: Array, tolerance: Tolerance) -> tuple[tuple, Array]:
    def allowed(pool: Estimate) -> Array:
        return tolerance.atol + tolerance.rtol * abs(pool.value)

    def unfinished(state: tuple[Estimate, Array]) -> Array:
        pool, count = state
        # Probes cannot help if there is no probe noise, or if the floor alone is too high.
        could_help = (pool.stderr > 1.05 * pool.floor) & (pool.stderr < jnp.inf)
        affordable = pool.probes + pool.probes // jnp.maximum(count, 1) <= tolerance.max_probes
        return (count == 0) | pool.ok & (
            pool.half_width() > allowed(pool)
        ) & could_help & affordable

    def add(state: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
        pool, count = state
        return _merged(pool, count, once(problem, jax.random.fold_in(key, count))), count + 1

    empty = jax.tree.map(jnp.zeros_like, eqx.filter_eval_shape(once, problem, key))
    pool, count = lax.while_loop(unfinished, add, (empty, jnp.int32(0)))
    status = combined(
        pool.status, first_failure((pool.half_width() > allowed(pool), Status.tolerance))
    )
    return (pool.value, eqx.tree_at(lambda pool: pool.status, pool, status)), count


def _pooled(problem: Problem, key: Array, tolerance: Tolerance) -> tuple[Array, Estimate]:
    return derivatives.with_adjoint(_forward, _backward, problem, key, tolerance)


def _backward(
    count: Array, cotangents: tuple, moving: Any, problem: Problem, key: Array, _: Any
) -> Any:
    leaves, rest = eqx.partition(problem, moving)

    def term(leaves: Problem, index: Array) -> Array:
        result = once(eqx.combine(leaves, rest), jax.random.fold_in(key, index))
        return result.value * cotangents[0] / count.astype(result.value.dtype)

    def add(index: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, jax.grad(term)(leaves, index))

    return lax.fori_loop(jnp.int32(0), count, add, jax.tree.map(jnp.zeros_like, leaves))
