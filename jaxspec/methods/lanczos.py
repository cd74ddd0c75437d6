"""Stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017): the biased baseline."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec._jax.derivatives import constant, with_adjoint
from jaxspec.arrays import inner, matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import AbstractMethod, Estimate, error_bar
from jaxspec.methods.checks import domain_status, inspect
from jaxspec.methods.exact import divided_differences
from jaxspec.methods.status import combined
from jaxspec.operators import AbstractOperator, Interval
from jaxspec.probes import Colored, Rademacher, positive_integer


class Lanczos(AbstractMethod):
    """Gauss quadrature from `steps` reorthogonalized Lanczos steps on each probe.

    The quadrature's bias is not in the error bar, and only Ritz values are checked against the
    domain of f. Memory grows with `steps`.
    """

    probes: Colored
    steps: int = eqx.field(static=True)

    def __init__(self, probes: int | Colored = 16, steps: int = 30) -> None:
        self.probes = probes if isinstance(probes, Colored) else Rademacher(probes)
        self.steps = positive_integer(steps, "The number of steps")

    def estimate(self, f: SpectralFunction, operator: AbstractOperator, key: Array) -> Estimate:
        rows, (inspection_key, probe_key) = operator.shape[0], jax.random.split(key)
        staged, probes = operator.symmetrized().staged(), self.probes.resolve(rows, None)
        inspection = inspect(constant(staged), inspection_key)
        block = probes.block(probe_key, rows, operator.dtype, 0, probes.size)
        steps = min(self.steps, rows)
        samples, hull = with_adjoint(
            _forward, _backward, (staged, f), block, inspection.scale, steps
        )
        hull, seen = constant(hull), lax.stop_gradient(samples)
        rounding = inspection.rounding(hull)
        unit = jnp.maximum(jnp.max(abs(seen)), jnp.finfo(seen.dtype).tiny)
        variance, freedom = probes.variance(seen / unit)
        floor = 4 * steps**0.5 * rounding * jnp.sum(abs(seen)) / probes.repeats
        noise = 0 * floor if probes.is_exact(rows) else unit * jnp.sqrt(variance)
        stderr, freedom = error_bar(noise, freedom, floor)
        status = combined(inspection.status, domain_status(constant(f), hull, rounding))
        degree, count = jnp.int32(2 * steps - 1), jnp.int32(probes.size)
        value = jnp.sum(samples) / probes.repeats
        return Estimate(value, stderr, status, hull, degree, count, steps * count, freedom, floor)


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
