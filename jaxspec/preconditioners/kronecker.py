"""The preconditioner of a Kronecker product, from the eigenvectors of its factors."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.operators.algebra import Product
from jaxspec.operators.base import Preconditioner
from jaxspec.operators.dense import Dense
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.kronecker import Kronecker
from jaxspec.preconditioners.diagonal import log_product


@eqx.filter_jit
def diagonalized(A: Kronecker, shift: Array | None) -> Preconditioner:
    """W = (Λ + shift)^−½ Qᴴ, for square factors: exact for a scalar shift."""
    pairs = [jnp.linalg.eigh(factor.to_dense()) for factor in A.factors]
    spectrum = functools.reduce(jnp.kron, (values for values, _ in pairs))
    spectrum = abs(spectrum + (0 if shift is None else jnp.mean(shift.real)))
    spectrum = jnp.maximum(spectrum, jnp.finfo(spectrum.dtype).eps * spectrum.max())
    spectrum = jnp.where(spectrum > 0, spectrum, 1)
    bases = [vectors.T.conj() for _, vectors in pairs]
    # Rounding leaves each basis slightly off unitary, and its determinant counts n/size times.
    volume = sum(len(spectrum) / len(basis) * _log_volume(basis) for basis in bases)
    factor = Product(Diagonal(jax.lax.rsqrt(spectrum)), Kronecker(*map(Dense, bases)))
    return Preconditioner(factor, log_product(spectrum) - volume)


def _log_volume(basis: Array) -> Array:
    """log det QᴴQ for a nearly unitary Q, to first order."""
    return jnp.sum(jnp.sum((basis * basis.conj()).real, axis=1) - 1)
