"""What any sparse matrix knows from its nonzeros, wherever they are stored."""

import abc
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sparse.coloring import structural_colors
from jaxspec.operators.sparse.pattern import Pattern


class AbstractSparse(AbstractOperator):
    """Differentiable nonzeros on a static pattern."""

    values: Array
    pattern: Pattern = eqx.field(static=True)

    @abc.abstractmethod
    def with_values(self, data: ArrayLike) -> AbstractSparse:
        """The same pattern with other nonzeros."""

    @abc.abstractmethod
    def plus(self, other: AbstractOperator) -> AbstractSparse | None:
        """The sum as one sparse matrix, if `other` is stored in the same way."""

    @abc.abstractmethod
    def _at_ends(self, vector: Array) -> tuple[Array, Array]:
        """x_i and x_j for each nonzero a_ij."""

    @abc.abstractmethod
    def _row_sums(self, terms: Array) -> Array:
        """The sum over each row, of one term for each nonzero."""

    @abc.abstractmethod
    def _off_diagonal(self) -> Array:
        """The nonzeros, with 0 for those on the diagonal."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def radii(self) -> Array:
        return self._row_sums(abs(self._off_diagonal()))

    def squares(self, weights: Array) -> Array:
        entries, (left, right) = self._off_diagonal(), self._at_ends(weights)
        return jnp.sum(((left * entries) * (entries.conj() * right)).real)

    def colors(self, count: int) -> Array | None:
        if not self.shape[0] == self.shape[1] > 0:
            return None
        return jnp.asarray(structural_colors(self.pattern, count))

    def rescaled(self, scaling: Array) -> Self:
        """D A D for D = diag(scaling)."""
        left, right = self._at_ends(scaling)
        return self._holding(left * self.values * right)

    def _holding(self, values: Array) -> Self:
        return eqx.tree_at(lambda matrix: matrix.values, self, values)
