"""An interval that holds the spectrum."""

from typing import Any

from jaxspec._jax.derivatives import constant
from jaxspec.methods.base import AbstractMethod, Key
from jaxspec.methods.checks import as_square
from jaxspec.methods.status import poisoned
from jaxspec.operators.base import Interval
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key


def bounds(
    A: Any, *, key: Key = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Interval:
    """An interval with lower ≤ λ_i ≤ upper for every eigenvalue.

    Args:
        A: A Hermitian matrix.
        key: As for `spectral_sum`, like `throw`.
        method: `Exact` gives the extreme eigenvalues. `Chebyshev` runs Lanczos until each margin is
            under 5% of the spectrum's width and half of that end's own size, or for `max_degree`
            steps. Its bounds fail with probability 1e-4.

    Returns:
        `(lower, upper)`, which are constants to autodiff.

    Example:
        >>> lower, upper = js.bounds(np.diag([1.0, 2.0, 3.0]), key=key)
        >>> print(f"{lower:.2f} {upper:.2f}")
        1.00 3.00
    """
    A, (method, key) = as_square(A), method_and_key(method, key)
    if not A.shape[0]:
        raise ValueError("A 0 × 0 matrix has no spectrum to bound.")
    ends, status = method.enclosure(constant(A), key)
    return Interval(*delivered(poisoned(ends, status), status, throw))
