"""Jacobi's preconditioner, which needs nothing but the diagonal."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.diagonal import Diagonal


@eqx.filter_jit
def jacobi(operator: AbstractOperator) -> Preconditioner | None:
    """W = |diag A|^−½, with 1 in place of a zero."""
    diagonal = operator.diagonal()
    if diagonal is None:
        return None
    size = _nonzero(abs(diagonal))
    return Preconditioner(Diagonal(jax.lax.rsqrt(size)), log_product(size))


def scalings(diagonal: Array) -> tuple[Array, Array]:
    """Jacobi's scaling, and one that keeps a shift flat unless the diagonal varies widely."""
    size = _nonzero(abs(diagonal))
    gentle = jnp.where(size.max() / 100 > size.min(), size, size.max())
    return jax.lax.rsqrt(size), jax.lax.rsqrt(gentle)


def log_product(values: Array) -> Array:
    """Σ log values. Centering keeps the round-off from growing with their common scale."""
    logs = jnp.log(values)
    center = jnp.sum(logs) / max(logs.size, 1)
    return logs.size * center + jnp.sum(logs - center)


def _nonzero(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)
