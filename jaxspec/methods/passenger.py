"""Columns that ride along with another block, where a product costs one pass whatever its width."""

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.methods.conjugate_gradients import Iterate
from jaxspec.operators import AbstractOperator

Passenger = Iterate
"""Conjugate gradients for A⁻¹B, which takes a step whenever something else multiplies by A."""


def boarding(block: Array) -> Passenger:
    """The start, for columns of about unit size."""
    return Iterate.at(jnp.zeros_like(block), block).turned(block, jnp.asarray(True))


def shared_product(
    operator: AbstractOperator, block: Array, passenger: Passenger | None
) -> tuple[Array, Passenger | None]:
    """A times `block`, and the passenger one step on. It is a constant to autodiff."""
    if passenger is None:
        return operator.matmat(block), None
    images = operator.matmat(jnp.hstack([block, passenger.direction]))
    own, other = jnp.split(images, [block.shape[1]], axis=1)
    active = passenger.energy > jnp.finfo(passenger.energy.dtype).eps ** 2
    passenger, is_convex = passenger.moved(lax.stop_gradient(other), active)
    return own, passenger.turned(passenger.residual, active & is_convex)
