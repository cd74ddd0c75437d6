"""The preconditioner of a dense matrix: a low-rank part and a sparse inverse factor of the rest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.arrays import matmul
from jaxspec.operators.algebra import Product
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.rescaled import Rescaled
from jaxspec.preconditioners.diagonal import jacobi, log_product, scalings
from jaxspec.preconditioners.low_rank import LowRankUpdate, lower_inverse
from jaxspec.preconditioners.optional import switched
from jaxspec.preconditioners.whitening import RowSparse, inverse_order, look_up, whitening_rows

# The rows and columns that the search for neighbors holds at once.
_TILE = (256, 2048)
# Only the best of each group of this many columns can be a neighbor, which shortens the selection.
_GROUP = 8
# The share that damping may add to the variance of a whitened row.
_DAMPING = 0.03


def vecchia(operator: AbstractOperator, key: Array) -> Preconditioner | None:
    """P = UUᴴ + (VᴴV)⁻¹, for a matrix whose entries can be looked up.

    U is Nyström's factor from random columns, and takes the long-range part of a kernel. V is a
    sparse inverse factor of what remains, on each row's most correlated predecessors in a random
    order. The cost is that of one or two wide products. Unless the eigenvalues vary enough to repay
    it, the work is skipped at run time and the result is Jacobi scaling.
    """
    size = operator.shape[0]
    rank = min(size // 8, int(4 * math.sqrt(size)), 2**25 // max(size, 1))
    if rank < 4:
        return jacobi(operator)
    order = jax.random.permutation(key, size).astype(jnp.int32)
    entries = look_up(operator, jnp.arange(size), jnp.arange(size))
    scaling, gentle = scalings(entries)
    sample = look_up(operator, order[:rank, None], order[None, :])
    weights = gentle[order]

    def build() -> tuple[AbstractOperator, Array]:
        def scaled(rows: Array, cols: Array) -> Array:
            return weights[rows] * look_up(operator, order[rows], order[cols]) * weights[cols]

        diagonal = (entries[order] * weights * weights).real
        place = inverse_order(order)
        rough, shift = _low_rank(weights[:rank, None] * sample * weights[None, :], diagonal)
        is_local = _Residual(scaled, diagonal, rough).is_local(shift)
        low_rank = jax.lax.cond(
            is_local,
            lambda: rough[place],
            lambda: _refined(Rescaled(operator, gentle), rough[place], shift),
        )
        residual = _Residual(scaled, diagonal, low_rank[order])
        sparse, logdet = residual.inverse_factor(jnp.where(is_local, 0, _DAMPING))
        sparse = RowSparse(sparse.weights[:, place], order[sparse.columns[:, place]])
        update = _inverse_root(sparse.matmat(low_rank))
        return Product(update, sparse), logdet + update.logdet()

    # tr A²/n after Jacobi scaling: 1 for a diagonal matrix, 2 for a Wishart, n at rank one.
    correlations = scaling[order[:rank], None] * sample * scaling[None, order]
    return switched(jnp.sum(abs(correlations) ** 2) > 6 * rank, build, gentle, scaling)


def _low_rank(sample: Array, diagonal: Array) -> tuple[Array, Array]:
    """U with UUᴴ the Nyström approximation of A − sI from its first rows, `sample`, and s.

    The shift s stands in for a kernel's noise: it is the largest candidate for which the diagonal
    of A − sI − UUᴴ is not negative.
    """
    rank = len(sample)
    values, vectors = jnp.linalg.eigh(sample[:, :rank])
    rotated = matmul(sample[:, rank:].T.conj(), vectors)
    shifts = values[0] * jax.nn.sigmoid(jnp.linspace(-7, 4.5, 24, dtype=values.dtype))
    explained = matmul(abs(rotated) ** 2, 1 / (values[:, None] - shifts[None, :]))
    allowed = jnp.min(diagonal[rank:, None] - explained, axis=0) >= shifts
    shift = shifts[jnp.maximum(jnp.sum(allowed) - 1, 0)]
    root = jnp.sqrt(values - shift)[None, :]
    return jnp.vstack([vectors * root, rotated / root]), shift


def _refined(operator: AbstractOperator, rough: Array, shift: Array) -> Array:
    """Nyström's factor of A − sI on the range of `rough`: one step of the power method.

    Columns alone leave traces of the leading eigenvectors, which a sparse factor overestimates
    when its neighbors are too few. But the step spreads the residual, so it harms a local one.
    """
    basis = jnp.linalg.qr(rough)[0]
    image = operator.matmat(basis) - shift * basis
    root = jnp.linalg.cholesky(matmul(basis.T.conj(), image))
    refined = matmul(image, lower_inverse(root).T.conj())
    return jnp.where(jnp.isfinite(root).all(), refined, rough)


class _Residual:
    """R = A − UUᴴ, with its rows already in the order of conditioning."""

    def __init__(
        self, entries: Callable[[Array, Array], Array], diagonal: Array, low_rank: Array
    ) -> None:
        self.entries, self.low_rank, self.size = entries, low_rank, len(low_rank)
        # Their cost is linear in the size, and that of the products which they save is quadratic.
        self.neighbors = max(8, min(self.size // 128, math.isqrt(self.size) // 2, 96))
        self.variance = abs(diagonal - jnp.sum(abs(low_rank) ** 2, axis=1))
        self.scaling = jax.lax.rsqrt(self.variance + jnp.finfo(diagonal.dtype).eps * diagonal)

    def block(self, rows: Array, cols: Array) -> Array:
        """R[rows][:, cols]."""
        explained = matmul(self.low_rank[rows], self.low_rank[cols].T.conj())
        return self.entries(rows[:, None], cols[None, :]) - explained

    def scores(self, rows: Array, cols: Array) -> Array:
        """|r_ij| / √r_jj, in float32 because XLA's fast selection is for nothing else."""
        return (abs(self.block(rows, cols)) * self.scaling[None, cols]).astype(jnp.float32)

    def is_local(self, shift: Array) -> Array:
        """Whether a typical row is more than the shift, and tied mostly to its neighbors."""
        split = self.size - min(64, self.size // 2)
        squares = self.scores(jnp.arange(split, self.size), jnp.arange(split)) ** 2
        held = jnp.sum(jax.lax.top_k(squares, self.neighbors)[0], axis=1)
        shares = held / (jnp.sum(squares, axis=1) + jnp.finfo(jnp.float32).tiny)
        return (jnp.mean(shares) > 0.5) & (jnp.mean(self.variance > 1.1 * shift) > 0.5)

    def nearest(self, rows: Array) -> Array:
        """The predecessors with the highest scores, or −1 where there are too few."""
        count, width = self.neighbors, min(self.size, _TILE[1])
        group = _GROUP if width == _TILE[1] else 1

        def search(tile: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            start = (tile * width).astype(jnp.int32)
            cols = jnp.minimum(start + jnp.arange(width, dtype=jnp.int32), self.size - 1)
            scores = jnp.where(cols[None, :] < rows[:, None], self.scores(rows, cols), -1)
            scores, places = jax.lax.top_k(jnp.hstack([best[0], _winners(scores, group)]), count)
            kept = jnp.take_along_axis(best[1], places, axis=1, mode="clip")
            member = jax.lax.bitcast_convert_type(scores, jnp.int32) & (group - 1)
            fresh = start + member * (width // group) + places - count
            return scores, jnp.where(places < count, kept, fresh)

        nobody = jnp.full((len(rows), count), -1, jnp.int32)
        best = nobody.astype(jnp.float32), nobody
        scores, chosen = jax.lax.fori_loop(0, rows[-1] // width + 1, search, best)
        return jnp.where(scores >= 0, chosen, -1)

    def inverse_factor(self, damping: Array) -> tuple[RowSparse, Array]:
        """A lower triangular V with V R Vᴴ close to the identity, and log det V.

        Too few neighbors leave V nearly singular in some directions, more so as the size grows.
        Shrinking each row's prediction prevents that, and adds at most `damping` to its variance.
        """

        def whiten(columns: Array) -> Array:
            return whitening_rows(self.block(columns, columns), columns >= 0, 1)[0]

        def strip(rows: Array) -> tuple[Array, Array]:
            columns = jnp.hstack([self.nearest(rows), rows[:, None]])
            return jax.vmap(whiten)(columns), jnp.maximum(columns, 0)

        height = min(self.size, _TILE[0])
        rows = jnp.arange(-(-self.size // height) * height, dtype=jnp.int32)
        strips = jax.lax.map(strip, jnp.minimum(rows, self.size - 1).reshape(-1, height))
        weights, columns = (jax.lax.collapse(each, 0, 2)[: self.size].T for each in strips)
        explained = jnp.maximum(self.variance * weights[-1].real ** 2 - 1, 1)
        most = min(self.size / 150_000, 0.2)
        shrinkage = jnp.minimum(jnp.sqrt(damping / explained), most).astype(explained.dtype)
        weights = weights.at[:-1].multiply(1 - shrinkage[None, :])
        return RowSparse(weights, columns), log_product(weights[-1].real)


def _winners(scores: Array, group: int) -> Array:
    """The largest across `group` slices of the columns, with its slice in the last bits."""
    slices = jnp.arange(scores.shape[1], dtype=jnp.int32)[None, :] // (scores.shape[1] // group)
    bits = jax.lax.bitcast_convert_type(scores, jnp.int32) & -group | slices
    marked = jax.lax.bitcast_convert_type(bits, jnp.float32)
    return marked.reshape(len(scores), group, -1).max(axis=1)


def _inverse_root(factor: Array) -> LowRankUpdate:
    """M = I − U (L + I)⁻ᴴ L⁻¹ Uᴴ with LLᴴ = I + UᴴU, so that MᴴM = (I + UUᴴ)⁻¹."""
    identity = jnp.eye(factor.shape[1], dtype=factor.dtype)
    root = jnp.linalg.cholesky(identity + matmul(factor.T.conj(), factor))
    left, right = lower_inverse(root + identity), lower_inverse(root)
    return LowRankUpdate(-matmul(factor, left.T.conj()), matmul(factor, right.T.conj()))
