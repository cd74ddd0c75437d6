"""The process given its data: means, variances and samples, with no dense n × n factor."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec import operators
from jaxspec._jax.devices import compiled
from jaxspec._jax.memory import require_memory
from jaxspec.applications.gp import coordinates, inputs, layouts
from jaxspec.applications.gp.kernels import AbstractKernel
from jaxspec.applications.gp.model import Model, as_model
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
    losses: Array | None
    """After `fit`: the estimated −log likelihood per point, at the start and after each step."""

    @property
    def kernel(self) -> AbstractKernel:
        """The prior's kernel."""
        return self.model.kernel

    @property
    def noise(self) -> Array:
        """The variance of the noise."""
        return self.model.noise

    @property
    def prior_mean(self) -> Array:
        """The prior's constant mean."""
        return self.model.mean

    def mean(self, x: ArrayLike) -> Array:
        """The posterior mean at each of m points."""
        points = self._points(x)
        if not len(points):
            return jnp.zeros(0, self.weights.dtype)
        if self._is_worth_a_grid(points):
            return self.prior_mean + _tail_product(self.kernel, *self._joint(points), self.weights)
        return self.prior_mean + _mean(self.model, self.weights, self._cast(points))

    def variance(self, x: ArrayLike) -> Array:
        """The posterior variance at each of m points, never negative. Each costs a solve."""
        points = self._cast(self._points(x))
        return _checked(_variance(self.model, points)) if len(points) else points[:, 0]

    def sample(self, x: ArrayLike, key: Array, count: int | None = None) -> Array:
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
        samples = self.mean(x)[None, :] + _checked(errors).T
        return samples[0] if count is None else samples

    def __repr__(self) -> str:
        return f"Posterior({self.kernel!r}, noise={self.noise}, {len(self.weights)} points)"

    def _points(self, x: ArrayLike) -> Any:
        origin = self.model.origin
        return coordinates.relative(inputs.as_queries(x, origin.shape[1]), origin)[0]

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
    model, _ = as_model(kernel, x, y, noise, grid, mean)
    return Posterior(model, _checked(model.undistorted(_weights(model))), None)


def _checked(result: Array) -> Array:
    """A solve that was refused inside a compiled program left NaN."""
    return raising(result, first_failure((jnp.isnan(result).any(), Status.ill_conditioned)))


def _solver(model: Model) -> tuple[AbstractOperator, Callable[[Array], Array]]:
    covariance = model.covariance(jax.random.key(0))
    return covariance, lambda block: solve(covariance, block, throw=False)


@compiled
def _weights(model: Model) -> Array:
    return _solver(model)[1](model.residuals)


@compiled
def _mean(model: Model, weights: Array, points: Array) -> Array:
    return model.layout.cross(model.kernel, points).rmatmat(weights[:, None])[:, 0]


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
    prior = damped_root(signal, white, model.noise / 100)
    data = prior[rows[:size]] + model.noise**0.5 * jax.random.normal(keys[1], (size, count), dtype)
    weights = jnp.zeros_like(prior).at[rows[:size]].set(_solver(model)[1](data))
    return (prior - signal @ weights)[rows[size:]]
