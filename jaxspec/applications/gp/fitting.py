"""Maximum marginal likelihood, by Newton steps on unbiased gradients.

A fit takes about ten steps, at any scale of the data.
"""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec._jax.errors import Refusal
from jaxspec.applications.gp import objective, start
from jaxspec.applications.gp.layouts import Scattered
from jaxspec.applications.gp.model import Model, as_model
from jaxspec.applications.gp.objective import Failure, Point
from jaxspec.applications.gp.posterior import Posterior, as_given
from jaxspec.methods.auto import Auto
from jaxspec.methods.base import AbstractMethod
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.probes import positive_integer
from jaxspec.verbs.calling import method_and_key

# The curvature takes one column of a block solve for each parameter.
MAX_PARAMETERS = 256
# The longest step in the logarithm of any parameter.
_RADIUS = 1.5
# Curvature, in nats, that stops parameters which the data do not determine from wandering.
_RIDGE = 0.1
# With fewer points, a fit to a subset saves less time than it takes to compile.
_PILOT_ABOVE = 6000


def fit(
    kernel: Any,
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array | None = None,
    noise: ArrayLike | None = None,
    grid: ArrayLike | None = None,
    steps: int = 100,
    mean: float | None = None,
    trend: ArrayLike | None = None,
    guess: bool = True,
    memory: float | None = None,
    method: AbstractMethod | None = None,
) -> Posterior:
    """The posterior under the kernel parameters and the noise that make y most likely.

    It stops when a step would gain less than the probes can resolve, and warns if `steps` run out
    first. The loop runs on the host, around compiled programs, so `fit` cannot be traced.

    Args:
        kernel: The form of the kernel, and a starting point. See `log_likelihood` for `x`, `y`,
            `key`, `grid`, `mean`, `trend` and `memory`.
        noise: A starting noise variance; or a known variance for each point, which is not fitted.
        steps: The most steps to take.
        guess: Whether to start from values read off the data, if they fit better than those given.
        method: The default is `Auto`, whose estimator has from 64 probes to 4 for large grids.

    Returns:
        The posterior, whose `kernel` and `noise` are those found.

    Example:
        >>> from jaxspec.applications import gp
        >>> x = np.arange(8.0)
        >>> posterior = gp.fit(gp.RBF(), x, np.sin(x) + (-1) ** x / 9, method=js.Exact())
        >>> bool(posterior.losses[-1] < posterior.losses[0])
        True
    """
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((kernel, x, y, key))):
        raise TypeError("`fit` cannot be traced. Under jit, use `minimize` on `log_likelihood`.")
    model, _ = as_model(kernel, x, y, 1.0 if noise is None else noise, grid, mean, trend, memory)
    steps, size = positive_integer(steps, "steps"), len(model.residuals)
    count = objective.count(model)
    if count > MAX_PARAMETERS:
        raise ValueError(
            f"`fit` takes up to {MAX_PARAMETERS} parameters, not {count}. For more, use "
            "jaxspec.minimize on gp.log_likelihood, and then gp.condition."
        )

    starts = [model]
    if guess or noise is None:
        values, nugget = start.guess(*map(np.asarray, (model.layout.points, model.residuals)))
        nugget = nugget if model.variances is None else model.noise
        guessed = model._replace(noise=jnp.asarray(nugget, model.noise.dtype))
        starts = [guessed] if noise is None else starts
        starts += [guessed._replace(kernel=model.kernel.guessed(values))] if guess else []
    if guess and size > _PILOT_ABOVE and model.layout.points.shape[1] > 3:
        starts = [_pilot(starts, method, key, steps)]

    model, point, losses, trouble, reserve = _descend(starts, method, key, steps)
    weights = model.undistorted(point.weights)
    is_at_floor = model.variances is None and point.headroom < reserve + np.log(1.5)
    if is_at_floor and model.noise.dtype == np.float32:
        trouble = (
            f"The noise variance stopped at {model.noise:.2g}, the least that float32 allows "
            "here. For less, use float64 data and jax.config.update('jax_enable_x64', True)."
        )
    if trouble:
        warnings.warn(trouble, stacklevel=2)
    return Posterior(
        model.detrended(), weights, as_given(noise, model), jnp.asarray(np.array(losses) / size)
    )


def _pilot(starts: list[Model], method: AbstractMethod | None, key: Any, steps: int) -> Model:
    """A start from fitting a fifth of the points, at a 25th of the cost of a step on them all.

    In few dimensions, thinning could hide the structure between neighbors.
    """
    whole, size = starts[0], len(starts[0].residuals)
    rows = np.random.default_rng(0).permutation(size)[: size // 5]
    data: dict[str, Any] = {
        "layout": Scattered(whole.layout.points[rows], memory=whole.layout.memory),
        "residuals": whole.residuals[rows],
    }
    data["variances"] = None if whole.variances is None else whole.variances[rows]
    data["trend"] = None
    # Five times the points make rows of up to √5 times the norm.
    reserve = np.log(5**0.5 * whole.layout.round_off / data["layout"].round_off)
    found = _descend([each._replace(**data) for each in starts], method, key, steps, reserve).model
    return whole._replace(kernel=found.kernel, noise=found.noise)


class _Descent(NamedTuple):
    model: Model
    point: Point
    losses: list[float]
    trouble: str | None
    reserve: float


def _descend(
    starts: list[Model], given: AbstractMethod | None, key: Any, steps: int, reserve: float = 0.0
) -> _Descent:
    """A trust-region method, from the best of the starts. Every step uses the same probes.

    It keeps a headroom of `reserve`, or of more if the start needed that.
    """
    size = len(starts[0].residuals)
    probes = starts[0].layout.probes
    default = Auto(Chebyshev(probes, max_degree=4096), starts[0].layout.memory)
    method, key = method_and_key(given or default, key)
    model, point, reserve = _best_start(starts, method, key, reserve)

    # Noise in the gradient costs about 1 / (2 · probes) nats for each parameter by itself.
    tolerance = (len(point.gradient) / (2 * probes) if point.is_noisy else 1e-4) + 1e-5 * size
    radius, losses, trouble = _RADIUS, [point.loss], None
    while True:
        least = min(reserve - point.headroom, 0.0) if model.variances is None else None
        step, gain = _newton_step(point, radius, least)
        if gain < tolerance:
            is_held_back = _newton_step(point, _RADIUS, least)[1] > 1 + tolerance
            return _Descent(model, point, losses, trouble if is_held_back else None, reserve)
        if len(losses) > steps:
            trouble = f"The fit had not converged in {steps} steps."
            return _Descent(model, point, losses, trouble, reserve)
        candidate = objective.moved(model, step.astype(model.noise.dtype))
        proposed = objective.evaluate(candidate, method, key)
        if isinstance(proposed, Failure):
            fall, trouble = -np.inf, f"The fit stopped short of the optimum. {proposed.cause}"
        else:
            fall = point.loss - proposed.loss
            # A small change is lost in the noise of the values, but the gradients also measure it.
            if abs(fall) < 0.05 * size**0.5:
                fall = -step @ (point.gradient + proposed.gradient) / 2
            if fall > 0:
                model, point = candidate, proposed
        if fall < gain / 4:
            radius = abs(step).max() / 3
        elif fall > gain / 2:
            radius = min(2 * radius, _RADIUS)
        losses.append(point.loss)


def _best_start(
    starts: list[Model], method: AbstractMethod, key: Array, reserve: float
) -> tuple[Model, Point, float]:
    """The start with the least loss, with its noise raised until round-off lets it be computed."""
    failures: list[Failure] = []
    for headroom in reserve + np.arange(4.0):
        models = [objective.lifted(each, np.asarray(headroom, each.noise.dtype)) for each in starts]
        tried = [(each, objective.evaluate(each, method, key)) for each in models]
        if found := [(each, point) for each, point in tried if isinstance(point, Point)]:
            return *min(found, key=lambda pair: pair[1].loss), headroom
        failures = [point for _, point in tried if isinstance(point, Failure)]
        if not any(failure.is_round_off for failure in failures):
            break
    raise Refusal(f"The likelihood cannot be computed at the starting values. {failures[0].cause}")


def _newton_step(point: Point, radius: float, least: float | None) -> tuple[np.ndarray, float]:
    """The minimum of the quadratic model in a box, and the gain that it predicts.

    The headroom changes by at least `least`. A larger or a smoother kernel uses it up too. With
    `None` the noise is known, and stays.
    """
    if least is None:
        free = np.arange(len(point.gradient)) < len(point.gradient) - 1
        curvature = point.curvature * np.outer(free, free)
        point, least = point._replace(gradient=point.gradient * free, curvature=curvature), -np.inf
    gradient, slopes = point.gradient, point.headroom_gradient
    values, vectors = np.linalg.eigh(point.curvature)
    roots = np.sqrt(np.maximum(values, 0) + _RIDGE)
    matrix, target = (vectors * roots).T, -(gradient @ vectors) / roots
    step = scipy.optimize.lsq_linear(matrix, target, (-radius, radius), method="bvls").x
    if slopes @ step < least:
        # On the limit, the noise follows the other parameters. The loss is then nearly linear in
        # the noise, so in its logarithm it has a curvature that the information leaves out.
        bend = np.sqrt(max(gradient[-1], 0)) * np.eye(len(step))[-1]
        matrix, target = np.vstack([matrix, bend]), np.append(target, 0)
        follow = np.vstack([np.eye(len(step) - 1), -slopes[:-1] / slopes[-1]])
        start = np.append(np.zeros(len(step) - 1), least / slopes[-1])
        free = scipy.optimize.lsq_linear(
            matrix @ follow, target - matrix @ start, (-radius, radius), method="bvls"
        ).x
        step = start + follow @ free
    return step, -gradient @ step - np.sum((matrix @ step) ** 2) / 2
