"""Matérn's correlation, with every derivative that exists at coincident points.

It is a multiple of g_ν(u) = s^ν K_ν(s), for u = s² and the modified Bessel function K. Autodiff
cannot pass through s = √u at 0, but g_ν′ = −g_{ν−1} / 2 needs no root.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

# exp(−√u) has underflowed by here, and the powers of u that multiply it have not overflowed.
_FAR = 1e6


def correlation(nu: float, square: Array) -> Array:
    """2¹⁻ᵛ s^ν K_ν(s) / Γ(ν), for s² = 2ν · `square`."""
    return _bessel(nu, jnp.minimum(2 * nu * square, _FAR)) * (2 ** (1 - nu) / math.gamma(nu))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bessel(nu: float, u: Array) -> Array:
    """g_ν(u). Where it is too large for the dtype it gives 0.

    In a derivative that exists, such a term is multiplied by a higher power of x − x′.
    """
    order, s = abs(nu), jnp.sqrt(u)
    decay = math.sqrt(math.pi / 2) * jnp.exp(-s)
    value: Array = decay
    following: Array = (1 + s) * decay
    for step in range(int(order)):
        value, following = following, 2 * (order % 1 + step + 1) * following + u * value
    if nu > 0:
        return value
    limits = jnp.finfo(u.dtype)
    power = u ** int(order) * s
    is_pole = power < limits.tiny / limits.eps**2
    return jnp.where(is_pole, 0, value / jnp.where(is_pole, 1, power))


@_bessel.defjvp
def _bessel_jvp(nu: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _bessel(nu, *primals), -_bessel(nu - 1, *primals) / 2 * tangents[0]
