"""Where the data lie, and the operator that a kernel makes of it."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.flatten_util import ravel_pytree

from jaxspec import operators
from jaxspec._jax.closures import Closure
from jaxspec.applications.gp.interpolation import Interpolation, cubic_weights, stencil
from jaxspec.applications.gp.kernels import AbstractKernel
from jaxspec.arrays import matmul
from jaxspec.operators import AbstractOperator, Preconditioner, tiles
from jaxspec.operators.kernel import stored_bytes
from jaxspec.preconditioners.neighbors import earlier_neighbors, whitened_by_neighbors

type Order = np.ndarray | slice

# One vector on the padded grid then takes about a gigabyte.
MAX_NODES = 2**25
# One product then takes 10¹² kernel values, and a solve takes days on a CPU.
MAX_SCATTERED = 10**6
# A Kronecker product's factors are dense, and its exact preconditioner diagonalizes them.
_LONGEST_FACTOR = 2048


class AbstractLayout(eqx.Module):
    """Points of shape (n, d), in the order of the operator's rows."""

    points: Array
    memory: float | None = eqx.field(static=True, default=None, kw_only=True)
    """The bytes that a stored matrix or its factor may take, if the caller has set a limit."""

    @abc.abstractmethod
    def signal(self, kernel: AbstractKernel) -> AbstractOperator:
        """K, the covariance of f at the points."""

    @property
    def probes(self) -> int:
        """How many probes a fit can afford. Larger data average out their noise anyway."""
        return int(np.clip(2 ** (18 - len(self.points).bit_length()), 4, 64))

    @property
    def round_off(self) -> float:
        """How many times the usual round-off a product has."""
        return 1.0

    def preconditioner(
        self, kernel: AbstractKernel, noise: Array, key: Array
    ) -> Preconditioner | None:
        """A preconditioner for K + noise · I."""
        return self.signal(kernel).shift(noise).preconditioner(key)

    def cross(self, kernel: AbstractKernel, others: Array) -> AbstractOperator:
        """The covariance of f at the points, in rows, with f at `others`."""
        return operators.Kernel(kernel, self.points, others, store=False)

    def sensitivities(self, kernel_at: Callable[[Array], Any], at: Array, vector: Array) -> Array:
        """The Jacobian of K v in the parameters of `kernel_at`, of shape (n, parameters)."""
        return jax.jacfwd(lambda at: self.signal(kernel_at(at)) @ vector)(at)

    def joined(self, others: Any) -> tuple[AbstractLayout, Order]:
        """A layout of these points and then `others`, and the order in which it takes them."""
        return Scattered(jnp.vstack([self.points, others], self.points.dtype)), slice(None)

    def holds(self, others: np.ndarray) -> bool:
        """Whether `joined` is fast, and as accurate as this layout."""
        return False

    def lost_variance(self, kernel: AbstractKernel) -> Array | float:
        """The largest mean square error with which the layout represents f at a point."""
        return 0.0


class Scattered(AbstractLayout):
    """Points anywhere, in any dimension. A product costs n² kernel values."""

    @property
    def probes(self) -> int:
        # One pass over the matrix serves this many columns.
        return max(super().probes, 16)

    @property
    def round_off(self) -> float:
        # The error of a sum grows with its length, until XLA cuts it into blocks.
        return float(np.clip(len(self.points) / 1000, 1, 4)) ** 0.5

    def signal(self, kernel: AbstractKernel) -> AbstractOperator:
        size = len(self.points) ** 2 * self.points.dtype.itemsize
        return operators.Kernel(kernel, self.points, store=size <= stored_bytes(self.memory))

    def sensitivities(self, kernel_at: Callable[[Array], Any], at: Array, vector: Array) -> Array:
        # The gradient of each entry takes one pass over K, and forward mode one a parameter.
        kernel, cols, size = kernel_at(at), self.points.T, len(vector)
        leaves, rest = eqx.partition(kernel, eqx.is_inexact_array)

        def gradient(left: Array, right: Array) -> Any:
            return jax.grad(lambda leaves: eqx.combine(leaves, rest)(left, right))(leaves)

        def strip(rows: Array) -> Array:
            slopes = jax.tree.leaves(tiles.tile(Closure(gradient, rows[0], rows[0]), rows, cols))
            sums = (matmul(each, vector).reshape(-1, len(rows)) for each in slopes)
            return jnp.vstack([jnp.zeros((0, len(rows)), vector.dtype), *sums]).T

        def values(at: Array) -> Array:
            return ravel_pytree(eqx.filter(kernel_at(at), eqx.is_inexact_array))[0]

        sums = jax.lax.map(strip, tiles.pieces(self.points, "edge", max(tiles.PAIRS // size, 1)))
        return matmul(jax.lax.collapse(sums, 0, 2)[:size], jax.jacfwd(values)(at))


class Grid(AbstractLayout):
    """Points on the nodes of a regular grid, for a stationary kernel."""

    spacing: Array
    steps: tuple[Array, ...]
    """0, 1, 2, … along each axis. As arrays, they keep a checkpoint from fitting another grid."""
    nodes: Array | None
    """The node of each point, or `None` if they fill the grid once."""
    windows: Array | None
    """Each point's neighbors, where the operator has no good preconditioner of its own."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of nodes along each axis."""
        return tuple(map(len, self.steps))

    def signal(self, kernel: AbstractKernel) -> AbstractOperator:
        whole = self.on_nodes(kernel)
        return whole if self.nodes is None else operators.Submatrix(whole, self.nodes)

    def on_nodes(self, kernel: AbstractKernel) -> AbstractOperator:
        """The covariance of f on the whole grid."""

        def entry(offset: Array) -> Array:
            return kernel(offset * self.spacing, jnp.zeros_like(self.spacing))

        def along(axis: int) -> AbstractOperator:
            offsets = jnp.zeros((self.sizes[axis], len(self.sizes)), self.spacing.dtype)
            return operators.Toeplitz(jax.vmap(entry)(offsets.at[:, axis].set(self.steps[axis])))

        if len(self.sizes) == 1:
            return along(0)
        if not _factors(kernel, self.sizes):
            return operators.Convolution(entry, self.sizes)
        variance = entry(jnp.zeros_like(self.spacing))
        factors = ((along(axis) / variance).to_dense() for axis in range(len(self.sizes)))
        return variance * operators.Kronecker(*factors)

    def preconditioner(
        self, kernel: AbstractKernel, noise: Array, key: Array
    ) -> Preconditioner | None:
        if self.windows is None:
            return super().preconditioner(kernel, noise, key)
        entries = operators.Kernel(kernel, self.points).shift(noise)
        return whitened_by_neighbors(entries, self.windows)

    def joined(self, others: Any) -> tuple[AbstractLayout, Order]:
        points = jnp.vstack([self.points, others], self.points.dtype)
        return _on_grid(points, self.spacing, self._places(others), lambda *_: None)

    def holds(self, others: np.ndarray) -> bool:
        places = self._places(others)
        return is_whole(places) and np.prod(np.ptp(places, axis=0) + 1) <= MAX_NODES

    def _places(self, others: Any) -> np.ndarray:
        """The points and `others` in units of the spacing, with the nodes at whole numbers."""
        _require_concrete(self.points, others)
        places, spacing = self._own_places(), np.asarray(self.spacing, np.float64)
        start = np.asarray(self.points[0], np.float64)
        new = _snapped(places[0] + (others - start) / spacing, abs(start) / spacing * 4e-7)
        places = np.vstack([places, new])
        return places - np.floor(places.min(axis=0))

    def _own_places(self) -> np.ndarray:
        nodes = np.arange(len(self.points)) if self.nodes is None else np.asarray(self.nodes)
        return np.stack(np.unravel_index(nodes, self.sizes), axis=1)


class Interpolated(Grid):
    """Points off the nodes, where f is interpolated by cubics."""

    weights: Interpolation
    corner: Array

    def signal(self, kernel: AbstractKernel) -> AbstractOperator:
        return operators.Sandwich(self.weights, self.on_nodes(kernel))

    def cross(self, kernel: AbstractKernel, others: Array) -> AbstractOperator:
        # This is exact for the model y = W f(nodes) + noise, so its variances cannot be negative.
        places = jnp.indices(self.sizes, self.spacing.dtype).reshape(len(self.sizes), -1).T
        sites = self.corner[None, :] + places * self.spacing[None, :]
        return self.weights @ operators.Kernel(kernel, sites, others, store=False)

    def holds(self, others: np.ndarray) -> bool:
        return bool(np.prod(np.ptp(self._places(others), axis=0) + 5) <= MAX_NODES)

    def _own_places(self) -> np.ndarray:
        offsets = np.asarray(self.points, np.float64) - np.asarray(self.corner)
        return offsets / np.asarray(self.spacing)

    def lost_variance(self, kernel: AbstractKernel) -> Array:
        middle = np.full((1, len(self.sizes)), 0.5)
        sites = np.vstack([stencil(len(self.sizes)), 1 + middle])
        errors = jnp.asarray(np.append(cubic_weights(middle), -1), self.spacing.dtype)
        sites = jnp.asarray(sites, errors.dtype) * self.spacing[None, :]
        matrix = jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(sites, sites)
        return jnp.sum(errors[:, None] * matrix * errors[None, :])


def as_layout(
    kernel: AbstractKernel, points: Any, centered: Array, grid: Any
) -> tuple[AbstractLayout, Order]:
    """The layout of `centered`, which is `points` less an origin, and the order of its rows."""
    if grid is None:
        if len(points) > MAX_SCATTERED:
            raise ValueError(
                f"Without `grid` a product costs n², and the limit is {MAX_SCATTERED:,} points, "
                f"not {len(points):,}. Pass a `grid` spacing, or fewer points."
            )
        return Scattered(centered), slice(None)
    _require_concrete(points, grid)
    spacing, dimension = np.asarray(grid, np.float64), points.shape[1]
    if spacing.shape not in ((), (dimension,)) or not np.all((spacing > 0) & (spacing < np.inf)):
        raise ValueError(
            f"`grid` is the spacing: a positive number, or {dimension} of them, not {grid}."
        )
    if dimension > 3:
        raise ValueError(f"A grid has up to three dimensions, not {dimension}. Leave `grid` out.")
    _require_stationary(kernel, points, centered.dtype)
    spacing = np.broadcast_to(spacing, dimension)
    rounding = 2 * np.finfo(points.dtype).eps * abs(points).max(axis=0) / spacing
    places = _snapped((points.astype(np.float64) - points.min(axis=0)) / spacing, rounding)

    def windows(places: np.ndarray, sizes: tuple[int, ...], is_full: bool) -> Array | None:
        is_line = dimension == 1 and is_whole(places)
        has_own = is_line or (is_full and _factors(kernel, sizes))
        return None if has_own else jnp.asarray(earlier_neighbors(places))

    return _on_grid(centered, jnp.asarray(spacing, centered.dtype), places, windows)


def _on_grid(
    points: Array, spacing: Array, places: np.ndarray, windows: Callable[..., Array | None]
) -> tuple[Grid, Order]:
    """`places` are the points in units of the spacing, and start in the first cell."""
    order = np.lexsort(places.T[::-1])
    points, places = points[order], places[order]
    if is_whole(places):
        sizes = _sizes(places)
        nodes = np.asarray(np.ravel_multi_index(tuple(places.astype(np.int64).T), sizes), np.int32)
        is_full = len(nodes) == math.prod(sizes) and bool(np.all(np.diff(nodes) == 1))
        chosen = None if is_full else jnp.asarray(nodes)
        neighbors = windows(places, sizes, is_full)
        return Grid(points, spacing, _steps(sizes, points.dtype), chosen, neighbors), order

    # The grid starts one node early, so a point's cell is the first node of its stencil.
    cells = np.floor(places)
    sizes = _sizes(cells + 3)
    first = jnp.asarray(np.ravel_multi_index(tuple(cells.astype(np.int64).T), sizes), jnp.int32)
    weights = Interpolation(first, jnp.asarray(cubic_weights(places - cells), points.dtype), sizes)
    corner = points[0] - jnp.asarray(places[0] + 1, points.dtype) * spacing
    steps, neighbors = _steps(sizes, points.dtype), windows(places, sizes, False)
    return Interpolated(points, spacing, steps, None, neighbors, weights, corner), order


def _steps(sizes: tuple[int, ...], dtype: np.dtype) -> tuple[Array, ...]:
    return tuple(jnp.asarray(np.arange(size), dtype) for size in sizes)


def _snapped(places: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Whole numbers, if all are within round-off of them. They may once have been float32."""
    tolerance = np.minimum(1e-6 + rounding + 4e-7 * abs(places).max(axis=0), 0.02)
    return np.round(places) if np.all(abs(places - np.round(places)) <= tolerance) else places


def _require_concrete(*arrays: Any) -> None:
    if any(isinstance(array, Tracer) for array in arrays):
        raise TypeError(
            "With `grid`, the points and the spacing set the shape of the problem, so they cannot "
            "be traced. Close over them instead of passing them as arguments of jit."
        )


def is_whole(places: np.ndarray) -> bool:
    """Whether every point is on a node."""
    return bool(np.all(places == np.round(places)))


def _sizes(places: np.ndarray) -> tuple[int, ...]:
    sizes = tuple(int(last) + 1 for last in places.max(axis=0))
    if math.prod(sizes) > MAX_NODES:
        raise ValueError(
            f"This spacing makes a grid of {' × '.join(map(str, sizes))} nodes, and the limit is "
            f"{MAX_NODES:,}. Use a wider spacing, or leave `grid` out."
        )
    return sizes


def _factors(kernel: AbstractKernel, sizes: tuple[int, ...]) -> bool:
    return kernel.is_separable and max(sizes) <= _LONGEST_FACTOR


def _require_stationary(kernel: AbstractKernel, points: np.ndarray, dtype: np.dtype) -> None:
    """Compare k(x, x′) with k(x − x′, 0) on some pairs. A traced kernel cannot be checked."""
    if kernel.is_stationary:
        return
    rows = np.linspace(0, len(points) - 1, 16).astype(int)
    left = points[np.tile(rows, 3)].astype(dtype)
    right = points[np.concatenate([rows, np.maximum(rows - 1, 0), rows[::-1]])].astype(dtype)
    with jax.ensure_compile_time_eval():
        values = jax.vmap(kernel)(jnp.vstack([left, left - right]), jnp.vstack([right, 0 * right]))
    if isinstance(values, Tracer):
        return
    direct, shifted = np.split(np.asarray(values), 2)
    if not np.allclose(direct, shifted, rtol=0, atol=1e-2 * abs(direct).max()):
        raise ValueError(
            "`grid` needs a stationary kernel, with k(x, x′) = k(x − x′, 0), and this one is not. "
            "Leave `grid` out."
        )
