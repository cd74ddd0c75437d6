"""Preconditioners that need nothing of an operator but its diagonal and its products."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner, matmul
from jaxspec.operators.diagonal import Diagonal, Rescaled
from jaxspec.operators.sandwich import Sandwich

# Gaussian columns that measure the bulk of a spectrum.
_SAMPLES = 8


def jacobi(operator: AbstractOperator) -> Preconditioner | None:
    """W = |diag A|^−½, with 1 in place of a zero."""
    diagonal = operator.diagonal()
    if diagonal is None:
        return None
    size = _nonzero(abs(diagonal))
    return Preconditioner(Diagonal(jax.lax.rsqrt(size)), jnp.sum(jnp.log(size)))


def nystrom(operator: AbstractOperator, key: Array) -> Preconditioner | None:
    """P = AQ (QᴴAQ)⁻¹ QᴴA + τ (I − QQᴴ), for a randomized basis Q of the leading eigenvectors.

    The first term is Nyström's approximation. What it leaves of A is a Schur complement on the
    complement of Q, whose mean eigenvalue is τ. Unless a few eigenvalues dominate tr A², the work
    is skipped at run time and the result is Jacobi scaling.
    """
    size = operator.shape[0]
    rank = min(size // 8, 512, 2**24 // max(size, 1))
    if rank < 2:
        return jacobi(operator)
    sample_key, sketch_key = jax.random.split(key)
    samples = jax.random.normal(sample_key, (size, min(rank, _SAMPLES)), operator.dtype)
    scaling, gentle = _scalings(operator, samples)
    scaled = operator.rescaled(gentle)

    def deflate() -> tuple[LowRankUpdate, Array, Array]:
        return _deflation(
            scaled, jnp.hstack([_sketch(operator, gentle, rank, sketch_key), samples])
        )

    def skip() -> tuple[LowRankUpdate, Array, Array]:
        zeros = jnp.zeros((size, rank + samples.shape[1]), operator.dtype)
        one = jnp.ones((), operator.real_dtype)
        return LowRankUpdate(zeros, zeros, jnp.array(False)), one, one

    image = scaled.matmat(samples)
    trace = jnp.sum((samples.conj() * image).real) / samples.shape[1]
    square_trace = jnp.sum(abs(image) ** 2) / samples.shape[1]
    diagonal = operator.diagonal()
    trace = trace if diagonal is None else jnp.sum(diagonal.real * gentle * gentle)
    update, bulk, logdet = jax.lax.cond(trace**2 < 2 * rank * square_trace, deflate, skip)
    scaling = jnp.where(update.active, gentle * jax.lax.rsqrt(bulk), scaling)
    logdet = jnp.where(update.active, logdet, 0) + jnp.sum(jnp.log(scaling))
    return Preconditioner(Deflation(update, scaling), -2 * logdet)


def _scalings(operator: AbstractOperator, samples: Array) -> tuple[Array, Array]:
    """Jacobi's scaling, and one that keeps a shift flat unless the diagonal varies widely."""
    diagonal = operator.diagonal()
    if diagonal is None:
        diagonal = jnp.full(len(samples), jnp.max(abs(operator.matmat(samples))))
    size = _nonzero(abs(diagonal))
    gentle = jnp.where(size.max() / 100 > size.min(), size, size.max())
    return jax.lax.rsqrt(size), jax.lax.rsqrt(gentle)


def _sketch(operator: AbstractOperator, scaling: Array, rank: int, key: Array) -> Array:
    """(DAD − s) Ω for an orthonormal Ω. The least Ritz value s stands in for an unknown shift."""
    size = len(scaling)
    order_key, sign_key = jax.random.split(key)
    order, rows = jax.random.permutation(order_key, size), jnp.arange(size)
    picked = order[:rank]
    # Columns cost no product, where the operator can look them up.
    entries = operator.entries_at(picked[:, None], rows[None, :])
    if entries is None:
        signs = jax.random.rademacher(sign_key, (size, 1), operator.real_dtype)
        test = jnp.where(order[:, None] % rank == jnp.arange(rank)[None, :], signs, 0)
        test = (test / jnp.linalg.norm(test, axis=0, keepdims=True)).astype(operator.dtype)
        image = operator.rescaled(scaling).matmat(test)
        core = matmul(test.T, image)
    else:
        test = (rows[:, None] == picked[None, :]).astype(operator.dtype)
        image = scaling[:, None] * entries.T.conj() * scaling[None, picked]
        core = image[picked]
    return image - jnp.linalg.eigvalsh(core)[0] * test


def _deflation(operator: AbstractOperator, sketch: Array) -> tuple[LowRankUpdate, Array, Array]:
    """W = I + (√τ Q L⁻¹ − AQ (LLᴴ)⁻¹) Qᴴ with LLᴴ = QᴴAQ, then τ and log |det W|."""
    basis = jnp.linalg.qr(sketch)[0]
    image = operator.matmat(basis)
    identity = jnp.eye(basis.shape[1], dtype=basis.dtype)
    root = jnp.linalg.cholesky(matmul(basis.T.conj(), image))
    # The last columns are random directions, so their pivots sample the Schur complement.
    bulk = jnp.mean(jnp.diagonal(root).real[-2:] ** 2)
    inverse = solve_triangular(root, identity, lower=True)
    left = matmul(jnp.sqrt(bulk) * basis - matmul(image, inverse.T.conj()), inverse)
    # Taken from the factors as rounded, so that it holds however far Q is from orthonormal.
    logdet = jnp.linalg.slogdet(identity + matmul(basis.T.conj(), left))[1]
    active = jnp.isfinite(logdet) & (bulk > 0)
    update = LowRankUpdate(jnp.where(active, left, 0), jnp.where(active, basis, 0), active)
    return update, bulk, logdet


def _nonzero(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)


class LowRankUpdate(AbstractOperator):
    """I + left rightᴴ if `active`, and otherwise an identity that costs nothing."""

    left: Array
    right: Array
    active: Array

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.left), len(self.left))

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    def matmat(self, block: Array) -> Array:
        def update(block: Array) -> Array:
            return block + matmul(self.left, matmul(block.T.conj(), self.right).T.conj())

        block = block.astype(jnp.result_type(self.dtype, block))
        return jax.lax.cond(self.active, update, lambda block: block, block)

    def rmatmat(self, block: Array) -> Array:
        return LowRankUpdate(self.right, self.left, self.active).matmat(block)


class Deflation(AbstractOperator):
    """A diagonal scaling followed by a low-rank update: the factor that `nystrom` gives."""

    update: LowRankUpdate
    scaling: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.update.shape

    @property
    def dtype(self) -> np.dtype:
        return self.update.dtype

    def matmat(self, block: Array) -> Array:
        return self.update.matmat(self.scaling[:, None] * block)

    def rmatmat(self, block: Array) -> Array:
        return self.scaling[:, None] * self.update.rmatmat(block)

    def sandwich(self, inner: AbstractOperator) -> AbstractOperator:
        return _Deflated(self.update, Rescaled(inner, self.scaling))


class _Deflated(Sandwich):
    """Knows what `inner` knows while the update is off. NaN says "unknown" at run time."""

    outer: LowRankUpdate

    def diagonal(self) -> Array | None:
        return self._unless_active(self.inner.diagonal())

    def squares(self, weights: Array) -> Array | None:
        return self._unless_active(self.inner.squares(weights))

    def bounds(self) -> Interval:
        ends = zip(super().bounds(), self.inner.bounds(), strict=True)
        return Interval(*(jnp.where(self.outer.active, on, off) for on, off in ends))

    def _unless_active(self, known: Array | None) -> Array | None:
        return None if known is None else jnp.where(self.outer.active, jnp.nan, known)
