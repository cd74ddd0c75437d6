"""Compiling a pipeline stage by stage in an eager call, and as one program otherwise.

Most stages work on arrays of one size whatever the matrix, so an eager call on a further shape
compiles only the others. Between stages, `control_flow` skips what a call does not need.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.devices import compiled


def pipeline[Function: Callable[..., Any]](fn: Function) -> Function:
    """`fn`, which does all its arithmetic in stages: as it is if eager, and `compiled` if not."""
    whole = compiled(fn)

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        return (whole if is_traced(args) or _is_sharded(args) else fn)(*args)

    return cast(Function, call)


def stage[Function: Callable[..., Any]](fn: Function) -> Function:
    """`fn` under `jit`, with all but arrays static. An argument that it returns is not copied."""

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        arrays, outline = _split(args, [])
        results, result_outline = _run(fn, outline, arrays)
        return result_outline.filled([*arrays, *results])

    return cast(Function, call)


class _Slot(NamedTuple):
    number: int


@jax.tree_util.register_static
class _Outline(NamedTuple):
    """A pytree with a `_Slot` for each array."""

    structure: Any
    leaves: tuple[Any, ...]

    def filled(self, arrays: list[Any]) -> Any:
        leaves = (arrays[x.number] if isinstance(x, _Slot) else x for x in self.leaves)
        return self.structure.unflatten(leaves)


def _split(tree: Any, known: list[Any]) -> tuple[list[Any], _Outline]:
    """The arrays of `tree` that are not `known`, and its outline over both lists."""
    (leaves, structure), arrays = jax.tree.flatten(tree), []
    slots = {id(array): _Slot(number) for number, array in enumerate(known)}

    def outlined(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        if id(leaf) in slots:
            return slots[id(leaf)]
        arrays.append(leaf)
        return _Slot(len(known) + len(arrays) - 1)

    return arrays, _Outline(structure, tuple(map(outlined, leaves)))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(fn: Callable[..., Any], outline: _Outline, arrays: list[Any]) -> Any:
    return _split(fn(*outline.filled(arrays)), arrays)


def _is_sharded(tree: Any) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    spread = any(len(array.sharding.device_set) > 1 for array in arrays)
    return spread or not jax.sharding.get_abstract_mesh().empty
