"""The exact spectral measure."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact.diagonalization import Eigenbasis
from jaxspec.methods.measure import AbstractMeasure, Record
from jaxspec.methods.status import poisoned
from jaxspec.operators import AbstractOperator


class Eigenvalues(AbstractMeasure):
    """The exact measure, from the eigendecomposition of one dense matrix."""

    found: Eigenbasis
    observable: Array | None

    @classmethod
    def of(
        cls, found: Eigenbasis, observables: tuple[AbstractOperator | None, ...]
    ) -> tuple[Eigenvalues, ...]:
        """The measure of each observable, where `None` is the identity."""
        rows, status = len(found.values), found.status
        found = eqx.tree_at(
            lambda x: x.factors[0].matrix, found, replace_fn=lambda x: poisoned(x, status)
        )
        record = Record(found.hull(), jnp.int32(0), jnp.int32(rows), found.movement.max(), status)
        matrices = (None if each is None else each.to_dense() for each in observables)
        return tuple(cls(record, rows, found, matrix) for matrix in matrices)

    def estimate(self, f: SpectralFunction) -> Estimate:
        result = self.found.estimate(f, abs(lax.stop_gradient(self.quadrature()[1])))
        if self.observable is None:
            return result
        image = self.found.product(f.below(result.bounds.upper), self.observable)
        return result.replace(value=jnp.trace(image).real.astype(result.value.dtype))

    def between(self, lower: Array, upper: Array) -> Array:
        weights, slack = self.quadrature()[1], 4 * self.record.movement
        totals = jnp.pad(jnp.cumsum(weights), (1, 0))
        first = jnp.searchsorted(self.found.values, lower - slack, side="left")
        return (
            totals[jnp.searchsorted(self.found.values, upper + slack, side="right")] - totals[first]
        )

    def quadrature(self) -> tuple[Array, Array]:
        (eigh,) = self.found.factors
        if self.observable is None:
            return eigh.moving_values(), jnp.ones_like(eigh.values)
        weights = jnp.sum(eigh.vectors.conj() * matmul(self.observable, eigh.vectors), axis=0)
        return eigh.moving_values(), weights.real.astype(eigh.values.dtype)

    def resolution(self) -> Array:
        return self.record.movement

    def density(self, grid: Array, cell: Array) -> Array:
        return self.smoothed(grid, 4 * cell)

    def minus(self, factor: Array, other: Eigenvalues) -> Eigenvalues:
        identity = jnp.eye(self.rows, dtype=factor.dtype)
        own, theirs = (identity if x is None else x for x in (self.observable, other.observable))
        return Eigenvalues(self.record, self.rows, self.found, own - factor * theirs)
