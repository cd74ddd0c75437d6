"""What all verbs do on the way in and on the way out."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.methods.base import AbstractMethod
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.checks import as_key
from jaxspec.methods.status import raising

DEFAULT_METHOD = Chebyshev()


def method_and_key(method: AbstractMethod, key: Array | None) -> tuple[Any, Array]:
    """The method with its numbers as arrays, so that new ones do not recompile, and a key."""
    if not isinstance(method, AbstractMethod):
        raise TypeError(f"`method` is Chebyshev(), Lanczos() or Exact(), not {method!r}.")
    key = jax.random.key(0) if key is None and not method.needs_key else as_key(key)
    return jax.tree.map(lambda leaf: leaf if eqx.is_array(leaf) else jnp.asarray(leaf), method), key


def delivered(value: Array, status: Any, throw: bool) -> Array:
    """A value that is NaN if it was refused; or with `throw`, an error in that case."""
    return raising(value, status) if throw else value
