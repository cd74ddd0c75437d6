"""Running on a mesh of devices. XLA partitions the program, and JAX does the communication."""

import functools
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec


def compiled[Function: Callable[..., Any]](fn: Function) -> Function:
    """`fn` under `jit`, with anything but arrays static, and with XLA choosing all shardings.

    On a mesh with explicit axes, JAX would otherwise ask for the sharding of each product.
    """

    @functools.wraps(fn)
    def automatic(*args: Any, **kwargs: Any) -> Any:
        dynamic, static = eqx.partition((args, kwargs), eqx.is_array)
        explicit = [mesh for mesh in _meshes(dynamic) if mesh.explicit_axes]
        if not explicit:
            return fn(*args, **kwargs)

        def of_arrays(dynamic: Any) -> Any:
            args, kwargs = eqx.combine(dynamic, static)
            return fn(*args, **kwargs)

        replicated = NamedSharding(explicit[0], PartitionSpec())
        return jax.sharding.auto_axes(of_arrays, out_sharding=replicated)(dynamic)

    return cast(Function, eqx.filter_jit(automatic))


def _meshes(arrays: Any) -> list[Any]:
    """The current mesh, and then that of each array."""
    own = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    return [jax.sharding.get_abstract_mesh(), *own]


def is_spread(tree: Any) -> bool:
    """Whether its arrays may lie on several devices. Under `jit`, only the mesh tells."""
    meshes = _meshes(eqx.filter(tree, eqx.is_array))
    return any(
        mesh.shape[axis] > 1 for mesh in meshes for axis in {*mesh.shape} - {*mesh.manual_axes}
    )


def count(axis: str) -> int:
    """The number of devices along an axis of the current mesh."""
    devices = jax.sharding.get_abstract_mesh().shape.get(axis)
    if devices is None:
        raise ValueError(
            f"{axis!r} is not an axis of the current mesh. Make the call inside "
            f"`with jax.set_mesh(jax.make_mesh((devices,), ({axis!r},))):`."
        )
    return devices


def row_axis(array: Array) -> str | None:
    """The mesh axis that splits the first axis of an array.

    Under `jit` an automatic mesh hides that. If the mesh has one axis, it is the only candidate.
    """
    sharding: Any = jax.typeof(array).sharding if isinstance(array, Tracer) else array.sharding
    if isinstance(array, Tracer) and len(sharding.mesh.auto_axes) == len(sharding.mesh.shape) == 1:
        return sharding.mesh.auto_axes[0]
    first = next(iter(getattr(sharding, "spec", ())), None)
    return first if isinstance(first, str) else None


def placed(tree: Any, axis: str, dimension: int = 0) -> Any:
    """Each array, split along `dimension` over the devices of a mesh axis."""
    devices, spec = count(axis), PartitionSpec(*[None] * dimension, axis)

    def place(array: Any) -> Array:
        if array.ndim <= dimension or array.shape[dimension] % devices:
            raise ValueError(
                f"Axis {dimension} of an array of shape {array.shape} does not divide among the "
                f"{devices} devices of {axis!r}. Pad it, or choose another number of devices."
            )
        if axis in jax.sharding.get_abstract_mesh().auto_axes and isinstance(array, Tracer):
            return jax.lax.with_sharding_constraint(array, spec)
        return (jax.reshard if isinstance(array, Tracer) else jax.device_put)(array, spec)

    return jax.tree.map(place, tree)


@compiled
def by_rows(fn: Callable[..., Any], axis: str, split: tuple, *shared: Any) -> Any:
    """`fn(*split, *shared)` on each device's rows of `split`, with the results joined by rows.

    Arrays that do not divide evenly are padded with zeros.
    """
    (own, whole), static = eqx.partition((split, shared), eqx.is_array)
    mesh = next((mesh for mesh in _meshes((own, whole)) if axis in mesh.shape), None)
    devices = count(axis) if mesh is None else mesh.shape[axis]

    def padded(array: Array) -> Array:
        return jnp.pad(array, [(0, -len(array) % devices)] + [(0, 0)] * (array.ndim - 1))

    def local(own: tuple, whole: tuple) -> Any:
        split, shared = eqx.combine((own, whole), static)
        return fn(*split, *shared)

    rows = PartitionSpec(axis)
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(rows, PartitionSpec()),
        out_specs=rows,
        axis_names={axis},
        check_vma=False,
    )(jax.tree.map(padded, own), whole)
