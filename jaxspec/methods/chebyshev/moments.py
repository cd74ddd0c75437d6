"""The moments μ_j = vᴴT_j(Ã)v, two for each product.

μ_{2j} = 2 w_jᴴw_j − μ₀ and μ_{2j+1} = 2 Re w_{j+1}ᴴw_j − μ₁.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import with_adjoint
from jaxspec.arrays import inner
from jaxspec.methods.chebyshev.adjoint import pull_back
from jaxspec.methods.chebyshev.recurrence import End, Mapped, sweep
from jaxspec.methods.chebyshev.truncation import GROUP, UNDECIDED, WATCHED, Plan, Watch
from jaxspec.methods.passenger import Passenger
from jaxspec.operators import AbstractOperator


class Run(NamedTuple):
    """What a sweep decided and saw."""

    sure: Array
    reached: Array
    """The last degree computed."""
    escape: Array
    """−1 or +1 if the spectrum proved to reach past that end of the interval, else 0."""
    passenger: Passenger | None = None


def moments(
    mapped: Mapped,
    block: Array,
    plan: Plan,
    rounding: Array,
    repeats: int = 1,
    probes: int = 1,
    passenger: Passenger | None = None,
) -> tuple[Array, Run]:
    """μ_j for each column, of shape (degrees, columns), and zero past the degree reached.

    `rounding` is the relative error of a product. An undecided plan also needs the number of
    `probes` in all, and of `repeats` of each color. `jax.grad` reaches the operator and the block.
    """
    constants = (mapped._replace(operator=None), plan, rounding, repeats, probes, passenger)
    products, run = with_adjoint(_forward, _backward, (mapped.operator, block), *constants)
    degrees = jnp.arange(len(products))[:, None]
    doubled = 2 * products - jnp.where(degrees % 2 == 0, products[:1], products[1:2])
    return jnp.where(degrees <= run.reached, doubled, 0), run


def _forward(
    inputs: tuple[AbstractOperator, Array],
    mapped: Mapped,
    plan: Plan,
    rounding: Array,
    repeats: int,
    probes: int,
    passenger: Passenger | None,
) -> tuple[tuple[Array, Run], End]:
    """Re w_{⌈j/2⌉}ᴴ w_{⌊j/2⌋} for each j."""
    operator, block = inputs
    norms = inner(block, block)
    unit = lax.stop_gradient(jnp.where(norms > 0, norms, 1)[:WATCHED])

    def observe(
        state: tuple, index: Array, current: Array, following: Array
    ) -> tuple[tuple, Array]:
        products, first, watch, run = state
        pair = jnp.stack([inner(following, current), inner(following, following)])
        products = lax.dynamic_update_slice_in_dim(products, pair, 2 * index + 1, axis=0)
        pair = lax.stop_gradient(pair)
        first = jnp.where(index == 0, pair[0, :WATCHED], first)
        seen = 2 * pair[:, :WATCHED] - jnp.stack([first, lax.stop_gradient(norms[:WATCHED])])
        # ‖w_j‖ ≤ ‖v‖ inside the interval. Below it, w_j grows with alternating sign.
        allowed = norms * (1.02 + 64 * rounding * (index + 1.0).astype(norms.dtype) ** 2)
        escape = jnp.sign(jnp.sum(jnp.where(pair[1] > allowed, pair[0], 0))).astype(jnp.int32)
        watch = watch.update(plan, 2 * index + 1, seen / unit[None, :])
        reached = 2 * index + 2
        enough = (reached % GROUP == 0) & watch.suffices(plan, reached, repeats, probes, len(block))
        sure = jnp.where((run.sure == UNDECIDED) & enough, reached, run.sure)
        run = Run(sure, reached, jnp.where(run.escape == 0, escape, run.escape))
        return (products, first, watch, run), pair[0, 0]

    def proceed(state: tuple, _: Array) -> Array:
        run = state[-1]
        return plan.proceed(run.sure, run.reached) & (run.escape == 0)

    products = jnp.zeros((len(plan.envelope), len(norms)), norms.dtype).at[0].set(norms)
    watched = lax.stop_gradient(norms[:WATCHED]) / unit
    state = (products, watched, Watch.start(watched), Run(plan.sure, jnp.int32(0), jnp.int32(0)))
    (products, _, _, run), end, passenger = sweep(
        mapped._replace(operator=operator), block, observe, proceed, state, passenger
    )
    return (products, run._replace(passenger=passenger)), end


def _backward(
    end: End, cotangents: tuple, moving: tuple, inputs: tuple, mapped: Mapped, *_: Any
) -> tuple:
    """If c_j weighs w_jᴴw_{j−1}, the direct gradient in w_j holds c_j w_{j−1} + c_{j+1} w_{j+1}.

    The second block is gone by then. Carrying λ_j + (Σ_{i≥j} c_i) w_{j−1} in place of λ_j turns
    that term into a second c_j w_{j−1}, which saves a copy of a block in each step.
    """
    weights = jnp.asarray(cotangents[0])

    def source(index: Array, previous: Array, current: Array) -> Array:
        below, own = (2 * weights[2 * index + step][None, :] for step in (-1, 0))
        return below * previous + own * current

    return pull_back(mapped._replace(operator=inputs[0]), moving[0], end, source, weights[1::2])
