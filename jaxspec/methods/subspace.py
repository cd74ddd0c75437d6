"""A smooth surrogate for tr f(A) when a few large eigenvalues stand above a narrow bulk.

For orthonormal Q with k columns, and m = (tr A − tr QᴴAQ) / (n − k) the mean of the rest,

    tr f(A) ≈ tr f(QᴴAQ) + (n − k) f(m).

By Jensen's inequality this is an upper bound for concave f, and a lower bound for convex f,
whatever Q is. Its gradient treats the subspace exactly and takes f to be a straight line on the
bulk. Probes would add a variance of about n / probes times the squared gradient, and this has none.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import AbstractMethod, Key
from jaxspec.methods.chebyshev.deflation import orthonormal
from jaxspec.methods.checks import as_key, as_square, domain_status, inspect
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact.method import Exact
from jaxspec.methods.status import combined
from jaxspec.methods.tolerance import Tolerance
from jaxspec.operators import AbstractOperator, Dense, Interval
from jaxspec.probes import positive_integer


class Subspace(AbstractMethod):
    """The top eigenspace exactly, and the mean of the other eigenvalues in place of each.

    It is biased, and meant for training under a penalty such as the nuclear norm, which keeps the
    bulk narrow. `optim.svrg` removes the bias. The operator must know its diagonal. Only the
    subspace and the mean of the bulk are checked against the domain of f.

    Args:
        rank: The dimension of the subspace.
        iterations: Steps of subspace iteration in each call, from a random or a prepared start.

    Example:
        >>> A = np.diag([100.0, 1.0, 1.0])
        >>> print(f"{js.logdet(A, key=key, method=js.Subspace(1)):.2f}")
        4.61
    """

    rank: int = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    basis: Array | None

    def __init__(self, rank: int, iterations: int = 2) -> None:
        self.rank, self.basis = positive_integer(rank, "rank"), None
        self.iterations = positive_integer(iterations, "iterations")

    def prepare(self, f: Callable[[Array], Array], A: Any, *, key: Key = None) -> Subspace:
        """This method, starting from the top eigenspace of A. Preparing it again refines that."""
        basis = _top_subspace(self, constant(as_square(A)), as_key(key))
        return eqx.tree_at(lambda method: method.basis, self, basis, is_leaf=lambda x: x is None)

    @compiled
    def trace(
        self, f: SpectralFunction, A: AbstractOperator, key: Key, tolerance: Tolerance | None = None
    ) -> Estimate:
        key, rows, diagonal = as_key(key), A.shape[0], A.diagonal()
        if self.rank >= rows:
            return Exact().trace(f, A, key)
        if diagonal is None:
            raise ValueError(
                f"Subspace needs the trace, and {A!r} does not know its diagonal. Pass an "
                "array, or leave `method` out."
            )
        inspection = inspect(constant(A), jax.random.fold_in(key, 0))
        basis = _top_subspace(constant(self), constant(A), jax.random.fold_in(key, 1))
        small = matmul(basis.T.conj(), A.matmat(basis))
        # Rounding in the product is not Hermitian, and the operator itself has been checked.
        small = (small + small.T.conj()) / 2
        top = Exact().trace(f, Dense(small), key)

        rest = rows - self.rank
        mean = (jnp.sum(diagonal) - jnp.trace(small)).real / rest
        # The subtraction can cancel to below what the operator has proved.
        mean += lax.stop_gradient(jnp.clip(mean, *A.bounds()) - mean)
        ends = jnp.append(jnp.linalg.eigvalsh(lax.stop_gradient(small)), lax.stop_gradient(mean))
        hull = Interval(ends.min(), ends.max())
        status = domain_status(constant(f), hull, inspection.rounding(hull))
        # A method that reports its upper bound must sum f below that bound throughout.
        value = top.value + rest * f.below(top.bounds.upper)(mean)
        return Estimate.of(
            "subspace",
            value,
            combined(inspection.status, status, top.status),
            Interval(hull.lower, top.bounds.upper),
            matvecs=jnp.int32(self.rank * (self.iterations + 1)),
            scatter=jnp.full_like(top.stderr, jnp.inf),
            floor=top.floor,
        )


@compiled
def _top_subspace(method: Subspace, operator: AbstractOperator, key: Array) -> Array:
    """Subspace iteration with A − aI, where a is a lower bound if the operator proves one ≥ 0."""
    shape = operator.shape[0], min(method.rank, operator.shape[0])
    start = jax.random.normal(key, shape, operator.dtype) if method.basis is None else method.basis
    if start.shape != shape:
        raise ValueError(f"This method was prepared for {len(start)} rows, not {shape[0]}.")
    lower, staged = jnp.maximum(operator.bounds().lower, 0), operator.staged()
    # A trace of the shift stays, so that where A = aI the subspace does not collapse to rounding.
    lower *= 0.999

    def iterate(_: Array, block: Array) -> Array:
        return orthonormal(staged.matmat(block) - lower * block)

    return lax.fori_loop(0, method.iterations, iterate, start.astype(operator.dtype))
