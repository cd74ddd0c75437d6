"""Averages under the weights exp(s λ) / Z, from spectral measures that share their probes.

Each is a smooth function of a few sums. To first order its error is that of one sum, of a function
with mean zero, so the error bars include the correlation between numerator and denominator.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.functions import SpectralFunction
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.measure import AbstractMeasure
from jaxspec.methods.status import Status, combined, first_failure, poisoned


class Averages(NamedTuple):
    """log Z, the mean eigenvalue, the entropy of the weights, and the mean of each observable."""

    log_z: Array
    mean: Array
    entropy: Array
    expectations: Array


@compiled
def log_partition(measure: AbstractMeasure, scales: Array) -> tuple[Array, Any]:
    """log Z for each scale s, and a status."""

    def one(scale: Array) -> tuple[Array, Any]:
        origin = _origin(measure, scale)
        total = _sum(measure, scale, origin, jnp.array([1, 0], scale.dtype))
        status = _logarithm_status(total)
        return poisoned(jnp.log(total.value) + scale * origin, status), status

    values, statuses = jax.vmap(one)(scales.ravel())
    return values.reshape(scales.shape), _first(statuses)


@compiled
def averages(measures: Sequence[AbstractMeasure], scales: Array) -> tuple[Averages, Averages, Any]:
    """The averages for each scale, their standard errors, and a status.

    The first measure is that of the identity, and the others are those of the observables.
    """
    plain, *weighted = measures

    def one(scale: Array) -> tuple[Averages, Averages, Any]:
        origin, lines = _origin(plain, scale), jnp.eye(2, dtype=scale.dtype)

        def sums(measure: AbstractMeasure, lines: Array) -> Estimate:
            return jax.vmap(lambda line: _sum(measure, scale, origin, line))(lines)

        both = sums(plain, lines)
        total = jax.tree.map(lambda leaf: leaf[0], both)
        z, offset = total.value, both.value[1] / total.value
        deviation = lines[1] - offset * lines[0]
        spreads = sums(plain, jnp.stack([deviation, lines[0] - scale * deviation])).stderr
        means = [_sum(each, scale, origin, lines[0]).value / z for each in weighted]
        scatter = [
            _sum(each.minus(mean, plain), scale, origin, lines[0]).stderr
            for each, mean in zip(weighted, means, strict=True)
        ]
        values = Averages(
            jnp.log(z) + scale * origin,
            origin + offset,
            jnp.log(z) - scale * offset,
            jnp.array(means, z.dtype),
        )
        errors = Averages(total.stderr, spreads[0], spreads[1], jnp.array(scatter, z.dtype))
        status = _logarithm_status(total)
        errors = constant(jax.tree.map(lambda error: error / z, errors))
        return *jax.tree.map(lambda x: poisoned(x, status), (values, errors)), status

    *results, statuses = jax.vmap(one)(scales.ravel())
    values, errors = jax.tree.map(lambda x: x.reshape(scales.shape + x.shape[1:]), results)
    return values, errors, _first(statuses)


def _origin(measure: AbstractMeasure, scale: Array) -> Array:
    """The end of the interval with the largest weight."""
    lower, upper = measure.record.interval
    return lax.stop_gradient(jnp.where(scale < 0, lower, upper))


def _sum(measure: AbstractMeasure, scale: Array, origin: Array, line: Array) -> Estimate:
    """The sum of (line₀ + line₁ y) exp(scale · y), for y = λ − origin."""
    return measure.estimate(SpectralFunction(Partial(_weighted_line, scale, origin, line)))


def _weighted_line(scale: Array, origin: Array, line: Array, x: Array) -> Array:
    return (line[0] + line[1] * (x - origin)) * jnp.exp(scale * (x - origin))


def _logarithm_status(total: Estimate) -> Any:
    lost = ~(total.floor < 0.1 * total.value)
    return combined(total.status, first_failure((lost, Status.logarithm)))


def _first(statuses: Any) -> Any:
    """The first that is not ok in a vector of statuses."""
    failed = statuses != Status.ok
    return jax.tree.map(lambda x: x[jnp.argmax(failed)], statuses) if failed.size else Status.ok
