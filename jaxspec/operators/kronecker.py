"""Kronecker products, multiplied one factor at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.operators.convert import as_operator
from jaxspec.operators.spot_check import if_hermitian


class Kronecker(AbstractOperator):
    """A ⊗ B ⊗ …, as `numpy.kron` orders it: the last factor's index runs fastest.

    Args:
        *factors: matrices or operators of any shapes.

    Example:
        >>> js.operators.Kronecker(jnp.eye(2), [[1, 2]]).to_dense().tolist()
        [[1.0, 2.0, 0.0, 0.0], [0.0, 0.0, 1.0, 2.0]]
    """

    factors: tuple[AbstractOperator, ...]

    def __init__(self, *factors: Any) -> None:
        if not factors:
            raise ValueError("Kronecker needs at least one factor: Kronecker(A, B).")
        self.factors = tuple(map(as_operator, factors))

    @property
    def shape(self) -> tuple[int, int]:
        return (math.prod(self._sizes(0)), math.prod(self._sizes(1)))

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(*(factor.dtype for factor in self.factors))

    @property
    def is_dense(self) -> bool:
        return False

    def matmat(self, block: Array) -> Array:
        tensor = block.reshape(*self._sizes(1), block.shape[1])
        for axis, factor in enumerate(self.factors):
            tensor = jnp.moveaxis(tensor, axis, 0)
            rest = tensor.shape[1:]
            image = factor.matmat(tensor.reshape(factor.shape[1], math.prod(rest)))
            tensor = jnp.moveaxis(image.reshape(factor.shape[0], *rest), 0, axis)
        return tensor.reshape(self.shape[0], block.shape[1])

    def rmatmat(self, block: Array) -> Array:
        return Kronecker(*(factor.H for factor in self.factors)).matmat(block)

    def diagonal(self) -> Array | None:
        return _kron([factor.diagonal() for factor in self.factors]) if self._square() else None

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        places = jnp.unravel_index(rows, self._sizes(0)), jnp.unravel_index(cols, self._sizes(1))
        parts = [f.entries_at(i, j) for f, i, j in zip(self.factors, *places, strict=True)]
        known = [part for part in parts if part is not None]
        return functools.reduce(jnp.multiply, known) if len(known) == len(parts) else None

    def bounds(self) -> Interval:
        if not self._square():
            return super().bounds()
        # The product can be Hermitian when its factors are not, as when two are skew.
        each = [if_hermitian(factor, factor.bounds()) for factor in self.factors]
        return functools.reduce(Interval.times, each)

    def _sizes(self, axis: int) -> tuple[int, ...]:
        return tuple(factor.shape[axis] for factor in self.factors)

    def _square(self) -> bool:
        return self._sizes(0) == self._sizes(1)


def _kron(vectors: Sequence[Array | None]) -> Array | None:
    known = [vector for vector in vectors if vector is not None]
    return functools.reduce(jnp.kron, known) if len(known) == len(vectors) else None
