"""Functions of a matrix times given vectors: f(A)v, vᴴf(A)v and A⁻¹b.

Each verb takes a vector, or a block with a vector in each column, and works in the precision of A.
`key`, `method` and `throw` are as for the spectral sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.arrays import inner, matmul, normalized
from jaxspec.functions import SpectralFunction
from jaxspec.methods import conjugate_gradients, exact
from jaxspec.methods.base import AbstractMethod
from jaxspec.methods.chebyshev import Chebyshev, products
from jaxspec.methods.checks import as_square
from jaxspec.methods.conjugate_gradients import System, Target
from jaxspec.methods.status import Status, combined, first_failure, poisoned
from jaxspec.operators import AbstractOperator, Preconditioner
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key


def apply(
    f: Callable[[Array], Array],
    A: Any,
    v: ArrayLike,
    rtol: ArrayLike | None = None,
    *,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """f(A) v for a Hermitian A, with the shape of v.

    It is unbiased, with a random error of about 1e-5 where f is smooth. With `rtol` the degree is
    fixed instead, so that the error is within rtol · ‖f(A) v‖, and no key is needed.
    """
    return delivered(*_apply(*_arguments(f, A, v, rtol, key, method)), throw)


def quadratic_form(
    f: Callable[[Array], Array],
    A: Any,
    v: ArrayLike,
    rtol: ArrayLike | None = None,
    *,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """vᴴ f(A) v for a Hermitian A: a real scalar, or one for each column of v.

    It is unbiased, or with `rtol`, within that relative error and in no need of a key.
    """
    return delivered(*_quadratic_form(*_arguments(f, A, v, rtol, key, method)), throw)


def solve(
    A: Any,
    b: ArrayLike,
    rtol: ArrayLike | None = None,
    *,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """A⁻¹b for a positive definite A, by preconditioned conjugate gradients.

    Each column ends with ‖b − Ax‖ ≤ rtol · ‖b‖, or the call is refused. The default aims at 1e-6
    in float32 and 1e-12 in float64, and lets round-off hold it back as far as 8e-3 and 2e-5.
    `method` gives the limit on steps, `max_degree`, and any prepared preconditioner.
    """
    operator = as_square(A)
    method, key = method_and_key(method, jax.random.key(0) if key is None else key)
    vectors, rtol = as_vectors(b, operator), _as_tolerance(rtol, operator)
    return delivered(*_solve(method, operator, vectors, key, rtol, throw), throw)


def as_vectors(v: ArrayLike, operator: AbstractOperator) -> Array:
    """A vector or a block that fits the operator, in its precision."""
    vectors = jnp.asarray(v)
    if vectors.ndim not in (1, 2) or len(vectors) != operator.shape[0]:
        raise ValueError(
            f"A matrix of shape {operator.shape} takes a vector of shape ({operator.shape[0]},) or "
            f"a block of shape ({operator.shape[0]}, columns), not shape {vectors.shape}."
        )
    is_complex = jnp.iscomplexobj(vectors)
    return vectors.astype(jnp.result_type(operator.dtype, 1j) if is_complex else operator.dtype)


def system_for(
    method: AbstractMethod, A: AbstractOperator, key: Array, preconditioner: Preconditioner | None
) -> System:
    """A, ready for conjugate gradients within the method's limit on products."""
    limit = (method if isinstance(method, Chebyshev) else DEFAULT_METHOD).max_degree
    return System.of(A, preconditioner, key, limit)


class Columns(NamedTuple):
    """Vectors as a block of the operator's dtype, each column divided by its largest entry."""

    block: Array
    sizes: Array
    status: Any
    shape: tuple[int, ...]
    is_split: bool
    """Whether the columns are real parts and then imaginary parts, for a real operator."""

    @classmethod
    def of(cls, vectors: Array, operator: AbstractOperator) -> Columns:
        """The columns of what `as_vectors` returned."""
        block = vectors if vectors.ndim == 2 else vectors[:, None]
        is_split = block.dtype != operator.dtype
        block = jnp.hstack([block.real, block.imag]) if is_split else block
        status = first_failure((~jnp.isfinite(constant(block)).all(), Status.bad_vector))
        block, sizes = normalized(block)
        return cls(block, sizes[0], status, vectors.shape, is_split)

    def linear(self, images: Array) -> Array:
        """The results for the vectors, from those of a linear map on the columns."""
        images = images * self.sizes[None, :]
        images = jax.lax.complex(*jnp.split(images, 2, axis=1)) if self.is_split else images
        return images.reshape(self.shape)

    def quadratic(self, forms: Array) -> Array:
        """The same for a Hermitian form."""
        forms = forms * self.sizes * self.sizes
        forms = forms.reshape(2, len(forms) // 2).sum(axis=0) if self.is_split else forms
        return forms.reshape(self.shape[1:])

    def checked(self, result: Array, status: Any) -> tuple[Array, Any]:
        """The result, NaN if the vectors or the method were refused, and its status."""
        overflow = first_failure((~jnp.isfinite(constant(result)).all(), Status.overflow))
        status = combined(self.status, status, overflow)
        return poisoned(result, status), status


def _as_tolerance(rtol: ArrayLike | None, operator: AbstractOperator) -> Array | None:
    if rtol is None:
        return None
    if np.ndim(rtol) != 0 or not (isinstance(rtol, Tracer) or 0 < np.asarray(rtol) < 1):
        raise ValueError(f"`rtol` is a relative error between 0 and 1, such as 1e-6, not {rtol}.")
    return jnp.asarray(rtol, operator.real_dtype)


def _arguments(
    f: Any, A: Any, v: ArrayLike, rtol: ArrayLike | None, key: Array | None, method: AbstractMethod
) -> tuple[Any, SpectralFunction, AbstractOperator, Array, Array, Array | None]:
    operator = as_square(A)
    tolerance = _as_tolerance(rtol, operator)
    key = jax.random.key(0) if key is None and rtol is not None else key
    method, key = method_and_key(method, key)
    if method.needs_key and not isinstance(method, Chebyshev):
        raise TypeError(
            f"{type(method).__name__} estimates only traces. For f(A)v or vᴴf(A)v use Chebyshev(), "
            "with `rtol` for a fixed degree, or Exact()."
        )
    f = functions.as_function(f, operator.real_dtype)
    return method, f, operator, as_vectors(v, operator), key, tolerance


def exactly(f: SpectralFunction, operator: AbstractOperator, block: Array) -> tuple[Array, Any]:
    """f(A) times the block, from a dense eigendecomposition, and its status."""
    found = exact.decompose(f, exact.dense(operator))
    return matmul(found.apply(f), block), found.status


@compiled
def _apply(
    method: Any, f: SpectralFunction, A: AbstractOperator, v: Array, key: Array, rtol: Array | None
) -> tuple[Array, Any]:
    columns = Columns.of(v, A)
    if not v.size:
        return v, Status.ok
    if method.needs_key:
        images, status = products.apply(method, f, A, columns.block, key, rtol)
    else:
        images, status = exactly(f, A, columns.block)
    return columns.checked(columns.linear(images), status)


@compiled
def _quadratic_form(
    method: Any, f: SpectralFunction, A: AbstractOperator, v: Array, key: Array, rtol: Array | None
) -> tuple[Array, Any]:
    columns = Columns.of(v, A)
    if not v.size:
        return jnp.zeros(v.shape[1:], A.real_dtype), Status.ok
    if method.needs_key:
        forms, status = products.quadratic_form(method, f, A, columns.block, key, rtol)
    else:
        images, status = exactly(f, A, columns.block)
        forms = inner(columns.block, images)
    return columns.checked(columns.quadratic(forms), status)


@compiled
def _solve(
    method: Any, A: AbstractOperator, b: Array, key: Array, rtol: Array | None, throw: bool
) -> tuple[Array, Any]:
    columns = Columns.of(b, A)
    if not b.size:
        return b, Status.ok
    if method.needs_key:
        setup_key, inspection_key = jax.random.split(key)
        system = system_for(method, A, inspection_key, preconditioner_for(method, A, setup_key))
        target = Target.of(rtol, A.real_dtype)
        solution, status = conjugate_gradients.solve(system, columns.block, target, throw)
    else:
        solution, status = exactly(functions.inverse, A, columns.block)
    return columns.checked(columns.linear(solution), status)


def preconditioner_for(method: Any, A: AbstractOperator, key: Array) -> Preconditioner | None:
    """The one that was prepared for log det, which is the strongest, or else the operator's."""
    method = method if isinstance(method, Chebyshev) else DEFAULT_METHOD
    if method.setup is not None and method.setup.purpose[0]:
        method.setup.check(functions.log, A)
        return method.setup.preconditioner
    return constant(A).preconditioner(key) if method.precondition else None
