"""One pass over the equations of a traced program."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from jax.extend import core


def interpret(
    jaxpr: core.Jaxpr,
    inputs: Sequence[Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any],
) -> list[Any]:
    """The program's results, where `apply(equation, operands)` gives those of each equation.

    `constant` turns a constant into what `apply` takes. A literal loses the mesh in its type.
    """
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values.update(zip(jaxpr.constvars, map(constant, jaxpr.consts), strict=True))

    def read(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return values[atom]
        return constant(np.array(atom.val, cast(Any, atom.aval).dtype))

    for equation in jaxpr.eqns:
        results = apply(equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def bind(equation: Any, operands: Sequence[Any], params: Any = None) -> Sequence[Any]:
    """The results of an equation's primitive, with its own parameters unless others are given."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(params or equation.params))
    return results if primitive.multiple_results else [results]
