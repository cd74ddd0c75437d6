"""A diagonal matrix plus one of low rank, by the determinant lemma and Woodbury's identity."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.methods.exact.factorization import AbstractFactorization, RoundOff, hermitian_solve
from jaxspec.methods.status import Status, combined, first_failure


class LowRank(AbstractFactorization):
    """A = D + U W Uᴴ for real diagonal D and W, through the small matrix C = I + W UᴴD⁻¹U."""

    diagonal: Array
    columns: Array
    weights: Array
    capacitance: Array
    round_off: RoundOff
    status: Any

    def __init__(self, shift: Array, columns: Array, weights: Array) -> None:
        """`shift` is a scalar or a vector."""
        diagonal = jnp.broadcast_to(shift.real, len(columns))
        if shift.ndim:
            diagonal, columns, weights = _raised(diagonal, columns, weights.real)
        self.diagonal, self.columns, self.weights = diagonal, columns, weights.real
        gram = adjoint_matmul(columns, columns / diagonal[:, None])
        self.capacitance = jnp.eye(len(gram), dtype=gram.dtype) + self.weights[:, None] * gram

        # D^-½ A D^-½ has the eigenvalues of C, which is not Hermitian, and otherwise 1.
        gram, real = lax.stop_gradient((gram, self.weights))
        squares, vectors = jnp.linalg.eigh(gram)
        root = vectors * jnp.sqrt(abs(squares))[None, :]
        values = 1 + jnp.linalg.eigvalsh(adjoint_matmul(root, real[:, None] * root))
        movement = jnp.finfo(gram.dtype).eps * (1 + jnp.max(abs(real) * jnp.diagonal(gram).real))
        self.round_off = RoundOff(jnp.sum(movement / values), movement / jnp.minimum(values[0], 1))
        is_finite = jnp.stack([jnp.isfinite(x).all() for x in (shift, columns, weights)]).all()
        failure = first_failure(
            (~is_finite, Status.not_finite),
            (jnp.any(shift.imag != 0) | jnp.any(weights.imag != 0), Status.not_hermitian),
            (jnp.any(diagonal <= 0) | (values[0] <= 0), Status.not_positive),
        )
        size = len(diagonal) + jnp.sum(abs(jnp.log(values)))
        self.status = combined(failure, self.round_off.status(size))

    def logdet(self) -> Array:
        return jnp.sum(jnp.log(self.diagonal)) + jnp.linalg.slogdet(self.capacitance)[1]

    def solve(self, block: Array) -> Array:
        fixed = lax.stop_gradient(self)
        left, right = fixed._correction()

        def woodbury(block: Array) -> Array:
            return block / fixed.diagonal[:, None] - matmul(left, matmul(right, block))

        def refined(block: Array) -> Array:
            """The two terms cancel along U, and one step of refinement restores those digits."""
            first = woodbury(block)
            return first + woodbury(block - fixed._product(first))

        return hermitian_solve(self._product, block, refined)

    def inverse_diagonal(self) -> Array:
        left, right = self._correction()
        return 1 / self.diagonal - jnp.sum(left * right.T, axis=1).real

    def inverse_entries(self, rows: Array, cols: Array) -> Array:
        left, right = self._correction()
        own = jnp.where(rows == cols, 1 / self.diagonal[rows], 0)
        return own - jnp.sum(left[rows] * right.T[cols], axis=1)

    def _product(self, block: Array) -> Array:
        inner = self.weights[:, None] * adjoint_matmul(self.columns, block)
        return self.diagonal[:, None] * block + matmul(self.columns, inner)

    def _correction(self) -> tuple[Array, Array]:
        """The two factors of D⁻¹ − A⁻¹ = D⁻¹U · C⁻¹W UᴴD⁻¹."""
        left = self.columns / self.diagonal[:, None]
        return left, jnp.linalg.solve(self.capacitance, self.weights[:, None] * left.T.conj())


def _raised(diagonal: Array, columns: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The same matrix with the k least entries of D raised to the next, and k more columns.

    If A is definite and U has k columns, no more than k entries of D are zero or negative.
    """
    lowest, places = lax.top_k(-lax.stop_gradient(diagonal), len(weights) + 1)
    rises, places = lowest[:-1] - lowest[-1], places[:-1]
    units = (jnp.arange(len(diagonal))[:, None] == places[None, :]).astype(columns.dtype)
    return diagonal.at[places].add(rises), jnp.hstack([columns, units]), jnp.append(weights, -rises)
