"""Which plans can answer each question, and the cheapest of them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax import Array

from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.base import Places
from jaxspec.methods.exact import plans
from jaxspec.methods.exact.cost import Plan, Work, seconds
from jaxspec.operators import AbstractOperator


class Choice(NamedTuple):
    """A plan with its costs for one question."""

    plan: Plan
    seconds: float
    bytes: float


class Question(NamedTuple):
    """The plans that can answer, and what is then asked of them."""

    plans: Callable[[AbstractOperator], Iterable[Plan]]
    columns: int = 0
    """How many vectors f(A) is applied to."""
    diagonal: bool = False

    def cheapest(self, operator: AbstractOperator, memory: float) -> Choice:
        """The quickest plan that fits in `memory` bytes, or else the smallest."""

        def costed(plan: Plan) -> Choice:
            more = (
                min(self.columns, operator.shape[0]) * plan.column + self.diagonal * plan.diagonal
            )
            time = seconds(plan.work.plus(Work(more)), operator)
            return Choice(plan, time, plan.work.numbers * operator.dtype.itemsize)

        choices = map(costed, self.plans(operator))
        return min(choices, key=lambda choice: (max(choice.bytes, memory), choice.seconds))


EIGENVALUES = Question(plans.spectra)
MEASURE = Question(lambda operator: [plans.dense_eigenbasis(operator)])
SINGULAR_VALUES = Question(lambda operator: [plans.array_for_svd(operator)])


def trace(f: SpectralFunction) -> Question:
    """tr f(A)."""
    return EIGENVALUES if f.congruence is None else Question(plans.factorizations)


def product(f: SpectralFunction, block: Array) -> Question:
    """f(A) V."""
    return Question(_with_vectors(f), columns=block.shape[1])


def entries(f: SpectralFunction, places: Places) -> Question:
    """Entries of f(A). Whether they lie in the pattern is a matter of values, so assume not."""
    return Question(_with_vectors(f), len(places[0]) if places else 0, diagonal=not places)


def _with_vectors(f: SpectralFunction) -> Callable[[AbstractOperator], Iterable[Plan]]:
    return plans.factorizations if f.congruence is Congruence.SANDWICH else plans.diagonalizations
