"""What one product with random vectors shows of an operator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec._jax.fusion import stored
from jaxspec.operators.base import AbstractOperator, Interval


class SpotCheck(NamedTuple):
    """The findings of `spot_check`."""

    scale: Array
    """The root mean square eigenvalue."""
    noise: Array
    """The error of a product, relative to its size."""
    is_hermitian: Array


def spot_check(operator: AbstractOperator, key: Array) -> SpotCheck:
    """Multiply random u and v, and their sum.

    A(u + v) − Au − Av measures the round-off, which a preconditioner can amplify, and
    uᴴAv − (Au)ᴴv measures ‖A − Aᴴ‖_F.
    """
    rows, epsilon = operator.shape[0], float(jnp.finfo(operator.dtype).eps)
    # Two uniform numbers from each word; the division fills their digits, so that sums round.
    halves = jax.lax.bitcast_convert_type(
        stored(jax.random.bits(key, (rows,), jnp.uint32)), jnp.int16
    )
    u, v = ((halves.astype(operator.real_dtype) + 0.5) / 18919).astype(operator.dtype).T
    images = operator.matmat(jnp.stack([u, v, u + v], axis=1))
    largest = jnp.max(abs(images))
    au, av, both = (images / jnp.where(largest > 0, largest, 1)).T
    terms = [abs(au) ** 2 + abs(av) ** 2, abs(both - au - av) ** 2, abs(u) ** 2 + abs(v) ** 2]
    squares, errors, lengths = jnp.sum(jnp.stack(terms), axis=1)
    noise = jnp.sqrt(errors / (2 * jnp.where(squares > 0, squares, 1)))
    gap = abs(jnp.sum(u.conj() * av - au.conj() * v))
    # Data that passed through float32 is Hermitian only to that precision.
    tolerance = jnp.maximum(max(200 * epsilon, 1e-6), 30 * noise) * jnp.sqrt(squares / 2)
    return SpotCheck(largest * jnp.sqrt(squares / lengths), noise, gap <= tolerance)


def if_hermitian(operator: AbstractOperator, bounds: Interval) -> Interval:
    """`bounds` if a spot check finds the operator Hermitian, and otherwise the whole line."""
    holds = spot_check(operator, jax.random.key(0)).is_hermitian
    return Interval(
        jnp.where(holds, bounds.lower, -jnp.inf), jnp.where(holds, bounds.upper, jnp.inf)
    )
