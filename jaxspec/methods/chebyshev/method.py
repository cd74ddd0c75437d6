"""The stochastic Chebyshev estimator (Han, Avron and Shin, 2018), with its variance reduction."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax.derivatives import constant, differentiable
from jaxspec._jax.devices import compiled
from jaxspec._jax.staging import pipeline, stage
from jaxspec.degree import MOST_DEGREE, AbstractLaw, Fixed
from jaxspec.functions import Congruence, SpectralFunction, as_function
from jaxspec.methods import conjugate_gradients
from jaxspec.methods.base import AbstractMethod, Answer, Key, Places
from jaxspec.methods.chebyshev import entries, products, spectrum, trace
from jaxspec.methods.chebyshev.options import Options
from jaxspec.methods.chebyshev.pipeline import split
from jaxspec.methods.chebyshev.precondition import precondition, preconditioner
from jaxspec.methods.chebyshev.preparing import prepared
from jaxspec.methods.checks import as_key, as_square
from jaxspec.methods.conjugate_gradients import System, Target
from jaxspec.methods.enclosure import enclose_tightly
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.measure import AbstractMeasure
from jaxspec.methods.tolerance import Tolerance, drawn
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.preconditioned import Preconditioned
from jaxspec.probes import Colored, ProbeCount, positive_integer

# Eight repeats of a color all agree on the signs of a pair of rows once in 128 calls.
_REPEATS_FOR_ENTRIES = 8


class Chebyshev(Options, AbstractMethod):
    """The estimator: a Chebyshev series cut at a random degree D, so that it is unbiased.

    With f = Σ b_j T_j on the spectrum, tr f(A) = E Σ_{j ≤ D} b_j vᴴT_j(A)v / P(D ≥ j).

    Args:
        probes: A count, split evenly among as many colors as divide it; `Rademacher`; or `Colored`.
        degree: A law from `jaxspec.degree`, or `None` to follow f and the spectrum.
        bounds: `(lower, upper)` on the spectrum, either of which may be `None`. They turn
            preconditioning off, and Lanczos checks them. With an explicit `degree` as well, a
            trace checks them only by the growth of the recurrence, which costs nothing.
        precondition: Whether to precondition `log` and `inverse`.
        deflate: How many dominant eigenvectors to treat without probes. `None` takes 16 when a few
            dominate, except for `log`.
        chunk: The most probes to hold in memory at once.
        max_degree: A limit on the degree. It allows a condition number of (max_degree / 12)².
        probe_axis: The axis of the current mesh over which a trace's probes are spread.

    Example:
        >>> print(f"{js.logdet(2 * np.eye(3), key=key, method=js.Chebyshev(probes=64)):.3f}")
        2.079
    """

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
        self.probes = probes if isinstance(probes, Colored) else ProbeCount(probes)
        self.degree, self.precondition, self.setup = degree, precondition, None
        self.probe_axis = probe_axis
        self.bounds = None if bounds is None else (bounds[0], bounds[1])
        self.deflate = (
            deflate if deflate in (None, 0) else positive_integer(deflate, "deflate", 2**14)
        )
        self.chunk = None if chunk is None else positive_integer(chunk, "chunk")
        self.max_degree = positive_integer(max_degree, "max_degree", MOST_DEGREE)
        if max_degree < 32:
            raise ValueError(f"max_degree is at least 32, not {max_degree}.")

    def prepare(self, f: Callable[[Array], Array], A: Any, *, key: Key = None) -> Self:
        """This method with its set-up done for f and A, so that a loop pays for it once.

        Call it outside `jit` first: it can then fit the colors to the entries, and try a stronger
        preconditioner. Preparing the result again refreshes the numbers and keeps the structure, so
        that can happen inside `scan`. A stale set-up costs time or variance, never correctness.
        """
        A, key = constant(as_square(A)), as_key(key)
        function = constant(as_function(f, A.real_dtype))
        return self.replace(setup=prepared(self, function, A, key)) if A.shape[0] else self

    def trace(
        self, f: SpectralFunction, A: AbstractOperator, key: Key, tolerance: Tolerance | None = None
    ) -> Estimate:
        key = as_key(key)
        if tolerance is not None and f.congruence is Congruence.DETERMINANT and A.is_dense:
            A = self._shared(A, key)
        return drawn(trace.estimate, (self, f, A), key, tolerance)

    def product(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        return products.evaluate(self, f, A, block, _key_for(key, rtol), rtol, False)

    def forms(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        return products.evaluate(self, f, A, block, _key_for(key, rtol), rtol, True)

    @compiled
    def solve(
        self, A: AbstractOperator, block: Array, key: Key, rtol: Array | None, throw: bool
    ) -> Answer:
        target = Target.of(rtol, A.real_dtype)
        return conjugate_gradients.solve(self._system(A, key), block, target, throw)

    @compiled
    def inverse_forms(self, A: AbstractOperator, block: Array, key: Key) -> Answer:
        return conjugate_gradients.inverse_forms(self._system(A, key), block)

    @pipeline
    def gaussian(self, A: AbstractOperator, block: Array, key: Key) -> tuple[Array, Array, Any]:
        return AbstractMethod.gaussian(self, self._shared(A, as_key(key)), block, key)

    def entries(
        self, f: SpectralFunction, A: AbstractOperator, places: Places, key: Key
    ) -> Estimate:
        return drawn(entries.entries, (self, f, A, places), as_key(key), None)

    def estimate_entries(
        self,
        f: SpectralFunction,
        A: AbstractOperator,
        places: Places,
        key: Key,
        tolerance: Tolerance | None,
    ) -> Estimate:
        options = self.replace(probes=self.probes.with_repeats(_REPEATS_FOR_ENTRIES))
        return drawn(entries.entries, (options, f, A, places), as_key(key), tolerance)

    @pipeline
    def log_diagonal_exp(self, A: AbstractOperator, key: Key) -> Answer:
        return differentiable(entries.log_diagonal_exp, self, A, as_key(key))

    @pipeline
    def enclosure(self, A: AbstractOperator, key: Key) -> Answer:
        keys = split(as_key(key))
        system = precondition(
            self.replace(setup=None), functions.power(1), A, None, keys.inspection
        )
        known = system.prior, system.inspection
        found = enclose_tightly(system.staged, *known, self.max_degree, keys.search)
        return jnp.stack(found.certain), found.status

    def measures(
        self,
        f: SpectralFunction | None,
        A: AbstractOperator,
        observables: tuple[AbstractOperator | None, ...],
        key: Key,
    ) -> tuple[AbstractMeasure, ...]:
        if not isinstance(self.degree, Fixed | None):
            raise ValueError(
                "A spectrum stores moments up to one degree for all functions. Pass Chebyshev() or "
                "Chebyshev(degree=jaxspec.degree.Fixed(n))."
            )
        return spectrum.measures(self, f, A, observables, as_key(key))

    def _shared(self, A: AbstractOperator, key: Array) -> AbstractOperator:
        """A with its entries evaluated and its preconditioner found, for several uses."""
        return A if self.setup is not None else _with_preconditioner(self, A, key)

    def _system(self, A: AbstractOperator, key: Key) -> System:
        """A for conjugate gradients, with the preconditioner of log det, which is the strongest."""
        keys = split(jax.random.key(0) if key is None else key)
        for_logdet = self.setup is not None and self.setup.congruence is Congruence.DETERMINANT
        options = self.replace(bounds=None, setup=self.setup if for_logdet else None)
        W = preconditioner(options, functions.log, A, keys.preconditioner)
        return System.of(A, W, keys.inspection, self.max_degree)


@pipeline
def _with_preconditioner(options: Options, A: AbstractOperator, key: Array) -> AbstractOperator:
    W = preconditioner(options, functions.log, A, split(key).preconditioner)
    return _preconditioned(A, W)


_preconditioned = stage(lambda A, W: Preconditioned(A, W))


def _key_for(key: Key, rtol: Array | None) -> Array:
    """With a tolerance, only the search for bounds is random."""
    return jax.random.key(0) if key is None and rtol is not None else as_key(key)
