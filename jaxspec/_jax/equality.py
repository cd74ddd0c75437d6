"""Equality of optimizers, so that writing `optax.adam(0.05)` again does not compile again.

`jit` compares functions by identity, and each call of optax makes new ones.
"""

from collections.abc import Hashable
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import optax

_LIBRARIES = "optax.", "jaxspec.optim."


class ByValue[T]:
    """A static argument that equals any other built by the same calls with the same numbers."""

    def __init__(self, value: T) -> None:
        self.value, self.signature = value, _signature(value, ())

    def __hash__(self) -> int:
        return hash(self.signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self.signature == other.signature


def _signature(value: Any, parents: tuple[int, ...]) -> Hashable:
    """Optimizers are closures over numbers and other optimizers. All else compares by identity.

    That includes the user's functions, which may read a global variable that has since changed. The
    identities stay valid because `ByValue` keeps the optimizer alive.
    """
    match value:
        case int() | float() | str() | np.number():
            return type(value), value
        case tuple() | list():
            return type(value), *(_signature(item, parents) for item in value)
        case dict():
            return _signature(list(value.items()), parents)
        case MethodType(__self__=optax.MultiSteps() as owner):
            return _signature((value.__func__, owner), parents)
        case optax.MultiSteps():
            return type(value), _signature(vars(value), parents)
        case FunctionType() if _is_from_a_library(value) and id(value) not in parents:
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__code__, _signature((*cells, defaults), (*parents, id(value)))
    return id(value)


def _is_from_a_library(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").startswith(_LIBRARIES)
