"""Conversion and products of arrays, in the precision and the forms that the library needs."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def floating(x: ArrayLike) -> Array:
    """`x` as an array of float32 or wider: integers, booleans and half precision are promoted."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x.astype(jnp.result_type(float))
    return x.astype(x.dtype if x.dtype.itemsize >= 4 else jnp.float32)


def matmul(left: Array, right: Array) -> Array:
    """A product in full precision: GPUs and TPUs otherwise round its inputs to 8 or 11 bits."""
    return jnp.matmul(left, right, precision="highest")


def adjoint_matmul(matrix: Array, block: Array) -> Array:
    """matrixᴴ block, in the form that XLA runs fastest for a narrow block."""
    return jnp.tensordot(matrix, block.conj(), (0, 0), precision="highest").conj()


def stored(block: Array) -> Array:
    """`block`, computed once. XLA would otherwise recompute a row for each gather that reads it.

    It fuses across `optimization_barrier` on a CPU, but not across a scatter to several places.
    """
    if not len(block) or block.dtype == bool:
        return block
    return block.at[jnp.full(2, len(block) - 1)].add(0, mode="drop")


def inner(left: Array, right: Array) -> Array:
    """Re xᴴy for each pair of columns."""
    if left.shape[1] == right.shape[1] == 1:
        # XLA sums a flat vector five times faster than a column.
        return jnp.sum((left.ravel().conj() * right.ravel()).real, keepdims=True)
    return jnp.sum((left.conj() * right).real, axis=0)


def normalized(block: Array) -> tuple[Array, Array]:
    """Each column over its largest entry, so that squares stay in range, and those constants."""
    sizes = jnp.max(abs(jax.lax.stop_gradient(block)), axis=0, keepdims=True, initial=0)
    sizes = jnp.where(sizes > 0, sizes, 1)
    return block / sizes, sizes
