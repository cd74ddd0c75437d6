"""The marginal likelihood, and the covariance of the data."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax.devices import compiled
from jaxspec.applications.gp import inputs
from jaxspec.applications.gp.model import Model, as_model
from jaxspec.methods.base import AbstractMethod
from jaxspec.operators import AbstractOperator, Diagonal, Submatrix
from jaxspec.verbs.calling import delivered, method_and_key
from jaxspec.verbs.gaussian import from_covariance


def log_likelihood(
    kernel: Any,
    x: ArrayLike,
    y: ArrayLike,
    noise: ArrayLike,
    *,
    key: Array | None = None,
    grid: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    trend: ArrayLike | None = None,
    memory: float | None = None,
    method: AbstractMethod | None = None,
    throw: bool = True,
) -> Array:
    """An unbiased estimate of log N(y; mean, K + noise · I), with unbiased gradients.

    Args:
        kernel: A kernel, or any function of two points, each a vector of d coordinates.
        x: The points, of shape (n,) or (n, d), in any order and with any repeats.
        y: The n targets. A row that is masked in x or y is left out.
        noise: The variance of the noise, or one for each point.
        key: Draws the probes.
        grid: The spacing of a regular grid in up to three dimensions, for products in O(n log n).
            It may have gaps. If some points are off it, f is interpolated.
        mean: The prior mean, a constant. The default is 0, or the mean of y if that exceeds its
            standard deviation.
        trend: Covariates of shape (n,) or (n, p). The mean gains the linear trend in them that is
            most likely, with an intercept unless `mean` is given.
        memory: The bytes that storing or factoring K may take. Beyond them, each product computes
            K in tiles. The default stays well within the device's memory.
        method: How the determinant and the solve are computed. The default is `Auto`.
        throw: Whether a refusal raises. Otherwise the result is NaN.

    Returns:
        A scalar.

    Example:
        >>> from jaxspec.applications import gp
        >>> value = gp.log_likelihood(gp.RBF(), [0, 3], [1, 0], 0.1, method=js.Exact())
        >>> print(f"{value:.3f}")
        -2.388
    """
    model, _ = as_model(kernel, x, y, noise, grid, mean, trend, memory)
    value, status = _log_likelihood(model.detrended(), *method_and_key(method or model.method, key))
    return delivered(model.undistorted(value, throw), status, throw)


@compiled
def _log_likelihood(model: Model, method: AbstractMethod, key: Array | None) -> tuple[Array, Any]:
    return from_covariance(method, model.covariance(key), model.residuals, key)


def covariance(
    kernel: Any, x: ArrayLike, noise: ArrayLike, *, grid: ArrayLike | None = None
) -> AbstractOperator:
    """K + noise · I, where K_ij = k(x_i, x_j).

    Args:
        kernel: As for `log_likelihood`, like `x`, `noise` and `grid`.

    Returns:
        An operator for the verbs, with its rows in the order of x.

    Example:
        >>> from jaxspec.applications import gp
        >>> gp.covariance(gp.RBF(), [0, 100], 0.5).to_dense().tolist()
        [[1.5, 0.0], [0.0, 1.5]]
    """
    count = len(inputs.unmasked(inputs.as_points(x), "x"))
    inputs.unmasked(inputs.as_numbers(noise, "noise"), "noise")
    model, order = as_model(kernel, x, np.zeros(count, int), noise, grid, 0.0)
    signal = model.layout.signal(model.kernel)
    rows = np.argsort(np.arange(count)[order])
    if np.any(np.diff(rows) < 0):
        signal = Submatrix(signal, rows)
    if model.variances is not None:
        return signal + Diagonal(model.undistorted(model.variances)[rows])
    return signal.shift(model.undistorted(model.noise))
