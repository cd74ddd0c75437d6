"""The exact spectral measure."""

import jax.numpy as jnp
from jax import Array, lax

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.checks import SLACK, domain_status, touches_infinite_slope
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact import spectral
from jaxspec.methods.measure import AbstractMeasure, Record
from jaxspec.methods.status import combined, poisoned
from jaxspec.operators import AbstractOperator


class Eigenvalues(AbstractMeasure):
    """The exact measure, from a dense eigendecomposition."""

    found: spectral.Decomposition
    observable: Array | None

    @classmethod
    def of(
        cls, operator: AbstractOperator, observables: tuple[AbstractOperator | None, ...]
    ) -> tuple[Eigenvalues, ...]:
        """The measure of each observable, where `None` is the identity."""
        found, rows = (
            spectral.decompose(functions.power(1), spectral.dense(operator)),
            operator.shape[0],
        )
        found = found._replace(matrix=poisoned(found.matrix, found.status))
        movement = 2 * jnp.finfo(operator.dtype).eps * jnp.max(abs(found.values))
        record = Record(found.hull, jnp.int32(0), jnp.int32(rows), movement, found.status)
        matrices = (None if each is None else each.to_dense() for each in observables)
        return tuple(cls(record, rows, found, matrix) for matrix in matrices)

    def estimate(self, f: SpectralFunction) -> Estimate:
        hull, _, _, movement, status = self.record
        epsilon = float(jnp.finfo(movement.dtype).eps)
        status = combined(status, domain_status(constant(f), hull, epsilon))
        f, domain = f.below(hull.upper), constant(f).support(movement.dtype)
        found = self.found._replace(values=jnp.clip(self.found.values, *domain))
        if self.observable is None:
            value = found.trace(f)
        else:
            value = jnp.sum(self.observable.T * found.apply(f)).real.astype(movement.dtype)
        heights = constant(f)(found.values)
        moved = constant(f)(jnp.clip(found.values + movement, *domain))
        weights = abs(lax.stop_gradient(self.quadrature()[1]))
        floor = jnp.sum(weights * (abs(moved - heights) + epsilon * abs(heights)))
        magnitude = jnp.sum(weights * abs(heights))
        singular = touches_infinite_slope(constant(f), hull, SLACK * epsilon)
        return Estimate.of(
            "exact", value, status, hull, floor=floor, magnitude=magnitude, singular=singular
        )

    def between(self, lower: Array, upper: Array) -> Array:
        weights, slack = self.quadrature()[1], 4 * self.record.movement
        totals = jnp.pad(jnp.cumsum(weights), (1, 0))
        first = jnp.searchsorted(self.found.values, lower - slack, side="left")
        return (
            totals[jnp.searchsorted(self.found.values, upper + slack, side="right")] - totals[first]
        )

    def quadrature(self) -> tuple[Array, Array]:
        matrix, values, vectors = self.found[:3]

        def diagonal(matrix: Array) -> Array:
            return jnp.sum(vectors.conj() * matmul(matrix, vectors), axis=0).real.astype(
                values.dtype
            )

        nodes = values + diagonal(matrix - lax.stop_gradient(matrix))
        return nodes, jnp.ones_like(values) if self.observable is None else diagonal(
            self.observable
        )

    def resolution(self) -> Array:
        return self.record.movement

    def density(self, grid: Array, cell: Array) -> Array:
        return self.smoothed(grid, 4 * cell)

    def minus(self, factor: Array, other: Eigenvalues) -> Eigenvalues:
        identity = jnp.eye(self.rows, dtype=factor.dtype)
        own, theirs = (identity if x is None else x for x in (self.observable, other.observable))
        return Eigenvalues(self.record, self.rows, self.found, own - factor * theirs)
