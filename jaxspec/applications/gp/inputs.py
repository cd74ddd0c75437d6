"""From data as people hold it to checked arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxspec._jax.memory import require_memory

# A fit holds about this many bytes for each number in its data, mostly in blocks of probes.
_BYTES_PER_NUMBER = 64


def as_numbers(values: Any, name: str) -> Any:
    """A tracer, or a NumPy masked array that keeps its precision and is finite where unmasked."""
    if isinstance(values, Tracer):
        return values.astype(int) if values.dtype.kind in "bu" else values
    size = math.prod(getattr(values, "shape", ()))
    require_memory(_BYTES_PER_NUMBER * size, f"the {size:,} numbers in {name}", "Pass fewer.")
    array = np.ma.asarray(values)
    if array.dtype.kind in "mMc":
        raise TypeError(
            f"{name} must hold real numbers, not {array.dtype}. Give times in a unit of your "
            "choice, as in (t - t.min()) / np.timedelta64(1, 'h')."
        )
    try:
        array = array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers, with none missing: {error}.") from error
    bad = np.argwhere(~np.isfinite(np.atleast_1d(array.filled(0))))
    if len(bad):
        raise ValueError(
            f"{name} holds {len(bad)} NaN or infinite values, the first in row {bad[0, 0]}. "
            "Drop or mask those rows; a grid may have gaps."
        )
    return array


def as_points(x: Any, name: str = "x") -> Any:
    """Rows of shape (n, d), from those or from n numbers."""
    points = as_numbers(x, name)
    if points.ndim > 2 or 0 in points.shape[1:]:
        raise ValueError(
            f"{name} has shape (n,) or (n, d), not {points.shape}. For a mesh, use "
            f"{name}.reshape(-1, d)."
        )
    return points if points.ndim == 2 else points.reshape(-1, 1)


def as_column(values: Any, count: int, name: str) -> Any:
    """One number for each of `count` points."""
    column = as_numbers(values, name)
    if column.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"x has {count} points, so {name} must have shape ({count},), not {column.shape}."
        )
    return column.reshape(count)


def as_queries(x: Any, width: int, name: str = "x") -> Any:
    """Rows of shape (m, width) at which to predict. A vector of that width is one row."""
    points = unmasked(as_points(x, name), name)
    if np.ndim(x) == 1 and len(points) == width > 1:
        points = points.T
    if points.shape[1] != width:
        raise ValueError(
            f"{name} had {width} columns in the data, so it must have shape (m, {width}), not "
            f"{np.shape(x)}."
        )
    return points


def unmasked(values: Any, name: str) -> Any:
    """A plain array, where every entry needs an answer."""
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries, which have no value here. Leave them out.")
    return _data(values)


def observed(*columns: Any) -> list[Any]:
    """Plain arrays, without the rows in which any of them is masked."""
    masks = [each.mask.reshape(len(each), -1) for each in columns if np.ma.is_masked(each)]
    rows = np.flatnonzero(~np.hstack(masks).any(axis=1)) if masks else slice(None)
    return [_data(each)[rows] for each in columns]


def working_dtype(*arrays: Any) -> np.dtype:
    """float32 if every floating input is, and otherwise JAX's default."""
    dtypes = [x.dtype if isinstance(x, Tracer) else np.asarray(x).dtype for x in arrays]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    is_single = floats and all(dtype.itemsize <= 4 for dtype in floats)
    return np.dtype(np.float32) if is_single else jax.dtypes.canonicalize_dtype(np.float64)


def _data(values: Any) -> Any:
    return values if isinstance(values, Tracer) else np.asarray(values)
