"""What `+`, `*` and `@` give: a wrapper by default, and one operator of a family where it can.

Shifts move outward and scalars inward, so that a family's own preconditioner still applies.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxspec.operators.adjoint import Adjoint, Conjugate
from jaxspec.operators.algebra import Bounded, Product, Scaled, Shifted, Sum, Symmetrized
from jaxspec.operators.base import (
    AbstractOperator,
    adjoint,
    bounded,
    conjugate,
    hermitian_part,
    multiplied,
    scaled,
    shifted,
    summed,
)
from jaxspec.operators.convert import as_operand, as_operator
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.kronecker import Kronecker
from jaxspec.operators.sparse.entries import AbstractSparse
from jaxspec.operators.submatrix import Submatrix
from jaxspec.operators.toeplitz import Toeplitz

adjoint.register(AbstractOperator, Adjoint)
conjugate.register(AbstractOperator, Conjugate)
bounded.register(AbstractOperator, Bounded)
hermitian_part.register(AbstractOperator, Symmetrized)

shifted.register(AbstractOperator, Shifted)
shifted.register(Shifted, lambda A, amount: Shifted(A.operator, A.amount + amount))
shifted.register(Diagonal, lambda A, amount: Diagonal(A.entries + amount))

scaled.register(AbstractOperator, Scaled)
scaled.register(Scaled, lambda A, c: Scaled(A.operator, c * A.factor))
scaled.register(Shifted, lambda A, c: Shifted(scaled(A.operator, c), c * A.amount))
scaled.register(Sum, lambda A, c: Sum(scaled(A.left, c), scaled(A.right, c)))
scaled.register(Adjoint, lambda A, c: Adjoint(scaled(A.operator, c.conj())))
scaled.register(Conjugate, lambda A, c: Conjugate(scaled(A.operator, c.conj())))
scaled.register(Diagonal, lambda A, c: Diagonal(c * A.entries))
scaled.register(AbstractSparse, lambda A, c: A.with_values(c * A.values))
scaled.register(Kronecker, lambda A, c: Kronecker(scaled(A.factors[0], c), *A.factors[1:]))
scaled.register(Submatrix, lambda A, c: A._map_children(lambda whole: scaled(whole, c)))


@scaled.register
def _(A: Toeplitz, factor: Array) -> AbstractOperator:
    return Scaled(A, factor) if jnp.iscomplexobj(factor) else Toeplitz(factor * A.column)


@functools.singledispatch
def _merged(A: AbstractOperator, B: AbstractOperator) -> AbstractOperator | None:
    """A + B as something simpler than a `Sum`, if A's family allows it."""
    return None


_merged.register(Shifted, lambda A, B: shifted(B + A.operator, A.amount))
_merged.register(Diagonal, lambda A, B: shifted(B, A.entries))
_merged.register(AbstractSparse, lambda A, B: A.plus(B))


@_merged.register
def _(A: Toeplitz, B: AbstractOperator) -> Toeplitz | None:
    return Toeplitz(A.column + B.column) if isinstance(B, Toeplitz) else None


@summed.register
def _(A: AbstractOperator, other: Any, negate: bool = False) -> AbstractOperator:
    B = -as_operator(other) if negate else as_operator(other)
    if B.shape != A.shape:
        raise ValueError(f"Cannot add operators of shapes {A.shape} and {B.shape}.")
    return _merged(A, B) or _merged(B, A) or Sum(A, B)


@multiplied.register
def _(A: AbstractOperator, other: Any) -> AbstractOperator | Array:
    other = as_operand(other)
    if len(other.shape) not in (1, 2) or other.shape[0] != A.shape[1]:
        raise ValueError(f"Cannot multiply shapes {A.shape} and {other.shape}.")
    if isinstance(other, AbstractOperator):
        return Product(A, other)
    block = other.astype(jnp.result_type(A.dtype, other))
    return A.matmat(block) if block.ndim == 2 else A.matmat(block[:, None]).squeeze(1)
