"""The circulant preconditioner of a Toeplitz matrix."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.operators.base import Preconditioner
from jaxspec.operators.toeplitz import Toeplitz
from jaxspec.preconditioners.diagonal import log_product


@jax.jit
def circulant(column: Array) -> Preconditioner:
    """W = C^−½, for the circulant C nearest to Toeplitz(column) in Frobenius norm (T. Chan, 1988).

    It suits correlations that reach further than the blocks of `banded`.

    Args:
        column: the first column of the Toeplitz matrix.

    Returns:
        The preconditioner.

    Example:
        >>> print(f"{js.operators.circulant(jnp.array([2.0, 1.0])).logdet:.3f}")
        1.099
    """
    fraction = jnp.arange(len(column), dtype=column.real.dtype) / len(column)
    wrapped = (1 - fraction) * column + fraction * jnp.roll(column[::-1], 1).conj()
    spectrum = abs(jnp.fft.fft(wrapped).real)
    spectrum = jnp.maximum(spectrum, jnp.finfo(spectrum.dtype).eps * spectrum.max())
    spectrum = jnp.where(spectrum > 0, spectrum, 1)
    # A circulant is Toeplitz, so it gets a fast transform length whatever the factors of n.
    root = jnp.fft.ifft(jax.lax.rsqrt(spectrum))
    root = root if jnp.iscomplexobj(column) else root.real
    return Preconditioner(Toeplitz(root), log_product(spectrum))
