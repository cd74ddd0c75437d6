"""A spectral penalty on a matrix that is known at a few entries, without forming the matrix.

The objective is ½ Σ_ij w_ij (x_ij + a_i + b_j − y_ij)² + tr f(XᵀX) + ½ ridge (‖a‖² + ‖b‖²), for X
of limited rank and a concave f. With X = L Vᵀ and V its right singular vectors, the tangent of f
bounds the penalty by Σ_k f′(σ_k²) ‖L_k‖² plus a constant. Minimizing that bound is a small ridge
regression for each row. Rows and columns take turns, and no turn raises the objective.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.operators import Sparse
from jaxspec.operators.sparse.product import Packed, pack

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


class Rows(NamedTuple):
    """The weights w and the products w ⊙ y, by row."""

    weights: Packed
    targets: Packed


type Observations = tuple[Rows, Rows]
"""Those of the matrix and of its transpose."""


class _Regressions(NamedTuple):
    """(Fᵀ diag(w_i) F + diag(ridges)) x_i = Fᵀ diag(w_i) (y_i − b) for each row i, part solved."""

    solution: Array
    residual: Array
    direction: Array
    size: Array
    """The squared norm of each residual, after Jacobi scaling."""


def observe(matrix: Sparse, weights: np.ndarray) -> Observations:
    """The stored entries of a real `matrix`, with one weight ≥ 0 for each."""
    transposed, order = matrix.pattern.transposed
    vectors = weights, weights * np.asarray(matrix.values)
    return (
        Rows(*(_pack(matrix.pattern, vector) for vector in vectors)),
        Rows(*(_pack(transposed, vector[order]) for vector in vectors)),
    )


def start(matrix: Sparse, rank: int, size: float, generator: np.random.Generator) -> Factors:
    """Random right singular vectors, whose singular values `size` set the first weights."""
    rows, columns = matrix.shape
    right = generator.normal(size=(columns, rank)) / columns**0.5
    parts = np.zeros((rows, rank)), np.full(rank, size), right, np.zeros(rows), np.zeros(columns)
    return Factors._make(jax.device_put(part.astype(matrix.dtype)) for part in parts)


def sweep(f: SpectralFunction, ridge: float, seen: Observations, factors: Factors) -> Factors:
    """Refit the rows and then the columns."""
    for rows in seen:
        factors = _refit(f, ridge, rows, factors).T
    return factors


# The sparse kernels are compiled apart from what surrounds them. In one program, XLA compiles each
# use anew, and recomputes a block for every gather from it, which is several times slower.
_pack = jax.jit(pack, static_argnums=0)
_times = jax.jit(Packed.matmat)
_masked = jax.jit(Packed.masked)


def _refit(f: SpectralFunction, ridge: float, rows: Rows, factors: Factors) -> Factors:
    """A few steps of conjugate gradients for every row at once, and new singular vectors."""
    guess, features, squares, offset_features, ridges = _design(f, ridge, factors)

    def gram_times(block: Array) -> Array:
        return _times(_masked(rows.weights, block, features), features)

    sums = _times(rows.targets, features), _times(rows.weights, offset_features), gram_times(guess)
    state, diagonal = _begin(guess, ridges, _times(rows.weights, squares), *sums)
    for _ in range(_CONJUGATE_GRADIENT_STEPS):
        state = _advance(state, gram_times(state.direction), ridges, diagonal)
    return _rotate(state.solution, factors)


@jax.jit
def _design(f: SpectralFunction, ridge: float, factors: Factors) -> tuple[Array, ...]:
    """The unknowns x_i = (L_i, a_i), the features F = (V, 1), F², diag(b) F and the ridges."""
    left, singular_values, right, row_offsets, column_offsets = factors
    guess = jnp.column_stack([left * singular_values[None, :], row_offsets])
    features = jnp.column_stack([right, jnp.ones_like(column_offsets)])
    ridges = jnp.append(2 * f.derivative(singular_values**2), ridge)[None, :]
    return guess, features, features**2, column_offsets[:, None] * features, ridges


@jax.jit
def _begin(
    guess: Array, ridges: Array, squares: Array, targets: Array, offsets: Array, fitted: Array
) -> tuple[_Regressions, Array]:
    residual, diagonal = targets - offsets - fitted - ridges * guess, squares + ridges
    direction = residual / diagonal
    return _Regressions(guess, residual, direction, _inner(residual, direction)), diagonal


@jax.jit
def _advance(state: _Regressions, image: Array, ridges: Array, diagonal: Array) -> _Regressions:
    image += ridges * state.direction
    length = _ratio(state.size, _inner(state.direction, image))
    residual = state.residual - length * image
    size = _inner(residual, residual / diagonal)
    direction = residual / diagonal + _ratio(size, state.size) * state.direction
    return _Regressions(state.solution + length * state.direction, residual, direction, size)


@jax.jit
def _rotate(solution: Array, factors: Factors) -> Factors:
    """L Vᵀ as a singular value decomposition."""
    basis, triangle = _cholesky_qr(solution[:, :-1])
    inner_left, singular_values, inner_right = jnp.linalg.svd(triangle)
    left, right = matmul(basis, inner_left), matmul(factors.right, inner_right.T)
    return Factors(left, singular_values, right, solution[:, -1], factors.column_offsets)


def _cholesky_qr(block: Array) -> tuple[Array, Array]:
    """Q R = `block`, by matrix products. Where the block lacks rank, Q has short columns.

    The columns are nearly orthogonal already, so scaling them makes their Gram matrix benign.
    """
    identity, epsilon = jnp.eye(block.shape[1], dtype=block.dtype), jnp.finfo(block.dtype).eps
    norms = jnp.linalg.norm(block, axis=0, keepdims=True)
    block = _ratio(block, norms)
    gram = matmul(block.T, block) + 16 * len(identity) * epsilon * identity
    triangle = jnp.linalg.cholesky(gram, upper=True)
    return matmul(block, jnp.linalg.inv(triangle)), triangle * norms


def _inner(first: Array, second: Array) -> Array:
    return jnp.sum(first * second, axis=1, keepdims=True)


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom > 0, top / bottom, 0)
