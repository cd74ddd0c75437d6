"""The reverse pass of the recurrence, in memory that does not depend on the degree.

The recurrence is reversible, w_{j−1} = 2Ãw_j − w_{j+1}, so the pass rebuilds each w_j as it goes.
If s_j is the direct gradient of the result in w_j, the full one is λ_j = s_j + 2Ãλ_{j+1} − λ_{j+2},
and the gradient in A is Σ_j 2 λ_{j+1} w_jᴴ, which a `vjp` of the product pulls back to A's leaves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.methods.chebyshev.recur import STRIDE, End, Mapped

# A dense matrix pays for a pass over its entries however narrow the block is, so its gradient
# waits until it has collected up to this many columns.
_GRADIENT_COLUMNS = 256

type Source = Callable[[Array, Array, Array], Array]
"""s_j, given j, w_{j−1} and w_j."""


class _Position(NamedTuple):
    """The state before step j of the reverse pass."""

    step: Array
    current: Array  # w_j
    following: Array  # w_{j+1}
    adjoint: Array  # λ_{j+1}
    later_adjoint: Array  # λ_{j+2}
    excess: Array  # Σ_{i>j} c_i


def pull_back(
    mapped: Mapped, moving: Any, end: End, source: Source, cross: Array | None = None
) -> tuple[Any, Array]:
    """The cotangents of the operator's `moving` leaves, and of the starting block.

    With `cross`, whose row j − 1 is c_j, the sources are those of λ_j + (Σ_{i≥j} c_i) w_{j−1}.
    """
    leaves, rest = eqx.partition(mapped.operator, moving)
    rows, width = end.current.shape
    span = min(_GRADIENT_COLUMNS, rows // 4) // width if mapped.operator.is_dense else 1
    zero = jnp.zeros_like(mapped.slope)

    def retreat(at: _Position) -> _Position:
        if span > 1:
            images = jnp.split(mapped.operator.matmat(jnp.hstack([at.current, at.adjoint])), 2, 1)
        else:
            images = [mapped.operator.matmat(block) for block in (at.current, at.adjoint)]
        gain = (at.step < end.steps).astype(zero.dtype)
        previous = mapped.step(gain, images[0], at.current, at.following, zero)
        adjoint = mapped.step(gain, images[1], at.adjoint, at.later_adjoint, zero)
        adjoint += source(at.step, previous, at.current)
        excess = at.excess if cross is None else at.excess + cross[at.step - 1]
        return _Position(at.step - 1, previous, at.current, adjoint, at.adjoint, excess)

    def pair(at: _Position) -> tuple[Array, Array]:
        """w_j, and the cotangent of its product with A."""
        adjoint = at.adjoint if cross is None else at.adjoint - at.excess[None, :] * at.current
        return at.current, (mapped.gain(at.step) * mapped.slope * adjoint).conj()

    def accumulate(total: Any, blocks: Array, cotangents: Array) -> Any:
        _, vjp = jax.vjp(lambda leaves: eqx.combine(leaves, rest).matmat(blocks), leaves)
        return jax.tree.map(jnp.add, total, vjp(cotangents)[0])

    def step_by_step(carry: tuple[_Position, Any]) -> tuple[_Position, Any]:
        at, total = carry
        for _ in range(STRIDE):
            at = retreat(at)
            total = accumulate(total, *pair(at))
        return at, total

    def in_groups(carry: tuple[_Position, Any]) -> tuple[_Position, Any]:
        def collect(slot: Array, carry: tuple[_Position, Array]) -> tuple[_Position, Array]:
            at = retreat(carry[0])
            return at, carry[1].at[:, :, slot].set(jnp.stack(pair(at)))

        at, total = carry
        group = jnp.zeros((2, rows, span, width), at.current.dtype)
        at, group = lax.fori_loop(0, jnp.minimum(span, at.step), collect, (at, group))
        return at, accumulate(total, *group.reshape(2, rows, -1))

    # The first step has no gain, so it returns this stand-in for w_{j+1}, negated, as w_{j−1}.
    nothing = jnp.zeros_like(end.current)
    start = _Position(end.steps, end.current, -end.previous, nothing, nothing, nothing[0].real)
    at, total = lax.while_loop(
        lambda carry: carry[0].step > 0,
        in_groups if span > 1 else step_by_step,
        (start, jax.tree.map(jnp.zeros_like, leaves)),
    )
    image = mapped.operator.matmat(at.adjoint)
    first = mapped.step(mapped.gain(at.step), image, at.adjoint, at.later_adjoint, zero)
    return total, (first + source(at.step, nothing, at.current)).conj()
