"""The moments of every column of the probes, with what is known exactly of their means."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec._jax.staging import stage
from jaxspec.methods.chebyshev import control
from jaxspec.methods.chebyshev.deflation import orthonormal
from jaxspec.methods.chebyshev.moments import Run, moments
from jaxspec.methods.chebyshev.pipeline import Expansion
from jaxspec.methods.chebyshev.polynomial import Polynomial, applied
from jaxspec.methods.chebyshev.precondition import System
from jaxspec.methods.chebyshev.probe import Basis, Probes
from jaxspec.methods.chebyshev.spread import spread
from jaxspec.operators.base import AbstractOperator
from jaxspec.probes import Colored


class Samples(NamedTuple):
    """μ_j = Re vᴴ O T_j(Ã) v for each probe, and then for each column of a basis.

    No array here grows with the matrix.
    """

    moments: Array
    """Of shape (degrees, columns), and zero past the degree reached."""
    run: Run
    mass: Array
    """The size of the terms that make up a trace, which sets its round-off."""
    rows: Array
    coupling: Array
    """The most weight that the trace gives to an entry of f(Ã) off its diagonal."""
    is_deflating: Array
    controls: tuple[Array, Array] | None
    """The exact traces of degree 0 to 2, and which of them can serve as control variates."""
    scheme: Colored | None
    """How the probes divide into colors and repeats, or `None` for the columns of the identity."""

    def traces(self) -> Array:
        """The estimate of tr O T_j(Ã) for each j."""
        if self.scheme is None:
            return self.moments.sum(axis=1)
        is_probe = jnp.arange(self.moments.shape[1]) < self.scheme.size
        weights = jnp.where(is_probe, 1 / self.scheme.repeats, 1).astype(self.moments.dtype)
        return jnp.sum(self.moments * weights[None, :], axis=1)


@stage
def sample(
    system: System,
    expansion: Expansion,
    probes: Probes,
    axis: str | None = None,
    root: Polynomial | None = None,
    observable: AbstractOperator | None = None,
) -> Samples:
    """Run every block of columns, after any `root`. The first settles the degree for all."""
    probes = system.recolored(probes) if system.factor is None else probes
    mapped, scheme, scaling = expansion.mapped(system), probes.scheme, system.scaling
    measure: Any = moments if axis is None else functools.partial(spread, axis, moments)
    if system.factor is not None:
        basis = None if system.dominant is None else Basis(system.dominant, jnp.asarray(True))
        probes = probes._replace(basis=basis)
    elif scaling is not None and probes.basis is not None:
        # The trace is that of W f(B) W, whose dominant directions are W times those of f(B).
        rescaled, active = scaling[:, None] * probes.basis.columns, probes.basis.active
        columns = lax.cond(active, orthonormal, jnp.zeros_like, rescaled)
        probes = probes._replace(basis=Basis(columns, active))

    def forms(last: Run, weight: Array, block: Array) -> tuple[Run, Array]:
        most = jnp.where(weight > 0, expansion.truncation.most, 0)
        truncation = expansion.truncation._replace(sure=last.sure, most=most)
        settings = expansion.series, truncation, expansion.rounding, scheme.repeats, scheme.size
        found, run = measure(mapped, block, *settings)
        escape = jnp.where(last.escape == 0, run.escape, last.escape)
        return Run(run.sure, jnp.maximum(last.reached, run.reached), escape), found

    def on_block(last: Run, _: Array, weight: Array, block: Array) -> tuple[Run, tuple]:
        block = block if scaling is None else scaling[:, None] * block
        block = block if system.factor is None else system.factor.matmat(block)
        block = block if root is None else applied(mapped, root, block)
        if observable is None:
            run, found = forms(last, weight, block)
            return run, (found, weight * found[0].sum())
        pair, factor = _polarized(observable, block)
        run, (plus, minus) = lax.scan(lambda run, block: forms(run, weight, block), last, pair)
        return run, (factor * (plus - minus), weight * factor * jnp.sum(plus[0] + minus[0]))

    start = Run(expansion.truncation.sure, jnp.int32(0), jnp.int32(0))
    run, (found, masses) = probes.fold(on_block, start)
    mass, weights = lax.stop_gradient(masses.sum()), None if scaling is None else scaling**2
    controls = None
    if observable is None and system.factor is None and not (scheme.is_plain or probes.is_exact):
        controls = control.exact_means(system.operator.symmetrized(), mapped, weights, system.trace)
    return Samples(
        probes.joined(found),
        run,
        mass,
        jnp.asarray(probes.rows, mass.dtype),
        _coupling(constant(system.operator), weights) if observable is None else mass / probes.rows,
        probes.is_deflating,
        controls,
        None if probes.is_exact else Colored(None, scheme.repeats, scheme.count),
    )


def _polarized(observable: AbstractOperator, block: Array) -> tuple[Array, Array]:
    """v ± c O v and 1/4c: the difference of their forms, times that, is Re (Ov)ᴴ T v.

    So an observable gets two moments for each product, as the identity does.
    """
    image = observable @ block
    image = (image if jnp.iscomplexobj(block) else image.real).astype(block.dtype)
    # Equal sizes of v and c O v lose the fewest digits in the difference.
    sizes = lax.stop_gradient(jnp.stack([abs(block).mean(), abs(image).mean()]))
    c = jnp.where(sizes.min() > 0, sizes[0] / jnp.where(sizes[1] > 0, sizes[1], 1), 1)
    return jnp.stack([block + c * image, block - c * image]), 1 / (4 * c)


def _coupling(operator: Any, weights: Array | None) -> Array:
    """The largest weight among the rows that are not known to stand alone."""
    ones = jnp.ones(operator.shape[0], operator.real_dtype)
    # Scaling the rows does not change which are coupled.
    radii = None if operator.is_dense else getattr(operator, "operator", operator).radii()
    weights = ones if weights is None else weights
    return jnp.max(weights if radii is None else jnp.where(radii > 0, weights, 0))
