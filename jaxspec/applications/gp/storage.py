"""Posteriors on disk: NumPy archives of plain arrays, each under its path in the pytree.

Those paths are the format, so renaming a field needs a new version and a migration here.
"""

import os
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.applications.gp.interpolation import Interpolation
from jaxspec.applications.gp.kernels import AbstractKernel, as_kernel
from jaxspec.applications.gp.layouts import AbstractLayout, Grid, Interpolated, Scattered
from jaxspec.applications.gp.model import Model
from jaxspec.applications.gp.posterior import Posterior
from jaxspec.applications.gp.trend import Trend

FORMAT = 1


def save(path: str | os.PathLike[str], posterior: Posterior) -> None:
    """Write a posterior, with its data, in a versioned format that later releases will open.

    Args:
        path: The file to write. It is a NumPy archive, with no code or pickle in it.
        posterior: The result of `fit` or `condition`.

    Example:
        >>> import tempfile
        >>> from jaxspec.applications import gp
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gp.save(f"{folder}/gp.npz", gp.condition(gp.RBF(), [0, 3], [1, 0], 0.1))
        ...     print(f"{gp.load(f'{folder}/gp.npz', gp.RBF()).mean(0)[0]:.3f}")
        0.909
    """
    leaves = jax.tree.leaves_with_path(eqx.filter(posterior, eqx.is_array))
    arrays: dict[str, Any] = {_name(place): leaf for place, leaf in leaves}
    with open(path, "wb") as file:
        np.savez(file, format=FORMAT, form=_form(posterior.kernel), **arrays)


def load(path: str | os.PathLike[str], kernel: Any) -> Posterior:
    """Read a posterior back.

    Args:
        path: A file that `save` wrote.
        kernel: A kernel of the same form, which supplies the code. The file supplies its values.

    Returns:
        The posterior that was saved.

    Example:
        >>> import tempfile
        >>> from jaxspec.applications import gp
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gp.save(f"{folder}/gp.npz", gp.condition(gp.RBF(2.0), [0, 3], [1, 0], 0.1))
        ...     print(gp.load(f"{folder}/gp.npz", gp.RBF()).kernel)
        RBF(lengthscale=2, variance=1)
    """
    with np.load(path) as file:
        stored = dict(file)
    if stored.pop("format", None) != FORMAT:
        raise ValueError(f"{path} is not from `gp.save` in format {FORMAT}. Try a newer jaxspec.")
    kernel, form = as_kernel(kernel), str(stored.pop("form"))
    if form != _form(kernel):
        raise ValueError(f"The saved kernel has the form {form}, not {_form(kernel)}.")
    if jax.dtypes.canonicalize_dtype(stored["weights"].dtype) != stored["weights"].dtype:
        raise ValueError("This posterior is float64: jax.config.update('jax_enable_x64', True).")
    arrays = {name: jnp.asarray(array) for name, array in stored.items()}

    fields = {name: arrays.get(f"model.{name}") for name in Model._fields}
    parts: dict[str, Any] = {"layout": _layout(_under("model.layout.", arrays))}
    parts["kernel"] = jax.tree.map_with_path(
        lambda place, leaf: arrays[f"model.kernel.{_name(place)}"] if eqx.is_array(leaf) else leaf,
        kernel,
    )
    if trend := _under("model.trend.", arrays):
        parts["trend"] = Trend(**trend)
    model = Model._make((fields | parts).values())
    return Posterior(model, arrays["weights"], arrays.get("known_noise"), arrays.get("losses"))


def _layout(arrays: dict[str, Any]) -> AbstractLayout:
    if "spacing" not in arrays:
        return Scattered(arrays["points"])
    steps = tuple(arrays[f"steps.{axis}"] for axis in range(len(arrays["spacing"])))
    grid = arrays["points"], arrays["spacing"], steps, arrays.get("nodes"), arrays.get("windows")
    if "corner" not in arrays:
        return Grid(*grid)
    weights = Interpolation(**_under("weights.", arrays), sizes=tuple(map(len, steps)))
    return Interpolated(*grid, weights, arrays["corner"])


def _under(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _name(place: tuple) -> str:
    return jax.tree_util.keystr(place, simple=True, separator=".")


def _form(kernel: AbstractKernel) -> str:
    """The kernel as it prints with all its parameters at 1."""
    return repr(jax.tree.map(lambda x: np.ones(x.shape) if eqx.is_array(x) else x, kernel))
