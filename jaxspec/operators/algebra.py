"""Operators made of other operators, and the knowledge that survives each construction."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner
from jaxspec.operators.dense import Dense
from jaxspec.operators.spot_check import if_hermitian


class Wrapper(AbstractOperator):
    """An operator with the shape and the pattern of the one that it holds."""

    operator: AbstractOperator

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def dtype(self) -> np.dtype:
        return self.operator.dtype

    def matmat(self, block: Array) -> Array:
        return self.operator.matmat(block)

    def rmatmat(self, block: Array) -> Array:
        return self.operator.rmatmat(block)

    def positions(self) -> Array | None:
        return self.operator.positions()

    def colors(self, count: int) -> Array | None:
        return self.operator.colors(count)

    def fitted_colors(self, count: int) -> Array | None:
        return self.operator.fitted_colors(count)


class Shifted(Wrapper):
    """A + diag(amount), for a scalar or a vector.

    Example:
        >>> A = js.operators.Dense([[1.0, 2.0], [3.0, 4.0]])
        >>> A.shift(1).to_dense().tolist()
        [[2.0, 2.0], [3.0, 5.0]]
    """

    amount: Array

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.operator.dtype, self.amount)

    def matmat(self, block: Array) -> Array:
        return self.operator.matmat(block) + self.amount.reshape(-1, 1) * block

    def rmatmat(self, block: Array) -> Array:
        return self.operator.rmatmat(block) + self.amount.reshape(-1, 1).conj() * block

    def to_sparse(self) -> Any:
        sparse = self.operator.to_sparse()
        return sparse and sparse.plus_diagonal(self.amount)

    def to_dense(self) -> Array:
        return self.operator.to_dense() + jnp.diag(jnp.broadcast_to(self.amount, self.shape[:1]))

    def diagonal(self) -> Array | None:
        diagonal = self.operator.diagonal()
        return None if diagonal is None else diagonal + self.amount

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        entries = self.operator.entries_at(rows, cols)
        amount = self.amount[rows] if self.amount.ndim else self.amount
        return None if entries is None else entries + jnp.where(rows == cols, amount, 0)

    def radii(self) -> Array | None:
        return self.operator.radii()

    def squares(self, weights: Array) -> Array | None:
        return self.operator.squares(weights)

    def bounds(self) -> Interval:
        weyl = self.operator.bounds().plus(Interval(self.amount.real.min(), self.amount.real.max()))
        return weyl.intersect(super().bounds()) if self.amount.ndim else weyl

    def preconditioner(self, key: Array, shift: Array | None = None) -> Preconditioner | None:
        return self.operator.preconditioner(
            key, self.amount if shift is None else self.amount + shift
        )

    def symmetrized(self) -> Shifted:
        return Shifted(self.operator.symmetrized(), with_real_derivative(self.amount))


def with_real_derivative(x: Array) -> Array:
    """x itself, so that the checks still see an imaginary part, with the derivative of Re x."""
    return x.real + jax.lax.stop_gradient(x - x.real) if jnp.iscomplexobj(x) else x


class Scaled(Wrapper):
    """factor · A, for a scalar.

    Example:
        >>> A = js.operators.Dense([[1.0, 2.0], [3.0, 4.0]])
        >>> (2 * A).to_dense().tolist()
        [[2.0, 4.0], [6.0, 8.0]]
    """

    factor: Array

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.operator.dtype, self.factor)

    def matmat(self, block: Array) -> Array:
        return self.factor * self.operator.matmat(block)

    def rmatmat(self, block: Array) -> Array:
        return self.factor.conj() * self.operator.rmatmat(block)

    def to_sparse(self) -> Any:
        sparse = self.operator.to_sparse()
        return sparse and sparse * self.factor

    def to_dense(self) -> Array:
        return self.factor * self.operator.to_dense()

    def diagonal(self) -> Array | None:
        diagonal = self.operator.diagonal()
        return None if diagonal is None else self.factor * diagonal

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        entries = self.operator.entries_at(rows, cols)
        return None if entries is None else self.factor * entries

    def radii(self) -> Array | None:
        radii = self.operator.radii()
        return None if radii is None else abs(self.factor) * radii

    def squares(self, weights: Array) -> Array | None:
        return self.operator.squares(abs(self.factor) * weights)

    def bounds(self) -> Interval:
        if jnp.iscomplexobj(self.factor):
            return super().bounds()
        return self.operator.bounds().times(Interval(self.factor, self.factor))

    def symmetrized(self) -> AbstractOperator:
        if jnp.iscomplexobj(self.factor):
            return super().symmetrized()
        return Scaled(self.operator.symmetrized(), self.factor)


class Annotated(Wrapper):
    """Knows all that the operator it holds knows."""

    def to_sparse(self) -> Any:
        return self.operator.to_sparse()

    def to_dense(self) -> Array:
        return self.operator.to_dense()

    def diagonal(self) -> Array | None:
        return self.operator.diagonal()

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        return self.operator.entries_at(rows, cols)

    def radii(self) -> Array | None:
        return self.operator.radii()

    def squares(self, weights: Array) -> Array | None:
        return self.operator.squares(weights)

    def column_squares(self, weights: Array) -> Array | None:
        return self.operator.column_squares(weights)

    def bounds(self) -> Interval:
        return self.operator.bounds()

    def preconditioner(self, key: Array, shift: Array | None = None) -> Preconditioner | None:
        return self.operator.preconditioner(key, shift)

    def symmetrized(self) -> AbstractOperator:
        return self.operator.symmetrized()


class Bounded(Annotated):
    """An operator with a claim about its spectrum.

    Example:
        >>> A = js.operators.Matvec(jnp.flip, jnp.zeros(2)).with_bounds(-1, 1)
        >>> float(A.bounds().upper), A.proves_bounds
        (1.0, False)
    """

    claim: Interval

    @property
    def proves_bounds(self) -> bool:
        return False

    def bounds(self) -> Interval:
        return self.operator.bounds().intersect(self.claim)


class Symmetrized(Wrapper):
    """A Hermitian operator that multiplies as A and differentiates as (A + Aᴴ)/2.

    Example:
        >>> corner = lambda A: js.operators.Symmetrized(js.as_operator(A)).to_dense()[0, 1]
        >>> jax.grad(corner)(jnp.eye(2)).tolist()
        [[0.0, 0.5], [0.5, 0.0]]
    """

    def matmat(self, block: Array) -> Array:
        return _hermitian_product(self.operator, block)

    rmatmat = matmat

    def to_sparse(self) -> Any:
        sparse = self.operator.to_sparse()
        return sparse and (sparse + sparse.H) / 2

    def to_dense(self) -> Array:
        return Dense(self.operator.to_dense()).symmetrized().matrix

    def diagonal(self) -> Array | None:
        diagonal = self.operator.diagonal()
        return None if diagonal is None else diagonal.real

    def squares(self, weights: Array) -> Array | None:
        return self.operator.squares(weights)

    def staged(self) -> AbstractOperator:
        return self.operator.staged().symmetrized()

    def symmetrized(self) -> Symmetrized:
        return self


@eqx.filter_custom_jvp
def _hermitian_product(operator: AbstractOperator, block: Array) -> Array:
    return operator.matmat(block)


@_hermitian_product.def_jvp
def _hermitian_product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return eqx.filter_jvp(lambda a, x: a.hermitian_matmat(x), primals, tangents)


class _Pair(AbstractOperator):
    left: AbstractOperator
    right: AbstractOperator

    @property
    def shape(self) -> tuple[int, int]:
        return (self.left.shape[0], self.right.shape[1])

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.left.dtype, self.right.dtype)


class Sum(_Pair):
    """left + right.

    Example:
        >>> A = js.operators.Dense([[1.0, 2.0], [3.0, 4.0]])
        >>> (A + A.T).to_dense().tolist()
        [[2.0, 5.0], [5.0, 8.0]]
    """

    def matmat(self, block: Array) -> Array:
        return self.left.matmat(block) + self.right.matmat(block)

    def rmatmat(self, block: Array) -> Array:
        return self.left.rmatmat(block) + self.right.rmatmat(block)

    def to_sparse(self) -> Any:
        left, right = self.left.to_sparse(), self.right.to_sparse()
        return left and right and left + right

    def diagonal(self) -> Array | None:
        left, right = self.left.diagonal(), self.right.diagonal()
        return None if left is None or right is None else left + right

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        left, right = self.left.entries_at(rows, cols), self.right.entries_at(rows, cols)
        return None if left is None or right is None else left + right

    def positions(self) -> Array | None:
        return None if self.right.positions() is None else self.left.positions()

    def bounds(self) -> Interval:
        # A term's own bounds need it to be Hermitian, and L + Lᴴ is a common way to write a sum.
        return if_hermitian(self.left, self.left.bounds().plus(self.right.bounds()))


class Product(_Pair):
    """left @ right.

    Example:
        >>> A = js.operators.Dense([[1.0, 2.0], [3.0, 4.0]])
        >>> (A @ A).to_dense().tolist()
        [[7.0, 10.0], [15.0, 22.0]]
    """

    def matmat(self, block: Array) -> Array:
        return self.left.matmat(self._between(self.right.matmat(block)))

    def to_sparse(self) -> Any:
        left, right = self.left.to_sparse(), self.right.to_sparse()
        return left and right and left.times(right)

    def rmatmat(self, block: Array) -> Array:
        return self.right.rmatmat(self._between(self.left.rmatmat(block)))
