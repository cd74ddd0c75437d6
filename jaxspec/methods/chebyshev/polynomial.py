"""The block Σ c_j T_j(Ã) V."""

import jax.numpy as jnp
from jax import Array

from jaxspec._jax.derivatives import with_adjoint
from jaxspec.methods.chebyshev.adjoint import pull_back
from jaxspec.methods.chebyshev.recurrence import End, Mapped, sweep


def polynomial(mapped: Mapped, coefficients: Array, degree: Array, block: Array) -> Array:
    """The sum to `degree`, past which the coefficients must be zero.

    `jax.grad` reaches the operator, the coefficients and the block.
    """
    inputs = (mapped.operator, coefficients, block)
    return with_adjoint(_forward, _backward, inputs, mapped._replace(operator=None), degree)


def _forward(inputs: tuple, mapped: Mapped, degree: Array) -> tuple[Array, End]:
    operator, coefficients, block = inputs

    def observe(total: Array, index: Array, _: Array, following: Array) -> tuple[Array, Array]:
        return total + coefficients[index + 1] * following, jnp.zeros_like(mapped.slope)

    mapped = mapped._replace(operator=operator)
    first = coefficients[0] * block
    return sweep(mapped, block, observe, lambda _, steps: steps < degree, first)[:2]


def _backward(
    end: End, cotangent: Array, moving: tuple, inputs: tuple, mapped: Mapped, degree: Array
) -> tuple:
    operator, coefficients, block = inputs
    mapped = mapped._replace(operator=operator)
    gradient = cotangent.conj()
    leaves, start = pull_back(mapped, moving[0], end, lambda j, *_: coefficients[j] * gradient)

    def observe(found: Array, index: Array, _: Array, following: Array) -> tuple[Array, Array]:
        overlap = jnp.sum(cotangent * following).real
        return found.at[index + 1].set(overlap), overlap

    overlaps = None
    if moving[1]:
        first = jnp.zeros_like(coefficients).at[0].set(jnp.sum(cotangent * block).real)
        overlaps = sweep(mapped, block, observe, lambda _, steps: steps < degree, first)[0]
    return leaves, overlaps, start
