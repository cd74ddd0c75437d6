"""From the moments of the probes to a trace with its error bar."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.arrays import matmul
from jaxspec.methods.chebyshev import control
from jaxspec.methods.chebyshev.pipeline import Expansion
from jaxspec.methods.chebyshev.sampling import Samples
from jaxspec.methods.checks import touches_infinite_slope
from jaxspec.methods.enclosure import TOUCHING
from jaxspec.methods.estimate import CERTAIN, Estimate
from jaxspec.probes import Colored

# This many repeats of a color all agree on the signs of a pair of rows once in 64 calls.
_REPEATS_THAT_SEE_A_PAIR = 7
# Widened by this, the intervals from sixteen squares of Gaussians cover 95%.
_SKEW = 1.5


class Reduction(NamedTuple):
    """An estimate, and two of its parts."""

    estimate: Estimate
    beta: Array
    """The weights of the control variates."""
    truncation_error: Array


def reduce(
    expansion: Expansion,
    samples: Samples,
    offset: Array | None = None,
    stored_beta: tuple[Array, Array] | None = None,
) -> Reduction:
    """Σ_j (b_j / S_j) tr T_j(Ã) + `offset`. `stored_beta` is whether to use a given β, and it."""
    series, (sure, reached, escape) = expansion.series, samples.run
    multipliers = expansion.truncation.multipliers(sure, reached)
    weights, traces = series.coefficients * multipliers, lax.stop_gradient(samples.traces())
    sums = matmul(weights, samples.moments)
    beta = _control_weights(constant(series.coefficients), samples, stored_beta)
    value, residuals, disagreement = _average(sums, samples, beta)
    correction, cut = _truncation(expansion, multipliers, traces, samples)

    fixed, beta, (lower, upper) = constant(expansion), beta.mean(axis=1), expansion.interval
    offset = jnp.zeros_like(value) if offset is None else offset
    movement = 2 / (upper - lower) * fixed.movement(samples.rows)
    terms = samples.mass * (jnp.sum(abs(constant(weights))) + jnp.sum(abs(beta))) + abs(offset)
    rounding = jnp.hypot(
        jnp.finfo(cut.dtype).eps * terms, movement * _slope(constant(weights), traces)
    )
    noise: dict[str, Any] = {}
    if (scheme := samples.scheme) is not None:
        scatter, freedom = scheme.standard_error(residuals[: scheme.size])
        unseen = _unseen(
            _largest_entry(fixed, samples, scheme, beta, residuals), samples, scheme, scatter
        )
        freedom = jnp.where(scatter > 0, freedom, CERTAIN)
        noise = {"scatter": jnp.hypot(scatter, disagreement), "freedom": freedom, "unseen": unseen}
    value += correction + offset
    spread = jnp.where(series.changes_sign | fixed.is_point, samples.mass * series.largest, 0)
    estimate = Estimate.of(
        "chebyshev",
        value,
        fixed.status_after(escape),
        expansion.interval,
        degree=reached,
        probes=jnp.int32(samples.moments.shape[1] if scheme is None else scheme.size),
        floor=jnp.hypot(rounding, cut),
        magnitude=jnp.maximum(abs(constant(value - offset)) + abs(offset), spread),
        singular=touches_infinite_slope(fixed.f, fixed.enclosure.hull, TOUCHING),
        **noise,
    )
    return Reduction(estimate, beta, cut)


def _by_repeat(values: Array, scheme: Colored) -> Array:
    return values[:, : scheme.size].reshape(len(values), scheme.count, scheme.repeats).sum(axis=1)


def _control_weights(
    coefficients: Array, samples: Samples, stored: tuple[Array, Array] | None
) -> Array:
    """β for each repeat, of shape (3, repeats), fitted on the other repeats to avoid bias."""
    scheme, moments = samples.scheme, lax.stop_gradient(samples.moments)
    if samples.controls is None or scheme is None:
        return jnp.zeros((3, 1), moments.dtype)
    seen = jnp.where(jnp.arange(len(moments)) <= samples.run.reached - 2, coefficients, 0)
    correlations = matmul(control.products_with_low_degrees(seen), moments)
    own, known = _by_repeat(jnp.vstack([moments[:5], correlations]), scheme), samples.controls[1]
    others = own.sum(axis=1, keepdims=True) - own
    beta = control.fit(others[:5], others[5:], known)
    if stored is None:
        return beta
    return jnp.where(stored[0], jnp.where(known, stored[1], 0)[:, None], beta)


def _average(sums: Array, samples: Samples, beta: Array) -> tuple[Array, Array, Array]:
    """The estimate, each column's sum less its controls, and the effect of the βs' differences."""
    scheme, zero = samples.scheme, jnp.zeros((), sums.dtype)
    if scheme is None:
        return sums.sum(), lax.stop_gradient(sums), zero
    value = sums[: scheme.size].sum() / scheme.repeats + sums[scheme.size :].sum()
    if samples.controls is None:
        return value, lax.stop_gradient(sums), zero
    low, means = samples.moments[:3], samples.controls[0]
    misses = _by_repeat(low, scheme) + (low[:, scheme.size :].sum(axis=1) - means)[:, None]
    value -= jnp.sum(beta * misses) / scheme.repeats
    common = beta.mean(axis=1, keepdims=True)
    residuals, spread = sums - jnp.sum(common * low, axis=0), jnp.sum((beta - common) * misses, 0)
    if scheme.count == 1:
        # Each probe is a whole repeat, and can be judged by the β that it did not help to fit.
        return value, lax.stop_gradient(residuals.at[: scheme.size].subtract(spread)), zero
    return value, *lax.stop_gradient((residuals, spread.sum() / scheme.repeats))


def _unseen(entry: Array, samples: Samples, scheme: Colored, scatter: Array) -> Array:
    """The least standard error that the probes can vouch for, given a bound on one `entry`.

    If one pair of rows of one color carries the noise, few repeats often agree on it, and are then
    off by twice their entry. If a few eigenvalues carry it, as do those that deflation just missed,
    the samples are skewed, and most sets of them understate it.
    """
    skewed = jnp.where(samples.is_deflating, jnp.inf, 2 * entry * (2 / scheme.size) ** 0.5)
    skewed = jnp.minimum(skewed, _SKEW * scatter)
    return jnp.maximum(entry, skewed) if scheme.repeats < _REPEATS_THAT_SEE_A_PAIR else skewed


def _largest_entry(
    expansion: Expansion, samples: Samples, scheme: Colored, beta: Array, residuals: Array
) -> Array:
    """A bound off the diagonal of g(A), for g = f less its controls: half the range of g on the
    spectrum, or the last value that deflation took."""
    lower, upper = expansion.interval
    x = jnp.linspace(*expansion.enclosure.hull.intersect(expansion.interval), 1024)
    t = (2 * x - lower - upper) / (upper - lower)
    g = expansion.f(x) - beta[1] * t - 2 * beta[2] * t * t
    entry = samples.coupling * (g.max() - g.min()) / 2
    if len(residuals) == scheme.size:
        return entry
    last = abs(residuals[scheme.size :][-4:]).mean()
    return jnp.where(samples.is_deflating, jnp.minimum(entry, last / 2), entry)


def _truncation(
    expansion: Expansion, multipliers: Array, traces: Array, samples: Samples
) -> tuple[Array, Array]:
    """A correction for eigenvalues at the lower end, and the size of the error that remains.

    γ eigenvalues at a add γ (−1)ʲ to every moment, and their whole series is known: it is f(a).
    Summing it exactly spares a state of low rank the noise of its zero eigenvalues. γ comes from
    moments before the sure degree, so it adds no bias. An explicit law gets no such help.
    """
    series, (sure, reached, _), (lower, upper) = expansion.series, samples.run, expansion.interval
    degrees, at_end = jnp.arange(len(traces)), jnp.zeros((), traces.dtype)
    signs = (1 - 2 * (degrees % 2)).astype(traces.dtype)
    if expansion.truncation.is_adaptive and expansion.f.congruence is None:
        window = (degrees > sure // 2) & (degrees <= sure) & series.rough
        count = jnp.maximum(sure - sure // 2, 1).astype(traces.dtype)
        at_end = jnp.maximum(jnp.sum(jnp.where(window, signs * traces, 0)) / count, 0)
    rest, kept = traces - at_end * signs, multipliers > 0
    boosted = jnp.sum(jnp.where(kept, constant(series.coefficients) * (multipliers - 1) * rest, 0))
    recent = (degrees > 3 * reached // 4 - 2) & (degrees <= reached) & (degrees > 0)
    level = jnp.max(jnp.where(recent, abs(rest), 0))
    unseen = level * (jnp.sum(jnp.where(kept, 0, series.magnitudes)) + series.beyond)
    if expansion.f.congruence is not None:
        return at_end, jnp.hypot(boosted, unseen / 2)
    # Those eigenvalues may lie at an angle θ from a, with γ (1 − cos jθ) hidden in the level.
    angle = jnp.sqrt(2 * level / jnp.maximum(at_end, level + jnp.finfo(level.dtype).tiny))
    angle /= jnp.maximum(reached, 1).astype(level.dtype)
    heights = expansion.f(jnp.stack([lower, lower + (upper - lower) * angle**2 / 4]))
    unseen += at_end * abs(lax.stop_gradient(heights[1] - heights[0]))
    missing = heights[0] - jnp.sum(series.coefficients * multipliers * signs)
    return at_end * missing, jnp.hypot(boosted, unseen / 2)


def _slope(weights: Array, traces: Array) -> Array:
    """tr p′(Ã) for p = Σ weights_j T_j, by T_j′ = j U_{j−1} and U_j = U_{j−2} + 2 T_j."""
    degrees = jnp.arange(len(traces), dtype=traces.dtype)
    slopes = jnp.roll(degrees * weights, -1).reshape(-1, 2)
    doubled = jnp.where(degrees == 0, traces, 2 * traces).reshape(-1, 2)
    last = jnp.max(jnp.where(weights != 0, degrees, 0)).astype(jnp.int32) // 2 + 1

    def add(pair: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        second_kind = state[0] + doubled[pair]
        return second_kind, state[1] + slopes[pair] * second_kind

    return lax.fori_loop(jnp.int32(0), last, add, (0 * slopes[0],) * 2)[1].sum()
