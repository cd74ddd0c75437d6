"""From probes to an estimate of the trace, with its error bar."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.arrays import matmul
from jaxspec.methods.chebyshev import control
from jaxspec.methods.chebyshev.columns import Basis, Columns
from jaxspec.methods.chebyshev.frame import Frame
from jaxspec.methods.chebyshev.moments import Run, moments
from jaxspec.methods.chebyshev.polynomial import polynomial
from jaxspec.methods.chebyshev.spread import spread
from jaxspec.methods.chebyshev.squaring import Root
from jaxspec.methods.chebyshev.truncation import UNDECIDED, Plan
from jaxspec.probes import Colored


class Sampler(NamedTuple):
    """The columns to run, and what is done to them first."""

    columns: Columns
    key: Array
    basis: Basis | None
    scaling: Array | None
    """Multiplies the rows of every column, for tr diag(scaling) f(A) diag(scaling)."""
    root: Root | None
    axis: str | None


class Samples(NamedTuple):
    """What is kept of the moments. The last axis of the first three runs over columns."""

    sums: Array
    """Σ_j (b_j / S_j) μ_j."""
    low_moments: Array
    """μ₀ to μ₄."""
    correlations: Array
    """vᴴ f(A) T_k(Ã) v for k = 0, 1, 2."""
    traces: Array
    """The estimate of tr T_j(Ã) for each j."""
    run: Any
    """The `Run` of all the blocks together."""


def sample(frame: Frame, plan: Plan, sampler: Sampler) -> Samples:
    """Run every block of columns. The first settles the degree for all."""
    columns, key, basis, scaling, root, axis = sampler
    measure = moments if axis is None else functools.partial(spread, axis, moments)
    probes, operator = columns.probes, frame.mapped.operator

    def run_block(last: Run, index: Array) -> tuple[Run, Samples]:
        block, weight = columns.block(index, operator, key, basis), columns.weight(index, basis)
        block = block if scaling is None else scaling[:, None] * block
        if root is not None:
            block = polynomial(frame.mapped, root.coefficients, root.degree, block)
        own = plan._replace(sure=last.sure, most=jnp.where(weight > 0, plan.most, 0))
        settings = own, frame.rounding, probes.repeats, probes.size, last.passenger
        found, run = measure(frame.mapped, block, *settings)
        weights = frame.series.coefficients * plan.multipliers(run.sure, run.reached)
        seen = lax.stop_gradient(found)
        known_terms = jnp.where(jnp.arange(len(found)) <= run.reached - 2, plan.coefficients, 0)
        correlations = matmul(control.products_with_low_degrees(known_terms), seen)
        traces = seen.sum(axis=1) * weight.astype(seen.dtype)
        escape = jnp.where(last.escape == 0, run.escape, last.escape)
        run = Run(run.sure, jnp.maximum(last.reached, run.reached), escape, constant(run.passenger))
        return run, Samples(matmul(weights, found), found[:5], correlations, traces, None)

    start = Run(plan.sure, jnp.int32(0), jnp.int32(0), frame.enclosure.search.passenger)
    if columns.blocks == 1:
        run, samples = run_block(start, jnp.int32(0))
        return samples._replace(run=run)
    # Without this, a gradient would hold the last two blocks of every chunk at once.
    body = jax.checkpoint(run_block) if columns.probe_blocks > 1 else run_block
    run, each = lax.scan(body, start, jnp.arange(columns.blocks, dtype=jnp.int32))
    sums, low_moments, correlations = map(columns.joined, each[:3])
    return Samples(sums, low_moments, correlations, each.traces.sum(axis=0), run)


def fitted_weights(samples: Samples, probes: Colored, known: Array) -> Array:
    """β for each repeat, of shape (3, repeats), fitted on the other repeats to avoid bias."""

    def others(values: Array) -> Array:
        own = _by_repeat(lax.stop_gradient(values), probes)
        return own.sum(axis=1, keepdims=True) - own

    return control.fit(others(samples.low_moments), others(samples.correlations), known)


def average(samples: Samples, probes: Colored, beta: Array, means: Array) -> tuple[Array, ...]:
    """The estimate, the standard error of its probe noise, and that error's degrees of freedom."""
    low = samples.low_moments[:3]
    misses = _by_repeat(low, probes) + (low[:, probes.size :].sum(axis=1) - means)[:, None]
    value = (
        jnp.sum(samples.sums[: probes.size]) - jnp.sum(beta * misses)
    ) / probes.repeats + jnp.sum(samples.sums[probes.size :])

    common = beta.mean(axis=1, keepdims=True)
    residuals = lax.stop_gradient(samples.sums - jnp.sum(common * low, axis=0))[: probes.size]
    disagreement = lax.stop_gradient(jnp.sum((beta - common) * misses)) / probes.repeats
    unit = jnp.maximum(jnp.max(abs(residuals)), jnp.finfo(residuals.dtype).tiny)
    variance, freedom = probes.variance(residuals / unit)
    return value, jnp.hypot(unit * jnp.sqrt(variance), disagreement), freedom


def _by_repeat(values: Array, probes: Colored) -> Array:
    return values[:, : probes.size].reshape(len(values), probes.count, probes.repeats).sum(axis=1)


def truncation(frame: Frame, plan: Plan, samples: Samples) -> tuple[Array, Array]:
    """A correction for eigenvalues at the lower end, and the size of the error that remains.

    γ eigenvalues at a add γ (−1)ʲ to every moment, and their whole series is known: it is f(a).
    Summing it exactly spares a state of low rank the noise of its zero eigenvalues. γ comes from
    moments before the sure degree, so it adds no bias. An explicit law gets no such help.
    """
    traces, (sure, reached, *_) = samples.traces, samples.run
    degrees = jnp.arange(len(traces))
    signs = (1 - 2 * (degrees % 2)).astype(traces.dtype)
    multipliers = plan.multipliers(sure, reached)
    window = (degrees > sure // 2) & (degrees <= sure) & (plan.sure == UNDECIDED) & plan.rough
    at_end = jnp.sum(jnp.where(window, signs * traces, 0)) / jnp.maximum(window.sum(), 1)
    at_end = jnp.maximum(at_end, 0).astype(traces.dtype)
    missing = frame.f(frame.enclosure.interval.lower) - jnp.sum(
        frame.series.coefficients * multipliers * signs
    )
    rest = traces - at_end * signs
    boosted = jnp.sum(jnp.where(multipliers > 0, plan.coefficients * (multipliers - 1) * rest, 0))
    last = jnp.max(jnp.where(multipliers > 0, degrees, 0))
    recent = (degrees > 3 * reached // 4 - 2) & (degrees <= reached) & (degrees > 0)
    level = jnp.max(jnp.where(recent, abs(rest), 0))
    # Past the last coefficient, a rough series still has a tail, which falls as 1/j or faster.
    beyond = jnp.where(plan.rough, len(traces) * frame.series.magnitudes[-8:].max(), 0)
    # Those eigenvalues may lie at an angle θ from a, with γ (1 − cos jθ) hidden in the level.
    angle = jnp.sqrt(2 * level / jnp.maximum(at_end, level + jnp.finfo(level.dtype).tiny))
    angle /= jnp.maximum(reached, 1).astype(level.dtype)
    lower, upper = frame.enclosure.interval
    heights = constant(frame.f)(jnp.stack([lower, lower + (upper - lower) * angle**2 / 4]))
    unseen = level * (plan.tails[last, 0] + beyond) + at_end * abs(heights[1] - heights[0])
    return at_end * missing, jnp.hypot(boosted, unseen / 2)


def round_off(weights: Array, traces: Array, mass: Array, movement: Array) -> Array:
    """The error of Σ weights_j tr T_j from rounding its terms, whose size is `mass`, and from
    rounding A, which moves the spectrum of Ã by `movement`."""
    # tr U_j = 2 (tr T_j + tr T_{j−2} + …), with T₀ counted once.
    second_kind = 2 * lax.cumsum(traces.at[0].multiply(0.5).reshape(-1, 2)).ravel()
    degrees = jnp.arange(1, len(traces), dtype=traces.dtype)
    slope = jnp.sum(degrees * weights[1:] * second_kind[:-1])
    return jnp.hypot(jnp.finfo(traces.dtype).eps * mass * jnp.sum(abs(weights)), movement * slope)
