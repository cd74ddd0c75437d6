"""The preconditions that all methods share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.functions import SpectralFunction
from jaxspec.methods.status import Status, first_failure
from jaxspec.operators import AbstractOperator, Interval, as_operator
from jaxspec.operators.spot_check import spot_check

# Rounding moves an eigenvalue by a few ε‖A‖, so one this close to an end may lie on it.
SLACK = 32


class Inspection(NamedTuple):
    """What one product with random vectors shows."""

    status: Any
    scale: Array
    """The root mean square eigenvalue, or 1 for the zero matrix."""
    noise: Array
    """The error of a product with a unit vector."""

    def rounding(self, spectrum: Interval) -> Array:
        """The error of a product, relative to the largest eigenvalue."""
        size = jnp.maximum(jnp.max(abs(jnp.stack(spectrum))), self.scale)
        return jnp.maximum(jnp.finfo(size.dtype).eps / 2, 2 * self.noise / size)


def inspect(operator: AbstractOperator, key: Array) -> Inspection:
    """Test that the operator is finite, linear and Hermitian."""
    scale, noise, is_hermitian = spot_check(operator, key)
    status = first_failure(
        (~jnp.isfinite(scale), Status.not_finite),
        (noise > 0.02, Status.not_linear),
        (~is_hermitian, Status.not_hermitian),
    )
    return Inspection(status, jnp.where(scale > 0, scale, 1), noise * scale)


def clearance(f: SpectralFunction, hull: Interval) -> tuple[Array, Array]:
    """How far `hull` is from each end of f's domain, relative to its own size, and whether f is
    finite at each end."""
    domain = jnp.stack(f.support(hull.lower.dtype))
    ends = jnp.stack(hull)
    size = jnp.max(abs(ends))
    gaps = (ends - domain) * jnp.array([1, -1], ends.dtype)
    return gaps / jnp.where(size > 0, size, 1), jnp.isfinite(f(domain)) & jnp.isfinite(domain)


def touches_infinite_slope(f: SpectralFunction, hull: Interval, within: Array | float) -> Array:
    """Whether `hull` comes `within` this relative distance of a point where f is finite and f′ is
    not, as √x and x log x are at 0. A bounded slope settles as the point nears, and these grow."""
    gaps, closed = clearance(f, hull)
    ends, size = jnp.stack(f.support(gaps.dtype)), jnp.max(abs(jnp.stack(hull)))
    inward = jnp.array([1, -1], gaps.dtype) * jnp.where(size > 0, size, 1)
    ends = jnp.where(closed, ends, jnp.stack(hull))
    shares = jnp.where(ends == 0, 1e-9, jnp.finfo(gaps.dtype).eps).astype(gaps.dtype)
    near, far = (abs(f.derivative(ends + inward * k * shares)) for k in (1, 1e3))
    return jnp.any(closed & (gaps <= within) & (near > 1.05 * far))


def domain_status(f: SpectralFunction, hull: Interval, rounding: Array | float) -> Any:
    """Whether f suits a spectrum that reaches both ends of `hull`.

    `rounding` is the relative error of a product. Past κ · rounding = ¼, the distance to a
    singularity is mostly round-off, and so is the gradient.
    """
    gaps, closed = clearance(f, hull)
    outside = gaps < -SLACK * rounding
    values = f.below(hull.upper)(jnp.clip(jnp.stack(hull), *f.support(gaps.dtype)))
    return first_failure(
        (outside[0] & (f.support(gaps.dtype).lower == 0), Status.not_positive),
        (outside.any(), Status.outside_domain),
        (jnp.any(~closed & (gaps < 4 * rounding)), at_round_off(gaps.dtype)),
        (jnp.isnan(values).any(), Status.outside_domain),
        (jnp.isinf(values).any(), Status.overflow),
    )


def at_round_off(dtype: Any) -> Any:
    """The status of a pole within round-off of the spectrum, which float32 cannot call singular."""
    return Status.singular if jnp.finfo(dtype).bits == 64 else Status.ill_conditioned


def as_square(A: Any) -> AbstractOperator:
    """A as an operator, which must be square."""
    operator = as_operator(A)
    if operator.shape[0] != operator.shape[1]:
        raise ValueError(
            f"This needs a square Hermitian matrix, not shape {operator.shape}. For the singular "
            "values of X, use schatten_norm(X, ...) or pass operators.Gram(X)."
        )
    return operator


def as_key(key: Any) -> Array:
    """A new-style key, from one of either style."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if dtype == jnp.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    raise TypeError(
        f"This estimate is random: pass one key, as in key=jax.random.key(0), not {key!r}. "
        "Use jax.vmap for several."
    )
