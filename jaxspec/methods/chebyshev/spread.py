"""Probes spread over an axis of a mesh, with no communication during the recurrence."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxspec._jax.devices import count
from jaxspec.methods.chebyshev.moments import Run
from jaxspec.methods.chebyshev.truncation import WATCHED


def spread(
    axis: str, moments: Callable[..., tuple[Array, Run]], mapped: Any, block: Array, *rest: Any
) -> tuple[Array, Run]:
    """`moments(mapped, block, *rest)`, with each device along `axis` taking some of the columns.

    Every device also runs the columns that choose the degree, and so chooses the same one.
    """
    devices = count(axis)
    width, watched = block.shape[1], lax.stop_gradient(block[:, :WATCHED])
    shared, static = eqx.partition((mapped, watched, rest), eqx.is_array)

    def local(shared: Any, own: Array) -> tuple[Array, Run]:
        mapped, watched, rest = eqx.combine(shared, static)
        found, run = moments(mapped, jnp.hstack([watched, own]), *rest)
        return found[:, watched.shape[1] :], jax.tree.map(lambda x: x[None], run)

    columns = PartitionSpec(None, axis)
    found, runs = jax.shard_map(
        local,
        in_specs=(PartitionSpec(), columns),
        out_specs=(columns, PartitionSpec(axis)),
        axis_names={axis},
        check_vma=False,
    )(shared, jnp.pad(block, ((0, 0), (0, -width % devices))))
    escape = runs.escape[jnp.argmax(runs.escape != 0)]
    return found[:, :width], Run(runs.sure.max(), runs.reached.max(), escape)
