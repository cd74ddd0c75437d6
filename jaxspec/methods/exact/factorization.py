"""What every factorization of a positive definite matrix answers."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.methods.checks import SLACK, at_round_off
from jaxspec.methods.status import Status, first_failure

# Errors reach twice the estimate, and a log determinant without three good digits is refused.
LOGDET_TOLERANCE = 5e-4
# Columns of the inverse that are held at once: enough to run at the speed of a matrix product.
COLUMNS = 128

type Product = Callable[[Array], Array]
"""X ↦ M X, for a square matrix M."""


class RoundOff(NamedTuple):
    """What rounding each entry does, for B = A scaled to a unit diagonal."""

    logdet: Array
    """The error in log det A: ε tr B⁻¹."""
    inverse: Array
    """The relative error in A⁻¹: ε ‖B⁻¹‖."""

    @property
    def relative(self) -> Array:
        """A bound on the relative error of a form in A⁻¹, which reaches 2.5 times `inverse`."""
        return 3 * self.inverse + jnp.finfo(self.inverse.dtype).eps

    def status(self, size: Array) -> Any:
        """Whether the dtype can hold a log determinant whose terms add up to `size`."""
        holds = (SLACK * self.inverse <= 1) & (self.logdet <= LOGDET_TOLERANCE * size)
        return first_failure((~holds, at_round_off(size.dtype)))


class AbstractFactorization(eqx.Module):
    """A checked factorization. Its answers have derivatives of every order in A."""

    round_off: eqx.AbstractVar[RoundOff]
    status: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def logdet(self) -> Array:
        """log det A."""

    @abc.abstractmethod
    def solve(self, block: Array) -> Array:
        """A⁻¹ X, for a block X of shape (n, m)."""

    @abc.abstractmethod
    def inverse_diagonal(self) -> Array:
        """The diagonal of A⁻¹."""

    def inverse_trace(self) -> Array:
        """tr A⁻¹."""
        return jnp.sum(self.inverse_diagonal())

    @abc.abstractmethod
    def inverse_entries(self, rows: Array, cols: Array) -> Array:
        """The entries of A⁻¹ at two vectors of indices."""


def hermitian_status(skew: Array, squares: Array | int) -> Any:
    """From the entries of (A − Aᴴ)/2, which are NaN where A is not finite, and ‖A‖²_F."""
    asymmetry = jnp.sum((skew * skew.conj()).real)
    # The estimator's tolerance: data that passed through float32 is Hermitian only to 1e-6.
    tolerance = max(200 * float(jnp.finfo(skew.dtype).eps), 1e-6)
    return first_failure(
        (jnp.isnan(asymmetry), Status.not_finite),
        (asymmetry > tolerance**2 * squares, Status.not_hermitian),
    )


def hermitian_solve(product: Product, block: Array, solve: Product) -> Array:
    """`solve(block)`, with the derivatives of A⁻¹X for the Hermitian A of `product`."""
    return lax.custom_linear_solve(
        product, block, lambda _, x: solve(x), lambda _, x: solve(x.conj()).conj()
    )


def entries_by_columns(product: Product, like: Array, rows: Array, cols: Array) -> Array:
    """Entries of the matrix that `product` multiplies by, whose columns are shaped as `like`."""
    width = min(COLUMNS, len(like), len(cols))
    batches = -(-min(len(like), len(cols)) // width)
    wanted, places = jnp.unique(cols, return_inverse=True, size=batches * width, fill_value=-1)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def collect(entries: Array, batch: tuple[Array, Array]) -> tuple[Array, None]:
        number, columns = batch
        image = product(jax.nn.one_hot(columns, len(like), dtype=like.dtype, axis=0))
        return jnp.where(places // width == number, image[rows, places % width], entries), None

    each = jnp.arange(batches), wanted.reshape(batches, width)
    return lax.scan(collect, jnp.zeros(rows.shape, like.dtype), each)[0]
