"""A linear trend Hβ in covariates, fitted by generalized least squares (universal kriging)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxspec.applications.gp import coordinates, inputs
from jaxspec.arrays import matmul


class Trend(NamedTuple):
    """The functions h = (1, covariates − origin) · transform, orthonormal on the data."""

    basis: Array
    """H, which is h at the data."""
    coefficients: Array
    origin: Array
    transform: Array

    def at(self, covariates: Any, count: int) -> Array:
        """h at `count` new points."""
        rows = inputs.as_queries(covariates, self.origin.shape[1], "trend")
        if len(rows) != count:
            raise ValueError(f"x has {count} points, but `trend` has {len(rows)} rows.")
        moved = jnp.asarray(coordinates.relative(rows, self.origin)[0], self.basis.dtype)
        return self.transform[:1] + matmul(moved, self.transform[1:])


def as_trend(covariates: Any, residuals: Array, has_intercept: bool) -> tuple[Trend, Array]:
    """The trend by ordinary least squares, and what it leaves of the residuals."""
    if isinstance(covariates, Tracer):
        raise TypeError("`trend` cannot be traced. Close over it instead of passing it to jit.")
    dtype = residuals.dtype
    origin = coordinates.corner(covariates, dtype) * has_intercept
    moved = coordinates.relative(covariates, origin)[0]
    design = np.column_stack([np.full(len(moved), has_intercept), moved])
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1
    _, values, vectors = np.linalg.svd(design / norms, full_matrices=False)
    # A covariate that repeats the others, such as a second column of ones, adds nothing.
    is_kept = values > 10 * np.finfo(covariates.dtype).eps * values[0]
    if np.any(values[is_kept] < 1000 * np.finfo(dtype).eps * values[0]):
        raise ValueError(f"The columns of `trend` are too nearly dependent for {dtype}: drop one.")
    transform = (vectors[is_kept].T / values[is_kept] / norms[:, None]).astype(dtype)
    basis = jnp.asarray(design @ transform, dtype)
    coefficients = matmul(residuals, basis)
    trend = Trend(basis, coefficients, jnp.asarray(origin), jnp.asarray(transform))
    return trend, residuals - matmul(basis, coefficients)
