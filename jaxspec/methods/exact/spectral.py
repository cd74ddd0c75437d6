"""The reference: a dense eigendecomposition, with derivatives that hold at repeated eigenvalues."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.checks import domain_status, inspect
from jaxspec.methods.status import combined
from jaxspec.operators import AbstractOperator, Dense, Interval

MAX_ROWS = 20_000


class Decomposition(NamedTuple):
    """A checked Hermitian matrix with its eigenvalues and eigenvectors, which are constants."""

    matrix: Array
    values: Array
    vectors: Array
    hull: Interval
    status: Any

    def trace(self, f: SpectralFunction) -> Array:
        """tr f(A), differentiable in A and in the parameters of f."""
        return _trace(f, self.matrix, self.values, self.vectors)

    def apply(self, f: SpectralFunction) -> Array:
        """f(A), differentiable in A and in the parameters of f."""
        return _function(f, self.matrix, self.values, self.vectors)


def dense(operator: AbstractOperator) -> Array:
    """The operator as an array, if that is small enough to decompose."""
    if operator.shape[0] > MAX_ROWS:
        raise ValueError(
            f"Exact holds the matrix densely, and takes at most {MAX_ROWS:,} rows, not "
            f"{operator.shape[0]:,}. Use the default method, Chebyshev."
        )
    return operator.to_dense()


def decompose(f: SpectralFunction, matrix: Array) -> Decomposition:
    """Check that `matrix` is Hermitian with its spectrum in the domain of f, and decompose it."""
    f = constant(f)
    inspection = inspect(Dense(lax.stop_gradient(matrix)), jax.random.key(0))
    matrix = matrix / 2 + matrix.T.conj() / 2
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    hull = Interval(values[0], values[-1])
    status = combined(inspection.status, domain_status(f, hull, inspection.rounding(hull)))
    return Decomposition(matrix, jnp.clip(values, *f.support(values.dtype)), vectors, hull, status)


def divided_differences(f: SpectralFunction, values: Array) -> Array:
    """(f(λ_i) − f(λ_j)) / (λ_i − λ_j), or the mean slope where that would cancel."""
    heights, slopes = f(values), f.derivative(values)
    run, rise = values[:, None] - values[None, :], heights[:, None] - heights[None, :]
    tolerance = jnp.finfo(values.dtype).eps ** (1 / 3)
    close = (abs(run) <= tolerance * jnp.max(abs(values))) & (
        abs(rise) <= tolerance * jnp.maximum(abs(heights[:, None]), abs(heights[None, :]))
    )
    mean_slopes = (slopes[:, None] + slopes[None, :]) / 2
    return jnp.where(close, mean_slopes, rise / jnp.where(close, 1, run))


# `values` and `vectors` below are those of `matrix`, which is there to carry the derivative.


@eqx.filter_custom_jvp
def _trace(f: SpectralFunction, matrix: Array, values: Array, vectors: Array) -> Array:
    return jnp.sum(f(values))


@_trace.def_jvp
def _trace_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (f, matrix, values, vectors), (df, dmatrix, *_) = primals, tangents
    change = jnp.zeros((), values.dtype)
    if dmatrix is not None:
        slope = _function(SpectralFunction(_Slope(f)), matrix, values, vectors)
        change += jnp.sum(slope.T * dmatrix).real
    if jax.tree.leaves(df):
        # Equal to `values`, but a mixed derivative needs them to move with the matrix.
        moved = matmul(matrix - lax.stop_gradient(matrix), vectors)
        moving = values + jnp.sum(vectors.conj() * moved, axis=0).real
        change += eqx.filter_jvp(lambda f: jnp.sum(f(moving)), (f,), (df,))[1]
    return _trace(*primals), change


@eqx.filter_custom_jvp
def _function(f: SpectralFunction, matrix: Array, values: Array, vectors: Array) -> Array:
    return matmul(vectors * f(values)[None, :], vectors.T.conj())


@_function.def_jvp
def _function_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The formula of Daleckii and Krein."""
    (f, matrix, values, vectors), (df, dmatrix, *_) = primals, tangents
    values, vectors = _decomposed(matrix, values, vectors)
    change = jnp.zeros_like(matrix)
    if dmatrix is not None:
        change += divided_differences(f, values) * matmul(
            vectors.T.conj(), matmul(dmatrix, vectors)
        )
    if jax.tree.leaves(df):
        change += jnp.diag(eqx.filter_jvp(lambda f: f(values), (f,), (df,))[1])
    return _function(*primals), matmul(vectors, matmul(change, vectors.T.conj()))


@jax.custom_jvp
def _decomposed(matrix: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    """Only the next order, a third derivative of a trace, needs distinct eigenvalues."""
    return values, vectors


@_decomposed.defjvp
def _decomposed_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    _, values, vectors = primals
    rotated = matmul(vectors.T.conj(), matmul(tangents[0], vectors))
    gaps = values[None, :] - values[:, None] + jnp.diag(jnp.full_like(values, jnp.inf))
    return _decomposed(*primals), (jnp.diagonal(rotated).real, matmul(vectors, rotated / gaps))


class _Slope(eqx.Module):
    f: SpectralFunction

    def __call__(self, x: Array) -> Array:
        return self.f.derivative(x)
