"""The three-term recurrence w₀ = v, w₁ = Ãv, w_{j+1} = 2Ãw_j − w_{j−1}, so that w_j = T_j(Ã)v."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.operators.base import AbstractOperator, Interval

STRIDE = 2
"""Steps in each pass of the loop. After two, each block is back in its own buffer, uncopied."""


class Mapped(NamedTuple):
    """2Ã = slope · A + offset · I, where Ã has its spectrum in [−1, 1]."""

    operator: AbstractOperator
    slope: Array
    offset: Array

    @classmethod
    def of(cls, operator: AbstractOperator, interval: Interval) -> Mapped:
        """The map that sends `interval` to [−1, 1]."""
        width = interval.upper - interval.lower
        return cls(operator, 4 / width, -2 * ((interval.upper + interval.lower) / width))

    def step(self, gain: Array, image: Array, current: Array, other: Array, after: Array) -> Array:
        """One neighbor of w_j = `current` from the `other`, given `image` = A w_j.

        The step waits for `after`. Without that order, XLA copies a block that is still to be read.
        """
        return gain * self.slope * image + (gain * self.offset + 0 * after) * current - other

    def gain(self, index: Array) -> Array:
        """½ at the first step, which has no factor 2 and no w₋₁."""
        return jnp.where(index == 0, 0.5, 1).astype(self.slope.dtype)


class End(NamedTuple):
    """Where a sweep stopped: all that is needed to run it backwards."""

    steps: Array
    previous: Array
    current: Array


def sweep[State](
    mapped: Mapped,
    block: Array,
    observe: Callable[[State, Array, Array, Array], tuple[State, Array]],
    decide: Callable[[State, Array], tuple[State, Array]],
    state: State,
    starts: Array,
) -> tuple[State, End]:
    """Run the recurrence, `STRIDE` steps at a time, if it `starts` and until `decide` stops it.

    `observe(state, j, w_j, w_{j+1})` returns the next state, and a scalar computed from w_j.
    `decide(state, steps)` returns the next state, and whether to go on.
    """

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        state, (index, previous, current), after = carry
        image = mapped.operator.matmat(current)
        following = mapped.step(mapped.gain(index), image, current, previous, after)
        state, after = observe(state, index, current, following)
        return (state, End(index + 1, current, following), after), None

    def stride(carry: tuple) -> tuple:
        start = (*carry[:2], jnp.zeros_like(mapped.slope))
        state, end, _ = lax.scan(step, start, length=STRIDE, unroll=True)[0]
        state, proceed = decide(state, end.steps)
        return state, end, proceed

    start = state, End(jnp.int32(0), jnp.zeros_like(block), block), starts
    return lax.while_loop(lambda carry: carry[2], stride, start)[:2]
