"""How much of a stochastic gradient is signal."""

import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxspec.optim.trees import split


def gradient_noise(
    loss: Callable[[Any, Array], Array], params: Any, *, key: Array, draws: int = 16
) -> Array:
    """‖noise‖ / ‖mean‖ of one draw g of the gradient: (E ‖g − E g‖²)^½ / ‖E g‖.

    Well under 1, each step goes downhill. At r above 1, it takes about r² steps, or r² times the
    probes, for the signal to show. The mean of the draws is itself noisy, so ‖E g‖² is estimated
    without bias by ‖ḡ‖² − variance / draws.

    Args:
        loss: `loss(params, key)`, a real scalar, as for `minimize`.
        params: A pytree. All its floating-point leaves count as one vector.
        key: A random key.
        draws: The number of gradients. They can tell ratios up to about √draws apart, and more
            when there are many parameters.

    Returns:
        A scalar: 0 for an exact gradient, and infinite if the draws show no signal.

    Example:
        >>> loss = lambda x, key: jnp.sum(x * (1 + 0.5 * jax.random.normal(key, x.shape)))
        >>> print(f"{js.optim.gradient_noise(loss, jnp.zeros(1000), key=key):.1f}")
        0.5
    """
    if not isinstance(draws, numbers.Integral) or draws < 2:
        raise ValueError(f"A variance needs a whole number of draws from 2 up, not {draws!r}.")
    moving, fixed = split(params)
    if not jax.tree.leaves(moving):
        raise ValueError("`params` has no floating-point leaves, so there is no gradient.")
    return _ratio(loss, moving, fixed, jax.random.split(key, draws))


@eqx.filter_jit
def _ratio(loss: Callable[[Any, Array], Array], moving: Any, fixed: Any, keys: Array) -> Array:
    gradient = jax.grad(lambda moving, key: loss(eqx.combine(moving, fixed), key))

    def add(state: tuple, key: Array) -> tuple[tuple, None]:
        """Welford's update, of the mean and of the root of the sum of squared deviations."""
        count, mean, spread = state[0] + 1, *state[1:]
        change = ravel_pytree(gradient(moving, key))[0].astype(mean.dtype) - mean
        spread = jnp.hypot(spread, jnp.sqrt(1 - 1 / count) * _norm(change))
        return (count, mean + change / count, spread), None

    zeros = jnp.zeros_like(flat := ravel_pytree(moving)[0], jnp.result_type(flat, jnp.float32))
    zero = _norm(zeros)
    (count, mean, spread), _ = lax.scan(add, (zero, zeros, zero), keys)
    signal = (_norm(mean) / spread) ** 2 * (count - 1) - 1 / count
    return jnp.where(spread == 0, 0, 1 / jnp.sqrt(jnp.maximum(signal, 0)))


def _norm(vector: Array) -> Array:
    """Scaled first, so that no square leaves the range of float32."""
    unit = jnp.max(abs(vector), initial=jnp.finfo(vector.dtype).tiny)
    return unit * jnp.linalg.norm(vector / unit)
