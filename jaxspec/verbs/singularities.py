"""Refusing the derivative of a sum where an eigenvalue lies at an infinite slope of f."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxspec._jax.control_flow import is_traced
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.status import Status, first_failure, poisoned
from jaxspec.operators.sandwich import Gram
from jaxspec.verbs.calling import delivered


def with_finite_derivatives(result: Estimate, moving: Any, throw: bool) -> Estimate:
    """The estimate, whose derivative in any array of `moving` is refused if it is `singular`.

    The factor of a `Gram` matrix is exempt: it moves a zero eigenvalue only to second order.
    """

    def is_gram(node: Any) -> bool:
        return isinstance(node, Gram)

    arrays = [x for x in jax.tree.leaves(moving, is_leaf=is_gram) if eqx.is_inexact_array(x)]
    if not is_traced(arrays):
        return result
    return result.replace(value=_guarded(throw, result.value, result.singular, arrays))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded(throw: bool, value: Array, singular: Array, arrays: list[Array]) -> Array:
    return value


@functools.partial(_guarded.defjvp, symbolic_zeros=True)
def _guarded_jvp(throw: bool, primals: tuple, tangents: tuple) -> tuple[Array, Any]:
    (value, singular, _), (change, _, moves) = primals, tangents
    if isinstance(change, SymbolicZero) or all(isinstance(x, SymbolicZero) for x in moves):
        return value, change
    status = first_failure((singular, Status.infinite_slope))
    return value, change * delivered(poisoned(jnp.ones_like(value), status), status, throw)
