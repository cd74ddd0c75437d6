"""A sparse matrix whose rows are spread over devices.

Each device holds its own nonzeros and their indices. For a product it receives only those rows of
the block that its nonzeros touch.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec._jax.devices import by_rows, count, placed
from jaxspec.arrays import floating
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sparse.entries import AbstractSparse
from jaxspec.operators.sparse.partition import Halo, Partition, partition
from jaxspec.operators.sparse.pattern import Pattern
from jaxspec.operators.sparse.product import Packed, filled, multiply


class ShardedSparse(AbstractSparse):
    """What `Sparse.sharded` returns.

    `values` holds each device's nonzeros in CSR order, padded to one length. Padding is ignored.
    """

    parts: Partition
    axis: str = eqx.field(static=True)

    def __init__(self, values: Array, pattern: Pattern, axis: str) -> None:
        if isinstance(values, Tracer) or not pattern.size:
            raise ValueError(
                "Shard a sparse matrix that has nonzeros, once, outside jit. Pass the result to "
                "the jitted function, and change it there with with_values or the algebra."
            )
        parts, places = partition(pattern, count(axis))
        padded = np.zeros(len(parts.rows), values.dtype)
        padded[places] = values
        self.values, self.parts = placed((padded, parts), axis)
        self.pattern, self.axis = pattern, axis

    def with_values(self, data: ArrayLike) -> ShardedSparse:
        """Other nonzeros: in the order of `values`, or in plain CSR order, which is not sharded."""
        data = floating(data)
        if data.shape == self.values.shape:
            return self._holding(data)
        if data.shape != (self.pattern.size,):
            raise ValueError(
                f"The values must have shape {self.values.shape}, as `values` has, or "
                f"({self.pattern.size},) in CSR order, not {data.shape}."
            )
        return self._holding(by_rows(_own_values, self.axis, (self.parts,), data))

    def matmat(self, block: Array) -> Array:
        return self.staged().matmat(block)

    def diagonal(self) -> Array | None:
        if self.shape[0] != self.shape[1]:
            return None
        return self._row_sums(self.values - self._off_diagonal())

    def column_squares(self, weights: Array) -> Array:
        squares = self._holding((self.values * self.values.conj()).real)
        return squares.rmatmat(weights[:, None])[:, 0]

    def staged(self) -> AbstractOperator:
        tables = by_rows(_tables, self.axis, (self.parts, self.values))
        packed = Packed(tables, self.parts.layout.tiers, self.shape, None)
        return _Staged(packed, self.parts.halo, self.axis)

    def symmetrized(self) -> AbstractOperator:
        if self.parts.mirror is None:
            return super().symmetrized()
        return self._holding(_hermitian(self.values, self.parts.mirror, self.axis))

    def sharded(self, axis: str) -> ShardedSparse:
        if axis != self.axis:
            raise ValueError(f"This matrix is sharded over {self.axis!r} already.")
        return self

    def plus(self, other: AbstractOperator) -> ShardedSparse | None:
        if not isinstance(other, ShardedSparse):
            return None
        alike = (other.pattern, other.axis) == (self.pattern, self.axis)
        return self._holding(self.values + other.values) if alike else None

    def _at_ends(self, vector: Array) -> tuple[Array, Array]:
        return by_rows(_at_ends, self.axis, (self.parts, vector), self.axis)

    def _row_sums(self, terms: Array) -> Array:
        height = -(-self.shape[0] // len(self.parts.first))
        return by_rows(_row_sums, self.axis, (self.parts.rows, terms), height)[: self.shape[0]]

    def _off_diagonal(self) -> Array:
        return jnp.where(self.parts.rows == self.parts.columns, 0, self.values)


class _Staged(AbstractOperator):
    """The tables of all parts, joined."""

    packed: Packed
    halo: Halo
    axis: str = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.packed.shape

    @property
    def dtype(self) -> np.dtype:
        return self.packed.dtype

    def matmat(self, block: Array) -> Array:
        return by_rows(_product, self.axis, (self, block))[: self.shape[0]]


def _product(part: _Staged, block: Array) -> Array:
    lines, tables = part.halo.extended(block, part.axis), part.packed.tables
    return multiply(Packed(tables, part.packed.tiers, (len(tables[0]), len(lines)), None), lines)


def _tables(part: Partition, values: Array) -> tuple[Array, ...]:
    return filled(part.layout, values, (0, 0)).tables


def _own_values(part: Partition, data: Array) -> Array:
    return data.take(part.first + jnp.arange(len(part.rows)), mode="clip")


def _at_ends(part: Partition, vector: Array, axis: str) -> tuple[Array, Array]:
    lines = part.halo.extended(vector, axis)
    return lines[part.rows], lines[part.columns]


def _row_sums(rows: Array, terms: Array, height: int) -> Array:
    return jax.ops.segment_sum(terms, rows, height, indices_are_sorted=True)


def _symmetric_part(values: Array, mirror: tuple[Halo, Array], axis: str) -> Array:
    return (values + mirror[0].extended(values, axis)[mirror[1]].conj()) / 2


@eqx.filter_custom_jvp
def _hermitian(values: Array, mirror: Any, axis: str) -> Array:
    return values


@_hermitian.def_jvp
def _hermitian_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    _, mirror, axis = primals
    return _hermitian(*primals), by_rows(_symmetric_part, axis, (tangents[0], mirror), axis)
