"""The diagonal and other entries of f(A), without forming it."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.arrays import unmasked
from jaxspec.methods.base import AbstractMethod, Answer, Key
from jaxspec.methods.checks import as_square
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.status import Status, combined, first_failure, poisoned
from jaxspec.operators.base import Interval
from jaxspec.verbs.calling import (
    DEFAULT_METHOD,
    as_tolerance,
    delivered,
    finished,
    function_and_matrix,
    method_and_key,
)
from jaxspec.verbs.singularities import with_finite_derivatives


def diagonal(
    f: Callable[[Array], Array],
    A: Any,
    *,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """f(A)_ii for each i.

    Args:
        f: As for `spectral_sum`, like the other arguments.

    Returns:
        A real vector, with no bias. If f is positive on the spectrum then so is every entry, and
        its relative standard error is at most (2 / probes)^½. `estimate_entries` gives error bars.

    Example:
        >>> print(js.diagonal(jnp.sqrt, np.diag([1.0, 4.0, 9.0]), key=key).round())
        [1. 2. 3.]
    """
    (f, A), (method, key) = function_and_matrix(f, A), method_and_key(method, key)
    if not A.shape[0]:
        return jnp.zeros(0, A.real_dtype)
    result = with_finite_derivatives(method.entries(f, A, None, key), A, throw)
    return delivered(*_checked(result.value, result.status), throw)


def entries(
    f: Callable[[Array], Array],
    A: Any,
    rows: ArrayLike,
    cols: ArrayLike,
    *,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """f(A)[rows, cols].

    The noise of an estimate is set by the diagonal entries in its row and column, so it suits many
    entries that are not far smaller than those. For a few columns, `apply` has no noise.

    Args:
        f: As for `spectral_sum`, like `A`, `key`, `method` and `throw`.
        rows: Integers, which broadcast with `cols`. Negative ones count from the end.
        cols: See `rows`.

    Returns:
        An array of the broadcast shape, with no bias.

    Example:
        >>> print(js.entries(jnp.sqrt, np.diag([1.0, 4.0, 9.0]), [1, 2], [1, 2], key=key).round())
        [2. 3.]
    """
    (f, A), (method, key) = function_and_matrix(f, A), method_and_key(method, key)
    places, shape, inside = _places(rows, cols, A.shape[0])
    if not places[0].size:
        return jnp.zeros(shape, A.dtype)
    result = with_finite_derivatives(method.entries(f, A, places, key), A, throw)
    return delivered(*_checked(result.value.reshape(shape), inside, result.status), throw)


def estimate_entries(
    f: Callable[[Array], Array],
    A: Any,
    rows: ArrayLike,
    cols: ArrayLike,
    *,
    key: Key = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_probes: int = 4096,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = False,
) -> Estimate:
    """f(A)[rows, cols], with an error bar for each entry.

    Args:
        f: As for `entries`, like `A`, `rows` and `cols`.
        rtol: As for `estimate`, like the other arguments. Every entry must meet the tolerance.

    Returns:
        An `Estimate` whose `value` and `stderr` have the broadcast shape.

    Example:
        >>> result = js.estimate_entries(jnp.sqrt, np.diag([1.0, 4.0, 9.0]), [2], [2], key=key)
        >>> print(result.value.round(), result.stderr < 1e-3)
        [3.] [ True]
    """
    (f, A), (method, key) = function_and_matrix(f, A), method_and_key(method, key)
    places, shape, inside = _places(rows, cols, A.shape[0])
    if not places[0].size:
        zero = jnp.zeros((), A.real_dtype)
        return Estimate.of("exact", jnp.zeros(shape, A.dtype), Status.ok, Interval(zero, zero))
    tolerance = as_tolerance(rtol, atol, max_probes, A.real_dtype)
    result = with_finite_derivatives(
        method.estimate_entries(f, A, places, key, tolerance), A, throw
    )
    names = "value", "stderr", "freedom", "floor", "scatter", "magnitude"
    shaped = {name: getattr(result, name).reshape(shape) for name in names}
    result = finished(result.replace(status=combined(inside, result.status), **shaped), tolerance)
    return result.replace(value=delivered(result.value, result.status, throw))


def log_diagonal_exp(
    A: Any, *, key: Key = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """log exp(A)_ii for each i, without overflow.

    Args:
        A: As for `spectral_sum`, like the other arguments.

    Returns:
        A real vector. An estimate is unbiased before the logarithm.

    Example:
        >>> print(js.log_diagonal_exp(np.diag([100.0, 101.0, 102.0]), key=key).round(2))
        [100. 101. 102.]
    """
    A, (method, key) = as_square(A), method_and_key(method, key)
    if not A.shape[0]:
        return jnp.zeros(0, A.real_dtype)
    return delivered(*_checked(*method.log_diagonal_exp(A, key)), throw)


@compiled
def _checked(values: Array, *statuses: Any) -> Answer:
    overflow = first_failure((~jnp.isfinite(constant(values)).all(), Status.overflow))
    status = combined(*statuses, overflow)
    return poisoned(values, status), status


def _places(rows: ArrayLike, cols: ArrayLike, size: int) -> tuple[tuple[Array, Array], Any, Any]:
    """Two vectors of indices from 0, the shape that they had, and whether they were in range."""
    return _flattened(_indices(rows, size), _indices(cols, size), size)


@compiled
def _flattened(rows: Array, cols: Array, size: int) -> tuple[tuple[Array, Array], Any, Any]:
    both = jnp.stack(jnp.broadcast_arrays(rows, cols))
    status = first_failure((jnp.any((both < -size) | (both >= size)), Status.bad_index))
    i, j = ((each.ravel() % max(size, 1)).astype(jnp.int32) for each in both)
    return (i, j), both.shape[1:], status


def _indices(indices: ArrayLike, size: int) -> Array:
    array: Any = jnp.asarray(indices) if is_traced(indices) else unmasked(indices)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"Rows and columns are integers, not {array.dtype}.")
    if isinstance(array, np.ndarray) and np.any((array < -size) | (array >= size)):
        raise IndexError(
            f"Indices from {array.min()} to {array.max()} do not fit a matrix of {size} rows."
        )
    return jnp.asarray(array, int)
