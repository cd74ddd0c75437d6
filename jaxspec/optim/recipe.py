"""Equality of optimizers, so that writing `optax.adam(0.05)` again does not compile again."""

from collections.abc import Hashable
from types import CellType, FunctionType
from typing import Any

import optax


class Recipe:
    """An optimizer that equals any other built by the same calls with the same numbers."""

    def __init__(self, optimizer: optax.GradientTransformation) -> None:
        self.optimizer = optax.with_extra_args_support(optimizer)
        self.signature = _signature(self.optimizer, ())

    def __hash__(self) -> int:
        return hash(self.signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.signature == other.signature


def _signature(value: Any, parents: tuple[int, ...]) -> Hashable:
    """Optimizers are closures over numbers and other optimizers. All else compares by identity.

    That includes the user's functions, which may read a global variable that has since changed. The
    identities stay valid because the recipe keeps the optimizer alive.
    """
    if type(value) in (bool, int, float, str):
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), *(_signature(item, parents) for item in value)
    if isinstance(value, dict):
        return _signature(list(value.items()), parents)
    if _is_library_function(value) and id(value) not in parents:
        captured = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        defaults = value.__defaults__, value.__kwdefaults__
        return value.__code__, _signature((*captured, defaults), (*parents, id(value)))
    return id(value)


def _is_library_function(value: Any) -> bool:
    module = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else ""
    return module.startswith(("optax.", "jaxspec.optim."))
