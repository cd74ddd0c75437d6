"""f(A) from an eigendecomposition, with derivatives that hold at repeated eigenvalues.

A is a Kronecker product of one or more factors. Only the third derivative of a trace, and the
second of a product, need each factor's eigenvalues to be distinct.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec.arrays import adjoint_matmul, matmul

type Elementwise = Callable[[Array], Array]
"""A pytree that maps each entry of an array by itself."""


class Eigh(NamedTuple):
    """A Hermitian matrix, which carries the derivatives, and its constant eigenpairs."""

    matrix: Array
    values: Array
    vectors: Array

    def moving_values(self) -> Array:
        """The eigenvalues, with the derivatives that a symmetric function of them needs."""
        moved = matmul(self.matrix - lax.stop_gradient(self.matrix), self.vectors)
        return self.values + jnp.sum(self.vectors.conj() * moved, axis=0).real


type Factors = tuple[Eigh, ...]


def kron(vectors: Any) -> Array:
    """The eigenvalues of a Kronecker product, from those of its factors."""
    return functools.reduce(jnp.kron, vectors)


def slope(f: Elementwise, x: Array) -> Array:
    """f′ at each entry of x."""
    return jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def divided_differences(f: Elementwise, values: Array) -> Array:
    """(f(λ_i) − f(λ_j)) / (λ_i − λ_j), or the mean slope where that would cancel."""
    tolerance = jnp.finfo(values.dtype).eps ** (1 / 3)

    def agree(x: Array) -> Array:
        return abs(x[:, None] - x[None, :]) <= tolerance * abs(x[:, None] + x[None, :]) / 2

    heights, slopes = f(values), slope(f, values)
    run, rise = values[:, None] - values[None, :], heights[:, None] - heights[None, :]
    close = (abs(run) <= tolerance * jnp.max(abs(values))) & (agree(heights) | agree(slopes))
    mean_slopes = (slopes[:, None] + slopes[None, :]) / 2
    return jnp.where(close, mean_slopes, rise / jnp.where(close, 1, run))


@eqx.filter_custom_jvp
def trace(f: Elementwise, factors: Factors) -> Array:
    """tr f(A)."""
    return jnp.sum(f(kron(factor.values for factor in factors)))


@trace.def_jvp
def _trace_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (f, factors), (df, dfactors) = primals, tangents
    value, moving = trace(f, factors), [factor.moving_values() for factor in factors]
    change = jnp.zeros_like(value)
    for axis, (factor, moved) in enumerate(zip(factors, dfactors, strict=True)):
        if moved.matrix is not None:
            identity = jnp.eye(len(factor.values), dtype=factor.matrix.dtype)
            gradient = product(_PartialSlope(f, _others(moving, axis)), (factor,), identity)
            change += jnp.sum(gradient.T * moved.matrix).real
    if jax.tree.leaves(df):
        change += eqx.filter_jvp(lambda f: jnp.sum(f(kron(moving))), (f,), (df,))[1]
    return value, change


class _PartialSlope(eqx.Module):
    """The slope of x ↦ Σ_j f(x μ_j), for the eigenvalues μ of the other factors."""

    f: Elementwise
    others: Array

    def __call__(self, x: Array) -> Array:
        others = self.others[None, :]
        return jnp.sum(others * slope(self.f, x[:, None] * others), axis=1)


@eqx.filter_custom_jvp
def product(f: Elementwise, factors: Factors, block: Array) -> Array:
    """f(A) X."""
    heights = f(kron(factor.values for factor in factors))
    return rotated(matmul, factors, heights[:, None] * rotated(adjoint_matmul, factors, block))


@product.def_jvp
def _product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (f, factors, block), (df, dfactors, dblock) = primals, tangents
    factors = tuple(Eigh(factor.matrix, *_moving(*factor)) for factor in factors)
    values = [factor.values for factor in factors]
    coordinates, spectrum = rotated(adjoint_matmul, factors, block), kron(values)
    changes = [
        _daleckii_krein(f, factors, axis, moved.matrix, coordinates)
        for axis, moved in enumerate(dfactors)
        if moved.matrix is not None
    ]
    if jax.tree.leaves(df):
        changes += [eqx.filter_jvp(lambda f: f(spectrum), (f,), (df,))[1][:, None] * coordinates]
    if dblock is not None:
        changes += [f(spectrum)[:, None] * rotated(adjoint_matmul, factors, dblock)]
    value = product(*primals)
    return value, rotated(matmul, factors, sum(changes, jnp.zeros_like(value)))


def _daleckii_krein(
    f: Elementwise, factors: Factors, axis: int, change: Array, coordinates: Array
) -> Array:
    """The change in f(A)X as one factor changes, with both in the basis of eigenvectors."""
    _, values, vectors = factors[axis]
    change = adjoint_matmul(vectors, matmul(change, vectors))

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def along(line: tuple[Array, Array]) -> Array:
        other, block = line
        return matmul(divided_differences(lambda x: f(x * other), values) * change, block)

    tensor = jnp.moveaxis(_as_tensor(factors, coordinates), axis, -2)
    others = _others([factor.values for factor in factors], axis)
    lines = lax.map(along, (others, tensor.reshape(len(others), *tensor.shape[-2:])))
    return jnp.moveaxis(lines.reshape(tensor.shape), -2, axis).reshape(coordinates.shape)


def _others(values: list[Array], axis: int) -> Array:
    return kron([jnp.ones(1, values[axis].dtype), *values[:axis], *values[axis + 1 :]])


def _as_tensor(factors: Factors, block: Array) -> Array:
    return block.reshape(*(len(factor.values) for factor in factors), block.shape[1])


def rotated(multiply: Callable[[Array, Array], Array], factors: Factors, block: Array) -> Array:
    """Q X or Qᴴ X, for the Kronecker product Q of the eigenvectors."""
    tensor = _as_tensor(factors, block)
    for axis, factor in enumerate(factors):
        tensor = jnp.moveaxis(tensor, axis, 0)
        image = multiply(factor.vectors, lax.collapse(tensor, 1))
        tensor = jnp.moveaxis(image.reshape(tensor.shape), 0, axis)
    return tensor.reshape(block.shape)


@jax.custom_jvp
def _moving(matrix: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    """The eigenpairs as functions of the matrix."""
    return values, vectors


@_moving.defjvp
def _moving_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    values, vectors = _moving(*primals)
    change = adjoint_matmul(vectors, matmul(tangents[0], vectors))
    gaps = values[None, :] - values[:, None] + jnp.diag(jnp.full_like(values, jnp.inf))
    return (values, vectors), (jnp.diagonal(change).real, matmul(vectors, change / gaps))


@jax.custom_jvp
def is_differentiated(arrays: Any) -> Array:
    """False, except in a program that takes a derivative in one of the arrays."""
    return jnp.zeros((), bool)


@is_differentiated.defjvp
def _is_differentiated_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Any]:
    return jnp.ones((), bool), np.zeros((), jax.dtypes.float0)
