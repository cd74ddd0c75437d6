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
from jaxspec.preconditioners import (
    Preconditioner,
    amplification,
    conditioned,
    multilevel_for_many_calls,
)

# A product of the recurrence passes over its blocks about this many times.
_PASSES = 8
# The costlier preconditioner must win by more than one trial's error bar varies.
_CLEAR_GAIN = math.exp(0.2)
# Where W shows a condition number above this, a trial of Jacobi's scaling would be long and lose.
_NO_CONTEST = 300


def prepared(options: Options, f: SpectralFunction, A: AbstractOperator, key: Array) -> Setup:
    """A new set-up, or the numbers of the old one refreshed."""
    # A caller may well use this key again, and the set-up must not depend on those probes.
    key = jax.random.fold_in(key, 2)
    if (old := options.setup) is None:
        setup = _best(options, f, A, key)
    else:
        old.check(f, A)
        W = _refreshed(old.preconditioner, A) if old.strong and old.preconditioner else None
        _, setup = _trial(options, f, A, key, old.colors, W)
    # The matrix does not pass through a compiled trial, which would copy and replicate it.
    return dataclasses.replace(setup, reference=A)


def _best(options: Options, f: SpectralFunction, A: AbstractOperator, key: Array) -> Setup:
    """The set-up of the usual preconditioner, or of a costlier one that does better."""
    rows, W, stronger = A.shape[0], None, None
    colors = options.probes.coloring(A.fitted_colors, rows)
    may_try = f.congruence and options.may_precondition and not is_traced(options, f, key)
    if may_try and (W := multilevel_for_many_calls(A)):
        stronger = _trial(options, f, A, key, colors, W)
        condition = amplification(W.factor) or 0
        if stronger[0].ok and condition > _NO_CONTEST:
            return stronger[1]
    result, setup = _trial(options, f, A, key, colors, None)
    if is_traced(result) or setup.preconditioner is None:
        return setup
    if W is None and f.congruence is Congruence.DETERMINANT and (W := _strong(A)):
        colors = options.probes.coloring(conditioned(A, W).fitted_colors, rows)
        stronger = _trial(options, f, A, key, colors, W)
    if W is None or stronger is None:
        return setup
    work = _entries(A) + _PASSES * rows
    # A product with W A Wᴴ also reads W and Wᴴ, and passes over more blocks.
    more_work = work + _entries(eqx.filter_eval_shape(W.factor.staged)) + _PASSES * rows
    is_better = _CLEAR_GAIN * _cost(stronger[0], more_work) < _cost(result, work)
    return stronger[1] if is_better else setup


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
_refreshed = compiled(preconditioners.refreshed)


def _cost(result: Estimate, work: int) -> float:
    """Work × variance."""
    noise = math.hypot(result.scatter, result.floor)
    return work * int(result.degree) * noise**2 if result.ok else math.inf


def _entries(tree: Any) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(array.size for array in arrays if array.dtype.kind in "fc")
