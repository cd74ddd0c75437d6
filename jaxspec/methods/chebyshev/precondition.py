"""From A to the checked matrix B = W A Wᴴ that the recurrence runs on, and the way back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec import preconditioners
from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.derivatives import constant
from jaxspec._jax.staging import stage
from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.chebyshev.options import Options
from jaxspec.methods.chebyshev.probe import Probes
from jaxspec.methods.checks import Inspection, at_round_off, inspect
from jaxspec.methods.enclosure import Prior
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.preconditioned import Preconditioned
from jaxspec.preconditioners import Preconditioner, amplification, conditioned, whitened_trace
from jaxspec.probes import Colored

# On a mesh the variance of tr A⁻¹ lies in the few smoothest modes.
_DOMINANT = 16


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
    factor: AbstractOperator | None
    """f(A) = D Uᴴ f(B) U D under `Congruence.SANDWICH`, where W = U D and U has unit columns.

    `scaling` is D's diagonal. `factor` is U, or None if W is diagonal.
    """
    dominant: Array | None
    """With a `factor`, about the leading eigenvectors of f(A), of which B shows nothing."""
    trace: Array | None
    """tr B, where a general W hides B's diagonal."""
    is_multilevel: Array | None

    def recolored(self, probes: Probes) -> Probes:
        """The probes for B. A grid's colors repeat with its coarse rows, and would gather them."""
        scheme = probes.scheme
        if self.is_multilevel is None or scheme.colors is None:
            return probes
        shuffled = np.random.default_rng(0).integers(scheme.count, size=probes.rows, dtype=np.int32)
        colors = jnp.where(self.is_multilevel, shuffled, scheme.colors)
        return probes._replace(scheme=Colored(colors, scheme.repeats, scheme.count))


def preconditioner(
    options: Options, f: SpectralFunction, A: AbstractOperator, key: Array
) -> Preconditioner | None:
    """The prepared W, or the best that f's identity allows."""
    if options.setup is not None:
        options.setup.check(f, A)
        return preconditioners.up_to_date(*constant((options.setup.preconditioner, A)))
    if f.congruence is None or not options.may_precondition:
        return None
    if f.congruence is Congruence.SANDWICH:
        return preconditioners.for_inverse(constant(A))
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
    has_trace = W and congruence is Congruence.DETERMINANT and W.factor.diagonal() is None
    # The trace and the recurrence share one evaluation of a kernel's entries.
    shared = Preconditioned(A, W) if has_trace and symmetrize and A.is_dense else A
    B = conditioned(shared, W)
    staged = (B.symmetrized() if symmetrize else B).staged()
    offset = W.logdet if W and congruence is Congruence.DETERMINANT else None
    trace = whitened_trace(W.factor, shared) if W and has_trace else None
    is_sandwich = congruence is Congruence.SANDWICH
    parts = _sandwich(options, constant(W.factor), key) if W and is_sandwich else (None,) * 3
    inspection = inspect(constant(staged), key)
    is_multilevel = None
    if W and (gain := amplification(W.factor)) is not None:
        inspection, is_multilevel = _amplified(inspection, gain), gain > 0
    prior = _prior(*constant((options, A, W)))
    return staged, inspection, prior, offset, *parts, trace, is_multilevel


def _sandwich(options: Options, W: AbstractOperator, key: Array) -> tuple:
    """D, U, and the leading eigenvectors of WᴴW ≈ A⁻¹ by subspace iteration."""
    if (diagonal := W.diagonal()) is not None:
        return diagonal, None, None
    scaling, W = W.column_norms, W.staged()  # pyright: ignore
    is_plain = isinstance(options.probes, Colored) and options.probes.is_plain
    columns = _DOMINANT * (not is_plain) if options.deflate is None else options.deflate
    basis = None
    if columns and options.probes.size < len(scaling):
        shape = len(scaling), min(columns, len(scaling))
        start = jax.random.normal(jax.random.fold_in(key, 1), shape, W.dtype)
        basis = lax.fori_loop(0, 3, lambda _, Q: jnp.linalg.qr(W.rmatmat(W.matmat(Q)))[0], start)
    return scaling, W @ Diagonal(1 / scaling), basis


def _amplified(inspection: Inspection, gain: Array) -> Inspection:
    """With the noise at which B's least eigenvalue is refused where that of A would be."""
    rounding, status = jnp.finfo(gain.dtype).eps * gain, inspection.status
    singular = (rounding > 1) & (status != Status.not_finite)
    status = combined(first_failure((singular, at_round_off(gain.dtype))), status)
    noise = jnp.maximum(inspection.noise, rounding * inspection.scale / 8)
    return inspection._replace(status=status, noise=noise)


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
    kept = setup.bounds(A)
    if (stale := preconditioners.is_stale(setup.preconditioner, A)) is not None:
        kept = jax.tree.map(lambda far, end: jnp.where(stale, far, end), anywhere, kept)
    return prior._replace(proved=prior.proved.intersect(kept), hint=setup.hint)
