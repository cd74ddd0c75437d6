"""The block p(Ã)ᵐ V, for p = Σ c_j T_j."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import with_adjoint
from jaxspec.methods.chebyshev.adjoint import pull_back
from jaxspec.methods.chebyshev.expand import Series
from jaxspec.methods.chebyshev.recur import End, Mapped, sweep
from jaxspec.methods.chebyshev.truncation import Truncation


class Polynomial(NamedTuple):
    """Σ c_j T_j, to be applied `factors` times, or once."""

    coefficients: Array
    """Zero past `degree`."""
    degree: Array
    factors: Array | None = None

    @classmethod
    def of(cls, series: Series, truncation: Truncation, factors: Array | None = None) -> Polynomial:
        """The terms that survive a truncation whose sure degree is settled, with their weights."""
        multipliers = truncation.multipliers(truncation.sure, truncation.most)
        degrees = jnp.arange(len(multipliers), dtype=multipliers.dtype)
        degree = jnp.max(jnp.where(multipliers > 0, degrees, 0)).astype(jnp.int32)
        return cls(series.coefficients * multipliers, degree, factors)


def applied(mapped: Mapped, polynomial: Polynomial, block: Array) -> Array:
    """p(Ã)ᵐ V. `jax.grad` reaches the operator, the coefficients and the block."""
    inputs = mapped.operator, polynomial.coefficients, block
    settings = mapped._replace(operator=None), polynomial.degree, polynomial.factors
    return with_adjoint(_forward, _backward, inputs, *settings)


def _forward(inputs: tuple, mapped: Mapped, degree: Array, factors: Array | None) -> tuple:
    if factors is None:
        return _once(inputs, mapped, degree)

    def again(_: Array, block: Array) -> Array:
        return _once((*inputs[:2], block), mapped, degree)[0]

    return lax.fori_loop(jnp.int32(0), factors, again, inputs[2]), None


def _backward(
    end: End,
    cotangent: Array,
    moving: tuple,
    inputs: tuple,
    mapped: Mapped,
    degree: Array,
    factors: Array | None,
) -> tuple:
    """Each factor's input is computed afresh, which takes time, but no memory for each factor."""
    if factors is None:
        return _once_backward(end, cotangent, moving, inputs, mapped, degree)

    def retreat(done: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
        own = *inputs[:2], _forward(inputs, mapped, degree, factors - 1 - done)[0]
        end = _once(own, mapped, degree)[1]
        *parts, cotangent = _once_backward(end, state[1], moving, own, mapped, degree)
        return jax.tree.map(jnp.add, state[0], tuple(parts)), cotangent

    zeros = jax.tree.map(jnp.zeros_like, eqx.filter(inputs[:2], moving[:2]))
    parts, cotangent = lax.fori_loop(
        jnp.int32(0), factors, retreat, (zeros, jnp.asarray(cotangent))
    )
    return *parts, cotangent


def _once(inputs: tuple, mapped: Mapped, degree: Array) -> tuple[Array, End]:
    operator, coefficients, block = inputs

    def observe(total: Array, index: Array, _: Array, following: Array) -> tuple[Array, Array]:
        return total + coefficients[index + 1] * following, jnp.zeros_like(mapped.slope)

    return _to(degree, mapped._replace(operator=operator), block, observe, coefficients[0] * block)


def _once_backward(
    end: End, cotangent: Array, moving: tuple, inputs: tuple, mapped: Mapped, degree: Array
) -> tuple:
    operator, coefficients, block = inputs
    mapped, gradient = mapped._replace(operator=operator), cotangent.conj()
    leaves, start = pull_back(mapped, moving[0], end, lambda j, *_: coefficients[j] * gradient)
    if not moving[1]:
        return leaves, None, start

    def observe(found: Array, index: Array, _: Array, following: Array) -> tuple[Array, Array]:
        overlap = jnp.sum(cotangent * following).real
        return found.at[index + 1].set(overlap), overlap

    first = jnp.zeros_like(coefficients).at[0].set(jnp.sum(cotangent * block).real)
    return leaves, _to(degree, mapped, block, observe, first)[0], start


def _to(degree: Array, mapped: Mapped, block: Array, observe: Any, state: Array) -> tuple:
    return sweep(mapped, block, observe, lambda x, steps: (x, steps < degree), state, degree > 0)
