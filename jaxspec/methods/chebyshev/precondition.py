"""From A to the checked matrix B = W A Wᴴ that the recurrence runs on, and the way back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspec import preconditioners
from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.derivatives import constant
from jaxspec._jax.staging import stage
from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.chebyshev.options import Options
from jaxspec.methods.checks import Inspection, inspect
from jaxspec.methods.enclosure import Prior
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.preconditioners import Preconditioner, conditioned


class System(NamedTuple):
    """B, with what f's identity needs to undo the congruence."""

    operator: AbstractOperator
    """B as it says what it knows."""
    staged: AbstractOperator
    """B as it multiplies."""
    inspection: Inspection
    prior: Prior
    offset: Array | None
    """tr f(A) − tr f(B), under `Congruence.DETERMINANT`."""
    scaling: Array | None
    """The diagonal W of f(A) = W f(B) W, under `Congruence.SANDWICH`."""


def preconditioner(
    options: Options, f: SpectralFunction, A: AbstractOperator, key: Array
) -> Preconditioner | None:
    """The prepared W, or the best that f's identity allows."""
    if options.setup is not None:
        options.setup.check(f, A)
        return constant(options.setup.preconditioner)
    if f.congruence is None or not options.may_precondition:
        return None
    if f.congruence is Congruence.SANDWICH:
        # Only a diagonal W keeps the colors of the probes, and the means of the control variates.
        return preconditioners.jacobi(constant(A))
    return preconditioners.default(constant(A), key)


def precondition(
    options: Options,
    f: SpectralFunction,
    A: AbstractOperator,
    W: Preconditioner | None,
    key: Array,
    trusting: bool = False,
) -> System:
    """Form, check and bound B. If `trusting`, bounds given with an explicit law are final."""
    # An eager call has no derivatives to symmetrize, and would copy a dense matrix for nothing.
    symmetrize = is_traced(A) or not A.is_dense
    options = options if trusting else options.replace(degree=None)
    return System(conditioned(A, W), *_examined(options, f.congruence, A, W, symmetrize, key))


@stage
def _examined(
    options: Options,
    congruence: Congruence | None,
    A: AbstractOperator,
    W: Preconditioner | None,
    symmetrize: bool,
    key: Array,
) -> tuple:
    B = conditioned(A, W)
    staged = (B.symmetrized() if symmetrize else B).staged()
    offset = W.logdet if W and congruence is Congruence.DETERMINANT else None
    scaling = W.factor.diagonal() if W and congruence is Congruence.SANDWICH else None
    prior = _prior(*constant((options, A, W)))
    return staged, inspect(constant(staged), key), prior, offset, scaling


def _prior(options: Options, A: AbstractOperator, W: Preconditioner | None) -> Prior:
    anywhere = Interval(*(jnp.asarray(end, A.real_dtype) for end in (-jnp.inf, jnp.inf)))
    stated = conditioned(A, W).bounds()
    prior = Prior(stated) if A.proves_bounds else Prior(anywhere, stated)
    if options.bounds is not None:
        ends = zip(options.bounds, anywhere, strict=True)
        given = Interval(*(far if x is None else jnp.asarray(x, far.dtype) for x, far in ends))
        if options.degree is not None and all(end is not None for end in options.bounds):
            return Prior(given, is_final=True)
        prior = prior._replace(claimed=given.intersect(prior.claimed or anywhere))
    if (setup := options.setup) is None:
        return prior
    return prior._replace(proved=prior.proved.intersect(setup.bounds(A)), hint=setup.hint)
