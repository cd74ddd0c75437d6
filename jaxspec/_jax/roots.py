"""Makes the distance in a function of two points differentiable in the parameters where it is 0.

Between coincident points √s is 0 whatever the parameters, but the chain rule gives 0 · ∞.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxspec._jax.closures import Closure
from jaxspec._jax.interpreter import bind, interpret


class _Value(NamedTuple):
    array: Any
    depends_on_points: bool = False


def with_flat_roots(function: Closure) -> Closure | None:
    """The function with derivative 0 where a root of the points is 0, or None if it has no root."""
    if not _has_root(function.program.jaxpr):
        return None

    def flattened(*points: Array) -> Array:
        inputs = [*map(_Value, function.constants), *(_Value(point, True) for point in points)]
        return interpret(function.program.jaxpr, inputs, _apply, _Value)[0].array

    return Closure(flattened, *function.arguments)


def _has_root(jaxpr: core.Jaxpr) -> bool:
    inner = (each.params["jaxpr"] for each in jaxpr.eqns if each.primitive.name == "jit")
    return any(map(_is_root, jaxpr.eqns)) or any(map(_has_root, inner))


def _is_root(equation: Any) -> bool:
    if equation.primitive.name == "pow":
        exponent = equation.invars[1]
        return isinstance(exponent, core.Literal) and 0 < np.real(exponent.val) < 1
    return equation.primitive.name == "sqrt"


def _apply(equation: Any, operands: list[_Value]) -> list[_Value]:
    if equation.primitive.name == "jit":
        return interpret(equation.params["jaxpr"], operands, _apply, _Value)
    arrays, depends = [x.array for x in operands], any(x.depends_on_points for x in operands)
    if not (depends and _is_root(equation)):
        return [_Value(result, depends) for result in bind(equation, arrays)]
    square, *exponent = arrays
    (root,) = bind(equation, [jnp.where(square == 0, 1, square), *exponent])
    return [_Value(jnp.where(square == 0, 0, root), True)]
