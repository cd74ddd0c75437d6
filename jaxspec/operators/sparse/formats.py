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

from jaxspec import operators
from jaxspec.arrays import floating
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.sparse.pattern import Pattern, constant


def is_jax_sparse(matrix: Any) -> bool:
    """Whether `matrix` is a BCOO or a BCSR array."""
    return isinstance(matrix, sparse.BCOO | sparse.BCSR)


def from_jax_sparse(matrix: sparse.BCOO | sparse.BCSR) -> AbstractOperator:
    """A `Sparse` if the indices are concrete, and otherwise the slower `Coordinates`."""
    data, rows, columns = _triplets(matrix)
    if isinstance(rows, Tracer):
        return Coordinates(data, rows, columns, (matrix.shape[0], matrix.shape[1]))
    return operators.Sparse(matrix)


@functools.singledispatch
def read(matrix: Any) -> tuple[ArrayLike, Pattern]:
    """The nonzeros of a matrix in canonical CSR order, and their pattern."""
    _require_matrix(np.shape(matrix))
    csr: Any = scipy.sparse.csr_array(matrix)
    if not csr.has_canonical_format:
        csr = csr.copy()  # It may share its arrays with the caller's matrix.
        csr.sum_duplicates()
    # On a CPU, JAX may adopt a NumPy buffer, which the caller is free to change later.
    return csr.data[: csr.nnz].copy(), Pattern.of(csr.shape, csr.indptr, csr.indices[: csr.nnz])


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
    return jax.ops.segment_sum(data, constant(targets), pattern.size), pattern


def _triplets(matrix: sparse.BCOO | sparse.BCSR) -> tuple[Array, Array, Array]:
    """The data, rows and columns. Padding has a row or a column past the end, and no value."""
    _require_matrix(matrix.shape)
    with jax.ensure_compile_time_eval():
        coo = matrix.to_bcoo() if isinstance(matrix, sparse.BCSR) else matrix
        coo = coo.update_layout(n_batch=0, n_dense=0)
        indices, shape = jnp.asarray(coo.indices, int), jnp.asarray([matrix.shape])
        indices = jnp.where(indices < 0, indices + shape, indices)
        stored = jnp.all(indices < shape, axis=1)
        return jnp.where(stored, floating(coo.data), 0), indices[:, 0], indices[:, 1]


def _require_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"A matrix has two axes, but this sparse array has shape {shape}.")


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
