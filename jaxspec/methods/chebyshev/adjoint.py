"""The reverse pass of the recurrence, in memory that does not depend on the degree.

The recurrence is reversible, w_{j−1} = 2Ãw_j − w_{j+1}, so the pass rebuilds each w_j as it goes.
If s_j is the direct gradient of the result in w_j, the full one is λ_j = s_j + 2Ãλ_{j+1} − λ_{j+2},
and the gradient in A is Σ_j 2 λ_{j+1} w_jᴴ, which one `vjp` of the product pulls back to A's leaves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.methods.chebyshev.recurrence import STRIDE, End, Mapped

Source = Callable[[Array, Array, Array, Array], Array]
"""s_j, given j, w_{j−1}, w_j and w_{j+1}."""


class _Position(NamedTuple):
    """The state before step j of the reverse pass."""

    index: Array
    current: Array  # w_j
    following: Array  # w_{j+1}
    adjoint: Array  # λ_{j+1}
    later_adjoint: Array  # λ_{j+2}


def pull_back(mapped: Mapped, moving: Any, end: End, source: Source) -> tuple[Any, Array]:
    """The cotangents of the operator's `moving` leaves, and of the starting block."""
    leaves, rest = eqx.partition(mapped.operator, moving)
    rows, width = end.current.shape
    span = mapped.operator.gradient_columns // width

    def accumulate(total: Any, blocks: Array, adjoints: Array) -> Any:
        _, vjp = jax.vjp(lambda leaves: eqx.combine(leaves, rest).matmat(blocks), leaves)
        return jax.tree.map(jnp.add, total, vjp(adjoints.conj())[0])

    def retreat(at: _Position, after: Array) -> _Position:
        if span > 1:
            # Such an operator pays for each pass over its entries, whatever the width.
            images = jnp.split(mapped.operator.matmat(jnp.hstack([at.current, at.adjoint])), 2, 1)
        else:
            images = [mapped.operator.matmat(block) for block in (at.current, at.adjoint)]
        previous = mapped.step(at.index, images[0], at.current, at.following, after)
        adjoint = mapped.step(at.index, images[1], at.adjoint, at.later_adjoint, after)
        adjoint += source(at.index, previous, at.current, at.following)
        return _Position(at.index - 1, previous, at.current, adjoint, at.adjoint)

    def weight(at: _Position) -> Array:
        return mapped.gain(at.index) * mapped.slope

    zero = jnp.zeros_like(mapped.slope)

    def step_by_step(carry: tuple[_Position, Any]) -> tuple[_Position, Any]:
        at, total = carry
        for _ in range(STRIDE):
            total = accumulate(total, at.current, weight(at) * at.adjoint)
            at = retreat(at, zero)
        return at, total

    def in_groups(carry: tuple[_Position, Any]) -> tuple[_Position, Any]:
        def collect(slot: Array, carry: tuple[_Position, Array]) -> tuple[_Position, Array]:
            at, group = carry
            pair = jnp.stack([at.current, weight(at) * at.adjoint])
            return retreat(at, zero), group.at[:, :, slot].set(pair)

        at, total = carry
        group = jnp.zeros((2, rows, span, width), at.current.dtype)
        at, group = lax.fori_loop(0, jnp.minimum(span, at.index + 1), collect, (at, group))
        return at, accumulate(total, *group.reshape(2, rows, -1))

    nothing = jnp.zeros_like(end.current)
    last = source(end.steps, end.previous, end.current, nothing)
    start = _Position(end.steps - 1, end.previous, end.current, last, nothing)
    at, total = lax.while_loop(
        lambda carry: carry[0].index >= 0,
        in_groups if span > 1 else step_by_step,
        (start, jax.tree.map(jnp.zeros_like, leaves)),
    )
    return total, at.adjoint.conj()
