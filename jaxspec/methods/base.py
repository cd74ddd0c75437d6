"""What every method of estimating tr f(A) takes and returns."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.core import Tracer

from jaxspec.functions import SpectralFunction
from jaxspec.methods.status import Status
from jaxspec.operators import AbstractOperator, Interval


class Estimate(eqx.Module):
    """A spectral sum with its error bar. Only `value` has derivatives."""

    value: Array
    """The estimate; NaN if it was refused."""
    stderr: Array
    """Its standard error: probe noise, truncation and round-off together."""
    status: Any
    """A `Status`, which prints the cause of a refusal and its remedy."""
    bounds: Interval
    """The interval that held the spectrum, after any preconditioning."""
    degree: Array
    """The polynomial degree reached."""
    probes: Array
    """The number of probes."""
    matvecs: Array
    """Matrix-vector products in the bounds, the deflation and the recurrence."""
    freedom: Array
    """The degrees of freedom of `stderr`."""
    floor: Array
    """The part of `stderr` that more probes would not reduce."""

    @property
    def ok(self) -> Array:
        """Whether every check passed and any tolerance was met."""
        return self.status == Status.ok

    def half_width(self, level: float = 0.95) -> Array:
        """Half the length of the confidence interval, by Student's t."""
        if not 0 < level < 1:
            raise ValueError(f"`level` is a probability such as 0.95, not {level}.")
        reciprocals = np.linspace(1e-9, 1, 257)
        quantiles = scipy.special.stdtrit(1 / reciprocals, (1 + level) / 2)
        quantile = jnp.interp(1 / self.freedom, reciprocals, quantiles)
        return self.stderr * quantile.astype(self.stderr.dtype)

    def interval(self, level: float = 0.95) -> Interval:
        """The confidence interval."""
        return Interval(self.value - self.half_width(level), self.value + self.half_width(level))

    def __repr__(self) -> str:
        if isinstance(self.value, Tracer) or np.ndim(self.value):
            return f"Estimate(value={self.value}, stderr={self.stderr})"
        if np.isnan(self.value):
            return f"Estimate(refused: {Status[self.status]})"
        return (
            f"Estimate({self.value:.8g} ± {self.stderr:.2g}, degree {self.degree}, "
            f"{self.probes} probes, {self.matvecs} products, {Status[self.status]})"
        )


class AbstractMethod(eqx.Module):
    """A way to estimate tr f(A)."""

    needs_key: ClassVar[bool] = True

    @abc.abstractmethod
    def estimate(self, f: SpectralFunction, operator: AbstractOperator, key: Array) -> Estimate:
        """The estimate for a square, non-empty operator. The verb acts on its status."""

    def for_reuse(
        self, f: SpectralFunction, operator: AbstractOperator, key: Array
    ) -> AbstractOperator:
        """The operator, with any costly set-up that several estimates can share."""
        return operator


def error_bar(noise: Array, freedom: Array, floor: Array) -> tuple[Array, Array]:
    """The standard error of sampling noise and a known floor together, and its freedom."""
    stderr = jnp.hypot(noise, floor)
    ratio = jnp.where((noise > 0) & (noise < jnp.inf), stderr / noise, 1e2)
    return stderr, jnp.minimum(freedom * ratio**4, 1e6)
