"""Any function of a Hermitian matrix, from its eigenvalues."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.checks import SLACK, domain_status, touches_infinite_slope
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact import calculus
from jaxspec.methods.exact.calculus import Eigh, kron
from jaxspec.methods.exact.factorization import (
    AbstractFactorization,
    Product,
    RoundOff,
    entries_by_columns,
    hermitian_solve,
    hermitian_status,
)
from jaxspec.methods.status import combined
from jaxspec.operators import AbstractOperator, Interval


class AbstractEigenvalues(eqx.Module):
    """The eigenvalues of a checked matrix, in any order."""

    values: Array
    """The eigenvalues, as constants."""
    movement: Array
    """How far round-off may have moved each one."""
    status: Any

    @abc.abstractmethod
    def trace(self, f: SpectralFunction) -> Array:
        """tr f(A), differentiable in A and in the parameters of f."""

    def hull(self) -> Interval:
        """The least and the greatest."""
        return Interval(self.values.min(), self.values.max())

    def check(self, f: SpectralFunction) -> Any:
        """The status of f(A)."""
        return combined(self.status, domain_status(constant(f), self.hull(), self._rounding()))

    def is_singular(self, f: SpectralFunction) -> Array:
        """Whether f′ is infinite within round-off of an eigenvalue."""
        return touches_infinite_slope(constant(f), self.hull(), SLACK * self._rounding())

    def estimate(self, f: SpectralFunction, weights: Array | float = 1.0) -> Estimate:
        """tr f(A), with the round-off of a sum in which the eigenvalues have these weights."""
        hull = self.hull()
        errors, sizes = self.errors(f.below(hull.upper))
        known = {"floor": jnp.sum(weights * errors), "magnitude": jnp.sum(weights * sizes)}
        value, status = self.trace(f.below(hull.upper)), self.check(f)
        return Estimate.of("exact", value, status, hull, singular=self.is_singular(f), **known)

    def errors(self, f: SpectralFunction) -> tuple[Array, Array]:
        """The round-off in f at each eigenvalue, and the size of f near it, since f may cross 0."""
        inside = _Inside(constant(f), jnp.zeros((), self.values.dtype))
        points = self.values, self.values + self.movement, 0.99 * self.values, self.values / jnp.e
        heights, moved, near, far = inside(jnp.stack(points))
        # An f that oscillates is at full size 1% away, which says nothing of its size here.
        near = jnp.fmin(abs(near), 0.01 * abs(far))
        sizes = jnp.fmax(abs(heights), jnp.where(jnp.isfinite(near), near, 0))
        return abs(moved - heights) + _epsilon(heights) * abs(heights), sizes

    def _rounding(self) -> Array:
        """The error of the least eigenvalue, relative to the largest."""
        tiny = jnp.finfo(self.values.dtype).tiny
        size = jnp.maximum(abs(self.values).max(), tiny)
        return jnp.maximum(self.movement[self.values.argmin()] / (2 * size), tiny)


class AbstractDiagonalization(AbstractEigenvalues):
    """Eigenvalues with their eigenvectors."""

    @abc.abstractmethod
    def product(self, f: SpectralFunction, block: Array) -> Array:
        """f(A) X."""

    @abc.abstractmethod
    def entries(self, product: Product, rows: Array, cols: Array) -> Array:
        """The entries of the f(A) that `product` multiplies by, at two vectors of indices."""

    @abc.abstractmethod
    def coordinates(self, block: Array) -> Array:
        """QᴴX, for the eigenvectors Q."""

    @abc.abstractmethod
    def by_row(self, weights: Array) -> Array:
        """The diagonal of Q diag(weights) Qᴴ."""

    def matrix(self) -> Array | None:
        """A as an array, if it was formed."""
        return None

    @property
    def leak(self) -> float:
        """The error in an entry of an eigenvector."""
        return 2 * _epsilon(self.values)

    def product_errors(self, f: SpectralFunction, block: Array) -> tuple[Array, Array]:
        """The relative errors of f(A)v and of vᴴf(A)v, for each column.

        A leak into the eigenvector where f is largest can swamp a result far below that.
        """
        errors, sizes = self.errors(f)
        errors, sizes = (x[:, None] / _units(sizes.max()) for x in (errors, sizes))
        parts = abs(self.coordinates(lax.stop_gradient(block)))
        norm = functools.partial(jnp.linalg.norm, axis=0)
        leak = self.leak * norm(parts) * sizes.max()
        images, forms = norm(sizes * parts), jnp.sum(sizes * parts**2, axis=0)
        form_errors = jnp.sum(errors * parts**2, axis=0)
        form_errors += self.leak * norm(parts) * (2 * images + leak)
        return ratio(norm(errors * parts) + leak, images), ratio(form_errors, forms)

    def entry_errors(self, f: SpectralFunction, rows: Array, cols: Array) -> tuple[Array, Array]:
        """The errors of entries of f(A), and the size √(|f|(A)_ii |f|(A)_jj) that bounds each."""
        errors, sizes = self.errors(f)
        leak = self.leak * jnp.sqrt(sizes.max())
        errors, sizes = (jnp.sqrt(self.by_row(x)) for x in (errors, sizes))
        floor = errors[rows] * errors[cols] + leak * (sizes[rows] + sizes[cols] + leak)
        return floor, sizes[rows] * sizes[cols]


class Entrywise(AbstractDiagonalization):
    """A diagonal matrix."""

    diagonal: Array

    def __init__(self, diagonal: Array) -> None:
        given, self.diagonal = lax.stop_gradient(diagonal), diagonal.real
        self.values, self.movement = given.real, _epsilon(given) * abs(given)
        self.status = hermitian_status((given - given.real) / _units(given), 1)

    def trace(self, f: SpectralFunction) -> Array:
        return jnp.sum(f(self.diagonal))

    def product(self, f: SpectralFunction, block: Array) -> Array:
        return f(self.diagonal)[:, None] * block

    def entries(self, product: Product, rows: Array, cols: Array) -> Array:
        return jnp.where(rows == cols, product(jnp.ones_like(self.values)[:, None])[rows, 0], 0)

    def coordinates(self, block: Array) -> Array:
        return block

    def by_row(self, weights: Array) -> Array:
        return weights

    @property
    def leak(self) -> float:
        return 0.0


class Eigenbasis(AbstractDiagonalization):
    """A₁ ⊗ A₂ ⊗ … + shift · I, from `eigh` of each factor. A dense matrix is the only factor."""

    factors: tuple[Eigh, ...]
    shift: Array

    def __init__(self, matrices: Sequence[Array], shift: Array) -> None:
        dtype = jnp.result_type(*matrices, shift)
        self.factors, statuses = zip(*(_eigh(x.astype(dtype)) for x in matrices), strict=True)
        added = Entrywise(shift[None].astype(dtype))
        self.shift, self.status = added.diagonal[0], combined(*statuses, added.status)
        self.values = kron(factor.values for factor in self.factors) + added.values
        # LAPACK's eigenvalues are off by about 2ε times the largest.
        sizes = [abs(factor.values) for factor in self.factors]
        errors = [jnp.full_like(size, 2 * _epsilon(size) * size.max()) for size in sizes]
        each = (kron([*sizes[:i], errors[i], *sizes[i + 1 :]]) for i in range(len(sizes)))
        self.movement = sum(each, added.movement)

    def trace(self, f: SpectralFunction) -> Array:
        return calculus.trace(_Inside(f, self.shift), self.factors)

    def product(self, f: SpectralFunction, block: Array) -> Array:
        block = block.astype(jnp.result_type(block, self.factors[0].matrix))
        return calculus.product(_Inside(f, self.shift), self.factors, block)

    def entries(self, product: Product, rows: Array, cols: Array) -> Array:
        column = jnp.zeros(self.values.shape, self.factors[0].matrix.dtype)
        if len(self.factors) == 1:
            return product(jnp.diag(column + 1))[rows, cols]
        return entries_by_columns(product, column, rows, cols)

    def coordinates(self, block: Array) -> Array:
        return calculus.rotated(adjoint_matmul, self.factors, block)

    def by_row(self, weights: Array) -> Array:
        squared = calculus.rotated(
            lambda q, x: matmul(abs(q) ** 2, x), self.factors, weights[:, None]
        )
        return squared[:, 0]

    def matrix(self) -> Array | None:
        first, *others = (factor.matrix for factor in self.factors)
        return None if others else first + self.shift * jnp.eye(len(first), dtype=first.dtype)


class SmallerSide(AbstractEigenvalues):
    """scale · UUᴴ + shift · I for a tall U: those of scale · UᴴU + shift · I, and the shift."""

    parts: tuple[AbstractEigenvalues, ...]

    def __init__(self, shift: Array, columns: Array, scales: Array) -> None:
        small = scales[:, None] * adjoint_matmul(columns, columns)
        small += shift * jnp.eye(len(small), dtype=small.dtype)
        rest = Entrywise(jnp.full(len(columns) - len(small), shift, small.dtype))
        self.parts = Eigenbasis([small], jnp.zeros((), small.dtype)), rest
        self.values = jnp.concatenate([part.values for part in self.parts])
        self.movement = jnp.concatenate([part.movement for part in self.parts])
        self.status = combined(*(part.status for part in self.parts))

    def trace(self, f: SpectralFunction) -> Array:
        return self.parts[0].trace(f) + self.parts[1].trace(f)


class Diagonalized(AbstractFactorization):
    """A diagonalization in the place of a Cholesky factor."""

    operator: AbstractOperator
    eigen: AbstractDiagonalization
    round_off: RoundOff
    status: Any

    def __init__(self, operator: AbstractOperator, eigen: AbstractDiagonalization) -> None:
        self.operator, self.eigen = operator.symmetrized(), eigen
        relative = eigen.movement / eigen.values
        # Each of these is a bound already, where `RoundOff` expects a typical size.
        self.round_off = RoundOff(relative.sum() / 2, relative.max() / 8)
        size = jnp.sum(1 + abs(jnp.log(eigen.values / abs(eigen.values).mean())))
        self.status = combined(eigen.check(functions.log), self.round_off.status(size))

    def logdet(self) -> Array:
        return self.eigen.trace(functions.log)

    def solve(self, block: Array) -> Array:
        divide = functools.partial(constant(self.eigen).product, functions.inverse)
        return hermitian_solve(self.operator.matmat, block, divide)

    def inverse_trace(self) -> Array:
        return self.eigen.trace(functions.inverse)

    def inverse_diagonal(self) -> Array:
        rows = jnp.arange(len(self.eigen.values))
        return self.inverse_entries(rows, rows).real

    def inverse_entries(self, rows: Array, cols: Array) -> Array:
        return self.eigen.entries(self.solve, rows, cols)


def ratio(errors: Array, sizes: Array) -> Array:
    """Relative errors, as constants. They are huge where only the size underflows."""
    return lax.stop_gradient(errors / jnp.maximum(sizes, jnp.finfo(sizes.dtype).tiny))


def _eigh(matrix: Array) -> tuple[Eigh, Any]:
    hermitian = matrix / 2 + matrix.T.conj() / 2
    given, fixed = lax.stop_gradient((matrix, hermitian))
    unit = _units(jnp.max(abs(given)))
    status = hermitian_status((given - fixed) / unit, jnp.sum(abs(given / unit) ** 2))
    return Eigh(hermitian, *jnp.linalg.eigh(fixed, symmetrize_input=False)), status


class _Inside(eqx.Module):
    """x ↦ f(x + shift), with a point that round-off put outside the domain moved to its end."""

    f: SpectralFunction
    shift: Array

    def __call__(self, x: Array) -> Array:
        x, (lower, upper) = x + self.shift, constant(self.f).support(x.dtype)
        fixed = lax.stop_gradient(x)
        return self.f(jnp.clip(fixed, lower, upper) + (x - fixed))


def _epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def _units(x: Array) -> Array:
    return jnp.where(x == 0, 1, abs(x))
