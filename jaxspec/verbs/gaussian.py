"""The log density of a Gaussian, from its covariance or its precision."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax.devices import compiled
from jaxspec._jax.staging import pipeline
from jaxspec.arrays import inner
from jaxspec.methods.base import AbstractMethod, Answer, Key
from jaxspec.methods.checks import as_square
from jaxspec.operators.base import AbstractOperator
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key
from jaxspec.verbs.vectors import Columns, as_columns, as_vectors, quadratic


def gaussian_logpdf(
    y: ArrayLike,
    *,
    covariance: Any = None,
    precision: Any = None,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """log N(y; 0, Σ) = −(yᵀΣ⁻¹y + log det Σ + n log 2π) / 2.

    Args:
        y: A vector, or a block with a vector in each column. Complex input has the circular
            density, −(yᴴΣ⁻¹y + log det Σ + n log π).
        covariance: Σ, a positive definite matrix.
        precision: Σ⁻¹, in place of `covariance`.
        key: As for `spectral_sum`, like `method` and `throw`.

    Returns:
        An unbiased scalar, or one for each column of y, from one determinant.

    Example:
        >>> print(f"{js.gaussian_logpdf(np.zeros(3), precision=2 * np.eye(3), key=key):.3f}")
        -1.717
    """
    if (covariance is None) == (precision is None):
        raise TypeError("Give exactly one of `covariance` and `precision`.")
    A = as_square(precision if covariance is None else covariance)
    (method, key), y = method_and_key(method, key), as_vectors(y, A)
    if not y.size:
        return jnp.zeros(y.shape[1:], A.real_dtype)
    density = _from_precision if covariance is None else from_covariance
    return delivered(*density(method, A, y, key), throw)


@pipeline
def from_covariance(method: AbstractMethod, K: AbstractOperator, y: Array, key: Key) -> Answer:
    """The log density and its status, for arguments that have been converted."""
    columns = as_columns(y, K.dtype)
    return _density(columns, *method.gaussian(K, columns.block, key))


@pipeline
def _from_precision(method: AbstractMethod, Q: AbstractOperator, y: Array, key: Key) -> Answer:
    logdet = method.trace(functions.log, Q, key)
    return _precision_density(Q, as_columns(y, Q.dtype), logdet.value, logdet.status)


@compiled
def _precision_density(Q: AbstractOperator, columns: Columns, logdet: Array, status: Any) -> Answer:
    return _density(columns, -logdet, inner(columns.block, Q.matmat(columns.block)), status)


@compiled
def _density(columns: Columns, logdet: Array, forms: Array, status: Any) -> Answer:
    parts = 2 if columns.is_split or jnp.iscomplexobj(columns.block) else 1
    forms, status = quadratic(columns, forms, status)
    total = forms + logdet + len(columns.block) * math.log(2 * math.pi / parts)
    return columns.checked(-parts / 2 * total, status)
