"""The exact method."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec._jax.memory import device_memory
from jaxspec.arrays import inner, matmul, normalized
from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.base import AbstractMethod, Answer, Key, Places
from jaxspec.methods.checks import SLACK
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact import questions
from jaxspec.methods.exact.calculus import is_differentiated
from jaxspec.methods.exact.diagonalization import ratio
from jaxspec.methods.exact.measure import Eigenvalues
from jaxspec.methods.exact.questions import Question
from jaxspec.methods.exact.singular import singular_sum
from jaxspec.methods.exact.squaring import Reading, sharpened
from jaxspec.methods.measure import AbstractMeasure
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.methods.tolerance import Tolerance
from jaxspec.operators.base import AbstractOperator, Interval

# The accuracy that a product or an entry must have if no tolerance is given.
_ACCURACY = 0.01


class Exact(AbstractMethod):
    """Answers from a factorization, with round-off as their error bar. It needs no key.

    log det A = 2 Σ log L_ii and A⁻¹ come from a dense or banded Cholesky factor A = LLᴴ, any other
    f from f(A) = Q f(Λ) Qᴴ, and singular values from the SVD. A diagonal, a Kronecker product or a
    low-rank matrix plus a diagonal is never formed.

    Args:
        memory: The bytes that a factorization and its gradient may take. The default is all of the
            device's. A matrix that needs more is an error.

    Example:
        >>> print(f"{js.logdet(2 * jnp.eye(3), method=js.Exact()):.3f}")
        2.079
    """

    memory: float | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        if self.memory is not None and not self.memory >= 0:
            raise ValueError(f"`memory` is a number of bytes, such as 2**30, not {self.memory}.")

    @compiled
    def trace(
        self, f: SpectralFunction, A: AbstractOperator, key: Key, tolerance: Tolerance | None = None
    ) -> Estimate:
        found = self._build(questions.trace(f), A)
        if f.congruence is None:
            return found.estimate(f)
        if f.congruence is Congruence.SANDWICH:
            value = found.inverse_trace()
            return _definite(value, found.status, floor=found.round_off.relative * constant(value))
        value = found.logdet()
        size = abs(constant(value)) + A.shape[0]
        floor = found.round_off.logdet + jnp.finfo(A.dtype).eps * size
        return _definite(value, found.status, floor=floor, magnitude=size)

    @compiled
    def singular_sum(
        self, f: SpectralFunction, X: AbstractOperator, smoothing: Array, key: Key
    ) -> Estimate:
        return singular_sum(f, self._build(questions.SINGULAR_VALUES, X), smoothing)

    @compiled
    def product(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        images, error, status = self._images(f, A, block, for_forms=False)
        return images, _accurate(status, error, rtol)

    @compiled
    def forms(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        images, error, status = self._images(f, A, block, for_forms=True)
        return inner(block, images), _accurate(status, error, rtol)

    @compiled
    def solve(
        self, A: AbstractOperator, block: Array, key: Key, rtol: Array | None, throw: bool
    ) -> Answer:
        solution, status = self.product(functions.inverse, A, block, key, None)
        if rtol is None:
            return solution, status
        return solution, _accurate(status, _relative(block - A.matmat(solution), block), rtol)

    def inverse_forms(self, A: AbstractOperator, block: Array, key: Key) -> Answer:
        return self.gaussian(A, block, key)[1:]

    @compiled
    def gaussian(self, A: AbstractOperator, block: Array, key: Key) -> tuple[Array, Array, Any]:
        found = self._build(questions.product(functions.inverse, block), A)
        return found.logdet(), inner(block, found.solve(block)), found.status

    @compiled
    def entries(
        self, f: SpectralFunction, A: AbstractOperator, places: Places, key: Key
    ) -> Estimate:
        result = self.estimate_entries(f, A, places, key, None)
        swamped = jnp.any(result.floor > _ACCURACY * result.magnitude)
        status = combined(result.status, first_failure((swamped, Status.round_off)))
        return result.replace(status=status)

    @compiled
    def estimate_entries(
        self,
        f: SpectralFunction,
        A: AbstractOperator,
        places: Places,
        key: Key,
        tolerance: Tolerance | None,
    ) -> Estimate:
        found = self._build(questions.entries(f, places), A)
        rows, cols = places or (jnp.arange(A.shape[0]),) * 2
        if f.congruence is Congruence.SANDWICH:
            values = found.inverse_entries(rows, cols) if places else found.inverse_diagonal()
            # The entries of a definite matrix are accurate beside its diagonal, which holds the
            # largest. That is known only if it was asked for.
            sizes = abs(constant(values))
            sizes = jnp.full_like(sizes, sizes.max()) if places else sizes
            floor = found.round_off.relative * sizes
            return _definite(values, found.status, floor=floor, magnitude=sizes)
        hull, status, singular = found.hull(), found.check(f), found.is_singular(f)
        f = f.below(hull.upper)
        values = found.entries(functools.partial(found.product, f), rows, cols)

        def reading(values: Array, floor: Array, sizes: Array) -> Reading:
            return values, floor, sizes, ratio(floor, sizes)

        def read(matrix: Array, errors: Array) -> Reading:
            roots = jnp.sqrt(abs(lax.stop_gradient(matrix).diagonal()))
            return reading(matrix[rows, cols], errors[rows, cols], roots[rows] * roots[cols])

        first = reading(values, *found.entry_errors(f, rows, cols))
        values, floor, sizes, _ = sharpened(found, f, first, read)
        values = values if places else values.real
        return Estimate.of(
            "exact", values, status, hull, floor=floor, magnitude=sizes, singular=singular
        )

    @compiled
    def log_diagonal_exp(self, A: AbstractOperator, key: Key) -> Answer:
        result = self.estimate_entries(functions.relative_exp, A, None, key, None)
        lost = ~jnp.all(result.floor < _ACCURACY * result.value)
        status = combined(result.status, first_failure((lost, Status.round_off)))
        return jnp.log(jnp.where(lost, 1, result.value)) + result.bounds.upper, status

    @compiled
    def enclosure(self, A: AbstractOperator, key: Key) -> Answer:
        found = self._build(questions.EIGENVALUES, A)
        lower, upper = found.values - found.movement, found.values + found.movement
        return jnp.stack([lower.min(), upper.max()]), found.status

    @compiled
    def measures(
        self,
        f: SpectralFunction | None,
        A: AbstractOperator,
        observables: tuple[AbstractOperator | None, ...],
        key: Key,
    ) -> tuple[AbstractMeasure, ...]:
        return Eigenvalues.of(self._build(questions.MEASURE, A), observables)

    def _images(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, for_forms: bool
    ) -> tuple:
        """f(A)V, the relative errors of it or of its forms, and a status."""
        found = self._build(questions.product(f, block), A)
        if f.congruence is Congruence.SANDWICH:
            # A step of refinement would be all round-off, so its size is that of the error.
            solution = found.solve(block)
            step = found.solve(block - A.matmat(solution))
            error = found.round_off.relative if for_forms else _relative(step, solution)
            return solution, error, found.status
        status, f = _differentiable(found, f, A), f.below(found.hull().upper)

        def read(matrix: Array, errors: Array) -> Reading:
            images, sizes = matmul(matrix, block), abs(block)
            errors = matmul(errors, sizes)
            if for_forms:
                return images, ratio(inner(sizes, errors), abs(inner(block, images)))
            return images, _relative(errors, images)

        first = found.product(f, block), found.product_errors(f, block)[for_forms]
        images, error = sharpened(found, f, first, read)
        # Each term of an entry may have underflowed to zero.
        peak = abs(lax.stop_gradient(images)).max(axis=0)
        lost = len(block) * jnp.finfo(peak.dtype).tiny / jnp.where(peak > 0, peak, 1)
        return images, error + lost, status

    def _build(self, question: Question, A: AbstractOperator) -> Any:
        memory = device_memory() if self.memory is None else self.memory
        best = question.cheapest(A, memory)
        if best.bytes > memory:
            raise ValueError(
                f"This matrix of {A.shape[0]:,} rows is too large for Exact: it would take about "
                f"{best.bytes / 1e9:,.3g} GB, and the limit is {memory / 1e9:,.3g} GB. Leave "
                "`method` out and pass a key, to have the answer estimated."
            )
        return best.plan.build()


def _definite(value: Array, status: Any, **known: Array) -> Estimate:
    """An answer from a factorization, which shows only that the spectrum is positive."""
    zero = jnp.zeros((), value.real.dtype)
    return Estimate.of("exact", value, status, Interval(zero, zero + jnp.inf), **known)


def _relative(errors: Array, block: Array) -> Array:
    """The ratio of their norms, for each column."""
    block, sizes = normalized(lax.stop_gradient(block))
    errors = lax.stop_gradient(errors) / sizes
    return jnp.sqrt(inner(errors, errors) / jnp.maximum(inner(block, block), 1))


def _accurate(status: Any, error: Array, rtol: Array | None) -> Any:
    limit = _ACCURACY if rtol is None else jnp.maximum(rtol, SLACK * jnp.finfo(error.dtype).eps)
    return combined(status, first_failure((jnp.any(error > limit), Status.round_off)))


def _differentiable(found: Any, f: SpectralFunction, A: AbstractOperator) -> Any:
    """The status of f(A), and of its derivative if that is being taken."""
    is_infinite = found.is_singular(f) & is_differentiated(eqx.filter(A, eqx.is_inexact_array))
    return combined(found.check(f), first_failure((is_infinite, Status.infinite_slope)))
