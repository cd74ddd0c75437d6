"""The Cholesky factorization of an array."""

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.methods.exact.cholesky import AbstractStorage, Cholesky, Elimination


class Full(AbstractStorage):
    """Every entry, as a square array."""

    def adjoint(self, values: Array) -> Array:
        return values.T.conj()

    def diagonal(self, values: Array) -> Array:
        return jnp.diagonal(values)

    def scaled(self, values: Array, scaling: Array) -> Array:
        return scaling[:, None] * values * scaling[None, :]

    def multiply(self, values: Array, block: Array) -> Array:
        return matmul(values, block)

    def eliminate(self, values: Array, probes: Array) -> Elimination:
        # Aᴴ is A, and is already in LAPACK's column order.
        lower = lax.linalg.cholesky(self.adjoint(values), symmetrize_input=False)
        whitened = forward(lower, probes)
        return Elimination(lower, jnp.diagonal(lower).real, adjoint_matmul(whitened, whitened))

    def substitute(self, factor: Array, block: Array) -> Array:
        return backward(factor, forward(factor, block))

    def invert(self, factor: Array) -> Array:
        return self.substitute(factor, jnp.eye(len(factor), dtype=factor.dtype))

    def entries(self, cholesky: Cholesky, rows: Array, cols: Array) -> Array:
        return cholesky.inverse()[rows, cols]


def forward(lower: Array, block: Array) -> Array:
    """L⁻¹ X."""
    return lax.linalg.triangular_solve(lower.astype(block.dtype), block, left_side=True, lower=True)


def backward(lower: Array, block: Array) -> Array:
    """L⁻ᴴ X."""
    return lax.linalg.triangular_solve(
        lower.astype(block.dtype),
        block,
        left_side=True,
        lower=True,
        transpose_a=True,
        conjugate_a=True,
    )
