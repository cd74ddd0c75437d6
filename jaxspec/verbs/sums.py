"""Spectral sums tr f(A) = Σ f(λ_i)."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.devices import compiled
from jaxspec.arrays import floating
from jaxspec.functions import SpectralFunction, as_function
from jaxspec.methods.base import AbstractMethod, Key
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.status import Status, combined, first_failure, poisoned
from jaxspec.methods.tolerance import Tolerance
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.operators.convert import as_operator
from jaxspec.verbs.calling import (
    DEFAULT_METHOD,
    as_tolerance,
    delivered,
    finished,
    function_and_matrix,
    method_and_key,
)
from jaxspec.verbs.singularities import with_finite_derivatives

# The systematic error that a sum with no error bar may have, beyond its noise. Where f is singular
# the error is close to its bound; elsewhere the bound is several times too large.
_SINGULAR_ERROR, _SMOOTH_ERROR = 2e-3, 1e-2
# The entropy of a pure state is 0, so its error is judged in nats.
_ENTROPY_ERROR = 1e-2


def estimate(
    f: Callable[[Array], Array],
    A: Any,
    *,
    key: Key = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_probes: int = 4096,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = False,
) -> Estimate:
    """tr f(A) = Σ f(λ_i), with its error bar and status.

    Args:
        f: A smooth real function of one eigenvalue, written with JAX.
        A: A Hermitian array, sparse matrix or operator.
        key: A random key. Equal keys give equal probes. An exact answer needs none.
        rtol: Probes are added until the 95% half-width is within atol + rtol · |value|.
        atol: See `rtol`.
        max_probes: If this or round-off comes first, the status is `Status.tolerance`.
        method: How to compute the answer.
        throw: Whether a refusal raises `Refusal`, or makes the value and its gradient NaN.

    Returns:
        An `Estimate`.

    Example:
        >>> result = js.estimate(jnp.log, 2 * np.eye(3), key=key, rtol=1e-3)
        >>> print(f"{result.value:.3f} {result.ok}")
        2.079 True
    """
    f, A = function_and_matrix(f, A)
    tolerance = as_tolerance(rtol, atol, max_probes, A.real_dtype)
    result = finished(_trace(f, A, key, method, throw, tolerance), tolerance)
    return result.replace(value=delivered(result.value, result.status, throw))


def spectral_sum(
    f: Callable[[Array], Array],
    A: Any,
    *,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """tr f(A) = Σ f(λ_i), with no bias in the value or in the gradient.

    Args:
        f: A smooth real function of one eigenvalue, written with JAX.
        A: A Hermitian array, sparse matrix or operator.
        key: A random key. Equal keys give equal probes. An exact answer needs none.
        method: How to compute the answer.
        throw: Whether a refusal raises `Refusal`, or makes the value and its gradient NaN.

    Returns:
        A real scalar.

    Example:
        >>> print(f"{js.spectral_sum(jnp.tanh, 2 * np.eye(3), key=key):.3f}")
        2.892
    """
    result = _trace(*function_and_matrix(f, A), key, method, throw)
    return delivered(*_value(result, 0.0), throw)


def logdet(
    A: Any, *, key: Key = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """log det A = Σ log λ_i.

    Args:
        A: A positive definite array, sparse matrix or operator.
        key: As for `spectral_sum`, like `method` and `throw`.

    Returns:
        A real scalar, with no bias in the value or in the gradient.

    Example:
        >>> print(f"{js.logdet(2 * np.eye(3), key=key):.3f}")
        2.079
    """
    # A matrix whose round-off would swamp this sum has been refused as ill-conditioned.
    result = finished(_trace(*function_and_matrix(functions.log, A), key, method, throw), None)
    return delivered(result.value, result.status, throw)


def trace_inverse(
    A: Any, *, key: Key = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """tr A⁻¹ = Σ 1/λ_i.

    Args:
        A: A positive definite array, sparse matrix or operator.
        key: As for `spectral_sum`, like `method` and `throw`.

    Returns:
        A real scalar, with no bias in the value or in the gradient.

    Example:
        >>> print(f"{js.trace_inverse(2 * np.eye(3), key=key):.3f}")
        1.500
    """
    return spectral_sum(functions.inverse, A, key=key, method=method, throw=throw)


def von_neumann_entropy(
    rho: Any, *, key: Key = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """−tr ρ log ρ = −Σ λ_i log λ_i.

    Args:
        rho: A positive semidefinite matrix, which is not normalized for you. If it is singular,
            only `operators.Gram(X)` has a finite derivative.
        key: As for `spectral_sum`, like `method` and `throw`.

    Returns:
        The entropy in nats.

    Example:
        >>> print(f"{js.von_neumann_entropy(np.eye(3) / 3, key=key):.3f}")
        1.099
    """
    result = _trace(*function_and_matrix(functions.xlogx, rho), key, method, throw)
    return -delivered(*_value(result, _ENTROPY_ERROR), throw)


def log_trace_exp(
    A: Any, *, key: Key = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """log tr exp(A) = log Σ exp λ_i, without overflow.

    Args:
        A: A Hermitian array, sparse matrix or operator.
        key: As for `spectral_sum`, like `method` and `throw`.

    Returns:
        A real scalar. An estimate is unbiased before the logarithm.

    Example:
        >>> print(f"{js.log_trace_exp(200 * np.eye(3), key=key):.2f}")
        201.10
    """
    result = _trace(*function_and_matrix(functions.relative_exp, A), key, method, throw)
    return delivered(*_logarithm(result), throw)


def nuclear_norm(
    X: Any,
    *,
    smoothing: ArrayLike = 0.0,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """Σ (σ_i² + smoothing)^½ over the min(rows, columns) singular values of X.

    Args:
        X: Any matrix.
        smoothing: It bounds the curvature and lowers the degree. Without it, an estimate is refused
            if singular values that it cannot resolve could matter.
        key: As for `spectral_sum`, like `method` and `throw`.

    Returns:
        A real scalar, with no bias in the value or in the gradient.

    Example:
        >>> print(f"{js.nuclear_norm(np.diag([1.0, -2.0, 3.0]), key=key):.3f}")
        6.000
    """
    result = _singular_sum(functions.power(0.5), X, smoothing, key, method, throw)
    return delivered(*_value(result, 0.0), throw)


def schatten_norm(
    X: Any,
    p: float | Array,
    *,
    smoothing: ArrayLike = 0.0,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """(Σ (σ_i² + smoothing)^(p/2))^(1/p) over the singular values of X.

    Args:
        X: Any matrix.
        p: A finite power above 0.
        smoothing: As for `nuclear_norm`.
        key: As for `spectral_sum`, like `method` and `throw`.

    Returns:
        A real scalar. An estimate is unbiased before the root.

    Example:
        >>> print(f"{js.schatten_norm(np.diag([1.0, 2.0, 2.0]), 2, key=key):.3f}")
        3.000
    """
    if not is_traced(p) and not (np.ndim(p) == 0 and 0 < p < np.inf):
        raise ValueError(f"A Schatten norm needs a finite p > 0, not {p}.")
    result = _singular_sum(functions.relative_power(p / 2), X, smoothing, key, method, throw)
    return delivered(*_root(result, jnp.asarray(p, result.value.dtype)), throw)


def _trace(
    f: SpectralFunction,
    A: AbstractOperator,
    key: Key,
    method: AbstractMethod,
    throw: bool,
    tolerance: Tolerance | None = None,
) -> Estimate:
    method, key = method_and_key(method, key)
    if not A.shape[0]:
        return _empty_sum(A)
    return with_finite_derivatives(method.trace(f, A, key, tolerance), A, throw)


def _singular_sum(
    f: SpectralFunction, X: Any, smoothing: ArrayLike, key: Key, method: AbstractMethod, throw: bool
) -> Estimate:
    if np.ndim(smoothing) or not (is_traced(smoothing) or np.asarray(smoothing) >= 0):
        raise ValueError(f"`smoothing` is one number, and cannot be negative, not {smoothing}.")
    X, (method, key) = as_operator(X), method_and_key(method, key)
    X = X if X.shape[0] >= X.shape[1] else X.H
    if not X.shape[1]:
        return _empty_sum(X)
    smoothing = floating(smoothing, X.real_dtype)
    result = method.singular_sum(as_function(f, X.real_dtype), X, smoothing, key)
    return with_finite_derivatives(result, smoothing, throw)


def _empty_sum(A: AbstractOperator) -> Estimate:
    zero = jnp.zeros((), A.real_dtype)
    return Estimate.of("exact", zero, Status.ok, Interval(zero, zero))


@compiled
def _value(result: Estimate, allowed: float) -> tuple[Array, Any]:
    """The value alone, refused if its systematic error is above its noise, and is not small."""
    result = finished(result, None)
    relative = jnp.where(result.singular, _SINGULAR_ERROR, _SMOOTH_ERROR)
    swamped = result.floor > jnp.maximum(
        2 * result.scatter, jnp.maximum(relative * result.magnitude, allowed)
    )
    failure = first_failure(
        (swamped & result.singular, Status.near_singular), (swamped, Status.round_off)
    )
    return poisoned(result.value, failure), combined(result.status, failure)


@compiled
def _logarithm(result: Estimate) -> tuple[Array, Any]:
    result = finished(result, None)
    lost = (result.value < 0) | (result.floor > 0.1 * result.value)
    status = combined(result.status, first_failure((lost, Status.round_off)))
    return poisoned(jnp.log(result.value) + result.bounds.upper, status), status


@compiled
def _root(result: Estimate, p: Array) -> tuple[Array, Any]:
    """Round-off can take a sum of zeros below 0, where the root and its slope are taken as 0."""
    total, status = _value(result, 0.0)
    root = jnp.where(total <= 0, 1, total) ** (1 / p)
    return jnp.where(total <= 0, 0, root * jnp.sqrt(abs(result.bounds.upper))), status
