"""Some of the rows and columns of another operator."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.arrays import unmasked
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.operators.convert import as_operator
from jaxspec.operators.spot_check import if_hermitian


class Submatrix(AbstractOperator):
    """A[rows][:, cols], where `cols` defaults to `rows`. A product costs one product with A.

    Each is a vector of indices, in any order and with any repeats, or a boolean mask. A mask sets
    the shape, so it cannot be traced. A traced index that is out of range gives NaN.

    Args:
        A: a matrix or an operator.
        rows: the rows to keep.
        cols: the columns to keep.

    Example:
        >>> js.operators.Submatrix(np.diag([1, 2, 3]), [2, 0]).diagonal().tolist()
        [3.0, 1.0]
    """

    operator: AbstractOperator
    rows: Array
    cols: Array | None

    def __init__(self, A: Any, rows: Any, cols: Any = None) -> None:
        self.operator = as_operator(A)
        height, width = self.operator.shape
        if cols is None and height != width:
            raise ValueError(f"A has shape {self.operator.shape}, so give `cols` as well.")
        self.rows = _indices(rows, height)
        self.cols = None if cols is None else _indices(cols, width)

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.rows), len(self._columns))

    @property
    def dtype(self) -> np.dtype:
        return self.operator.dtype

    def matmat(self, block: Array) -> Array:
        image = self.operator.matmat(_spread(block, self._columns, self.operator.shape[1]))
        return image[self.rows] * self._validity()

    def rmatmat(self, block: Array) -> Array:
        image = self.operator.rmatmat(_spread(block, self.rows, self.operator.shape[0]))
        return image[self._columns] * self._validity()

    def diagonal(self) -> Array | None:
        if self.cols is not None:
            count = min(self.shape)
            return self.operator.entries_at(self.rows[:count], self.cols[:count])
        diagonal = self.operator.diagonal()
        return None if diagonal is None else diagonal[self.rows]

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        return self.operator.entries_at(self.rows[rows], self._columns[cols])

    def squares(self, weights: Array) -> Array | None:
        if self.cols is not None:
            return None
        totals = _spread(weights, self.rows, self.operator.shape[0])
        distinct, diagonal = self.operator.squares(totals), self.diagonal()
        if distinct is None or diagonal is None:
            return None
        # A repeated index puts a diagonal entry of A off the diagonal.
        others = totals[self.rows] - weights
        return distinct + jnp.sum(((weights * diagonal) * (diagonal.conj() * others)).real)

    def bounds(self) -> Interval:
        """Cauchy's interlacing. An index repeated c times stretches the interval by 0 to c."""
        if self.cols is not None:
            return super().bounds()
        ones = jnp.ones(len(self.rows), self.real_dtype)
        most = _spread(ones, self.rows, self.operator.shape[0]).max(initial=1)
        whole = if_hermitian(self.operator, self.operator.bounds())
        return whole.times(Interval((most == 1).astype(most.dtype), most))

    def positions(self) -> Array | None:
        return self._restricted(self.operator.positions())

    def colors(self, count: int) -> Array | None:
        own = super().colors(count)
        return self._restricted(self.operator.colors(count)) if own is None else own

    def symmetrized(self) -> AbstractOperator:
        if self.cols is not None:
            return super().symmetrized()
        return self._map_children(lambda whole: whole.symmetrized())

    @property
    def _columns(self) -> Array:
        return self.rows if self.cols is None else self.cols

    def _restricted(self, labels: Array | None) -> Array | None:
        return None if labels is None or self.cols is not None else labels[self.rows]

    def _validity(self) -> Array:
        """1, or NaN if an index is out of range, which JAX would clamp or drop."""
        pairs = zip((self.rows, self._columns), self.operator.shape, strict=True)
        inside = [jnp.all((indices >= 0) & (indices < size)) for indices, size in pairs]
        return jnp.where(inside[0] & inside[1], 1, jnp.nan).astype(self.real_dtype)


def _spread(block: Array, indices: Array, size: int) -> Array:
    return jax.ops.segment_sum(block, indices, size)


def _indices(selection: Any, size: int) -> Array:
    traced = isinstance(selection, jax.core.Tracer)
    chosen = selection if traced else unmasked(selection)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise ValueError(
            "Submatrix takes a vector of integers or a boolean mask, not "
            f"{chosen.dtype} of shape {chosen.shape}."
        )
    if chosen.dtype == bool:
        if traced:
            raise TypeError(
                "A traced mask does not fix the shape of a Submatrix. Build the operator outside "
                "jit, or pass jnp.flatnonzero(mask, size=count)."
            )
        if len(chosen) != size:
            raise ValueError(f"A mask over {size} rows needs {size} entries, not {len(chosen)}.")
        chosen = np.flatnonzero(np.asarray(chosen))
    if not traced and chosen.size and not -size <= int(chosen.min()) <= int(chosen.max()) < size:
        raise IndexError(f"Indices from {chosen.min()} to {chosen.max()} do not fit size {size}.")
    indices = jnp.asarray(chosen, jnp.int32)
    return jnp.where(indices < 0, indices + size, indices)
