"""A prior with its data. All that depends on the data is an array, so a checkpoint holds it."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxspec._jax.derivatives import constant
from jaxspec._jax.errors import checked
from jaxspec.applications.gp import coordinates, inputs
from jaxspec.applications.gp.kernels import AbstractKernel, as_kernel, positive
from jaxspec.applications.gp.layouts import AbstractLayout, Order, as_layout
from jaxspec.applications.gp.trend import Trend, as_trend
from jaxspec.arrays import matmul
from jaxspec.methods.auto import Auto
from jaxspec.operators import AbstractOperator, Diagonal, Preconditioned
from jaxspec.verbs.products import solve

# The largest mean square error of interpolation, as a share of the noise variance.
_INTERPOLATION_ERROR = 0.1
_DISTORTIONS = (
    "Rounding x to float32 moves the points too far for this kernel. Use float64 data and "
    "jax.config.update('jax_enable_x64', True), or subtract a nearby origin from x.",
    "The points are off the grid, and its spacing is too wide for this kernel: interpolation errs "
    f"by more than {_INTERPOLATION_ERROR:.0%} of the noise variance. Use a finer `grid`, or none.",
)


class Model(NamedTuple):
    """A kernel and a noise variance, with data in the order and the dtype of their layout."""

    kernel: AbstractKernel
    noise: Array
    """With `variances`, their geometric mean, which serves the preconditioner."""
    layout: AbstractLayout
    residuals: Array
    """y − mean − trend."""
    mean: Array
    origin: Array
    """The layout's points are x − origin, as `coordinates` has it."""
    rounding: Array
    """How far the dtype has moved them, at most, along each axis."""
    variances: Array | None
    """The noise of each point, if it is known."""
    trend: Trend | None

    @property
    def method(self) -> Auto:
        """The default method, within the memory limit."""
        return Auto(memory=self.layout.memory)

    def noisy(self, signal: AbstractOperator) -> AbstractOperator:
        """K plus the covariance of the noise."""
        if self.variances is None:
            return signal.shift(self.noise)
        return signal + Diagonal(self.variances)

    def covariance(self, key: Array | None) -> AbstractOperator:
        """K + noise · I, with its preconditioner."""
        # Without the barrier, XLA spends long folding the data that a jitted caller closes over.
        layout = jax.lax.optimization_barrier(self.layout)
        key = jax.random.key(0) if key is None else key
        fixed = constant((self.kernel, self.noise))
        preconditioner = layout.preconditioner(*fixed, jax.random.fold_in(key, 4))
        return Preconditioned(self.noisy(layout.signal(self.kernel)), preconditioner)

    def detrended(self) -> Model:
        """The model with its most likely trend, β = (HᵀC⁻¹H)⁻¹ HᵀC⁻¹y. A refusal leaves NaN."""
        return self if self.trend is None else _detrended(self, self.trend)

    def information(self, trend: Trend) -> tuple[Array, Array]:
        """C⁻¹H, and the precision HᵀC⁻¹H of the trend's coefficients."""
        solved = solve(
            self.covariance(jax.random.key(0)), trend.basis, method=self.method, throw=False
        )
        return solved, matmul(trend.basis.T, solved)

    def undistorted(self, value: Array, throw: bool = True) -> Array:
        """`value`, unless rounding or interpolation has made this a different model."""
        code = _distortion(constant(self))
        return checked(value, code, _DISTORTIONS) if throw else value * jnp.where(code, jnp.nan, 1)


def as_model(
    kernel: Any,
    x: Any,
    y: Any,
    noise: Any,
    grid: Any,
    mean: Any,
    trend: Any = None,
    memory: float | None = None,
) -> tuple[Model, Order]:
    """The checked model, and the order in which it takes the unmasked rows."""
    kernel, points = as_kernel(kernel), inputs.as_points(x)
    covariates = np.zeros((len(points), 0)) if trend is None else inputs.as_points(trend, "trend")
    if len(covariates) != len(points):
        raise ValueError(f"x has {len(points)} points, but `trend` has {len(covariates)} rows.")
    targets, is_known = inputs.as_column(y, len(points), "y"), np.ndim(noise) > 0
    known = inputs.as_column(noise, len(points), "noise") if is_known else np.ones(len(points))
    points, targets, covariates, known = inputs.observed(points, targets, covariates, known)
    if not len(points):
        raise ValueError("A Gaussian process needs at least one point.")
    dtype, offset = inputs.working_dtype(x, y), _prior_mean(mean, targets)
    kernel = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, kernel)

    origin = np.zeros((2, points.shape[1]), dtype)
    if kernel.is_stationary or grid is not None:
        origin = coordinates.corner(points, dtype)
    centered, rounding = coordinates.relative(points, origin)
    layout, order = as_layout(kernel, points, jnp.asarray(centered, dtype), grid)
    layout = dataclasses.replace(layout, memory=Auto(memory=memory).memory)
    residuals, fitted = jnp.asarray((targets - offset)[order], dtype), None
    if trend is not None:
        fitted, residuals = as_trend(covariates[order], residuals, has_intercept=mean is None)
    variances = positive(known[order], "noise", most_axes=1).astype(dtype) if is_known else None
    noise = positive(noise, "noise") if variances is None else jnp.exp(jnp.log(variances).mean())
    offset, origin, rounding = (jnp.asarray(each, dtype) for each in (offset, origin, rounding))
    rest = offset, origin, rounding, variances, fitted
    return Model(kernel, noise.astype(dtype), layout, residuals, *rest), order


def _prior_mean(given: Any, targets: Any) -> Any:
    """A kernel can absorb a small offset, but one far beyond the spread ruins its conditioning."""
    if given is None:
        wide = targets.astype(jnp.result_type(float) if isinstance(targets, Tracer) else float)
        average, spread = wide.mean(), wide.std()
        return average * ((abs(average) > spread) & (spread > 0))
    mean = inputs.unmasked(inputs.as_numbers(given, "mean"), "mean")
    if mean.ndim:
        raise ValueError(
            f"`mean` is a scalar, not shape {mean.shape}. For covariates, use `trend`."
        )
    return mean


@eqx.filter_jit
def _detrended(model: Model, trend: Trend) -> Model:
    solved, precision = model.information(trend)
    change = jnp.linalg.solve(precision, matmul(model.residuals, solved))
    return model._replace(
        residuals=model.residuals - matmul(trend.basis, change),
        trend=trend._replace(coefficients=trend.coefficients + change),
    )


@eqx.filter_jit
def _distortion(model: Model) -> Array:
    kernel, noise, layout = model.kernel, model.noise, model.layout
    is_coarse = layout.lost_variance(kernel) > _INTERPOLATION_ERROR * noise
    is_blurred = coordinates.is_blurred(kernel, noise, layout.points, model.rounding)
    return jnp.where(is_blurred, 1, 2 * is_coarse)
