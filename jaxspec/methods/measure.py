"""What a run keeps of a spectrum: the measure Σ_i (u_iᴴ O u_i) δ(λ_i), for an observable O."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods import exact
from jaxspec.methods.base import Estimate
from jaxspec.methods.checks import domain_status
from jaxspec.methods.status import combined, poisoned
from jaxspec.operators import AbstractOperator, Interval

PLOT_DEGREE = 256
"""The degree of a spectrum that has no function to resolve."""


class Record(NamedTuple):
    """What a run found besides the measure."""

    interval: Interval
    degree: Array
    matvecs: Array
    movement: Array
    """How far round-off may have moved the eigenvalues."""
    status: Any


class AbstractMeasure(eqx.Module):
    """A spectral measure, which answers questions without further products."""

    record: Record
    rows: int = eqx.field(static=True)

    @abc.abstractmethod
    def estimate(self, f: SpectralFunction) -> Estimate:
        """tr O f(A). The verb acts on its status."""

    @abc.abstractmethod
    def between(self, lower: Array, upper: Array) -> Array:
        """The mass in each interval, for vectors of ends."""

    @abc.abstractmethod
    def quadrature(self) -> tuple[Array, Array]:
        """Nodes and weights that integrate every function that the measure resolves."""

    @abc.abstractmethod
    def resolution(self) -> Array:
        """The standard deviation of the narrowest Gaussian that it resolves."""

    @abc.abstractmethod
    def density(self, grid: Array, cell: Array) -> Array:
        """The mass per unit length, smoothed as little as suits a grid with spacing `cell`."""

    @abc.abstractmethod
    def minus(self, factor: Array, other: Any) -> AbstractMeasure:
        """The measure of O − factor · O′, given that of O′ from the same run."""

    def smoothed(self, grid: Array, width: Array) -> Array:
        """The mass per unit length, convolved with a Gaussian of standard deviation `width`."""
        nodes, weights = self.quadrature()
        bells = jnp.exp(-(((grid[:, None] - nodes[None, :]) / width) ** 2) / 2)
        return matmul(bells, weights) / (width * (2 * jnp.pi) ** 0.5)


class Eigenvalues(AbstractMeasure):
    """The exact measure, from a dense eigendecomposition."""

    found: exact.Decomposition
    observable: Array | None

    @classmethod
    def of(
        cls, operator: AbstractOperator, observables: tuple[AbstractOperator | None, ...]
    ) -> tuple[Eigenvalues, ...]:
        """The measure of each observable, where `None` is the identity."""
        found, rows = exact.decompose(functions.power(1), exact.dense(operator)), operator.shape[0]
        found = found._replace(matrix=poisoned(found.matrix, found.status))
        movement = 2 * jnp.finfo(operator.dtype).eps * jnp.max(abs(found.values))
        record = Record(found.hull, jnp.int32(0), jnp.int32(rows), movement, found.status)
        matrices = (None if each is None else each.to_dense() for each in observables)
        return tuple(cls(record, rows, found, matrix) for matrix in matrices)

    def estimate(self, f: SpectralFunction) -> Estimate:
        hull, degree, matvecs, movement, status = self.record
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
        freedom = jnp.full_like(floor, 1e6)
        return Estimate(value, floor, status, hull, degree, matvecs, matvecs, freedom, floor)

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
