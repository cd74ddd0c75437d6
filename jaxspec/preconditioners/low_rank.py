"""Nyström's preconditioner, which needs nothing of an operator but its products."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.rescaled import Rescaled
from jaxspec.preconditioners.congruence import unless_cancelled, whitened_trace
from jaxspec.preconditioners.diagonal import gentle_scaling, jacobi
from jaxspec.preconditioners.optional import Factor, optional


def nystrom(operator: AbstractOperator, key: Array) -> Preconditioner | None:
    """P = AQ (QᴴAQ)⁻¹ QᴴA + τ (I − QQᴴ), for a randomized basis Q of the leading eigenvectors.

    The first term is Nyström's approximation, from two wide products. What it leaves of A is a
    Schur complement on the complement of Q, whose mean eigenvalue is τ. Unless a few eigenvalues
    dominate tr A², the work is skipped and the result is Jacobi scaling.

    Args:
        operator: a positive definite operator.
        key: draws the basis.

    Returns:
        The preconditioner. Under 32 rows it is that of `jacobi`, which may be None.

    Example:
        >>> A = js.operators.Diagonal([1, 4])
        >>> print(f"{js.operators.nystrom(A, key).logdet:.3f}")
        1.386
    """
    if _rank(operator.shape[0]) < 4:
        return jacobi(operator)
    wanted, diagonal, *inputs = _survey(operator, key)
    return optional(wanted, diagonal, _factor, diagonal, *inputs)


def _rank(size: int) -> int:
    """At most an eighth of the columns, and 64 MiB of them in float32."""
    return min(size // 8, 512, 2**24 // max(size, 1))


@eqx.filter_jit
def _survey(A: AbstractOperator, key: Array) -> tuple[Array, Array, AbstractOperator, Array, Array]:
    """Whether the factor is worth building, by tr A and tr A² from four samples, and its inputs."""
    sample_key, sketch_key = jax.random.split(key)
    samples = jax.random.normal(sample_key, (A.shape[0], 4), A.dtype)
    staged, diagonal = A.staged(), A.diagonal()
    if diagonal is None:
        diagonal = jnp.full(len(samples), jnp.max(abs(staged.matmat(samples))))
    image = Rescaled(staged, gentle_scaling(diagonal)).matmat(samples)
    trace = jnp.mean(jnp.sum((samples.conj() * image).real, axis=0))
    square_trace = jnp.mean(jnp.sum(abs(image) ** 2, axis=0))
    return trace**2 < 2 * _rank(len(samples)) * square_trace, diagonal, staged, samples, sketch_key


def _factor(diagonal: Array, A: AbstractOperator, samples: Array, key: Array) -> Factor:
    """W = τ^−½ (I + (√τ Q − AQ L⁻ᴴ) L⁻¹ Qᴴ) with LLᴴ = QᴴAQ, after a scaling."""
    scaling = gentle_scaling(diagonal)
    scaled = Rescaled(A, scaling)
    basis = jnp.linalg.qr(jnp.hstack([_sketch(scaled, _rank(len(samples)), key), samples]))[0]
    image = scaled.matmat(basis)
    root = cholesky(matmul(basis.T.conj(), image))
    # The last column is a random direction, so its pivot samples the Schur complement.
    bulk, inverse = root[-1, -1].real, lower_inverse(root)
    left = matmul(bulk * basis - matmul(image, inverse.T.conj()), inverse)
    factor = LowRankUpdate(left, basis, Diagonal(scaling / bulk))
    return Factor(factor, scaling / bulk, factor.correction())


def cholesky(matrix: Array) -> Array:
    """L with LLᴴ = matrix, from its lower triangle. It is NaN if there is none."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def lower_inverse(root: Array) -> Array:
    """L⁻¹ for a lower triangular L: multiplying a tall block by it is faster than solving."""
    return solve_triangular(root, np.eye(len(root), dtype=root.dtype), lower=True)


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


class LowRankUpdate(AbstractOperator):
    """(I + left rightᴴ) V."""

    left: Array
    right: Array
    inner: AbstractOperator

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.left), len(self.left))

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    def matmat(self, block: Array) -> Array:
        block = self.inner.matmat(block)
        return block + matmul(self.left, adjoint_matmul(self.right, block))

    def rmatmat(self, block: Array) -> Array:
        return self.inner.rmatmat(block + matmul(self.right, adjoint_matmul(self.left, block)))

    def correction(self) -> Array:
        """log |det (I + left rightᴴ)|, of the factors as they were rounded."""
        core = matmul(self.right.T.conj(), self.left)
        triangles = jax.lax.linalg.lu(np.eye(len(core), dtype=core.dtype) + core)[0]
        return jnp.sum(jnp.log(abs(jnp.diagonal(triangles))))


@whitened_trace.register
def _(W: LowRankUpdate, A: AbstractOperator) -> Array | None:
    """tr C + Re tr (2L + R LᴴL)ᴴ C R for C = V A Vᴴ, from one wide product."""
    if (whole := whitened_trace(W.inner, A)) is None:
        return None
    paired = 2 * W.left + matmul(W.right, adjoint_matmul(W.left, W.left))
    image = A.matmat(W.inner.rmatmat(W.right))
    rest = jnp.sum(W.inner.rmatmat(paired).conj() * image).real
    return unless_cancelled(whole + rest, whole, A.shape[0])
