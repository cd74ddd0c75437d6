"""A spectral penalty on a matrix that is known at a few entries, without forming the matrix.

The objective is ½ Σ_ij w_ij (x_ij + a_i + b_j − y_ij)² + tr f(XᵀX) + ½ ridge (‖a‖² + ‖b‖²), for X of
limited rank and a concave f. With X = L Vᵀ and V its right singular vectors, the tangent of f bounds
the penalty by Σ_k f′(σ_k²) ‖L_k‖² plus a constant. Minimizing that bound is a small ridge regression
for each row. Rows and columns take turns, and no turn raises the objective.
"""

from __future__ import annotations

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxspec.functions import SpectralFunction
from jaxspec.operators import Sparse
from jaxspec.operators.base import matmul
from jaxspec.operators.sparse.product import Packed

# Each regression starts from the last solution, and is nearly diagonal in the singular vectors.
_CONJUGATE_GRADIENT_STEPS = 2


class Factors(NamedTuple):
    """The matrix U diag(σ) Vᵀ + a 1ᵀ + 1 bᵀ, where U and V have orthonormal columns."""

    left: Array
    singular_values: Array
    right: Array
    row_offsets: Array
    column_offsets: Array

    @property
    def T(self) -> Factors:
        return Factors(
            self.right, self.singular_values, self.left, self.column_offsets, self.row_offsets
        )

    def entries_at(self, rows: ArrayLike, columns: ArrayLike) -> Array:
        """The entries at two vectors of indices. Factors held by NumPy give a NumPy array."""
        terms = self.left[rows] * self.singular_values[None, :] * self.right[columns]
        return terms.sum(axis=1) + self.row_offsets[rows] + self.column_offsets[columns]


class Observations(NamedTuple):
    """The weights w and the products w ⊙ y, each packed along with its transpose."""

    weights: Packed
    targets: Packed

    @property
    def T(self) -> Observations:
        assert self.weights.adjoint is not None and self.targets.adjoint is not None
        return Observations(self.weights.adjoint, self.targets.adjoint)


@eqx.filter_jit
def observe(matrix: Sparse, weights: ArrayLike) -> Observations:
    """The stored entries of a real `matrix`, with one weight ≥ 0 for each."""
    weighted = matrix.with_values(weights * matrix.values)
    return Observations(matrix.with_values(weights).staged(), weighted.staged())


@eqx.filter_jit
def start(seen: Observations, rank: int, size: ArrayLike, key: Array) -> Factors:
    """Random right singular vectors, whose singular values `size` set the first weights."""
    (rows, columns), dtype = seen.weights.shape, seen.weights.dtype
    right = _cholesky_qr(jax.random.normal(key, (columns, rank), dtype))[0]
    offsets = jnp.zeros(rows, dtype), jnp.zeros(columns, dtype)
    return Factors(jnp.zeros((rows, rank), dtype), jnp.full(rank, size, dtype), right, *offsets)


@eqx.filter_jit
def sweep(f: SpectralFunction, ridge: ArrayLike, seen: Observations, factors: Factors) -> Factors:
    """Refit the rows and then the columns."""
    return _refit_rows(f, ridge, seen.T, _refit_rows(f, ridge, seen, factors).T).T


def _refit_rows(
    f: SpectralFunction, ridge: ArrayLike, seen: Observations, factors: Factors
) -> Factors:
    left, singular_values, right, row_offsets, column_offsets = factors
    features = jnp.column_stack([right, jnp.ones_like(column_offsets)])
    ridges = jnp.append(2 * f.derivative(singular_values**2), ridge)[None, :]
    explained = seen.weights.matmat(column_offsets[:, None] * features)
    solution = _regress(
        seen.weights,
        features,
        ridges,
        seen.targets.matmat(features) - explained,
        jnp.column_stack([left * singular_values[None, :], row_offsets]),
    )
    basis, triangle = _cholesky_qr(solution[:, :-1])
    inner_left, singular_values, inner_right = jnp.linalg.svd(triangle)
    left, right = matmul(basis, inner_left), matmul(right, inner_right.T)
    return Factors(left, singular_values, right, solution[:, -1], column_offsets)


def _cholesky_qr(block: Array) -> tuple[Array, Array]:
    """Q R = `block`, by matrix products. Where the block lacks rank, Q has short columns.

    The columns are nearly orthogonal already, so scaling them makes their Gram matrix benign.
    """
    identity, epsilon = jnp.eye(block.shape[1], dtype=block.dtype), jnp.finfo(block.dtype).eps
    norms = jnp.linalg.norm(block, axis=0, keepdims=True)
    block = jnp.where(norms > 0, block / norms, 0)
    gram = matmul(block.T, block) + 16 * len(identity) * epsilon * identity
    triangle = jnp.linalg.cholesky(gram, upper=True)
    return matmul(block, jnp.linalg.inv(triangle)), triangle * norms


def _regress(weights: Packed, features: Array, ridges: Array, sums: Array, guess: Array) -> Array:
    """Improve each row x of `guess` toward (Fᵀ diag(w_i) F + diag(ridges)) x = that row of `sums`.

    Every row runs its own conjugate gradients, with Jacobi scaling.
    """
    diagonal = weights.matmat(features**2) + ridges

    def normal(block: Array) -> Array:
        return weights.masked_matmat(block, features, features) + ridges * block

    def inner(first: Array, second: Array) -> Array:
        return jnp.sum(first * second, axis=1, keepdims=True)

    def ratio(top: Array, bottom: Array) -> Array:
        return jnp.where(bottom > 0, top / bottom, 0)

    def step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, previous = state
        size = inner(residual, residual / diagonal)
        direction = residual / diagonal + ratio(size, previous) * direction
        image = normal(direction)
        length = ratio(size, inner(direction, image))
        return solution + length * direction, residual - length * image, direction, size

    zeros = jnp.zeros_like(guess)
    state = (guess, sums - normal(guess), zeros, zeros[:, :1])
    return lax.fori_loop(0, _CONJUGATE_GRADIENT_STEPS, step, state)[0]
