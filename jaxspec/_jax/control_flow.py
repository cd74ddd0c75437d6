"""Branches and loops that run in Python when their condition is known, and are traced otherwise.

An eager call then compiles only the branches that it takes, and each stage in a loop by itself.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.core import Tracer


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def cond[T](condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`."""
    if isinstance(condition, Tracer):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def while_loop[T](proceed: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`."""
    while not is_traced(state):
        if not proceed(state):
            return state
        state = step(state)
    return lax.while_loop(proceed, step, state)
