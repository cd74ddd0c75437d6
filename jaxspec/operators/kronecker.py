"""Kronecker products, multiplied one factor at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec import operators
from jaxspec.operators.algebra import Product
from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner
from jaxspec.operators.dense import Dense
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.preconditioners import log_product
from jaxspec.operators.spot_check import if_hermitian

# Factors up to this size are diagonalized for the preconditioner.
_DIAGONALIZED = 2048


class Kronecker(AbstractOperator):
    """A ⊗ B ⊗ …, as `numpy.kron` orders it: the last factor's index runs fastest."""

    factors: tuple[AbstractOperator, ...]

    def __init__(self, *factors: Any) -> None:
        if not factors:
            raise ValueError("Kronecker needs at least one factor: Kronecker(A, B).")
        self.factors = tuple(map(operators.as_operator, factors))

    @property
    def shape(self) -> tuple[int, int]:
        return (math.prod(self._sizes(0)), math.prod(self._sizes(1)))

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(*(factor.dtype for factor in self.factors))

    @property
    def is_dense(self) -> bool:
        return False

    @property
    def gradient_columns(self) -> int:
        # Each factor already sees a wide block.
        return 1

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

    def preconditioner(self, key: Array, shift: Array | None = None) -> Preconditioner | None:
        """W = (Λ + shift)^−½ Qᴴ from the factors' eigenvectors: exact for a scalar shift."""
        if not self._square() or max(self._sizes(0)) > _DIAGONALIZED:
            return super().preconditioner(key, shift)
        pairs = [jnp.linalg.eigh(factor.to_dense()) for factor in self.factors]
        spectrum = functools.reduce(jnp.kron, (values for values, _ in pairs))
        spectrum = abs(spectrum + (0 if shift is None else jnp.mean(shift.real)))
        spectrum = jnp.maximum(spectrum, jnp.finfo(spectrum.dtype).eps * spectrum.max())
        spectrum = jnp.where(spectrum > 0, spectrum, 1)
        bases = [vectors.T.conj() for _, vectors in pairs]
        # Rounding leaves each basis slightly off unitary, and its determinant counts n/size times.
        volume = sum(len(spectrum) / len(basis) * _log_volume(basis) for basis in bases)
        factor = Product(Diagonal(jax.lax.rsqrt(spectrum)), Kronecker(*map(Dense, bases)))
        return Preconditioner(factor, log_product(spectrum) - volume)

    def scaled(self, factor: Array) -> Kronecker:
        return Kronecker(self.factors[0].scaled(factor), *self.factors[1:])

    def _sizes(self, axis: int) -> tuple[int, ...]:
        return tuple(factor.shape[axis] for factor in self.factors)

    def _square(self) -> bool:
        return self._sizes(0) == self._sizes(1)


def _kron(vectors: Sequence[Array | None]) -> Array | None:
    known = [vector for vector in vectors if vector is not None]
    return functools.reduce(jnp.kron, known) if len(known) == len(vectors) else None


def _log_volume(basis: Array) -> Array:
    """log det QᴴQ for a nearly unitary Q, to first order."""
    return jnp.sum(jnp.sum((basis * basis.conj()).real, axis=1) - 1)
