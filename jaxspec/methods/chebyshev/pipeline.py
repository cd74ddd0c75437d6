"""The stages that every question shares: precondition, enclose and expand.

The questions go on from here, and differ in their block and their reduction. trace.py and
spectrum.py take moments of probes, entries.py images of probes, and products.py those of a user's
vectors. Only the staged operator and the coefficients have derivatives.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspec._jax.derivatives import constant
from jaxspec._jax.staging import stage
from jaxspec.degree import AbstractLaw
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev import truncation
from jaxspec.methods.chebyshev.expand import Series, expand
from jaxspec.methods.chebyshev.options import Options
from jaxspec.methods.chebyshev.precondition import System, precondition
from jaxspec.methods.chebyshev.recur import Mapped
from jaxspec.methods.chebyshev.truncation import Truncation
from jaxspec.methods.checks import SLACK, Inspection
from jaxspec.methods.enclosure import Enclosure, enclose
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.preconditioners import Preconditioner
from jaxspec.probes import independent


class Keys(NamedTuple):
    """One for each random choice."""

    preconditioner: Array
    inspection: Array
    search: Array
    degree: Array
    basis: Array
    probes: Array


@stage
def split(key: Array) -> Keys:
    """The keys of one call."""
    return Keys(*independent(key, len(Keys._fields)))


class Expansion(NamedTuple):
    """f on an interval that holds the spectrum. No array here grows with the matrix."""

    f: SpectralFunction
    enclosure: Enclosure
    series: Series
    truncation: Truncation
    inspection: Inspection
    status: Any

    @property
    def interval(self) -> Interval:
        """The interval that the series is on."""
        return self.enclosure.interval

    @property
    def rounding(self) -> Array:
        """The relative error of a product."""
        return self.inspection.rounding(self.interval)

    @property
    def is_point(self) -> Array:
        """Whether the eigenvalues are all equal, to round-off."""
        lower, upper = self.enclosure.hull
        return upper - lower <= 2 * SLACK * self.rounding * abs(upper)

    def mapped(self, system: System) -> Mapped:
        """The operator, with its spectrum moved to [−1, 1]."""
        return Mapped.of(system.staged, self.interval)

    def movement(self, rows: Array | int) -> Array:
        """How far rounding A may have moved its eigenvalues."""
        size = jnp.maximum(abs(self.interval.lower), abs(self.interval.upper))
        return jnp.finfo(size.dtype).eps * size / 2 + self.inspection.noise / rows**0.5

    def status_after(self, escape: Array) -> Any:
        """The status once the recurrence has, or has not, grown past an end of the interval."""
        interval, domain = self.interval, self.f.support(self.interval.lower.dtype)
        failure = first_failure(
            ((escape < 0) & (interval.lower == 0) & (domain.lower == 0), Status.not_positive),
            ((escape < 0) & (interval.lower <= domain.lower), Status.outside_domain),
            ((escape > 0) & (interval.upper >= domain.upper), Status.outside_domain),
            (escape < 0, Status.below_bounds),
            (escape > 0, Status.above_bounds),
        )
        return combined(self.status, failure)


def set_up(
    options: Options,
    f: SpectralFunction,
    A: AbstractOperator,
    W: Preconditioner | None,
    keys: Keys,
    *,
    will_drift: bool = False,
    trusting: bool = False,
) -> tuple[System, Expansion]:
    """The preconditioned matrix, and the series of f on its spectrum with a drawn degree.

    The moments of probes expose wrong bounds, so their caller may be `trusting` of given ones.
    """
    system = precondition(options, f, A, W, keys.inspection, trusting)
    prior, inspection = system.prior._replace(will_drift=will_drift), system.inspection
    fixed: tuple[SpectralFunction, Any] = constant((f, system.staged))
    enclosure = enclose(*fixed, prior, inspection, options.size, keys.search)
    return system, expanded(f, enclosure, inspection, options.degree, options.size, keys.degree)


@stage
def expanded(
    f: SpectralFunction,
    enclosure: Enclosure,
    inspection: Inspection,
    law: AbstractLaw | None,
    size: int,
    key: Array,
) -> Expansion:
    """The series in `size` terms. A failed check makes its degree 0, so a refusal is quick."""
    f = f.below(enclosure.interval.upper)
    series = expand(f, enclosure.interval, size)
    status = combined(enclosure.status, series.status)
    drawn = truncation.drawn(series, law, key, status == Status.ok)
    return Expansion(f, enclosure, series, drawn, inspection, status)
