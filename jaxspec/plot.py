"""Plots of the library's results, with matplotlib from the extra `plot`."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxspec.methods.estimate import Estimate
from jaxspec.optim import Fit
from jaxspec.verbs.spectrum import Spectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["convergence", "density", "history"]

_BAND = {"alpha": 0.2, "linewidth": 0}


def density(
    spectrum: Spectrum,
    ax: Axes | None = None,
    *,
    grid: ArrayLike | None = None,
    width: ArrayLike | None = None,
    **style: Any,
) -> Axes:
    """The density of eigenvalues.

    Args:
        spectrum: The result of `jaxspec.spectrum`.
        ax: Where to draw. The default is a new figure.
        grid: Where to evaluate the density, as for `Spectrum.density`.
        width: How much to smooth it, likewise.
        **style: Passed to the line.

    Returns:
        The axes.

    Example:
        >>> js.plot.density(js.spectrum(jnp.diag(jnp.arange(3.0)), method=js.Exact())).get_xlabel()
        'eigenvalue'
    """
    x, y = map(np.asarray, spectrum.density(grid, width))
    ax = _axes(ax, "eigenvalue", "density")
    (line,) = ax.plot(x, y, **style)
    ax.fill_between(x, y, color=line.get_color(), **_BAND)
    return ax


def convergence(
    estimates: Sequence[Estimate],
    ax: Axes | None = None,
    *,
    exact: float | None = None,
    level: float = 0.95,
    **style: Any,
) -> Axes:
    """Estimates of one sum against their cost, inside their confidence intervals.

    Args:
        estimates: Results of `jaxspec.estimate`, in any order.
        ax: Where to draw. The default is a new figure.
        exact: A value to mark with a dashed line.
        level: The confidence of the intervals.
        **style: Passed to the line.

    Returns:
        The axes.

    Example:
        >>> result = js.estimate(jnp.log, jnp.eye(3), key=key, method=js.Lanczos())
        >>> js.plot.convergence([result], exact=0).get_xlabel()
        'matrix-vector products'
    """
    if isinstance(estimates, Estimate) or not len(estimates):
        raise ValueError("Pass a list of estimates, such as one for each number of probes.")
    rows = sorted(tuple(map(float, (x.matvecs, x.value, *x.interval(level)))) for x in estimates)
    products, values, lower, upper = np.transpose(rows)
    ax = _axes(ax, "matrix-vector products", f"estimate, with {100 * level:g}% interval")
    (line,) = ax.semilogx(products, values, **{"marker": "o", **style})
    ax.fill_between(products, lower, upper, color=line.get_color(), **_BAND)
    if exact is not None:
        ax.axhline(exact, color="black", linestyle="--", linewidth=1, label="exact")
    return ax


def history(fit: Fit, ax: Axes | None = None, **style: Any) -> Axes:
    """The loss before each step. A resumed fit starts where the last one stopped.

    Args:
        fit: The result of `jaxspec.minimize`.
        ax: Where to draw. The default is a new figure.
        **style: Passed to the line.

    Returns:
        The axes.

    Example:
        >>> import optax
        >>> fit = js.minimize(lambda x, key: x**2, 1.0, optax.sgd(0.25), key=key, steps=2)
        >>> js.plot.history(fit).lines[0].get_ydata().tolist()
        [1.0, 0.25]
    """
    losses = np.asarray(fit.losses)
    ax = _axes(ax, "step", "loss")
    ax.plot(np.max(np.asarray(fit.state.step)) + np.arange(-losses.shape[-1], 0), losses.T, **style)
    return ax


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        try:
            pyplot = importlib.import_module("matplotlib.pyplot")
        except ImportError as error:
            raise ImportError("jaxspec.plot needs matplotlib: install the extra `plot`.") from error
        return _axes(pyplot.subplots(layout="constrained")[1], xlabel, ylabel)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax
