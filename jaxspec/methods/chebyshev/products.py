"""f(A)V and vᴴf(A)v for given vectors, from the series that serves the traces.

No probe noise hides the truncation here, so the sure degree comes from the coefficients alone: the
rest of the series, Σ_{j>K} |b_j|, is small beside the least |f| on the spectrum. Later terms
survive at random, which removes the bias, unless a tolerance was asked for.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxspec._jax import derivatives
from jaxspec._jax.derivatives import constant
from jaxspec.arrays import inner, matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev import truncation
from jaxspec.methods.chebyshev.frame import Frame, frame
from jaxspec.methods.chebyshev.method import Chebyshev
from jaxspec.methods.chebyshev.moments import moments
from jaxspec.methods.chebyshev.polynomial import polynomial
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators import AbstractOperator

# The relative size of the part of the series that is left to chance.
_RANDOM_SHARE = 1e-5
# A series that falls as a power of j would never get there.
_ROUGH_DEGREE = 256


class _Cut(NamedTuple):
    """A series, and where this call ends it."""

    posed: Frame
    plan: truncation.Plan
    weights: Array
    """b_j / S_j, zero past `degree`."""
    degree: Array
    error: Array
    """The rest of the series and its round-off, for a unit vector."""

    def status(self, rtol: Array | None, gains: Array) -> Any:
        """Whether `rtol` was met by results that are `gains` times those of f = 1."""
        missed = False if rtol is None else jnp.any(self.error > rtol * gains)
        return combined(self.posed.status, first_failure((missed, Status.unconverged)))


def apply(
    method: Chebyshev,
    f: SpectralFunction,
    A: AbstractOperator,
    block: Array,
    key: Array,
    rtol: Array | None,
) -> tuple[Array, Any]:
    """f(A) V and its status. Each column is zero or of about unit size."""
    cut = _cut(method, f, A, key, rtol)
    like = jax.ShapeDtypeStruct(block.shape, block.dtype)
    arguments = (cut.posed.mapped, cut.weights, cut.degree, block)
    result, _ = derivatives.array(lambda *args: (polynomial(*args), ()), like, *arguments)
    size = jnp.maximum(cut.plan.tails[0, 0], abs(cut.plan.coefficients[0]))
    seen = constant(result) / jnp.where(size > 0, size, 1)
    return result, cut.status(rtol, size * jnp.sqrt(_per_unit(inner(seen, seen), block)))


def quadratic_form(
    method: Chebyshev,
    f: SpectralFunction,
    A: AbstractOperator,
    block: Array,
    key: Array,
    rtol: Array | None,
) -> tuple[Array, Any]:
    """vᴴ f(A) v for each column, and the status. It takes half the products of `apply`."""
    cut = _cut(method, f, A, key, rtol)

    def forms(mapped: Any, weights: Array, block: Array, *rest: Any) -> tuple[Array, Array]:
        found, run = moments(mapped, block, *rest)
        return matmul(weights, found), run.escape

    def only_form(*args: Any) -> tuple[Array, Array]:
        values, escape = forms(*args)
        return values[0], escape

    arguments = (cut.posed.mapped, cut.weights, block, cut.plan, cut.posed.rounding)
    if block.shape[1] == 1:
        # The gradient of a scalar is one reverse pass; that of a vector differentiates such a pass.
        value, escape = derivatives.scalar(only_form, *arguments)
        values = value[None]
    else:
        like = jax.ShapeDtypeStruct(block.shape[1:], A.real_dtype)
        values, escape = derivatives.array(forms, like, *arguments)
    gains = _per_unit(abs(constant(values)), block)
    return values, combined(cut.posed.status_after(escape), cut.status(rtol, gains))


def _per_unit(values: Array, block: Array) -> Array:
    """`values` over each ‖v‖². A zero vector has no error, so it gets infinity."""
    norms = constant(inner(block, block))
    return jnp.where(norms > 0, values / jnp.where(norms > 0, norms, 1), jnp.inf)


def _cut(
    method: Chebyshev, f: SpectralFunction, A: AbstractOperator, key: Array, rtol: Array | None
) -> _Cut:
    frame_key, degree_key = jax.random.split(key)
    law, setup = method.degree if rtol is None else None, method.setup
    # A preconditioned set-up describes another matrix.
    if setup is not None and (setup.preconditioner is not None or setup.reference.shape != A.shape):
        setup = None
    # One vector may miss the end of the spectrum, so its growth is no check on given bounds.
    checked = eqx.tree_at(lambda x: x.degree, method, None, is_leaf=lambda x: x is None)
    posed = frame(f, A, frame_key, checked.knowledge(constant(A), None, setup), method.size)
    plan = truncation.plan(posed.series, law, degree_key, jnp.int32(0), posed.status == Status.ok)
    if law is None:
        plan = plan._replace(sure=_sure_degree(constant(posed), plan, rtol))
    if rtol is not None:
        plan = plan._replace(draw=jnp.ones_like(plan.draw))

    multipliers = plan.multipliers(plan.sure, plan.most)
    degree = jnp.max(jnp.where(multipliers > 0, jnp.arange(len(multipliers), dtype=jnp.int32), 0))
    # Past its last coefficient, a rough series still has a tail.
    beyond = jnp.where(plan.rough, len(multipliers) * posed.series.magnitudes[-8:].max(), 0)
    round_off = posed.rounding * (abs(plan.coefficients[0]) + plan.tails[0].mean())
    error = plan.tails[degree, 0] + beyond + round_off
    return _Cut(posed, plan, posed.series.coefficients * multipliers, degree, error)


def _sure_degree(posed: Frame, plan: truncation.Plan, rtol: Array | None) -> Array:
    """The first whole group of terms after which the rest is within the tolerance."""
    values = posed.f(jnp.linspace(*posed.enclosure.interval, 257))
    least = jnp.maximum(jnp.maximum(values.min(), -values.max()), 0)
    most = plan.most
    if rtol is None:
        allowed = _RANDOM_SHARE * jnp.where(least > 0, least, abs(values).max() / 100)
        most = jnp.where(plan.rough, jnp.minimum(most // 2, _ROUGH_DEGREE), most)
    else:
        allowed = rtol * least / 2
    allowed = jnp.maximum(allowed, jnp.finfo(values.dtype).eps * plan.tails[0, 0])
    groups = jnp.sum(plan.tails[:: truncation.GROUP, 0] > allowed, dtype=jnp.int32)
    return truncation.GROUP * jnp.minimum(jnp.maximum(groups, 1), most // truncation.GROUP)
