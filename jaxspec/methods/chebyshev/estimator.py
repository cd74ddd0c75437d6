"""One estimate of a trace, from the preconditioned operator to the error bar."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import Estimate, error_bar
from jaxspec.methods.chebyshev import control, deflation, squaring, trace, truncation
from jaxspec.methods.chebyshev.columns import Basis, Columns
from jaxspec.methods.chebyshev.frame import frame
from jaxspec.methods.chebyshev.setup import Setup, conditioned, purpose
from jaxspec.methods.passenger import Passenger
from jaxspec.methods.status import Status
from jaxspec.operators import AbstractOperator, Preconditioner

if TYPE_CHECKING:
    from jaxspec.methods.chebyshev.method import Chebyshev


class Choices(NamedTuple):
    """The parts of a set-up that come before any product."""

    preconditioner: Preconditioner | None
    colors: Array | None
    strong: bool


def run(
    method: Chebyshev,
    f: SpectralFunction,
    A: AbstractOperator,
    key: Array,
    choices: Choices,
    preparing: bool,
    passenger: Passenger | None = None,
) -> tuple[Estimate, Setup, Passenger | None]:
    """The estimate, the set-up that it leaves behind, and the passenger of its products.

    While `preparing`, the method's own set-up serves only as a warm start.
    """
    rows, preconditioner = A.shape[0], choices.preconditioner
    setup = None if preparing else method.setup
    frame_key, degree_key, basis_key, probe_key = jax.random.split(jax.random.fold_in(key, 1), 4)
    known = method.knowledge(constant(A), preconditioner, setup)._replace(roomy=preparing)
    posed = frame(f, conditioned(A, preconditioner), frame_key, known, method.size, passenger)
    interval, runs = posed.enclosure.interval, posed.status == Status.ok
    on_hint = setup is not None and jnp.all(jnp.stack(interval) == jnp.stack(setup.hint))
    least = jnp.where(on_hint, 0 if setup is None else setup.sure, 0).astype(jnp.int32)
    plan = truncation.plan(posed.series, method.degree, degree_key, least, runs)

    # log det A = log det W A Wᴴ − log det WᴴW, and tr A⁻¹ = tr Wᴴ (W A Wᴴ)⁻¹ W.
    offset, scaling = jnp.zeros((), A.real_dtype), None
    if preconditioner is not None and f.is_log:
        offset = preconditioner.logdet
    elif preconditioner is not None:
        scaling = preconditioner.factor.diagonal()

    probes = method.scheme(purpose(f)).resolve(rows, choices.colors)
    columns = Columns.around(probes, method, rows, deflates=not f.is_log)
    basis, filtering = None if method.setup is None else method.setup.basis, 0
    if columns.deflated and setup is None:
        forced = method.deflate is not None
        basis, filtering = deflation.dominant(
            constant(posed), plan, columns, forced, basis_key, basis
        )
    used, deflating, root = basis, jnp.asarray(basis is not None and basis.active), None
    if basis is not None and scaling is not None:
        rescaled = scaling[:, None] * basis.columns
        used = Basis(
            lax.cond(deflating, deflation.orthonormal, jnp.zeros_like, rescaled), deflating
        )
    if method.degree is None and basis is not None and squaring.may_help(f, A):
        posed, root = squaring.squared(posed, deflating)
        plan = truncation.plan(posed.series, None, degree_key, least * ~deflating, runs)
    sampler = trace.Sampler(columns, probe_key, used, scaling, root, method.probe_axis)
    samples = trace.sample(posed, plan, sampler)
    sure, reached, escape, passenger = samples.run

    beta, means = jnp.zeros((3, probes.repeats), A.real_dtype), jnp.zeros(3, A.real_dtype)
    # β is stored relative to the size of the series, so that it suits any multiple of f.
    unit = jnp.where(plan.tails[0, 0] > 0, plan.tails[0, 0], 1)
    if not probes.is_plain and not probes.is_exact(rows):
        weights = None if scaling is None else scaling**2
        means, available = control.exact_means(posed.operator, posed.mapped, weights)
        beta = trace.fitted_weights(samples, probes, available)
        if setup is not None:
            beta = jnp.where(on_hint, jnp.where(available, unit * setup.beta, 0)[:, None], beta)
        if root is not None:
            beta = jnp.where(deflating, 0, beta)
    value, noise, freedom = trace.average(samples, probes, beta, means)
    correction, cut = trace.truncation(posed, plan, samples)
    weights, mass = plan.coefficients * plan.multipliers(sure, reached), samples.traces[0]
    movement = constant(posed.mapped.slope) / 2 * posed.movement
    rounding = trace.round_off(weights, samples.traces, mass, movement)
    rounding += jnp.finfo(cut.dtype).eps * (
        abs(offset) + mass * jnp.sum(abs(beta)) / probes.repeats
    )
    if root is not None:
        rounding += deflating * squaring.round_off(posed, value)
    floor = jnp.hypot(rounding, cut)
    stderr, freedom = error_bar(0 * floor if probes.is_exact(rows) else noise, freedom, floor)

    steps = reached // 2 + (0 if root is None else root.degree)
    products = steps * (probes.size + deflating * columns.deflated) + filtering * columns.deflated
    matvecs = (posed.enclosure.search.matvecs + products).astype(jnp.int32)
    status, count = posed.status_after(escape), jnp.int32(probes.size)
    value += correction + offset
    result = Estimate(value, stderr, status, interval, reached, count, matvecs, freedom, floor)
    # The margin keeps other keys and nearby matrices from choosing a degree of their own.
    sure = (sure + sure // 6) // truncation.GROUP * truncation.GROUP
    found = (basis, posed.enclosure.certain, interval, sure, beta.mean(axis=1) / unit)
    setup = Setup(A, preconditioner, choices.colors, *found, purpose(f), choices.strong)
    return result, setup, passenger
