"""The sparse operator, and what it knows."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec.arrays import floating
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sparse.coloring import weighted_colors
from jaxspec.operators.sparse.entries import AbstractSparse
from jaxspec.operators.sparse.formats import read
from jaxspec.operators.sparse.pattern import Pattern, product_terms, take, union
from jaxspec.operators.sparse.product import Packed, multiply, pack
from jaxspec.operators.sparse.sharded import ShardedSparse


class Sparse(AbstractSparse):
    """A sparse matrix whose nonzeros are differentiable and whose pattern is static.

    `matrix` is a SciPy sparse matrix or array, a BCOO or BCSR array with concrete indices, or a
    concrete dense array. Repeated entries are summed and stored zeros are kept. `values` holds the
    nonzeros in canonical CSR order: by row, then by column.

    Args:
        matrix: the matrix, whose arrays are copied.

    Example:
        >>> A = js.operators.Sparse(np.array([[2, 1], [0, 3]]))
        >>> A.with_values(2 * A.values).to_dense().tolist()
        [[4.0, 2.0], [0.0, 6.0]]
    """

    def __init__(self, matrix: Any) -> None:
        values, self.pattern = read(matrix)
        self.values = floating(values)

    def with_values(self, data: ArrayLike) -> Sparse:
        """The same pattern with other nonzeros, in the order of `values`."""
        if np.shape(data) != (self.pattern.size,):
            raise ValueError(
                f"This pattern holds {self.pattern.size} nonzeros, so its values must have shape "
                f"({self.pattern.size},), not {np.shape(data)}. Repeated entries count once."
            )
        return Sparse((data, self.pattern))

    # Compiled, these keep the pattern's indices on the device from one eager call to the next.
    @eqx.filter_jit
    def matmat(self, block: Array) -> Array:
        return multiply(pack(self.pattern, self.values), block)

    @eqx.filter_jit
    def rmatmat(self, block: Array) -> Array:
        return self.H.matmat(block)

    @property
    def H(self) -> Sparse:
        pattern, order = self.pattern.transposed
        return Sparse((take(self.values, order).conj(), pattern))

    @property
    def T(self) -> Sparse:
        return self.with_values(self.values.conj()).H

    def to_dense(self) -> Array:
        return jnp.zeros(self.shape, self.dtype).at[self._coordinates()].set(self.values)

    def to_sparse(self) -> Sparse:
        return self

    @staticmethod
    def from_diagonal(entries: Array) -> Sparse:
        """diag(entries)."""
        places = np.arange(len(entries) + 1)
        return Sparse((entries, Pattern.of((len(entries),) * 2, places, places[:-1])))

    def plus_diagonal(self, amount: Array) -> Sparse | None:
        """A + diag(amount) on the joint pattern, for a scalar or a vector."""
        return self.plus(self.from_diagonal(jnp.broadcast_to(amount, self.shape[:1])))

    def times(self, other: Sparse) -> Sparse | None:
        """The matrix product with its entries formed, or None if they are too many."""
        terms = product_terms(self.pattern, other.pattern)
        if terms is None:
            return None
        pattern, left, right, targets = terms
        products = take(self.values, left) * take(other.values, right)
        return Sparse((jax.ops.segment_sum(products, targets, pattern.size), pattern))

    def diagonal(self) -> Array:
        return take(self.values, self.pattern.diagonal)

    def entries_at(self, rows: Array, cols: Array) -> Array:
        return take(self.values, self.places(rows, cols))

    def places(self, rows: Array, cols: Array) -> Array:
        """Where these entries are in `values`, or its length for those that are not stored."""
        rows, cols = jnp.broadcast_arrays(rows, cols)
        if self.pattern.size == 0:
            return jnp.zeros(rows.shape, jnp.int32)
        indptr, columns = jnp.asarray(self.pattern.indptr), jnp.asarray(self.pattern.columns)
        place, end = indptr[rows], indptr[rows + 1]
        # Bisection for the last entry of the row that is not to the right of the column.
        for bit in reversed(range(int(self.pattern.lengths.max() - 1).bit_length())):
            ahead = place + (1 << bit)
            place = jnp.where((ahead < end) & (columns[ahead] <= cols), ahead, place)
        return jnp.where((place < end) & (columns[place] == cols), place, self.pattern.size)

    def column_squares(self, weights: Array) -> Array:
        rows, columns = self._coordinates()
        terms = (weights[rows] * self.values * self.values.conj()).real
        return jax.ops.segment_sum(terms, columns, self.shape[1])

    def fitted_colors(self, count: int) -> Array | None:
        if isinstance(self.values, Tracer) or not self.shape[0] == self.shape[1] > 0:
            return self.colors(count)
        return jnp.asarray(weighted_colors(self.pattern, np.asarray(self.values), count))

    def staged(self) -> Packed:
        adjoint = self.H
        return pack(self.pattern, self.values, pack(adjoint.pattern, adjoint.values))

    def symmetrized(self) -> AbstractOperator:
        if self.pattern.transposed[0] != self.pattern:
            return super().symmetrized()
        return Hermitian((_hermitian(self.pattern, self.values), self.pattern))

    def sharded(self, axis: str) -> ShardedSparse:
        return ShardedSparse(self.values, self.pattern, axis)

    def plus(self, other: AbstractOperator) -> Sparse | None:
        if not isinstance(other, Sparse):
            return None
        if other.pattern == self.pattern:
            return self.with_values(self.values + other.values)
        pattern, left, right = union(self.pattern, other.pattern)
        return Sparse((take(self.values, left) + take(other.values, right), pattern))

    def _at_ends(self, vector: Array) -> tuple[Array, Array]:
        rows, columns = self._coordinates()
        return vector[rows], vector[columns]

    def _row_sums(self, terms: Array) -> Array:
        rows = jnp.asarray(self.pattern.rows)
        return jax.ops.segment_sum(terms, rows, self.shape[0], indices_are_sorted=True)

    def _off_diagonal(self) -> Array:
        return jnp.where(jnp.equal(*self._coordinates()), 0, self.values)

    def _coordinates(self) -> tuple[Array, Array]:
        return jnp.asarray(self.pattern.rows), jnp.asarray(self.pattern.columns)


class Hermitian(Sparse):
    """A sparse matrix that is taken to be its own adjoint, and so is packed only once."""

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix)

    @property
    def H(self) -> Hermitian:
        return self

    def staged(self) -> Packed:
        return pack(self.pattern, self.values)

    def symmetrized(self) -> Hermitian:
        return self


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _hermitian(pattern: Pattern, values: Array) -> Array:
    return values


@_hermitian.defjvp
def _hermitian_jvp(
    pattern: Pattern, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    mirrored = take(tangents[0], pattern.transposed[1]).conj()
    return _hermitian(pattern, *primals), (tangents[0] + mirrored) / 2
