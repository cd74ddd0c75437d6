"""Reading other libraries' sparse formats. No other file uses `jax.experimental.sparse`."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.core import Tracer
from jax.experimental import sparse
from jax.typing import ArrayLike

from jaxspec.arrays import floating
from jaxspec.operators.base import AbstractOperator, require_size
from jaxspec.operators.sparse.pattern import Pattern


def is_jax_sparse(matrix: Any) -> bool:
    """Whether `matrix` is a BCOO or a BCSR array."""
    return isinstance(matrix, sparse.BCOO | sparse.BCSR)


def traced_coordinates(matrix: sparse.BCOO | sparse.BCSR) -> Coordinates | None:
    """The matrix, or None if its indices are concrete and so allow the faster `Sparse`."""
    data, rows, columns = _triplets(matrix)
    if isinstance(rows, Tracer):
        return Coordinates(data, rows, columns, (matrix.shape[0], matrix.shape[1]))
    return None


@functools.singledispatch
def read(matrix: Any) -> tuple[ArrayLike, Pattern]:
    """The nonzeros of a matrix in canonical CSR order, and their pattern."""
    _require_matrix(np.shape(matrix))
    if not scipy.sparse.issparse(matrix):
        matrix = np.asarray(floating(matrix))
    elif matrix.dtype.kind in "iu":
        matrix = matrix.astype(float)  # A sum of repeated integers could wrap around.
    csr: Any = scipy.sparse.csr_array(matrix)
    if not csr.has_canonical_format:
        csr = csr.copy()  # It may share its arrays with the caller's matrix.
        csr.sum_duplicates()
    pattern = Pattern.of(csr.shape, csr.indptr, csr.indices[: csr.nnz])
    # On a CPU, JAX may adopt a NumPy buffer, which the caller is free to change later.
    pattern.seen = values = csr.data[: csr.nnz].copy()
    return values, pattern


@read.register(tuple)
def _read_pair(pair: tuple[ArrayLike, Pattern]) -> tuple[ArrayLike, Pattern]:
    if len(pair) != 2 or not isinstance(pair[1], Pattern):
        raise TypeError("Sparse takes a matrix. Build one with scipy.sparse.coo_array.")
    return pair


@read.register(sparse.BCOO)
@read.register(sparse.BCSR)
def _read_jax(matrix: sparse.BCOO | sparse.BCSR) -> tuple[ArrayLike, Pattern]:
    data, rows, columns = _triplets(matrix)
    if isinstance(rows, Tracer):
        raise TypeError(
            "Sparse needs concrete indices, and these are traced. Build the operator outside "
            "jax.jit and pass it in, or call as_operator, which accepts traced indices."
        )
    shape = (matrix.shape[0], matrix.shape[1])
    rows, columns = np.asarray(rows), np.asarray(columns)
    stored = (rows < shape[0]) & (columns < shape[1])
    pattern, positions = Pattern.holding(shape, rows[stored], columns[stored])
    targets = np.full(len(rows), pattern.size, np.int32)
    targets[stored] = positions
    return jax.ops.segment_sum(data, targets, pattern.size), pattern


def _triplets(matrix: sparse.BCOO | sparse.BCSR) -> tuple[Array, Array, Array]:
    """The data, rows and columns. Padding has a row or a column past the end, and no value."""
    _require_matrix(matrix.shape)
    with jax.ensure_compile_time_eval():
        # JAX's conversions count in the indices' own type, and do not broadcast a batch axis.
        wide = jax.tree.unflatten(
            jax.tree.structure(matrix),
            [floating(matrix.data), *(jnp.asarray(x, int) for x in jax.tree.leaves(matrix)[1:])],
        )
        coo = wide.to_bcoo() if isinstance(wide, sparse.BCSR) else wide
        batch = coo.shape[: coo.n_batch]
        data, indices = (
            jnp.broadcast_to(x, batch + x.shape[len(batch) :]) for x in (coo.data, coo.indices)
        )
        coo = sparse.BCOO((data, indices), shape=coo.shape).update_layout(n_batch=0, n_dense=0)
        shape = jnp.asarray([matrix.shape])
        indices = jnp.where(coo.indices < 0, coo.indices + shape, coo.indices)
        stored = jnp.all((indices >= 0) & (indices < shape), axis=1)
        rows, columns = jnp.where(stored[:, None], indices, shape).T
        return jnp.where(stored, coo.data, 0), rows, columns


def _require_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"A matrix has two axes, but this sparse array has shape {shape}.")
    require_size(*shape)


class Coordinates(AbstractOperator):
    """Σ_k data_k e_{rows_k} e_{columns_k}ᵀ, for indices that are known only at run time."""

    data: Array
    rows: Array
    columns: Array
    dimensions: tuple[int, int] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.dimensions

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def matmat(self, block: Array) -> Array:
        terms = self.data[:, None] * block.at[self.columns].get(mode="clip")
        return jax.ops.segment_sum(terms, self.rows, self.shape[0])

    def diagonal(self) -> Array:
        entries = jnp.where(self.rows == self.columns, self.data, 0)
        return jax.ops.segment_sum(entries, self.rows, min(self.shape))
