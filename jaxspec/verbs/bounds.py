"""An interval that holds the spectrum."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.methods import exact
from jaxspec.methods.base import AbstractMethod
from jaxspec.methods.bounds import RESOLUTION, Search, search
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.checks import SLACK, as_square, inspect
from jaxspec.methods.interval import contradiction
from jaxspec.methods.status import Status, combined, poisoned
from jaxspec.operators import AbstractOperator, Interval
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key


def bounds(
    A: Any, *, key: Array | None = None, method: AbstractMethod = DEFAULT_METHOD, throw: bool = True
) -> Interval:
    """`(lower, upper)` around the spectrum of a Hermitian A, except with probability 1e-4.

    Lanczos runs until each margin is under 5% of the spectrum's width and half of that end's own
    size, or for `max_degree` steps. `Exact` gives the extreme eigenvalues. Bounds are constants to
    autodiff.
    """
    operator = as_square(A)
    if operator.shape[0] == 0:
        raise ValueError("A 0 × 0 matrix has no spectrum to bound.")
    method, key = method_and_key(method, key)
    ends, status = enclosing(method, constant(operator), key)
    return Interval(*delivered(ends, status, throw))


@compiled
def enclosing(method: AbstractMethod, operator: AbstractOperator, key: Array) -> tuple[Array, Any]:
    """The two ends as a vector, and a status."""
    if not method.needs_key:
        found = exact.decompose(functions.power(1), exact.dense(operator))
        return poisoned(jnp.stack(found.hull), found.status), found.status
    method = method if isinstance(method, Chebyshev) else DEFAULT_METHOD
    known = method.knowledge(operator, None, None)
    asserted = known.proved.intersect(known.claimed or known.proved)
    staged, keys = operator.staged(), jax.random.split(key)
    inspection = inspect(staged, keys[0])

    def certain(found: Search) -> Array:
        return jnp.stack(
            found.certified if known.final else found.certified.intersect(known.proved)
        )

    def enough(found: Search) -> Array:
        hull = jnp.stack(found.hull)
        size, margins = jnp.max(abs(hull)), abs(certain(found) - hull)
        # An end this near 0 is that of a singular matrix, for all that the estimators can tell.
        own_size = jnp.where(abs(hull) < size * (12 / method.max_degree) ** 2, size, abs(hull))
        wanted = jnp.minimum(0.05 * (hull[1] - hull[0]), own_size / 2)
        resolution = size * (SLACK * inspection.rounding(found.hull) + RESOLUTION)
        return jnp.all(margins <= jnp.maximum(wanted, resolution))

    refused = inspection.status != Status.ok
    found = search(staged, keys[1], inspection.scale, method.max_degree, enough, refused)
    rounding, ends = inspection.rounding(found.hull), certain(found)
    status = combined(inspection.status, contradiction(asserted, found.hull, rounding))
    ends += jnp.array([-4, 4], ends.dtype) * rounding * jnp.max(abs(ends))
    return poisoned(ends, status), status
