"""Where the series stops.

Terms up to a *sure* degree K always count. Past it, term j survives with probability
S_j = e_j / e_K, for a falling envelope e, and is divided by S_j. An explicit law has K = 0 and
e = S. By default e follows the coefficients. For a trace, K is then the first degree at which the
moments so far show that the rest of the series is small beside the probe noise, in the value and
in the gradient. K depends only on earlier terms, so the sum stays unbiased.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.degree import AbstractLaw
from jaxspec.methods.chebyshev.expand import Series
from jaxspec.methods.chebyshev.recur import STRIDE

GROUP = 2 * STRIDE
"""Moments arrive this many at a time."""
WATCHED = 4
"""Only the first probes choose K, so that it does not depend on how the probes are split."""
UNDECIDED = -1

# The rest of the series may be this share of the probe noise. The estimates of it are generous.
_VALUE_SHARE, _GRADIENT_SHARE = 0.2, 0.5
# With no probe noise, the gradient still stops at this relative error.
_GRADIENT_FLOOR = 1e-4
# A shift's gradient may diverge where f is singular, so it holds up a rough series only this long.
_ROUGH_GRADIENT_DEGREE, _ROUGH_GRADIENT_FLOOR = 128, 1e-2


class Truncation(NamedTuple):
    """The law of the degree, and the draw from it."""

    envelope: Array
    draw: Array
    """Uniform on [0, 1): term j survives if S_j exceeds it."""
    sure: Array
    """K, or `UNDECIDED`."""
    least: Array
    most: Array
    """Limits on K, and on any degree."""
    is_adaptive: bool = False
    """Whether the moments may have to choose K."""

    def proceed(self, sure: Array, reached: Array) -> Array:
        """Whether the next group of moments is needed."""
        wanted = (sure == UNDECIDED) | self._survives(sure, reached + 1)
        return wanted & (reached + GROUP <= self.most)

    def multipliers(self, sure: Array, reached: Array) -> Array:
        """1/S_j for the terms that survived, and 0 for the others."""
        degrees, bar = jnp.arange(len(self.envelope)), self.envelope[sure]
        boost = jnp.where(self.envelope > self.draw * bar, bar / _nonzero(self.envelope), 0)
        return jnp.where(degrees <= reached, jnp.where(degrees <= sure, 1, boost), 0)

    def _survives(self, sure: Array, degree: Array) -> Array:
        return (degree <= sure) | (self.envelope[degree] > self.draw * self.envelope[sure])


def drawn(series: Series, law: AbstractLaw | None, key: Array, runs: Array) -> Truncation:
    """The truncation under a law, or for `None`, the adaptive one. It is at 0 unless it `runs`."""
    size, zero = len(series.magnitudes), jnp.int32(0)
    draw = jax.random.uniform(key, dtype=series.magnitudes.dtype)
    most = jnp.where(runs, jnp.int32(size - GROUP), 0)
    if law is not None:
        return Truncation(law.survival(series.magnitudes, series.rho), draw, zero, zero, most)
    # A group costs the same however many of its terms count, so they survive together.
    groups = jnp.repeat(series.envelope[1::GROUP], GROUP, total_repeat_length=size)
    envelope = jnp.concatenate([series.envelope[:1], groups[:-1]])
    return Truncation(envelope, draw, jnp.int32(UNDECIDED), zero, most, is_adaptive=True)


def fixed(series: Series, degree: Array) -> Truncation:
    """Every term to `degree`, and no other."""
    nothing = jnp.zeros_like(series.envelope)
    return Truncation(nothing, nothing[0], degree, degree, jnp.int32(len(nothing) - GROUP))


def degree_within(series: Series, allowed: Array, column: int = 0) -> Array:
    """The first whole group of terms after which that column of the tails is within `allowed`."""
    tails = series.tails[::GROUP, column]
    groups = jnp.argmax(tails.at[-1].set(0) <= allowed).astype(jnp.int32)
    return GROUP * jnp.maximum(groups, 1)


class StoppingRule(NamedTuple):
    """Running sums over the watched probes, with moments in units of each one's μ₀."""

    sums: Array
    """Σ b_j μ_j past the control variates, and Σ b_j vᴴT_j′(Ã)v, for each probe."""
    second_kind: Array
    """The last two vᴴU_j(Ã)v, where T_j′ = j U_{j−1}."""
    levels: Array
    """The recent size of the mean moment of each kind."""

    @classmethod
    def start(cls, norms: Array) -> StoppingRule:
        """Before any step, given μ₀."""
        zeros = jnp.zeros((2, len(norms)), norms.dtype)
        return cls(zeros, jnp.stack([0 * norms, norms]), jnp.zeros(2, norms.dtype))

    def updated(self, series: Series, reached: Array, moments: Array) -> StoppingRule:
        """With the group of moments that ends at degree `reached`."""
        degrees = (reached + jnp.arange(1 - GROUP, 1)).astype(moments.dtype)[:, None]
        coefficients = lax.dynamic_slice_in_dim(series.coefficients, reached + 1 - GROUP, GROUP)
        middle = self.second_kind + 2 * moments[:2]
        latest = middle + 2 * moments[2:]
        kinds = jnp.stack([moments, jnp.vstack([self.second_kind[1:], middle, latest[:1]])])
        weights = coefficients[None, :, None] * jnp.stack([degrees > 2, degrees])
        # A level halves while the degree grows by two fifths.
        memory = jnp.maximum(1 - GROUP / degrees[-1, 0], 0) ** 2
        levels = jnp.maximum(memory * self.levels, abs(kinds.mean(axis=2)).max(axis=1))
        return StoppingRule(self.sums + jnp.sum(weights * kinds, axis=1), latest, levels)

    def suffices(
        self, series: Series, reached: Array, repeats: int, probes: int, rows: int
    ) -> Array:
        """Whether `reached` can be the sure degree, given the repeats of each color."""
        dtype, rough = self.sums.dtype, series.rough
        same_color = [index % repeats != 0 for index in range(1, self.sums.shape[1])]
        differences = jnp.where(jnp.array([same_color], bool), jnp.diff(self.sums, axis=1), 0)
        # Dividing by the size of the series first keeps the squares in range.
        unit, count = _nonzero(series.tails[0, 0]), 2 * max(sum(same_color), 1) * probes
        noise = unit * jnp.sqrt(jnp.sum((differences / unit) ** 2, axis=1) / count)
        relative = jnp.where(rough, _ROUGH_GRADIENT_FLOOR, _GRADIENT_FLOOR).astype(dtype)
        # One eigenvalue at an end of the interval may be deflated, or lie on other probes.
        unseen = 1 / rows, jnp.where(rough, 0, reached).astype(dtype) / rows
        value, slope = (
            jnp.maximum(self.levels[kind], unseen[kind]) * series.tails[reached, kind]
            for kind in range(2)
        )
        floor = max(jnp.finfo(dtype).eps, 1e-13) * unit
        slope_floor = relative * abs(self.sums[1].mean())
        waived = rough & (reached >= _ROUGH_GRADIENT_DEGREE)
        return (value <= jnp.maximum(_VALUE_SHARE * noise[0], floor)) & (
            waived | (slope <= jnp.maximum(_GRADIENT_SHARE * noise[1], slope_floor))
        )


def _nonzero(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)
