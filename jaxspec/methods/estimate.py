"""A result with its error bar."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from jaxspec._jax.control_flow import is_traced
from jaxspec.methods.status import Status
from jaxspec.operators.base import Interval

# Student's t with this many degrees of freedom is a Gaussian.
CERTAIN = 1e6


class Estimate(eqx.Module):
    """A spectral sum, or entries of f(A), with an error bar. Only `value` has derivatives.

    Example:
        >>> result = js.estimate(jnp.log, 2 * np.eye(3), method=js.Exact())
        >>> print(f"{result.value:.4f} {result.ok} {result.method}")
        2.0794 True exact
    """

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
    scatter: Array
    """The standard error that the probes themselves showed."""
    magnitude: Array
    """About Σ |f(λ)|: the size against which `floor` is judged where no error bar is returned."""
    singular: Array
    """Whether an eigenvalue lies where f′ is infinite, so that a derivative is refused."""
    method: str = eqx.field(static=True)
    """What ran: "exact", "chebyshev", "lanczos" or "subspace"."""

    @classmethod
    def of(cls, method: str, value: Array, status: Any, bounds: Interval, **known: Any) -> Self:
        """An estimate whose other fields are `known`, or else those of an exact answer."""
        zero, none = jnp.zeros_like(value.real), jnp.int32(0)
        floor, scatter = known.get("floor", zero), known.get("scatter", zero)
        noise = jnp.maximum(scatter, known.pop("unseen", zero))
        stderr, freedom = error_bar(noise, known.pop("freedom", zero + CERTAIN), floor)
        fields = {"degree": none, "probes": none, "matvecs": none, "singular": jnp.asarray(False)}
        fields |= {"floor": floor, "scatter": scatter, "magnitude": abs(value)} | known
        return cls(value, stderr, status, bounds, freedom=freedom, method=method, **fields)

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **fields)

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
        if is_traced(self.value) or np.ndim(self.value):
            return f"Estimate(value={self.value}, stderr={self.stderr}, {self.method})"
        if np.isnan(float(self.value)):
            return f"Estimate(refused: {Status[self.status]})"
        cost = f", degree {self.degree}, {self.probes} probes, {self.matvecs} products"
        return (
            f"Estimate({self.value:.8g} ± {self.stderr:.2g}, {self.method}"
            f"{cost if self.degree else ''}, {Status[self.status]})"
        )


def error_bar(noise: Array, freedom: Array, floor: Array) -> tuple[Array, Array]:
    """The standard error of noise and a known floor together, and its freedom (Satterthwaite)."""
    stderr = jnp.hypot(noise, floor)
    ratio = jnp.where((noise > 0) & (noise < jnp.inf), stderr / noise, 1e2)
    return stderr, jnp.minimum(freedom * ratio**4, CERTAIN)
