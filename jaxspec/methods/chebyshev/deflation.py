"""The probes for a matrix, with a basis Q of the few eigenvectors that would make most noise.

For any orthonormal Q, tr f(A) = tr Qᴴf(A)Q + the trace on Q's complement, and the first part needs
no probes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec._jax.control_flow import cond, is_traced
from jaxspec._jax.derivatives import constant
from jaxspec._jax.staging import stage
from jaxspec.methods import bounds
from jaxspec.methods.chebyshev.options import Options
from jaxspec.methods.chebyshev.pipeline import Expansion, Keys
from jaxspec.methods.chebyshev.polynomial import Polynomial, applied
from jaxspec.methods.chebyshev.precondition import System
from jaxspec.methods.chebyshev.probe import Basis, Probes
from jaxspec.methods.chebyshev.recur import Mapped
from jaxspec.methods.status import Status
from jaxspec.operators.base import AbstractOperator
from jaxspec.probes import Colored, ProbeCount, require_room

_DEFLATED = 16
# Deflation triples the cost, which pays when about this many eigenvalues carry the variance.
_FEW = 24
# Two passes of the filter square the ratio of the largest eigenvalue left to the least one kept.
_PASSES = 2


class Filter(NamedTuple):
    """A polynomial that is large on the dominant eigenvalues alone, if it is `wanted`."""

    polynomial: Polynomial
    wanted: Array
    passes: Array

    @property
    def products(self) -> Array:
        """What finding a basis costs, for each of its columns."""
        return self.wanted * self.passes * self.polynomial.degree


def probes_for(options: Options, A: AbstractOperator, keys: Keys, colors: Any = None) -> Probes:
    """The probes that `options` ask for, in `colors`, the prepared colors or those of A."""
    rows, width = A.shape[0], min(options.chunk or options.probes.size, options.probes.size)
    require_room(rows, width, "Lower `probes`, or set Chebyshev(chunk=...).")
    require_room(options.size, options.probes.size, "Lower `probes` or `max_degree`.")
    colors = colors if options.setup is None else options.setup.colors
    scheme = _scheme(options.probes, A, colors)
    return Probes(scheme, keys.probes, rows, A.dtype, min(width, scheme.size))


@stage
def _scheme(probes: Colored | ProbeCount, A: AbstractOperator, colors: Array | None) -> Colored:
    rows = A.shape[0]
    return probes.resolve(rows, probes.coloring(A.colors, rows) if colors is None else colors)


def columns_for(options: Options, probes: Probes, usually: bool) -> int:
    """The size of the basis: as asked for, or some if this function `usually` gains."""
    automatic = _DEFLATED if usually and not probes.scheme.is_plain else 0
    wanted = automatic if options.deflate is None else options.deflate
    return 0 if probes.is_exact else min(wanted, probes.rows)


def dominance(expansion: Expansion, rows: Array | int) -> tuple[Array, Array]:
    """Whether a few eigenvalues dominate, and f's value on the bulk, as far as Lanczos saw."""
    found, (lower, upper) = expansion.enclosure.search, expansion.interval
    nodes, weights = bounds.quadrature(found)
    searched = found.steps > 0
    points = jnp.where(
        searched, jnp.concatenate([nodes, jnp.stack(found.hull)]), (lower + upper) / 2
    )
    values = constant(expansion.f)(jnp.clip(points, lower, upper))
    bulk = values[jnp.argmax(jnp.cumsum(weights) >= 0.5)]
    excess = values - bulk
    peak = jnp.max(abs(excess))
    excess = excess[:-2] / jnp.where(peak > 0, peak, 1)
    variance = rows * (jnp.sum(weights * excess**2) - jnp.sum(weights * excess) ** 2)
    # Its last digits are round-off that Lanczos amplified, and would show in the basis.
    return (peak > 0) & (variance < _FEW), lax.reduce_precision(
        bulk, jnp.finfo(bulk.dtype).nexp, 12
    )


def filter_of(series: Any, bulk: Array, wanted: Array, rows: Array | int) -> Filter:
    """The series less `bulk`, to a degree at which the bulk's ripple no longer adds up."""
    size, tails = len(series.coefficients), series.tails[:, 0]
    degree = jnp.clip(jnp.argmax(tails <= 0.03 / rows**0.25 * tails[0]), 2, size // 8)
    coefficients = jnp.where(jnp.arange(size) <= degree, series.coefficients, 0).at[0].add(-bulk)
    coefficients /= jnp.maximum(jnp.max(abs(coefficients)), jnp.finfo(bulk.dtype).tiny)
    polynomial = Polynomial(lax.stop_gradient(coefficients), degree.astype(jnp.int32))
    return Filter(polynomial, wanted, jnp.int32(_PASSES))


@stage
def _filter_for(expansion: Expansion, forced: bool, rows: Array) -> Filter:
    dominated, bulk = dominance(expansion, rows)
    wanted = (dominated | forced) & (expansion.status == Status.ok)
    return filter_of(expansion.series, bulk, wanted, rows)


def deflate(
    options: Options,
    system: System,
    expansion: Expansion,
    probes: Probes,
    columns: int,
    key: Array,
    chosen: Filter | None = None,
    previous: Basis | None = None,
) -> tuple[Probes, Filter | None]:
    """The probes with a basis of so many `columns`, where that pays, and its filter."""
    if not columns:
        return probes, None
    rows = expansion.interval.lower.dtype.type(probes.rows)
    chosen = chosen or _filter_for(constant(expansion), options.deflate is not None, rows)
    if not (is_traced(chosen.wanted) or chosen.wanted):
        return probes, chosen
    shape, operator = (probes.rows, columns), constant(system.staged)
    basis = cond(
        chosen.wanted,
        lambda: _iterated(operator, expansion.interval, chosen, shape, probes.width, previous, key),
        lambda: inactive(shape, probes.dtype),
    )
    return probes._replace(basis=basis), chosen


def inactive(shape: tuple[int, int], dtype: np.dtype) -> Basis:
    """A basis that is switched off."""
    return Basis(jnp.zeros(shape, dtype), jnp.asarray(False))


@stage
def _iterated(
    operator: AbstractOperator,
    interval: Any,
    chosen: Filter,
    shape: tuple[int, int],
    chunk: int,
    previous: Basis | None,
    key: Array,
) -> Basis:
    """Subspace iteration, from the `previous` basis or from Gaussian columns."""
    (rows, width), mapped = shape, Mapped.of(operator, interval)

    def filtered(block: Array) -> Array:
        return applied(mapped, chosen.polynomial, block)

    def iterate(_: Array, block: Array) -> Array:
        if width <= chunk:
            return orthonormal(filtered(block))
        slices = jnp.pad(block, ((0, 0), (0, -width % chunk))).reshape(rows, -1, chunk)
        images = lax.map(filtered, slices.swapaxes(0, 1)).swapaxes(0, 1)
        return orthonormal(images.reshape(rows, -1)[:, :width])

    start = jax.random.normal(key, shape, operator.dtype)
    start = start if previous is None else jnp.where(previous.active, previous.columns, start)
    return Basis(lax.fori_loop(jnp.int32(0), chosen.passes, iterate, start), jnp.asarray(True))


def orthonormal(block: Array) -> Array:
    """Orthonormal columns that span those of `block`, whatever its rank."""
    return jnp.linalg.qr(block)[0]
