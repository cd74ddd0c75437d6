"""Nyström's preconditioner, which needs nothing of an operator but its products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.rescaled import Rescaled
from jaxspec.preconditioners.diagonal import jacobi, scalings
from jaxspec.preconditioners.optional import switched


def nystrom(operator: AbstractOperator, key: Array) -> Preconditioner | None:
    """P = AQ (QᴴAQ)⁻¹ QᴴA + τ (I − QQᴴ), for a randomized basis Q of the leading eigenvectors.

    The first term is Nyström's approximation, from two wide products. What it leaves of A is a
    Schur complement on the complement of Q, whose mean eigenvalue is τ. Unless a few eigenvalues
    dominate tr A², the work is skipped at run time and the result is Jacobi scaling.
    """
    size = operator.shape[0]
    rank = min(size // 8, 512, 2**24 // max(size, 1))
    if rank < 4:
        return jacobi(operator)
    sample_key, sketch_key = jax.random.split(key)
    samples = jax.random.normal(sample_key, (size, 4), operator.dtype)
    staged, diagonal = operator.staged(), operator.diagonal()
    if diagonal is None:
        diagonal = jnp.full(size, jnp.max(abs(staged.matmat(samples))))
    scaling, gentle = scalings(diagonal)
    scaled = Rescaled(staged, gentle)

    def build() -> tuple[AbstractOperator, Array]:
        return _deflation(scaled, jnp.hstack([_sketch(scaled, rank, sketch_key), samples]))

    image = scaled.matmat(samples)
    trace = jnp.mean(jnp.sum((samples.conj() * image).real, axis=0))
    square_trace = jnp.mean(jnp.sum(abs(image) ** 2, axis=0))
    return switched(trace**2 < 2 * rank * square_trace, build, gentle, scaling)


def lower_inverse(root: Array) -> Array:
    """L⁻¹ for a lower triangular L: multiplying a tall block by it is faster than solving."""
    return solve_triangular(root, jnp.eye(len(root), dtype=root.dtype), lower=True)


def _sketch(operator: AbstractOperator, rank: int, key: Array) -> Array:
    """(A − s) Ω for an orthonormal Ω. The least Ritz value s stands in for an unknown shift."""
    size = operator.shape[0]
    order_key, sign_key = jax.random.split(key)
    groups = jax.random.permutation(order_key, size) % rank
    signs = jax.random.rademacher(sign_key, (size, 1), operator.real_dtype)
    test = jnp.where(groups[:, None] == jnp.arange(rank)[None, :], signs, 0)
    test = (test / jnp.linalg.norm(test, axis=0, keepdims=True)).astype(operator.dtype)
    image = operator.matmat(test)
    return image - jnp.linalg.eigvalsh(matmul(test.T, image))[0] * test


def _deflation(operator: AbstractOperator, sketch: Array) -> tuple[AbstractOperator, Array]:
    """W = τ^−½ (I + (√τ Q − AQ L⁻ᴴ) L⁻¹ Qᴴ) with LLᴴ = QᴴAQ, and log |det W|."""
    basis = jnp.linalg.qr(sketch)[0]
    image = operator.matmat(basis)
    root = jnp.linalg.cholesky(matmul(basis.T.conj(), image))
    # The last column is a random direction, so its pivot samples the Schur complement.
    bulk = root[-1, -1].real
    inverse = lower_inverse(root)
    update = LowRankUpdate(matmul(bulk * basis - matmul(image, inverse.T.conj()), inverse), basis)
    factor = 1 / bulk
    return update * factor, update.logdet() + len(basis) * jnp.log(factor)


class LowRankUpdate(AbstractOperator):
    """I + left rightᴴ."""

    left: Array
    right: Array

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.left), len(self.left))

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    def matmat(self, block: Array) -> Array:
        return block + matmul(self.left, adjoint_matmul(self.right, block))

    def rmatmat(self, block: Array) -> Array:
        return LowRankUpdate(self.right, self.left).matmat(block)

    def logdet(self) -> Array:
        """log |det|, of the factors as they were rounded."""
        core = matmul(self.right.T.conj(), self.left)
        return jnp.linalg.slogdet(jnp.eye(len(core), dtype=core.dtype) + core)[1]
