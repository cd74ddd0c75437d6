"""An operator given as a function of one vector."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxspec._jax.closures import Closure
from jaxspec.arrays import as_data
from jaxspec.operators.base import AbstractOperator, require_size


class Matvec(AbstractOperator):
    """The linear map v ↦ fn(v, *args), for v a vector or a pytree shaped like `like`.

    `like` holds arrays or `jax.ShapeDtypeStruct`s. Gradients reach `args` and whatever `fn` closes
    over. As a matrix, it acts on the leaves of v flattened and joined in pytree order.

    Args:
        fn: a linear function of its first argument.
        like: an example of that argument.
        args: its further arguments.

    Example:
        >>> js.operators.Matvec(jnp.flip, like=jnp.zeros(2)).to_dense().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """

    product: Closure

    def __init__(self, fn: Callable[..., Any], like: Any, args: Sequence[Any] = ()) -> None:
        leaves = jax.tree.leaves(like)
        if not leaves or not all(hasattr(leaf, "shape") for leaf in leaves):
            raise TypeError("`like` is an example of the vector, such as jnp.zeros(n), not a size.")
        if not isinstance(args, tuple | list):
            raise TypeError("`args` is a tuple of fn's further arguments: write args=(x,).")
        args = jax.tree.map(lambda x: as_data(x) if isinstance(x, np.ndarray) else x, args)
        dtype = jnp.result_type(jnp.float32, *(leaf.dtype for leaf in leaves))

        def product(vector: Array) -> Array:
            _, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, _as_floats(like, dtype)))
            with jax.default_matmul_precision("highest"):
                return ravel_pytree(fn(unravel(vector), *args))[0]

        size = sum(math.prod(leaf.shape) for leaf in leaves)
        require_size(size)
        self.product = Closure(product, jax.ShapeDtypeStruct((size,), dtype))
        if self.product.result.dtype != dtype:
            # A complex or wider matrix acts on vectors of its own dtype.
            dtype = jnp.result_type(dtype, self.product.result.dtype)
            self.product = Closure(
                lambda vector: product(vector).astype(dtype), jax.ShapeDtypeStruct((size,), dtype)
            )

    @property
    def shape(self) -> tuple[int, int]:
        return (self.product.result.size, self.product.arguments[0].size)

    @property
    def dtype(self) -> np.dtype:
        return self.product.result.dtype

    def matmat(self, block: Array) -> Array:
        if jnp.iscomplexobj(block) and self.dtype == self.real_dtype:
            return self.matmat(block.real) + 1j * self.matmat(block.imag)
        image = jax.vmap(self.product, in_axes=1, out_axes=1)(block.astype(self.dtype))
        return image.astype(jnp.result_type(image, block))


def _as_floats(like: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), like)
