"""Matérn's correlation, with every derivative that exists at coincident points.

It is a multiple of g_ν(u) = s^ν K_ν(s), for u = s² and the modified Bessel function K. Autodiff
cannot pass through s = √u at 0, but g_ν′ = −g_{ν−1} / 2 needs no root.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

# exp(−√u) has underflowed by here, and the powers of u that multiply it have not overflowed.
_FAR = 1e6
# These many terms reach float64's precision, for s below 2 and above it.
_SERIES_TERMS, _FIT_DEGREE = 13, 20


def correlation(nu: float, square: Array) -> Array:
    """2¹⁻ᵛ s^ν K_ν(s) / Γ(ν), for s² = 2ν · `square`."""
    return _bessel(nu, jnp.minimum(2 * nu * square, _FAR)) * (2 ** (1 - nu) / math.gamma(nu))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bessel(nu: float, u: Array) -> Array:
    """g_ν(u). Where it is too large for the dtype it gives 0.

    In a derivative that exists, such a term is multiplied by a higher power of x − x′.
    """
    order, s = abs(nu), jnp.sqrt(u)
    first = _half_orders(s) if order % 1 else _whole_orders(u)
    value: Array = first[0]
    following: Array = first[1]
    for step in range(int(order)):
        value, following = following, 2 * (order % 1 + step + 1) * following + u * value
    if nu > 0:
        return value
    limits = jnp.finfo(u.dtype)
    power = u ** int(order) * (s if order % 1 else 1)
    is_pole = power < limits.tiny / limits.eps**2
    return jnp.where(is_pole, 0, value / jnp.where(is_pole, 1, power))


@_bessel.defjvp
def _bessel_jvp(nu: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _bessel(nu, *primals), -_bessel(nu - 1, *primals) / 2 * tangents[0]


def _half_orders(s: Array) -> tuple[Array, Array]:
    """g_½ and g_{3/2}."""
    decay = math.sqrt(math.pi / 2) * jnp.exp(-s)
    return decay, (1 + s) * decay


def _whole_orders(u: Array) -> tuple[Array, Array]:
    """K₀(s) and s K₁(s): their power series up to s = 2, and beyond it polynomials in 1/s."""

    def polynomial(coefficients: np.ndarray, x: Array) -> Array:
        return functools.reduce(lambda total, c: total * x + c, coefficients[::-1].tolist(), 0 * x)

    k, q = np.arange(_SERIES_TERMS), jnp.minimum(u / 4, 1)
    a, psi = 1 / scipy.special.factorial(k) ** 2, scipy.special.digamma(k + 1)
    log = jnp.log(jnp.maximum(q, jnp.finfo(q.dtype).tiny))
    near_0 = polynomial(a * psi, q) - log / 2 * polynomial(a, q)
    near_1 = polynomial(a * (1 - 2 * k * psi), q) + log * polynomial(a * k, q)
    s = jnp.sqrt(jnp.maximum(u, 4))
    far_0, far_1 = (polynomial(_fit(n), 4 / s - 1) * jnp.exp(-s) / jnp.sqrt(s) for n in (0, 1))
    return jnp.where(u < 4, near_0, far_0), jnp.where(u < 4, near_1, s * far_1)


@functools.cache
def _fit(order: int) -> np.ndarray:
    """√s eˢ K(s) for s ≥ 2, as a polynomial in t = 4/s − 1."""

    def scaled(t: np.ndarray) -> np.ndarray:
        return np.sqrt(4 / (t + 1)) * scipy.special.kve(order, 4 / (t + 1))

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, _FIT_DEGREE))
