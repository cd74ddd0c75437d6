"""Telling XLA what to fuse, and what to store."""

import jax.numpy as jnp
from jax import Array


def stored(block: Array) -> Array:
    """`block`, computed once. XLA would otherwise recompute a row for each gather that reads it.

    It fuses across `optimization_barrier` on a CPU, but not across a scatter to several places.
    """
    if not len(block) or block.dtype == bool:
        return block
    return block.at[jnp.full(2, len(block) - 1)].add(0, mode="drop")
