"""The log density of a Gaussian, from its covariance or its precision."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax import derivatives
from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.arrays import inner
from jaxspec.methods import conjugate_gradients
from jaxspec.methods.base import AbstractMethod, Estimate
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.checks import as_square
from jaxspec.methods.conjugate_gradients import System, Target
from jaxspec.methods.status import Status, combined
from jaxspec.operators import AbstractOperator, Preconditioned
from jaxspec.verbs import products
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key
from jaxspec.verbs.products import Columns
from jaxspec.verbs.sums import estimate


def gaussian_logpdf(
    y: ArrayLike,
    *,
    covariance: Any = None,
    precision: Any = None,
    key: Array | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Array:
    """An unbiased estimate of log N(y; 0, Σ) = −(yᵀΣ⁻¹y + log det Σ + n log 2π) / 2.

    Give either Σ or Σ⁻¹. A block y gives one density for each column, from one determinant.
    Complex input has the circular density, −(yᴴΣ⁻¹y + log det Σ + n log π).
    """
    if (covariance is None) == (precision is None):
        raise TypeError("Give exactly one of `covariance` and `precision`.")
    operator = as_square(precision if covariance is None else covariance)
    method, key = method_and_key(method, key)
    density = _from_precision if covariance is None else from_covariance
    return delivered(*density(method, operator, products.as_vectors(y, operator), key), throw)


@compiled
def _from_precision(method: Any, Q: AbstractOperator, y: Array, key: Array) -> tuple[Array, Any]:
    columns = Columns.of(y, Q)
    logdet = estimate(functions.log, Q, key=key, method=method)
    forms = inner(columns.block, Q.matmat(columns.block))
    return _density(y, columns, forms, -logdet.value, logdet.status)


@compiled
def from_covariance(method: Any, K: AbstractOperator, y: Array, key: Array) -> tuple[Array, Any]:
    """The log density and its status, for arguments that have been converted."""
    columns = Columns.of(y, K)
    if not y.size:
        return jnp.zeros(y.shape[1:], K.real_dtype), Status.ok
    if isinstance(method, Chebyshev) and method.setup is None:
        K = Preconditioned(K, products.preconditioner_for(method, K, _solve_keys(key)[0]))
    logdet, guess = determinant(method, K, columns.block, key)
    forms, status = inverse_forms(method, K, columns.block, key, guess)
    return _density(y, columns, forms, logdet.value, combined(logdet.status, status))


def inverse_forms(
    method: Any, K: AbstractOperator, block: Array, key: Array, guess: Array | None
) -> tuple[Array, Any]:
    """yᴴK⁻¹y for each column, and a status."""
    if not method.needs_key:
        solution, status = products.exactly(functions.inverse, K, block)
        return inner(block, solution), status
    setup_key, inspection_key = _solve_keys(key)
    preconditioner = products.preconditioner_for(method, K, setup_key)
    system = products.system_for(method, K, inspection_key, preconditioner)
    return _inverse_forms(system._replace(guess=guess), block)


def _solve_keys(key: Array) -> Array:
    return jax.random.split(jax.random.fold_in(key, 3))


def determinant(
    method: Any, K: AbstractOperator, block: Array, key: Array
) -> tuple[Estimate, Array | None]:
    """log det K, and a start for the solve if it can share the products at little cost."""
    if not (isinstance(method, Chebyshev) and K.is_dense):
        return estimate(functions.log, K, key=key, method=method), None

    def shared(method: Chebyshev, *arguments: Any) -> tuple[Array, Any]:
        result, guess = method.logdet_and_guess(*arguments)
        return result.value, constant((result, guess))

    value, (result, guess) = derivatives.scalar(shared, method, K, constant(block), key)
    return eqx.tree_at(lambda result: result.value, result, value), guess


def _density(
    y: Array, columns: Columns, forms: Array, logdet: Array, status: Any
) -> tuple[Array, Any]:
    parts = 2 if jnp.iscomplexobj(y) else 1
    total = columns.quadratic(forms) + logdet + len(y) * math.log(2 * math.pi / parts)
    return columns.checked(-parts / 2 * total, status)


def _solution(system: System, block: Array) -> tuple[Array, Any]:
    """The gradient's error is of first order in the residual, and the value's of second."""
    target = Target.of(None, block.real.dtype)
    aim = jnp.full_like(target.aim, float(jnp.finfo(block.dtype).eps) ** (2 / 3))
    return conjugate_gradients.solve(system, block, target._replace(aim=aim), throw=False)


def _stationary(operator: AbstractOperator, block: Array, solution: Array) -> Array:
    """2 yᴴx − xᴴAx, whose maximum over x is yᴴA⁻¹y."""
    return inner(solution, 2 * block - operator.matmat(solution))


@eqx.filter_custom_jvp
def _inverse_forms(system: System, block: Array) -> tuple[Array, Any]:
    """yᴴA⁻¹y for each column. At a maximum x need not move, so a gradient takes no second solve."""
    solution, status = _solution(system, block)
    return _stationary(system.operator, block, solution), status


@_inverse_forms.def_jvp
def _inverse_forms_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (system, block), (moved, change) = primals, tangents
    solution, status = _solution(system, block)
    forms, slopes = eqx.filter_jvp(
        lambda operator, block: _stationary(operator, block, solution),
        (system.operator, block),
        (moved.operator, change),
    )
    return (forms, status), (slopes, jax.tree.map(lambda _: None, status))
