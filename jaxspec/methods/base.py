"""The questions that a verb may put to a method."""

import abc
from collections.abc import Callable
from typing import Any, NoReturn, Self

import equinox as eqx
from jax import Array

from jaxspec import functions
from jaxspec.functions import SpectralFunction
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.measure import AbstractMeasure
from jaxspec.methods.status import combined
from jaxspec.methods.tolerance import Tolerance
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sandwich import Gram

type Key = Array | None
type Answer = tuple[Array, Any]
"""An array and its `Status`. The verb acts on the status."""
type Places = tuple[Array, Array] | None
"""Vectors of rows and of columns, each from 0 to n − 1, or `None` for the diagonal."""


class AbstractMethod(eqx.Module):
    """A way to answer questions about f(A).

    A is square and not empty, and a block has A's dtype, with columns that are zero or of about
    unit size. Each question is called eagerly or under any transformation, so a method compiles
    its own answer and gives it derivatives. A method that needs a key says so if it gets `None`.
    """

    @abc.abstractmethod
    def trace(
        self, f: SpectralFunction, A: AbstractOperator, key: Key, tolerance: Tolerance | None = None
    ) -> Estimate:
        """tr f(A), with f taken `below` the upper bound that the estimate reports."""

    def singular_sum(
        self, f: SpectralFunction, X: AbstractOperator, smoothing: Array, key: Key
    ) -> Estimate:
        """Σ f(σ² + smoothing) over the singular values of a matrix that is not wide."""
        return self.trace(f, Gram(X).shift(smoothing), key)

    def product(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        """f(A) V, refused unless each column is within `rtol`, or 1%, of its own size."""
        self._cannot("f(A)v")

    def forms(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        """vᴴ f(A) v for each column, to the accuracy of `product`."""
        self._cannot("vᴴf(A)v")

    def solve(
        self, A: AbstractOperator, block: Array, key: Key, rtol: Array | None, throw: bool
    ) -> Answer:
        """A⁻¹ V. With `throw`, a solve that fails inside a derivative raises."""
        self._cannot("solves")

    def inverse_forms(self, A: AbstractOperator, block: Array, key: Key) -> Answer:
        """vᴴ A⁻¹ v for each column."""
        self._cannot("solves")

    def gaussian(self, A: AbstractOperator, block: Array, key: Key) -> tuple[Array, Array, Any]:
        """log det A, the `inverse_forms`, and a status. A method may share work between them."""
        logdet = self.trace(functions.log, A, key)
        forms, status = self.inverse_forms(A, block, key)
        return logdet.value, forms, combined(logdet.status, status)

    def entries(
        self, f: SpectralFunction, A: AbstractOperator, places: Places, key: Key
    ) -> Estimate:
        """Entries of f(A), whose error bars will not be read. The diagonal is real."""
        return self.estimate_entries(f, A, places, key, None)

    def estimate_entries(
        self,
        f: SpectralFunction,
        A: AbstractOperator,
        places: Places,
        key: Key,
        tolerance: Tolerance | None,
    ) -> Estimate:
        """The same, with an error bar that holds for each."""
        self._cannot("entries of f(A)")

    def log_diagonal_exp(self, A: AbstractOperator, key: Key) -> Answer:
        """log exp(A)_ii."""
        self._cannot("entries of f(A)")

    def enclosure(self, A: AbstractOperator, key: Key) -> Answer:
        """A lower and an upper bound on the spectrum, as a vector."""
        self._cannot("bounds")

    def measures(
        self,
        f: SpectralFunction | None,
        A: AbstractOperator,
        observables: tuple[AbstractOperator | None, ...],
        key: Key,
    ) -> tuple[AbstractMeasure, ...]:
        """A spectral measure that resolves f for each observable, where `None` is the identity."""
        self._cannot("a spectrum, which stores moments up to one degree")

    def prepare(self, f: Callable[[Array], Array], A: Any, *, key: Key = None) -> Self:
        """This method with any set-up done for f and A, so that a loop pays for it once."""
        return self

    def _cannot(self, what: str) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} estimates only traces, not {what}. Leave `method` out, or pass "
            "Chebyshev() or Exact()."
        )
