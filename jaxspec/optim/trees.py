"""Pytrees of parameters, whose leaves need not all be arrays."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer

from jaxspec._jax.errors import checked


def split(params: Any) -> tuple[Any, Any]:
    """The parameters, as arrays, and everything else. Each tree has None for the other's leaves.

    Floating-point and complex arrays are parameters. So are Python floats, except inside an Equinox
    module, where they are settings such as a dropout rate.
    """

    def is_module(node: Any) -> bool:
        return isinstance(node, eqx.Module)

    def rule(node: Any) -> Any:
        return isinstance(node, float | complex) or eqx.is_inexact_array

    moving, fixed = eqx.partition(params, jax.tree.map(rule, params, is_leaf=is_module))
    # An explicit dtype drops weak types, which would compile again when a result is fed back.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), moving), fixed


def updated_part(params: Any, updates: Any) -> Any:
    """`params` with None wherever `updates` has None, as Equinox's gradients do."""
    return jax.tree.map(
        lambda update, leaf: None if update is None else leaf,
        updates,
        params,
        is_leaf=lambda node: node is None,
    )


def all_finite(tree: Any) -> jax.Array:
    """Whether no array in `tree` holds a NaN or an infinity."""
    leaves = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
    return jnp.array([jnp.isfinite(leaf).all() for leaf in leaves]).all()


def zeros(shapes: Any) -> Any:
    """Zeros in place of each `ShapeDtypeStruct`."""
    return jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf,
        shapes,
    )


def refused_if[T](failed: jax.Array, tree: T, message: str) -> T:
    """`tree`, or a `Refusal`. Under `jit`, the use of any floating-point leaf keeps the check."""
    one = checked(jnp.ones(()), failed, (message,))
    if not isinstance(one, Tracer):
        return tree
    return jax.tree.map(lambda x: x * one.astype(x.dtype) if eqx.is_inexact_array(x) else x, tree)
