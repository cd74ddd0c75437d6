"""The interval on which to expand f: sure to hold the spectrum, and tight where f cares."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspec.functions import SpectralFunction
from jaxspec.methods import bounds
from jaxspec.methods.checks import SLACK, Inspection, clearance, domain_status
from jaxspec.methods.passenger import Passenger
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators import AbstractOperator, Interval

# How much steeper f may be between a Ritz value and its bound than on the spectrum: for log, the
# factor by which κ may be overstated. Certifying costs products, so a free bound may be looser.
_STEEPER_IF_CERTIFIED, _STEEPER_IF_FREE = 2.5, 10.0
# The share of the spectrum's width that each margin may add.
_MARGIN = 0.2
# If the slope of f varies by less than this over a proved interval, a search could not pay.
_MILD = 100.0
# Where f is finite at the end of its domain, a spectrum this close is taken to touch it; the
# second figure is for an f whose slope stays mild there, such as x log x.
_TOUCHING, _NEARLY_TOUCHING = 1e-5, 1e-3
# The series for log needs a degree of about 6 √κ, with room for loose bounds and the random tail.
_DEGREE_PER_ROOT_CONDITION = 12


class Knowledge(NamedTuple):
    """What is known of the spectrum before any product."""

    proved: Interval
    claimed: Interval | None = None
    """The user's bounds: used unless the search contradicts them."""
    hint: Interval | None = None
    """A prepared interval: used if it still holds, so that the estimate varies smoothly."""
    final: bool = False
    """Whether to use `proved` as it is, however loose."""
    roomy: bool = False
    """Whether to leave room for the matrix to drift."""


class Enclosure(NamedTuple):
    """The chosen interval, and how it was found."""

    interval: Interval
    certain: Interval
    """The tightest interval known to hold the spectrum."""
    status: Any
    search: bounds.Search


def enclose(
    f: SpectralFunction,
    operator: AbstractOperator,
    key: Array,
    known: Knowledge,
    inspection: Inspection,
    max_degree: int,
    passenger: Passenger | None,
) -> Enclosure:
    """Search until the margins are tame for f, or until there is cause to refuse."""
    proved, domain = known.proved, f.support(operator.real_dtype)
    if known.final:
        sensible = _inside(proved, domain) & (proved.lower <= proved.upper)
        sensible &= jnp.isfinite(f.below(proved.upper)(jnp.stack(proved))).all()
        status = combined(inspection.status, first_failure((~sensible, Status.bad_bounds)))
        nothing = bounds.unsearched(operator.real_dtype, 1, passenger)
        return Enclosure(_padded(proved, domain, inspection), proved, status, nothing)

    def verdict(hull: Interval) -> Any:
        rounding = inspection.rounding(hull)
        gaps, closed = clearance(f, hull)
        too_near = jnp.any(~closed & (gaps < (_DEGREE_PER_ROOT_CONDITION / max_degree) ** 2))
        return combined(
            contradiction(proved.intersect(known.claimed or proved), hull, rounding),
            domain_status(f, hull, rounding),
            first_failure((too_near, Status.degree_limit)),
        )

    def enough(found: bounds.Search) -> Array:
        certain = found.certified.intersect(proved)
        free = jnp.stack(certain) == jnp.stack(proved)
        steeper = jnp.where(free, _STEEPER_IF_FREE, _STEEPER_IF_CERTIFIED)
        tame = _tame(f, found.hull, certain.intersect(domain), steeper)
        return tame | (verdict(found.hull) != Status.ok)

    skip = _mild(f, proved) & _inside(proved, domain)
    if known.hint is not None:
        skip |= _inside(proved.intersect(domain), known.hint) & _close(proved, known.hint, domain)
    if known.claimed is not None:
        skip &= _inside(proved, known.claimed)
    stop = skip | (inspection.status != Status.ok)
    found = bounds.search(operator, key, inspection.scale, max_degree, enough, stop, passenger)

    certain = found.certified.intersect(proved)
    needed = certain.intersect(domain)
    hull = _choose(skip, proved.intersect(domain), found.hull)
    interval = _coarsened(found.certified, found.hull, domain).intersect(proved).intersect(domain)
    interval = interval if known.claimed is None else interval.intersect(known.claimed)
    interval = _padded(interval, domain, inspection)
    if known.roomy:
        loose = _loosened(interval, domain)
        interval = _choose(_tame(f, hull, loose, 2 * _STEEPER_IF_FREE, margin=1.0), loose, interval)
    if known.hint is not None:
        tame = skip | _tame(f, hull, known.hint, 2 * _STEEPER_IF_FREE, margin=1.0)
        holds = _inside(needed, known.hint) & _inside(known.hint, domain)
        interval = _choose(holds & tame, known.hint, interval)
    return Enclosure(interval, certain, combined(inspection.status, verdict(hull)), found)


def _tame(
    f: SpectralFunction,
    hull: Interval,
    interval: Interval,
    steeper: Array | float,
    margin: float = _MARGIN,
) -> Array:
    """Whether the margins from `hull` out to `interval` would cost little."""
    f = f.below(hull.upper)
    inner, outer = jnp.stack(hull), jnp.stack(interval)
    domain = jnp.stack(f.support(inner.dtype))
    shares = jnp.linspace(0, 0.999, 32, dtype=inner.dtype)[None, :]
    points = inner[:, None] + (outer - inner)[:, None] * shares
    spectrum = jnp.clip(jnp.linspace(hull.lower, hull.upper, 32), *domain)
    slopes = jnp.nan_to_num(abs(f.derivative(jnp.vstack([points, spectrum]))), posinf=jnp.inf)
    gentle = (slopes[:2].max(axis=1) <= steeper * slopes[2].max()) & jnp.isfinite(f(outer))
    narrow = abs(outer - inner) <= margin * (hull.upper - hull.lower)
    epsilon = jnp.finfo(inner.dtype).eps
    tight = abs(outer - inner) <= jnp.max(abs(inner)) * (SLACK * epsilon + bounds.RESOLUTION)
    gaps, closed = clearance(f, hull)
    tight &= closed | (abs(outer - inner) <= abs(domain - inner) / 2)
    # At the end of its domain f is singular, even if gently, and the series converges slowly.
    gentle &= (outer != domain) | (gaps < _NEARLY_TOUCHING)
    return jnp.all(gentle & narrow | tight | closed & (gaps < _TOUCHING))


def _mild(f: SpectralFunction, interval: Interval) -> Array:
    f = f.below(interval.upper)
    points = jnp.linspace(interval.lower, interval.upper, 32)
    slopes = abs(f.derivative(points))
    return jnp.isfinite(f(points) + slopes).all() & (slopes.max() <= _MILD * slopes.min())


def contradiction(asserted: Interval, hull: Interval, rounding: Array) -> Any:
    """Whether Ritz values lie outside the asserted bounds, and at which end."""
    slack = jnp.max(abs(jnp.stack(hull))) * (SLACK * rounding + bounds.RESOLUTION)
    return first_failure(
        (hull.lower < asserted.lower - slack, Status.below_bounds),
        (hull.upper > asserted.upper + slack, Status.above_bounds),
    )


def _padded(interval: Interval, domain: Interval, inspection: Inspection) -> Interval:
    """Widened by a few roundings, and to a width at which f's curvature is above round-off."""
    scale, rounding = inspection.scale, inspection.rounding(interval)
    size = jnp.maximum(abs(interval.lower), abs(interval.upper))
    epsilon = jnp.finfo(size.dtype).eps
    least = epsilon ** (1 / 3) * jnp.where(size > epsilon * scale, size, scale)
    pad = jnp.maximum(4 * rounding * size, (least - (interval.upper - interval.lower)) / 2)
    lower = jnp.maximum(interval.lower - pad, (interval.lower + domain.lower) / 2)
    upper = jnp.minimum(interval.upper + pad, (interval.upper + domain.upper) / 2)
    return Interval(lower, upper)


def _coarsened(certified: Interval, hull: Interval, domain: Interval) -> Interval:
    """Rounded outwards to a grid that is fine beside the margins, or too fine for f to notice.

    A long search amplifies round-off, which must not make the interval depend on the devices.
    """
    outwards = jnp.array([-1, 1], hull.lower.dtype)
    outer, inner, limits = (outwards * jnp.stack(each) for each in (certified, hull, domain))
    room = jnp.minimum(limits - outer, inner.sum())
    # An absolute cap, since exp notices a margin of 1 at any scale.
    spacing = jnp.maximum((outer - inner) / 8, jnp.minimum(room / 2**12, 1 / 64))
    spacing = jnp.exp2(jnp.floor(jnp.log2(jnp.minimum(spacing, room / 8))))
    return Interval(*(outwards * jnp.fmax(jnp.ceil(outer / spacing) * spacing, outer)))


def _loosened(interval: Interval, domain: Interval) -> Interval:
    room = 0.02 * (interval.upper - interval.lower)
    return Interval(
        interval.lower - jnp.minimum(room, 0.15 * (interval.lower - domain.lower)),
        interval.upper + jnp.minimum(room, 0.15 * (domain.upper - interval.upper)),
    )


def _inside(inner: Interval, outer: Interval) -> Array:
    return (inner.lower >= outer.lower) & (inner.upper <= outer.upper)


def _close(inner: Interval, outer: Interval, domain: Interval) -> Array:
    inner = inner.intersect(domain)
    return outer.upper - outer.lower <= 1.2 * (inner.upper - inner.lower)


def _choose(condition: Array, first: Interval, second: Interval) -> Interval:
    return Interval(*(jnp.where(condition, x, y) for x, y in zip(first, second, strict=True)))
