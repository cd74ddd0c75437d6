"""What the exact method recognizes in an operator. It decides from types and shapes alone."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.methods.checks import inspect
from jaxspec.methods.status import Status
from jaxspec.operators import (
    AbstractOperator,
    Adjoint,
    Bounded,
    Diagonal,
    Gram,
    Kronecker,
    Preconditioned,
    Scaled,
    Shifted,
    Sparse,
    Sum,
)
from jaxspec.operators.dense import AbstractDense

# A matrix is formed from this many products at a time, since each may hold a network's activations.
_COLUMNS = 32


class Structure(NamedTuple):
    """A = Σ scale · term + diag(shift), for a scalar or a vector `shift`."""

    terms: tuple[tuple[Any, AbstractOperator], ...]
    shift: Array

    def kronecker_factors(self) -> tuple[AbstractOperator, ...]:
        """The square factors of A − shift · I, or none."""
        match self.terms:
            case ((scale, Kronecker(factors=(first, *rest) as factors)),) if not self.shift.ndim:
                if all(factor.shape[0] == factor.shape[1] for factor in factors):
                    return (first * scale, *rest)
        return ()

    def rank(self) -> int | None:
        """The number of columns of U, if A = U W Uᴴ + diag(shift)."""
        ranks = [term.factor.shape[0] for _, term in self.terms if isinstance(term, Gram)]
        return sum(ranks) if len(ranks) == len(self.terms) else None

    def low_rank(self) -> tuple[Array, Array]:
        """U and the diagonal of W."""
        columns, weights = [], []
        for scale, gram in self.terms:
            assert isinstance(gram, Gram)
            ones = jnp.ones(gram.factor.shape[0], gram.real_dtype)
            columns.append(gram.factor.rmatmat(jnp.diag(ones).astype(gram.dtype)))
            weights.append(scale * (ones if gram.weights is None else gram.weights))
        return jnp.hstack(columns), jnp.concatenate(weights)

    def is_one_gram(self) -> bool:
        """Whether A = scale · XᴴX + shift · I."""
        match self.terms:
            case ((_, Gram(weights=None)),):
                return not self.shift.ndim
        return False


@functools.singledispatch
def structure(operator: AbstractOperator) -> Structure:
    """The operator without its sums, scales and shifts."""
    return Structure(((1, operator),), jnp.zeros((), operator.real_dtype))


@structure.register
def _(operator: Diagonal) -> Structure:
    return Structure((), operator.entries)


@structure.register
def _(operator: Bounded | Preconditioned) -> Structure:
    return structure(operator.operator)


@structure.register
def _(operator: Shifted) -> Structure:
    terms, shift = structure(operator.operator)
    return Structure(terms, shift + operator.amount)


@structure.register
def _(operator: Scaled) -> Structure:
    (terms, shift), factor = structure(operator.operator), operator.factor
    return Structure(tuple((factor * scale, term) for scale, term in terms), factor * shift)


@structure.register
def _(operator: Sum) -> Structure:
    left, right = structure(operator.left), structure(operator.right)
    return Structure(left.terms + right.terms, left.shift + right.shift)


def is_stored(operator: AbstractOperator) -> bool:
    """Whether its entries can be had without a product for each column."""

    def term_is_stored(term: AbstractOperator) -> bool:
        source = term.factor if isinstance(term, Gram) else term
        source = source.operator if isinstance(source, Adjoint) else source
        return isinstance(term, Sparse) or isinstance(source, AbstractDense)

    return all(term_is_stored(term) for _, term in structure(operator).terms)


def formed(operator: AbstractOperator) -> tuple[Array, Any]:
    """The matrix as an array, and a status.

    Products with unit vectors would hide that a function is not linear, and may be Hermitian only
    up to their own round-off, so they get the estimator's checks.
    """
    if is_stored(operator):
        terms, shift = structure(operator)
        if len(terms) <= 1:
            return operator.to_dense(), Status.ok
        diagonal = jnp.diag(jnp.broadcast_to(shift, operator.shape[:1]))
        return sum((scale * term.to_dense() for scale, term in terms), diagonal), Status.ok
    matrix = columns(operator)
    status = inspect(constant(operator), jax.random.key(0)).status
    return matrix / 2 + matrix.T.conj() / 2, status


def columns(operator: AbstractOperator) -> Array:
    """The matrix, from its products with a few unit vectors at a time."""
    staged, (height, width) = operator.staged(), operator.shape
    count = min(_COLUMNS, width)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def images(places: Array) -> Array:
        return staged.matmat(jax.nn.one_hot(places, width, dtype=operator.dtype, axis=0)).T

    places = jnp.arange(math.ceil(width / count) * count).reshape(-1, count)
    return lax.map(images, places).reshape(-1, height)[:width].T
