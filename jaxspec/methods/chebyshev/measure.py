"""A spectral measure known by its moments: the kernel polynomial method (Weiße et al., 2006)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import Estimate, error_bar
from jaxspec.methods.chebyshev import control, trace
from jaxspec.methods.chebyshev.coefficients import expand
from jaxspec.methods.measure import PLOT_DEGREE, AbstractMeasure
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.probes import Colored

SHORT = 4 * PLOT_DEGREE
"""The length of series that suffices to judge a function against up to `PLOT_DEGREE` moments."""

# A function is resolved if the rest of its series is within the noise, or this share of the sum.
_RESOLVED = 1e-3
_LEAST_ANGLES = 8192


class Moments(AbstractMeasure):
    """μ_j = Re vᴴ O T_j(Ã) v for each probe, and then for each column of a deflation basis."""

    moments: Array
    """Of shape (degrees, columns), and zero past the degree reached."""
    mass: Array
    """The size of the terms that make up a trace, which sets its round-off."""
    means: Array
    known: Array | None
    """The exact traces of degree 0 to 2, and which of them can serve as control variates."""
    probes: Colored

    def estimate(self, f: SpectralFunction) -> Estimate:
        if len(self.moments) <= SHORT:
            return self._estimate(f, len(self.moments))
        # Most runs fill a small part of the table, and the transform of f is most of the cost.
        return lax.cond(
            self.record.degree <= PLOT_DEGREE,
            lambda: self._estimate(f, SHORT),
            lambda: self._estimate(f, len(self.moments)),
        )

    def _estimate(self, f: SpectralFunction, size: int) -> Estimate:
        interval, degree, matvecs, movement, status = self.record
        series = expand(f.below(interval.upper), interval, size)
        weights = jnp.where(jnp.arange(size) <= degree, series.coefficients, 0)
        value, noise, freedom = self._average(weights)
        traces = lax.stop_gradient(self._traces()[:size])
        cut = _truncation(series.magnitudes, series.rough, traces, degree)
        movement *= 2 / (interval.upper - interval.lower)
        rounding = trace.round_off(lax.stop_gradient(weights), traces, self.mass, movement)

        domain = constant(f).support(value.dtype)
        outside = (interval.lower < domain.lower) | (interval.upper > domain.upper)
        scale = jnp.maximum(abs(value), series.magnitudes.sum() * self.mass / self.rows)
        too_short = cut > jnp.maximum(2 * jnp.hypot(noise, rounding), _RESOLVED * scale)
        unresolved = outside | too_short | (series.status != Status.ok)
        overflow = (series.status == Status.overflow) & ~outside
        status = combined(
            status, first_failure((overflow, Status.overflow), (unresolved, Status.unresolved))
        )
        floor = jnp.hypot(cut, rounding)
        stderr, freedom = error_bar(noise, freedom, floor)
        probes = jnp.int32(self.probes.size)
        return Estimate(value, stderr, status, interval, degree, probes, matvecs, freedom, floor)

    def _average(self, weights: Array) -> tuple[Array, Array, Array]:
        """Σ_j weights_j tr T_j, the standard error of its probe noise, and that error's freedom."""
        moments, degree = self.moments[: len(weights)], self.record.degree
        seen_terms = jnp.where(jnp.arange(len(weights)) <= degree - 2, weights, 0)
        correlations = matmul(*constant((control.products_with_low_degrees(seen_terms), moments)))
        sums = matmul(weights, moments)
        samples = trace.Samples(sums, moments[:5], correlations, self._traces(), None)
        beta = jnp.zeros((3, self.probes.repeats), weights.dtype)
        if self.known is not None:
            beta = trace.fitted_weights(samples, self.probes, self.known)
        value, noise, freedom = trace.average(samples, self.probes, beta, self.means)
        return value, jnp.zeros_like(noise) if self.probes.is_exact(self.rows) else noise, freedom

    def between(self, lower: Array, upper: Array) -> Array:
        """With x = cos θ, the mass above x is (μ₀ θ + 2 Σ g_j μ_j sin(jθ) / j) / π."""
        traces = self._traces()
        count = max(2 * len(traces), _LEAST_ANGLES)
        degrees = jnp.arange(len(traces), dtype=traces.dtype)
        damped = jackson(degrees, self.record.degree) * traces / jnp.maximum(degrees, 1)
        sines = -jnp.fft.rfft(damped, 2 * count).imag
        shares = jnp.linspace(0, 1, count + 1, dtype=traces.dtype)
        above = traces[0] * shares + 2 / jnp.pi * sines
        places = jnp.asarray(-np.cos(np.linspace(0, np.pi, count + 1)), traces.dtype)
        start, end = self.record.interval
        mapped = jnp.clip((start + end - 2 * jnp.stack([lower, upper])) / (end - start), -1, 1)
        from_lower, from_upper = jnp.interp(mapped, places, above)
        return from_lower - from_upper

    def quadrature(self) -> tuple[Array, Array]:
        """Chebyshev's nodes x_k, with the weights (μ₀ + 2 Σ μ_j T_j(x_k)) / count."""
        traces, (lower, upper) = self._traces(), self.record.interval
        count = len(traces)
        cosines = jnp.fft.rfft(traces.at[0].multiply(0.5), 4 * count).real[1::2]
        shares = np.cos(np.pi * (np.arange(count) + 0.5) / (2 * count)) ** 2
        return lower + (upper - lower) * jnp.asarray(shares, traces.dtype), 2 / count * cosines

    def resolution(self) -> Array:
        """At this width, the first neglected term of a Gaussian is under 1% of the first."""
        lower, upper = self.record.interval
        return jnp.pi / 2 * (upper - lower) / self.record.degree.astype(lower.dtype)

    def density(self, grid: Array, cell: Array) -> Array:
        # The mean over a cell keeps the mass of a peak that would fall between grid points.
        return self.between(grid - cell / 2, grid + cell / 2) / cell

    def minus(self, factor: Array, other: Moments) -> Moments:
        moments, mass = self.moments - factor * other.moments, self.mass + abs(factor) * other.mass
        means = jnp.zeros_like(self.means)
        return Moments(self.record, self.rows, moments, mass, means, None, self.probes)

    def _traces(self) -> Array:
        probes, basis = jnp.split(self.moments, [self.probes.size], axis=1)
        return probes.sum(axis=1) / self.probes.repeats + basis.sum(axis=1)


def jackson(degrees: Array, last: Array) -> Array:
    """The damping g_j of least width that keeps a density positive, for moments up to `last`."""
    step = jnp.pi / (last + 2).astype(degrees.dtype)
    angles = step * degrees
    damping = (1 - angles / jnp.pi) * jnp.cos(angles) + jnp.sin(angles) * step / jnp.pi / jnp.tan(
        step
    )
    return jnp.where(degrees <= last, damping, 0)


def _truncation(magnitudes: Array, rough: Array, traces: Array, degree: Array) -> Array:
    """The size of the terms past `degree`, if the moments stay as large as the last ones."""
    degrees = jnp.arange(len(traces))
    recent = (degrees > 3 * degree // 4 - 2) & (degrees <= degree)
    level = jnp.max(jnp.where(recent, abs(traces), 0))
    # Past the last coefficient, a rough series still has a tail, which falls as 1/j or faster.
    beyond = jnp.where(rough, len(traces) * magnitudes[-8:].max(), 0)
    return level * (jnp.sum(jnp.where(degrees > degree, magnitudes, 0)) + beyond)
