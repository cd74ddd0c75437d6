"""The Cholesky factorization of a sparse matrix of modest bandwidth, as one scan over blocks.

Each step takes the panel [D C] of a block's rows, factors D = LLᴴ, forms E = L⁻¹C, and subtracts
EᴴE from the front. That is Irons's frontal form of the band algorithm: 2nw² operations for a
front of width w, and nw numbers for the factor.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.methods.exact.cholesky import AbstractStorage, Cholesky, Elimination
from jaxspec.methods.exact.dense import backward, forward
from jaxspec.methods.exact.factorization import entries_by_columns
from jaxspec.methods.exact.ordering import NOTHING, ordering, schedule
from jaxspec.operators import Sparse
from jaxspec.operators.sparse.pattern import Pattern, take


class Blocks(NamedTuple):
    """L and E for each step."""

    lower: Array
    coupling: Array


class Banded(AbstractStorage):
    """The nonzeros of a symmetric pattern that holds the diagonal."""

    pattern: Pattern = eqx.field(static=True)

    def adjoint(self, values: Array) -> Array:
        return take(values, self.pattern.transposed[1]).conj()

    def diagonal(self, values: Array) -> Array:
        return take(values, self.pattern.diagonal)

    def scaled(self, values: Array, scaling: Array) -> Array:
        return take(scaling, self.pattern.rows) * values * take(scaling, self.pattern.columns)

    def multiply(self, values: Array, block: Array) -> Array:
        return Sparse((values, self.pattern)).matmat(block)

    def eliminate(self, values: Array, probes: Array) -> Elimination:
        _, block, width = ordering(self.pattern)

        # The probes border the matrix and stay in the front, whose corner ends as −ZᴴA⁻¹Z.
        def step(front: Array, indices: Any) -> tuple[Array, tuple[Blocks, Array]]:
            rows, slots, entries, places = indices
            panel = _put(
                jnp.zeros(block * (block + width), values.dtype), places, _get(values, entries)
            )
            panel = jnp.hstack([panel.reshape(block, -1), _get(probes, rows)])
            updates, stays = _get(front, slots), _staying(slots, len(front))
            square = panel[:, :block] + _get(updates.T, slots).T + jnp.diag(rows == NOTHING)
            lower = lax.linalg.cholesky(square, symmetrize_input=False)
            coupling = forward(lower, panel[:, block:] + jnp.where(stays[None, :], updates, 0))
            front = jnp.where(stays[:, None] & stays[None, :], front, 0)
            front -= matmul(coupling.T.conj(), coupling)
            return front, (Blocks(lower, coupling[:, :width]), jnp.diagonal(lower).real)

        empty = jnp.zeros((width + probes.shape[1],) * 2, values.dtype)
        front, (blocks, pivots) = lax.scan(step, empty, self._schedule())
        return Elimination(blocks, self._by_row(pivots), -front[width:, width:])

    def substitute(self, factor: Blocks, block: Array) -> Array:
        rows, slots, *_ = self._schedule()

        def down(front: Array, inputs: Any) -> tuple[Array, Array]:
            (lower, coupling), rows, slots = inputs
            solved = forward(lower, _get(block, rows) + _get(front, slots))
            return _put(front, slots, 0) - adjoint_matmul(coupling, solved), solved

        def up(front: Array, inputs: Any) -> tuple[Array, Array]:
            (lower, coupling), halfway, slots = inputs
            solved = backward(lower, halfway - matmul(coupling, front))
            return _put(front, slots, solved), solved

        empty = jnp.zeros((ordering(self.pattern).front, block.shape[1]), block.dtype)
        halfway = lax.scan(down, empty, (factor, rows, slots))[1]
        return self._by_row(lax.scan(up, empty, (factor, halfway, slots), reverse=True)[1])

    def invert(self, factor: Blocks) -> Array:
        """Takahashi's recurrence. With Z the inverse on the front and G = D⁻¹C, the block's panel
        of the inverse is [D⁻¹ + G Z Gᴴ, −G Z]."""
        _, block, width = ordering(self.pattern)
        _, slots, entries, places = self._schedule()

        def step(front: Array, inputs: Any) -> tuple[Array, Array]:
            (lower, coupling), slots, places = inputs
            solved = backward(lower, jnp.hstack([jnp.eye(block, dtype=lower.dtype), coupling]))
            side = -matmul(solved[:, block:], front)
            square = matmul(jnp.hstack([solved[:, :block], -side]), solved.T.conj())
            columns = _put(side.T.conj(), slots, square)
            front = _put(front, slots, columns.T.conj()).at[:, slots].set(columns, mode="drop")
            return front, _get(jnp.hstack([square, side]).ravel(), places)

        empty = jnp.zeros((width, width), factor.lower.dtype)
        found = lax.scan(step, empty, (factor, slots, places), reverse=True)[1]
        upper = _put(jnp.zeros(self.pattern.size, found.dtype), entries, found)
        return _put(self.adjoint(upper), entries, found)

    def entries(self, cholesky: Cholesky, rows: Array, cols: Array) -> Array:
        def lookup(values: Array) -> Array:
            return Sparse((values, self.pattern)).entries_at(rows, cols)

        column = self.diagonal(cholesky.values)
        return lax.cond(
            jnp.all(lookup(jnp.ones(self.pattern.size)) > 0),
            lambda: lookup(cholesky.inverse()),
            lambda: entries_by_columns(cholesky.solve, column, rows, cols),
        )

    def _schedule(self) -> Any:
        return jax.tree.map(jnp.asarray, schedule(self.pattern))

    def _by_row(self, blocks: Array) -> Array:
        """From one slice for each step, to one for each row of A."""
        flat = blocks.reshape(-1, *blocks.shape[2:])
        return take(flat, ordering(self.pattern).rows.argsort().astype("int32"))


def _get(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _put(array: Array, indices: Array, values: Any) -> Array:
    return array.at[indices].set(values, mode="drop", wrap_negative_indices=False)


def _staying(slots: Array, width: int) -> Array:
    return _put(jnp.ones(width, bool), slots, False)
