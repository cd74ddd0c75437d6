"""An operator that carries its set-up, so that several verbs pay for it once."""

import jax
from jax import Array

from jaxspec.operators.algebra import Annotated
from jaxspec.operators.base import AbstractOperator, Preconditioner


class Preconditioned(Annotated):
    """A Hermitian A, staged now, that offers `preconditioner` in place of its own.

    Use it inside `jit`, where several verbs take one matrix, or where a model knows a better
    preconditioner than its operator does. The preconditioner is a constant to autodiff.

    Args:
        A: an operator.
        preconditioner: a `Preconditioner` for it, or None for none.

    Example:
        >>> A = js.operators.Dense(jnp.eye(2))
        >>> print(js.operators.Preconditioned(A, None).preconditioner(key))
        None
    """

    products: AbstractOperator
    given: Preconditioner | None

    def __init__(self, A: AbstractOperator, preconditioner: Preconditioner | None) -> None:
        self.operator, self.products = A, A.symmetrized().staged()
        self.given = jax.lax.stop_gradient(preconditioner)

    def matmat(self, block: Array) -> Array:
        return self.products.matmat(block)

    rmatmat = matmat

    def preconditioner(self, key: Array, shift: Array | None = None) -> Preconditioner | None:
        return self.given if shift is None else self.operator.preconditioner(key, shift)

    def staged(self) -> AbstractOperator:
        return self.products

    symmetrized = staged

    def _children(self) -> list[AbstractOperator]:
        return [self.operator]
