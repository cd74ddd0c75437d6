"""vᴴ exp(A) v as ‖exp(A/2) v‖², for a large matrix in single precision.

Moments are of size n, so their sum errs by ε n max f. When a few eigenvalues dominate, the trace
itself is only a few times max f. The squared form has no such cancellation. The series of exp falls
so fast that it is simply summed to round-off.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxspec._jax.derivatives import constant
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev.coefficients import expand
from jaxspec.methods.chebyshev.frame import Frame
from jaxspec.operators import AbstractOperator


class Root(NamedTuple):
    """The polynomial to apply to every column before its moments are taken."""

    coefficients: Array
    degree: Array


def may_help(f: SpectralFunction, operator: AbstractOperator) -> bool:
    """Whether moments could lose the third digit of the trace."""
    return f.is_exp and operator.shape[0] * float(jnp.finfo(operator.dtype).eps) > 2e-4


def squared(posed: Frame, active: Array) -> tuple[Frame, Root]:
    """If `active`, the frame of the constant 1 and the root of f; if not, f and the constant 1."""
    series, interval = posed.series, posed.enclosure.interval
    degrees = jnp.arange(len(series.coefficients), dtype=jnp.int32)
    one = (degrees == 0).astype(series.coefficients.dtype)
    half = expand(SpectralFunction(Partial(_half, interval.upper)), interval, len(one))
    coefficients = jnp.sqrt(posed.f(interval.upper)) * half.coefficients
    degree = jnp.max(jnp.where(active & (coefficients != 0), degrees, 0))
    series = series._replace(
        coefficients=jnp.where(active, one, series.coefficients),
        magnitudes=jnp.where(active, 0, series.magnitudes),
    )
    return posed._replace(series=series), Root(jnp.where(active, coefficients, one), degree)


def round_off(posed: Frame, value: Array) -> Array:
    """The effect of moving each eigenvalue by a rounding of the largest."""
    size = jnp.max(abs(jnp.stack(posed.enclosure.interval)))
    return 2 * posed.rounding * size * abs(constant(value))


def _half(origin: Array, x: Array) -> Array:
    return jnp.exp((x - origin) / 2)
