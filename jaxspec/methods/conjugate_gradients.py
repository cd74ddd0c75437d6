"""A⁻¹B by preconditioned conjugate gradients (Hestenes and Stiefel, 1952), derived implicitly.

The columns share each product with A, and each keeps its own step lengths.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant
from jaxspec.arrays import inner, normalized
from jaxspec.methods.checks import Inspection, inspect
from jaxspec.methods.status import Status, combined, first_failure, poisoned, raising
from jaxspec.operators import AbstractOperator, Preconditioner

# Rounding parts the updated residual from the true one, so the iteration restarts from the latter.
_ROUNDS = 3


class System(NamedTuple):
    """A checked matrix, ready for any number of right-hand sides."""

    operator: AbstractOperator
    """Staged. Gradients pass through it, and through nothing else here."""
    factor: AbstractOperator | None
    """W, with WᴴW close to A⁻¹."""
    inspection: Inspection
    max_steps: int

    @classmethod
    def of(
        cls, A: AbstractOperator, preconditioner: Preconditioner | None, key: Array, max_steps: int
    ) -> System:
        """Stage and inspect A."""
        staged = A.symmetrized().staged()
        factor = None if preconditioner is None else constant(preconditioner.factor).staged()
        return cls(staged, factor, inspect(constant(staged), key), max_steps)


class Target(NamedTuple):
    """Relative residuals ‖b − Ax‖ / ‖b‖: the one to reach, and the worst to accept."""

    aim: Array
    limit: Array

    @classmethod
    def of(cls, rtol: Array | None, dtype: Any) -> Target:
        """`rtol` for both; or by default, near round-off and as far as round-off may hold it."""
        if rtol is not None:
            return cls(rtol, rtol)
        epsilon = float(jnp.finfo(dtype).eps)
        return cls(jnp.asarray(max(8 * epsilon, 1e-12), dtype), jnp.asarray(epsilon**0.3, dtype))


def solve(system: System, block: Array, target: Target, throw: bool) -> tuple[Array, Any]:
    """X = A⁻¹B and its status, with dX = A⁻¹ (dB − dA X) for derivatives of every order.

    A solve that fails inside a derivative gives NaN, or in reverse mode with `throw`, an error.
    """
    fixed, is_complex = constant(system), jnp.iscomplexobj(block)

    # A Hermitian matrix is symmetric on pairs of real and imaginary parts.
    def parts(block: Array) -> tuple[Array, ...]:
        return (block.real, block.imag) if is_complex else (block,)

    def whole(parts: tuple[Array, ...]) -> Array:
        return lax.complex(*parts) if is_complex else parts[0]

    def forward(_: Any, right: tuple[Array, ...]) -> tuple[tuple[Array, ...], Any]:
        solution, status = iterate(fixed, whole(right), target)
        return parts(poisoned(solution, status)), status

    def reverse(product: Any, right: tuple[Array, ...]) -> tuple[tuple[Array, ...], Any]:
        solution, status = forward(product, right)
        cause = Status.where(status == Status.bad_vector, Status.ok, status)
        return parts(raising(whole(solution), cause)) if throw else solution, status

    solution, status = lax.custom_linear_solve(  # pyright: ignore[reportGeneralTypeIssues]
        lambda x: parts(system.operator.matmat(whole(x))),
        parts(block),
        forward,
        reverse,
        symmetric=True,
        has_aux=True,
    )
    return whole(solution), status


@eqx.filter_custom_jvp
def inverse_forms(system: System, block: Array) -> tuple[Array, Any]:
    """yᴴA⁻¹y for each column, and a status.

    It is the maximum over x of 2 yᴴx − xᴴAx, where x need not move: a gradient takes no new solve.
    """
    solution, status = _maximizer(system, block)
    return _stationary(system.operator, block, solution), status


@inverse_forms.def_jvp
def _inverse_forms_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (system, block), (moved, change) = primals, tangents
    solution, status = _maximizer(system, block)
    forms, slopes = eqx.filter_jvp(
        lambda operator, block: _stationary(operator, block, solution),
        (system.operator, block),
        (moved.operator, change),
    )
    return (forms, status), (slopes, jax.tree.map(lambda _: None, status))


def _maximizer(system: System, block: Array) -> tuple[Array, Any]:
    """The gradient's error is of first order in the residual, and the value's of second."""
    target = Target.of(None, block.real.dtype)
    aim = jnp.full_like(target.aim, float(jnp.finfo(block.dtype).eps) ** (2 / 3))
    return solve(system, block, target._replace(aim=aim), throw=False)


def _stationary(operator: AbstractOperator, block: Array, solution: Array) -> Array:
    return inner(solution, 2 * block - operator.matmat(solution))


class _Progress(NamedTuple):
    solution: Array
    residual: Array
    steps: Array
    indefinite: Array
    """Whether some direction p had pᴴAp ≤ 0."""


def iterate(system: System, block: Array, target: Target) -> tuple[Array, Any]:
    """A⁻¹B and its status, judged by the true residual. It has no derivatives."""
    # With A and each column at unit scale, no square leaves the range of float32.
    scale, (block, sizes) = system.inspection.scale, normalized(block)
    norms = inner(block, block)
    status = combined(
        system.inspection.status, first_failure((~jnp.isfinite(norms).all(), Status.bad_vector))
    )

    def misses(at: _Progress) -> Array:
        return ~jnp.all(inner(at.residual, at.residual) <= target.limit**2 * norms)

    def proceed(carry: tuple[_Progress, Array]) -> Array:
        at, rounds = carry
        hopeful = (status == Status.ok) & ~at.indefinite & (at.steps < system.max_steps)
        return hopeful & (rounds < _ROUNDS) & ((rounds == 0) | misses(at))

    def restart(carry: tuple[_Progress, Array]) -> tuple[_Progress, Array]:
        at = _descend(system, carry[0], (0.8 * target.aim) ** 2 * norms)
        residual = block - system.operator.matmat(at.solution) / scale
        return at._replace(residual=residual), carry[1] + 1

    start = _Progress(jnp.zeros_like(block), block, jnp.int32(0), jnp.asarray(False))
    end, _ = lax.while_loop(proceed, restart, (start, jnp.int32(0)))
    stopped_short = misses(end) | (end.steps >= system.max_steps)
    failure = first_failure(
        (end.indefinite, Status.not_positive), (stopped_short, Status.unconverged)
    )
    return end.solution * (sizes / scale), combined(status, failure)


def _descend(system: System, start: _Progress, goals: Array) -> _Progress:
    """Conjugate gradients on A / scale, until each updated ‖r‖² is within its goal."""
    scale, factor = system.inspection.scale, system.factor

    def ratio(top: Array, bottom: Array, wanted: Array) -> Array:
        return jnp.where(wanted, top / jnp.where(wanted, bottom, 1), 0)[None, :]

    def step(carry: tuple) -> tuple:
        (x, r, steps, _), p, last_energy, active = carry
        z = r if factor is None else scale * factor.rmatmat(factor.matmat(r))
        energy = inner(r, z)
        p = z + ratio(energy, last_energy, active) * p
        image = system.operator.matmat(p) / scale
        curvature = inner(p, image)
        alpha = ratio(energy, curvature, active & (curvature > 0))
        at = _Progress(
            x + alpha * p, r - alpha * image, steps + 1, (active & ~(curvature > 0)).any()
        )
        return at, p, energy, inner(at.residual, at.residual) > goals

    def proceed(carry: tuple) -> Array:
        at, *_, active = carry
        return active.any() & ~at.indefinite & (at.steps < system.max_steps)

    active = inner(start.residual, start.residual) > goals
    first = start, jnp.zeros_like(start.residual), jnp.ones_like(goals), active
    return lax.while_loop(proceed, step, first)[0]
