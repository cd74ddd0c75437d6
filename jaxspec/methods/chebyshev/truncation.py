"""Where the series stops.

Terms up to a *sure* degree K always count. Past it, term j survives with probability
S_j = e_j / e_K, for a falling envelope e, and is divided by S_j. An explicit law has K = 0 and
e = S. By default e follows the coefficients, and K is the first degree at which the moments so far
show that the rest of the series is small beside the probe noise, in the value and in the gradient.
K depends only on earlier terms, so the sum stays unbiased.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.degree import AbstractLaw
from jaxspec.methods.chebyshev.coefficients import Series
from jaxspec.methods.chebyshev.recurrence import STRIDE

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


class Plan(NamedTuple):
    """All that is settled before the first product."""

    envelope: Array
    draw: Array
    """Uniform on [0, 1): term j survives if S_j exceeds it."""
    sure: Array
    """K, or `UNDECIDED`."""
    least: Array
    most: Array
    """Limits on K, and on any degree."""
    coefficients: Array
    tails: Array
    """Σ_{i>j} |b_i| and Σ_{i>j} i |b_i|, as two columns."""
    rough: Array

    def proceed(self, sure: Array, reached: Array) -> Array:
        """Whether the next group of moments is needed."""
        wanted = (sure == UNDECIDED) | (reached < GROUP) | self._survives(sure, reached + 1)
        return wanted & (reached + GROUP <= self.most)

    def multipliers(self, sure: Array, reached: Array) -> Array:
        """1/S_j for the terms that survived, and 0 for the others."""
        degrees = jnp.arange(len(self.envelope))
        kept = self._survives(sure, degrees) & (degrees <= reached)
        boost = self.envelope[sure] / jnp.where(kept & (self.envelope > 0), self.envelope, 1)
        return jnp.where(kept, jnp.where(degrees <= sure, 1, boost), 0)

    def _survives(self, sure: Array, degree: Array) -> Array:
        return (degree <= sure) | (self.envelope[degree] > self.draw * self.envelope[sure])


def plan(series: Series, law: AbstractLaw | None, key: Array, least: Array, runs: Array) -> Plan:
    """The plan for a law, or for `None`, the adaptive one. It takes no steps unless `runs`."""
    magnitudes, size = series.magnitudes, len(series.magnitudes)
    degrees = jnp.arange(size, dtype=jnp.int32)
    most = jnp.int32(size - GROUP)
    if law is None:
        # A group costs the same however many of its terms count, so they survive together.
        first_of_group = jnp.maximum((degrees - 1) // GROUP * GROUP + 1, 0)
        envelope = lax.cummax(magnitudes, reverse=True)[first_of_group]
        most = jnp.where(series.rough, max(size // (4 * GROUP), 1) * GROUP, most)
    else:
        envelope = law.survival(magnitudes, series.rho)
    terms = jnp.stack([magnitudes, degrees * magnitudes], axis=1)
    return Plan(
        envelope,
        jax.random.uniform(key, dtype=magnitudes.dtype),
        jnp.int32(UNDECIDED if law is None else 0),
        least,
        jnp.where(runs, most, 0),
        lax.stop_gradient(series.coefficients),
        lax.cumsum(jnp.pad(terms[1:], ((0, 1), (0, 0))), reverse=True),
        series.rough,
    )


class Watch(NamedTuple):
    """Running sums over the watched probes, with moments in units of each one's μ₀."""

    sums: Array
    """Σ b_j μ_j past the control variates, and Σ b_j vᴴT_j′(Ã)v, for each probe."""
    second_kind: Array
    """vᴴU_{j−2}(Ã)v and vᴴU_{j−1}(Ã)v, where T_j′ = j U_{j−1}."""
    levels: Array
    """The recent size of the mean moment of each kind."""

    @classmethod
    def start(cls, norms: Array) -> Watch:
        """Before any step, given μ₀."""
        zeros = jnp.zeros((2, len(norms)), norms.dtype)
        return cls(zeros, zeros.at[1].set(norms), jnp.zeros(2, norms.dtype))

    def update(self, plan: Plan, degree: Array, moments: Array) -> Watch:
        """Take in μ_j and μ_{j+1}, for j = `degree`."""
        degrees = (degree + jnp.arange(2, dtype=jnp.int32)).astype(moments.dtype)[:, None]
        coefficients = lax.dynamic_slice_in_dim(plan.coefficients, degree, 2)[:, None]
        second_kind = self.second_kind + 2 * moments
        lagged = jnp.stack([self.second_kind[1], second_kind[0]])
        kinds = jnp.stack([moments, lagged])
        terms = jnp.stack([coefficients * (degrees > 2), coefficients * degrees]) * kinds
        memory = jnp.maximum(1 - 4 / degrees[1, 0], 0)
        levels = jnp.maximum(memory * self.levels, abs(kinds.mean(axis=2)).max(axis=1))
        return Watch(self.sums + terms.sum(axis=1), second_kind, levels)

    def suffices(self, plan: Plan, reached: Array, repeats: int, probes: int, rows: int) -> Array:
        """Whether `reached` can be the sure degree."""
        dtype, width = self.sums.dtype, self.sums.shape[1]
        same_color = jnp.arange(1, width) % repeats != 0
        differences = jnp.where(same_color[None, :], jnp.diff(self.sums, axis=1), 0)
        # Dividing by the size of the series first keeps the squares in range.
        unit = jnp.where(plan.tails[0, 0] > 0, plan.tails[0, 0], 1)
        pairs = jnp.maximum(same_color.sum(), 1).astype(dtype)
        noise = unit * jnp.sqrt(jnp.sum((differences / unit) ** 2, axis=1) / (2 * pairs * probes))
        relative = jnp.where(plan.rough, _ROUGH_GRADIENT_FLOOR, _GRADIENT_FLOOR).astype(dtype)
        floors = jnp.stack(
            [max(jnp.finfo(dtype).eps, 1e-13) * unit, relative * abs(self.sums[1].mean())]
        )
        # One eigenvalue at an end of the interval may be deflated, or lie on other probes.
        unseen = jnp.stack([1, jnp.where(plan.rough, 0, reached)]).astype(dtype) / rows
        rest = jnp.maximum(self.levels, unseen) * plan.tails[reached]
        small = rest <= jnp.maximum(
            jnp.array([_VALUE_SHARE, _GRADIENT_SHARE], dtype) * noise, floors
        )
        waived = plan.rough & (reached >= _ROUGH_GRADIENT_DEGREE)
        at_limit = reached >= jnp.where(plan.rough, plan.most // 2, plan.most)
        return small[0] & (small[1] | waived) & (reached >= plan.least) | at_limit
