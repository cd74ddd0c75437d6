"""A square root of a positive semidefinite matrix, for drawing smooth Gaussian samples.

A polynomial for √x is far from 0 at 0, which adds white noise along every null direction.
x / √(x + δ) vanishes there and is analytic, and its square is within δ of x.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec._jax.derivatives import constant, differentiable
from jaxspec.functions import SpectralFunction
from jaxspec.methods import bounds
from jaxspec.methods.chebyshev.expand import expand
from jaxspec.methods.chebyshev.polynomial import Polynomial, applied
from jaxspec.methods.chebyshev.recur import Mapped
from jaxspec.operators.base import AbstractOperator, Interval

_SIZE = 2**14
# This many times √(λ max / δ) terms leave an error of about √δ / 200.
_TERMS = 3


def damped_root(A: AbstractOperator, block: Array, damping: Array) -> Array:
    """A (A + δ)^−½ V. δ is `damping`, or the least that round-off and the length allow."""
    staged, epsilon = A.symmetrized().staged(), float(jnp.finfo(A.dtype).eps)
    damping = constant(damping)
    found = bounds.search(constant(staged), jax.random.key(0), damping, 32, _never)
    upper = jnp.maximum(1.01 * found.certified.upper, damping)
    damping = jnp.maximum(damping, max(8 * epsilon, (1.1 * _TERMS / _SIZE) ** 2) * upper)
    # Rounding takes zero eigenvalues a little below 0.
    interval = Interval(-damping / 2, upper)
    f = SpectralFunction(lambda x: x * jax.lax.rsqrt(x + damping))
    degree = (_TERMS * jnp.sqrt(upper / damping)).astype(jnp.int32) + 8
    weights = jnp.where(jnp.arange(_SIZE) <= degree, expand(f, interval, _SIZE).coefficients, 0)
    arguments = Mapped.of(staged, interval), Polynomial(weights, degree), block
    return differentiable(lambda *args: (applied(*args), ()), *arguments)[0]


def _never(_: bounds.Search) -> Array:
    return jnp.asarray(False)
