"""A spectral measure known by its moments: the kernel polynomial method (Weiße et al., 2006)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev import truncation
from jaxspec.methods.chebyshev.expand import expand
from jaxspec.methods.chebyshev.pipeline import Expansion
from jaxspec.methods.chebyshev.reduce import reduce
from jaxspec.methods.chebyshev.sampling import Samples
from jaxspec.methods.checks import Inspection
from jaxspec.methods.enclosure import Enclosure
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.measure import PLOT_DEGREE, AbstractMeasure
from jaxspec.methods.status import Status, combined, first_failure

# The length of series that suffices to judge a function against up to `PLOT_DEGREE` moments.
SHORT = 4 * PLOT_DEGREE
# A function is resolved if the rest of its series is within the noise, or this share of the sum.
_RESOLVED = 1e-3
# A count may be off by this share for eigenvalues that it cannot place.
_BLURRED = 0.05
_LEAST_ANGLES = 8192


class Moments(AbstractMeasure):
    """The measure that the moments of one run describe."""

    samples: Samples
    enclosure: Enclosure
    inspection: Inspection

    def estimate(self, f: SpectralFunction) -> Estimate:
        size = len(self.samples.moments)
        if size <= SHORT:
            return self._estimate(f, size)
        # Most runs fill a small part of the table, and the transform of f is most of the cost.
        return lax.cond(
            self.record.degree <= PLOT_DEGREE,
            lambda: self._estimate(f, SHORT),
            lambda: self._estimate(f, size),
        )

    def _estimate(self, f: SpectralFunction, size: int) -> Estimate:
        interval, degree, matvecs, _, status = self.record
        f = f.below(interval.upper)
        series = expand(f, interval, size)
        fixed = truncation.fixed(series, degree)
        expansion = Expansion(f, self.enclosure, series, fixed, self.inspection, status)
        run = self.samples.run._replace(sure=degree)
        samples = self.samples._replace(moments=self.samples.moments[:size], run=run)
        result, _, cut = reduce(expansion, samples)

        domain = constant(f).support(cut.dtype)
        outside = (interval.lower < domain.lower) | (interval.upper > domain.upper)
        scale = jnp.maximum(
            abs(constant(result.value)), series.tails[0, 0] * samples.mass / self.rows
        )
        noise = jnp.hypot(
            result.scatter, jnp.sqrt(jnp.maximum(1 - (cut / result.floor) ** 2, 0)) * result.floor
        )
        too_short = cut > jnp.fmax(noise, _RESOLVED / 2 * scale)
        unresolved = outside | too_short | (series.status != Status.ok)
        overflow = (series.status == Status.overflow) & ~outside
        failure = first_failure((overflow, Status.overflow), (unresolved, Status.unresolved))
        return result.replace(status=combined(status, failure), matvecs=matvecs)

    def between(self, lower: Array, upper: Array) -> Array:
        return self._above(lower) - self._above(upper)

    def count_range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Jackson's kernel has under 1% of its mass beyond three widths, and 1e-4 beyond twelve."""
        near = self._around(lower, 12) + self._around(upper, 12)
        least = self._above(lower, 3) - self._above(upper, -3) - near / 100 - self.rows * 1e-4
        most = (self._above(lower, -3) - self._above(upper, 3)) / 0.99
        ends = least - 4 * self._noise(least), most + 4 * self._noise(most)
        return jnp.maximum(ends[0], 0), jnp.minimum(ends[1], self.samples.mass)

    def count_is_blurred(self, lower: Array, upper: Array) -> Array:
        """An even density blurs as much into an interval as out of it, and a cluster does not."""
        lumps = (abs(self._around(end, 2) - self._around(end, 6) / 3) for end in (lower, upper))
        count = abs(self.between(lower, upper))
        return sum(lumps) / 2 > jnp.maximum(
            jnp.maximum(_BLURRED * count, 2 * self._noise(count)), 1
        )

    def _noise(self, count: Array) -> Array:
        """About the standard error of a count: that of plain probes on a projector."""
        scheme = self.samples.scheme
        return 0 * count if scheme is None else jnp.sqrt(2 * jnp.maximum(count, 0) / scheme.size)

    def _around(self, x: Array, widths: float) -> Array:
        return self._above(x, -widths) - self._above(x, widths)

    def _above(self, x: Array, widths: float = 0) -> Array:
        """The mass above a point so many `widths` of the blur beyond x, if x is in the interval.

        With x = cos θ it is (μ₀ θ + 2 Σ g_j μ_j sin(jθ) / j) / π, and the blur in θ is π / degree.
        """
        traces, (start, end), degree = (
            self.samples.traces(),
            self.record.interval,
            self.record.degree,
        )
        count = max(2 * len(traces), _LEAST_ANGLES)
        degrees = jnp.arange(len(traces), dtype=traces.dtype)
        damped = _jackson(degrees, degree) * traces / jnp.maximum(degrees, 1)
        sines = -jnp.fft.rfft(damped, 2 * count).imag
        above = traces[0] * jnp.linspace(0, 1, count + 1, dtype=traces.dtype) + 2 / jnp.pi * sines
        places = jnp.asarray(-np.cos(np.linspace(0, np.pi, count + 1)), traces.dtype)
        mapped = jnp.clip((start + end - 2 * x) / (end - start), -1, 1)
        if widths:
            angle = jnp.arccos(mapped) + widths * jnp.pi / degree.astype(x.dtype)
            mapped = jnp.where(abs(mapped) < 1, jnp.cos(jnp.clip(angle, 0, jnp.pi)), mapped)
        return jnp.interp(mapped, places, above)

    def quadrature(self) -> tuple[Array, Array]:
        """Chebyshev's nodes x_k, with the weights (μ₀ + 2 Σ μ_j T_j(x_k)) / count."""
        traces, (lower, upper) = self.samples.traces(), self.record.interval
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
        own, theirs = self.samples, other.samples
        samples = own._replace(
            moments=own.moments - factor * theirs.moments,
            mass=own.mass + abs(factor) * theirs.mass,
            coupling=own.coupling + abs(factor) * theirs.coupling,
            controls=None,
        )
        return Moments(self.record, self.rows, samples, self.enclosure, self.inspection)


def _jackson(degrees: Array, last: Array) -> Array:
    """The damping g_j of least width that keeps a density positive, for moments up to `last`."""
    step = jnp.pi / (last + 2).astype(degrees.dtype)
    angles = step * degrees
    bend = jnp.sin(angles) * step / jnp.pi / jnp.tan(step)
    return jnp.where(degrees <= last, (1 - angles / jnp.pi) * jnp.cos(angles) + bend, 0)
