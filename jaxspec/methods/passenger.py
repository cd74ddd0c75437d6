"""Columns that ride along with another block, where a product costs one pass whatever its width."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.operators import AbstractOperator
from jaxspec.operators.base import inner


class Passenger(NamedTuple):
    """Conjugate gradients for A⁻¹B, which takes a step whenever something else multiplies by A."""

    solution: Array
    residual: Array
    direction: Array

    @classmethod
    def boarding(cls, block: Array) -> Passenger:
        """The start, for columns of about unit size."""
        return cls(jnp.zeros_like(block), block, block)

    def advanced(self, image: Array) -> Passenger:
        """The next step, given A times `direction`."""
        energy, curvature = inner(self.residual, self.residual), inner(self.direction, image)
        moving = (curvature > 0) & (energy > jnp.finfo(energy.dtype).eps ** 2)
        alpha = jnp.where(moving, energy / jnp.where(moving, curvature, 1), 0)[None, :]
        residual = self.residual - alpha * image
        beta = jnp.where(moving, inner(residual, residual) / jnp.where(moving, energy, 1), 0)
        solution = self.solution + alpha * self.direction
        return Passenger(solution, residual, residual + beta[None, :] * self.direction)


def shared_product(
    operator: AbstractOperator, block: Array, passenger: Passenger | None
) -> tuple[Array, Passenger | None]:
    """A times `block`, and the passenger one step on. It is a constant to autodiff."""
    if passenger is None:
        return operator.matmat(block), None
    images = operator.matmat(jnp.hstack([block, passenger.direction]))
    own, other = jnp.split(images, [block.shape[1]], axis=1)
    return own, passenger.advanced(lax.stop_gradient(other))
