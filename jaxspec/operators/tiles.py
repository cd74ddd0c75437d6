"""A function of two points on a block of pairs, in the layouts that XLA vectorizes.

The points of the columns lie along the last axis, so that every inner loop runs over columns.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec._jax.closures import Closure
from jaxspec._jax.fusion import stored
from jaxspec._jax.unrolling import unrolled

# The pairs in a tile that stays in a CPU's cache, even with a derivative for each coordinate.
PAIRS = 2**17


def pieces(array: Array, padding: str, most: int) -> Array:
    """The first axis cut into equal pieces of at most `most`."""
    count = -(-len(array) // most)
    size = -(-len(array) // count)
    widths = [(0, count * size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, widths, padding).reshape(count, size, *array.shape[1:])


def tile(function: Closure, rows: Array, cols: Array) -> Array:
    """function(rows[i], cols[..., j]), at (i, j)."""
    along_row = jax.vmap(unrolled, (None, None, -1), -1)
    # XLA leaves the loop scalar if it fuses the slice that these came from.
    return jax.vmap(along_row, (None, 0, None), -2)(function, stored(rows), stored(cols))
