"""Stationary matrices on a grid of up to three dimensions, multiplied by FFT."""

import math
from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array

from jaxspec.operators.base import AbstractOperator, Interval, require_size


class Convolution(AbstractOperator):
    """The multilevel Toeplitz matrix a_ij = entry(i − j), for points i and j of a grid.

    `entry` maps a vector of integer offsets to a real scalar, and is even. The rows run through a
    grid of shape `sizes` with the last axis fastest. A product costs O(n log n).

    Args:
        entry: the function of the offset.
        sizes: the number of points along each axis.

    Example:
        >>> A = js.operators.Convolution(lambda offset: 0.5 ** abs(offset).sum(), (2, 2))
        >>> print((A @ jnp.ones(4)).round(2))
        [2.25 2.25 2.25 2.25]
    """

    spectrum: Array
    sizes: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, entry: Callable[[Array], Array], sizes: tuple[int, ...]) -> None:
        if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
            raise ValueError(f"Convolution takes a grid with one to three axes, not {sizes}.")
        require_size(math.prod(sizes))
        self.sizes = tuple(sizes)
        wrapped = [
            (jnp.arange(period) + period // 2) % period - period // 2 for period in self._torus
        ]
        offsets = jnp.stack(jnp.meshgrid(*wrapped, indexing="ij"), axis=-1)
        table = jax.vmap(entry)(offsets.reshape(-1, len(sizes))).reshape(self._torus)
        self.spectrum = jnp.fft.rfftn(table).real

    @property
    def shape(self) -> tuple[int, int]:
        return (math.prod(self.sizes), math.prod(self.sizes))

    @property
    def dtype(self) -> np.dtype:
        return self.spectrum.dtype

    def matmat(self, block: Array) -> Array:
        if jnp.iscomplexobj(block):
            return self.matmat(block.real) + 1j * self.matmat(block.imag)
        axes = range(1, len(self.sizes) + 1)
        transform = jnp.fft.rfftn(block.T.reshape(block.shape[1], *self.sizes), self._torus, axes)
        image = jnp.fft.irfftn(self.spectrum[None] * transform, self._torus, axes)
        return image[(..., *map(slice, self.sizes))].reshape(block.shape[::-1]).T

    rmatmat = matmat

    def bounds(self) -> Interval:
        # Cauchy's interlacing theorem, for a part of the circulant on the torus.
        return Interval(self.spectrum.min(), self.spectrum.max())

    def symmetrized(self) -> Convolution:
        return self

    @property
    def _torus(self) -> tuple[int, ...]:
        return tuple(2 * cast(int, scipy.fft.next_fast_len(n, real=True)) for n in self.sizes)
