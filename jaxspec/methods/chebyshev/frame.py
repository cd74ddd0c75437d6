"""From f and A to a checked operator on [−1, 1] and a series: the start of every Chebyshev verb."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec._jax.derivatives import constant
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev.coefficients import Series, expand
from jaxspec.methods.chebyshev.recurrence import Mapped
from jaxspec.methods.checks import Inspection, inspect
from jaxspec.methods.interval import Enclosure, Knowledge, enclose
from jaxspec.methods.passenger import Passenger
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators import AbstractOperator


class Frame(NamedTuple):
    """An operator ready for the recurrence, with f expanded on its spectrum."""

    f: SpectralFunction
    mapped: Mapped
    series: Series
    enclosure: Enclosure
    inspection: Inspection
    status: Any
    operator: AbstractOperator
    """Symmetrized but not staged, so that it still says what it knows."""

    @property
    def rounding(self) -> Array:
        """The relative error of a product."""
        return self.inspection.rounding(self.enclosure.interval)

    @property
    def movement(self) -> Array:
        """How far rounding A may have moved its eigenvalues."""
        size, rows = jnp.max(abs(jnp.stack(self.enclosure.interval))), self.operator.shape[0]
        return jnp.finfo(size.dtype).eps * size / 2 + self.inspection.noise / rows**0.5

    def status_after(self, escape: Array) -> Any:
        """The status once the recurrence has, or has not, grown past an end of the interval."""
        interval = self.enclosure.interval
        domain = self.f.support(interval.lower.dtype)
        return combined(
            self.status,
            first_failure(
                ((escape < 0) & (interval.lower == 0) & (domain.lower == 0), Status.not_positive),
                ((escape < 0) & (interval.lower <= domain.lower), Status.outside_domain),
                ((escape > 0) & (interval.upper >= domain.upper), Status.outside_domain),
                (escape < 0, Status.below_bounds),
                (escape > 0, Status.above_bounds),
            ),
        )


def frame(
    f: SpectralFunction,
    operator: AbstractOperator,
    key: Array,
    known: Knowledge,
    size: int,
    passenger: Passenger | None = None,
) -> Frame:
    """Check the operator, enclose its spectrum and expand f in `size` terms.

    Gradients pass through the staged operator and the coefficients. The interval is a constant.
    """
    inspection_key, search_key = jax.random.split(key)
    operator = operator.symmetrized()
    staged = operator.staged()
    inspection = inspect(constant(staged), inspection_key)
    enclosure = enclose(
        constant(f), constant(staged), search_key, constant(known), inspection, size, passenger
    )
    interval = enclosure.interval
    f = f.below(interval.upper)
    series = expand(f, interval, size)
    status = combined(enclosure.status, series.status)
    return Frame(f, Mapped.of(staged, interval), series, enclosure, inspection, status, operator)
