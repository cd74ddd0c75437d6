"""The diagonal and other entries of f(A), without forming it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax import derivatives
from jaxspec._jax.devices import compiled
from jaxspec.functions import SpectralFunction
from jaxspec.methods import exact
from jaxspec.methods.base import AbstractMethod
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.chebyshev import entries as probing
from jaxspec.methods.checks import as_square
from jaxspec.methods.status import Status, combined, first_failure, poisoned
from jaxspec.operators import AbstractOperator
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key


def diagonal(
    f: Callable[[Array], Array],
    A: Any,
    *,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """An unbiased estimate of the diagonal of f(A), a real vector, for a Hermitian A.

    If f is positive on the spectrum then so is every entry, and its relative standard error is at
    most (2 / probes)^½.
    """
    operator, (method, key) = as_square(A), _method_and_key(method, key)
    f = functions.as_function(f, operator.real_dtype)
    return delivered(*_entries(method, f, operator, None, key), throw)


def entries(
    f: Callable[[Array], Array],
    A: Any,
    rows: ArrayLike,
    cols: ArrayLike,
    *,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """An unbiased estimate of f(A)[rows, cols], for integer arrays that broadcast.

    The noise of an entry is set by the diagonal entries in its row and column, so this suits many
    entries that are not far smaller than those. For a few columns, `apply` has no noise.
    """
    operator, (method, key) = as_square(A), _method_and_key(method, key)
    f = functions.as_function(f, operator.real_dtype)
    i, j = jnp.broadcast_arrays(*(_indices(x, operator.shape[0]) for x in (rows, cols)))
    values, status = _entries(method, f, operator, (i.ravel(), j.ravel()), key)
    return delivered(values.reshape(i.shape), status, throw)


def log_diagonal_exp(
    A: Any, *, key: Array | None = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """log exp(A)_ii for each i, without overflow. The estimate is unbiased before the logarithm."""
    operator, (method, key) = as_square(A), _method_and_key(method, key)
    return delivered(*_log_diagonal_exp(method, operator, key), throw)


@compiled
def _entries(
    method: AbstractMethod,
    f: SpectralFunction,
    operator: AbstractOperator,
    places: tuple[Array, Array] | None,
    key: Array,
) -> tuple[Array, Any]:
    size = operator.shape[0]
    like = jax.ShapeDtypeStruct((size,), operator.real_dtype)
    if places is not None:
        like = jax.ShapeDtypeStruct(places[0].shape, operator.dtype)
    if like.size == 0:
        return jnp.zeros_like(like), Status.ok
    if isinstance(method, Chebyshev):
        wrapped = None if places is None else (places[0] % size, places[1] % size)
        values, status = derivatives.array(probing.entries, like, method, f, operator, wrapped, key)
    else:
        found = exact.decompose(f, exact.dense(operator))
        matrix, status = found.apply(f.below(found.hull.upper)), found.status
        values = jnp.diagonal(matrix).real if places is None else matrix[places]
    if places is not None:
        indices = jnp.stack(places)
        outside = jnp.any((indices < -size) | (indices >= size))
        status = combined(first_failure((outside, Status.bad_index)), status)
    return poisoned(values, status), status


@compiled
def _log_diagonal_exp(
    method: AbstractMethod, operator: AbstractOperator, key: Array
) -> tuple[Array, Any]:
    like = jax.ShapeDtypeStruct(operator.shape[:1], operator.real_dtype)
    if like.size == 0:
        return jnp.zeros_like(like), Status.ok
    if isinstance(method, Chebyshev):
        values, status = derivatives.array(probing.log_diagonal_exp, like, method, operator, key)
    else:
        found = exact.decompose(functions.relative_exp, exact.dense(operator))
        relative = jnp.diagonal(found.apply(functions.relative_exp.below(found.hull.upper))).real
        # An eigenvector's entries err by ε, unless the matrix splits into blocks.
        lost = relative.min() < (100 * jnp.finfo(like.dtype).eps) ** 2
        status = combined(found.status, first_failure((lost, Status.round_off)))
        values = jnp.log(relative) + found.hull.upper
    return poisoned(values, status), status


def _method_and_key(method: AbstractMethod, key: Array | None) -> tuple[AbstractMethod, Array]:
    method, key = method_and_key(method, key)
    if method.needs_key and not isinstance(method, Chebyshev):
        raise ValueError("Entries of f(A) need the method Chebyshev() or Exact().")
    return method, key


def _indices(indices: ArrayLike, size: int) -> Array:
    array = indices if isinstance(indices, Tracer) else np.asarray(indices)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"Rows and columns are integers, not {array.dtype}.")
    if isinstance(array, np.ndarray) and np.any((array < -size) | (array >= size)):
        raise IndexError(
            f"Indices from {array.min()} to {array.max()} do not fit a matrix of {size} rows."
        )
    return jnp.asarray(array, jnp.int32)
