"""Which preconditioner an operator gets.

To add one, write a function that returns a `Preconditioner` in a file of its own. Then call it
from `_by_knowledge`, or register it for a type of operator below.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.devices import is_spread
from jaxspec.operators.adjoint import Adjoint, Conjugate
from jaxspec.operators.algebra import Bounded, Shifted
from jaxspec.operators.base import AbstractOperator, Preconditioner, default_preconditioner
from jaxspec.operators.kronecker import Kronecker
from jaxspec.operators.sparse.entries import AbstractSparse
from jaxspec.operators.sparse.operator import Sparse
from jaxspec.operators.toeplitz import Toeplitz
from jaxspec.preconditioners.approximate_inverse import inverse_factor
from jaxspec.preconditioners.banded import banded
from jaxspec.preconditioners.circulant import circulant
from jaxspec.preconditioners.diagonal import jacobi
from jaxspec.preconditioners.kronecker import diagonalized
from jaxspec.preconditioners.low_rank import nystrom
from jaxspec.preconditioners.meshes import for_many_calls, for_one_call, is_nearly_singular
from jaxspec.preconditioners.multilevel import Multilevel, factored, multilevel
from jaxspec.preconditioners.optional import optional
from jaxspec.preconditioners.vecchia import vecchia
from jaxspec.preconditioners.whitening import knows_entries

# A Kronecker factor of this size takes a second or two to diagonalize.
_LARGEST_DIAGONALIZED = 2048


def default(A: AbstractOperator, key: Array) -> Preconditioner | None:
    """The preconditioner that repays its cost in one call: A's own, or else by the rules below."""
    return A.preconditioner(key)


def for_inverse(A: AbstractOperator) -> Preconditioner | None:
    """The same for A⁻¹ = Wᴴ (W A Wᴴ)⁻¹ W.

    Only a diagonal W keeps the colors of the probes and the means of the control variates, which
    is worth more than a lower degree on all but large meshes.
    """
    return multilevel_if_needed(A) or jacobi(A)


def multilevel_if_needed(A: AbstractOperator) -> Preconditioner | None:
    """The multilevel preconditioner, if a shifted sparse A is known to repay it in one call."""
    matrix, shift = (A.operator, A.amount) if isinstance(A, Shifted) else (A, None)
    if not isinstance(matrix, Sparse) or is_traced(shift):
        return None
    hierarchy = for_one_call(matrix, shift)
    return hierarchy and multilevel(hierarchy, A)


def refreshed(W: Preconditioner, A: AbstractOperator) -> Preconditioner | None:
    """The costlier preconditioner W again, for other values and with the same structure."""
    return multilevel(W.factor.hierarchy, A) if isinstance(W.factor, Multilevel) else strong(A)


def multilevel_for_many_calls(A: AbstractOperator) -> Preconditioner | None:
    """The multilevel preconditioner, if A is or forms a concrete sparse matrix that may suit it."""
    matrix = None if is_traced(A) or is_spread(A) or A.is_dense else A.to_sparse()
    hierarchy = matrix and for_many_calls(matrix)
    return hierarchy and multilevel(hierarchy, A)


@default_preconditioner.register
def _by_knowledge(A: AbstractOperator, key: Array, shift: Array | None) -> Preconditioner | None:
    whole = _plus(A, shift)
    if A.shape[0] and knows_entries(A):
        if A.is_dense:
            return vecchia(whole, key)
        if (positions := A.positions()) is not None:
            return banded(whole, positions)
    # A shift suggests a few large eigenvalues above a flat floor.
    return jacobi(whole) if shift is None else nystrom(whole, key)


@default_preconditioner.register
def _(A: AbstractSparse, key: Array, shift: Array | None) -> Preconditioner | None:
    return jacobi(_plus(A, shift))


@default_preconditioner.register
def _(A: Sparse, key: Array, shift: Array | None) -> Preconditioner | None:
    if (hierarchy := for_one_call(A, shift)) is None:
        return jacobi(_plus(A, shift))
    whole = _plus(A, shift)
    if not is_traced(whole):
        return multilevel(hierarchy, whole)
    # The values may have moved far from those that were seen.
    diagonal = A.diagonal() + (0 if shift is None else shift)
    return optional(is_nearly_singular(whole), diagonal.real, factored, hierarchy, whole)


@default_preconditioner.register
def _(A: Kronecker, key: Array, shift: Array | None) -> Preconditioner | None:
    if all(factor.shape[0] == factor.shape[1] <= _LARGEST_DIAGONALIZED for factor in A.factors):
        return diagonalized(A, shift)
    return _by_knowledge(A, key, shift)


@functools.singledispatch
def strong(A: AbstractOperator, shift: Array | None = None) -> Preconditioner | None:
    """A costlier preconditioner for A + diag(shift), which `prepare` keeps if it does better."""
    return None


@strong.register
def _(A: Sparse, shift: Array | None = None) -> Preconditioner | None:
    return inverse_factor(_plus(A, shift), A.pattern)


@strong.register
def _(A: Toeplitz, shift: Array | None = None) -> Preconditioner | None:
    return circulant(A.column if shift is None else A.column.at[0].add(jnp.mean(shift)))


@strong.register
def _(A: Shifted, shift: Array | None = None) -> Preconditioner | None:
    return strong(A.operator, A.amount if shift is None else A.amount + shift)


@strong.register
def _(A: Bounded | Adjoint, shift: Array | None = None) -> Preconditioner | None:
    return strong(A.operator, shift)


@strong.register
def _(A: Conjugate, shift: Array | None = None) -> Preconditioner | None:
    found = strong(A.operator, shift)
    return found and Preconditioner(Conjugate(found.factor), found.logdet)


def _plus(A: AbstractOperator, shift: Array | None) -> AbstractOperator:
    return A if shift is None else Shifted(A, shift)
