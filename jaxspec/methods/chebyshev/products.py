"""f(A)V and vᴴf(A)v for given vectors.

No probe noise hides the truncation here, so the sure degree comes from the coefficients alone.
Later terms survive at random, which removes the bias, unless a tolerance was asked for.

A polynomial errs by a share of max |f|, and the result may be far smaller. If a bound on the error
is not small beside the result, a second run takes the series to round-off, splits a positive f
into equal factors that each span little, and measures its own sensitivity to rounding.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxspec._jax.control_flow import cond
from jaxspec._jax.derivatives import constant, differentiable
from jaxspec._jax.staging import pipeline, stage
from jaxspec.arrays import inner, matmul, normalized
from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import Answer
from jaxspec.methods.chebyshev import truncation
from jaxspec.methods.chebyshev.expand import Series, expand
from jaxspec.methods.chebyshev.moments import moments
from jaxspec.methods.chebyshev.options import Options
from jaxspec.methods.chebyshev.pipeline import Expansion, set_up, split
from jaxspec.methods.chebyshev.polynomial import Polynomial, applied
from jaxspec.methods.chebyshev.precondition import System
from jaxspec.methods.chebyshev.recur import Mapped
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators.base import AbstractOperator

# The share of the result that is left to chance; of max |f|, for a series that falls as a power.
_RANDOM_SHARE, _ROUGH_SHARE = 1e-5, 1e-3
# With no `rtol`: the error that the call accepts, and the part of it that is worth a second run.
_ACCEPTED, _AVOIDABLE = 1e-2, 1e-3
# The terms that survive at random add up to this many times the tail, in all but a few draws.
_BOOST = 3
MOST_FACTORS = 64


@pipeline
def evaluate(
    options: Options,
    f: SpectralFunction,
    A: AbstractOperator,
    block: Array,
    key: Array,
    rtol: Array | None,
    as_forms: bool,
) -> Answer:
    """f(A) V, or vᴴ f(A) v for each column, which takes half the products; and the status."""
    setup, keys = options.setup, split(key)
    # A preconditioned set-up describes another matrix.
    if setup is not None and (setup.preconditioner is not None or setup.reference.shape != A.shape):
        options = options.replace(setup=None)
    options = options if rtol is None else options.replace(degree=None)
    system, expansion = set_up(options, f, A, None, keys)
    is_checked = expansion.truncation.is_adaptive
    expansion = _settled(expansion, rtol) if is_checked else expansion
    arguments = system._replace(operator=None), expansion, block, rtol, as_forms, is_checked
    result, status = differentiable(_attempts, *arguments)
    return result.reshape(-1) if as_forms else result, status


@stage
def _settled(expansion: Expansion, rtol: Array | None) -> Expansion:
    """With a sure degree after which the rest is small beside the least that f(A)v could be."""
    series, drawn = constant(expansion.series), expansion.truncation
    least = jnp.where(series.least > 0, series.least, series.largest / 100)
    if rtol is None:
        allowed = jnp.where(series.rough, _ROUGH_SHARE * series.largest, _RANDOM_SHARE * least)
    else:
        allowed, drawn = rtol * least / 2, drawn._replace(draw=jnp.ones_like(drawn.draw))
    allowed = jnp.maximum(allowed, jnp.finfo(least.dtype).eps * series.tails[0, 0])
    sure = truncation.degree_within(series, allowed)
    return expansion._replace(truncation=drawn._replace(sure=sure, is_adaptive=False))


def _attempts(
    system: System,
    expansion: Expansion,
    block: Array,
    rtol: Array | None,
    as_forms: bool,
    is_checked: bool,
) -> Answer:
    result, status, suffices = _first(system, expansion, block, rtol, as_forms)
    if not is_checked:
        return result, status
    return cond(
        suffices,
        lambda: (result, status),
        lambda: _second(system, expansion, block, rtol, as_forms),
    )


@stage
def _first(
    system: System, expansion: Expansion, block: Array, rtol: Array | None, as_forms: bool
) -> tuple[Array, Any, Array]:
    """The result, its status, and whether a bound on its error leaves nothing more to do."""
    mapped, series, drawn = expansion.mapped(system), expansion.series, expansion.truncation
    polynomial, status = Polynomial.of(series, drawn), expansion.status
    if as_forms:
        found, run = moments(mapped, block, series, drawn, expansion.rounding)
        result, status = matmul(polynomial.coefficients, found), expansion.status_after(run.escape)
    else:
        result = applied(mapped, polynomial, block)
    gain = _gains(result, block).min()
    own = (_BOOST if rtol is None else 1) * series.tails[drawn.sure, 0] + _series_error(
        expansion, series
    )
    error = own + expansion.movement(len(block)) * series.steepest
    if not as_forms:
        arguments = constant((mapped, polynomial, block))
        error += cond(series.rough, lambda: _blow_up(*arguments), lambda: jnp.zeros_like(error))
    suffices = error <= (_ACCEPTED if rtol is None else rtol) * gain
    if rtol is None:
        suffices &= series.rough | (own <= _AVOIDABLE * gain)
    return _scalar_if_single(result), status, constant(suffices | (status != Status.ok))


@stage
def _second(
    system: System, expansion: Expansion, block: Array, rtol: Array | None, as_forms: bool
) -> Answer:
    whole, mapped = expansion.series, expansion.mapped(system)
    # A factor that spans ε^−¼ keeps three quarters of the digits of every part of a vector.
    factors = factors_for(expansion, 0.25)
    series = expand(expansion.f.root(factors), expansion.interval, len(whole.envelope))
    sure = truncation.degree_within(series, 0 * series.rho)
    polynomial = Polynomial.of(series, truncation.fixed(series, sure), factors)
    images = applied(mapped, polynomial, block)
    # The twin's map errs by a rounding, and its factor e makes all the other roundings new. The
    # map of an interval that ends at 0 has an exact offset.
    epsilon = jnp.finfo(mapped.slope.dtype).eps
    offset = mapped.offset * jnp.where(abs(mapped.offset) == 2, 1, 1 - epsilon / 2)
    rounded = Mapped(mapped.operator, mapped.slope * (1 - epsilon / 2), offset)
    # A rough twin stops sooner, for the reason that `_blow_up` gives.
    sooner = truncation.fixed(series, jnp.where(series.rough, sure - sure // 8, sure))
    twin = applied(*constant((rounded, Polynomial.of(series, sooner, factors), math.e * block)))
    change = constant(twin / math.e - images)
    result, change = (inner(block, x) if as_forms else x for x in (images, change))

    gains, count = _gains(result, block), factors.astype(series.rho.dtype)
    # By Hölder's inequality, all the factors but one have at most this gain.
    error = count * _series_error(expansion, series) * gains ** (1 - 1 / count)
    error += 2 * jnp.where(gains < jnp.inf, _gains(change, block), 0)
    if rtol is None:
        # A form of an f with both signs may vanish, as may f itself on a spectrum of one point.
        gains = jnp.where(whole.changes_sign, _gains(images, block), gains)
        gains = jnp.where(expansion.is_point, gains + whole.largest, gains)
    missed = ~jnp.all(error <= (_ACCEPTED if rtol is None else rtol) * gains)
    cause = Status.round_off if rtol is None else Status.unconverged
    status = combined(series.status, first_failure((constant(missed), cause)))
    return _scalar_if_single(result), status


def _blow_up(mapped: Mapped, polynomial: Polynomial, block: Array) -> Array:
    """Twice the gain of the last eighth of the terms, beyond what the interval allows them.

    A rough series is long enough to blow up on an eigenvalue that round-off put just outside the
    interval, and its last terms then hold most of the error.
    """
    is_late = jnp.arange(len(polynomial.coefficients)) > polynomial.degree * 7 // 8
    late = polynomial._replace(coefficients=jnp.where(is_late, polynomial.coefficients, 0))
    gains = _gains(applied(mapped, late, block), block)
    excess = jnp.where(inner(block, block) > 0, gains, 0).max() - abs(late.coefficients).sum()
    return 2 * jnp.maximum(excess, 0)


def factors_for(expansion: Expansion, share: float) -> Array:
    """Into how many equal factors a positive f must be split, for each to span ε^−share."""
    series, limits = constant(expansion.series), jnp.finfo(expansion.series.rho.dtype)
    span = jnp.log(series.largest) - jnp.log(jnp.maximum(series.least, limits.tiny))
    count = jnp.clip(jnp.ceil(span / (-share * math.log(limits.eps))), 1, MOST_FACTORS)
    # Where f underflows its root has a jump, and where f is rough its root is rougher.
    splits = (
        series.is_positive & ~series.rough & ((series.least > limits.tiny) | expansion.f.divisible)
    )
    return jnp.where(splits & jnp.isfinite(count), count, 1).astype(jnp.int32)


def _series_error(expansion: Expansion, series: Series) -> Array:
    """What the whole series errs by on a unit vector: its round-off, and the terms past its end."""
    size = abs(constant(series.coefficients[0])) + series.tails[0, 0]
    return 2 * expansion.rounding * size + series.beyond


def _gains(result: Array, block: Array) -> Array:
    """The size of each result over that for f = 1. A zero vector has no error, so it gets ∞."""
    result, block = constant((result, block))
    norms = inner(block, block)
    if result.ndim == 2:
        scaled, sizes = normalized(result)
        result, norms = sizes[0] * jnp.sqrt(inner(scaled, scaled)), jnp.sqrt(norms)
    return jnp.where(norms > 0, abs(result) / jnp.where(norms > 0, norms, 1), jnp.inf)


def _scalar_if_single(result: Array) -> Array:
    """The gradient of a scalar is one reverse pass; that of a vector differentiates such a pass."""
    return result[0] if result.shape == (1,) else result
