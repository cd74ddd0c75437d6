"""Matrices that are constant along each diagonal, multiplied by FFT."""

from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array
from jax.typing import ArrayLike

from jaxspec.arrays import floating
from jaxspec.operators.algebra import with_real_derivative
from jaxspec.operators.base import AbstractOperator, Interval


class Toeplitz(AbstractOperator):
    """The Hermitian matrix with a_ij = column[i − j] for i ≥ j. A product costs O(n log n).

    Args:
        column: the first column.

    Example:
        >>> js.operators.Toeplitz([2, -1]).to_dense().tolist()
        [[2.0, -1.0], [-1.0, 2.0]]
    """

    column: Array

    def __init__(self, column: ArrayLike) -> None:
        self.column = floating(column)
        if self.column.ndim != 1 or not self.column.size:
            raise ValueError(
                f"Toeplitz takes its first column, a nonempty vector, not shape "
                f"{self.column.shape}. For a grid of more dimensions, use Kronecker."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.column), len(self.column))

    @property
    def dtype(self) -> np.dtype:
        return self.column.dtype

    def matmat(self, block: Array) -> Array:
        return self.staged().matmat(block)

    def rmatmat(self, block: Array) -> Array:
        return self.staged().rmatmat(block)

    def to_dense(self) -> Array:
        return self.entries_at(self.positions()[:, None], self.positions()[None, :])

    def diagonal(self) -> Array:
        return jnp.full_like(self.column, self.column[0])

    def entries_at(self, rows: Array, cols: Array) -> Array:
        entries = self.column[abs(rows - cols)]
        return jnp.where(rows < cols, entries.conj(), entries)

    def radii(self) -> Array:
        left = jnp.cumsum(abs(self.column.at[0].set(0)))
        return left + left[::-1]

    def squares(self, weights: Array) -> Array:
        entries = self.column.at[0].set(0)
        scale = jax.lax.stop_gradient(jnp.max(abs(entries)))
        entries, weights = entries / jnp.where(scale > 0, scale, 1), scale * weights
        return jnp.sum(weights * (Toeplitz((entries * entries.conj()).real) @ weights))

    def bounds(self) -> Interval:
        # Cauchy's interlacing theorem, for a corner of the circulant.
        spectrum = self.staged().spectrum.real
        return Interval(spectrum.min(), spectrum.max())

    def positions(self) -> Array:
        # The barrier keeps XLA from sorting these, very slowly, while it compiles.
        return jax.lax.optimization_barrier(jnp.arange(len(self.column)))

    def staged(self) -> CirculantCorner:
        size = len(self.column)
        length = 2 * cast(int, scipy.fft.next_fast_len(size, real=True))
        gap = jnp.zeros(length - 2 * size + 1, self.dtype)
        wrapped = jnp.concatenate([self.column, gap, self.column[:0:-1].conj()])
        if jnp.iscomplexobj(wrapped):
            return CirculantCorner(jnp.fft.fft(wrapped), size)
        return CirculantCorner(jnp.fft.rfft(wrapped).real, size)

    def symmetrized(self) -> Toeplitz:
        return Toeplitz(self.column.at[0].set(with_real_derivative(self.column[0])))


class CirculantCorner(AbstractOperator):
    """The leading `size` rows and columns of a circulant of even order, given its eigenvalues.

    A real `spectrum` is the half that `rfft` keeps, of a real symmetric circulant.
    """

    spectrum: Array
    size: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.size, self.size)

    @property
    def dtype(self) -> np.dtype:
        return self.spectrum.dtype

    def matmat(self, block: Array) -> Array:
        spectrum = self.spectrum[None, :]
        if jnp.iscomplexobj(spectrum):
            return jnp.fft.ifft(spectrum * jnp.fft.fft(block.T, spectrum.size))[:, : self.size].T
        if jnp.iscomplexobj(block):
            return self.matmat(block.real) + 1j * self.matmat(block.imag)
        transform = jnp.fft.rfft(block.T, 2 * spectrum.size - 2)
        return jnp.fft.irfft(spectrum * transform)[:, : self.size].T

    def rmatmat(self, block: Array) -> Array:
        return CirculantCorner(self.spectrum.conj(), self.size).matmat(block)

    def symmetrized(self) -> AbstractOperator:
        return super().symmetrized() if jnp.iscomplexobj(self.spectrum) else self
