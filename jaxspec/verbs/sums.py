"""Spectral sums tr f(A) = Σ f(λ_i).

Every verb here takes the same keywords:

- `key`: a random key. Equal keys give equal probes. `Exact` needs none.
- `method`: `Chebyshev()`, `Lanczos()` or `Exact()`.
- `throw`: whether a failed precondition raises an error, or makes the value and gradient NaN.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax.devices import compiled
from jaxspec.methods.base import AbstractMethod, Estimate
from jaxspec.methods.checks import as_square
from jaxspec.methods.status import Status, combined, first_failure, poisoned
from jaxspec.methods.tolerance import Problem, Tolerance, once, until
from jaxspec.operators import AbstractOperator, Gram, Interval, as_operator
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key


def estimate(
    f: Callable[[Array], Array],
    A: Any,
    *,
    key: Array | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_probes: int = 4096,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = False,
) -> Estimate:
    """tr f(A) for a Hermitian A, with its error bar and status.

    With a tolerance, it adds probes until the 95% half-width is within atol + rtol · |value|. If
    `max_probes` or round-off stops it first, the status is `Status.tolerance`.
    """
    operator = as_square(A)
    method, key = method_and_key(method, key)
    f, tolerance = functions.as_function(f, operator.real_dtype), None
    if rtol is not None or atol is not None:
        limits = [0.0 if limit is None else limit for limit in (rtol, atol)]
        if any(
            not isinstance(limit, Tracer) and not np.greater_equal(limit, 0) for limit in limits
        ):
            raise ValueError(f"A tolerance cannot be negative or NaN: rtol={rtol}, atol={atol}.")
        relative, absolute = (jnp.asarray(limit, operator.real_dtype) for limit in limits)
        tolerance = Tolerance(relative, absolute, jnp.asarray(max_probes, jnp.int32))
    result = _estimate((method, f, operator), key, tolerance)
    if not throw:
        return result
    return eqx.tree_at(lambda x: x.value, result, delivered(result.value, result.status, throw))


@compiled
def _estimate(problem: Problem, key: Array, tolerance: Tolerance | None) -> Estimate:
    operator = problem[2]
    if operator.shape[0] == 0:
        zero, none = jnp.zeros((), operator.real_dtype), jnp.int32(0)
        return Estimate(
            zero, zero, Status.ok, Interval(zero, zero), none, none, none, zero + 1, zero
        )
    result = once(problem, key) if tolerance is None else until(problem, key, tolerance)
    status = combined(result.status, first_failure((~jnp.isfinite(result.value), Status.overflow)))
    return eqx.tree_at(
        lambda x: (x.value, x.stderr, x.status),
        result,
        (poisoned(result.value, status), poisoned(result.stderr, status), status),
    )


def spectral_sum(
    f: Callable[[Array], Array],
    A: Any,
    *,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """An unbiased estimate of tr f(A), for a Hermitian A and any smooth f written with JAX."""
    result = estimate(f, A, key=key, method=method)
    return delivered(result.value, result.status, throw)


def logdet(
    A: Any, *, key: Array | None = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """An unbiased estimate of log det A, for a positive definite A."""
    return spectral_sum(functions.log, A, key=key, method=method, throw=throw)


def trace_inverse(
    A: Any, *, key: Array | None = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """An unbiased estimate of tr A⁻¹, for a positive definite A."""
    return spectral_sum(functions.inverse, A, key=key, method=method, throw=throw)


def von_neumann_entropy(
    rho: Any,
    *,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """An unbiased estimate of −tr ρ log ρ in nats, for a positive semidefinite ρ as given."""
    return -spectral_sum(functions.xlogx, rho, key=key, method=method, throw=throw)


def log_trace_exp(
    A: Any, *, key: Array | None = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Array:
    """log tr exp(A), without overflow. The estimate is unbiased before the logarithm."""
    result = estimate(functions.relative_exp, A, key=key, method=method)
    value, status = _logarithm(result)
    return delivered(value, status, throw)


@jax.jit
def _logarithm(result: Estimate) -> tuple[Array, Any]:
    lost = (result.probes > 0) & ((result.value <= 0) | (result.floor > 0.1 * result.value))
    status = combined(result.status, first_failure((lost, Status.round_off)))
    return poisoned(jnp.log(result.value) + result.bounds.upper, status), status


def nuclear_norm(
    X: Any,
    *,
    smoothing: ArrayLike = 0.0,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """Σ (σ_i² + smoothing)^½ over the min(rows, columns) singular values of X.

    It is unbiased for smoothing > 0, which also bounds the gradient and lowers the degree.
    """
    gram = _smoothed_gram(X, smoothing)
    return spectral_sum(functions.power(0.5), gram, key=key, method=method, throw=throw)


def schatten_norm(
    X: Any,
    p: float | Array,
    *,
    smoothing: ArrayLike = 0.0,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """(Σ (σ_i² + smoothing)^(p/2))^(1/p), for p > 0. The estimate is unbiased before the root."""
    if not isinstance(p, Tracer) and not (np.ndim(p) == 0 and 0 < p < np.inf):
        raise ValueError(f"A Schatten norm needs a finite p > 0, not {p}.")
    gram = _smoothed_gram(X, smoothing)
    result = estimate(functions.relative_power(p / 2), gram, key=key, method=method)
    return delivered(_root(result, p), result.status, throw)


@jax.jit
def _root(result: Estimate, p: ArrayLike) -> Array:
    """Round-off can take a sum of zeros below 0, where the root and its slope are taken as 0."""
    total = result.value
    root = jnp.where(total <= 0, 1, total) ** (1 / jnp.asarray(p, total.dtype))
    return jnp.where(total <= 0, 0, root * jnp.sqrt(abs(result.bounds.upper)))


def _smoothed_gram(X: Any, smoothing: Any) -> AbstractOperator:
    """The smaller of XᴴX and XXᴴ, shifted."""
    if not isinstance(smoothing, Tracer) and np.any(np.asarray(smoothing) < 0):
        raise ValueError(f"`smoothing` cannot be negative, but it is {smoothing}.")
    operator = as_operator(X)
    return Gram(operator if operator.shape[0] >= operator.shape[1] else operator.H).shift(smoothing)
