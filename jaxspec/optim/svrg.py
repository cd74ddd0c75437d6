"""Stochastic variance-reduced gradients.

Johnson and Zhang (2013); for spectral sums, Han, Avron and Shin (2018).
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxspec._jax.control_flow import cond
from jaxspec.optim.trees import refused_if, updated_part

_NOT_FIRST = (
    "`svrg` must come first in the chain: what it receives is not the gradient at the parameters. "
    "Move clipping, scaling and weight decay after it, and chain it before `optax.MultiSteps`, "
    "not inside."
)
_MISMATCH = (
    f"{_NOT_FIRST} If it is first, give `sample_grad` the key and the batch that gave the "
    "gradient. `svrg(..., check=False)` turns this check off."
)


class SVRGState(NamedTuple):
    """The state of `svrg`.

    Attributes:
        count: the number of steps taken.
        anchor: the point θ̃.
        anchor_grad: the exact gradient there.
        mean: the mean of this period's iterates, if the anchor moves there, or None.
        scale: the largest norm of a gradient so far.

    Example:
        >>> js.optim.svrg().init(jnp.ones(2)).anchor.tolist()
        [1.0, 1.0]
    """

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    anchor: Any
    anchor_grad: Any
    mean: Any
    scale: Array


def svrg(
    period: int = 50, *, anchor: Literal["last", "mean"] = "last", check: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Replace the noisy gradient ĝ(θ) by ĝ(θ) − ĝ(θ̃) + ∇F(θ̃). Chain it first.

    The two draws share their noise, which cancels as θ nears the anchor θ̃. So on a strongly convex
    objective F a constant step size converges linearly.

    `update` takes two more keywords, functions of the parameters: `sample_grad` is ĝ with the key
    and batch that gave the gradient, and `full_grad` is ∇F, called once a period at the new anchor.

    Args:
        period: the number of steps between moves of the anchor.
        anchor: where it moves to: the "last" iterate, or the "mean" of the period's iterates.
        check: whether to raise if something came earlier in the chain. Given optax's keyword
            `grad`, as by `minimize`, this is settled at trace time. Otherwise the incoming gradient
            is compared with `sample_grad` once a period, which also catches a wrong key.

    Returns:
        A transformation for `optax.chain`.

    Example:
        >>> import optax
        >>> exact = lambda x: (x - 2) ** 2
        >>> loss = lambda x, key: exact(x) + x * jax.random.uniform(key, minval=-1)
        >>> optimizer = optax.chain(js.optim.svrg(5), optax.sgd(0.2))
        >>> fit = js.minimize(loss, 0.0, optimizer, key=key, steps=30, exact_loss=exact)
        >>> print(f"{fit.params:.3f}")
        2.000
    """
    if not isinstance(period, Integral) or period < 1:
        raise ValueError(f"`period` must be a positive integer, not {period!r}.")
    if anchor not in ("last", "mean"):
        raise ValueError(f'`anchor` must be "last" or "mean", not {anchor!r}.')

    def init(params: Any) -> SVRGState:
        if _is_masked(params):
            raise ValueError(
                "`svrg` needs all the parameters to call the gradient functions. Chain it before "
                "`optax.partition` or `optax.masked`, not inside."
            )
        # Copies, because callers donate the buffers of the parameters.
        return SVRGState(
            count=jnp.zeros((), jnp.int32),
            anchor=jax.tree.map(jnp.copy, params),
            anchor_grad=optax.tree.zeros_like(params),
            mean=jax.tree.map(jnp.copy, params) if anchor == "mean" else None,
            scale=jnp.zeros((), jnp.float32),
        )

    def update(
        updates: Any,
        state: Any,
        params: Any = None,
        *,
        sample_grad: Callable[[Any], Any] | None = None,
        full_grad: Callable[[Any], Any] | None = None,
        **extra: Any,
    ) -> tuple[Any, SVRGState]:
        if params is None or sample_grad is None or full_grad is None:
            raise ValueError(
                "`svrg` needs update(grads, state, params, sample_grad=..., full_grad=...). "
                "With `minimize`, pass `exact_loss`. Wrappers such as `optax.MultiSteps` may drop "
                "those keywords, so chain `svrg` before them, not inside."
            )
        if check and "grad" in extra and not _same_arrays(updates, extra["grad"]):
            raise ValueError(_NOT_FIRST)

        iterate = updated_part(params, updates)
        mean = None if anchor == "last" else _running_mean(state.mean, iterate, state.count, period)

        def move_anchor() -> tuple[Any, Any]:
            point = jax.tree.map(jnp.copy, iterate if mean is None else mean)
            exact = full_grad(eqx.combine(point, params))
            return optax.tree.cast_like((point, exact), (state.anchor, state.anchor_grad))

        due = state.count % period == 0
        point, exact = cond(due, move_anchor, lambda: (state.anchor, state.anchor_grad))
        control = sample_grad(eqx.combine(point, params))

        scale = state.scale
        if check and "grad" not in extra:
            scale = jnp.maximum(scale, optax.tree.norm(updates).astype(scale.dtype))

            def compare() -> Array:
                # An anchor that has just moved to the last iterate gives the second draw for free.
                return _differ(updates, control if mean is None else sample_grad(params), scale)

            wrong = cond(due, compare, lambda: jnp.array(False))
            updates = refused_if(wrong, updates, _MISMATCH)

        reduced = jax.tree.map(lambda g, c, mu: g - c + mu, updates, control, exact)
        return reduced, SVRGState(optax.safe_increment(state.count), point, exact, mean, scale)

    return optax.GradientTransformationExtraArgs(init, update)


def _running_mean(mean: Any, iterate: Any, count: Array, period: int) -> Any:
    """The mean of the iterates since the anchor last moved, `iterate` included."""
    seen = jnp.where(count == 0, 1, (count - 1) % period + 1)
    return jax.tree.map(lambda old, new: old + (new - old) / seen.astype(old.dtype), mean, iterate)


def _differ(first: Any, second: Any, scale: Array) -> Array:
    """Whether two gradients differ by more than a different order of operations explains."""
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(first))
    # Near the optimum a gradient is what is left after cancellation, so its own norm is no guide.
    return optax.tree.norm(optax.tree.sub(first, second)) > eps**0.25 * scale + eps**0.5


def _same_arrays(first: Any, second: Any) -> bool:
    return list(map(id, jax.tree.leaves(first))) == list(map(id, jax.tree.leaves(second)))


def _is_masked(params: Any) -> bool:
    def masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    return any(map(masked, jax.tree.leaves(params, is_leaf=masked)))
