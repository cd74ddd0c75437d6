"""Diagonal matrices, and the scaling of another operator by one."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec import operators
from jaxspec.arrays import floating
from jaxspec.operators.algebra import Wrapper
from jaxspec.operators.base import AbstractOperator, Interval


class Diagonal(AbstractOperator):
    """The matrix diag(entries)."""

    entries: Array

    def __init__(self, entries: ArrayLike) -> None:
        self.entries = floating(entries)
        if self.entries.ndim != 1:
            raise ValueError(f"Diagonal takes a vector, not shape {self.entries.shape}.")

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.entries), len(self.entries))

    @property
    def dtype(self) -> np.dtype:
        return self.entries.dtype

    def matmat(self, block: Array) -> Array:
        return self.entries[:, None] * block

    def to_sparse(self) -> Any:
        return operators.Sparse.from_diagonal(self.entries)

    def diagonal(self) -> Array:
        return self.entries

    def entries_at(self, rows: Array, cols: Array) -> Array:
        return jnp.where(rows == cols, self.entries[rows], 0)

    def radii(self) -> Array:
        return jnp.zeros_like(self.entries.real)

    def squares(self, weights: Array) -> Array:
        return jnp.zeros((), self.real_dtype)

    def sandwich(self, inner: AbstractOperator) -> AbstractOperator:
        if self.dtype != self.real_dtype:
            return super().sandwich(inner)
        return Rescaled(inner, self.entries)

    def merged(self, other: AbstractOperator) -> AbstractOperator:
        return other._shifted(self.entries)

    def scaled(self, factor: Array) -> Diagonal:
        return Diagonal(factor * self.entries)

    def _shifted(self, shift: Array) -> Diagonal:
        return Diagonal(self.entries + shift)


class Rescaled(Wrapper):
    """D A D, for a real diagonal D."""

    scaling: Array

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.operator.dtype, self.scaling)

    def matmat(self, block: Array) -> Array:
        return self.scaling[:, None] * self.operator.matmat(self.scaling[:, None] * block)

    def rmatmat(self, block: Array) -> Array:
        return self.scaling[:, None] * self.operator.rmatmat(self.scaling[:, None] * block)

    def to_sparse(self) -> Any:
        sparse = self.operator.to_sparse()
        return sparse and sparse.rescaled(self.scaling)

    def diagonal(self) -> Array | None:
        diagonal = self.operator.diagonal()
        return None if diagonal is None else self.scaling**2 * diagonal

    def squares(self, weights: Array) -> Array | None:
        return self.operator.squares(self.scaling**2 * weights)

    def bounds(self) -> Interval:
        weights = self.scaling**2
        ostrowski = self.operator.bounds().times(Interval(weights.min(), weights.max()))
        diagonal, radii = self.diagonal(), self.operator.radii()
        if diagonal is None or radii is None:
            return ostrowski
        # D A D is similar to D²A, whose discs show diagonal dominance however D varies.
        center, radii = diagonal.real, weights * radii
        return ostrowski.intersect(Interval(jnp.min(center - radii), jnp.max(center + radii)))

    def symmetrized(self) -> Rescaled:
        return Rescaled(self.operator.symmetrized(), self.scaling)

    def staged(self) -> AbstractOperator:
        return self.operator.rescaled(self.scaling).staged()
