"""From data as people hold it to checked arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer


def as_numbers(values: Any, name: str) -> Any:
    """A tracer as it is, and anything else as a finite NumPy array that keeps its precision."""
    if isinstance(values, Tracer):
        return values
    array = np.asarray(values)
    if array.dtype.kind in "mMc":
        raise TypeError(
            f"{name} must hold real numbers, not {array.dtype}. Give times in a unit of your "
            "choice, as in (t - t.min()) / np.timedelta64(1, 'h')."
        )
    try:
        array = array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers, with none missing: {error}.") from error
    bad = np.argwhere(~np.isfinite(np.atleast_1d(array)))
    if len(bad):
        raise ValueError(
            f"{name} holds {len(bad)} NaN or infinite values, the first in row {bad[0, 0]}. "
            "Drop those rows from x and y; a grid may have gaps."
        )
    return array


def as_points(x: Any) -> Any:
    """Points of shape (n, d), from those or from n numbers."""
    points = as_numbers(x, "x")
    if points.ndim > 2 or 0 in points.shape[1:]:
        raise ValueError(
            f"x has shape (n,) or (n, d), not {points.shape}. For a mesh, use x.reshape(-1, d)."
        )
    return points if points.ndim == 2 else points.reshape(-1, 1)


def as_targets(y: Any, count: int) -> Any:
    """One target for each of `count` points."""
    targets = as_numbers(y, "y")
    if targets.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"x has {count} points, so y must have shape ({count},), not {targets.shape}."
        )
    return targets.reshape(count)


def working_dtype(*arrays: Any) -> np.dtype:
    """float32 if every floating input is, and otherwise JAX's default."""
    dtypes = [x.dtype if isinstance(x, Tracer) else np.asarray(x).dtype for x in arrays]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    is_single = floats and all(dtype.itemsize <= 4 for dtype in floats)
    return np.dtype(np.float32) if is_single else jax.dtypes.canonicalize_dtype(np.float64)
