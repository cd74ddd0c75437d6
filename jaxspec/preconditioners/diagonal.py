"""Jacobi's preconditioner, which needs nothing but the diagonal."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.arrays import extremes
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.diagonal import Diagonal


@eqx.filter_jit
def jacobi(operator: AbstractOperator) -> Preconditioner | None:
    """W = |diag A|^−½, with 1 in place of a zero.

    Args:
        operator: a square operator.

    Returns:
        The preconditioner, or None if the diagonal is not known.

    Example:
        >>> A = js.operators.Diagonal([1, 4])
        >>> print(f"{js.operators.jacobi(A).logdet:.3f}")
        1.386
    """
    diagonal = operator.diagonal()
    if diagonal is None:
        return None
    return Preconditioner(Diagonal(unit_scaling(diagonal)), log_product(_nonzero(abs(diagonal))))


def unit_scaling(diagonal: Array) -> Array:
    """Jacobi's scaling |d|^−½, with 1 in place of a zero."""
    return jax.lax.rsqrt(_nonzero(abs(diagonal)))


def gentle_scaling(diagonal: Array) -> Array:
    """One number for all rows, which keeps a shift flat, unless the diagonal varies 100-fold."""
    size = _nonzero(abs(diagonal))
    least, greatest = extremes(size, size)
    return jax.lax.rsqrt(jnp.where(greatest / 100 > least, size, greatest))


def log_product(values: Array) -> Array:
    """Σ log values. Centering keeps the round-off from growing with their common scale."""
    logs = jnp.log(values)
    center = jnp.sum(logs) / max(logs.size, 1)
    return logs.size * center + jnp.sum(logs - center)


def _nonzero(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)
