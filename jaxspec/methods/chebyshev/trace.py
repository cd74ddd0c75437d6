"""tr f(A), and the set-up that an estimate of it leaves for the next."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxspec._jax.derivatives import constant
from jaxspec._jax.staging import stage
from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.chebyshev import deflation, truncation
from jaxspec.methods.chebyshev.expand import expand
from jaxspec.methods.chebyshev.options import Options, Setup
from jaxspec.methods.chebyshev.pipeline import Expansion, Keys, set_up, split
from jaxspec.methods.chebyshev.polynomial import Polynomial
from jaxspec.methods.chebyshev.precondition import preconditioner
from jaxspec.methods.chebyshev.probe import Basis
from jaxspec.methods.chebyshev.reduce import reduce
from jaxspec.methods.chebyshev.sampling import Samples, sample
from jaxspec.methods.chebyshev.truncation import GROUP
from jaxspec.methods.estimate import Estimate, error_bar
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.preconditioners import Preconditioner

# Moments are of size n, so their sum errs by ε n max f. Past this, that is the trace's third digit.
_ROUND_OFF_FOR_SQUARING = 2e-4


def estimate(options: Options, f: SpectralFunction, A: AbstractOperator, key: Array) -> Estimate:
    """One estimate."""
    keys = split(key)
    return run(options, f, A, preconditioner(options, f, A, keys.preconditioner), keys)[0]


def run(
    options: Options,
    f: SpectralFunction,
    A: AbstractOperator,
    W: Preconditioner | None,
    keys: Keys,
    colors: Array | None = None,
    previous: Basis | None = None,
    preparing: bool = False,
) -> tuple[Estimate, Setup]:
    """The estimate and its set-up. While `preparing`, a `previous` basis is a warm start."""
    setup, probes = options.setup, deflation.probes_for(options, A, keys, colors)
    system, expansion = set_up(options, f, A, W, keys, will_drift=preparing, trusting=True)
    columns = deflation.columns_for(options, probes, f.congruence is not Congruence.DETERMINANT)
    if setup is None:
        found = deflation.deflate(
            options, system, expansion, probes, columns, keys.basis, None, previous
        )
        probes, filtered = found
    else:
        probes, filtered = probes._replace(basis=constant(setup.basis)), None
    stored = setup and constant((setup.hint, setup.sure, setup.beta))
    squarable = f.divisible and options.degree is None and probes.basis is not None
    squarable &= A.shape[0] * float(jnp.finfo(A.dtype).eps) > _ROUND_OFF_FOR_SQUARING
    active = probes.basis.active if probes.basis and squarable else None
    expansion, root, beta = _adjusted(expansion, stored, active)

    samples = sample(system, expansion, probes, options.probe_axis, root)
    result, sure, beta = _reduced(expansion, samples, system.offset, beta, root, filtered, active)
    basis = probes.basis
    if preparing and columns and basis is None:
        basis = deflation.inactive((probes.rows, columns), A.dtype)
    found = basis, expansion.enclosure.certain, expansion.interval, sure, beta
    return result, Setup(A, W, colors, *found, f.congruence, strong=False)


@stage
def _adjusted(
    expansion: Expansion, stored: tuple[Interval, Array, Array] | None, squaring: Array | None
) -> tuple[Expansion, Polynomial | None, Any]:
    """The expansion with a trace's limits on the degree, any root, and any given β."""
    series, drawn, beta, root = expansion.series, expansion.truncation, None, None
    if drawn.is_adaptive:
        # A rough series would run to its end, for an error that falls only as a power.
        cap = GROUP * max(len(drawn.envelope) // (4 * GROUP), 1)
        drawn = drawn._replace(
            most=jnp.minimum(drawn.most, jnp.where(series.rough, cap, drawn.most))
        )
    if stored is not None:
        hint, sure, relative = stored
        on_hint = (expansion.interval.lower == hint.lower) & (
            expansion.interval.upper == hint.upper
        )
        drawn = drawn._replace(least=jnp.where(on_hint, sure, 0))
        beta = on_hint, _unit(expansion) * relative
    expansion = expansion._replace(truncation=drawn)
    if squaring is not None:
        expansion, root = _squared(expansion, squaring)
        given = jnp.zeros(3, series.rho.dtype) if beta is None else beta[1]
        beta = squaring | (beta is not None and beta[0]), jnp.where(squaring, 0, given)
    return expansion, root, beta


def _squared(expansion: Expansion, active: Array) -> tuple[Expansion, Polynomial]:
    """If `active`, vᴴf(A)v as ‖f^½(A) v‖², which has no cancellation: the series of 1, and f^½.

    If not, the series of f, and 1. The root's series falls so fast that it is summed in full.
    """
    series, drawn = expansion.series, expansion.truncation
    half = expand(expansion.f.root(jnp.int32(2)), expansion.interval, len(drawn.envelope))
    degree = jnp.where(active, truncation.degree_within(half, 0 * half.rho), 0)
    one = (jnp.arange(len(drawn.envelope)) == 0).astype(half.rho.dtype)
    root = Polynomial(jnp.where(active, half.coefficients, one), degree)
    series = series._replace(
        coefficients=jnp.where(active, one, series.coefficients),
        magnitudes=jnp.where(active, 0, series.magnitudes),
    )
    drawn = drawn._replace(
        envelope=jnp.where(active, 0, drawn.envelope), sure=jnp.where(active, GROUP, drawn.sure)
    )
    return expansion._replace(series=series, truncation=drawn), root


@stage
def _reduced(
    expansion: Expansion,
    samples: Samples,
    offset: Array | None,
    stored_beta: Any,
    root: Polynomial | None,
    filtered: deflation.Filter | None,
    squaring: Array | None,
) -> tuple[Estimate, Array, Array]:
    """The estimate with its cost, and the degree and β to store."""
    result, beta, cut = reduce(expansion, samples, offset, stored_beta)
    if not expansion.truncation.is_adaptive:
        # What a named law cuts off is noise that the caller asked for, and no cause to refuse.
        result = result.replace(scatter=jnp.hypot(result.scatter, cut))
    steps, columns = result.degree // 2, samples.moments.shape[1] - result.probes
    if root is not None and squaring is not None:
        steps += root.degree
        # Moving each eigenvalue by a rounding of the largest changes exp by that share.
        moved = 4 * squaring * constant(expansion.movement(samples.rows) * abs(result.value))
        stderr, freedom = error_bar(result.stderr, result.freedom, moved)
        result = result.replace(
            stderr=stderr, freedom=freedom, floor=jnp.hypot(result.floor, moved)
        )
    products = steps * (result.probes + samples.is_deflating * columns)
    products += expansion.enclosure.search.matvecs
    products += 0 if filtered is None else filtered.products * columns
    # The margin keeps other keys and nearby matrices from choosing a degree of their own.
    sure = (samples.run.sure + samples.run.sure // 6) // GROUP * GROUP
    return result.replace(matvecs=products.astype(jnp.int32)), sure, beta / _unit(expansion)


def _unit(expansion: Expansion) -> Array:
    """β is stored relative to the size of the series, so that it suits any multiple of f."""
    size = expansion.series.tails[0, 0]
    return jnp.where(size > 0, size, 1)
