"""The loss −log p(y) that `fit` descends, with its gradient and its curvature.

The curvature is the average information (Gilmour, Thompson and Cullis, 1995), which for
C = K + noise · I and α = C⁻¹y is ½ (∂_i C α)ᵀ C⁻¹ (∂_j C α). Its mean is Fisher's information, and
it needs one block solve and no trace.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxspec.applications.gp.model import Model
from jaxspec.arrays import matmul
from jaxspec.functions import log
from jaxspec.methods.base import AbstractMethod
from jaxspec.methods.status import Status
from jaxspec.operators import AbstractOperator, Kernel
from jaxspec.verbs.products import solve

# The least noise, in units of the round-off of a product with K.
_NOISE_FLOOR = 200


class Point(NamedTuple):
    """The loss near one model. The last parameter is the logarithm of the noise."""

    loss: float
    gradient: np.ndarray
    curvature: np.ndarray
    headroom: float
    """The logarithm of the noise over the least that round-off allows."""
    headroom_gradient: np.ndarray
    weights: Array
    is_noisy: bool


class Failure(NamedTuple):
    """Why a model has no loss."""

    cause: str
    is_round_off: bool


def count(model: Model) -> int:
    """The number of parameters."""
    return 1 + sum(leaf.size for leaf in jax.tree.leaves(_trained(model.kernel)))


def moved(model: Model, step: Any) -> Model:
    """The model after a step in its parameters."""
    kernel, noise = _moved_parameters(model.kernel, model.noise, step)
    return model._replace(kernel=kernel, noise=noise)


@eqx.filter_jit
def lifted(model: Model, headroom: np.ndarray) -> Model:
    """The model with its noise raised, if need be, for that much headroom."""
    return model._replace(noise=jnp.fmax(model.noise, _least_noise(model) * jnp.exp(headroom)))


def evaluate(model: Model, method: AbstractMethod, key: Array) -> Point | Failure:
    """An estimate whose loss and gradient are unbiased."""
    # The trend is at its optimum, so the gradient need not follow it.
    model = model.detrended()
    logdet, slopes, result, covariance = _determinant(model, method, key)
    if (status := result.status) == Status.ok:
        (form, gradient, *rest), weights, status = _form(model, method, key, covariance)
        loss = (float(form) + float(logdet) + len(weights) * math.log(2 * math.pi)) / 2
        gradient = (np.asarray(gradient, float) + np.asarray(slopes)) / 2
        parts: list[Any] = [loss, gradient, *(np.asarray(each, float) for each in rest)]
        if status == Status.ok and all(np.isfinite(part).all() for part in parts):
            return Point(*parts, weights=weights, is_noisy=bool(result.scatter > 0))
    # The solve for the curvature has no status of its own, and products with a kernel matrix fail
    # to add up only through round-off.
    causes = Status.ok, Status.not_linear, Status.ill_conditioned, Status.singular
    is_round_off = any(status == cause for cause in causes)
    return Failure(Status[Status.ill_conditioned if is_round_off else status], is_round_off)


@eqx.filter_jit
def _determinant(model: Model, method: AbstractMethod, key: Array) -> tuple:
    """log det C, its gradient and its estimate, and what `_form` can reuse."""

    def logdet(step: Array) -> tuple[Array, Any]:
        covariance = moved(model, step).covariance(key)
        result = method.trace(log, covariance, key)
        return result.value, (result, covariance)

    (value, rest), gradient = jax.value_and_grad(logdet, has_aux=True)(_no_step(model))
    return value, gradient, *rest


@eqx.filter_jit
def _form(model: Model, method: AbstractMethod, key: Array, covariance: AbstractOperator) -> tuple:
    """yᵀC⁻¹y and its gradient, the curvature, the headroom and its gradient; α; and a status."""

    def form(y: Array) -> tuple[Array, Any]:
        forms, status = method.inverse_forms(covariance, y[:, None], key)
        return forms[0], status

    (value, status), doubled = jax.value_and_grad(form, has_aux=True)(model.residuals)
    weights, here = doubled / 2, _no_step(model)
    changes = model.layout.sensitivities(lambda step: moved(model, step).kernel, here, weights)
    changes = changes.at[:, -1].set(model.noise * weights)
    solutions = solve(covariance, changes, 0.02, method=method, throw=False)
    # This form is positive semidefinite however loose the solve.
    curvature = matmul(solutions.T, covariance @ solutions) / 2
    headroom = jax.value_and_grad(lambda step: _headroom(moved(model, step)))(here)
    return (value, -matmul(weights, changes), curvature, *headroom), weights, status


def _headroom(model: Model) -> Array:
    return jnp.log(model.noise / _least_noise(model))


def _least_noise(model: Model) -> Array:
    """A product errs by ε times the root mean square norm of a row of K, found from a few rows."""
    points = model.layout.points
    rows = points[:: -(-len(points) // np.clip(2**19 // len(points), 4, 256))]
    entries = Kernel(model.kernel, rows, points).to_dense()
    unit = jax.lax.stop_gradient(jnp.maximum(abs(entries).max(), model.noise))
    # The last term keeps the derivative finite for a kernel that vanishes.
    norm = unit * jnp.sqrt(jnp.sum((entries / unit) ** 2) / len(rows) + 1e-6)
    epsilon = max(float(jnp.finfo(unit.dtype).eps), 1e-11)
    return _NOISE_FLOOR * model.layout.round_off * epsilon * norm


def _trained(kernel: Any) -> Any:
    return eqx.filter(kernel, eqx.is_inexact_array)


def _no_step(model: Model) -> Array:
    return jnp.zeros(count(model), model.noise.dtype)


@eqx.filter_jit
def _moved_parameters(kernel: Any, noise: Array, step: Array) -> tuple[Any, Array]:
    _, unravel = ravel_pytree(_trained(kernel))
    return kernel.moved(unravel(step[:-1])), noise * jnp.exp(step[-1])
