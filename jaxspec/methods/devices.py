"""Running on a mesh of devices. XLA partitions the program; nothing here communicates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
from jax.sharding import NamedSharding, PartitionSpec

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compiled(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn` under `jit`, with anything but arrays static, and with XLA choosing all shardings.

    On a mesh with explicit axes, JAX would otherwise ask for the sharding of each product.
    """

    @functools.wraps(fn)
    def automatic(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        dynamic, static = eqx.partition((args, kwargs), eqx.is_array)
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(dynamic)]
        explicit = [mesh for mesh in meshes if mesh.explicit_axes]
        if not explicit:
            return fn(*args, **kwargs)

        def of_arrays(dynamic: Any) -> Result:
            args, kwargs = eqx.combine(dynamic, static)
            return fn(*args, **kwargs)

        replicated = NamedSharding(explicit[0], PartitionSpec())
        return jax.sharding.auto_axes(of_arrays, out_sharding=replicated)(dynamic)

    return eqx.filter_jit(automatic)
