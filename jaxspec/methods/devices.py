"""Running on a mesh of devices. XLA partitions the program; nothing here communicates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jax.sharding import NamedSharding, PartitionSpec

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(fn: Function) -> Function:
    """`fn` under `jit`, with anything but arrays static, and with XLA choosing all shardings.

    On a mesh with explicit axes, JAX would otherwise ask for the sharding of each product.
    """

    @functools.wraps(fn)
    def automatic(*args: Any, **kwargs: Any) -> Any:
        dynamic, static = eqx.partition((args, kwargs), eqx.is_array)
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(dynamic)]
        explicit = [mesh for mesh in meshes if mesh.explicit_axes]
        if not explicit:
            return fn(*args, **kwargs)

        def of_arrays(dynamic: Any) -> Any:
            args, kwargs = eqx.combine(dynamic, static)
            return fn(*args, **kwargs)

        replicated = NamedSharding(explicit[0], PartitionSpec())
        return jax.sharding.auto_axes(of_arrays, out_sharding=replicated)(dynamic)

    return cast(Function, eqx.filter_jit(automatic))
