"""The ways to answer exactly for one operator, and what each costs. No value is read."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jaxspec.methods.exact.banded import Banded
from jaxspec.methods.exact.cholesky import Cholesky
from jaxspec.methods.exact.cost import Plan, Work
from jaxspec.methods.exact.dense import Full
from jaxspec.methods.exact.diagonalization import (
    Diagonalized,
    Eigenbasis,
    Entrywise,
    SmallerSide,
)
from jaxspec.methods.exact.low_rank import LowRank
from jaxspec.methods.exact.ordering import ordering
from jaxspec.methods.exact.structure import columns, formed, is_stored, structure
from jaxspec.methods.status import combined
from jaxspec.operators import AbstractOperator, Sparse

# A structured matrix this small is formed, which is as quick and asks nothing of its parts.
SMALL = 64


def factorizations(operator: AbstractOperator) -> Iterator[Plan]:
    """The ways to log det A and A⁻¹."""
    rows, parts = operator.shape[0], structure(operator)
    for plan in _structured(operator):
        yield plan._replace(build=lambda plan=plan: Diagonalized(operator, plan.build()))
    if not parts.terms:
        return
    if (rank := parts.rank()) and SMALL < rows > 2 * rank:
        width = rank * (1 + parts.shift.ndim)
        work = Work(4 * rows * width**2 + 2 * eigh_work(width).operations, 4 * rows * width)
        yield Plan(lambda: LowRank(parts.shift, *parts.low_rank()), work, 8 * rows * width)
    if rows > SMALL and (sparse := operator.to_sparse()) is not None:
        yield _banded(sparse)
    work = Work(rows**3 / 3, 6 * rows**2).plus(_forming(operator))
    yield Plan(
        lambda: _from_arrays([operator], lambda x: Cholesky(Full(), *x)),
        work,
        2 * rows**2,
        2 * rows**3,
    )


def diagonalizations(operator: AbstractOperator) -> Iterator[Plan]:
    """The ways to f(A) for any f."""
    yield from _structured(operator)
    yield dense_eigenbasis(operator)


def spectra(operator: AbstractOperator) -> Iterator[Plan]:
    """The ways to tr f(A) for any f."""
    yield from diagonalizations(operator)
    rows, parts = operator.shape[0], structure(operator)
    if parts.is_one_gram() and (rank := parts.rank()) and rank < rows:
        work = Work(4 * rows * rank**2, 3 * rows * rank).plus(eigh_work(rank))
        yield Plan(lambda: SmallerSide(parts.shift, *parts.low_rank()), work)


def dense_eigenbasis(operator: AbstractOperator) -> Plan:
    """`eigh` of the whole matrix."""
    return _kronecker((operator,), jnp.zeros((), operator.real_dtype), operator.shape[0])


def array_for_svd(operator: AbstractOperator) -> Plan:
    """A matrix that is not wide, as an array. The work includes its SVD."""
    rows, width = operator.shape
    work = Work(20 * rows * width**2 + 30 * width**3, 6 * rows * width).plus(_forming(operator))
    return Plan(lambda: operator.to_dense() if is_stored(operator) else columns(operator), work)


def eigh_work(rows: int) -> Work:
    """LAPACK's 4n³ operations run at a fifth of the speed of a matrix product."""
    return Work(20 * rows**3, 8 * rows**2)


def _structured(operator: AbstractOperator) -> Iterator[Plan]:
    rows, parts = operator.shape[0], structure(operator)
    if not parts.terms:
        yield Plan(lambda: Entrywise(parts.shift), Work())
    elif rows > SMALL and (factors := parts.kronecker_factors()):
        yield _kronecker(factors, parts.shift, rows)


def _kronecker(factors: tuple[AbstractOperator, ...], shift: Any, rows: int) -> Plan:
    work = Work(numbers=4 * rows)
    for factor in factors:
        work = work.plus(eigh_work(factor.shape[0])).plus(_forming(factor))
    column = 4 * rows * sum(factor.shape[0] for factor in factors)
    return Plan(
        lambda: _from_arrays(factors, lambda x: Eigenbasis(x, shift)), work, column, rows * column
    )


def _banded(sparse: Sparse) -> Plan:
    """The pattern is completed, so that a missing triangle or diagonal entry shows as zeros."""
    rows = sparse.shape[0]
    if (sparse.pattern.diagonal == sparse.pattern.size).any():
        sparse = sparse.plus_diagonal(jnp.zeros((), sparse.dtype)) or sparse
    if sparse.pattern.transposed[0] != sparse.pattern:
        sparse = (sparse + sparse.H.with_values(jnp.zeros_like(sparse.values))).to_sparse()
    order = ordering(sparse.pattern)
    width = order.front + order.block
    work = Work(2 * rows * order.front * width, 2 * rows * width, order.steps)
    build = functools.partial(Cholesky, Banded(sparse.pattern), sparse.values)
    return Plan(build, work, 4 * rows * width, 2 * work.operations, rows / order.front)


def _forming(operator: AbstractOperator) -> Work:
    return Work(products=0 if is_stored(operator) else operator.shape[1])


def _from_arrays[T](operators: Any, build: Callable[[Any], T]) -> T:
    """`build` for the operators as arrays, with any failure to form them first in its status."""
    matrices, statuses = zip(*map(formed, operators), strict=True)
    built: Any = build(matrices)
    return eqx.tree_at(lambda x: x.status, built, combined(*statuses, built.status))
