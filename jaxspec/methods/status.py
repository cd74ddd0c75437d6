"""Why a result was refused, and how a refusal reaches the caller."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxspec._jax.errors import checked


class Status(eqx.Enumeration):
    """The outcome of a verb. `Status[status]` is its message.

    Example:
        >>> result = js.estimate(jnp.log, -np.eye(3))
        >>> print(result.status == js.Status.not_positive, js.Status[result.status][:35])
        True The matrix is not positive definite
    """

    ok = "ok"
    not_finite = (
        "Non-finite input: the matrix holds a NaN or an infinity, or its products overflow. "
        "Check the data and the parameters that build it."
    )
    not_linear = (
        "Products with the matrix do not add up: a Matvec is not linear in its vector, or the "
        "matrix is too ill-conditioned for its dtype. Check the function, add a shift with "
        "A.shift(s), or use float64."
    )
    not_hermitian = (
        "The matrix is not Hermitian (symmetric), and this verb needs one that is. If only one "
        "triangle is stored, fill in the other. Otherwise log |det A| is logdet(Gram(A)) / 2, and "
        "schatten_norm sums over singular values."
    )
    not_positive = (
        "The matrix is not positive definite: it has a negative eigenvalue, outside the domain of "
        "the function. Add a shift with A.shift(s), or use float64 if rounding made it indefinite."
    )
    outside_domain = (
        "An eigenvalue lies outside the domain of the function, or the function is NaN there. "
        "Shift or scale the matrix, and check the function's parameters."
    )
    overflow = (
        "The function overflows on the spectrum. For exp use log_trace_exp; otherwise scale the "
        "matrix or use float64."
    )
    singular = (
        "The matrix is singular to working precision, so it is not positive definite. Add a shift "
        "with A.shift(s)."
    )
    ill_conditioned = (
        "The matrix is too ill-conditioned for its dtype: it is not positive definite to working "
        "precision. Use float64 (jax.config.update('jax_enable_x64', True)), or add a shift with "
        "A.shift(s)."
    )
    degree_limit = (
        "The matrix is too ill-conditioned for max_degree. Factor it with method=Exact(), get a "
        "stronger preconditioner from Chebyshev().prepare, use float64 with "
        "Chebyshev(max_degree=...) above 12 √κ, or add a shift with A.shift(s)."
    )
    near_singular = (
        "The result depends on eigenvalues or singular values too close to 0 to resolve. Use "
        "method=Exact(), float64 with a larger Chebyshev(max_degree=...), `smoothing` or a shift."
    )
    infinite_slope = (
        "The derivative is infinite: an eigenvalue lies where the function has an infinite slope, "
        "as √x and x log x have at 0. Add `smoothing` or a shift, or for XᴴX pass Gram(X)."
    )
    not_smooth = (
        "The function has a jump, a pole or too sharp a feature inside the spectrum, so its series "
        "does not converge within max_degree. Smooth it, or raise Chebyshev(max_degree=...)."
    )
    below_bounds = (
        "The spectrum reaches below the lower bound. Reduce the lower bound that was given, or "
        "leave the bounds out to have them found."
    )
    above_bounds = (
        "The spectrum reaches above the upper bound. Raise the upper bound that was given, or "
        "leave the bounds out to have them found."
    )
    bad_bounds = (
        "The given bounds are not an interval inside the domain of the function. Tighten them, or "
        "leave them out to have them found."
    )
    round_off = (
        "Round-off or truncation could swamp the result, which is far below the function's largest "
        "value or very sensitive to the matrix. Use float64 (jax.config.update('jax_enable_x64', "
        "True)), or raise Chebyshev(max_degree=...)."
    )
    bad_vector = "Non-finite input: the vector holds a NaN or an infinity. Drop or fill it."
    unconverged = (
        "The product or solve did not converge to its tolerance, which lies below round-off or "
        "needs more than max_degree steps: the matrix may be too ill-conditioned, or singular. "
        "Raise rtol or Chebyshev(max_degree=...), add a shift with A.shift(s), or use float64."
    )
    unresolved = (
        "The stored moments do not resolve this function: it is too sharp for their degree, or "
        "undefined on part of their interval. Call spectrum with resolve=f or with "
        "Chebyshev(degree=Fixed(n)) for a larger n. Use count for a step, or a wider density."
    )
    blurred = (
        "Many eigenvalues lie within the resolution of an end of this count, so it cannot "
        "tell on which side they are. Call count_range, move that end, or call spectrum with "
        "method=Exact() or Chebyshev(degree=Fixed(n)) for a larger n."
    )
    logarithm = (
        "The sum is not above its round-off and truncation, so it has no logarithm. Use float64 "
        "(jax.config.update('jax_enable_x64', True)), and call spectrum with resolve= the "
        "exponential of the largest scale."
    )
    bad_index = "A row or column index lies outside the matrix."
    tolerance = (
        "The tolerance was not met within the budget of probes, or it lies below round-off. The "
        "value and its error bar still hold. Raise max_probes, or give atol for a trace near zero."
    )


_MESSAGES = tuple(Status._index_to_message[1:])


def first_failure(*checks: tuple[Any, Any]) -> Any:
    """The status paired with the first true condition, or `Status.ok`."""
    status = Status.ok
    for failed, cause in reversed(checks):
        status = Status.where(jnp.asarray(failed), cause, status)
    return status


def combined(*statuses: Any) -> Any:
    """The first of `statuses` that is not ok."""
    return first_failure(*((status != Status.ok, status) for status in statuses))


def poisoned(value: Array, status: Any) -> Array:
    """`value`, with it and its derivatives NaN if it was refused.

    A product carries the NaN into the gradient, where a `where` would give 0.
    """
    usable = (status == Status.ok) | (status == Status.tolerance)
    return value * jnp.where(usable, 1, jnp.nan).astype(value.dtype)


def raising(value: Array, status: Any) -> Array:
    """`value`, or an error that gives the status's message."""
    return checked(value, status._value, _MESSAGES)
