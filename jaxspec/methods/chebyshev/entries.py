"""Entries of f(A), from the images of the columns that stand in for the identity.

For any f, f(A) = E (f(A)v) vᴴ. For positive f it is also E (g(A)v)(g(A)v)ᴴ with g = √f, whose
diagonal is positive and has a relative variance of at most 2 for each probe.

A polynomial errs by ε · max g in every entry, which would drown the small entries of exp(A). So
a g that spans more than 1/√ε is applied as several equal factors, each of which keeps half the
digits of every row.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec._jax.staging import stage
from jaxspec.arrays import matmul
from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.base import Answer, Places
from jaxspec.methods.chebyshev import deflation, truncation
from jaxspec.methods.chebyshev.expand import Series, expand
from jaxspec.methods.chebyshev.options import Options
from jaxspec.methods.chebyshev.pipeline import Expansion, set_up, split
from jaxspec.methods.chebyshev.polynomial import Polynomial, applied
from jaxspec.methods.chebyshev.precondition import System, preconditioner
from jaxspec.methods.chebyshev.probe import Basis, Probes
from jaxspec.methods.chebyshev.products import MOST_FACTORS, factors_for
from jaxspec.methods.checks import touches_infinite_slope
from jaxspec.methods.enclosure import TOUCHING
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators.base import AbstractOperator

# The series is summed in full until this share is left, and at random from there. In a square,
# that randomness leaves a bias of the share squared.
_TAIL, _ROUGH_TAIL = 1e-4, 3e-3
# Squares have a long upper tail, so a few of them mostly understate their variance.
_SKEW = 1.3


class _Images(NamedTuple):
    """The polynomial to apply to each column, and how to read its images."""

    polynomial: Polynomial
    series: Series
    error: Array
    """What one factor errs by on a unit vector."""
    squared: Array
    bulk: Array
    """The value of f on most of the spectrum."""


def entries(
    options: Options, f: SpectralFunction, A: AbstractOperator, places: Places, key: Array
) -> Estimate:
    """The entries of f(A), with error bars from the scatter of the repeats."""
    keys, bare = split(key), options.replace(setup=None)
    source = options if options.setup and options.setup.congruence is f.congruence else bare
    W = preconditioner(source, f, A, key) if f.congruence is Congruence.SANDWICH else None
    probes, (system, expansion) = (
        deflation.probes_for(options, A, keys),
        set_up(bare, f, A, W, keys),
    )
    forced, rows = options.deflate is not None, A.real_dtype.type(A.shape[0])
    images, chosen = _plan(expansion, probes.is_exact, forced, rows)
    columns = deflation.columns_for(options, probes, True)
    probes, _ = deflation.deflate(options, system, expansion, probes, columns, keys.basis, chosen)
    return _entries(system, expansion, probes, images, places)


def log_diagonal_exp(options: Options, A: AbstractOperator, key: Array) -> Answer:
    """log exp(A)_ii, from the logarithms of the entries of exp(A/2) v, and a status."""
    keys, bare = split(key), options.replace(setup=None, degree=None)
    probes = deflation.probes_for(options, A, keys)
    system, expansion = set_up(bare, functions.relative_exp, A, None, keys)
    forced, rows = options.deflate is not None, A.real_dtype.type(A.shape[0])
    images, chosen, origin = _plan_for_logarithms(expansion, probes.is_exact, forced, rows)
    columns = deflation.columns_for(options, probes, True)
    probes, _ = deflation.deflate(options, system, expansion, probes, columns, keys.basis, chosen)
    return _logarithms(system, expansion, probes, images, origin)


@stage
def _plan(
    expansion: Expansion, is_exact: bool, forced: bool, rows: Array
) -> tuple[_Images, deflation.Filter]:
    series, drawn = expansion.series, expansion.truncation
    dominated, bulk = deflation.dominance(expansion, rows)
    scale = 0 * rows if is_exact else series.tails[0, 0] / rows**0.5
    images = _truncated(expansion, series, scale, jnp.int32(1), bulk)
    # Under an explicit law the polynomial is far from √f, and its square would be biased.
    if drawn.is_adaptive:
        factors = factors_for(expansion, 1.0)
        root = _root(expansion, expansion.f.root(2 * factors), factors, is_exact, bulk)
        # The root of a function that touches zero, such as x², may have a kink that f has not.
        affordable = root.polynomial.degree <= 4 * images.polynomial.degree + 64
        squared = series.is_positive & (root.series.status == Status.ok) & affordable
        images = jax.tree.map(lambda x, y: jnp.where(squared, x, y), root, images)
    order = 2 * images.polynomial.factors.astype(bulk.dtype)  # pyright: ignore
    level = jnp.where(images.squared, abs(bulk) ** (1 / order), bulk)
    return images, _filter(expansion, images, level, dominated | forced, rows)


@stage
def _plan_for_logarithms(
    expansion: Expansion, is_exact: bool, forced: bool, rows: Array
) -> tuple[_Images, deflation.Filter, Array]:
    (lower, upper), limits = expansion.interval, jnp.finfo(rows.dtype)
    count = jnp.nan_to_num(jnp.ceil((upper - lower) / -math.log(limits.eps)))
    factors = jnp.clip(count, 1, MOST_FACTORS).astype(jnp.int32)
    # The largest entries go near the top of the dtype's range, which leaves most for the smallest.
    origin = jnp.maximum(lower, upper - math.log(limits.max))
    g = functions.relative_exp.below(origin).root(2 * factors)
    images = _root(expansion, g, factors, is_exact, 0 * rows)
    wanted = deflation.dominance(expansion, rows)[0] | forced
    return images, _filter(expansion, images, g(lower), wanted, rows), origin


def _truncated(
    expansion: Expansion, series: Series, scale: Array, factors: Array, bulk: Array
) -> _Images:
    """A random polynomial whose mean is the series, and whose error is small beside `scale`."""
    drawn = expansion.truncation
    if drawn.is_adaptive:
        allowed = jnp.where(
            series.rough & (scale > 0), _ROUGH_TAIL * series.tails[0, 0], _TAIL * scale
        )
        for_slopes = truncation.degree_within(series, 10 * _TAIL * series.tails[0, 1], 1)
        sure = jnp.maximum(truncation.degree_within(series, allowed), ~series.rough * for_slopes)
        drawn = drawn._replace(envelope=series.envelope, sure=sure)
    size = abs(constant(series.coefficients[0])) + series.tails[0, 0]
    polynomial = Polynomial.of(series, drawn, factors)
    error = series.tails[jnp.maximum(drawn.sure, 0), 0] + series.beyond + expansion.rounding * size
    error = error if drawn.is_adaptive else expansion.rounding * size
    return _Images(polynomial, constant(series), error, jnp.asarray(False), bulk)


def _root(
    expansion: Expansion, g: SpectralFunction, factors: Array, is_exact: bool, bulk: Array
) -> _Images:
    """The same for a positive g, accurate beside its least value."""
    series = expand(g, expansion.interval, len(expansion.series.envelope))
    least = jnp.where(series.rough, series.largest, series.least) * (not is_exact)
    return _truncated(expansion, series, least, factors, bulk)._replace(squared=jnp.asarray(True))


def _filter(
    expansion: Expansion, images: _Images, level: Array, wanted: Array, rows: Array
) -> deflation.Filter:
    """The deflation's filter is one factor, so it takes about as many passes as there are."""
    chosen = deflation.filter_of(
        images.series, level, wanted & (expansion.status == Status.ok), rows
    )
    return chosen._replace(passes=jnp.maximum(chosen.passes, images.polynomial.factors))  # pyright: ignore


def _accumulated(
    system: System,
    expansion: Expansion,
    probes: Probes,
    polynomial: Polynomial,
    add: Callable[[Array, Array, Array, Array, Array], Array],
    start: Array,
) -> Array:
    """Fold `add(total, index, weight, block, image)` over the blocks that are in use."""
    mapped = expansion.mapped(system)

    def on_block(total: Array, index: Array, weight: Array, block: Array) -> tuple[Array, None]:
        def run() -> Array:
            return add(total, index, weight, block, applied(mapped, polynomial, block))

        return lax.cond(weight > 0, run, lambda: total) if probes.basis else run(), None

    return probes.fold(on_block, start)[0]


@stage
def _entries(
    system: System, expansion: Expansion, probes: Probes, images: _Images, places: Places
) -> Estimate:
    (i, j), U = places or (slice(None), slice(None)), system.factor
    probes = system.recolored(probes)
    if U is not None and system.scaling is not None and system.dominant is not None:
        basis = deflation.orthonormal(U.matmat(system.scaling[:, None] * system.dominant))
        probes = probes._replace(basis=Basis(basis, jnp.asarray(True)))

    def add(totals: Array, index: Array, _: Array, block: Array, image: Array) -> Array:
        if U is not None:
            block, image = jnp.split(U.rmatmat(jnp.hstack([block, image])), 2, axis=1)
        other = jnp.where(images.squared, image, block)
        terms = (image[i] * other[j].conj() + other[i] * image[j].conj()) / 2
        if places is None:
            terms = terms.real
        elif U is None:
            # Off the diagonal v vᴴ has mean zero, so the constant part of f need add no noise.
            terms -= jnp.where(i == j, 0, images.bulk)[:, None] * block[i] * block[j].conj()
        return totals + matmul(terms, probes.membership(index).astype(terms.dtype))

    repeats, real = probes.scheme.repeats, images.bulk.dtype
    shape, dtype = (probes.rows, real) if places is None else (len(places[0]), probes.dtype)
    start = jnp.zeros((shape, repeats), dtype)
    totals = _accumulated(system, expansion, probes, images.polynomial, add, start)
    value, fixed = totals.mean(axis=1), constant(expansion)
    size, floor = (
        abs(constant(value)),
        _floor(fixed, constant(images), abs(constant(value)), probes),
    )
    scatter = jnp.full(shape, 0 if probes.is_exact else jnp.inf, real)
    if repeats > 1:
        unit = jnp.max(abs(constant(totals)), axis=1, keepdims=True) + jnp.finfo(real).tiny
        scatter = unit[:, 0] * jnp.std(constant(totals) / unit, axis=1, ddof=1) / repeats**0.5
        scatter *= jnp.where(images.squared, _SKEW, 1).astype(real)
    # Error bars aside, the entries must not all lie below what the polynomial errs by.
    scale = jnp.maximum(
        size.max(), jnp.where(images.squared, 0, fixed.series.largest / probes.rows)
    )
    lost = floor.max() > jnp.maximum(1e-2 * scale, scatter.max())
    # A⁻¹ = D (D A D)⁻¹ D.
    weights = 1 if system.scaling is None else system.scaling[i] * system.scaling[j]
    steps = images.polynomial.degree * images.polynomial.factors  # pyright: ignore
    products = steps * (probes.scheme.size + probes.is_deflating * probes.deflated)
    return Estimate.of(
        "chebyshev",
        weights * value,
        combined(expansion.status, first_failure((lost, Status.round_off))),
        expansion.interval,
        degree=steps,
        probes=jnp.int32(probes.scheme.size),
        matvecs=(expansion.enclosure.search.matvecs + products).astype(jnp.int32),
        scatter=weights * scatter,
        freedom=jnp.full(shape, max(repeats - 1, 1), real),
        floor=weights * floor,
        magnitude=weights * size,
        singular=touches_infinite_slope(fixed.f, fixed.enclosure.hull, TOUCHING),
    )


def _floor(expansion: Expansion, images: _Images, sizes: Array, probes: Probes) -> Array:
    """The truncation and round-off in entries of these sizes."""
    whole, own, factors = expansion.series, images.series, images.polynomial.factors
    moved = expansion.movement(probes.rows) * whole.steepest
    relative = 2 * factors * images.error / own.largest + moved / whole.largest  # pyright: ignore
    absolute = jnp.where(images.squared, images.error * (2 * own.largest), images.error) + moved
    return jnp.where(factors > 1, relative * sizes, absolute)  # pyright: ignore


@stage
def _logarithms(
    system: System, expansion: Expansion, probes: Probes, images: _Images, origin: Array
) -> Answer:
    limits, (lower, upper) = jnp.finfo(origin.dtype), expansion.interval

    def add(norms: Array, _: Array, weight: Array, __: Array, image: Array) -> Array:
        unit = lax.stop_gradient(jnp.maximum(jnp.max(abs(image), axis=1), norms))
        unit = jnp.maximum(unit, limits.tiny)
        scaled = image / unit[:, None]
        squares = (norms / unit) ** 2 + weight * jnp.sum((scaled * scaled.conj()).real, axis=1)
        return jnp.where(squares > 0, unit * jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)

    start = jnp.zeros(probes.rows, origin.dtype)
    norms = _accumulated(system, expansion, probes, images.polynomial, add, start)
    too_steep = (upper - lower) / (2 * MOST_FACTORS) > -0.7 * math.log(limits.eps)
    lost = too_steep | ~(lax.stop_gradient(norms).min() > 1e3 * limits.tiny)
    status = combined(expansion.status, first_failure((lost, Status.round_off)))
    return 2 * jnp.log(norms) + origin, status
