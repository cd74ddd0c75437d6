"""Evaluates a function of two points with its sums over coordinates written out term by term.

Mapped over all pairs of points, a sum over a short last axis splits XLA's loop in three and stores
a pairs × coordinates array. A chain of additions fuses with everything around it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxspec._jax.closures import Closure
from jaxspec._jax.interpreter import bind, interpret

# The longest sums that gain. A derivative takes one more reduction over the pairs for each term.
_LONGEST, _LONGEST_DIFFERENTIATED = 32, 12
_ELEMENTWISE = frozenset(
    {"abs", "add", "cos", "div", "exp", "integer_pow", "max", "min", "mul", "neg", "pow", "sin"}
    | {"add_any", "square", "sub"}
)


class _Value(NamedTuple):
    """An array, which of the two points it depends on, and a way to get one element by itself."""

    array: Array
    points: frozenset[int]
    element: Callable[[int], Array]


@eqx.filter_custom_jvp
def unrolled(function: Closure, left: Array, right: Array) -> Any:
    """function(left, right)."""
    return _call(_LONGEST, function, left, right)


@unrolled.def_jvp
def _unrolled_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    call = functools.partial(_call, _LONGEST_DIFFERENTIATED)
    return unrolled(*primals), eqx.filter_jvp(call, primals, tangents)[1]


def _call(longest: int, function: Closure, left: Array, right: Array) -> Any:
    inputs = [*map(_value, function.constants), _value(left, {0}), _value(right, {1})]
    results = (x.array for x in _evaluate(function.program.jaxpr, inputs, longest))
    return jax.tree.unflatten(jax.tree.structure(function.result), results)


def _value(array: Any, points: Any = ()) -> _Value:
    def element(index: int) -> Array:
        return array[min(index, len(array) - 1)] if jnp.ndim(array) else array

    return _Value(array, frozenset(points), element)


def _evaluate(jaxpr: core.Jaxpr, inputs: Sequence[_Value], longest: int) -> list[_Value]:
    """Runs every equation as it stands, except the sums. What they no longer need is dead code."""
    apply = functools.partial(_apply, longest=longest)
    return interpret(jaxpr, inputs, apply, _value)


def _apply(equation: Any, operands: list[_Value], longest: int) -> list[_Value]:
    name, points = equation.primitive.name, frozenset().union(*(x.points for x in operands))
    if name == "jit":
        return _evaluate(equation.params["jaxpr"], operands, longest)

    # An inner product of one point with the other is left alone: it maps to a matrix product.
    pairwise = any(len(x.points) == 2 for x in operands)
    if name in ("reduce_sum", "dot_general") and pairwise:
        shape, result = jnp.shape(operands[0].array), equation.outvars[0].aval
        if len(shape) == 1 and 0 < shape[0] <= longest and result.shape == ():
            factors = [[x.element(i).astype(result.dtype) for x in operands] for i in range(*shape)]
            terms = [functools.reduce(jnp.multiply, each) for each in factors]
            return [_value(functools.reduce(jnp.add, terms), points)]

    results = [_value(x, points) for x in bind(equation, [x.array for x in operands])]
    if name not in _ELEMENTWISE:
        return results

    @functools.cache
    def element(index: int) -> Array:
        return equation.primitive.bind(*(x.element(index) for x in operands), **equation.params)

    return [results[0]._replace(element=element)]
