"""Large coordinates, such as Unix times, in a dtype that cannot hold them.

A stationary kernel sees points relative to an origin, so float32 keeps their differences. The
origin is stored as a rounded part and a remainder, so that it too survives `jit` and a checkpoint.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxspec._jax.control_flow import is_traced
from jaxspec.applications.gp.kernels import AbstractKernel

_SAMPLES = 64


def corner(points: Any, dtype: np.dtype) -> Any:
    """The point nearest 0 in the box around the points, as two parts of shape (2, d)."""
    xp: Any = jnp if isinstance(points, Tracer) else np
    parts = xp.stack(_parts(xp.clip(0, points.min(axis=0), points.max(axis=0)), dtype))
    return jax.lax.stop_gradient(parts) if xp is jnp else parts


def relative(points: Any, origin: Any) -> tuple[Any, Any]:
    """`points` − `origin`, and how far the origin's dtype moves that, at most, along each axis.

    Concrete points are returned in float64.
    """
    if is_traced(points, origin):
        high, low = _parts(points, origin.dtype)
        # The barriers keep XLA from summing in another order.
        high, low = jax.lax.optimization_barrier((high - origin[:1], low - origin[1:]))
        moved = jax.lax.optimization_barrier(high + low)
        return moved, jax.lax.stop_gradient(abs(moved - high - low).max(axis=0, initial=0))
    moved = points - np.asarray(origin, np.float64).sum(axis=0)
    return moved, abs(_parts(moved, origin.dtype)[1]).max(axis=0, initial=0)


def is_blurred(kernel: AbstractKernel, noise: Array, points: Array, rounding: Array) -> Array:
    """Whether rounding moved the points by more than about a thousandth of a length scale.

    The variogram is too small to measure at that distance, so it is taken at 100 to 300 times it.
    """
    sample = points[np.linspace(0, len(points) - 1, _SAMPLES).astype(int)]
    # Uneven multiples keep a periodic kernel from hiding the shift.
    multiples = np.geomspace(100, 300, _SAMPLES, dtype=points.dtype)
    others = jnp.stack([sample, sample + multiples[:, None] * rounding[None, :], sample[::-1]])
    own = jax.vmap(jax.vmap(kernel))(others, others).mean(axis=1)
    cross = jax.vmap(jax.vmap(kernel), (None, 0))(sample, others).mean(axis=1)
    _, near, far = own[0] + own - 2 * cross
    # Beside a large smooth term, a fine one matters if it stands well above the noise.
    allowed = 0.05 * jnp.clip(far, noise, 1e4 * noise) + 100 * jnp.finfo(own.dtype).eps * own[0]
    return near > allowed


def _parts(values: Any, dtype: np.dtype) -> tuple[Any, Any]:
    high = values.astype(dtype)
    return high, (values - high.astype(values.dtype)).astype(dtype)
