"""The scaling of an operator's rows and columns by one real diagonal matrix."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.arrays import extremes
from jaxspec.operators.adjoint import Adjoint, Conjugate
from jaxspec.operators.algebra import Bounded, Scaled, Shifted, Symmetrized, Wrapper
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.preconditioned import Preconditioned
from jaxspec.operators.sandwich import Sandwich
from jaxspec.operators.sparse.entries import AbstractSparse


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
        return sparse and rescaled(sparse, self.scaling)

    def diagonal(self) -> Array | None:
        diagonal = self.operator.diagonal()
        return None if diagonal is None else self.scaling**2 * diagonal

    def squares(self, weights: Array) -> Array | None:
        return self.operator.squares(self.scaling**2 * weights)

    def bounds(self) -> Interval:
        weights = self.scaling**2
        ostrowski = self.operator.bounds().times(Interval(*extremes(weights, weights)))
        diagonal, radii = self.diagonal(), self.operator.radii()
        if diagonal is None or radii is None:
            return ostrowski
        # D A D is similar to D²A, whose discs show diagonal dominance however D varies.
        center, radii = diagonal.real, weights * radii
        return ostrowski.intersect(Interval(*extremes(center - radii, center + radii)))

    def symmetrized(self) -> Rescaled:
        return Rescaled(self.operator.symmetrized(), self.scaling)

    def staged(self) -> AbstractOperator:
        return rescaled(self.operator, self.scaling).staged()


@functools.singledispatch
def rescaled(A: AbstractOperator, scaling: Array) -> AbstractOperator:
    """D A D, for products alone. Sparse entries absorb D, which then costs a product nothing."""
    return Sandwich(Diagonal(scaling), A)


rescaled.register(AbstractSparse, AbstractSparse.rescaled)
rescaled.register(Shifted, lambda A, d: Shifted(rescaled(A.operator, d), A.amount * d * d))
rescaled.register(Symmetrized, lambda A, d: rescaled(A.operator, d).symmetrized())
rescaled.register(Bounded | Preconditioned, lambda A, d: rescaled(A.operator, d))
rescaled.register(
    Scaled | Adjoint | Conjugate, lambda A, d: A._map_children(lambda inner: rescaled(inner, d))
)
