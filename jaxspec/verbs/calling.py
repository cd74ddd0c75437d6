"""What all verbs do on the way in and on the way out."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.functions import SpectralFunction, as_function
from jaxspec.methods.auto import Auto
from jaxspec.methods.base import AbstractMethod, Key
from jaxspec.methods.checks import as_key, as_square
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.status import Status, combined, first_failure, poisoned, raising
from jaxspec.methods.tolerance import Tolerance
from jaxspec.operators.base import AbstractOperator
from jaxspec.probes import positive_integer

DEFAULT_METHOD = Auto()


def method_and_key(method: AbstractMethod, key: Key) -> tuple[AbstractMethod, Key]:
    """The method with its numbers as arrays, so that new ones do not recompile, and the key."""
    if not isinstance(method, AbstractMethod):
        raise TypeError(f"`method` is a method such as Chebyshev() or Exact(), not {method!r}.")
    method = jax.tree.map(lambda leaf: leaf if eqx.is_array(leaf) else jnp.asarray(leaf), method)
    return method, None if key is None else as_key(key)


def function_and_matrix(
    f: Callable[[Array], Array], A: Any
) -> tuple[SpectralFunction, AbstractOperator]:
    """A as a square operator, and f for its dtype."""
    operator = as_square(A)
    return as_function(f, operator.real_dtype), operator


def as_tolerance(
    rtol: ArrayLike | None, atol: ArrayLike | None, max_probes: int, dtype: np.dtype
) -> Tolerance | None:
    """The checked tolerance, if one was given."""
    if rtol is None and atol is None:
        return None
    limits: list[Any] = [0.0 if limit is None else limit for limit in (rtol, atol)]
    if any(not is_traced(limit) and not np.greater_equal(limit, 0) for limit in limits):
        raise ValueError(f"A tolerance cannot be negative or NaN: rtol={rtol}, atol={atol}.")
    if not is_traced(max_probes):
        max_probes = positive_integer(max_probes, "max_probes", 2**30)
    relative, absolute = (jnp.asarray(limit, dtype) for limit in limits)
    return Tolerance(relative, absolute, jnp.asarray(max_probes, jnp.int32))


@compiled
def finished(result: Estimate, tolerance: Tolerance | None) -> Estimate:
    """The estimate with its last checks made, and NaN if it was refused."""
    fixed = constant(result)
    missed = tolerance is not None and tolerance.missed(fixed).any()
    overflow = ~jnp.isfinite(fixed.value).all()
    status = combined(
        result.status, first_failure((overflow, Status.overflow), (missed, Status.tolerance))
    )
    value, stderr = poisoned(result.value, status), poisoned(fixed.stderr, status)
    return fixed.replace(value=value, stderr=stderr, status=status)


def delivered(value: Array, status: Any, throw: bool) -> Array:
    """A value that is NaN if it was refused; or with `throw`, an error in that case."""
    return raising(value, status) if throw else value
