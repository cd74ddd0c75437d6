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
from jaxspec.operators import Interval


class Series(NamedTuple):
    """The coefficients of f, and the constants that describe their decay."""

    coefficients: Array
    """b_j, zero past round-off. Differentiable in the parameters of f."""
    magnitudes: Array
    """|b_j|, or the like size of its derivative in those parameters if that is larger."""
    rho: Array
    """The rate at which they fall, as ρ^−j."""
    rough: Array
    """Whether they fall only as a power of j, as when f is singular on the spectrum."""
    status: Any


def expand(f: SpectralFunction, interval: Interval, size: int) -> Series:
    """The first `size` terms."""
    coefficients = _transform(f, interval, size)
    f = constant(f)
    degrees = jnp.arange(size, dtype=coefficients.dtype)
    slopes = _above_round_off(degrees * abs(lax.stop_gradient(coefficients)))
    parameters, rest = eqx.partition(f, eqx.is_inexact_array)
    if jax.tree.leaves(parameters):
        # xᵖ at p = 2 has three terms, but its derivative in p has infinitely many.
        _, change = jax.jvp(
            lambda parameters: _transform(eqx.combine(parameters, rest), interval, size),
            (parameters,),
            (jax.tree.map(_generic_direction, parameters),),
        )
        change = _above_round_off(degrees * abs(jnp.nan_to_num(change, posinf=0, neginf=0)))
        unit = jnp.where(slopes.max() > 0, slopes.max(), 1)
        slopes = jnp.maximum(slopes, unit * (change / jnp.where(change.max() > 0, change.max(), 1)))

    last = jnp.max(jnp.where(slopes > 0, degrees, 0))
    coefficients = jnp.where(degrees <= jnp.maximum(last, 4), coefficients, 0)
    magnitudes = slopes / jnp.maximum(degrees, 1)
    end = slopes[7 * size // 8 :].max()
    gaps, closed = clearance(f, interval)
    touching = jnp.any(closed & (gaps <= 0)) & (last > 64)
    rough = touching | (end * size > 2e-3 * jnp.max(degrees * slopes))
    status = first_failure(
        (jnp.isnan(coefficients[0]), Status.outside_domain),
        (~jnp.isfinite(coefficients).all(), Status.overflow),
        (rough & jnp.any(~closed & (gaps < 1e-2)), Status.degree_limit),
        ((end > 1e-2 * slopes.max()) & ~jnp.any(closed & (gaps < 1e-4)), Status.not_smooth),
    )
    return Series(coefficients, magnitudes, _decay(f, interval, magnitudes, last), rough, status)


def _transform(f: SpectralFunction, interval: Interval, size: int) -> Array:
    """b_j, from the sine series of d/dθ f(x(θ)), whose terms are −j b_j.

    A cosine transform of f errs by ε‖f‖ in each b_j, and f′ at the ends weighs b_j by j². In
    float32 that biases gradients by several percent. This form keeps f′ right to round-off. The
    cosine transform still gives b₀, and all the terms of an f whose derivative misses a jump.
    """
    lower, upper = interval
    dtype, width = lower.dtype, upper - lower
    angles = np.pi * (np.arange(size) + 0.5) / size
    near_end = jnp.asarray(np.minimum(np.sin(angles / 2), np.cos(angles / 2)) ** 2, dtype)
    # Measuring each node from the nearer end keeps its relative accuracy next to a singularity.
    nodes = jnp.where(angles < np.pi / 2, upper - width * near_end, lower + width * near_end)
    values, slopes = jax.jvp(f, (nodes,), (width * jnp.asarray(np.sin(angles) / 2, dtype),))
    smooth = jnp.isfinite(slopes).all()
    samples = jnp.stack([values, jnp.where(smooth, slopes, 0)]) * (2 / size)
    spectra = jnp.fft.rfft(samples, 2 * size)[:, :size]
    degrees = np.arange(size)
    spectra *= jnp.asarray(np.exp(-0.5j * np.pi * degrees / size), spectra.dtype)[None, :]
    direct = spectra[0].real * jnp.asarray(np.where(degrees, 1, 0.5), dtype)
    refined = -spectra[1].imag / jnp.asarray(np.maximum(degrees, 1), dtype)
    tolerance = max(100 * jnp.finfo(dtype).eps, 1e-10) * jnp.max(abs(values))
    agree = smooth & (jnp.max(abs(refined - direct)[1:]) <= tolerance)
    return jnp.where(agree & (degrees > 0), refined, direct)


def _above_round_off(sizes: Array) -> Array:
    """`sizes` with the plateau of noise set to zero: a law would divide it by a tiny S_j."""
    noise = jnp.finfo(sizes.dtype).eps * sizes.max()
    plateau = sizes[3 * len(sizes) // 4 :].max()
    threshold = jnp.maximum(4 * noise, jnp.where(plateau < 200 * noise, 4 * plateau, 0))
    return jnp.where(sizes > threshold, sizes, 0)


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
