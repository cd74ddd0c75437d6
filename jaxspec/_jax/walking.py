"""One pass over the equations of a traced program."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core


def walk(
    jaxpr: core.Jaxpr,
    inputs: Sequence[Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
    literal: Callable[[Any], Any],
) -> list[Any]:
    """The program's results, where `apply(equation, operands)` gives those of each equation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return literal(atom) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]
