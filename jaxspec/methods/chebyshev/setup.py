"""The work that calls on nearby matrices can share."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxspec import preconditioners
from jaxspec.functions import SpectralFunction
from jaxspec.methods.chebyshev.columns import Basis
from jaxspec.operators import AbstractOperator, Interval, Preconditioner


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
    purpose: tuple[bool, bool] = eqx.field(static=True)
    strong: bool = eqx.field(static=True)
    """Whether the preconditioner is the operator's costlier one."""

    def check(self, f: SpectralFunction, operator: AbstractOperator) -> None:
        """Refuse a call that the stored arrays do not fit."""
        if (operator.shape, operator.dtype) != (self.reference.shape, self.reference.dtype):
            raise ValueError(
                f"This method was prepared for {self.reference!r}, not for {operator!r}. "
                "Prepare a new Chebyshev() for a matrix of another shape or dtype."
            )
        if purpose(f) != self.purpose:
            raise ValueError(
                "This method was prepared for another function, and log and inverse each need "
                "their own preconditioner. Prepare a new Chebyshev() with this function."
            )

    def bounds(self, operator: AbstractOperator) -> Interval:
        """Bounds on the preconditioned `operator`, from how far it has moved (Weyl)."""
        infinity = jnp.full_like(self.certain.lower, jnp.inf)
        drift = Interval(-infinity, infinity)
        change = operator - self.reference
        if change.radii() is not None:
            drift = conditioned(change, self.preconditioner).bounds()
        same = eqx.tree_equal(operator, self.reference)
        return self.certain.plus(jax.tree.map(lambda end: jnp.where(same, 0, end), drift))


def purpose(f: SpectralFunction) -> tuple[bool, bool]:
    """Functions with the same purpose can share a set-up."""
    return f.is_log, f.is_inverse


def conditioned(
    operator: AbstractOperator, preconditioner: Preconditioner | None
) -> AbstractOperator:
    """W A Wᴴ, or A if there is no preconditioner."""
    return preconditioners.conditioned(operator, preconditioner)
