"""Deflation: tr f(A) = tr Qᴴf(A)Q + the trace on the complement of any orthonormal Q.

The first part needs no probes, so Q should span the few eigenvectors that make most of the noise.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.functions import SpectralFunction
from jaxspec.methods import bounds
from jaxspec.methods.chebyshev.columns import Basis, Columns
from jaxspec.methods.chebyshev.frame import Frame
from jaxspec.methods.chebyshev.polynomial import polynomial
from jaxspec.methods.chebyshev.recurrence import Mapped
from jaxspec.methods.chebyshev.truncation import Plan
from jaxspec.methods.interval import Enclosure
from jaxspec.methods.status import Status

# Deflation triples the cost, which pays when about this many eigenvalues carry the variance.
_FEW = 24
_PASSES = 2


def dominant(
    posed: Frame,
    plan: Plan,
    columns: Columns,
    forced: bool,
    key: Array,
    previous: Basis | None = None,
) -> tuple[Basis, Array]:
    """The basis if it is `forced` or would pay, and the block products spent on it."""
    operator = posed.mapped.operator
    dominated, bulk = dominance(posed.f, posed.enclosure, operator.shape[0])
    active = (dominated | forced) & (posed.status == Status.ok)
    like = jax.ShapeDtypeStruct((operator.shape[0], columns.deflated), operator.dtype)
    start = starting_block(key, like, previous, active)
    return find(posed.mapped, plan, bulk, start, active, columns.width)


def dominance(f: SpectralFunction, enclosure: Enclosure, rows: int) -> tuple[Array, Array]:
    """Whether a few eigenvalues dominate, and f's value on the bulk, as far as Lanczos saw."""
    found = enclosure.search
    nodes, weights = bounds.quadrature(found, _FEW)
    values = f(jnp.clip(jnp.concatenate([nodes, jnp.stack(found.hull)]), *enclosure.interval))
    bulk = values[jnp.argmax(jnp.cumsum(weights) >= 0.5)]
    excess = values - bulk
    peak = jnp.max(abs(excess))
    excess = excess[:-2] / jnp.where(peak > 0, peak, 1)
    variance = rows * (jnp.sum(weights * excess**2) - jnp.sum(weights * excess) ** 2)
    searched = found.steps > 0
    # Its last digits are round-off that Lanczos amplified, and would show in the basis.
    bulk = lax.reduce_precision(bulk, jnp.finfo(bulk.dtype).nexp, 12)
    return searched & (peak > 0) & (variance < _FEW), jnp.where(searched, bulk, 0)


def find(
    mapped: Mapped, plan: Plan, bulk: Array, start: Array, active: Array, chunk: int
) -> tuple[Basis, Array]:
    """Subspace iteration with the filter f − `bulk`, and the block products that it took."""
    rows, size = len(start), len(plan.coefficients)
    tolerance = 0.03 / rows**0.25 * plan.tails[0, 0]
    degree = jnp.clip(jnp.sum(plan.tails[:, 0] > tolerance), 2, size // 8).astype(jnp.int32)
    coefficients = jnp.where(jnp.arange(size) <= degree, plan.coefficients, 0).at[0].add(-bulk)
    coefficients /= jnp.maximum(jnp.max(abs(coefficients)), jnp.finfo(bulk.dtype).tiny)

    def filtered(block: Array) -> Array:
        return polynomial(mapped, coefficients, degree, block)

    def iterate(_: Array, block: Array) -> Array:
        width = block.shape[1]
        if width <= chunk:
            return orthonormal(filtered(block))
        slices = jnp.pad(block, ((0, 0), (0, -width % chunk))).reshape(rows, -1, chunk)
        images = lax.map(filtered, slices.swapaxes(0, 1)).swapaxes(0, 1)
        return orthonormal(images.reshape(rows, -1)[:, :width])

    passes = jnp.where(active, _PASSES, 0).astype(jnp.int32)
    return Basis(
        jnp.where(active, lax.fori_loop(0, passes, iterate, start), 0), active
    ), passes * degree


def starting_block(
    key: Array, like: jax.ShapeDtypeStruct, previous: Basis | None, active: Array
) -> Array:
    """The last basis if there is one, or else Gaussian columns, which are drawn only if needed."""
    zeros = jnp.zeros(like.shape, like.dtype)
    warm = previous or Basis(zeros, jnp.asarray(False))
    return lax.cond(
        active & ~warm.active,
        lambda: jax.random.normal(key, like.shape, like.dtype),
        lambda: warm.columns,
    )


def orthonormal(block: Array) -> Array:
    """Orthonormal columns that span those of `block`, whatever its rank."""
    return jnp.linalg.qr(block)[0]
