"""Preconditioners that need nothing of an operator but its diagonal and its products."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.operators.algebra import Wrapper
from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner, matmul
from jaxspec.operators.diagonal import Diagonal


def jacobi(operator: AbstractOperator) -> Preconditioner | None:
    """W = |diag A|^−½, with 1 in place of a zero."""
    diagonal = operator.diagonal()
    if diagonal is None:
        return None
    size = jnp.where(diagonal == 0, 1, abs(diagonal))
    return Preconditioner(Diagonal(jax.lax.rsqrt(size)), jnp.sum(jnp.log(size)))


def nystrom(operator: AbstractOperator, key: Array) -> Preconditioner | None:
    return jacobi(operator)
