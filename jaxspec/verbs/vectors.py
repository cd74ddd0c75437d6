"""A user's vectors as the block that a method takes, and the way back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.arrays import floating, normalized
from jaxspec.methods.status import Status, combined, first_failure, poisoned
from jaxspec.operators.base import AbstractOperator


def as_vectors(v: ArrayLike, A: AbstractOperator) -> Array:
    """A vector or a block that fits the operator, in its precision."""
    vectors = floating(v)
    if vectors.ndim not in (1, 2) or len(vectors) != A.shape[0]:
        raise ValueError(
            f"A matrix of shape {A.shape} takes a vector of shape ({A.shape[0]},) or "
            f"a block of shape ({A.shape[0]}, columns), not shape {vectors.shape}."
        )
    return vectors.astype(jnp.result_type(A.dtype, 1j) if jnp.iscomplexobj(vectors) else A.dtype)


class Columns(NamedTuple):
    """Vectors as a block of the operator's dtype, each column divided by its largest entry."""

    block: Array
    sizes: Array
    status: Any
    shape: tuple[int, ...]
    is_split: bool
    """Whether the columns are real parts and then imaginary parts, for a real operator."""

    def checked(self, result: Array, status: Any) -> tuple[Array, Any]:
        """The result, NaN if the vectors or the method were refused, and its status."""
        overflow = first_failure((~jnp.isfinite(constant(result)).all(), Status.overflow))
        status = combined(self.status, status, overflow)
        return poisoned(result, status), status


@compiled
def as_columns(vectors: Array, dtype: Any) -> Columns:
    """The columns of what `as_vectors` returned, for an operator of this dtype."""
    block = vectors if vectors.ndim == 2 else vectors[:, None]
    is_split = block.dtype != dtype
    block = jnp.hstack([block.real, block.imag]) if is_split else block
    status = first_failure((~jnp.isfinite(constant(block)).all(), Status.bad_vector))
    block, sizes = normalized(block)
    return Columns(block, sizes[0], status, vectors.shape, is_split)


@compiled
def linear(columns: Columns, images: Array, status: Any) -> tuple[Array, Any]:
    """The checked results for the vectors, from those of a linear map on the columns."""
    images = images * columns.sizes[None, :]
    images = jax.lax.complex(*jnp.split(images, 2, axis=1)) if columns.is_split else images
    return columns.checked(images.reshape(columns.shape), status)


@compiled
def quadratic(columns: Columns, forms: Array, status: Any) -> tuple[Array, Any]:
    """The same for a Hermitian form."""
    forms = forms * columns.sizes * columns.sizes
    forms = forms.reshape(2, len(forms) // 2).sum(axis=0) if columns.is_split else forms
    return columns.checked(forms.reshape(columns.shape[1:]), status)
