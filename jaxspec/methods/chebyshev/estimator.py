"""One estimate of a trace, from the preconditioned operator to the error bar."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import Estimate, error_bar
from jaxspec.methods.chebyshev import control, deflation, squaring, trace, truncation
from jaxspec.methods.chebyshev.frame import Frame, frame
from jaxspec.methods.chebyshev.setup import Setup, conditioned, purpose
from jaxspec.methods.derivatives import constant
from jaxspec.methods.status import Status
from jaxspec.operators import AbstractOperator, Preconditioner
from jaxspec.probes import Colored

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
) -> tuple[Estimate, Setup]:
    """The estimate, and the set-up that it leaves behind.

    While `preparing`, the method's own set-up serves only as a warm start.
    """
    rows, preconditioner = A.shape[0], choices.preconditioner
    setup = None if preparing else method.setup
    frame_key, degree_key, basis_key, probe_key = jax.random.split(jax.random.fold_in(key, 1), 4)
    known = method.knowledge(constant(A), preconditioner, setup)._replace(roomy=preparing)
    posed = frame(f, conditioned(A, preconditioner), frame_key, known, method.size)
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
    basis, filtering = _basis(method, constant(posed), plan, probes, basis_key, preparing)
    columns, deflating = (None, jnp.asarray(False)) if basis is None else basis
    if columns is not None and scaling is not None:
        rescaled = scaling[:, None] * columns
        columns = lax.cond(deflating, deflation.orthonormal, jnp.zeros_like, rescaled)
    root = None
    if method.degree is None and basis is not None and squaring.may_help(f, A):
        posed, root = squaring.squared(posed, deflating)
        plan = truncation.plan(posed.series, None, degree_key, least * ~deflating, runs)
    chunk, axis = method.chunk or probes.size, method.probe_axis
    sampler = trace.Sampler(probes, probe_key, columns, deflating, scaling, root, chunk, axis)
    samples = trace.sample(posed, plan, sampler)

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
    rounding = trace.round_off(posed, plan, samples, beta) + jnp.finfo(cut.dtype).eps * abs(offset)
    if root is not None:
        rounding += deflating * squaring.round_off(posed, value)
    floor = jnp.hypot(rounding, cut)
    stderr, freedom = error_bar(0 * floor if probes.is_exact(rows) else noise, freedom, floor)

    sure, reached, escape = samples.run
    deflated = 0 if columns is None else columns.shape[1]
    steps = reached // 2 + (0 if root is None else root.degree)
    products = steps * (probes.size + deflating * deflated) + filtering * deflated
    matvecs = (posed.enclosure.search.steps + products).astype(jnp.int32)
    status, count = posed.status_after(escape), jnp.int32(probes.size)
    value += correction + offset
    result = Estimate(value, stderr, status, interval, reached, count, matvecs, freedom, floor)
    # The margin keeps other keys and nearby matrices from choosing a degree of their own.
    sure = (sure + sure // 6) // truncation.GROUP * truncation.GROUP
    found = (basis, posed.enclosure.certain, interval, sure, beta.mean(axis=1) / unit)
    return result, Setup(A, preconditioner, choices.colors, *found, purpose(f), choices.strong)


def _basis(
    method: Chebyshev,
    posed: Frame,
    plan: truncation.Plan,
    probes: Colored,
    key: Array,
    preparing: bool,
) -> tuple[deflation.Basis | None, Array]:
    """The deflation basis, and the block products spent on it."""
    operator, none = posed.mapped.operator, jnp.int32(0)
    rows, previous = operator.shape[0], None if method.setup is None else method.setup.basis
    automatic = 0 if probes.is_plain or posed.f.is_log else deflation.DEFAULT_COLUMNS
    width = min(automatic if method.deflate is None else method.deflate, rows)
    if width == 0 or probes.is_exact(rows):
        return None, none
    if previous is not None and not preparing:
        return previous, none
    dominated, bulk = deflation.dominance(posed.f, posed.enclosure, rows)
    active = (dominated | (method.deflate is not None)) & (posed.status == Status.ok)
    like = jax.ShapeDtypeStruct((rows, width), operator.dtype)
    start = deflation.starting_block(key, like, previous, active)
    return deflation.find(posed.mapped, plan, bulk, start, active, method.chunk or width)
