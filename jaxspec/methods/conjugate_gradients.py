"""A⁻¹B by preconditioned conjugate gradients (Hestenes and Stiefel, 1952), derived implicitly.

The columns share each product with A, and each keeps its own step lengths.
"""

from typing import Any, NamedTuple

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
    guess: Array | None = None
    """A direction for each column, along which to take the first step."""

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

    solution, status = lax.custom_linear_solve(
        lambda x: parts(system.operator.matmat(whole(x))),
        parts(block),
        forward,
        reverse,
        symmetric=True,
        has_aux=True,
    )
    return whole(solution), status


class Iterate(NamedTuple):
    """The state of conjugate gradients. A step is a turn and a move, for the `active` columns."""

    solution: Array
    residual: Array
    direction: Array
    energy: Array
    """rᴴz at the last turn."""

    @classmethod
    def at(cls, solution: Array, residual: Array) -> Iterate:
        """The state before the first turn."""
        ones = jnp.ones(residual.shape[1], residual.real.dtype)
        return cls(solution, residual, jnp.zeros_like(residual), ones)

    def turned(self, z: Array, active: Array) -> Iterate:
        """With the next direction, given the preconditioned residual."""
        energy = inner(self.residual, z)
        beta = _ratio(energy, self.energy, active)
        return self._replace(direction=z + beta * self.direction, energy=energy)

    def moved(self, image: Array, active: Array) -> tuple[Iterate, Array]:
        """At the minimum along p, given A p, and whether pᴴAp > 0, without which it stays."""
        curvature = inner(self.direction, image)
        alpha = _ratio(self.energy, curvature, active & (curvature > 0))
        solution, residual = self.solution + alpha * self.direction, self.residual - alpha * image
        return self._replace(solution=solution, residual=residual), curvature > 0


def _ratio(top: Array, bottom: Array, wanted: Array) -> Array:
    return jnp.where(wanted, top / jnp.where(wanted, bottom, 1), 0)[None, :]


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
    if system.guess is not None:
        # The best multiple of a guess does no harm, even to the solve of a derivative.
        guess = normalized(jnp.nan_to_num(system.guess, posinf=0, neginf=0))[0]
        image = system.operator.matmat(guess) / scale
        curvature = inner(guess, image)
        length = _ratio(inner(guess, block), curvature, curvature > 0)
        start = start._replace(solution=length * guess, residual=block - length * image)
    end, _ = lax.while_loop(proceed, restart, (start, jnp.int32(0)))
    stopped_short = misses(end) | (end.steps >= system.max_steps)
    failure = first_failure(
        (end.indefinite, Status.not_positive), (stopped_short, Status.unconverged)
    )
    return end.solution * (sizes / scale), combined(status, failure)


def _descend(system: System, start: _Progress, goals: Array) -> _Progress:
    """Conjugate gradients on A / scale, until each updated ‖r‖² is within its goal."""
    scale, factor = system.inspection.scale, system.factor

    def unfinished(at: Iterate) -> Array:
        return inner(at.residual, at.residual) > goals

    def step(carry: tuple) -> tuple:
        at, active, steps, _ = carry
        z = at.residual if factor is None else scale * factor.rmatmat(factor.matmat(at.residual))
        at = at.turned(z, active)
        at, is_convex = at.moved(system.operator.matmat(at.direction) / scale, active)
        return at, unfinished(at), steps + 1, jnp.any(active & ~is_convex)

    def proceed(carry: tuple) -> Array:
        _, active, steps, indefinite = carry
        return active.any() & ~indefinite & (steps < system.max_steps)

    at = Iterate.at(start.solution, start.residual)
    first = at, unfinished(at), start.steps, start.indefinite
    at, _, *rest = lax.while_loop(proceed, step, first)
    return _Progress(at.solution, at.residual, *rest)
