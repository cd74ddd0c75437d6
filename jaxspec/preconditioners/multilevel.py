"""A multilevel factor with a known determinant.

With an interpolation P that is the identity on the coarse rows, and a triangular inverse factor G
of the fine rows' block, [G 0; Pᴴ] has the determinant of G and turns the coarse block into PᴴAP.
W repeats that on each level, and ends with a dense inverse factor. Its determinant is the product
of their diagonals for any P, so a stale P costs only time.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec._jax.control_flow import cond
from jaxspec._jax.fusion import stored
from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.sparse.operator import Sparse
from jaxspec.operators.sparse.pattern import take
from jaxspec.operators.sparse.product import multiply, pack
from jaxspec.preconditioners.congruence import amplification
from jaxspec.preconditioners.diagonal import log_product
from jaxspec.preconditioners.hierarchy import Hierarchy, Level
from jaxspec.preconditioners.optional import Factor
from jaxspec.preconditioners.whitening import SparseFactor, on_pattern, whitening_rows

# The colors that one product takes, as many as the usual probes.
_COLUMNS = 16
# A change by this factor either way doubles the degree at most, as dear as a refresh.
_DRIFT = 2


class Levels(AbstractOperator):
    """W: restrict to every level, and whiten each row on the last level that it reaches."""

    restrictions: tuple[AbstractOperator, ...]
    whitening: AbstractOperator
    root: Array

    @property
    def shape(self) -> tuple[int, int]:
        return (self.whitening.shape[0], self.whitening.shape[0])

    @property
    def dtype(self) -> np.dtype:
        return self.root.dtype

    def matmat(self, block: Array) -> Array:
        parts = [block.astype(jnp.result_type(self.dtype, block))]
        for restriction in self.restrictions:
            parts.append(stored(restriction.matmat(parts[-1])))
        stack = jnp.concatenate([*parts[:-1], matmul(self.root, parts[-1])])
        return self.whitening.matmat(stored(stack))

    def rmatmat(self, block: Array) -> Array:
        ends = np.cumsum([restriction.shape[1] for restriction in self.restrictions])
        *parts, last = jnp.split(stored(self.whitening.rmatmat(block)), ends)
        total = adjoint_matmul(self.root, last)
        for restriction, part in zip(self.restrictions[::-1], parts[::-1], strict=True):
            total = part + restriction.rmatmat(stored(total))
        return total

    def staged(self) -> Levels:
        return self


class Multilevel(SparseFactor):
    """W, with what is needed to refresh it."""

    hierarchy: Hierarchy
    gain: Array
    """About ‖W diag(A)^½‖², and so about A's condition number."""
    smooth: Array
    """About A's lowest mode."""
    energies: Array


amplification.register(Multilevel, lambda W: W.gain)


@eqx.filter_jit
def multilevel(hierarchy: Hierarchy, A: AbstractOperator) -> Preconditioner:
    """W for the current values of A, which forms a sparse matrix on the hierarchy's pattern."""
    factor, pivots, rest = factored(hierarchy, A)
    return Preconditioner(factor, -2 * (log_product(pivots) + rest))


def factored(hierarchy: Hierarchy, A: AbstractOperator) -> Factor:
    """The same, with the diagonals of its triangular factors."""
    if (values := on_pattern(A, hierarchy.source)) is None:
        raise ValueError(
            f"This method was prepared for a sparse matrix with another pattern than {A!r}. "
            "Prepare a new Chebyshev() for it."
        )
    hierarchy, values = jax.tree.map(jnp.asarray, hierarchy), lax.stop_gradient(values)
    restrictions = tuple(
        Sparse((jnp.asarray(level.weights, A.real_dtype), level.restriction)).staged()
        for level in hierarchy.levels
    )

    def blocks(values: Array) -> tuple[Array, Array]:
        """The entries among each window's rows, and the last level's matrix."""
        matrices = [Sparse((values, hierarchy.source))]
        for level, restriction in zip(hierarchy.levels, restrictions, strict=True):
            matrices.append(_galerkin(level, restriction, matrices[-1]))
        entries = jnp.concatenate([matrix.values for matrix in matrices[:-1]])
        return take(entries, hierarchy.places), matrices[-1].to_dense()

    (covariances, coarsest), transpose = jax.vjp(blocks, values)
    # A row of the last level has no entries here, and so gets the weight 1.
    weights = jax.vmap(whitening_rows, (0, 0, None))(covariances, hierarchy.windows >= 0, 1)[:, 0]
    root = whitening_rows(coarsest, jnp.ones(len(coarsest), bool), len(coarsest))
    # tr W A Wᴴ is linear in A, and its gradient is WᴴW.
    (gram,) = transpose(
        (weights[:, :, None] * weights[:, None].conj(), matmul(root.T, root.conj()))
    )
    whitening = Sparse((take(weights.ravel(), hierarchy.slots), hierarchy.factor)).staged()
    uncancelled = hierarchy.cancellation * abs(jnp.diagonal(coarsest))
    gain = jnp.max(jnp.sum(abs(root) ** 2 * uncancelled[None, :], axis=1)).astype(A.real_dtype)
    levels = Levels(restrictions, whitening, root)
    smooth = adjoint_matmul(
        root, matmul(root, (uncancelled / uncancelled.max())[:, None].astype(A.dtype))
    )
    for restriction in restrictions[::-1]:
        smooth = restriction.rmatmat(stored(smooth))
    smooth /= abs(smooth).max()
    matrix = Sparse((values, hierarchy.source))
    factor = Multilevel(
        levels,
        gram,
        hierarchy.source,
        hierarchy,
        gain,
        smooth[:, 0],
        _energies(matrix, smooth[:, 0]),
    )
    return Factor(factor, weights[:, -1].real, log_product(jnp.diagonal(root).real))


def is_stale(W: Preconditioner | None, A: AbstractOperator) -> Array | None:
    """Whether A has moved so far that a multilevel W should be refreshed. None if it cannot be."""
    if W is None or not isinstance(factor := W.factor, Multilevel):
        return None
    return _has_moved(factor, A)


@eqx.filter_jit
def _has_moved(W: Multilevel, A: AbstractOperator) -> Array | None:
    if (values := on_pattern(A, W.source)) is None:
        return None
    ratios = _energies(Sparse((values, W.source)), W.smooth) / W.energies
    return ~jnp.all((ratios > 1 / _DRIFT) & (ratios < _DRIFT))


def up_to_date(W: Preconditioner | None, A: AbstractOperator) -> Preconditioner | None:
    """W, refreshed if it is stale. Until then it stands still, and an estimate varies smoothly."""
    if W is None or (stale := is_stale(W, A)) is None:
        return W
    return cond(stale, lambda: multilevel(W.factor.hierarchy, A), lambda: W)  # pyright: ignore


def _energies(A: Sparse, smooth: Array) -> Array:
    """xᴴAx for the roughest vectors, which are the columns of the identity, and a smooth one."""
    return jnp.append(A.diagonal(), jnp.vdot(smooth, A @ smooth, precision="highest")).real


def _galerkin(level: Level, restriction: AbstractOperator, A: Sparse) -> Sparse:
    """PᴴAP, from its products with the indicators of the colors (Curtis and others, 1974)."""
    packed, colors, coarse = pack(A.pattern, A.values), jnp.asarray(level.colors), level.coarse

    @jax.checkpoint
    def images(chosen: Array) -> Array:
        indicators = (colors[:, None] == chosen[None, :]).astype(A.dtype)
        return restriction.matmat(stored(multiply(packed, stored(restriction.rmatmat(indicators)))))

    groups = np.arange(level.count + -level.count % _COLUMNS).reshape(-1, _COLUMNS)
    group, column = jnp.divmod(colors[jnp.asarray(coarse.columns)], _COLUMNS)
    return Sparse((lax.map(images, groups)[group, jnp.asarray(coarse.rows), column], coarse))
