"""Factors W with W A Wᴴ close to the identity, and a known determinant."""

from jax import Array

from jaxspec.operators import AbstractOperator, Preconditioner, jacobi

__all__ = ["Preconditioner", "conditioned", "default", "jacobi", "strong"]


def default(A: AbstractOperator, key: Array) -> Preconditioner | None:
    """The preconditioner that repays its cost in one call."""
    return A.preconditioner(key)


def strong(A: AbstractOperator) -> Preconditioner | None:
    """A costlier one, which `prepare` keeps if it does better."""
    return A.strong_preconditioner()


def conditioned(A: AbstractOperator, preconditioner: Preconditioner | None) -> AbstractOperator:
    """W A Wᴴ, or A if there is no preconditioner."""
    return A if preconditioner is None else preconditioner.factor.sandwich(A)
