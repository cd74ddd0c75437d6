"""Entries of f(A), from the images of the columns that stand in for the identity.

For any f, f(A) = E (f(A)v) vᴴ. For positive f it is also E (g(A)v)(g(A)v)ᴴ with g = √f, whose
diagonal is positive and has a relative variance of at most 2 for each probe.

A polynomial errs by ε · max g in every entry, which would drown the small entries of exp(A). So
a g that spans more than 1/√ε is applied as several equal factors, each of which keeps half the
digits of every row.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev import deflation, truncation
from jaxspec.methods.chebyshev.coefficients import Series, expand
from jaxspec.methods.chebyshev.columns import Basis, Columns
from jaxspec.methods.chebyshev.frame import Frame, frame
from jaxspec.methods.chebyshev.method import Chebyshev
from jaxspec.methods.chebyshev.polynomial import polynomial
from jaxspec.methods.chebyshev.setup import conditioned
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators import AbstractOperator, Preconditioner, jacobi

# The series is summed in full until this share is left, and at random from there. In a square,
# that randomness leaves a bias of the share squared.
_TAIL, _ROUGH_TAIL = 1e-4, 3e-3
# A gradient holds one block for each factor that there could be.
_MOST_FACTORS, _MOST_FACTORS_OF_EXP = 12, 64
_SAMPLES = 257


class _Filter(NamedTuple):
    """A polynomial, to be applied `factors` times."""

    plan: truncation.Plan
    coefficients: Array
    degree: Array
    factors: Array


def entries(
    method: Chebyshev,
    f: SpectralFunction,
    operator: AbstractOperator,
    places: tuple[Array, Array] | None,
    key: Array,
) -> tuple[Array, Any]:
    """The entries of f(A) at vectors of rows and columns, or its diagonal, and a status."""
    keys, rows = jax.random.split(key, 4), operator.shape[0]
    scales = f.is_inverse and method.precondition and method.bounds is None
    scaling = jacobi(constant(operator)) if scales else None
    posed, columns = _posed(method, f, operator, scaling, keys[0]), Columns.of(method, operator)
    heights = constant(posed.f)(jnp.linspace(*posed.enclosure.interval, _SAMPLES))
    exact = columns.probes.is_exact(rows)
    scale = posed.series.magnitudes.sum() / rows**0.5
    chosen = _filter(method, posed.series, 0 * scale if exact else scale, posed.status, keys[1])
    # The inverse of a matrix that is not refused spans less than 1/ε.
    squared, most = jnp.asarray(False), 1 if f.is_inverse else _MOST_FACTORS
    # Under an explicit law the polynomial is far from √f, and its square would be biased.
    if method.degree is None:
        span = jnp.log(heights.max()) - jnp.log(heights.min())
        factors = _factors(jnp.where(jnp.isfinite(span), span, 0), most)
        power = 1 / (2 * factors).astype(span.dtype)
        root = _root_filter(method, posed, Partial(_power_of, posed.f, power), exact, keys[1])
        # The root of a function that touches zero, such as x², may have a kink that f has not.
        squared = (heights.min() >= 0) & (root.degree > 0) & (root.degree <= 4 * chosen.degree + 64)
        root = root._replace(factors=factors)
        chosen = jax.tree.map(lambda x, y: jnp.where(squared, x, y), root, chosen)
    dominated, bulk = deflation.dominance(constant(posed.f), posed.enclosure, rows)
    bulk = jnp.where(posed.enclosure.search.steps > 0, bulk, heights[_SAMPLES // 2])
    filtered_bulk = jnp.where(squared, abs(bulk) ** (0.5 / chosen.factors.astype(bulk.dtype)), bulk)

    def add(total: Array, weight: Array, block: Array, image: Array) -> Array:
        other = jnp.where(squared, image, block)
        if places is None:
            return total + weight * jnp.sum((image * other.conj()).real, axis=1)
        i, j = places
        terms = (image[i] * other[j].conj() + other[i] * image[j].conj()) / 2
        # Off the diagonal v vᴴ has mean zero, so the part of f that is constant need add no noise.
        terms -= jnp.where(i == j, 0, bulk)[:, None] * block[i] * block[j].conj()
        return total + weight * terms.sum(axis=1)

    basis = _basis(method, posed, chosen, columns, dominated, filtered_bulk, keys[2])
    start = (
        jnp.zeros(rows, bulk.dtype) if places is None else jnp.zeros_like(places[0], operator.dtype)
    )
    total = _accumulate(posed, chosen, most, columns, basis, add, start, keys[3])
    if scaling is not None:
        # A⁻¹ = D (D A D)⁻¹ D.
        sizes: Any = scaling.factor.diagonal()
        total *= sizes * sizes if places is None else sizes[places[0]] * sizes[places[1]]
    overflow = first_failure((~jnp.isfinite(total).all(), Status.overflow))
    return total, combined(posed.status, overflow)


def log_diagonal_exp(
    method: Chebyshev, operator: AbstractOperator, key: Array
) -> tuple[Array, Any]:
    """log exp(A)_ii, from the logarithms of the entries of exp(A/2) v, and a status."""
    keys, rows, limits = jax.random.split(key, 4), operator.shape[0], jnp.finfo(operator.dtype)
    method = _without_law(method)
    posed = _posed(method, functions.relative_exp, operator, None, keys[0])
    columns, (lower, upper) = Columns.of(method, operator), posed.enclosure.interval
    factors = _factors(upper - lower, _MOST_FACTORS_OF_EXP)
    rate = 1 / (2 * factors).astype(upper.dtype)
    # The largest entries go near the top of the dtype's range, which leaves most for the smallest.
    origin = jnp.maximum(lower, upper - math.log(limits.max))
    g = Partial(_exp_from, origin, rate)
    root = _root_filter(method, posed, g, columns.probes.is_exact(rows), keys[1])
    root = root._replace(factors=factors)

    def add(total: Array, weight: Array, _: Array, image: Array) -> Array:
        unit = lax.stop_gradient(jnp.maximum(jnp.max(abs(image), axis=1), total))
        unit = jnp.maximum(unit, limits.tiny)
        scaled = image / unit[:, None]
        squares = (total / unit) ** 2 + weight * jnp.sum((scaled * scaled.conj()).real, axis=1)
        return jnp.where(squares > 0, unit * jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)

    dominated, _ = deflation.dominance(posed.f, posed.enclosure, rows)
    basis = _basis(method, posed, root, columns, dominated, g(lower), keys[2])
    start = jnp.zeros(rows, upper.dtype)
    norms = _accumulate(posed, root, _MOST_FACTORS_OF_EXP, columns, basis, add, start, keys[3])
    too_steep = rate * (upper - lower) > -0.7 * math.log(limits.eps)
    lost = too_steep | ~jnp.all(norms > 1e3 * limits.tiny)
    status = combined(posed.status, first_failure((lost, Status.round_off)))
    return 2 * jnp.log(norms) + origin, status


def _power_of(f: SpectralFunction, power: Array, x: Array) -> Array:
    y = f(x)
    return jnp.where(y > 0, jnp.where(y > 0, y, 1) ** power, 0)


def _exp_from(origin: Array, rate: Array, x: Array) -> Array:
    return jnp.exp(rate * (x - origin))


def _without_law(method: Chebyshev) -> Chebyshev:
    return eqx.tree_at(lambda method: method.degree, method, None, is_leaf=lambda x: x is None)


def _posed(
    method: Chebyshev,
    f: SpectralFunction,
    operator: AbstractOperator,
    scaling: Preconditioner | None,
    key: Array,
) -> Frame:
    # With a law, given bounds would be left to the moments to check, and here there are none.
    known = _without_law(method).knowledge(constant(operator), scaling, None)
    return frame(f, conditioned(operator, scaling), key, known, method.size)


def _factors(span: Array, most: int) -> Array:
    """How many equal factors of √f each span at most 1/√ε, if log f has this `span`."""
    count = jnp.ceil(span / -math.log(jnp.finfo(span.dtype).eps))
    return jnp.clip(jnp.nan_to_num(count), 1, most).astype(jnp.int32)


def _filter(method: Chebyshev, series: Series, scale: Array, status: Any, key: Array) -> _Filter:
    """A random polynomial whose mean is the series, and whose error is small beside `scale`."""
    runs = combined(status, series.status) == Status.ok
    plan = truncation.plan(series, method.degree, key, jnp.int32(0), runs)
    sure = plan.sure
    if method.degree is None:
        allowed = jnp.where(series.rough, _ROUGH_TAIL * plan.tails[0, 0], _TAIL * scale)
        sure = jnp.sum(plan.tails[:, 0] > allowed, dtype=jnp.int32)
        slopes = jnp.sum(plan.tails[:, 1] > 10 * _TAIL * plan.tails[0, 1], dtype=jnp.int32)
        sure = jnp.maximum(jnp.maximum(sure, 2), jnp.where(series.rough, 0, slopes))
    multipliers = plan.multipliers(sure, plan.most)
    degrees = jnp.arange(len(multipliers), dtype=jnp.int32)
    degree = jnp.max(jnp.where(multipliers > 0, degrees, 0))
    return _Filter(plan, series.coefficients * multipliers, degree, jnp.int32(1))


def _root_filter(method: Chebyshev, posed: Frame, g: Partial, exact: bool, key: Array) -> _Filter:
    """The filter for a positive g, accurate beside its least value."""
    root, interval = SpectralFunction(g, posed.f.domain), posed.enclosure.interval
    least = constant(root)(jnp.linspace(*interval, _SAMPLES)).min()
    series = expand(root, interval, method.size)
    return _filter(method, series, 0 * least if exact else least, posed.status, key)


def _basis(
    method: Chebyshev,
    posed: Frame,
    chosen: _Filter,
    columns: Columns,
    dominated: Array,
    bulk: Array,
    key: Array,
) -> Basis | None:
    """The dominant eigenvectors, from about as many passes of the filter as it has factors."""
    if not columns.deflated:
        return None
    mapped = constant(posed.mapped)
    active = (dominated | (method.deflate is not None)) & (posed.status == Status.ok)
    like = jax.ShapeDtypeStruct((mapped.operator.shape[0], columns.deflated), mapped.operator.dtype)

    def refine(_: Array, start: Array) -> Array:
        return deflation.find(mapped, chosen.plan, bulk, start, active, columns.width)[0].columns

    start = deflation.starting_block(key, like, None, active)
    return Basis(lax.fori_loop(0, (chosen.factors + 1) // 2, refine, start), active)


def _accumulate(
    posed: Frame,
    chosen: _Filter,
    most_factors: int,
    columns: Columns,
    basis: Basis | None,
    add: Callable[[Array, Array, Array, Array], Array],
    start: Array,
    key: Array,
) -> Array:
    """Fold `add(total, weight, block, image)` over the blocks of columns and their images."""
    operator = posed.mapped.operator

    def once(block: Array) -> Array:
        return polynomial(posed.mapped, chosen.coefficients, chosen.degree, block)

    @jax.checkpoint
    def factor(image: Array, needed: Array) -> tuple[Array, None]:
        return lax.cond(needed, once, lambda image: image, image), None

    def run_block(total: Array, index: Array) -> tuple[Array, None]:
        def run(total: Array) -> Array:
            block = columns.block(index, operator, key, basis)
            image, _ = lax.scan(factor, block, jnp.arange(most_factors) < chosen.factors)
            return add(total, weight, block, image)

        weight = columns.weight(index, basis).astype(operator.real_dtype)
        return lax.cond(weight > 0, run, lambda total: total, total), None

    body = jax.checkpoint(run_block) if columns.probe_blocks > 1 else run_block
    return lax.scan(body, start, jnp.arange(columns.blocks, dtype=jnp.int32))[0]
