"""Stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017): the biased baseline."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant, with_adjoint
from jaxspec._jax.staging import stage
from jaxspec.arrays import inner, matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import AbstractMethod, Key
from jaxspec.methods.checks import as_key, domain_status, inspect
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact.calculus import divided_differences
from jaxspec.methods.status import combined
from jaxspec.methods.tolerance import Tolerance, drawn
from jaxspec.operators import AbstractOperator, Interval
from jaxspec.probes import Colored, Rademacher, independent, positive_integer, require_room


class Lanczos(AbstractMethod):
    """Gauss quadrature from `steps` reorthogonalized Lanczos steps on each probe.

    vᴴf(A)v ≈ ‖v‖² e₁ᵀf(T)e₁ for the tridiagonal T. That bias is not in the error bar, and only Ritz
    values are checked against the domain of f. It estimates traces and nothing else.

    Args:
        probes: A count, or a scheme from `jaxspec.probes`.
        steps: The products for each probe. Memory grows with them.

    Example:
        >>> print(f"{js.logdet(2 * np.eye(3), key=key, method=js.Lanczos(steps=2)):.3f}")
        2.079
    """

    probes: Colored
    steps: int = eqx.field(static=True)

    def __init__(self, probes: int | Colored = 16, steps: int = 30) -> None:
        self.probes = probes if isinstance(probes, Colored) else Rademacher(probes)
        self.steps = positive_integer(steps, "The number of steps", 2**12)

    def trace(
        self, f: SpectralFunction, A: AbstractOperator, key: Key, tolerance: Tolerance | None = None
    ) -> Estimate:
        return drawn(_quadrature, (self, f, A), as_key(key), tolerance)


@stage
def _quadrature(method: Lanczos, f: SpectralFunction, A: AbstractOperator, key: Array) -> Estimate:
    rows, (inspection_key, probe_key) = A.shape[0], independent(key, 2)
    staged, probes = A.symmetrized().staged(), method.probes.resolve(rows, None)
    inspection, steps = inspect(constant(staged), inspection_key), min(method.steps, rows)
    require_room(rows * steps, probes.size, "Lower `probes` or `steps`.")
    block = probes.block(probe_key, rows, A.dtype, 0, probes.size)
    samples, hull = with_adjoint(_forward, _backward, (staged, f), block, inspection.scale, steps)
    hull, seen = constant((hull, samples))
    rounding, magnitude = inspection.rounding(hull), jnp.sum(abs(seen)) / probes.repeats
    scatter, freedom = probes.standard_error(seen)
    return Estimate.of(
        "lanczos",
        jnp.sum(samples) / probes.repeats,
        combined(inspection.status, domain_status(constant(f), hull, rounding)),
        hull,
        degree=jnp.int32(2 * steps - 1),
        probes=jnp.int32(probes.size),
        matvecs=jnp.int32(steps * probes.size),
        scatter=jnp.zeros_like(scatter) if probes.is_exact(rows) else scatter,
        freedom=freedom,
        floor=4 * steps**0.5 * rounding * magnitude,
        magnitude=magnitude,
    )


class _Krylov(NamedTuple):
    """For each probe, the Lanczos basis and the eigenpairs of its tridiagonal matrix."""

    basis: Array  # (steps, rows, probes)
    nodes: Array  # (probes, steps)
    vectors: Array  # (probes, steps, steps)
    masses: Array  # (probes,): ‖v‖²
    hull: Interval

    def integrate(self, f: SpectralFunction) -> Array:
        f = f.below(lax.stop_gradient(self.hull.upper))
        return self.masses * jnp.sum(self.vectors[:, 0] ** 2 * f(self.nodes), axis=1)


def _krylov(
    operator: AbstractOperator, f: SpectralFunction, block: Array, scale: Array, steps: int
) -> _Krylov:
    breakdown = 64 * jnp.finfo(scale.dtype).eps

    def normalized(block: Array, least: Array | float) -> tuple[Array, Array]:
        squares = inner(block, block)
        alive = squares > least**2
        norms = jnp.sqrt(jnp.where(alive, squares, 1))
        return block * (alive / norms)[None, :], alive * norms

    def step(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], tuple]:
        basis, current = carry
        basis = basis.at[index].set(current)
        image = operator.matmat(current) / scale
        alpha, size = inner(current, image), jnp.sqrt(lax.stop_gradient(inner(image, image)))
        image -= alpha[None, :] * current
        for _ in range(2):
            image -= jnp.sum(basis * jnp.sum(basis.conj() * image[None], 1, keepdims=True), axis=0)
        # After a breakdown the vectors are zero, and the rest of the matrix is cut off.
        following, beta = normalized(image, breakdown * size)
        return (basis, following), (alpha, beta, inner(current, current) > 0.5)

    start, norms = normalized(block, 0.0)
    basis = jnp.zeros((steps, *block.shape), block.dtype)
    (basis, _), (alphas, betas, alive) = lax.scan(step, (basis, start), jnp.arange(steps))
    # Any Rayleigh quotient can stand in on the part that is cut off: it has no weight.
    alphas = jnp.where(alive, alphas, alphas[0, jnp.argmax(norms)])
    below = jax.vmap(lambda beta: jnp.diag(beta[:-1], -1), in_axes=1)(betas)
    nodes, vectors = jnp.linalg.eigh(jax.vmap(jnp.diag, in_axes=1)(alphas) + below + below.mT)
    nodes = scale * nodes
    inside = jnp.clip(nodes, *constant(f).support(nodes.dtype))
    return _Krylov(basis, inside, vectors, norms**2, Interval(nodes.min(), nodes.max()))


def _forward(inputs: tuple, block: Array, scale: Array, steps: int) -> tuple:
    operator, f = inputs
    krylov = _krylov(operator, f, block, scale, steps)
    return (krylov.integrate(f), krylov.hull), krylov


def _backward(krylov: _Krylov, cotangents: tuple, moving: tuple, inputs: tuple, *_: Any) -> tuple:
    """The gradient in A is Q L Qᴴ, where L is that of e₁ᵀf(T)e₁ in the tridiagonal T."""
    leaves, rest = eqx.partition(inputs, moving)
    f = inputs[1].below(krylov.hull.upper)
    first = krylov.vectors[:, 0]
    middle = jax.vmap(lambda nodes: divided_differences(f, nodes))(krylov.nodes)
    middle *= (cotangents[0] * krylov.masses)[:, None, None] * first[:, :, None] * first[:, None, :]
    middle = matmul(krylov.vectors, matmul(middle, krylov.vectors.mT))
    mixed = jnp.einsum("pij,jrp->rip", middle, krylov.basis, precision="highest")
    rows = len(mixed)

    def surrogate(leaves: tuple) -> Array:
        operator, f = eqx.combine(leaves, rest)
        images = operator.matmat(krylov.basis.swapaxes(0, 1).reshape(rows, -1))
        through_matrix = jnp.sum(inner(mixed.reshape(rows, -1), images))
        return through_matrix + jnp.sum(cotangents[0] * krylov.integrate(f))

    return jax.grad(surrogate)(leaves)
