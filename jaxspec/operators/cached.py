"""An operator whose entries are stored, though their derivatives are not."""

import equinox as eqx
import numpy as np
from jax import Array

from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.dense import AbstractDense, Dense


class Cached(AbstractDense):
    """Multiplies by `matrix`, a constant copy of `source`, and differentiates as `source` does.

    A gradient through `Dense` holds several more arrays of that size. This holds none.
    """

    source: AbstractOperator
    matrix: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    def matmat(self, block: Array) -> Array:
        return _product(self, block, side="matmat")

    def rmatmat(self, block: Array) -> Array:
        return _product(self, block, side="rmatmat")

    def to_dense(self) -> Array:
        return _entries(self)

    def staged(self) -> Cached:
        return self

    def symmetrized(self) -> Cached:
        return Cached(self.source.symmetrized(), self.matrix)


@eqx.filter_custom_jvp
def _product(cached: Cached, block: Array, *, side: str) -> Array:
    return getattr(Dense(cached.matrix), side)(block)


@_product.def_jvp
def _product_jvp(primals: tuple, tangents: tuple, *, side: str) -> tuple[Array, Array]:
    (cached, block), (moved, change) = primals, tangents
    _, total = eqx.filter_jvp(
        lambda source: getattr(source, side)(block), (cached.source,), (moved.source,)
    )
    if change is not None:
        # Reverse mode drops a custom rule on tangents, so second derivatives need the entries.
        total += getattr(Dense(cached.to_dense()), side)(change)
    return _product(cached, block, side=side), total


@eqx.filter_custom_jvp
def _entries(cached: Cached) -> Array:
    return cached.matrix


@_entries.def_jvp
def _entries_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    _, change = eqx.filter_jvp(lambda cached: cached.source.to_dense(), primals, tangents)
    return _entries(*primals), change
