"""The preconditioned matrix W A Wᴴ, with as much of A's knowledge as the factor W lets through."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxspec.operators.adjoint import Conjugate
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.rescaled import Rescaled
from jaxspec.operators.sandwich import Sandwich

# The probes leave an error of about √n / 100 in a well-preconditioned log det.
_ROUNDING_PER_ROOT_ROW = 0.01


@functools.singledispatch
def congruence(W: AbstractOperator, A: AbstractOperator) -> AbstractOperator:
    """W A Wᴴ. A factor registers a rule if it knows more of the result than `Sandwich` does."""
    return Sandwich(W, A)


@congruence.register
def _(W: Diagonal, A: AbstractOperator) -> AbstractOperator:
    return Sandwich(W, A) if jnp.iscomplexobj(W.entries) else Rescaled(A, W.entries)


@congruence.register
def _(W: Conjugate, A: AbstractOperator) -> AbstractOperator:
    return Conjugate(congruence(W.operator, Conjugate(A)))


def conditioned(A: AbstractOperator, preconditioner: Preconditioner | None) -> AbstractOperator:
    """W A Wᴴ, or A if there is no preconditioner."""
    return A if preconditioner is None else congruence(preconditioner.factor, A)


@functools.singledispatch
def whitened_trace(W: AbstractOperator, A: AbstractOperator) -> Array | None:
    """tr W A Wᴴ exactly, with its derivative in A. None or NaN if that is not known."""
    return None


@whitened_trace.register
def _(W: Conjugate, A: AbstractOperator) -> Array | None:
    return whitened_trace(W.operator, Conjugate(A))


@whitened_trace.register
def _(W: Diagonal, A: AbstractOperator) -> Array | None:
    diagonal = A.diagonal()
    return None if diagonal is None else jnp.sum(abs(W.entries) ** 2 * diagonal.real)


def unless_cancelled(trace: Array, size: Array, rows: int) -> Array:
    """A trace whose terms add up to this `size`, or NaN if their round-off would be a bias."""
    is_accurate = jnp.finfo(size.dtype).eps * size < _ROUNDING_PER_ROOT_ROW * rows**0.5
    return jnp.where(is_accurate, trace, jnp.nan)


@functools.singledispatch
def amplification(W: AbstractOperator) -> Array | None:
    """By how much W A Wᴴ may magnify the rounding of A in a direction that a spot check misses."""
    return None


amplification.register(Conjugate, lambda W: amplification(W.operator))
