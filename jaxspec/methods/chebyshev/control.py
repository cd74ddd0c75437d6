"""Control variates: subtract Σ_{k≤2} β_k (μ_k − E μ_k), where the operator knows the means."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.methods.chebyshev.recur import Mapped
from jaxspec.operators.base import AbstractOperator


def exact_means(
    operator: AbstractOperator, mapped: Mapped, weights: Array | None, trace: Array | None = None
) -> tuple[Array, Array]:
    """tr diag(weights) T_k(Ã) for k = 0, 1, 2, differentiably, and which of them are known.

    `trace` is that of the operator, for when its diagonal is not known.
    """
    if trace is not None:
        means, known = exact_means(operator, mapped, weights)
        has_trace = jnp.isfinite(trace)
        first = (mapped.slope * jnp.where(has_trace, trace, 0) + mapped.offset * means[0]) / 2
        use = has_trace & (jnp.arange(3) == 1)
        return jnp.where(use, first, means), known | use
    rows, dtype = operator.shape[0], mapped.slope.dtype
    ones = jnp.ones(rows, dtype)
    total = jnp.sum(ones if weights is None else weights)
    diagonal = operator.diagonal()
    if diagonal is None:
        return jnp.zeros(3, dtype).at[0].set(total), jnp.array([True, False, False])
    has_diagonal = jnp.isfinite(jnp.sum(0 * diagonal.real))
    diagonal = (mapped.slope * jnp.where(has_diagonal, diagonal.real, 0) + mapped.offset) / 2
    weighted = diagonal if weights is None else weights * diagonal
    scaling = ones * mapped.slope / 2
    squares = operator.squares(scaling)
    if squares is None:
        squares = jnp.asarray(jnp.inf, dtype)
    elif weights is not None:
        # Σ |a_ij|² (u_i + u_j) / 2 is half the derivative of Σ |a_ij|² w_i w_j along w u.
        squares = jax.jvp(operator.squares, (scaling,), (scaling * weights,))[1] / 2
    has_squares = has_diagonal & jnp.isfinite(squares)
    second = 2 * (jnp.sum(weighted * diagonal) + jnp.where(has_squares, squares, 0)) - total
    known = jnp.stack([jnp.asarray(True), has_diagonal, has_squares])
    return jnp.stack([total, jnp.sum(weighted), second]), known


def products_with_low_degrees(coefficients: Array) -> Array:
    """The series of f T_k for k = 0, 1, 2, as rows, by 2 T_j T_k = T_{j+k} + T_{|j−k|}."""
    mirrored = jnp.concatenate([coefficients[2:0:-1], 2 * coefficients[:1], coefficients[1:]])
    padded, size = jnp.pad(mirrored, (0, 2)), len(coefficients)
    rows = jnp.stack([(padded[2 - k :][:size] + padded[2 + k :][:size]) / 2 for k in range(3)])
    return rows.at[:, 0].multiply(0.5)


def fit(low_moments: Array, correlations: Array, known: Array) -> Array:
    """β from regressing f on 1, T₁ and T₂ under a spectral measure.

    The measure is given by its first five moments, and by its integrals of f T_k for k = 0, 1, 2.
    Further axes hold other measures.
    """
    mass = jnp.where(low_moments[0] > 0, low_moments[0], 1)[None]
    _, m1, m2, m3, m4 = low_moments / mass
    f0, f1, f2 = correlations / mass
    ridge = 32 * jnp.finfo(m1.dtype).eps
    variance1 = jnp.maximum((1 + m2) / 2 - m1**2, 0) + ridge
    # T₂, less its regression on T₁.
    lean = ((m1 + m3) / 2 - m1 * m2) / variance1
    variance2 = jnp.maximum((1 + m4) / 2 - m2**2 - lean**2 * variance1, 0) + ridge * (1 + lean**2)
    beta2 = jnp.where(known[2], (f2 - f0 * m2 - lean * (f1 - f0 * m1)) / variance2, 0)
    beta1 = jnp.where(known[1], (f1 - f0 * m1) / variance1 - lean * beta2, 0)
    return jnp.stack([f0 - beta1 * m1 - beta2 * m2, beta1, beta2])
