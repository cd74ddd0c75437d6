"""What the user chose, and what `prepare` stored."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import scipy.fft
from jax import Array
from jax.typing import ArrayLike

from jaxspec.degree import AbstractLaw
from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.chebyshev.probe import Basis
from jaxspec.methods.chebyshev.truncation import GROUP
from jaxspec.operators.base import AbstractOperator, Interval
from jaxspec.preconditioners import Preconditioner, conditioned
from jaxspec.probes import Colored, ProbeCount


class Setup(eqx.Module):
    """What `prepare` stores. None of it has to suit the matrix for the estimate to be unbiased."""

    reference: AbstractOperator
    """The matrix that it was prepared on."""
    preconditioner: Preconditioner | None
    colors: Array | None
    basis: Basis | None
    certain: Interval
    """Holds the spectrum of the preconditioned reference."""
    hint: Interval
    sure: Array
    beta: Array
    """The degree and the control variates that suit the series on `hint`."""
    congruence: Congruence | None = eqx.field(static=True)
    """Functions that obey the same identity can share a set-up."""
    strong: bool = eqx.field(static=True)
    """Whether the preconditioner is the operator's costlier one."""

    def check(self, f: SpectralFunction, A: AbstractOperator) -> None:
        """Refuse a call that the stored arrays do not fit."""
        if (A.shape, A.dtype) != (self.reference.shape, self.reference.dtype):
            raise ValueError(
                f"This method was prepared for {self.reference!r}, not for {A!r}. "
                "Prepare a new Chebyshev() for a matrix of another shape or dtype."
            )
        if f.congruence != self.congruence:
            raise ValueError(
                "This method was prepared for another function, and log and inverse each need "
                "their own preconditioner. Prepare a new Chebyshev() with this function."
            )

    def bounds(self, A: AbstractOperator) -> Interval:
        """Bounds on the preconditioned A, from how far it has moved (Weyl)."""
        infinity = jnp.full_like(self.certain.lower, jnp.inf)
        drift, change = Interval(-infinity, infinity), A - self.reference
        if change.radii() is not None:
            drift = conditioned(change, self.preconditioner).bounds()
        same = eqx.tree_equal(A, self.reference)
        return self.certain.plus(jax.tree.map(lambda end: jnp.where(same, 0, end), drift))


class Options(eqx.Module):
    """The fields of `Chebyshev`, which says what they mean."""

    probes: Colored | ProbeCount
    degree: AbstractLaw | None
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None
    precondition: bool = eqx.field(static=True)
    deflate: int | None = eqx.field(static=True)
    chunk: int | None = eqx.field(static=True)
    max_degree: int = eqx.field(static=True)
    probe_axis: str | None = eqx.field(static=True)
    setup: Setup | None

    @property
    def size(self) -> int:
        """The number of coefficients: a fast FFT length with room for the law."""
        reach = 0 if self.degree is None else self.degree.reach + GROUP
        groups = math.ceil(max(self.max_degree, reach) / GROUP)
        return GROUP * (scipy.fft.next_fast_len(groups, real=True) or groups)

    @property
    def may_precondition(self) -> bool:
        """Given bounds speak of A itself, and could not be checked on W A Wᴴ."""
        return self.precondition and self.bounds is None

    def replace(self, **fields: Any) -> Any:
        """A copy with these fields changed."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self) | fields)
        return changed
