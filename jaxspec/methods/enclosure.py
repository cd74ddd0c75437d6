"""The interval on which to expand f: sure to hold the spectrum, and tight where f cares."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxspec._jax.staging import stage
from jaxspec.functions import SpectralFunction
from jaxspec.methods import bounds
from jaxspec.methods.checks import SLACK, Inspection, clearance, domain_status
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators.base import AbstractOperator, Interval

# How much steeper f may be between a Ritz value and its bound than on the spectrum: for log, the
# factor by which κ may be overstated. Certifying costs products, so a free bound may be looser.
_STEEPER_IF_CERTIFIED, _STEEPER_IF_FREE = 2.5, 10.0
# The share of the spectrum's width that each margin may add, which costs a tenth in the degree.
_MARGIN = 0.2
# If the slope of f varies by less than this over a proved interval, a search could not pay.
_MILD = 100.0
# The series for log needs a degree of about 6 √κ, with room for loose bounds and the random tail.
_DEGREE_PER_ROOT_CONDITION = 12
TOUCHING = 1e-5
"""Where f is finite at the end of its domain, a spectrum this close is taken to reach that end."""


class Prior(NamedTuple):
    """What is known of the spectrum before any product."""

    proved: Interval
    claimed: Interval | None = None
    """The user's bounds: used unless the search contradicts them."""
    hint: Interval | None = None
    """A prepared interval: used if it still holds, so that the estimate varies smoothly."""
    is_final: bool = False
    """Whether to use `proved` as it is, however loose."""
    will_drift: bool = False
    """Whether the interval is to be kept for nearby matrices, and so needs wider margins."""

    @property
    def asserted(self) -> Interval:
        """All that has been proved or claimed."""
        return self.proved.intersect(self.claimed or self.proved)


class Enclosure(NamedTuple):
    """The chosen interval, and how it was found."""

    interval: Interval
    certain: Interval
    """The tightest interval known to hold the spectrum."""
    hull: Interval
    """The extreme Ritz values, or without a search, the proved bounds."""
    status: Any
    search: bounds.Search


def enclose(
    f: SpectralFunction,
    operator: AbstractOperator,
    prior: Prior,
    inspection: Inspection,
    limit: int,
    key: Array,
) -> Enclosure:
    """Search until the margins cost f little, or until there is cause to refuse."""
    skip = prior.is_final or _needs_no_search(f, prior, inspection)
    enough = Partial(_suffices_for, f, prior, inspection, limit)
    found = bounds.search(operator, key, inspection.scale, limit, enough, skip)
    return (_as_given if prior.is_final else _chosen)(f, prior, inspection, limit, found)


def enclose_tightly(
    operator: AbstractOperator, prior: Prior, inspection: Inspection, limit: int, key: Array
) -> Enclosure:
    """Search until each margin is under 5% of the spectrum's width, and half of that end's size."""
    enough = Partial(_is_tight, prior, inspection, limit)
    found = bounds.search(operator, key, inspection.scale, limit, enough)
    return _tight(prior, inspection, found)


@stage
def _needs_no_search(f: SpectralFunction, prior: Prior, inspection: Inspection) -> Array:
    proved, domain = prior.proved, f.support(inspection.scale.dtype)
    skip = _is_mild(f, proved) & _inside(proved, domain)
    if prior.hint is not None:
        skip |= _inside(proved.intersect(domain), prior.hint) & _close(proved, prior.hint, domain)
    if prior.claimed is not None:
        skip &= _inside(proved, prior.claimed)
    return skip | (inspection.status != Status.ok)


def _suffices_for(
    f: SpectralFunction, prior: Prior, inspection: Inspection, limit: int, found: bounds.Search
) -> Array:
    certain, domain = found.certified.intersect(prior.proved), f.support(inspection.scale.dtype)
    free = jnp.stack(certain) == jnp.stack(prior.proved)
    steeper = jnp.where(free, _STEEPER_IF_FREE, _STEEPER_IF_CERTIFIED)
    cheap = _costs_little(f, found.hull, certain.intersect(domain), steeper)
    status = _verdict(f, prior, inspection, limit, found.hull)
    # A Ritz value that still falls fast may be on its way to 0, which deserves another message.
    falling = (status == Status.degree_limit) & (found.hull.lower < found.earlier.lower / 2)
    return cheap | (status != Status.ok) & ~falling


def _verdict(
    f: SpectralFunction, prior: Prior, inspection: Inspection, limit: int, hull: Interval
) -> Any:
    rounding, (gaps, closed) = inspection.rounding(hull), clearance(f, hull)
    too_near = jnp.any(~closed & (gaps < (_DEGREE_PER_ROOT_CONDITION / limit) ** 2))
    return combined(
        inspection.status,
        _contradiction(prior.asserted, hull, rounding),
        domain_status(f, hull, rounding),
        first_failure((too_near, Status.degree_limit)),
    )


@stage
def _chosen(
    f: SpectralFunction, prior: Prior, inspection: Inspection, limit: int, found: bounds.Search
) -> Enclosure:
    proved, domain, skipped = prior.proved, f.support(inspection.scale.dtype), found.steps == 0
    certain, hull = found.certified.intersect(proved), found.hull
    interval = _coarsened(found.certified, hull, domain).intersect(prior.asserted)
    interval = _padded(interval.intersect(domain), domain, inspection)
    hull = _where(skipped, proved.intersect(domain), hull)

    def is_affordable(loose: Interval) -> Array:
        return _costs_little(f, hull, loose, 2 * _STEEPER_IF_FREE, margin=1.0)

    if prior.will_drift:
        loose = _loosened(interval, domain)
        interval = _where(is_affordable(loose), loose, interval)
    if prior.hint is not None:
        holds = _inside(certain.intersect(domain), prior.hint) & _inside(prior.hint, domain)
        interval = _where(holds & (skipped | is_affordable(prior.hint)), prior.hint, interval)
    return Enclosure(interval, certain, hull, _verdict(f, prior, inspection, limit, hull), found)


@stage
def _as_given(
    f: SpectralFunction, prior: Prior, inspection: Inspection, _: int, found: bounds.Search
) -> Enclosure:
    given, domain = prior.proved, f.support(inspection.scale.dtype)
    sensible = _inside(given, domain) & (given.lower <= given.upper)
    sensible &= jnp.isfinite(f.below(given.upper)(jnp.stack(given))).all()
    status = combined(inspection.status, first_failure((~sensible, Status.bad_bounds)))
    return Enclosure(_padded(given, domain, inspection), given, given, status, found)


def _certain(prior: Prior, found: bounds.Search) -> Interval:
    return found.certified if prior.is_final else found.certified.intersect(prior.proved)


def _is_tight(prior: Prior, inspection: Inspection, limit: int, found: bounds.Search) -> Array:
    hull = jnp.stack(found.hull)
    size, margins = jnp.max(abs(hull)), abs(jnp.stack(_certain(prior, found)) - hull)
    # An end this near 0 is that of a singular matrix, for all that the estimators can tell.
    at_zero = abs(hull) < size * (_DEGREE_PER_ROOT_CONDITION / limit) ** 2
    wanted = jnp.minimum(0.05 * (hull[1] - hull[0]), jnp.where(at_zero, size, abs(hull)) / 2)
    resolution = size * (SLACK * inspection.rounding(found.hull) + bounds.RESOLUTION)
    return jnp.all(margins <= jnp.maximum(wanted, resolution)) | (inspection.status != Status.ok)


@stage
def _tight(prior: Prior, inspection: Inspection, found: bounds.Search) -> Enclosure:
    """Its interval leaves room at each end for a density's blur, unless that would cross zero."""
    rounding, (lower, upper) = inspection.rounding(found.hull), _certain(prior, found)
    status = combined(inspection.status, _contradiction(prior.asserted, found.hull, rounding))
    pad, room = 4 * rounding * jnp.maximum(abs(lower), abs(upper)), 0.01 * (upper - lower)
    interval = Interval(
        lower - jnp.where(lower > 0, jnp.minimum(room, lower / 4), room),
        upper + jnp.where(upper < 0, jnp.minimum(room, -upper / 4), room),
    )
    anywhere = Interval(*jnp.array([-jnp.inf, jnp.inf], lower.dtype))
    interval, certain = _padded(interval, anywhere, inspection), Interval(lower - pad, upper + pad)
    return Enclosure(interval, certain, found.hull, status, found)


def _costs_little(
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
    gentle &= outer != domain
    return jnp.all(gentle & narrow | tight | closed & (gaps < TOUCHING))


def _is_mild(f: SpectralFunction, interval: Interval) -> Array:
    f = f.below(interval.upper)
    points = jnp.linspace(interval.lower, interval.upper, 32)
    slopes = abs(f.derivative(points))
    return jnp.isfinite(f(points) + slopes).all() & (slopes.max() <= _MILD * slopes.min())


def _contradiction(asserted: Interval, hull: Interval, rounding: Array) -> Any:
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
    # A well-preconditioned spectrum is narrow, and drifts by a share of its distance from 0.
    clear = jnp.nan_to_num(interval.lower - domain.lower, posinf=0)
    room = jnp.maximum(0.02 * (interval.upper - interval.lower), 0.1 * clear)
    return Interval(
        interval.lower - jnp.minimum(room, 0.15 * (interval.lower - domain.lower)),
        interval.upper + jnp.minimum(room, 0.15 * (domain.upper - interval.upper)),
    )


def _inside(inner: Interval, outer: Interval) -> Array:
    return (inner.lower >= outer.lower) & (inner.upper <= outer.upper)


def _close(inner: Interval, outer: Interval, domain: Interval) -> Array:
    inner = inner.intersect(domain)
    return outer.upper - outer.lower <= 1.2 * (inner.upper - inner.lower)


def _where(condition: Array, first: Interval, second: Interval) -> Interval:
    return Interval(*(jnp.where(condition, x, y) for x, y in zip(first, second, strict=True)))
