"""Sums over singular values, from the SVD. The eigenvalues of XᴴX lose every σ below √ε σ_max."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.checks import SLACK, touches_infinite_slope
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact import calculus
from jaxspec.methods.status import Status, first_failure
from jaxspec.operators import Interval

type SVD = tuple[Array, Array, Array]


def singular_sum(power: SpectralFunction, matrix: Array, smoothing: Array) -> Estimate:
    """Σ (σ² + smoothing)^q. At σ = 0 the gradient is a subgradient, if there is one."""
    fixed, limits = lax.stop_gradient(matrix), jnp.finfo(matrix.dtype)
    is_finite = jnp.isfinite(fixed).all()
    svd = tuple(jnp.linalg.svd(jnp.where(is_finite, fixed, 0), full_matrices=False))
    sizes = jnp.hypot(svd[1], jnp.sqrt(lax.stop_gradient(smoothing)))
    hull = Interval(sizes[-1] ** 2, jnp.clip(sizes[0] ** 2, limits.tiny, limits.max))
    term = _Term(power, hull.upper, smoothing)
    heights = constant(term)(svd[1])
    floor = jnp.sum(constant(term)(svd[1] + 2 * limits.eps * svd[1][0]) - heights)

    is_zero = sizes[-1] <= SLACK * limits.eps * svd[1][0]
    unit = Interval(jnp.zeros_like(floor), jnp.ones_like(floor))
    unsmoothed = SpectralFunction(_Term(constant(power), unit.upper, unit.lower), (0, None))
    is_steep = is_zero & touches_infinite_slope(unsmoothed, unit, 0.0)
    status = first_failure(
        (~is_finite, Status.not_finite),
        (is_steep & calculus.is_differentiated(matrix), Status.infinite_slope),
    )
    singular = is_zero & touches_infinite_slope(constant(power), unit, 0.0)
    known = {"floor": floor + limits.eps * heights.sum(), "singular": singular}
    return Estimate.of("exact", _total(term, matrix, svd), status, hull, **known)


class _Term(eqx.Module):
    """σ ↦ (σ² + smoothing)^q, with no square that could leave the range of the dtype."""

    power: SpectralFunction
    upper: Array
    smoothing: Array

    def __call__(self, value: Array) -> Array:
        size = lax.stop_gradient(jnp.maximum(value, jnp.sqrt(self.smoothing)))
        unit = jnp.where(size > 0, size, 1)
        squares = (value / unit) ** 2 + self.smoothing / unit / unit
        root = unit * jnp.sqrt(jnp.where(size > 0, squares, 1))
        return jnp.where(size > 0, self.power.below(jnp.sqrt(self.upper))(root) ** 2, 0)


class _GramSlope(eqx.Module):
    """The slope of the term in λ = σ²."""

    term: _Term

    def __call__(self, square: Array) -> Array:
        return self.term.power.below(self.term.upper).derivative(square + self.term.smoothing)


@eqx.filter_custom_jvp
def _total(term: _Term, matrix: Array, svd: SVD) -> Array:
    return jnp.sum(term(svd[1]))


@_total.def_jvp
def _total_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (term, matrix, (left, values, right)), (dterm, dmatrix, _) = primals, tangents
    change = jnp.zeros((), values.dtype)
    if dmatrix is not None:
        change += jnp.sum(_gradient(*primals).conj() * dmatrix).real
    if jax.tree.leaves(dterm):
        moved = matmul(matrix - lax.stop_gradient(matrix), right.T.conj())
        moving = values + jnp.sum(left.conj() * moved, axis=0).real
        change += eqx.filter_jvp(lambda term: jnp.sum(term(moving)), (term,), (dterm,))[1]
    return _total(*primals), change


@eqx.filter_custom_jvp
def _gradient(term: _Term, matrix: Array, svd: SVD) -> Array:
    left, values, right = svd
    return matmul(left * calculus.slope(term, values)[None, :], right)


@_gradient.def_jvp
def _gradient_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The gradient is also 2 X f′(XᴴX), whose derivative holds at repeated singular values."""
    _, values, right = primals[2]

    def gradient(term: _Term, matrix: Array) -> Array:
        gram = calculus.Eigh(adjoint_matmul(matrix, matrix), values**2, right.T.conj())
        return 2 * calculus.product(_GramSlope(term), (gram,), matrix.T.conj()).T.conj()

    return _gradient(*primals), eqx.filter_jvp(gradient, primals[:2], tangents[:2])[1]
