"""A sparse inverse factor of what a low-rank part leaves of a dense matrix (Vecchia, 1988)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec.arrays import matmul, rows_at
from jaxspec.operators.base import AbstractOperator
from jaxspec.preconditioners.whitening import RowSparse, look_up, whitening_rows

# The rows and columns that the search for neighbors holds at once, which stay in a CPU's cache.
_TILE = (256, 2048)
# Only the best of each group of this many columns can be a neighbor, which shortens the selection.
_GROUP = 8


class Residual:
    """R = A − UUᴴ. Each row is conditioned on some of those before it in `order`."""

    def __init__(
        self, A: AbstractOperator, diagonal: Array, low_rank: Array, order: np.ndarray
    ) -> None:
        self.A, self.low_rank, self.order, self.size = A, low_rank, order, len(order)
        # Their cost is linear in the size, and that of the products which they save is quadratic.
        self.neighbors = max(8, min(self.size // 128, math.isqrt(self.size) // 2, 96))
        self.variance = abs(diagonal - jnp.sum(abs(low_rank) ** 2, axis=1))
        self.scaling = lax.rsqrt(self.variance + jnp.finfo(diagonal.dtype).eps * diagonal)

    def block(self, rows: Array, cols: Array) -> Array:
        """R[rows][:, cols]."""
        explained = matmul(rows_at(self.low_rank, rows), rows_at(self.low_rank, cols).T.conj())
        return look_up(self.A, rows[:, None], cols[None, :]) - explained

    def correlations(self, rows: Array, cols: Array) -> Array:
        """|r_ij| / √(r_ii r_jj), in float32 because XLA's fast selection is for nothing else."""
        left, right = rows_at(self.scaling, rows[:, None]), rows_at(self.scaling, cols[None, :])
        return (left * abs(self.block(rows, cols)) * right).astype(jnp.float32)

    def is_local(self, shift: Array) -> Array:
        """Whether a typical row is more than the shift, and tied mostly to its neighbors."""
        earlier, last = np.split(self.order, [self.size - min(64, self.size // 2)])
        squares = self.correlations(jnp.asarray(last), jnp.asarray(earlier)) ** 2
        held = jnp.sum(lax.top_k(squares, self.neighbors)[0], axis=1)
        shares = held / (jnp.sum(squares, axis=1) + jnp.finfo(jnp.float32).tiny)
        votes = jnp.stack([shares, (self.variance > 1.1 * shift)[last].astype(shares.dtype)])
        return jnp.all(jnp.mean(votes, axis=1) > 0.5)

    def nearest(self, rows: Array, places: Array) -> Array:
        """The most correlated predecessors of the rows at these places, or −1 for too few."""
        count, width = self.neighbors, min(self.size, _TILE[1])
        group = _GROUP if width == _TILE[1] else 1
        tiles = jnp.asarray(_cut(self.order, width))

        def search(tile: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            cols = lax.dynamic_index_in_dim(tiles, tile, keepdims=False)
            is_earlier = tile * width + jnp.arange(width)[None, :] < places[:, None]
            scores = jnp.where(is_earlier, self.correlations(rows, cols), -1)
            scores, ranks = lax.top_k(jnp.hstack([best[0], _winners(scores, group)]), count)
            kept = jnp.take_along_axis(best[1], ranks, axis=1, mode="clip")
            member = lax.bitcast_convert_type(scores, jnp.int32) & (group - 1)
            fresh = cols.take(member * (width // group) + ranks - count, mode="clip")
            return scores, jnp.where(scores < 0, -1, jnp.where(ranks < count, kept, fresh))

        nobody = jnp.full((len(rows), count), -1, jnp.int32)
        best = nobody.astype(jnp.float32), nobody
        return lax.fori_loop(0, places[-1] // width + 1, search, best)[1]

    def inverse_factor(self, damping: Array) -> RowSparse:
        """A V that is triangular in `order`, with V R Vᴴ close to the identity.

        Too few neighbors leave V nearly singular in some directions, more so as the size grows.
        Shrinking each row's prediction prevents that, and adds at most `damping` to its variance.
        """

        def whiten(window: Array) -> Array:
            rows = jnp.maximum(window, 0)
            return whitening_rows(self.block(rows, rows), window >= 0, 1)[0]

        def strip(rows_and_places: tuple[Array, Array]) -> tuple[Array, Array]:
            windows = jnp.hstack([self.nearest(*rows_and_places), rows_and_places[0][:, None]])
            return jax.vmap(whiten)(windows), jnp.maximum(windows, 0)

        height = min(self.size, _TILE[0])
        strips = lax.map(strip, (_cut(self.order, height), _cut(np.arange(self.size), height)))
        places = jnp.asarray(np.argsort(self.order), jnp.int32)
        weights, columns = (rows_at(lax.collapse(each, 0, 2), places) for each in strips)
        explained = jnp.maximum(self.variance[:, None] * weights[:, -1:].real ** 2 - 1, 1)
        most = min(self.size / 150_000, 0.2)
        shrinkage = jnp.minimum(jnp.sqrt(damping / explained), most).astype(explained.dtype)
        is_neighbor = np.arange(self.neighbors + 1)[None, :] < self.neighbors
        return RowSparse(weights * (1 - is_neighbor * shrinkage), columns)


def _cut(indices: np.ndarray, length: int) -> np.ndarray:
    """Pieces of one length, with the last index repeated to fill the last piece."""
    return np.pad(indices, (0, -len(indices) % length), "edge").reshape(-1, length).astype(np.int32)


def _winners(scores: Array, group: int) -> Array:
    """The largest across `group` slices of the columns, with its slice in the last bits."""
    slices = jnp.arange(scores.shape[1], dtype=jnp.int32)[None, :] // (scores.shape[1] // group)
    bits = lax.bitcast_convert_type(scores, jnp.int32) & -group | slices
    marked = lax.bitcast_convert_type(bits, jnp.float32)
    return marked.reshape(len(scores), group, -1).max(axis=1)
