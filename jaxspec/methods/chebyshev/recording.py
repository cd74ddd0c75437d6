"""One run of the recurrence, with the moments of every column kept for later."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax import derivatives
from jaxspec._jax.derivatives import constant
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev import control, deflation, truncation
from jaxspec.methods.chebyshev.columns import Columns
from jaxspec.methods.chebyshev.frame import Frame, frame
from jaxspec.methods.chebyshev.measure import Moments
from jaxspec.methods.chebyshev.method import Chebyshev
from jaxspec.methods.chebyshev.moments import moments
from jaxspec.methods.chebyshev.recurrence import Mapped
from jaxspec.methods.interval import Knowledge
from jaxspec.methods.measure import Record
from jaxspec.methods.status import Status, combined, poisoned
from jaxspec.operators import AbstractOperator

# Whatever the probe noise, the series runs until this share of it is left. Functions near the
# one that was resolved may have less noise to hide the rest in.
_TAIL = 1e-4


class Request(NamedTuple):
    """What to record."""

    f: SpectralFunction
    """The function that the interval and the deflation suit."""
    degree: int | None
    """The last moment, or `None` for as many as f needs."""
    size: int
    known: Knowledge
    status: Any
    """What earlier checks found."""


def record(
    method: Chebyshev,
    request: Request,
    operator: AbstractOperator,
    observables: tuple[AbstractOperator | None, ...],
    key: Array,
) -> tuple[Moments, ...]:
    """The moments Re vᴴ O T_j(Ã) v for each observable O, where `None` is the identity."""
    columns, rows = Columns.of(method, operator), operator.shape[0]
    shape = (len(observables), request.size, columns.probes.size + columns.deflated)
    like = jax.ShapeDtypeStruct(shape, operator.real_dtype)
    forced = method.deflate is not None
    found, (masses, run) = derivatives.array(
        _run, like, constant(request), operator, observables, columns, forced, key
    )

    def stored(values: Array, mass: Array, observable: AbstractOperator | None) -> Moments:
        means, known = jnp.zeros(3, like.dtype), None
        if observable is None and not (columns.probes.is_plain or columns.probes.is_exact(rows)):
            means, known = control.exact_means(operator, Mapped.of(operator, run.interval), None)
        return Moments(run, rows, poisoned(values, run.status), mass, means, known, columns.probes)

    return tuple(map(stored, found, masses, observables, strict=True))


def _run(
    request: Request,
    operator: AbstractOperator,
    observables: tuple[AbstractOperator | None, ...],
    columns: Columns,
    forced: bool,
    key: Array,
) -> tuple[Array, tuple[Array, Record]]:
    keys = jax.random.split(key, 4)
    posed = frame(request.f, operator, keys[0], request.known, request.size)
    posed = posed._replace(status=combined(request.status, posed.status))
    plan = _plan(posed, request.degree, keys[1])
    basis, filtering = None, 0
    if columns.deflated and (forced or not request.known.final):
        basis, filtering = deflation.dominant(constant(posed), plan, columns, forced, keys[2])
    forms = [_forms(observable) for observable in observables]
    every_form = [form for own in forms for form in own]

    def run_block(sure: Array, place: tuple[Array, Array]) -> tuple[Array, tuple]:
        form, index = place
        weight = columns.weight(index, basis).astype(operator.real_dtype)
        block, factor = lax.switch(form, every_form, columns.block(index, operator, keys[3], basis))
        own = plan._replace(sure=sure, most=jnp.where(weight > 0, plan.most, 0))
        probes = columns.probes
        found, run = moments(posed.mapped, block, own, posed.rounding, probes.repeats, probes.size)
        factor = jnp.where(weight > 0, factor, 0)
        return run.sure, (factor * found, weight * abs(factor) * found[0].sum(), run)

    count = len(every_form)
    places = jnp.divmod(jnp.arange(count * columns.blocks, dtype=jnp.int32), columns.blocks)
    body = jax.checkpoint(run_block) if count * columns.probe_blocks > 1 else run_block
    _, (found, masses, runs) = lax.scan(body, plan.sure, places)

    def by_observable(parts: Array) -> Array:
        by_form = iter(parts.reshape(count, columns.blocks, *parts.shape[1:]))
        return jnp.stack([sum(next(by_form) for _ in own) for own in forms])  # pyright: ignore

    products = runs.reached.sum() // 2 * columns.width + filtering * columns.deflated
    run = Record(
        posed.enclosure.interval,
        runs.reached[0],
        (posed.enclosure.search.matvecs + products).astype(jnp.int32),
        posed.movement,
        posed.status_after(runs.escape[jnp.argmax(runs.escape != 0)]),
    )
    found = jax.vmap(columns.joined)(by_observable(found))
    return found, constant((by_observable(masses).sum(axis=1), run))


def _plan(posed: Frame, degree: int | None, key: Array) -> truncation.Plan:
    """The adaptive plan, or one of a given degree, with no random tail: that suits only one f."""
    plan = truncation.plan(posed.series, None, key, jnp.int32(0), posed.status == Status.ok)
    plan = plan._replace(envelope=jnp.zeros_like(plan.envelope))
    if degree is not None:
        most = jnp.where(plan.most > 0, len(plan.envelope) - truncation.GROUP, 0)
        return plan._replace(sure=jnp.int32(degree), most=most.astype(jnp.int32))
    least = jnp.sum(plan.tails[:, 0] > _TAIL * plan.tails[0, 0], dtype=jnp.int32)
    return plan._replace(least=jnp.where(plan.rough, 0, least))


def _forms(observable: AbstractOperator | None) -> list[Callable[[Array], tuple[Array, Array]]]:
    """Maps from v to a vector w and a factor, such that Σ factor · wᴴTw = Re (Ov)ᴴTv.

    With w = v ± c O v, an observable gets two moments for each product, as the identity does.
    """
    if observable is None:
        return [lambda block: (block, jnp.ones((), block.real.dtype))]

    def polarized(sign: int, block: Array) -> tuple[Array, Array]:
        image = observable @ block
        image = (image if jnp.iscomplexobj(block) else image.real).astype(block.dtype)
        # Equal sizes of v and c O v lose the fewest digits in the difference.
        sizes = lax.stop_gradient(jnp.stack([abs(block).mean(), abs(image).mean()]))
        c = sign * jnp.where(sizes.min() > 0, sizes[0] / jnp.where(sizes[1] > 0, sizes[1], 1), 1)
        return block + c * image, 1 / (4 * c)

    return [functools.partial(polarized, sign) for sign in (1, -1)]
