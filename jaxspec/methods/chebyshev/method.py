"""The stochastic Chebyshev estimator (Han, Avron and Shin, 2018), with its variance reduction."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import scipy.fft
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec.degree import AbstractLaw
from jaxspec.functions import SpectralFunction, as_function
from jaxspec.methods.base import AbstractMethod, Estimate, error_bar
from jaxspec.methods.chebyshev import control, deflation, trace, truncation
from jaxspec.methods.chebyshev.frame import Frame, frame
from jaxspec.methods.chebyshev.setup import Setup, conditioned, purpose
from jaxspec.methods.checks import as_key, as_square
from jaxspec.methods.derivatives import constant
from jaxspec.methods.interval import Knowledge
from jaxspec.methods.status import Status
from jaxspec.operators import AbstractOperator, Interval, Preconditioner, jacobi
from jaxspec.probes import Budget, Colored, positive_integer

_LARGEST_MAX_DEGREE = 2**22


class _Choices(NamedTuple):
    """The parts of a set-up that come before any product."""

    preconditioner: Preconditioner | None
    colors: Array | None
    strong: bool


class Chebyshev(AbstractMethod):
    """The default method: a Chebyshev series cut at a random degree, so that it is unbiased.

    Args:
        probes: A count, for the best scheme that the operator allows, or `Rademacher` or `Colored`.
        degree: A law from `jaxspec.degree`, or `None` to follow f and the spectrum.
        bounds: `(lower, upper)` on the spectrum, either of which may be `None`. They turn
            preconditioning off, and Lanczos checks them. With an explicit `degree` as well, they
            are checked only by the growth of the recurrence, which costs nothing.
        precondition: Whether to precondition `log` and `inverse`.
        deflate: How many dominant eigenvectors to treat without probes. `None` takes 16 when a few
            dominate, except for `log`.
        chunk: The most probes to hold in memory at once.
        max_degree: A limit on the degree. It allows a condition number of (max_degree / 12)².
    """

    probes: Colored | Budget
    degree: AbstractLaw | None
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None
    precondition: bool = eqx.field(static=True)
    deflate: int | None = eqx.field(static=True)
    chunk: int | None = eqx.field(static=True)
    max_degree: int = eqx.field(static=True)
    setup: Setup | None

    def __init__(
        self,
        probes: int | Colored = 16,
        degree: AbstractLaw | None = None,
        bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
        precondition: bool = True,
        deflate: int | None = None,
        chunk: int | None = None,
        max_degree: int = 2**14,
    ) -> None:
        if degree is not None and not isinstance(degree, AbstractLaw):
            raise TypeError(
                f"`degree` is a law, not {degree!r}: write jaxspec.degree.Adapted({degree}) for "
                f"that mean, or jaxspec.degree.Fixed({degree}) for the biased fixed degree."
            )
        if bounds is not None and len(bounds) != 2:
            raise ValueError(f"`bounds` is a pair (lower, upper), not {bounds!r}.")
        self.probes = probes if isinstance(probes, Colored) else Budget(probes)
        self.degree, self.precondition, self.setup = degree, precondition, None
        self.bounds = None if bounds is None else (bounds[0], bounds[1])
        self.deflate = deflate if deflate in (None, 0) else positive_integer(deflate, "deflate")
        self.chunk = None if chunk is None else positive_integer(chunk, "chunk")
        self.max_degree = positive_integer(max_degree, "max_degree")
        if not 32 <= max_degree <= _LARGEST_MAX_DEGREE:
            raise ValueError(f"max_degree is from 32 to {_LARGEST_MAX_DEGREE}, not {max_degree}.")

    def estimate(self, f: SpectralFunction, operator: AbstractOperator, key: Array) -> Estimate:
        if self.setup is not None:
            self.setup.check(f, operator)
            choices = _Choices(self.setup.preconditioner, self.setup.colors, self.setup.strong)
        else:
            colors = self.probes.coloring(operator.colors, operator.shape[0])
            choices = self._choose(f, constant(operator), key, colors, strong=False)
        return self._run(f, operator, key, constant(choices), refresh=False)[0]

    def prepare(self, f: Callable[[Array], Array], A: Any, *, key: Array) -> Chebyshev:
        """This method with its set-up done for f and A, so that a loop pays for it once.

        Call it outside `jit` first: it can then fit the colors to the entries, and try a stronger
        preconditioner. Preparing the result again refreshes the numbers and keeps the structure, so
        that can happen inside `scan`. A stale set-up costs time or variance, never correctness.
        """
        operator, key = constant(as_square(A)), as_key(key)
        f, rows = constant(as_function(f, operator.real_dtype)), operator.shape[0]
        if rows == 0:
            return self
        if self.setup is not None:
            self.setup.check(f, operator)
            _, setup = _pilot(self, f, operator, key, self.setup.colors, self.setup.strong)
        else:
            colors = self.probes.coloring(operator.fitted_colors, rows)
            cost, setup = _pilot(self, f, operator, key, colors, False)
            can_compare = not isinstance(cost, Tracer)
            if can_compare and f.is_log and setup.preconditioner is not None:
                setup = self._stronger(f, operator, key, cost) or setup
        return eqx.tree_at(lambda method: method.setup, self, setup, is_leaf=lambda x: x is None)

    def _stronger(
        self, f: SpectralFunction, operator: AbstractOperator, key: Array, cost: Array
    ) -> Setup | None:
        """The set-up with the operator's strong preconditioner, if it clearly beats `cost`."""
        strong = _strong_preconditioner(operator)
        if strong is None:
            return None
        colors = self.probes.coloring(
            conditioned(operator, strong).fitted_colors, operator.shape[0]
        )
        other_cost, setup = _pilot(self, f, operator, key, colors, True)
        return setup if other_cost < cost - 0.2 else None

    @property
    def size(self) -> int:
        """The number of coefficients: a fast FFT length with room for the law."""
        reach = 0 if self.degree is None else self.degree.reach + truncation.GROUP
        groups = math.ceil(max(self.max_degree, reach) / truncation.GROUP)
        return truncation.GROUP * scipy.fft.next_fast_len(groups, real=True)

    def knowledge(
        self, A: AbstractOperator, preconditioner: Preconditioner | None, setup: Setup | None
    ) -> Knowledge:
        """What is known of the spectrum of the preconditioned operator."""
        anywhere = Interval(*(jnp.asarray(end, A.real_dtype) for end in (-jnp.inf, jnp.inf)))
        stated = conditioned(A, preconditioner).bounds()
        known = Knowledge(stated) if A.proves_bounds else Knowledge(anywhere, stated)
        if self.bounds is not None:
            ends = zip(self.bounds, anywhere, strict=True)
            given = Interval(*(far if x is None else jnp.asarray(x, far.dtype) for x, far in ends))
            if self.degree is not None and all(end is not None for end in self.bounds):
                return Knowledge(given, final=True)
            known = known._replace(claimed=given.intersect(known.claimed or anywhere))
        if setup is None:
            return known
        return known._replace(proved=known.proved.intersect(setup.bounds(A)), hint=setup.hint)

    def _choose(
        self, f: SpectralFunction, operator: AbstractOperator, key: Array, colors: Any, strong: bool
    ) -> _Choices:
        preconditioner = None
        # Given bounds speak of A itself, and could not be checked on W A Wᴴ.
        if self.precondition and self.bounds is None:
            if f.is_inverse:
                preconditioner = jacobi(operator)
            elif f.is_log:
                stronger = operator.strong_preconditioner() if strong else None
                preconditioner = stronger or operator.preconditioner(jax.random.fold_in(key, 0))
        return _Choices(preconditioner, colors, strong)

    def _run(
        self, f: SpectralFunction, A: AbstractOperator, key: Array, choices: _Choices, refresh: bool
    ) -> tuple[Estimate, Setup]:
        """One estimate, and the set-up that it leaves behind."""
        rows, preconditioner = A.shape[0], choices.preconditioner
        keys = jax.random.split(jax.random.fold_in(key, 1), 4)
        operator = conditioned(A, preconditioner)
        known = self.knowledge(constant(A), preconditioner, self.setup if not refresh else None)
        posed = frame(f, operator, keys[0], known._replace(roomy=refresh), self.size)
        interval = posed.enclosure.interval
        on_hint, least = jnp.asarray(False), jnp.int32(0)
        if self.setup is not None and not refresh:
            on_hint = jnp.all(jnp.stack(interval) == jnp.stack(self.setup.hint))
            least = jnp.where(on_hint, self.setup.sure, 0)
        plan = truncation.plan(posed.series, self.degree, keys[1], least, posed.status == Status.ok)

        # log det A = log det W A Wᴴ − log det WᴴW, and tr A⁻¹ = tr Wᴴ (W A Wᴴ)⁻¹ W.
        offset, scaling = jnp.zeros((), A.real_dtype), None
        if preconditioner is not None and f.is_log:
            offset = preconditioner.logdet
        elif preconditioner is not None:
            scaling = preconditioner.factor.diagonal()

        probes = self.probes.resolve(rows, choices.colors)
        basis, filtering = self._basis(constant(posed), plan, probes, keys[2], refresh)
        columns, deflating = (None, jnp.asarray(False)) if basis is None else basis
        if columns is not None and scaling is not None:
            rescaled = scaling[:, None] * columns
            columns = jax.lax.cond(deflating, deflation.orthonormal, jnp.zeros_like, rescaled)
        chunk = self.chunk or probes.size
        sampler = trace.Sampler(probes, keys[3], columns, deflating, scaling, chunk)
        samples = trace.sample(posed, plan, sampler)

        beta, means = jnp.zeros((3, probes.repeats), A.real_dtype), jnp.zeros(3, A.real_dtype)
        if not probes.is_plain and not probes.is_exact(rows):
            weights = None if scaling is None else scaling**2
            means, available = control.exact_means(posed.operator, posed.mapped, weights)
            beta = trace.fitted_weights(samples, probes, available)
            if self.setup is not None and not refresh:
                beta = jnp.where(on_hint, jnp.where(available, self.setup.beta, 0)[:, None], beta)
        value, noise, freedom = trace.average(samples, probes, beta, means)
        correction, cut = trace.truncation(posed, plan, samples)
        floor = trace.round_off(posed, plan, samples, beta)
        floor = jnp.hypot(jnp.hypot(floor, jnp.finfo(floor.dtype).eps * offset), cut)
        stderr, freedom = error_bar(0 * floor if probes.is_exact(rows) else noise, freedom, floor)

        sure, reached, escape = samples.run
        deflated = 0 if columns is None else columns.shape[1]
        block_products = reached // 2 * (probes.size + deflating * deflated) + filtering * deflated
        result = Estimate(
            value + correction + offset,
            stderr,
            posed.status_after(escape),
            interval,
            reached,
            jnp.int32(probes.size),
            (posed.enclosure.search.steps + block_products).astype(jnp.int32),
            freedom,
            floor,
        )
        setup = Setup(
            A,
            preconditioner,
            choices.colors,
            basis,
            posed.enclosure.certain,
            interval,
            # The margin keeps other keys and nearby matrices from choosing a degree of their own.
            (sure + sure // 6) // truncation.GROUP * truncation.GROUP,
            beta.mean(axis=1),
            purpose(f),
            choices.strong,
        )
        return result, setup

    def _basis(
        self, posed: Frame, plan: truncation.Plan, probes: Colored, key: Array, refresh: bool
    ) -> tuple[deflation.Basis | None, Array]:
        """The deflation basis, and the block products spent on it."""
        operator, none = posed.mapped.operator, jnp.int32(0)
        rows, previous = operator.shape[0], None if self.setup is None else self.setup.basis
        automatic = 0 if probes.is_plain or posed.f.is_log else deflation.DEFAULT_COLUMNS
        width = min(automatic if self.deflate is None else self.deflate, rows)
        if width == 0 or probes.is_exact(rows):
            return None, none
        if previous is not None and not refresh:
            return previous, none
        dominated, bulk = deflation.dominance(posed.f, posed.enclosure, rows)
        active = (dominated | (self.deflate is not None)) & (posed.status == Status.ok)
        like = jax.ShapeDtypeStruct((rows, width), operator.dtype)
        start = deflation.starting_block(key, like, previous, active)
        return deflation.find(posed.mapped, plan, bulk, start, active, self.chunk or width)


@eqx.filter_jit
def _pilot(
    method: Chebyshev,
    f: SpectralFunction,
    operator: AbstractOperator,
    key: Array,
    colors: Array | None,
    strong: bool,
) -> tuple[Array, Setup]:
    """A set-up from one trial estimate, and the logarithm of its work × variance."""
    # A caller may well use this key again, and the set-up must not depend on those probes.
    key = jax.random.fold_in(key, 2)
    choices = method._choose(f, operator, key, colors, strong)
    result, setup = method._run(f, operator, key, choices, refresh=True)
    factor = () if choices.preconditioner is None else choices.preconditioner.factor
    # A product with W A Wᴴ reads the entries of W twice, and passes over a few blocks.
    work = _entries(operator) + (2 * _entries(factor) + 8 * operator.shape[0]) * strong
    work += 8 * operator.shape[0]
    cost = jnp.log(float(work) * result.degree) + 2 * jnp.log(result.stderr)
    return jnp.where(result.ok, cost, jnp.inf), setup


@eqx.filter_jit
def _strong_preconditioner(operator: AbstractOperator) -> Preconditioner | None:
    return operator.strong_preconditioner()


def _entries(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf))
