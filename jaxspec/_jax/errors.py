"""Raising an error from a compiled program, with the same type and message as outside one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_max
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import mlir

Refusal = jax.errors.JaxRuntimeError
"""What a verb raises when a precondition fails, eagerly and under `jit`.

It is JAX's own run-time error, a `RuntimeError`, since a compiled program can raise no other.

Example:
    >>> try:
    ...     js.logdet(-np.eye(3))
    ... except js.Refusal as refusal:
    ...     print(str(refusal)[:35])
    The matrix is not positive definite
"""


def checked(value: Array, code: Any, messages: tuple[str, ...]) -> Array:
    """`value`, or a `Refusal` with `messages[code - 1]` if the integer or boolean is not 0."""
    if not isinstance(code, Tracer):
        if worst := int(np.asarray(code).max()):
            raise Refusal(messages[worst - 1])
        return value
    worst = unvmap_max(jnp.max(code).astype(jnp.int32))
    one = lax.cond(worst > 0, lambda: _fail.bind(worst, messages=messages), lambda: jnp.int32(1))
    # The gradient needs this factor too, so `jit(grad(...))` cannot drop the check as dead code.
    return value * one.astype(value.dtype)


def _lower(context: Any, code: Any, *, messages: tuple[str, ...]) -> Any:
    def fail(code: Array) -> Any:
        try:
            raise Refusal(messages[int(code) - 1])
        except Refusal as refusal:
            # XLA puts the traceback ahead of the message. A bare `raise` does not add this frame.
            refusal.__traceback__ = None
            raise

    call = mlir.lower_fun(lambda code: jax.pure_callback(fail, code, code), multiple_results=False)
    result = call(context, code)
    if "tpu" not in context.module_context.platforms:
        # JAX's wrappers would add their own frames, and log them too.
        context.module_context.host_callbacks[-1] = fail
    return result


@functools.cache
def _effects() -> Any:
    """Those of a debug callback. JAX reports the failure of a repeated call as a `ValueError`,
    unless the program has effects. They add about 50 µs to each call."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


_fail = Primitive("refuse")
_fail.def_impl(lambda code, *, messages: checked(code, code, messages))
_fail.def_effectful_abstract_eval(lambda code, **_: (code, _effects()))
mlir.register_lowering(_fail, _lower, cacheable=False)
