"""A function of two points on a block of pairs, in the layouts that XLA vectorizes.

The points of the columns lie along the last axis, so that every inner loop runs over columns.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxspec._jax.closures import Closure
from jaxspec._jax.fusion import stored
from jaxspec._jax.unrolling import unrolled
from jaxspec.arrays import matmul

# The pairs in a tile that stays in a CPU's cache, even with a derivative for each coordinate.
PAIRS = 2**17


def pieces(array: Array, padding: str, most: int) -> Array:
    """The first axis cut into equal pieces of at most `most`."""
    count = -(-len(array) // most)
    size = -(-len(array) // count)
    widths = [(0, count * size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, widths, padding).reshape(count, size, *array.shape[1:])


def on_pairs(function: Closure, rows: Array, cols: Array) -> Any:
    """function(rows[i], cols[..., j]), with i and j as the last two axes of each result."""
    along_row = jax.vmap(unrolled, (None, None, -1), -1)
    # XLA leaves the loop scalar if it fuses the slice that these came from.
    return jax.vmap(along_row, (None, 0, None), -2)(function, stored(rows), stored(cols))


def gradients(function: Any, moving: Any, rows: Array, cols: Array) -> Any:
    """`on_pairs` for the gradient of a callable pytree in those of its leaves that are `moving`."""
    leaves, rest = eqx.partition(function, moving)

    def gradient(left: Array, right: Array) -> Any:
        return jax.grad(lambda leaves: eqx.combine(leaves, rest)(left, right))(leaves)

    return on_pairs(Closure(gradient, rows[0], cols[..., 0]), rows, cols)


@eqx.filter_custom_jvp
def tile(function: Closure, rows: Array, cols: Array) -> Array:
    """`on_pairs` for a scalar function, with a faster derivative in a few parameters."""
    return on_pairs(function, rows, cols)


@tile.def_jvp
def _tile_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (function, rows, cols), changes = primals, jax.tree.leaves(tangents[0])
    # With many parameters, as in a network, the work that belongs to one point must be shared.
    is_few = 0 < sum(change.size for change in changes) <= 32 + 2 * rows[0].size
    is_real = not any(map(jnp.iscomplexobj, (function.result, *changes)))
    if jax.tree.leaves(tangents[1:]) or not (is_few and is_real):
        return eqx.filter_jvp(on_pairs, primals, tangents)

    def term(change: Array, slopes: Array) -> Array:
        # XLA's sums over these axes are slow. So the forward pass adds term by term, and this
        # broadcast transposes to a product with ones.
        column = jnp.broadcast_to(change[..., None, None], (*slopes.shape[:-1], 1))
        spread = matmul(column, jnp.ones((1, slopes.shape[-1]), slopes.dtype))
        return jnp.asarray(sum(jnp.unstack((spread * slopes).reshape(-1, *slopes.shape[-2:]))))

    moving = jax.tree.map(lambda _, change: change is not None, function, tangents[0])
    terms = map(
        term, changes, jax.tree.leaves(gradients(function, moving, rows, cols)), strict=False
    )
    values = tile(*primals)
    return values, jnp.astype(sum(terms), values.dtype)
