"""The Chebyshev series f = Σ b_j T_j on an interval."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.functions import SpectralFunction
from jaxspec.methods.checks import clearance
from jaxspec.methods.status import Status, first_failure
from jaxspec.operators.base import Interval


class Series(NamedTuple):
    """The coefficients of f, and the constants that describe them."""

    coefficients: Array
    """b_j, zero past round-off. Differentiable in the parameters of f."""
    magnitudes: Array
    """|b_j|, or the like size of its derivative in those parameters if that is larger."""
    envelope: Array
    """The largest magnitude from j on."""
    tails: Array
    """Σ_{i>j} |b_i| and Σ_{i>j} i |b_i|, as two columns."""
    beyond: Array
    """About the sum of the |b_j| past the last."""
    rho: Array
    """The rate at which they fall, as ρ^−j."""
    rough: Array
    """Whether they fall only as a power of j, as when f is singular on the spectrum."""
    least: Array
    largest: Array
    steepest: Array
    """The least and the largest |f| on the interval, and the largest |f′|."""
    is_positive: Array
    changes_sign: Array
    status: Any


def expand(f: SpectralFunction, interval: Interval, size: int) -> Series:
    """The first `size` terms."""
    coefficients, values, steepest = _transform(f, interval, size)
    f, fixed, values = constant((f, coefficients, values))
    degrees = jnp.arange(size, dtype=fixed.dtype)
    slopes = _above_round_off(degrees * abs(fixed), interval)
    parameters, rest = eqx.partition(f, eqx.is_inexact_array)
    if jax.tree.leaves(parameters):
        # xᵖ at p = 2 has three terms, but its derivative in p has infinitely many.
        _, change = jax.jvp(
            lambda parameters: _transform(eqx.combine(parameters, rest), interval, size)[0],
            (parameters,),
            (jax.tree.map(_generic_direction, parameters),),
        )
        change = degrees * abs(jnp.nan_to_num(change, posinf=0, neginf=0))
        change = _above_round_off(change, interval)
        unit = jnp.where(slopes.max() > 0, slopes.max(), 1)
        slopes = jnp.maximum(slopes, unit * (change / jnp.where(change.max() > 0, change.max(), 1)))

    last = jnp.max(jnp.where(slopes > 0, degrees, 0))
    magnitudes = slopes / jnp.maximum(degrees, 1)
    envelope, *tails = _from_the_end(magnitudes)
    gaps, closed = clearance(f, interval)
    end, peak = slopes[7 * size // 8 :].max(), slopes.max()
    # A geometric series that has fallen to a fifth by term k is under a hundredth of that by 4k.
    k = jnp.where(jnp.any(closed & (gaps <= 0)), min(64, size // 8), min(256, size // 8))
    early, late = (envelope[j] * j.astype(fixed.dtype) for j in (k, 4 * k))
    rough = (early < peak / 5) & (late > early / 100)
    unfinished = end * size > 2e-3 * jnp.max(degrees * slopes)
    status = first_failure(
        (jnp.isnan(fixed[0]), Status.outside_domain),
        (~jnp.isfinite(jnp.sum(0 * fixed)), Status.overflow),
        (unfinished & jnp.any(~closed & (gaps < 1e-2)), Status.degree_limit),
        ((end > 1e-2 * peak) & ~jnp.any(closed & (gaps < 1e-4)), Status.not_smooth),
    )
    low, high = values.min(), values.max()
    return Series(
        jnp.where(degrees <= jnp.maximum(last, 4), coefficients, 0),
        magnitudes,
        envelope,
        jnp.stack(tails, axis=1),
        beyond=end,
        rho=_decay(f, interval, magnitudes, last),
        rough=rough,
        least=jnp.maximum(jnp.maximum(low, -high), 0),
        largest=jnp.maximum(high, -low),
        steepest=constant(steepest),
        is_positive=low >= 0,
        changes_sign=(low < 0) & (high > 0),
        status=status,
    )


def _transform(f: SpectralFunction, interval: Interval, size: int) -> tuple[Array, Array, Array]:
    """b_j, from the sine series of d/dθ f(x(θ)), whose terms are −j b_j; f at the nodes; max |f′|.

    A cosine transform of f errs by ε‖f‖ in each b_j, and f′ at the ends weighs b_j by j². In
    float32 that biases gradients by several percent. This form keeps f′ right to round-off. The
    cosine transform still gives b₀, and all the terms of an f whose derivative misses a jump.
    """
    lower, upper = interval
    dtype, width = lower.dtype, upper - lower
    angles, degrees = np.pi * (np.arange(size) + 0.5) / size, np.arange(size)
    near_end = jnp.asarray(np.minimum(np.sin(angles / 2), np.cos(angles / 2)) ** 2, dtype)
    # Measuring each node from the nearer end keeps its relative accuracy next to a singularity.
    nodes = jnp.where(angles < np.pi / 2, upper - width * near_end, lower + width * near_end)
    speeds = width * jnp.asarray(np.sin(angles) / 2, dtype)
    values, slopes = jax.jvp(f, (nodes,), (speeds,))
    slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)
    spectra = jnp.fft.rfft(jnp.stack([values, slopes]) * (2 / size), 2 * size)[:, :size]
    spectra *= jnp.asarray(np.exp(-0.5j * np.pi * degrees / size), spectra.dtype)[None, :]
    direct = spectra[0].real * jnp.asarray(np.where(degrees, 1, 0.5), dtype)
    refined = jnp.where(
        degrees > 0, -spectra[1].imag / np.maximum(degrees, 1).astype(dtype), direct
    )
    epsilon = jnp.finfo(dtype).eps
    tolerance = jnp.max(max(100 * epsilon, 1e-10) * abs(values) + epsilon * abs(slopes))
    agree = jnp.max(abs(refined - direct)) <= tolerance
    return jnp.where(agree, refined, direct), values, jnp.max(abs(slopes) / speeds)


def _above_round_off(slopes: Array, interval: Interval) -> Array:
    """j |b_j| with the plateau of noise set to zero: a law would divide it by a tiny S_j.

    Rounding a node by ε |x| changes the term of degree j by j times that share of the interval.
    """
    epsilon, (lower, upper) = jnp.finfo(slopes.dtype).eps, interval
    reach = jnp.maximum(abs(lower), abs(upper)) / (upper - lower)
    curvature = jnp.max(jnp.arange(len(slopes), dtype=slopes.dtype) * (epsilon * slopes))
    noise, plateau = epsilon * slopes.max(), slopes[3 * len(slopes) // 4 :].max()
    is_noise = plateau < jnp.minimum(200 * noise + 20 * reach * curvature, slopes.max() / 100)
    return jnp.where(slopes > 4 * jnp.maximum(noise, jnp.where(is_noise, plateau, 0)), slopes, 0)


def _from_the_end(magnitudes: Array) -> tuple[Array, Array, Array]:
    """The envelope and the two tails. One loop compiles to less than a single `cumsum` does."""

    def step(later: tuple[Array, ...], term: tuple[Array, Array]) -> tuple[tuple, tuple]:
        (largest, total, weighted), (size, degree) = later, term
        largest = jnp.maximum(largest, size)
        return (largest, total + size, weighted + degree * size), (largest, total, weighted)

    terms = magnitudes, jnp.arange(len(magnitudes), dtype=magnitudes.dtype)
    return lax.scan(step, (jnp.zeros((), magnitudes.dtype),) * 3, terms, reverse=True)[1]


def _decay(f: SpectralFunction, interval: Interval, magnitudes: Array, last: Array) -> Array:
    """ρ of the Bernstein ellipse through the nearest end of the domain, or a fit if it has none."""
    domain = f.support(magnitudes.dtype)
    gap = jnp.minimum(interval.lower - domain.lower, domain.upper - interval.upper)
    gap = 2 * gap / (interval.upper - interval.lower)
    fitted = (magnitudes.max() / magnitudes[last.astype(int)]) ** (1 / jnp.maximum(last, 1))
    rho = jnp.where((gap > 0) & (gap < jnp.inf), 1 + gap + jnp.sqrt(gap * (2 + gap)), fitted)
    return jnp.clip(jnp.nan_to_num(rho, nan=2), 1 + 8 / len(magnitudes), 1e3)


def _generic_direction(parameter: Array) -> Array:
    """Unequal entries, so that no symmetry among the parameters hides their effect."""
    steps = np.cos(1 + np.arange(parameter.size)).reshape(parameter.shape)
    return jnp.where(parameter == 0, 1, parameter) * jnp.asarray(steps, parameter.dtype)
