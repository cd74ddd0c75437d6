"""A factor that is built and applied only if the matrix's values call for it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.operators.algebra import Wrapper
from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner
from jaxspec.operators.rescaled import Rescaled
from jaxspec.operators.sandwich import Sandwich
from jaxspec.preconditioners.congruence import congruence
from jaxspec.preconditioners.diagonal import log_product


def switched(
    wanted: Array,
    build: Callable[[], tuple[AbstractOperator, Array]],
    scaling: Array,
    fallback: Array,
) -> Preconditioner:
    """W = M diag(scaling) if that is `wanted` and proves finite, and otherwise diag(fallback).

    `build` gives M and log |det M|, and runs only if they are wanted.
    """

    def skip() -> tuple[AbstractOperator, Array]:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(build))

    operator, logdet = jax.lax.cond(wanted, build, skip)
    active = wanted & jnp.isfinite(logdet)
    operator = jax.tree.map(lambda leaf: jnp.where(active, leaf, 0), operator)
    scaling = jnp.where(active, scaling, fallback)
    logdet = jnp.where(active, logdet, 0) + log_product(scaling)
    return Preconditioner(_ScaledSwitch(_Switch(operator, active), scaling), -2 * logdet)


class _Switch(Wrapper):
    """A constant operator if `active`, and otherwise an identity that costs nothing."""

    active: Array

    def matmat(self, block: Array) -> Array:
        return self._if_active(jax.lax.stop_gradient(self.operator).matmat, block)

    def rmatmat(self, block: Array) -> Array:
        return self._if_active(jax.lax.stop_gradient(self.operator).rmatmat, block)

    def _if_active(self, product: Callable[[Array], Array], block: Array) -> Array:
        block = block.astype(jnp.result_type(self.dtype, block))
        return jax.lax.cond(self.active, lambda: product(block), lambda: block)


class _ScaledSwitch(Wrapper):
    """A diagonal scaling followed by a switch."""

    operator: _Switch
    scaling: Array

    def matmat(self, block: Array) -> Array:
        return self.operator.matmat(self.scaling[:, None] * block)

    def rmatmat(self, block: Array) -> Array:
        return self.scaling[:, None] * self.operator.rmatmat(block)


class _SwitchedSandwich(Sandwich):
    """Knows what `inner` knows while the switch is off. NaN says "unknown" at run time."""

    outer: _Switch

    def diagonal(self) -> Array | None:
        return self._unless_active(self.inner.diagonal)

    def squares(self, weights: Array) -> Array | None:
        return self._unless_active(lambda: self.inner.squares(weights))

    def bounds(self) -> Interval:
        # With the switch on, all that could be proved is a sign, at the cost of a pass over A.
        unknown = jnp.asarray(jnp.inf, self.real_dtype)
        return Interval(-unknown, unknown).intersect(self._unless_active(self.inner.bounds))

    def symmetrized(self) -> _SwitchedSandwich:
        return _SwitchedSandwich(self.outer, self.inner.symmetrized())

    def _unless_active(self, known: Callable[[], Any]) -> Any:
        def unknown() -> Any:
            return jax.tree.map(
                lambda x: jnp.full_like(x, jnp.nan), jax.eval_shape(lambda: known())
            )

        # Without the checkpoints, a gradient would store the residuals of the branch not taken,
        # and whole on every device.
        taken = jax.checkpoint(lambda: known())
        return jax.checkpoint(lambda: jax.lax.cond(self.outer.active, unknown, taken))()


congruence.register(
    _ScaledSwitch, lambda W, A: _SwitchedSandwich(W.operator, Rescaled(A, W.scaling))
)
