"""What a run keeps of a spectrum: the measure Σ_i (u_iᴴ O u_i) δ(λ_i), for an observable O."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.estimate import Estimate
from jaxspec.operators import Interval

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

    def count_range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Bounds on the true mass in each interval, whatever the blur and the noise."""
        mass = self.between(lower, upper)
        return mass, mass

    def count_is_blurred(self, lower: Array, upper: Array) -> Array:
        """For each interval, whether `between` depends on eigenvalues too near an end to place."""
        return jnp.zeros(lower.shape, bool)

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
