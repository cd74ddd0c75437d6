"""Functions of a matrix times given vectors: f(A)v, vᴴf(A)v and A⁻¹b."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax.control_flow import is_traced
from jaxspec.methods.base import AbstractMethod, Key
from jaxspec.methods.checks import as_square
from jaxspec.operators.base import AbstractOperator
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, function_and_matrix, method_and_key
from jaxspec.verbs.vectors import as_columns, as_vectors, linear, quadratic


def apply(
    f: Callable[[Array], Array],
    A: Any,
    v: ArrayLike,
    rtol: ArrayLike | None = None,
    *,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """f(A) v = Σ f(λ_i) u_i u_iᴴ v.

    Args:
        f: A smooth real function of one eigenvalue, written with JAX.
        A: A Hermitian matrix, in whose precision the work is done.
        v: A vector, or a block with a vector in each column.
        rtol: The error allowed in each column, relative to ‖f(A) v‖; no key is then needed. Without
            it the result is unbiased, aims at 1e-5, and is refused if it could be 1% off.
        key: As for `spectral_sum`, like `method` and `throw`.

    Returns:
        An array shaped as v.

    Example:
        >>> print(js.apply(jnp.sqrt, np.diag([1.0, 4.0, 9.0]), np.ones(3), 1e-4).round())
        [1. 2. 3.]
    """
    (f, A), (method, key) = function_and_matrix(f, A), method_and_key(method, key)
    v, rtol = as_vectors(v, A), _as_rtol(rtol, A)
    if not v.size:
        return v
    columns = as_columns(v, A.dtype)
    return delivered(*linear(columns, *method.product(f, A, columns.block, key, rtol)), throw)


def quadratic_form(
    f: Callable[[Array], Array],
    A: Any,
    v: ArrayLike,
    rtol: ArrayLike | None = None,
    *,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """vᴴ f(A) v = Σ f(λ_i) |u_iᴴ v|², for half the products of `apply`.

    Args:
        f: As for `apply`, like the other arguments.
        rtol: The error allowed, relative to |vᴴ f(A) v|.

    Returns:
        A real scalar, or one for each column of v.

    Example:
        >>> print(f"{js.quadratic_form(jnp.sqrt, np.diag([1.0, 4.0, 9.0]), np.ones(3), 1e-4):.3f}")
        6.000
    """
    (f, A), (method, key) = function_and_matrix(f, A), method_and_key(method, key)
    v, rtol = as_vectors(v, A), _as_rtol(rtol, A)
    if not v.size:
        return jnp.zeros(v.shape[1:], A.real_dtype)
    columns = as_columns(v, A.dtype)
    return delivered(*quadratic(columns, *method.forms(f, A, columns.block, key, rtol)), throw)


def solve(
    A: Any,
    b: ArrayLike,
    rtol: ArrayLike | None = None,
    *,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """A⁻¹b, with the implicit derivative dx = A⁻¹(db − dA x).

    Args:
        A: A positive definite matrix, in whose precision the work is done.
        b: A vector, or a block with a vector in each column.
        rtol: Each column ends with ‖b − Ax‖ ≤ rtol · ‖b‖, or the call is refused. The default aims
            at 1e-6 in float32 and 1e-12 in float64, and accepts 8e-3 and 2e-5.
        key: Optional: it seeds the preconditioner.
        method: `Chebyshev` runs conjugate gradients for up to `max_degree` steps, with any
            preconditioner that was prepared for `log`.
        throw: As for `spectral_sum`.

    Returns:
        An array shaped as b.

    Example:
        >>> print(js.solve(2 * np.eye(3), np.ones(3)).round(3))
        [0.5 0.5 0.5]
    """
    A, (method, key) = as_square(A), method_and_key(method, key)
    b, rtol = as_vectors(b, A), _as_rtol(rtol, A)
    if not b.size:
        return b
    columns = as_columns(b, A.dtype)
    return delivered(*linear(columns, *method.solve(A, columns.block, key, rtol, throw)), throw)


def _as_rtol(rtol: ArrayLike | None, A: AbstractOperator) -> Array | None:
    if rtol is None:
        return None
    if np.ndim(rtol) != 0 or not (is_traced(rtol) or 0 < np.asarray(rtol) < 1):
        raise ValueError(f"`rtol` is a relative error between 0 and 1, such as 1e-6, not {rtol}.")
    return jnp.asarray(rtol, A.real_dtype)
