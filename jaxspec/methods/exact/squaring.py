"""exp(A) by scaling and squaring, which keeps the small entries that eigenvectors lose."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.arrays import matmul
from jaxspec.functions import SpectralFunction
from jaxspec.methods.exact.diagonalization import AbstractDiagonalization

# A gradient keeps a matrix for each squaring. These reach a spectrum that is 16,000 wide.
_SQUARINGS = 12
# The series is taken on [−2, 2], where it needs this many terms in each precision.
_RADIUS, _TERMS = 2, {32: 15, 64: 24}
# Each squaring doubles the error. Eigenvectors that come within this factor of it are kept.
_MARGIN = 32

type Reading = tuple[Array, ...]
"""Arrays whose last axis runs over the results. The last array holds their relative errors."""


def sharpened(
    found: AbstractDiagonalization,
    f: SpectralFunction,
    reading: Reading,
    read: Callable[[Array, Array], Reading],
) -> Reading:
    """`reading`, or where it errs less, `read` of f(A) and of a bound on each entry's error."""
    if not f.divisible or (matrix := found.matrix()) is None:
        return reading
    lower, upper = found.hull()
    count = jnp.ceil(jnp.log2(jnp.maximum((upper - lower) / (2 * _RADIUS), 1)))

    def squared() -> Reading:
        other = read(*_exponential(f, matrix, (lower + upper) / 2, count))
        better = other[-1] < reading[-1]
        return jax.tree.map(
            lambda new, old: jnp.where(jnp.broadcast_to(better, old.shape), new, old),
            other,
            reading,
        )

    is_poor = jnp.any(reading[-1] > _MARGIN * 2**count * jnp.finfo(count.dtype).eps)
    return lax.cond(is_poor & (count <= _SQUARINGS), squared, lambda: reading)


@functools.partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
def _exponential(
    f: SpectralFunction, matrix: Array, center: Array, count: Array
) -> tuple[Array, Array]:
    """f(A) = (f(c)^(1/m) exp((A − c)/m))^m for m = 2^count, with a running bound on round-off."""
    limits, order = jnp.finfo(matrix.dtype), jnp.round(2**count)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    scaled = (matrix - center * identity) / order

    def horner(pair: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        term = matmul(scaled, pair[0]) / k
        errors = matmul(abs(scaled), pair[1] + limits.eps * abs(pair[0])) / k
        return (identity + term, lax.stop_gradient(errors + limits.eps * identity.real)), None

    def square(power: Array, errors: Array) -> tuple[Array, Array]:
        half = matmul(abs(power) + errors / 2, errors + limits.eps * abs(power) / 2)
        return matmul(power, power), lax.stop_gradient(half + half.T + limits.tiny)

    def step(pair: tuple[Array, Array], done: Array) -> tuple[tuple[Array, Array], None]:
        return lax.cond(done < count, square, lambda *pair: pair, *pair), None

    terms = jnp.arange(_TERMS[limits.bits], 0, -1, dtype=count.dtype)
    series, errors = lax.scan(horner, (identity, 0 * identity.real), terms)[0]
    height = f.root(order)(center)
    start = height * series, lax.stop_gradient(height * errors + limits.tiny)
    return lax.scan(step, start, jnp.arange(_SQUARINGS))[0]
