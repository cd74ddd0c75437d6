"""A model with its data, and the marginal likelihood."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec._jax.devices import compiled
from jaxspec.applications.gp import inputs
from jaxspec.applications.gp.kernels import AbstractKernel, as_kernel, positive
from jaxspec.applications.gp.layouts import AbstractLayout, as_layout
from jaxspec.methods.base import AbstractMethod
from jaxspec.operators import AbstractOperator, Submatrix
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key
from jaxspec.verbs.gaussian import from_covariance


class Model(NamedTuple):
    """A kernel and a noise variance, with data in the order and the dtype of their layout."""

    kernel: AbstractKernel
    noise: Array
    layout: AbstractLayout
    residuals: Array
    """y − mean."""

    def covariance(self, key: Array) -> AbstractOperator:
        """K + noise · I, with its preconditioner."""
        # Without the barrier, XLA spends long folding the data that a jitted caller closes over.
        layout = jax.lax.optimization_barrier(self.layout)
        return layout.covariance(self.kernel, self.noise, jax.random.fold_in(key, 4))


class Frame(NamedTuple):
    """How the user's coordinates became the layout's."""

    origin: tuple[float, ...]
    """Subtracted on the host, so that float32 keeps the differences of large coordinates."""
    grid: tuple[float, ...] | None

    def points(self, x: Any) -> Any:
        """`x` in the layout's coordinates, of shape (m, d)."""
        points, dimension = inputs.as_points(x), len(self.origin)
        if np.ndim(x) == 1 and len(points) == dimension > 1:
            points = points.T
        if points.shape[1] != dimension:
            raise ValueError(
                f"The data have {dimension} coordinates, so x must have shape (m, {dimension}), "
                f"not {np.shape(x)}."
            )
        return points - np.array([self.origin]) if any(self.origin) else points


def pose(
    kernel: Any, x: Any, y: Any, noise: Any, grid: Any, mean: Any
) -> tuple[Model, Frame, np.ndarray | slice]:
    """The checked model, its coordinates, and the order of its rows."""
    kernel, points, dtype = as_kernel(kernel), inputs.as_points(x), inputs.working_dtype(x, y)
    if not len(points):
        raise ValueError("A Gaussian process needs at least one point.")
    targets, mean = inputs.as_targets(y, len(points)), inputs.as_numbers(mean, "mean")
    if mean.ndim:
        raise ValueError(f"`mean` is a scalar, not shape {mean.shape}. Subtract a trend from y.")
    kernel = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, kernel)

    origin = np.zeros(points.shape[1])
    if kernel.is_stationary and not isinstance(points, Tracer):
        origin = np.clip(origin, points.min(axis=0), points.max(axis=0))
    layout, order = as_layout(kernel, points, grid, dtype, origin)
    residuals = jnp.asarray((targets - mean)[order], dtype)
    model = Model(kernel, positive(noise, "noise").astype(dtype), layout, residuals)
    spacing = None if grid is None else tuple(np.broadcast_to(grid, origin.shape).tolist())
    return model, Frame(tuple(origin.tolist()), spacing), order


def log_likelihood(
    kernel: Any,
    x: ArrayLike,
    y: ArrayLike,
    noise: ArrayLike,
    *,
    key: Array | None = None,
    grid: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """An unbiased estimate of log N(y; mean, K + noise · I), with unbiased gradients.

    Args:
        kernel: A kernel, or any function of two points, each a vector of d coordinates.
        x: The points, of shape (n,) or (n, d), in any order and with any repeats.
        y: The n targets.
        noise: The variance of the noise.
        key: As for `gaussian_logpdf`, like `method` and `throw`.
        grid: The spacing of a regular grid in up to three dimensions, for products in O(n log n).
            It may have gaps. If some points are off it, f is interpolated.
        mean: The prior mean, a constant.
    """
    model, *_ = pose(kernel, x, y, noise, grid, mean)
    return delivered(*_log_likelihood(model, *method_and_key(method, key)), throw)


@compiled
def _log_likelihood(model: Model, method: AbstractMethod, key: Array) -> tuple[Array, Any]:
    return from_covariance(method, model.covariance(key), model.residuals, key)


def covariance(
    kernel: Any, x: ArrayLike, noise: ArrayLike, *, grid: ArrayLike | None = None
) -> AbstractOperator:
    """K + noise · I as an operator for the verbs, with its rows in the order of x."""
    model, _, order = pose(kernel, x, np.zeros(len(inputs.as_points(x)), int), noise, grid, 0.0)
    signal = model.layout.signal(model.kernel)
    if isinstance(order, np.ndarray) and np.any(np.diff(order) < 0):
        signal = Submatrix(signal, np.argsort(order))
    return signal.shift(model.noise)
