"""The matrix of a function of two points, stored or computed in tiles."""

import copy
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax import devices
from jaxspec._jax.closures import Closure
from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.memory import device_memory
from jaxspec._jax.roots import with_flat_roots
from jaxspec._jax.unrolling import unrolled
from jaxspec.arrays import adjoint_matmul, floating, matmul
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.cached import Cached
from jaxspec.operators.dense import AbstractDense, Dense
from jaxspec.operators.points import as_points, differentiable
from jaxspec.operators.tiles import PAIRS, pieces, tile

_STORED_BYTES = 6 * 2**30
# Up to this size the derivative of the matrix is stored too, which makes Hessians faster.
_SMALL_BYTES = 2**27
# The rows and columns of a tile.
_TILE = (PAIRS // 768, 768)


def stored_bytes(memory: float | None = None) -> float:
    """The largest matrix to store, leaving room for its preconditioner and its gradient."""
    return min(_STORED_BYTES, (device_memory() if memory is None else memory) / 3)


class Kernel(AbstractDense):
    """The matrix a_ij = k(x[i], x2[j]), for a scalar function k. `x2` defaults to `x`.

    Gradients reach the points and whatever `k` closes over. With `store` the verbs evaluate the
    matrix once, and without it every product evaluates it in tiles, in O(n) memory. The default
    stores up to 6 GiB, or a third of the device's memory.
    If `x` is sharded, so are the rows.

    Args:
        k: a function of two points.
        x: the points of the rows, along the first axis. Points that rounding to float32 would
            move by a noticeable share of their spacing are refused.
        x2: the points of the columns.
        store: whether the verbs hold the whole matrix.

    Example:
        >>> js.operators.Kernel(jnp.minimum, jnp.array([1.0, 2.0])).to_dense().tolist()
        [[1.0, 1.0], [1.0, 2.0]]
    """

    function: Closure
    x: Array
    x2: Array | None
    store: bool = eqx.field(static=True)
    axis: str | None = eqx.field(static=True)

    def __init__(
        self,
        k: Callable[[Array, Array], ArrayLike],
        x: ArrayLike,
        x2: ArrayLike | None = None,
        store: bool | None = None,
    ) -> None:
        self.x, self.x2 = as_points(x, k), None if x2 is None else as_points(x2, k)
        points = (self.x, self._right)
        if not all(each.ndim and len(each) for each in points):
            raise ValueError(
                f"Kernel needs at least one point along the first axis, but the points have shapes "
                f"{self.x.shape} and {self._right.shape}."
            )

        def entry(left: Array, right: Array) -> Array:
            with jax.default_matmul_precision("highest"):
                value = floating(k(left, right))
            if value.size != 1:
                raise ValueError(
                    f"k(xi, xj) must give a scalar for two points of shapes {left.shape} and "
                    f"{right.shape}, but it gave shape {value.shape}."
                )
            return value.reshape(())

        self.function = Closure(
            entry, *(jax.ShapeDtypeStruct(p.shape[1:], p.dtype) for p in points)
        )
        self.store = self._bytes <= stored_bytes() if store is None else bool(store)
        self.axis = devices.row_axis(self.x)
        if self.x.dtype == self._right.dtype and (flat := with_flat_roots(self.function)):
            # A flat root is right for the parameters, but hides a kink or curvature in the points.
            if is_traced(points) and eqx.is_inexact_array(self.x):
                constant = jax.lax.stop_gradient(self.function)
                self.x, self.x2 = differentiable((self.x, self.x2), constant)
            self.function = flat

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.x), len(self._right))

    @property
    def dtype(self) -> np.dtype:
        return self.function.result.dtype

    def matmat(self, block: Array) -> Array:
        return self._products(block, jnp.zeros((self.shape[0], 0), block.dtype))[0]

    def rmatmat(self, block: Array) -> Array:
        return self._products(jnp.zeros((self.shape[1], 0), block.dtype), block)[1]

    def hermitian_matmat(self, block: Array) -> Array:
        direct, adjoint = self._products(block, block)
        return (direct + adjoint) / 2

    def to_dense(self) -> Array:
        return self._entries(in_place=False)

    def diagonal(self) -> Array:
        count = min(self.shape)
        return jax.vmap(self.function)(self.x[:count], self._right[:count])

    def entries_at(self, rows: Array, cols: Array) -> Array:
        # Work that depends on one point alone is then done once for each point.
        def entry(i: Array, j: Array) -> Array:
            return unrolled(self.function, self.x[i], self._right[j])

        return jnp.vectorize(entry)(rows, cols)

    def staged(self) -> AbstractOperator:
        if not self.store:
            return self
        if self._bytes <= _SMALL_BYTES:
            return Dense(self.to_dense())
        return Cached(self, jax.lax.stop_gradient(self)._entries(in_place=True))

    def sharded(self, axis: str) -> Kernel:
        devices.count(axis)
        return self._with(axis=axis)

    def _with(self, **fields: Any) -> Kernel:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def _by_rows(self, axis: str, fn: Callable[..., Any], split: tuple = (), *shared: Any) -> Any:
        """`fn(part, *split, *shared)` for the part of the rows that each device has."""
        whole = self._with(x2=self._right, axis=None)
        # Padding the numbers repeats the first point, since k need not be finite at 0.
        numbers = jnp.arange(len(self.x), dtype=jnp.int32)
        return devices.by_rows(_on_part, axis, (numbers, split), fn, whole, *shared)

    @property
    def _right(self) -> Array:
        return self.x if self.x2 is None else self.x2

    @property
    def _bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def _entries(self, in_place: bool) -> Array:
        """The matrix, in strips. `in_place` spares a copy, but XLA's gradient of it makes many."""
        if self.axis is not None:
            return self._by_rows(self.axis, Kernel._entries, (), in_place)[: len(self.x)]
        (height, width), cols = self.shape, jnp.moveaxis(self._right, 0, -1)
        most = max(8, PAIRS // width)
        strip = jax.checkpoint(lambda rows: tile(self.function, rows, cols))
        strips = pieces(self.x, "edge", most)
        if not in_place:
            return jax.lax.collapse(jax.lax.map(strip, strips), 0, 2)[:height]

        # Both slices are clamped, so the last strip overlaps the one before it.
        def fill(index: Array, matrix: Array) -> Array:
            start = index * strips.shape[1]
            rows = jax.lax.dynamic_slice_in_dim(self.x, start, strips.shape[1])
            return jax.lax.dynamic_update_slice_in_dim(matrix, strip(rows), start, 0)

        return jax.lax.fori_loop(0, len(strips), fill, jnp.zeros(self.shape, self.dtype))

    def _products(self, right: Array, left: Array) -> tuple[Array, Array]:
        """A · right and Aᴴ · left, from one evaluation of each tile."""
        # Where the probes are spread over the same axis, each device multiplies by all the rows.
        if self.axis is not None and self.axis not in jax.sharding.get_abstract_mesh().manual_axes:
            split = jnp.arange(len(right), dtype=jnp.int32), right, left
            direct, adjoint = self._by_rows(self.axis, _part_products, split, self.axis)
            return direct[: len(left)], adjoint[: len(right)]
        dtype = jnp.result_type(self.dtype, right, left)
        # Padding repeats a point, since k need not be finite at 0, and gives it no weight.
        rows = pieces(self.x, "edge", _TILE[0]), pieces(left.astype(dtype), "constant", _TILE[0])
        points = jnp.moveaxis(pieces(self._right, "edge", _TILE[1]), 1, -1)
        cols = points, pieces(right.astype(dtype), "constant", _TILE[1])

        @jax.checkpoint
        def products(row: tuple[Array, Array], col: tuple[Array, Array]) -> tuple[Array, Array]:
            entries = tile(self.function, row[0], col[0])
            return matmul(entries, col[1]), adjoint_matmul(entries, row[1])

        def strip(adjoint: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            def step(direct: Array, col: tuple[Array, Array]) -> tuple[Array, Array]:
                terms = products(row, col)
                return direct + terms[0], terms[1]

            direct, terms = jax.lax.scan(
                step, jnp.zeros((len(row[0]), right.shape[1]), dtype), cols
            )
            return adjoint + terms, direct

        adjoint = jnp.zeros((*cols[1].shape[:2], left.shape[1]), dtype)
        adjoint, direct = jax.lax.scan(strip, adjoint, rows)
        height, width = self.shape
        return jax.lax.collapse(direct, 0, 2)[:height], jax.lax.collapse(adjoint, 0, 2)[:width]


def _on_part(
    numbers: Array, split: tuple, fn: Callable[..., Any], whole: Kernel, *shared: Any
) -> Any:
    return fn(whole._with(x=whole.x[numbers]), *split, *shared)


def _part_products(
    part: Kernel, numbers: Array, right: Array, left: Array, axis: str
) -> tuple[Array, Array]:
    """`_products` for one device's rows. It gathers the rows of `right` a piece at a time."""

    @jax.checkpoint
    def add(direct: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, block = (jax.lax.all_gather(each, axis, tiled=True) for each in own)
        more, adjoint = part._with(x2=part._right[columns])._products(block, left)
        if not left.shape[1]:
            return direct + more, adjoint[: len(own[0])]
        return direct + more, jax.lax.psum_scatter(adjoint, axis, tiled=True)

    zeros = jnp.zeros((len(left), right.shape[1]), jnp.result_type(part.dtype, right, left))
    own = pieces(numbers, "edge", _TILE[1]), pieces(right, "constant", _TILE[1])
    direct, adjoint = jax.lax.scan(add, zeros, own)
    return direct, jax.lax.collapse(adjoint, 0, 2)[: len(right)]
