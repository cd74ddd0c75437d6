"""Conversion and products of arrays, in the precision and the forms that the library needs."""

from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def floating(x: Any, dtype: DTypeLike | None = None) -> Array:
    """`x` as an array of `dtype`, or else of float32 or wider. Values are rounded, and no more.

    Raises:
        ValueError: if an entry is masked or is no number, or the type's range cannot hold it.
    """
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x)):
        array = jnp.asarray(x)
        return array.astype(dtype or _floating_type(array.dtype))
    host = _numbers(x)
    return jnp.asarray(_narrowed(host, np.dtype(dtype or _floating_type(host.dtype))))


def as_data(x: Any) -> Array:
    """`x` as an array for a user's function: integers stay integers if JAX's type holds them."""
    if isinstance(x, Array):
        return x
    host = unmasked(x)
    stored = jax.dtypes.canonicalize_dtype(host.dtype)
    is_exact = host.dtype.kind in "biu" and np.all(host == host.astype(stored))
    return jnp.asarray(host) if is_exact or host.dtype.itemsize < 4 else floating(host)


def unmasked(x: Any) -> np.ndarray:
    """`x` as a NumPy array. Plain conversion would bring out the values under a mask."""
    if isinstance(x, jax.Ref):
        raise TypeError("Expected an array, not a jax.Ref. Read it first, as in `ref[...]`.")
    array = np.ma.asarray(x)
    if np.ma.is_masked(array):
        raise ValueError(
            f"This array has {np.ma.count_masked(array)} masked entries, which have no value. "
            "Leave them out, or choose their value with `.filled(value)`."
        )
    return np.asarray(array)


def _numbers(x: Any) -> np.ndarray:
    array = unmasked(x)
    # Python's long integers and pandas' nullable columns arrive as objects.
    if array.dtype == object and all(isinstance(each, Number | np.bool) for each in array.flat):
        return array.astype(complex if any(map(np.iscomplexobj, array.flat)) else float)
    if array.dtype.kind in "OSUMmT":
        raise ValueError(
            f"Expected numbers, but got {type(x).__name__} of dtype {array.dtype}. Convert dates "
            "and text to numbers, and drop or fill missing values."
        )
    return array


def _floating_type(dtype: np.dtype) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return jnp.result_type(float)
    return jax.dtypes.canonicalize_dtype(dtype if dtype.itemsize >= 4 else jnp.float32)


def _narrowed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.itemsize <= dtype.itemsize:
        return array.astype(dtype, copy=False)
    limits, sizes = np.finfo(dtype), abs(array.astype(np.result_type(array, float), copy=False))
    largest = sizes.max(initial=0, where=np.isfinite(sizes))
    # An entry may underflow if it is below the round-off of the largest, as in a kernel's tail.
    underflows = largest < limits.tiny / limits.eps and np.any((sizes > 0) & (sizes < limits.tiny))
    if underflows or largest > limits.max:
        raise ValueError(
            f"Values of size {largest:.1e} are beyond the range of {dtype}. Rescale them, or use "
            "float64 throughout, after jax.config.update('jax_enable_x64', True)."
        )
    return array.astype(dtype)


def matmul(left: Array, right: Array) -> Array:
    """A product in full precision: GPUs and TPUs otherwise round its inputs to 8 or 11 bits."""
    return jnp.matmul(left, right, precision="highest")


def adjoint_matmul(matrix: Array, block: Array) -> Array:
    """matrixᴴ block, in the form that XLA runs fastest for a narrow block."""
    return jnp.tensordot(matrix, block.conj(), (0, 0), precision="highest").conj()


def rows_at(array: Array, indices: Array) -> Array:
    """array[indices], for indices known to be in range. Checking them would cost a kernel."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def extremes(lower: Array, upper: Array) -> tuple[Array, Array]:
    """The least of one vector and the greatest of another, in one pass. They are constants."""
    infinity = jnp.asarray(jnp.inf, lower.dtype)
    return jax.lax.reduce(
        jax.lax.stop_gradient((lower, upper)),
        (infinity, -infinity),
        lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])),
        (0,),
    )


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
