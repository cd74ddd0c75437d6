"""The stochastic Chebyshev estimator (Han, Avron and Shin, 2018), with its variance reduction."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import scipy.fft
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec import preconditioners
from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.arrays import normalized
from jaxspec.degree import AbstractLaw
from jaxspec.functions import SpectralFunction, as_function, log
from jaxspec.methods.base import AbstractMethod, Estimate
from jaxspec.methods.chebyshev import truncation
from jaxspec.methods.chebyshev.estimator import Choices, run
from jaxspec.methods.chebyshev.setup import Setup, conditioned, purpose
from jaxspec.methods.checks import as_key, as_square
from jaxspec.methods.interval import Knowledge
from jaxspec.methods.passenger import Passenger, boarding
from jaxspec.operators import AbstractOperator, Interval, Preconditioned, Preconditioner, jacobi
from jaxspec.probes import Budget, Colored, positive_integer

_LARGEST_MAX_DEGREE = 2**22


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
        probe_axis: The axis of the current mesh over which a trace's probes are spread.
    """

    probes: Colored | Budget
    degree: AbstractLaw | None
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None
    precondition: bool = eqx.field(static=True)
    deflate: int | None = eqx.field(static=True)
    chunk: int | None = eqx.field(static=True)
    max_degree: int = eqx.field(static=True)
    probe_axis: str | None = eqx.field(static=True)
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
        probe_axis: str | None = None,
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
        self.probe_axis = probe_axis
        self.bounds = None if bounds is None else (bounds[0], bounds[1])
        self.deflate = deflate if deflate in (None, 0) else positive_integer(deflate, "deflate")
        self.chunk = None if chunk is None else positive_integer(chunk, "chunk")
        self.max_degree = positive_integer(max_degree, "max_degree")
        if not 32 <= max_degree <= _LARGEST_MAX_DEGREE:
            raise ValueError(f"max_degree is from 32 to {_LARGEST_MAX_DEGREE}, not {max_degree}.")

    def estimate(self, f: SpectralFunction, operator: AbstractOperator, key: Array) -> Estimate:
        return run(self, f, operator, key, self._choices(f, operator, key), preparing=False)[0]

    def for_reuse(
        self, f: SpectralFunction, operator: AbstractOperator, key: Array
    ) -> AbstractOperator:
        if self.setup is not None or not (f.is_log and operator.is_dense):
            return operator
        return Preconditioned(
            operator, self._choose(f, constant(operator), key, None).preconditioner
        )

    def logdet_and_guess(
        self, operator: AbstractOperator, block: Array, key: Array
    ) -> tuple[Estimate, Array]:
        """The estimate of log det A, and a guess at each column of A⁻¹ `block`, up to a factor.

        The guess takes no products of its own: it rides along with the bounds and the probes.
        """
        choices = self._choices(log, operator, key)
        factor = None if choices.preconditioner is None else choices.preconditioner.factor
        block = constant(block if factor is None else factor.matmat(block))
        passenger = boarding(normalized(block)[0])
        result, _, passenger = run(self, log, operator, key, choices, False, passenger)
        guess = cast(Passenger, passenger).solution
        return result, guess if factor is None else factor.rmatmat(guess)

    def prepare(self, f: Callable[[Array], Array], A: Any, *, key: Array) -> Chebyshev:
        """This method with its set-up done for f and A, so that a loop pays for it once.

        Call it outside `jit` first: it can then fit the colors to the entries, and try a stronger
        preconditioner. Preparing the result again refreshes the numbers and keeps the structure, so
        that can happen inside `scan`. A stale set-up costs time or variance, never correctness.
        """
        operator, key = constant(as_square(A)), as_key(key)
        f = as_function(f, operator.real_dtype)
        return self._prepared(constant(f), operator, key) if operator.shape[0] else self

    def _prepared(self, f: SpectralFunction, operator: AbstractOperator, key: Array) -> Chebyshev:
        if self.setup is not None:
            self.setup.check(f, operator)
            strong = _strong_preconditioner(operator) if self.setup.strong else None
            _, setup = _pilot(self, f, operator, key, self.setup.colors, strong)
        else:
            colors = self.scheme(purpose(f)).coloring(operator.fitted_colors, operator.shape[0])
            cost, setup = _pilot(self, f, operator, key, colors, None)
            can_compare = not isinstance(cost, Tracer)
            if can_compare and f.is_log and setup.preconditioner is not None:
                setup = self._stronger(f, operator, key, cost) or setup
        # The matrix does not pass through the compiled trial, which would copy and replicate it.
        setup = dataclasses.replace(setup, reference=operator)
        return eqx.tree_at(lambda method: method.setup, self, setup, is_leaf=lambda x: x is None)

    def _stronger(
        self, f: SpectralFunction, operator: AbstractOperator, key: Array, cost: Array
    ) -> Setup | None:
        """The set-up with the operator's strong preconditioner, if it clearly beats `cost`."""
        strong = _strong_preconditioner(operator)
        if strong is None:
            return None
        colors = self.scheme(purpose(f)).coloring(
            conditioned(operator, strong).fitted_colors, operator.shape[0]
        )
        other_cost, setup = _pilot(self, f, operator, key, colors, strong)
        return setup if other_cost < cost - 0.2 else None

    def scheme(self, use: tuple[bool, bool]) -> Colored | Budget:
        """The probes for the trace of a function whose `purpose` is `use`."""
        is_scaled = self.precondition and self.bounds is None and any(use)
        return self.probes if is_scaled else self.probes.for_uneven_rows()

    @property
    def size(self) -> int:
        """The number of coefficients: a fast FFT length with room for the law."""
        reach = 0 if self.degree is None else self.degree.reach + truncation.GROUP
        groups = math.ceil(max(self.max_degree, reach) / truncation.GROUP)
        return truncation.GROUP * (scipy.fft.next_fast_len(groups, real=True) or groups)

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

    def _choices(self, f: SpectralFunction, operator: AbstractOperator, key: Array) -> Choices:
        if self.setup is not None:
            self.setup.check(f, operator)
            return constant(
                Choices(self.setup.preconditioner, self.setup.colors, self.setup.strong)
            )
        colors = self.scheme(purpose(f)).coloring(operator.colors, operator.shape[0])
        return constant(self._choose(f, constant(operator), key, colors))

    def _choose(
        self, f: SpectralFunction, operator: AbstractOperator, key: Array, colors: Any
    ) -> Choices:
        preconditioner = None
        # Given bounds speak of A itself, and could not be checked on W A Wᴴ.
        if self.precondition and self.bounds is None:
            if f.is_inverse:
                preconditioner = jacobi(operator)
            elif f.is_log:
                preconditioner = operator.preconditioner(jax.random.fold_in(key, 0))
        return Choices(preconditioner, colors, False)


@compiled
def _pilot(
    method: Chebyshev,
    f: SpectralFunction,
    operator: AbstractOperator,
    key: Array,
    colors: Array | None,
    strong: Preconditioner | None,
) -> tuple[Array, Setup]:
    """A set-up from one trial estimate, and the logarithm of its work × variance.

    It uses the `strong` preconditioner if there is one, and otherwise the operator's usual one.
    """
    # A caller may well use this key again, and the set-up must not depend on those probes.
    key = jax.random.fold_in(key, 2)
    choices = Choices(strong, colors, True) if strong else method._choose(f, operator, key, colors)
    result, setup, _ = run(method, f, operator, key, choices, preparing=True)
    factor = () if choices.preconditioner is None else choices.preconditioner.factor
    # A product with W A Wᴴ reads the entries of W twice, and passes over a few blocks.
    work = _entries(operator) + (2 * _entries(factor) + 8 * operator.shape[0]) * choices.strong
    work += 8 * operator.shape[0]
    cost = jnp.log(float(work) * result.degree) + 2 * jnp.log(result.stderr)
    return jnp.where(result.ok, cost, jnp.inf), dataclasses.replace(setup, reference=None)


@compiled
def _strong_preconditioner(operator: AbstractOperator) -> Preconditioner | None:
    return preconditioners.strong(operator)


def _entries(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf))
