"""A sparse matrix packed into the tables of its layout, ready for many products."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec._jax.sparse_product import Matrix, Tables, Tier, product, sample
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sparse.layout import Layout, layout
from jaxspec.operators.sparse.pattern import Pattern


class Packed(AbstractOperator):
    """The nonzeros in one table for each tier. Without an `adjoint`, the matrix is Hermitian.

    The indices are leaves, so that all loops share them: XLA compiles a constant anew in each.
    """

    tables: Tables
    tiers: tuple[Tier, ...]
    dimensions: tuple[int, int] = eqx.field(static=True)
    adjoint: Self | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.dimensions

    @property
    def dtype(self) -> np.dtype:
        return self.tables[0].dtype

    def matmat(self, block: Array) -> Array:
        return multiply(self, block, self.adjoint or self)

    def rmatmat(self, block: Array) -> Array:
        return multiply(self.adjoint or self, block, self)

    def masked(self, left: Array, right: Array) -> Packed:
        """A ⊙ left rightᵀ, from the entries of left rightᵀ at the nonzeros. It has no adjoint."""
        pairs = zip(self.tables, self.tiers, strict=True)
        tables = tuple(table * sample(left, right, tier) for table, tier in pairs)
        return Packed(tables, self.tiers, self.shape, None)


def multiply(matrix: Packed, block: Array, adjoint: Packed | None = None) -> Array:
    """A X. Given Aᴴ, the reverse derivative in X is a product with it, and not a slow scatter."""
    if block.ndim != 2 or len(block) != matrix.shape[1]:
        raise ValueError(f"Cannot multiply shapes {matrix.shape} and {block.shape}.")
    dtype = jnp.result_type(matrix.dtype, block)
    if not matrix.tiers:
        return jnp.zeros((matrix.shape[0], block.shape[1]), dtype)

    def arrays(packed: Packed) -> Matrix:
        return tuple(table.astype(dtype) for table in packed.tables), packed.tiers

    return product(arrays(matrix), block.astype(dtype), adjoint and arrays(adjoint))


def pack(pattern: Pattern, values: Array, adjoint: Packed | None = None) -> Packed:
    """Nonzeros in CSR order, moved into the tables of their pattern's layout."""
    if pattern.size == 0:
        return Packed((values,), (), pattern.shape, adjoint)
    return filled(jax.tree.map(jnp.asarray, layout(pattern)), values, pattern.shape, adjoint)


def filled(
    places: Layout, values: Array, shape: tuple[int, int], adjoint: Packed | None = None
) -> Packed:
    """Nonzeros in CSR order, moved into the tables of a layout."""
    tiers, spans = places
    tables = []
    for tier, (starts, ends) in zip(tiers, spans, strict=True):
        slots = starts[:, None] + lax.broadcasted_iota("int32", tier.columns.shape, 1)
        entries = values.at[slots].get(mode="clip", wrap_negative_indices=False)
        tables.append(jnp.where(slots < ends[:, None], entries, 0))
    return Packed(tuple(tables), tiers, shape, adjoint)
