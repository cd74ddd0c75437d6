"""The moments μ_j = vᴴT_j(Ã)v, two for each product.

μ_{2j} = 2 w_jᴴw_j − μ₀ and μ_{2j+1} = 2 Re w_{j+1}ᴴw_j − μ₁.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant, with_adjoint
from jaxspec.arrays import inner
from jaxspec.methods.chebyshev.adjoint import pull_back
from jaxspec.methods.chebyshev.expand import Series
from jaxspec.methods.chebyshev.recur import End, Mapped, sweep
from jaxspec.methods.chebyshev.truncation import GROUP, UNDECIDED, WATCHED, StoppingRule, Truncation
from jaxspec.operators.base import AbstractOperator


class Run(NamedTuple):
    """What a sweep decided and saw."""

    sure: Array
    reached: Array
    """The last degree computed."""
    escape: Array
    """−1 or +1 if the spectrum proved to reach past that end of the interval, else 0."""


def moments(
    mapped: Mapped,
    block: Array,
    series: Series,
    truncation: Truncation,
    rounding: Array,
    repeats: int = 1,
    probes: int = 1,
) -> tuple[Array, Run]:
    """μ_j for each column, of shape (degrees, columns), and zero past the degree reached.

    `rounding` is the relative error of a product. An adaptive truncation also needs the number of
    `probes` in all, and of `repeats` of each color. `jax.grad` reaches the operator and the block.
    """
    settings = mapped._replace(operator=None), constant(series), truncation, rounding
    inputs = mapped.operator, block
    products, run = with_adjoint(_forward, _backward, inputs, *settings, repeats, probes)
    degrees = jnp.arange(len(products))[:, None]
    doubled = 2 * products - jnp.where(degrees % 2 == 0, products[:1], products[1:2])
    return jnp.where(degrees <= run.reached, doubled, 0), run


def _forward(
    inputs: tuple[AbstractOperator, Array],
    mapped: Mapped,
    series: Series,
    truncation: Truncation,
    rounding: Array,
    repeats: int,
    probes: int,
) -> tuple[tuple[Array, Run], End]:
    """Re w_{⌈j/2⌉}ᴴ w_{⌊j/2⌋} for each j."""
    operator, block = inputs
    norms = inner(block, block)
    fixed = lax.stop_gradient(norms)
    unit = jnp.where(fixed > 0, fixed, 1)[:WATCHED]

    def observe(state: tuple, index: Array, current: Array, following: Array) -> tuple:
        pair = jnp.stack([inner(following, current), inner(following, following)])
        products = lax.dynamic_update_slice_in_dim(state[0], pair, 2 * index + 1, axis=0)
        return (products, *state[1:]), lax.stop_gradient(pair[0, 0])

    def decide(state: tuple, steps: Array) -> tuple[tuple, Array]:
        (products, rule, (sure, *_)), reached = state, 2 * steps
        seen = lax.stop_gradient(products)
        group = lax.dynamic_slice_in_dim(seen, reached + 1 - GROUP, GROUP)
        # ‖w_j‖ ≤ ‖v‖ inside the interval. Below it, w_j grows with alternating sign.
        allowed = fixed * (1.02 + 64 * rounding * steps.astype(fixed.dtype) ** 2)
        escape = jnp.sign(jnp.sum(jnp.where(group[-1] > allowed, group[-2], 0))).astype(jnp.int32)
        if truncation.is_adaptive:
            firsts = jnp.tile(seen[1::-1, :WATCHED], (GROUP // 2, 1))
            rule = rule.updated(series, reached, (2 * group[:, :WATCHED] - firsts) / unit[None, :])
            enough = rule.suffices(series, reached, repeats, probes, len(block))
            # A rough series may never suffice, and keeps half of its room for the random terms.
            at_limit = reached >= jnp.where(series.rough, truncation.most // 2, truncation.most)
            settled = enough & (reached >= truncation.least) | at_limit
            sure = jnp.where((sure == UNDECIDED) & settled, reached, sure)
        proceed = truncation.proceed(sure, reached) & (escape == 0)
        return (products, rule, Run(sure, reached, escape)), proceed

    products = jnp.pad(norms[None], ((0, len(truncation.envelope) - 1), (0, 0)))
    rule = StoppingRule.start(fixed[:WATCHED] / unit) if truncation.is_adaptive else None
    state = products, rule, Run(truncation.sure, jnp.int32(0), jnp.int32(0))
    mapped = mapped._replace(operator=operator)
    (products, _, run), end = sweep(mapped, block, observe, decide, state, truncation.most > 0)
    return (products, run), end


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
