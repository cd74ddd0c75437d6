"""A real combination of Pauli strings, which multiplies by flipping bits."""

from collections.abc import Iterable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxspec.arrays import floating
from jaxspec.operators.base import AbstractOperator

_MOST_ENTRIES = 2**30
# This many gathers fuse into one pass over the block.
_UNROLL = 32


class _Flips(AbstractOperator):
    """The Hermitian matrix whose entry (b, b xor masks[g]) is values[g, b]."""

    values: Array
    masks: Array

    @property
    def shape(self) -> tuple[int, int]:
        return (self.values.shape[1], self.values.shape[1])

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def matmat(self, block: Array) -> Array:
        block, states = jnp.asarray(block), lax.iota(jnp.int32, len(block))

        def add(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
            values, mask = group
            flipped = block.at[states ^ mask].get(
                mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
            )
            return total + values[:, None] * flipped, None

        zeros = jnp.zeros_like(block, jnp.result_type(self.dtype, block))
        return lax.scan(add, zeros, (self.values, self.masks), unroll=_UNROLL)[0]

    rmatmat = matmat


class PauliSum(AbstractOperator):
    """Σ_t c_t P_t, for real c_t and strings such as "XZI", whose first qubit is most significant.

    Strings that flip the same qubits share one pass over the block, and one vector of 2^qubits
    numbers. The matrix is real if every string has an even number of Ys.

    Args:
        strings: words of equal length over I, X, Y and Z.
        coefficients: a real number for each.

    Example:
        >>> js.operators.PauliSum(["X", "Z"], [2, 1]).to_dense().tolist()
        [[1.0, 2.0], [2.0, -1.0]]
    """

    coefficients: Array
    strings: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, strings: Iterable[str], coefficients: ArrayLike) -> None:
        self.strings = (strings,) if isinstance(strings, str) else tuple(map(str, strings))
        self.coefficients = jnp.atleast_1d(floating(coefficients))
        lengths = set(map(len, self.strings))
        if len(lengths) != 1 or 0 in lengths or not set("".join(self.strings)) <= set("IXYZ"):
            raise ValueError(
                "Pauli strings are one or more words of equal length over I, X, Y and Z, such as "
                f"['ZZI', 'IXI'], not {list(self.strings[:8])}."
            )
        if self.coefficients.shape != (len(self.strings),) or jnp.iscomplexobj(self.coefficients):
            raise ValueError(
                f"A Hermitian sum of {len(self.strings)} strings needs as many real coefficients, "
                f"not {self.coefficients.dtype} of shape {self.coefficients.shape}."
            )
        patterns = len({_mask(string, "XY") for string in self.strings})
        if patterns * self.shape[0] > _MOST_ENTRIES:
            raise ValueError(
                f"{patterns} patterns of flips on {self.qubits} qubits make more than 2³⁰ nonzero "
                "entries, which is the limit. Use fewer qubits."
            )

    @property
    def qubits(self) -> int:
        """The length of each string."""
        return len(self.strings[0])

    @property
    def shape(self) -> tuple[int, int]:
        return (2**self.qubits, 2**self.qubits)

    @property
    def dtype(self) -> np.dtype:
        is_real = all(string.count("Y") % 2 == 0 for string in self.strings)
        return jnp.result_type(self.coefficients.dtype, 1.0 if is_real else 1j)

    def matmat(self, block: Array) -> Array:
        return self.staged().matmat(block)

    rmatmat = matmat

    def staged(self) -> _Flips:
        """⟨b| P |b xor x⟩ = (−i)^y (−1)^|b and z|, for x at X and Y, z at Z and Y, and y Ys."""
        flips = [_mask(string, "XY") for string in self.strings]
        masks, groups = np.unique(flips, return_inverse=True)
        signs = np.array([_mask(string, "ZY") for string in self.strings], np.int32)
        phases = np.array([(1, -1j, -1, 1j)[string.count("Y") % 4] for string in self.strings])
        phases = jnp.asarray(phases if self.dtype.kind == "c" else np.real(phases), self.dtype)
        states = lax.iota(jnp.int32, self.shape[0])

        def add(values: Array, term: tuple[Array, Array, Array]) -> tuple[Array, None]:
            group, sign, weight = term
            odd = lax.population_count(states & sign) & 1
            return values.at[group].add(jnp.where(odd, -weight, weight)), None

        terms = (jnp.asarray(groups), jnp.asarray(signs), phases * self.coefficients)
        values, _ = lax.scan(add, jnp.zeros((len(masks), len(states)), self.dtype), terms)
        return _Flips(values, jnp.asarray(masks, jnp.int32))

    def diagonal(self) -> Array:
        flips = self.staged()
        return jnp.where(flips.masks[0] == 0, flips.values[0], 0)

    def radii(self) -> Array:
        flips = self.staged()
        return jnp.sum(jnp.where(flips.masks[:, None] == 0, 0, abs(flips.values)), axis=0)

    def squares(self, weights: Array) -> Array:
        flips = self.staged()
        sizes = jnp.where(flips.masks[:, None] == 0, 0, (flips.values * flips.values.conj()).real)
        return jnp.sum(weights * _Flips(sizes, flips.masks).matmat(weights[:, None])[:, 0])

    def colors(self, count: int) -> Array | None:
        """Hamming's syndrome: flipping one qubit, or two nearby ones, changes the color."""
        labels = 2 ** (count.bit_length() - 1) - 1
        states = lax.iota(jnp.int32, self.shape[0])
        colors = jnp.zeros_like(states)
        for qubit in range(self.qubits if labels else 0):
            colors ^= (states >> qubit & 1) * (qubit % labels + 1)
        return colors if labels + 1 == count else None

    def symmetrized(self) -> PauliSum:
        return self

    def __repr__(self) -> str:
        return f"PauliSum({len(self.strings)} strings on {self.qubits} qubits, {self.dtype})"


def _mask(string: str, letters: str) -> int:
    return int("".join("01"[letter in letters] for letter in string), 2)
