"""The process given its data: means, variances and samples, with no dense n × n factor."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec import operators
from jaxspec._jax.devices import compiled
from jaxspec._jax.memory import require_memory
from jaxspec.applications.gp import coordinates, inputs, layouts
from jaxspec.applications.gp.kernels import AbstractKernel
from jaxspec.applications.gp.model import Model, as_model
from jaxspec.applications.gp.trend import Trend
from jaxspec.arrays import matmul
from jaxspec.methods.chebyshev.root import damped_root
from jaxspec.methods.checks import as_key
from jaxspec.methods.status import Status, first_failure, raising
from jaxspec.operators import AbstractOperator
from jaxspec.operators.tiles import pieces
from jaxspec.probes import positive_integer
from jaxspec.verbs.products import solve

# The entries of one block of right-hand sides.
_BLOCK_ENTRIES = 2**22
# Up to this many points, samples come from their dense posterior covariance.
_DENSE_SAMPLES = 1024
# Past this many kernel values, means at the nodes of a grid come from one product with it.
_DIRECT_ENTRIES = 2**28


class Posterior(eqx.Module):
    """The distribution of mean + f(x) given the data. Add `noise` for that of a new y.

    With C = K + noise · I and k = k(data, x), its mean is mean + kᵀC⁻¹(y − mean), and its variance
    is k(x, x) − kᵀC⁻¹k. It is a pytree, and `fit` and `condition` return it.

    Example:
        >>> from jaxspec.applications import gp
        >>> posterior = gp.condition(gp.RBF(), [0, 3], [1, 0], 0.1)
        >>> print(f"{posterior.mean(0)[0]:.3f} {posterior.variance(0)[0]:.3f}")
        0.909 0.091
    """

    model: Model
    weights: Array
    """(K + noise · I)⁻¹ (y − mean)."""
    known_noise: Array | None
    """The variance of each point, if they were given, in the order of x."""
    losses: Array | None
    """After `fit`: the estimated −log likelihood per point, at the start and after each step."""

    @property
    def kernel(self) -> AbstractKernel:
        """The prior's kernel."""
        return self.model.kernel

    @property
    def noise(self) -> Array:
        """The variance of the noise, or of each point's if those were given."""
        return self.model.noise if self.known_noise is None else self.known_noise

    @property
    def prior_mean(self) -> Array:
        """The prior's constant mean."""
        return self.model.mean

    def mean(self, x: ArrayLike, *, trend: ArrayLike | None = None) -> Array:
        """The posterior mean at each of m points. `trend` holds their covariates, if any."""
        points = self._points(x)
        if not len(points):
            return jnp.zeros(0, self.weights.dtype)
        prior = self.prior_mean
        if (fitted := self._trend(trend)) is not None:
            prior += matmul(fitted.at(trend, len(points)), fitted.coefficients)
        if self._is_worth_a_grid(points):
            return prior + _tail_product(self.kernel, *self._joint(points), self.weights)
        return prior + _mean(self.model, self.weights, self._cast(points))

    def variance(self, x: ArrayLike, *, trend: ArrayLike | None = None) -> Array:
        """The variance at each of m points, with the trend's. Each costs a solve."""
        points = self._cast(self._points(x))
        if not len(points):
            return points[:, 0]
        root = self._trend_root(points, trend)
        return _checked(_variance(self.model, points) + jnp.sum(root**2, axis=1))

    def sample(
        self, x: ArrayLike, key: Array, count: int | None = None, *, trend: ArrayLike | None = None
    ) -> Array:
        """One joint draw at m points, of shape (m,), or `count` of them, of shape (count, m)."""
        points, key = self._points(x), as_key(key)
        draws = 1 if count is None else positive_integer(count, "count")
        # A solve holds about eight blocks of this size.
        needed = 8 * self.weights.dtype.itemsize * draws * (len(points) + len(self.weights))
        require_memory(needed, f"{draws:,} draws at {len(points):,} points", "Take fewer a call.")
        if not len(points):
            errors = jnp.zeros((0, draws), self.weights.dtype)
        elif len(points) <= _DENSE_SAMPLES:
            errors = _dense_errors(self.model, self._cast(points), key, draws)
        else:
            errors = _pathwise_errors(self.model, *self._joint(points), key, draws)
        if len(points) and (root := self._trend_root(self._cast(points), trend)).size:
            white = jax.random.normal(jax.random.fold_in(key, 2), (len(root.T), draws), root.dtype)
            errors += matmul(root, white)
        samples = self.mean(x, trend=trend)[None, :] + _checked(errors).T
        return samples[0] if count is None else samples

    def __repr__(self) -> str:
        return f"Posterior({self.kernel!r}, noise={self.noise}, {len(self.weights)} points)"

    def _points(self, x: ArrayLike) -> Any:
        origin = self.model.origin
        return coordinates.relative(inputs.as_queries(x, origin.shape[1]), origin)[0]

    def _trend(self, covariates: Any) -> Trend | None:
        if (covariates is None) != (self.model.trend is None):
            raise TypeError("Pass `trend` for the new points if, and only if, the data had one.")
        return self.model.trend

    def _trend_root(self, points: Array, covariates: Any) -> Array:
        """R, where the uncertainty of the trend adds R Rᵀ to the covariance at the points."""
        if (fitted := self._trend(covariates)) is None:
            return points[:, :0]
        return _trend_root(self.model, fitted, points, fitted.at(covariates, len(points)))

    def _cast(self, points: Any) -> Array:
        return jnp.asarray(points, self.weights.dtype)

    def _is_worth_a_grid(self, points: Any) -> bool:
        if len(points) * len(self.weights) <= _DIRECT_ENTRIES:
            return False
        if isinstance(points, Tracer) or isinstance(self.weights, Tracer):
            return False
        return self.model.layout.holds(points)

    def _joint(self, points: Any) -> tuple[layouts.AbstractLayout, Array]:
        """A layout of the data and then `points`, and the row of each in it."""
        layout, order = self.model.layout.joined(points)
        return layout, jnp.argsort(jnp.arange(len(layout.points))[order])


def condition(
    kernel: Any,
    x: ArrayLike,
    y: ArrayLike,
    noise: ArrayLike,
    *,
    grid: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    trend: ArrayLike | None = None,
    memory: float | None = None,
) -> Posterior:
    """The posterior for this kernel and noise, from one solve with K + noise · I.

    Args:
        kernel: As for `log_likelihood`, like all the other arguments.

    Returns:
        The posterior, with `mean`, `variance` and `sample`.

    Example:
        >>> from jaxspec.applications import gp
        >>> print(f"{gp.condition(gp.RBF(), [0, 3], [1, 0], 0.1).mean(0)[0]:.3f}")
        0.909
    """
    model, _ = as_model(kernel, x, y, noise, grid, mean, trend, memory)
    model = model.detrended()
    weights = _checked(model.undistorted(_weights(model)))
    return Posterior(model, weights, as_given(noise, model), None)


def as_given(noise: Any, model: Model) -> Array | None:
    """Known variances in the order of x. A masked one stays NaN, which no call accepts."""
    if model.variances is None:
        return None
    values = inputs.as_numbers(noise, "noise")
    return jnp.asarray(
        np.ma.filled(values, np.nan) if np.ma.isMA(values) else values, model.noise.dtype
    )


def _checked(result: Array) -> Array:
    """A solve that was refused inside a compiled program left NaN."""
    return raising(result, first_failure((jnp.isnan(result).any(), Status.ill_conditioned)))


def _solver(model: Model) -> tuple[AbstractOperator, Callable[[Array], Array]]:
    covariance = model.covariance(jax.random.key(0))
    return covariance, lambda block: solve(covariance, block, method=model.method, throw=False)


@compiled
def _weights(model: Model) -> Array:
    return _solver(model)[1](model.residuals)


@compiled
def _mean(model: Model, weights: Array, points: Array) -> Array:
    return model.layout.cross(model.kernel, points).rmatmat(weights[:, None])[:, 0]


@compiled
def _trend_root(model: Model, trend: Trend, points: Array, basis: Array) -> Array:
    """(h − kᵀC⁻¹H) L⁻ᵀ, for L Lᵀ = HᵀC⁻¹H."""
    solved, precision = model.information(trend)
    unexplained = basis - model.layout.cross(model.kernel, points).rmatmat(solved)
    return jnp.linalg.solve(jnp.linalg.cholesky(precision), unexplained.T).T


@compiled
def _tail_product(
    kernel: AbstractKernel, joint: layouts.AbstractLayout, rows: Array, weights: Array
) -> Array:
    spread = jnp.zeros(len(rows), weights.dtype).at[rows[: len(weights)]].set(weights)
    return (joint.signal(kernel) @ spread)[rows[len(weights) :]]


def _in_blocks(fn: Callable[[Array], Array], points: Array, rows: int) -> Array:
    """`fn` on equal blocks of the points, with its results joined along their first axis."""
    results = jax.lax.map(fn, pieces(points, "edge", max(_BLOCK_ENTRIES // rows, 1)))
    return jax.lax.collapse(results, 0, 2)[: len(points)]


@compiled
def _variance(model: Model, points: Array) -> Array:
    """k(x, x) − 2 kᵀu + uᵀ(K + noise · I)u: the error of the predictor u, least at the solution."""
    covariance, inverse = _solver(model)

    def block(points: Array) -> Array:
        cross = model.layout.cross(model.kernel, points).to_dense()
        predictor = inverse(cross)
        explained = jnp.sum(predictor * (2 * cross - covariance @ predictor), axis=0)
        return jax.vmap(model.kernel)(points, points) - explained

    return jnp.maximum(_in_blocks(block, points, len(model.residuals)), 0)


@compiled
def _dense_errors(model: Model, points: Array, key: Array, count: int) -> Array:
    """Draws of f − its posterior mean, of shape (m, count)."""
    _, inverse = _solver(model)
    everywhere = model.layout.cross(model.kernel, points)

    def block(points: Array) -> Array:
        return everywhere.rmatmat(inverse(model.layout.cross(model.kernel, points).to_dense())).T

    prior = operators.Kernel(model.kernel, points).to_dense()
    values, vectors = jnp.linalg.eigh(prior - _in_blocks(block, points, len(model.residuals)))
    white = jax.random.normal(key, (len(points), count), points.dtype)
    return matmul(vectors, jnp.sqrt(jnp.maximum(values, 0))[:, None] * white)


@compiled
def _pathwise_errors(
    model: Model, joint: layouts.AbstractLayout, rows: Array, key: Array, count: int
) -> Array:
    """The same by Matheron's rule: a prior draw, less its prediction from its own noisy data."""
    size, dtype, keys = len(model.residuals), model.noise.dtype, jax.random.split(key)
    signal = joint.signal(model.kernel)
    white = jax.random.normal(keys[0], (len(rows), count), dtype)
    noise = model.noise if model.variances is None else model.variances[:, None]
    prior = damped_root(signal, white, noise.min() / 100)
    data = prior[rows[:size]] + noise**0.5 * jax.random.normal(keys[1], (size, count), dtype)
    weights = jnp.zeros_like(prior).at[rows[:size]].set(_solver(model)[1](data))
    return (prior - signal @ weights)[rows[size:]]
