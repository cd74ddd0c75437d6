"""Preconditioners that need nothing of an operator but its diagonal and its products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.operators.algebra import Wrapper
from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner
from jaxspec.operators.diagonal import Diagonal, Rescaled
from jaxspec.operators.sandwich import Sandwich


def jacobi(operator: AbstractOperator) -> Preconditioner | None:
    """W = |diag A|^−½, with 1 in place of a zero."""
    diagonal = operator.diagonal()
    if diagonal is None:
        return None
    size = _nonzero(abs(diagonal))
    return Preconditioner(Diagonal(jax.lax.rsqrt(size)), log_product(size))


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


def scalings(diagonal: Array) -> tuple[Array, Array]:
    """Jacobi's scaling, and one that keeps a shift flat unless the diagonal varies widely."""
    size = _nonzero(abs(diagonal))
    gentle = jnp.where(size.max() / 100 > size.min(), size, size.max())
    return jax.lax.rsqrt(size), jax.lax.rsqrt(gentle)


def switched(
    wanted: Array,
    build: Callable[[], tuple[AbstractOperator, Array]],
    scaling: Array,
    fallback: Array,
) -> Preconditioner:
    """W = M diag(scaling) if that is `wanted` and proves finite, and otherwise diag(fallback).

    `build` gives M and log |det M|, and runs only if they are wanted.
    """

    def skip() -> tuple[AbstractOperator, Array]:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(build))

    operator, logdet = jax.lax.cond(wanted, build, skip)
    active = wanted & jnp.isfinite(logdet)
    operator = jax.tree.map(lambda leaf: jnp.where(active, leaf, 0), operator)
    scaling = jnp.where(active, scaling, fallback)
    logdet = jnp.where(active, logdet, 0) + log_product(scaling)
    return Preconditioner(_ScaledSwitch(_Switch(operator, active), scaling), -2 * logdet)


def log_product(values: Array) -> Array:
    """Σ log values. Centering keeps the round-off from growing with their common scale."""
    logs = jnp.log(values)
    center = jnp.sum(logs) / max(logs.size, 1)
    return logs.size * center + jnp.sum(logs - center)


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
    return update.scaled(factor), update.logdet() + len(basis) * jnp.log(factor)


def _nonzero(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)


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


class _Switch(Wrapper):
    """A constant operator if `active`, and otherwise an identity that costs nothing."""

    active: Array

    def matmat(self, block: Array) -> Array:
        return self._if_active(jax.lax.stop_gradient(self.operator).matmat, block)

    def rmatmat(self, block: Array) -> Array:
        return self._if_active(jax.lax.stop_gradient(self.operator).rmatmat, block)

    def _if_active(self, product: Callable[[Array], Array], block: Array) -> Array:
        block = block.astype(jnp.result_type(self.dtype, block))
        return jax.lax.cond(self.active, lambda: product(block), lambda: block)


class _ScaledSwitch(Wrapper):
    """A diagonal scaling followed by a switch."""

    operator: _Switch
    scaling: Array

    def matmat(self, block: Array) -> Array:
        return self.operator.matmat(self.scaling[:, None] * block)

    def rmatmat(self, block: Array) -> Array:
        return self.scaling[:, None] * self.operator.rmatmat(block)

    def sandwich(self, inner: AbstractOperator) -> AbstractOperator:
        return _SwitchedSandwich(self.operator, Rescaled(inner, self.scaling))


class _SwitchedSandwich(Sandwich):
    """Knows what `inner` knows while the switch is off. NaN says "unknown" at run time."""

    outer: _Switch

    def diagonal(self) -> Array | None:
        return self._unless_active(self.inner.diagonal)

    def squares(self, weights: Array) -> Array | None:
        return self._unless_active(lambda: self.inner.squares(weights))

    def bounds(self) -> Interval:
        # With the switch on, all that could be proved is a sign, at the cost of a pass over A.
        unknown = jnp.asarray(jnp.inf, self.real_dtype)
        return Interval(-unknown, unknown).intersect(self._unless_active(self.inner.bounds))

    def symmetrized(self) -> _SwitchedSandwich:
        return _SwitchedSandwich(self.outer, self.inner.symmetrized())

    def _unless_active(self, known: Callable[[], Any]) -> Any:
        def unknown() -> Any:
            return jax.tree.map(
                lambda x: jnp.full_like(x, jnp.nan), jax.eval_shape(lambda: known())
            )

        # Without the checkpoints, a gradient would store the residuals of the branch not taken,
        # and whole on every device.
        taken = jax.checkpoint(lambda: known())
        return jax.checkpoint(lambda: jax.lax.cond(self.outer.active, unknown, taken))()
