"""The default method: exact where that is cheap, and an estimate elsewhere."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxspec import functions
from jaxspec._jax.control_flow import cond
from jaxspec._jax.devices import is_spread
from jaxspec._jax.memory import device_memory
from jaxspec.functions import SpectralFunction, as_function
from jaxspec.methods.base import AbstractMethod, Answer, Key, Places
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.checks import as_square
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact import Exact, questions
from jaxspec.methods.exact.cost import Work, seconds
from jaxspec.methods.exact.questions import Question
from jaxspec.methods.measure import AbstractMeasure
from jaxspec.methods.status import Status
from jaxspec.methods.tolerance import Tolerance
from jaxspec.operators.base import AbstractOperator

# An exact answer has no noise in its value or its gradient, and compiles several times sooner.
WORTH = 3
# Without a key there is no other answer, so a factorization may take this many seconds.
PATIENCE = 300


class Auto(AbstractMethod):
    """`Exact` where that takes at most three times an estimate to 0.1%, and otherwise `estimator`.

    It decides while tracing, from shapes, the dtype, the sparsity pattern and the platform, and
    never gathers a sharded operator. With no key, the answer is exact or an error asks for one.

    Args:
        estimator: The method for large matrices.
        memory: The bytes that a factorization and its gradient may take. The default is half of
            the device's.

    Example:
        >>> js.estimate(js.functions.log, jnp.eye(3), key=key, method=js.Auto()).method
        'exact'
    """

    estimator: AbstractMethod = Chebyshev()
    memory: float | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        if not isinstance(self.estimator, AbstractMethod):
            raise TypeError(f"`estimator` is a method such as Chebyshev(), not {self.estimator!r}.")
        Exact(self.memory)

    def choose(self, f: Callable[[Array], Array], A: Any) -> AbstractMethod:
        """The method that tr f(A) runs, given a key."""
        A = as_square(A)
        return self._quickest(questions.trace(as_function(f, A.real_dtype)), A)

    def prepare(self, f: Callable[[Array], Array], A: Any, *, key: Key = None) -> Self:
        """This method with its estimator prepared, if that is what tr f(A) runs."""
        if self.choose(f, A) is not self.estimator:
            return self
        return dataclasses.replace(self, estimator=self.estimator.prepare(f, A, key=key))

    def trace(
        self, f: SpectralFunction, A: AbstractOperator, key: Key, tolerance: Tolerance | None = None
    ) -> Estimate:
        return self._for(questions.trace(f), A, key).trace(f, A, key, tolerance)

    def singular_sum(
        self, f: SpectralFunction, X: AbstractOperator, smoothing: Array, key: Key
    ) -> Estimate:
        return self._for(questions.SINGULAR_VALUES, X, key).singular_sum(f, X, smoothing, key)

    # Products and solves take no probes, so the estimator needs no key for them either.

    def product(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        return self._for_columns(f, A, block).product(f, A, block, key, rtol)

    def forms(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        return self._for_columns(f, A, block).forms(f, A, block, key, rtol)

    def solve(
        self, A: AbstractOperator, block: Array, key: Key, rtol: Array | None, throw: bool
    ) -> Answer:
        return self._for_columns(functions.inverse, A, block).solve(A, block, key, rtol, throw)

    def inverse_forms(self, A: AbstractOperator, block: Array, key: Key) -> Answer:
        return self._for_columns(functions.inverse, A, block).inverse_forms(A, block, key)

    def gaussian(self, A: AbstractOperator, block: Array, key: Key) -> tuple[Array, Array, Any]:
        question = questions.product(functions.inverse, block)
        return self._for(question, A, key).gaussian(A, block, key)

    def entries(
        self, f: SpectralFunction, A: AbstractOperator, places: Places, key: Key
    ) -> Estimate:
        return self._for(questions.entries(f, places), A, key).entries(f, A, places, key)

    def estimate_entries(
        self,
        f: SpectralFunction,
        A: AbstractOperator,
        places: Places,
        key: Key,
        tolerance: Tolerance | None,
    ) -> Estimate:
        method = self._for(questions.entries(f, places), A, key)
        return method.estimate_entries(f, A, places, key, tolerance)

    def log_diagonal_exp(self, A: AbstractOperator, key: Key) -> Answer:
        method = self._for(questions.entries(functions.exp, None), A, key)
        answer = method.log_diagonal_exp(A, key)
        if key is None or method is self.estimator:
            return answer
        # The estimator works in logarithms, so it keeps entries that underflow beside the largest.
        is_lost = answer[1] == Status.round_off
        return cond(is_lost, lambda: self.estimator.log_diagonal_exp(A, key), lambda: answer)

    def enclosure(self, A: AbstractOperator, key: Key) -> Answer:
        return self._for(questions.EIGENVALUES, A, key).enclosure(A, key)

    def measures(
        self,
        f: SpectralFunction | None,
        A: AbstractOperator,
        observables: tuple[AbstractOperator | None, ...],
        key: Key,
    ) -> tuple[AbstractMeasure, ...]:
        return self._for(questions.MEASURE, A, key).measures(f, A, observables, key)

    def _for(self, question: Question, A: AbstractOperator, key: Key) -> AbstractMethod:
        if key is not None:
            return self._quickest(question, A)
        # What was assumed of entries outside the pattern is no reason to give no answer.
        if is_spread(A) or _times(question._replace(columns=0), A, self._limit)[0] > PATIENCE:
            cause = "is sharded" if is_spread(A) else f"of {A.shape[0]:,} rows is too large"
            raise TypeError(
                f"This matrix {cause}, so it gets an estimate and not an exact answer. An estimate "
                "is random: pass a key, as in key=jax.random.key(0)."
            )
        return Exact(self._limit)

    def _for_columns(
        self, f: SpectralFunction, A: AbstractOperator, block: Array
    ) -> AbstractMethod:
        return self._quickest(questions.product(f, block), A, is_random=False)

    def _quickest(
        self, question: Question, A: AbstractOperator, is_random: bool = True
    ) -> AbstractMethod:
        if is_spread(A):
            return self.estimator
        exact, estimated = _times(question, A, self._limit, is_random)
        return Exact(self._limit) if exact <= WORTH * estimated else self.estimator

    @property
    def _limit(self) -> float:
        return device_memory() / 2 if self.memory is None else self.memory


@eqx.filter_jit
def _times(
    question: Question, A: AbstractOperator, memory: float, is_random: bool = True
) -> tuple[float, float]:
    """The seconds of the exact answer and of a useful estimate. They are constants of the trace.

    An estimate takes a number of steps that grows as √κ, which is guessed. Float32 holds no large
    κ. In float64, κ grows with the diameter of a mesh, though a shift or a preconditioner often
    caps it. Milliseconds of log det on two CPU cores:

    | matrix                     | measured | model |
    |----------------------------|----------|-------|
    | 1000² grid, float32        | 237      | 320   |
    | 60³ grid, float32          | 86       | 84    |
    | 4,000-row graph, float32   | 3.3      | 6.3   |
    | 4,000-row kernel, float32  | 310      | 400   |
    | Dubcova1                   | 72       | 170   |
    | bcsstk27                   | 14       | 260   |
    | 1138_bus                   | 53       | 40    |
    """
    best, rows = question.cheapest(A, memory), min(A.shape)
    steps = 20 if jnp.finfo(A.dtype).bits == 32 else 56 * best.plan.diameter**0.25
    # One probe errs by about 0.45 / √n of the sum. A solve has none, but runs to round-off.
    vectors = max(16, 2e5 / rows) if is_random else 3 * max(question.columns, 4)
    estimated = 1.5e-3 + seconds(Work(products=steps * vectors), A)
    return best.seconds if best.bytes <= memory else float("inf"), estimated
