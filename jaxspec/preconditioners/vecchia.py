"""The preconditioner of a dense matrix: a low-rank part and a sparse inverse factor of the rest."""

import math
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from jaxspec.arrays import matmul
from jaxspec.operators.base import AbstractOperator, Preconditioner
from jaxspec.operators.rescaled import Rescaled
from jaxspec.preconditioners.diagonal import gentle_scaling, jacobi, unit_scaling
from jaxspec.preconditioners.low_rank import LowRankUpdate, cholesky, lower_inverse
from jaxspec.preconditioners.optional import Factor, optional
from jaxspec.preconditioners.residual import Residual
from jaxspec.preconditioners.whitening import look_up

# The share that damping may add to the variance of a whitened row.
_DAMPING = 0.03
# tr A²/n after Jacobi scaling is 1 for a diagonal matrix, 2 for a Wishart and n at rank one.
_LEAST_MEAN_SQUARE = 6
# The candidates for a kernel's noise, as shares of the least eigenvalue of a sample of it.
_NOISE_SHARES = scipy.special.expit(np.linspace(-7, 4.5, 24))


def vecchia(operator: AbstractOperator, key: Array) -> Preconditioner | None:
    """P = UUᴴ + (VᴴV)⁻¹, for a matrix whose entries can be looked up.

    U is Nyström's factor from scattered columns, and takes the long-range part of a kernel. V is a
    sparse inverse factor of what remains, on each row's most correlated predecessors in a shuffled
    order. The cost is that of one or two wide products. Unless the eigenvalues vary enough to repay
    it, the work is skipped and the result is Jacobi scaling.

    Args:
        operator: a positive definite operator that has `entries_at`.
        key: not used, since the shuffle is fixed.

    Returns:
        The preconditioner. Under 32 rows it is that of `jacobi`.

    Example:
        >>> A = js.operators.Diagonal([1, 4])
        >>> print(f"{js.operators.vecchia(A, key).logdet:.3f}")
        1.386
    """
    if _rank(operator.shape[0]) < 4:
        return jacobi(operator)
    wanted, diagonal, sample = _survey(operator)
    return optional(wanted, diagonal, _factor, operator, diagonal, sample)


def _rank(size: int) -> int:
    """At most an eighth of the columns, and 128 MiB of them in float32."""
    return min(size // 8, int(4 * math.sqrt(size)), 2**25 // max(size, 1))


def _order(size: int) -> np.ndarray:
    """One shuffle serves every key, and costs a compiled program nothing."""
    return np.random.default_rng(0).permutation(size).astype(np.int32)


@eqx.filter_jit
def _survey(A: AbstractOperator) -> tuple[Array, Array, Array]:
    """Whether the factor is worth building, the diagonal, and the rows that showed it."""
    rows = jnp.arange(A.shape[0], dtype=jnp.int32)
    pivots = jnp.asarray(_order(len(rows))[: _rank(len(rows))])
    diagonal, sample = look_up(A, rows, rows).real, look_up(A, pivots[:, None], rows[None, :])
    scaling = unit_scaling(diagonal)
    squares = jnp.sum(abs(scaling[pivots, None] * sample * scaling[None, :]) ** 2)
    return squares > _LEAST_MEAN_SQUARE * len(pivots), diagonal, sample


def _factor(A: AbstractOperator, diagonal: Array, sample: Array) -> Factor:
    """W = M V, where M undoes the low-rank part of V A Vᴴ."""
    order, scaling = _order(len(diagonal)), gentle_scaling(diagonal)
    pivots = order[: len(sample)]
    scaled = scaling[pivots, None] * sample * scaling[None, :]
    nystrom, shift = _low_rank(scaled, pivots, diagonal * scaling * scaling)
    rough = nystrom(shift)
    is_local = Residual(A, diagonal, rough / scaling[:, None], order).is_local(shift / scaling**2)
    # A local residual hides the noise, so the shift is too large and may leave it indefinite.
    low_rank = lax.cond(
        is_local,
        lambda: nystrom(0.75 * shift),
        lambda: _refined(Rescaled(A, scaling), rough, shift),
    )
    low_rank /= scaling[:, None]
    sparse = Residual(A, diagonal, low_rank, order).inverse_factor(jnp.where(is_local, 0, _DAMPING))
    factor = LowRankUpdate(*_inverse_root(sparse.matmat(low_rank)), sparse)
    return Factor(factor, sparse.weights[:, -1].real, factor.correction())


def _low_rank(
    sample: Array, pivots: np.ndarray, diagonal: Array
) -> tuple[Callable[[Array], Array], Array]:
    """s ↦ U, with UUᴴ the Nyström approximation of A − sI from sample = A[pivots], and an s.

    The shift s stands in for a kernel's noise: it is the largest candidate for which the diagonal
    of A − sI − UUᴴ is not negative.
    """
    is_pivot = np.isin(np.arange(len(diagonal)), pivots)[:, None]
    vectors, values = lax.linalg.eigh(sample[:, pivots], symmetrize_input=False)
    rotated = jnp.tensordot(sample.conj(), vectors, (0, 0), precision="highest")
    shifts = values[0] * _NOISE_SHARES.astype(values.dtype)[None, :]
    explained = matmul(abs(rotated) ** 2, 1 / (values[:, None] - shifts))
    allowed = is_pivot | (diagonal[:, None] - explained >= shifts)

    def nystrom(shift: Array) -> Array:
        root = jnp.sqrt(values - shift)[None, :]
        return rotated * jnp.where(is_pivot, root / values[None, :], 1 / root)

    return nystrom, jnp.where(allowed, shifts, shifts[:, :1]).max(axis=1).min()


def _refined(A: AbstractOperator, rough: Array, shift: Array) -> Array:
    """Nyström's factor of A − sI on the range of `rough`: one step of the power method.

    Columns alone leave traces of the leading eigenvectors, which a sparse factor overestimates
    when its neighbors are too few. But the step spreads the residual, so it harms a local one.
    """
    basis = jnp.linalg.qr(rough)[0]
    image = A.matmat(basis) - shift * basis
    inverse = lower_inverse(cholesky(matmul(basis.T.conj(), image)))
    return jnp.where(jnp.isfinite(inverse[-1, -1]), matmul(image, inverse.T.conj()), rough)


def _inverse_root(factor: Array) -> tuple[Array, Array]:
    """The parts of M = I − U (L + I)⁻ᴴ L⁻¹ Uᴴ for LLᴴ = I + UᴴU, so that MᴴM = (I + UUᴴ)⁻¹."""
    identity = np.eye(factor.shape[1], dtype=factor.dtype)
    root = cholesky(matmul(factor.T.conj(), factor) + identity)
    left, right = lower_inverse(-root - identity), lower_inverse(root)
    return (matmul(factor, left.T.conj()), matmul(factor, right.T.conj()))
