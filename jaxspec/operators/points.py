"""The points of a kernel: converting them without moving them, and moving them differentiably."""

import contextlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec._jax.closures import Closure
from jaxspec._jax.errors import checked
from jaxspec.arrays import floating, unmasked

# The share of their spacing by which rounding may move points that are centered, and points that
# have lost digits to a distant origin, which the user can win back.
_TOLERATED, _TOLERATED_OFF_CENTER = 3e-2, 1e-3
# Sums of squared differences of larger integers can wrap around in 32 bits.
_LARGEST_SQUARED = 2**12

_NOT_DIFFERENTIABLE = (
    "The kernel takes a root of 0 between coincident points, so autodiff has no derivative in the "
    "points there. Add a tiny constant inside the root, or use a kernel of "
    "jaxspec.applications.gp. Derivatives in the kernel's parameters need neither."
)


def as_points(x: Any, k: Callable[[Array, Array], Any]) -> Array:
    """`x` as an array of points for `k`. Integers stay integers where they can, to be labels."""
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x)):
        return jnp.asarray(x)
    host = unmasked(x)
    if host.dtype.kind in "biufc" and host.dtype == jax.dtypes.canonicalize_dtype(host.dtype):
        return jnp.asarray(host)
    if host.dtype.kind in "iu":
        largest = abs(host.astype(float)).max(initial=0)
        if largest <= _LARGEST_SQUARED or (largest < 2**31 and not _takes_floats(k, host)):
            return jnp.asarray(host, jnp.int32)
    points = floating(host)
    if host.ndim and host.size and points.dtype == jnp.float32:
        _require_unmoved(host.reshape(len(host), -1).astype(float))
    return points


def _takes_floats(k: Callable[[Array, Array], Any], points: np.ndarray) -> bool:
    point = jax.ShapeDtypeStruct(points.shape[1:], jnp.float32)
    with contextlib.suppress(TypeError, IndexError):
        Closure(k, point, point)
        return True
    return False


def _require_unmoved(points: np.ndarray) -> None:
    """Compare the rounding of each coordinate to float32 with the spacing of the points."""
    for coordinate in points.T:
        values = np.unique(coordinate[np.isfinite(coordinate)])
        if len(values) < 2:
            continue
        moved = abs(values - values.astype(np.float32)).max()
        # Points in d dimensions lie n^(1 − 1/d) times as far apart as their projections on an axis.
        spacing = np.median(np.diff(values)) * len(values) ** (1 - 1 / points.shape[1])
        is_off_center = moved > 8 * np.finfo(np.float32).eps * np.ptp(values)
        if moved > spacing * (_TOLERATED_OFF_CENTER if is_off_center else _TOLERATED):
            raise ValueError(
                f"Rounding to float32 would move the points by up to {moved:.3g}, and they are "
                f"about {spacing:.3g} apart. Subtract an origin from them first, or call "
                "jax.config.update('jax_enable_x64', True). To accept it, pass float32 points."
            )


@eqx.filter_custom_jvp
def differentiable(points: Any, function: Closure) -> Any:
    """The points (x, x2), whose derivative is refused if `function` has none at some pair."""
    return points


@differentiable.def_jvp
def differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    (x, x2), function = jax.lax.stop_gradient(primals)

    def is_singular(point: Array) -> Array:
        def row(point: Array) -> Array:
            return jax.vmap(function, (None, 0))(point, x if x2 is None else x2)

        return ~jnp.isfinite(jax.jvp(row, (point,), (jnp.ones_like(point),))[1]).all()

    failed = jax.lax.map(is_singular, x).any()
    changes = jax.tree.map(lambda t: checked(t, failed, (_NOT_DIFFERENTIABLE,)), tangents[0])
    return primals[0], changes
