"""Laws for the random degree D, each given by its survival function S_j = P(D ≥ j).

Dividing the j-th Chebyshev term by S_j makes the truncated series unbiased (Han, Avron and Shin,
2018). A law decides only the variance and the cost.
"""

import abc
import numbers
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec.probes import positive_integer

__all__ = ["AbstractLaw", "Adapted", "Custom", "Fixed", "Optimal"]

# A condition number of 10¹¹ needs about this degree.
MOST_DEGREE = 2**22


class AbstractLaw(eqx.Module):
    """A distribution over degrees.

    Example:
        >>> class Harmonic(js.degree.AbstractLaw):
        ...     def survival(self, magnitudes, rho):
        ...         return 1 / (1 + np.arange(len(magnitudes)))
        >>> js.Chebyshev(degree=Harmonic()).degree
        Harmonic()
    """

    @abc.abstractmethod
    def survival(self, magnitudes: Array, rho: Array) -> Array:
        """S_j for each j, given the sizes |b_j| of the coefficients, which fall as ρ^−j."""

    @property
    def reach(self) -> int:
        """A degree that `max_degree` must allow."""
        return 0


class Fixed(AbstractLaw):
    """Always `degree`. This estimates the trace of a polynomial, so it is biased.

    Example:
        >>> print(js.degree.Fixed(2).survival(jnp.ones(4), 2.0))
        [1. 1. 1. 0.]
    """

    degree: int = eqx.field(static=True)

    def __init__(self, degree: int) -> None:
        self.degree = positive_integer(degree, "The degree", MOST_DEGREE)

    @property
    def reach(self) -> int:
        return self.degree

    def survival(self, magnitudes: Array, rho: Array) -> Array:
        return (jnp.arange(len(magnitudes)) <= self.degree).astype(magnitudes.dtype)


class _WithMean(AbstractLaw):
    mean: int = eqx.field(static=True)

    def __init__(self, mean: int) -> None:
        self.mean = positive_integer(mean, "The mean degree", MOST_DEGREE // 2)

    @property
    def reach(self) -> int:
        return 2 * self.mean


class Optimal(_WithMean):
    """The paper's law: the least variance at this mean, for coefficients that fall as ρ^−j.

    With k = min(mean, ⌊ρ/(ρ − 1)⌋) and K = mean − k, S_j = k (ρ − 1) ρ^−(j − K) for j > K.

    Example:
        >>> print(js.degree.Optimal(2).survival(jnp.ones(4), 2.0))
        [1.   1.   0.5  0.25]
    """

    def survival(self, magnitudes: Array, rho: Array) -> Array:
        k = jnp.minimum(self.mean, jnp.floor(rho / (rho - 1)))
        past = jnp.arange(len(magnitudes), dtype=magnitudes.dtype) - (self.mean - k)
        return jnp.where(past > 0, jnp.minimum(k * (rho - 1) * rho**-past, 1), 1)


class Adapted(_WithMean):
    """The least variance at this mean for the actual coefficients: S_j = min(1, c |b_j|).

    Where |b_j| does not decrease, b_j² gives way to its isotonic regression. A series that ends
    before `mean` is summed in full.

    Example:
        >>> print(np.asarray(js.degree.Adapted(2).survival(jnp.array([9.0, 8, 3, 1]), 2)).round(3))
        [1.   1.   0.75 0.25]
    """

    def survival(self, magnitudes: Array, rho: Array) -> Array:
        largest = jnp.max(magnitudes[1:])
        shape = jnp.sqrt(
            _decreasing_fit((magnitudes[1:] / jnp.where(largest > 0, largest, 1)) ** 2)
        )
        # Holding the first k terms at 1 gives c = (mean − k) / Σ_{j>k} shape_j. Too small or too
        # large a k understates c, so the largest of these is the one that meets the mean.
        tails = lax.cumsum(shape, reverse=True)
        room = self.mean - jnp.arange(len(shape), dtype=shape.dtype)
        c = jnp.max(
            jnp.where(room > 0, room / jnp.maximum(tails, jnp.finfo(room.dtype).eps ** 2), 0)
        )
        return jnp.concatenate([jnp.ones(1, shape.dtype), jnp.minimum(c * shape, 1)])


class Custom(AbstractLaw):
    """Any law: `survival` is P(D ≥ j) for j = 0, 1, …, as a vector or a function of such j.

    A vector is zero past its end, which biases the estimate if the series goes on. For a Poisson
    law, pass `lambda j: scipy.stats.poisson.sf(j - 1, mean)`.

    Example:
        >>> print(js.degree.Custom([1, 1, 0.5]).survival(jnp.ones(4), 2.0))
        [1.  1.  0.5 0. ]
    """

    table: Array | None
    rule: Callable[[np.ndarray], ArrayLike] | None = eqx.field(static=True)

    def __init__(self, survival: ArrayLike | Callable[[np.ndarray], ArrayLike]) -> None:
        if callable(survival):
            self.table, self.rule = None, survival
        elif isinstance(survival, numbers.Number) or np.ndim(survival) != 1:
            raise ValueError("`survival` is a vector of P(D ≥ j), or a function of j.")
        else:
            self.table, self.rule = _checked(jnp.asarray(survival, float)), None

    def survival(self, magnitudes: Array, rho: Array) -> Array:
        size = len(magnitudes)
        if self.rule is not None:
            with jax.ensure_compile_time_eval():
                return _checked(jnp.asarray(self.rule(np.arange(size)), magnitudes.dtype))
        table = jnp.asarray(self.table, magnitudes.dtype)[:size]
        return jnp.pad(table, (0, size - len(table)))


def _checked(survival: Array) -> Array:
    if not isinstance(survival, Tracer):
        values = np.asarray(survival)
        if not (abs(values[0] - 1) < 1e-5 and np.all(np.diff(values) < 1e-6) and values[-1] >= 0):
            raise ValueError(
                "A survival function P(D ≥ j) starts at 1 for j = 0 and never rises. "
                "SciPy's `sf(j)` is P(D > j): use `sf(j - 1)`."
            )
    return lax.cummin(survival.at[0].set(1))


@jax.jit
def _decreasing_fit(values: Array) -> Array:
    """The closest non-increasing sequence, by pooling adjacent violators."""
    index = jnp.arange(len(values), dtype=jnp.int32)
    end = jnp.max(jnp.where(values > 0, index + 1, 0))

    # A stack holds the mean and the start of each pool; `mean` and `start` are those of the pool
    # that ends at `stop`, which either absorbs the top of the stack or is pushed onto it.
    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        means, starts, depth, mean, start, stop = state
        top_mean, top_start = means[depth - 1], starts[depth - 1]
        pooled = top_mean + (mean - top_mean) * (stop - start) / jnp.maximum(stop - top_start, 1)
        absorb = (depth > 0) & (top_mean < mean)
        absorbed = (depth - 1, pooled, top_start, stop)
        pushed = (depth + 1, values[stop], stop, stop + 1)
        rest = (jnp.where(absorb, x, y) for x, y in zip(absorbed, pushed, strict=True))
        return (means.at[depth].set(mean), starts.at[depth].set(start), *rest)

    initial = (values, index, jnp.int32(0), values[0], jnp.int32(0), jnp.int32(1))
    means, starts, depth, *_ = lax.while_loop(lambda state: state[4] < end, step, initial)
    pool = jnp.searchsorted(jnp.where(index < depth, starts, len(values)), index, side="right") - 1
    return jnp.where(index < end, means[pool], 0)
