"""What `minimize` returns."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxspec.optim.trees import all_finite


class FitState(NamedTuple):
    """With the parameters and the key, all that a run needs to go on.

    Attributes:
        step: the number of steps taken, over all resumed runs.
        optimizer: the state of the optax optimizer.
        prepared: the last result of `prepare`, or None.

    Example:
        >>> import optax
        >>> fit = js.minimize(lambda x, key: x**2, 1.0, optax.sgd(0.25), key=key, steps=2)
        >>> int(fit.state.step)
        2
    """

    step: Array
    optimizer: Any
    prepared: Any


class Fit(NamedTuple):
    """The result of `minimize`.

    Attributes:
        params: the parameters after the last step.
        losses: the loss before each step, of shape (steps,).
        aux: the loss's auxiliary outputs, stacked over the steps, or None.
        state: pass it to `minimize`, with `params`, to resume.

    Example:
        >>> import optax
        >>> fit = js.minimize(lambda x, key: x**2, 1.0, optax.sgd(0.25), key=key, steps=2)
        >>> fit
        Fit(2 steps, loss 1 -> 0.25, params=0.25)
    """

    params: Any
    losses: Array
    aux: Any
    state: FitState

    @property
    def ok(self) -> Array:
        """Whether the parameters and every loss are finite."""
        return all_finite((self.params, self.losses))

    def __repr__(self) -> str:
        params = eqx.tree_pformat(jax.tree.map(_show, self.params))
        if not _is_concrete(self.losses) or self.losses.ndim != 1 or self.losses.size == 0:
            return f"Fit(params={params}, losses={eqx.tree_pformat(self.losses)})"
        first, last = np.asarray(self.losses, float)[[0, -1]]
        warning = "" if self.ok else ", NOT FINITE"
        history = f"{len(self.losses)} steps, loss {first:.6g} -> {last:.6g}{warning}"
        return f"Fit({history}, params={params})"


def _is_concrete(leaf: Any) -> bool:
    return eqx.is_inexact_array(leaf) and not isinstance(leaf, Tracer)


def _show(leaf: Any) -> Any:
    """A few numbers print as their values; larger arrays print as their shapes."""
    if not _is_concrete(leaf) or leaf.size > 6:
        return leaf
    return _Text(np.array2string(np.asarray(leaf), precision=5, separator=", "))


class _Text(str):
    def __repr__(self) -> str:
        return str(self)
