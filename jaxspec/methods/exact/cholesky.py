"""A = LLᴴ: the checks and the derivatives that the dense and the banded factor share."""

import abc
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec.methods.exact.factorization import (
    AbstractFactorization,
    RoundOff,
    hermitian_solve,
    hermitian_status,
)
from jaxspec.methods.status import Status, combined, first_failure

# The round-off of one small eigenvalue is then missed by a factor of 10 once in 1,000 times.
PROBES = 8


class Elimination(NamedTuple):
    """What Gaussian elimination leaves of A and a block of probes Z."""

    factor: Any
    pivots: Array
    """The diagonal of L, in the order of A's rows. NaN if A is not definite."""
    forms: Array
    """ZᴴA⁻¹Z."""


class AbstractStorage(eqx.Module):
    """A way to hold a Hermitian matrix as an array of `values`, and to eliminate it."""

    @abc.abstractmethod
    def adjoint(self, values: Array) -> Array:
        """The values of Aᴴ."""

    @abc.abstractmethod
    def diagonal(self, values: Array) -> Array:
        """The diagonal of A."""

    @abc.abstractmethod
    def scaled(self, values: Array, scaling: Array) -> Array:
        """The values of D A D, for D = diag(scaling)."""

    @abc.abstractmethod
    def multiply(self, values: Array, block: Array) -> Array:
        """A X."""

    @abc.abstractmethod
    def eliminate(self, values: Array, probes: Array) -> Elimination:
        """The Cholesky factorization."""

    @abc.abstractmethod
    def substitute(self, factor: Any, block: Array) -> Array:
        """A⁻¹ X."""

    @abc.abstractmethod
    def invert(self, factor: Any) -> Array:
        """The entries of A⁻¹ in the places where A has its values."""

    @abc.abstractmethod
    def entries(self, cholesky: Cholesky, rows: Array, cols: Array) -> Array:
        """Any entries of A⁻¹."""


class Cholesky(AbstractFactorization):
    """A Cholesky factor, which is a constant, beside the values that carry the derivatives."""

    storage: AbstractStorage
    values: Array
    factor: Any
    pivots: Array
    round_off: RoundOff
    status: Any

    def __init__(self, storage: AbstractStorage, values: Array) -> None:
        self.storage, self.values = storage, values / 2 + storage.adjoint(values) / 2
        given, hermitian = lax.stop_gradient((values, self.values))
        roots = jnp.sqrt(abs(storage.diagonal(given)))
        probes = roots[:, None] * _scrambled(len(roots), roots.dtype)
        self.factor, self.pivots, forms = storage.eliminate(hermitian, probes.astype(given.dtype))
        self.round_off = _round_off(forms)
        scaling = 1 / jnp.where(roots > 0, roots, 1)
        size = jnp.sum(1 - 2 * jnp.log(self.pivots * scaling))
        skew = storage.scaled(given - hermitian, scaling)
        self.status = combined(
            hermitian_status(skew, len(roots)),
            first_failure((~jnp.isfinite(size), Status.not_positive)),
            self.round_off.status(size),
        )

    def logdet(self) -> Array:
        return _logdet(self.values, self.storage, self.factor, self.pivots)

    def solve(self, block: Array) -> Array:
        product = functools.partial(self.storage.multiply, self.values)
        return hermitian_solve(product, block, lambda x: self.storage.substitute(self.factor, x))

    def inverse(self) -> Array:
        """The entries of A⁻¹ in the places where A has its values."""
        return _inverse(self.values, self.storage, self.factor)

    def inverse_diagonal(self) -> Array:
        return self.storage.diagonal(self.inverse()).real

    def inverse_entries(self, rows: Array, cols: Array) -> Array:
        return self.storage.entries(self, rows, cols)


def _scrambled(rows: int, dtype: np.dtype) -> Array:
    """Fixed probes of variance 1, from MurmurHash3's mixer. `jax.random` would compile longer
    than all the rest."""
    bits = jnp.arange(1, rows * PROBES + 1, dtype=jnp.uint32) * np.uint32(0x9E3779B9)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    return (bits.astype(dtype).reshape(rows, PROBES) * 2.0**-31 - 1) * 3**0.5


def _round_off(forms: Array) -> RoundOff:
    """From ZᴴB⁻¹Z, whose diagonal has mean tr B⁻¹ and whose other entries have variance ‖B⁻¹‖²_F.

    The ratio of the two is ‖B⁻¹‖ if a few eigenvalues are much smaller than the others, or none.
    """
    forms, on_diagonal = jnp.finfo(forms.dtype).eps * abs(forms), np.eye(PROBES, dtype=bool)
    trace = jnp.sum(jnp.where(on_diagonal, forms, 0)) / PROBES
    squares = jnp.sum(jnp.where(on_diagonal, 0, forms**2)) / (PROBES * (PROBES - 1))
    return RoundOff(trace, squares / trace)


@eqx.filter_custom_jvp
def _logdet(values: Array, storage: AbstractStorage, factor: Any, pivots: Array) -> Array:
    return 2 * jnp.sum(jnp.log(pivots))


@_logdet.def_jvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """d log det A = tr A⁻¹dA, which needs A⁻¹ only where A has values."""
    return _logdet(*primals), jnp.sum(_inverse(*primals[:3]).conj() * tangents[0]).real


def _inverse(values: Array, storage: AbstractStorage, factor: Any) -> Array:
    return storage.invert(_moving(values, storage, factor))


@eqx.filter_custom_jvp
def _moving(values: Array, storage: AbstractStorage, factor: Any) -> Any:
    """The factor as a function of the values. Only derivatives of A⁻¹ pay for that."""
    return factor


@_moving.def_jvp
def _moving_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    values, storage, _ = primals
    probes = jnp.zeros((len(storage.diagonal(values)), PROBES), values.dtype)
    return jax.jvp(lambda x: storage.eliminate(x, probes).factor, (values,), tangents[:1])
