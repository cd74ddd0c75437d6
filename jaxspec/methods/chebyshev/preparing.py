"""The set-up that calls on nearby matrices share, from a trial estimate."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
from jax import Array

from jaxspec import preconditioners
from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.devices import compiled
from jaxspec._jax.staging import pipeline
from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.chebyshev import trace
from jaxspec.methods.chebyshev.options import Options, Setup
from jaxspec.methods.chebyshev.pipeline import split
from jaxspec.methods.chebyshev.precondition import preconditioner
from jaxspec.methods.estimate import Estimate
from jaxspec.operators.base import AbstractOperator
from jaxspec.preconditioners import Preconditioner, conditioned

# A product of the recurrence passes over its blocks about this many times.
_PASSES = 8
# The costlier preconditioner must win by more than one trial's error bar varies.
_CLEAR_GAIN = math.exp(0.2)


def prepared(options: Options, f: SpectralFunction, A: AbstractOperator, key: Array) -> Setup:
    """A new set-up, or the numbers of the old one refreshed."""
    # A caller may well use this key again, and the set-up must not depend on those probes.
    key, rows = jax.random.fold_in(key, 2), A.shape[0]
    if (old := options.setup) is not None:
        old.check(f, A)
        _, setup = _trial(options, f, A, key, old.colors, _strong(A) if old.strong else None)
    else:
        colors = options.probes.coloring(A.fitted_colors, rows)
        result, setup = _trial(options, f, A, key, colors, None)
        may_improve = f.congruence is Congruence.DETERMINANT and setup.preconditioner is not None
        if may_improve and not is_traced(result) and (W := _strong(A)) is not None:
            colors = options.probes.coloring(conditioned(A, W).fitted_colors, rows)
            other, stronger = _trial(options, f, A, key, colors, W)
            work = _entries(A) + _PASSES * rows
            # A product with W A Wᴴ reads the entries of W twice, and passes over more blocks.
            more_work = work + 2 * _entries(W.factor) + _PASSES * rows
            if _CLEAR_GAIN * _cost(other, more_work) < _cost(result, work):
                setup = stronger
    # The matrix does not pass through a compiled trial, which would copy and replicate it.
    return dataclasses.replace(setup, reference=A)


@pipeline
def _trial(
    options: Options,
    f: SpectralFunction,
    A: AbstractOperator,
    key: Array,
    colors: Array | None,
    strong: Preconditioner | None,
) -> tuple[Estimate, Setup]:
    previous, options = options.setup and options.setup.basis, options.replace(setup=None)
    keys = split(key)
    # A refresh inside `scan` must have the structure of this, so even an eager call is traced.
    W = strong or _usual(options, f, A, keys.preconditioner)
    result, setup = trace.run(options, f, A, W, keys, colors, previous, preparing=True)
    return result, dataclasses.replace(setup, reference=None, strong=strong is not None)


_usual, _strong = compiled(preconditioner), compiled(preconditioners.strong)


def _cost(result: Estimate, work: int) -> float:
    """Work × variance."""
    noise = math.hypot(result.scatter, result.floor)
    return work * int(result.degree) * noise**2 if result.ok else math.inf


def _entries(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf))
