"""Cubic interpolation from the nodes of a regular grid (Wilson and Nickisch, 2015)."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.operators import AbstractOperator


def stencil(dimension: int) -> np.ndarray:
    """The 4ᵈ nodes around a point, counted from the first. The point lies between 1 and 2."""
    return np.indices((4,) * dimension).reshape(dimension, -1).T


def cubic_weights(fractions: np.ndarray) -> np.ndarray:
    """Lagrange's weights, of shape (4ᵈ, n), for n points that lie this far into their cells."""
    t, nodes = fractions.T, stencil(fractions.shape[1])
    cubics = np.stack(
        [
            -t * (t - 1) * (t - 2) / 6,
            (t + 1) * (t - 1) * (t - 2) / 2,
            -(t + 1) * t * (t - 2) / 2,
            (t + 1) * t * (t - 1) / 6,
        ]
    )
    return functools.reduce(np.multiply, (cubics[along, a] for a, along in enumerate(nodes.T)))


class Interpolation(AbstractOperator):
    """The matrix from values on a grid to values at n points. Its pattern is a leaf, as data is."""

    first_nodes: Array
    weights: Array
    sizes: tuple[int, ...] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.first_nodes), math.prod(self.sizes))

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def matmat(self, block: Array) -> Array:
        def add(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
            return total + term[1][:, None] * block[self.first_nodes + term[0]], None

        return jax.lax.scan(add, self._zeros(self.shape[0], block), self._terms)[0]

    def rmatmat(self, block: Array) -> Array:
        def add(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
            return total.at[self.first_nodes + term[0]].add(term[1][:, None] * block), None

        return jax.lax.scan(add, self._zeros(self.shape[1], block), self._terms)[0]

    @property
    def _terms(self) -> tuple[Array, Array]:
        """For each node of the stencil, its distance from the first and its weights."""
        shifts = np.ravel_multi_index(tuple(stencil(len(self.sizes)).T), self.sizes)
        return jnp.asarray(shifts, jnp.int32), self.weights

    def _zeros(self, rows: int, block: Array) -> Array:
        return jnp.zeros((rows, block.shape[1]), jnp.result_type(self.dtype, block))
