"""A factor that is built and applied only if the matrix's values call for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.control_flow import is_traced
from jaxspec.operators.algebra import Wrapper
from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.rescaled import Rescaled
from jaxspec.operators.sandwich import Sandwich
from jaxspec.preconditioners.congruence import amplification, congruence, whitened_trace
from jaxspec.preconditioners.diagonal import jacobi, log_product, unit_scaling

type Build = Callable[..., Factor]


class Factor(NamedTuple):
    """An operator W with log |det W| = Σ log pivots + correction. The last is NaN if W failed."""

    operator: AbstractOperator
    pivots: Array
    correction: Array


def optional(wanted: Array, diagonal: Array, build: Build, *args: Any) -> Preconditioner | None:
    """The factor W of `build(*args)` if it is `wanted` and proves finite, and otherwise Jacobi's.

    `build` runs only if it is wanted, and eagerly is compiled only then.
    """
    if is_traced(wanted) or wanted:
        return _switched(wanted, diagonal, build, *args)
    return jacobi(Diagonal(diagonal))


@eqx.filter_jit
def _switched(wanted: Array, diagonal: Array, build: Build, *args: Any) -> Preconditioner:
    def skip() -> Factor:
        return jax.tree.map(jnp.zeros_like, shapes)

    # One trace serves both branches.
    built = jax.jit(lambda: build(*args))
    shapes = built.eval_shape()
    factor, pivots, correction = lax.cond(wanted, built, skip)
    active, scaling = wanted & jnp.isfinite(correction), unit_scaling(diagonal)
    # Under `vmap` both branches run, and a NaN in the one not taken would reach the gradient.
    floats, indices = eqx.partition(factor, eqx.is_inexact_array)
    factor = eqx.combine(jax.tree.map(lambda leaf: jnp.where(active, leaf, 0), floats), indices)
    logdet = log_product(jnp.where(active, pivots, scaling)) + jnp.where(active, correction, 0)
    return Preconditioner(_Switch(factor, scaling, active), -2 * logdet)


class _Switch(Wrapper):
    """A constant operator if `active`, and otherwise diag(scaling)."""

    scaling: Array
    active: Array

    def matmat(self, block: Array) -> Array:
        return self._if_active(lax.stop_gradient(self.operator).matmat, block)

    def rmatmat(self, block: Array) -> Array:
        return self._if_active(lax.stop_gradient(self.operator).rmatmat, block)

    def _if_active(self, product: Callable[[Array], Array], block: Array) -> Array:
        block = block.astype(jnp.result_type(self.dtype, block))
        scaling = lax.stop_gradient(self.scaling)
        return lax.cond(self.active, lambda: product(block), lambda: scaling[:, None] * block)


class _SwitchedSandwich(Sandwich):
    """Knows what the scaled matrix knows while the switch is off. NaN says "unknown" otherwise."""

    outer: _Switch

    def diagonal(self) -> Array | None:
        diagonal = self._scaled.diagonal()
        return None if diagonal is None else jnp.where(self.outer.active, jnp.nan, diagonal)

    def squares(self, weights: Array) -> Array | None:
        return self._unless_active(lambda: self._scaled.squares(weights))

    def bounds(self) -> Interval:
        # With the switch on, all that could be proved is a sign, at the cost of a pass over A.
        unknown = jnp.asarray(jnp.inf, self.real_dtype)
        return Interval(-unknown, unknown).intersect(self._unless_active(self._scaled.bounds))

    def symmetrized(self) -> _SwitchedSandwich:
        return _SwitchedSandwich(self.outer, self.inner.symmetrized())

    @property
    def _scaled(self) -> Rescaled:
        return Rescaled(self.inner, lax.stop_gradient(self.outer.scaling))

    def _unless_active(self, known: Callable[[], Any]) -> Any:
        def unknown() -> Any:
            return jax.tree.map(
                lambda x: jnp.full_like(x, jnp.nan), jax.eval_shape(lambda: known())
            )

        # Without the checkpoints, a gradient would store the residuals of the branch not taken,
        # and whole on every device.
        taken = jax.checkpoint(lambda: known())
        return jax.checkpoint(lambda: lax.cond(self.outer.active, unknown, taken))()


congruence.register(_Switch, _SwitchedSandwich)


@whitened_trace.register
def _(W: _Switch, A: AbstractOperator) -> Array | None:
    trace = jax.jit(jax.checkpoint(lambda: whitened_trace(lax.stop_gradient(W.operator), A)))
    if (like := trace.eval_shape()) is None:
        return None
    return jax.checkpoint(lambda: lax.cond(W.active, trace, lambda: jnp.full_like(like, jnp.nan)))()


amplification.register(_Switch, lambda W: amplification(W.operator))
