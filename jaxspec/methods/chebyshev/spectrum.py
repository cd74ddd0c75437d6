"""One run of the recurrence, with the moments of every column kept for later."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxspec import functions
from jaxspec._jax.derivatives import constant, differentiable
from jaxspec._jax.staging import pipeline, stage
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev import control, deflation, truncation
from jaxspec.methods.chebyshev.measure import SHORT, Moments
from jaxspec.methods.chebyshev.options import Options
from jaxspec.methods.chebyshev.pipeline import Expansion, expanded, set_up, split
from jaxspec.methods.chebyshev.precondition import System, precondition
from jaxspec.methods.chebyshev.sampling import Samples, sample
from jaxspec.methods.enclosure import enclose_tightly
from jaxspec.methods.measure import PLOT_DEGREE, Record
from jaxspec.methods.status import poisoned
from jaxspec.operators.base import AbstractOperator

# Whatever the probe noise, the series runs until this share of it is left. Functions near the
# one that was resolved may have less noise to hide the rest in.
_TAIL = 1e-4


@pipeline
def measures(
    options: Options,
    f: SpectralFunction | None,
    A: AbstractOperator,
    observables: tuple[AbstractOperator | None, ...],
    key: Array,
) -> tuple[Moments, ...]:
    """The moments Re vᴴ O T_j(Ã) v for each observable O, where `None` is the identity."""
    keys, bare = split(key), options.replace(setup=None)
    probes, degree = deflation.probes_for(options, A, keys), options.degree and options.degree.reach
    if f is None:
        degree, line = degree or PLOT_DEGREE, functions.power(1)
        system, size = (
            precondition(bare, line, A, None, keys.inspection),
            SHORT * -(-2 * degree // SHORT),
        )
        operator, inspection = constant(system.staged), system.inspection
        enclosure = enclose_tightly(
            operator, system.prior, inspection, max(degree, 32), keys.search
        )
        expansion = expanded(line, enclosure, inspection, None, size, keys.degree)
    else:
        system, expansion = set_up(bare, constant(f), A, None, keys, trusting=True)
    expansion = _without_random_terms(expansion, degree)
    columns = deflation.columns_for(options, probes, f is not None)
    probes, filtered = deflation.deflate(options, system, expansion, probes, columns, keys.basis)
    found = []
    for observable in observables:
        table, samples = differentiable(_sampled, system, expansion, probes, observable)
        controls = samples.controls and _means(system, expansion)
        found.append(samples._replace(moments=table, controls=controls))
        # The first run settles the degree for all.
        expansion = expansion._replace(
            truncation=expansion.truncation._replace(sure=samples.run.sure)
        )
    record = _record(expansion, found, sum(1 + (x is not None) for x in observables), filtered)
    kept = expansion.enclosure, expansion.inspection
    return tuple(Moments(record, A.shape[0], _poisoned(x, record.status), *kept) for x in found)


def _sampled(*arguments: Any) -> tuple[Array, Samples]:
    system, expansion, probes, observable = arguments
    samples = sample(system, expansion, probes, None, None, observable)
    return samples.moments, constant(samples._replace(moments=None))


@stage
def _means(system: System, expansion: Expansion) -> tuple[Array, Array]:
    """The controls again, since only one array of `_sampled` has derivatives."""
    return control.exact_means(system.operator.symmetrized(), expansion.mapped(system), None)


@stage
def _without_random_terms(expansion: Expansion, degree: int | None) -> Expansion:
    """A random tail suits only one f. With no `degree`, the run goes on until f is resolved."""
    series, most = expansion.series, expansion.truncation.most
    drawn = truncation.fixed(series, jnp.int32(degree or truncation.UNDECIDED))._replace(most=most)
    if degree is None:
        least = ~series.rough * truncation.degree_within(series, _TAIL * series.tails[0, 0])
        most = jnp.where(series.rough, most // (4 * truncation.GROUP) * truncation.GROUP, most)
        drawn = drawn._replace(least=least, most=most, is_adaptive=True)
    return expansion._replace(truncation=drawn)


@stage
def _record(
    expansion: Expansion, found: list[Samples], runs: int, filtered: deflation.Filter | None
) -> Record:
    first, escapes = found[0], jnp.stack([each.run.escape for each in found])
    columns = first.moments.shape[1]
    basis = 0 if first.scheme is None else columns - first.scheme.size
    products = runs * (first.run.reached // 2) * (columns - ~first.is_deflating * basis)
    products += expansion.enclosure.search.matvecs + (filtered.products * basis if filtered else 0)
    status = expansion.status_after(escapes[jnp.argmax(escapes != 0)])
    movement = expansion.movement(first.rows)
    return Record(
        expansion.interval, first.run.reached, products.astype(jnp.int32), movement, status
    )


@stage
def _poisoned(samples: Samples, status: Any) -> Samples:
    return samples._replace(moments=poisoned(samples.moments, status))
