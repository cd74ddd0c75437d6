"""Products that are Hermitian by construction: W A Wᴴ and Xᴴ diag(w) X."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec.arrays import floating
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.operators.convert import as_operator
from jaxspec.operators.diagonal import Diagonal


class Sandwich(AbstractOperator):
    """W A Wᴴ, for any W and a Hermitian A.

    Args:
        W: a matrix or an operator of shape (m, n).
        A: one of shape (n, n).

    Example:
        >>> js.operators.Sandwich([[1, 2]], jnp.eye(2)).to_dense().tolist()
        [[5.0]]
    """

    outer: AbstractOperator
    inner: AbstractOperator

    def __init__(self, W: Any, A: Any) -> None:
        self.outer, self.inner = as_operator(W), as_operator(A)
        if self.inner.shape != (self.outer.shape[1],) * 2:
            raise ValueError(
                f"W A Wᴴ with W of shape {self.outer.shape} needs A of shape "
                f"{(self.outer.shape[1],) * 2}, not {self.inner.shape}."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return (self.outer.shape[0], self.outer.shape[0])

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.outer.dtype, self.inner.dtype)

    def matmat(self, block: Array) -> Array:
        return self._around(self.inner.matmat, block)

    def rmatmat(self, block: Array) -> Array:
        return self._around(self.inner.rmatmat, block)

    def _around(self, product: Callable[[Array], Array], block: Array) -> Array:
        image = product(self._between(self.outer.rmatmat(block)))
        return self.outer.matmat(self._between(image))

    def to_sparse(self) -> Any:
        return (self.outer @ self.inner @ self.outer.H).to_sparse()

    def bounds(self) -> Interval:
        return self.inner.bounds().times(semidefinite(self.real_dtype))

    def colors(self, count: int) -> Array | None:
        return self.inner.colors(count) if self.shape == self.inner.shape else None

    def symmetrized(self) -> Sandwich:
        return Sandwich(self.outer, self.inner.symmetrized())


class Gram(AbstractOperator):
    """Xᴴ diag(weights) X, for any matrix X and real weights, one for each of its rows.

    Args:
        X: a matrix or an operator.
        weights: all 1 by default.

    Example:
        >>> js.operators.Gram([[1], [2]], weights=[3, 1]).to_dense().tolist()
        [[7.0]]
    """

    factor: AbstractOperator
    weights: Array | None

    def __init__(self, X: Any, weights: ArrayLike | None = None) -> None:
        self.factor = as_operator(X)
        self.weights = None if weights is None else floating(weights)
        if self.weights is None:
            return
        if self.weights.shape != self.factor.shape[:1] or jnp.iscomplexobj(self.weights):
            raise ValueError(
                f"Gram needs one real weight for each of X's {self.factor.shape[0]} rows, not "
                f"{self.weights.dtype} weights of shape {self.weights.shape}."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return (self.factor.shape[1], self.factor.shape[1])

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.factor.dtype, 1.0 if self.weights is None else self.weights)

    def matmat(self, block: Array) -> Array:
        image = self.factor.matmat(block)
        image = image if self.weights is None else self.weights[:, None] * image
        return self.factor.rmatmat(self._between(image))

    rmatmat = matmat

    def to_sparse(self) -> Any:
        rows = self.factor if self.weights is None else Diagonal(self.weights) @ self.factor
        return (self.factor.H @ rows).to_sparse()

    def diagonal(self) -> Array | None:
        ones = jnp.ones(self.factor.shape[0], self.real_dtype)
        return self.factor.column_squares(ones if self.weights is None else self.weights)

    def bounds(self) -> Interval:
        unweighted = semidefinite(self.real_dtype)
        if self.weights is None:
            return unweighted
        return unweighted.times(Interval(self.weights.min(initial=0), self.weights.max(initial=0)))

    def symmetrized(self) -> Gram:
        return self


def semidefinite(dtype: np.dtype) -> Interval:
    """The bounds of a matrix that is only known to be positive semidefinite."""
    return Interval(jnp.zeros((), dtype), jnp.asarray(jnp.inf, dtype))
