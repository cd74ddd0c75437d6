"""Random vectors v whose outer products v vᴴ sum, in the mean, to the identity."""

import math
import numbers
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax.fusion import stored

__all__ = ["Colored", "Rademacher"]

# Fewer rows leave too few terms in each color for two repeats to estimate its variance.
_ROWS_FOR_EACH_COLOR = 64
_MOST_COLORS = 32
_MOST_PROBES, _MOST_ENTRIES = 2**20, 2**32


class Colored(eqx.Module):
    """`repeats` probes of random signs on each color, zero elsewhere.

    The variance of the trace is 2 Σ |f(A)_ij|² / repeats, over the pairs i ≠ j of one color.

    Args:
        colors: An integer from 0 for each row. Strongly coupled rows should differ.
        repeats: The probes on each color. An error bar needs two.
        count: The number of colors, which is needed if they are traced.

    Example:
        >>> js.probes.Colored(np.arange(100) % 4, repeats=3).size
        12
    """

    colors: Array | None
    repeats: int = eqx.field(static=True)
    count: int = eqx.field(static=True)

    def __init__(
        self, colors: ArrayLike | None, repeats: int = 2, count: int | None = None
    ) -> None:
        self.repeats = positive_integer(repeats, "The number of probes", _MOST_PROBES)
        if count is None:
            labels = np.asarray(colors)
            if labels.ndim != 1 or labels.dtype.kind not in "iub":
                raise ValueError("`colors` is a vector with one integer for each row.")
            distinct, colors = np.unique(labels, return_inverse=True)
            count = max(len(distinct), 1)
        self.count = positive_integer(count, "The number of colors")
        self.colors = None if colors is None else jnp.asarray(colors, jnp.int32) % self.count

    @property
    def size(self) -> int:
        """The number of probes."""
        return self.count * self.repeats

    @property
    def is_plain(self) -> bool:
        """Whether the estimator should leave out its control variates and deflation."""
        return False

    def is_exact(self, rows: int) -> bool:
        """Whether the probes are the columns of the identity."""
        return self.colors is None and self.count == rows

    def coloring(self, colors: Callable[[int], Array | None], rows: int) -> None:
        """Nothing: this scheme has its own colors."""

    def with_repeats(self, least: int) -> Colored:
        """This scheme, as it was given."""
        return self

    def resolve(self, rows: int, colors: Array | None) -> Colored:
        """This scheme, or the columns of the identity if there are no more of those."""
        if self.colors is not None and self.colors.shape != (rows,):
            raise ValueError(f"The probes color {len(self.colors)} rows; the matrix has {rows}.")
        return Colored(None, 1, rows) if rows <= self.size else self

    def block(self, key: Array, rows: int, dtype: np.dtype, first: ArrayLike, width: int) -> Array:
        """Probes `first` to `first + width`, of shape (rows, width); zero past the last one.

        The repeats of a color are adjacent. A probe depends only on the key and its own number.
        """
        color, repeat = jnp.divmod(first + jnp.arange(width, dtype=jnp.int32), self.repeats)
        colors = jnp.arange(rows) % self.count if self.colors is None else self.colors
        mask = (colors[:, None] == color[None, :]).astype(dtype)
        return mask if self.is_exact(rows) else mask * self._signs(key, rows, dtype, repeat)

    def standard_error(self, samples: Array) -> tuple[Array, Array]:
        """The standard error of Σ samples / repeats, with one sample for each probe, and its
        degrees of freedom (Welch, 1947)."""
        if self.repeats == 1:
            return jnp.full((), jnp.inf, samples.dtype), jnp.ones((), samples.dtype)
        unit = jnp.maximum(jnp.max(abs(samples)), jnp.finfo(samples.dtype).tiny)
        each = jnp.var((samples / unit).reshape(self.count, self.repeats), axis=1, ddof=1)
        shares = each / jnp.where(each.sum() > 0, each.sum(), 1)
        freedom = (self.repeats + 1) / jnp.maximum(jnp.sum(shares**2), 1 / self.count) - 2
        freedom = jnp.minimum(freedom, self.count * (self.repeats - 1))
        return unit * jnp.sqrt(each.sum() / self.repeats), freedom

    def _signs(self, key: Array, rows: int, dtype: np.dtype, repeat: Array) -> Array:
        """±1, or the four complex units. One random word serves a row for sixteen repeats."""
        word, place = jnp.divmod(repeat, 16)

        def draw(index: Array) -> Array:
            return jax.random.bits(jax.random.fold_in(key, index), (rows,), jnp.uint32)

        if self.repeats <= 16:
            # XLA would otherwise draw the word again for each column.
            bits = stored(jax.random.bits(key, (rows,), jnp.uint32))[:, None]
        else:
            words, where = jnp.unique(word, size=math.ceil(len(word) / 16) + 3, return_inverse=True)
            bits = jax.vmap(draw, out_axes=1)(words)[:, where]
        bits = bits >> (2 * place).astype(jnp.uint32)[None, :]
        signs = jnp.where(bits & 1, -1, 1).astype(dtype)
        return signs * jnp.where(bits & 2, 1j, 1).astype(dtype) if dtype.kind == "c" else signs


class Rademacher(Colored):
    """Probes of random signs with no variance reduction: the paper's estimator.

    The variance of the trace is 2 Σ_{i≠j} |f(A)_ij|² / count.

    Args:
        count: The number of probes.

    Example:
        >>> js.Chebyshev(js.probes.Rademacher(8)).probes.size
        8
    """

    def __init__(self, count: int) -> None:
        super().__init__(None, count, 1)

    @property
    def is_plain(self) -> bool:
        return True


class ProbeCount(eqx.Module):
    """A number of probes, to be split into as many colors as the operator and the count allow."""

    size: int = eqx.field(static=True)
    count: int = eqx.field(static=True)

    def __init__(self, size: int, least_repeats: int = 2) -> None:
        self.size = positive_integer(size, "The number of probes", _MOST_PROBES)
        most = min(self.size // least_repeats, _MOST_COLORS)
        self.count = max((k for k in range(1, most + 1) if self.size % k == 0), default=1)

    def with_repeats(self, least: int) -> ProbeCount:
        """The same number of probes, with at least so many on each color."""
        return ProbeCount(self.size, least)

    def coloring(self, colors: Callable[[int], Array | None], rows: int) -> Array | None:
        """What an operator's method `colors` returns, if coloring would pay."""
        pays = self.count > 1 and rows >= _ROWS_FOR_EACH_COLOR * self.count
        return colors(self.count) if pays else None

    def resolve(self, rows: int, colors: Array | None) -> Colored:
        """The scheme for a matrix with `rows` rows and that `coloring`."""
        count = 1 if colors is None else self.count
        return Colored(colors, self.size // count, count).resolve(rows, None)


def independent(key: Array, count: int) -> list[Array]:
    """`count` keys of the Philox generator, which XLA compiles to one kernel, not a dozen.

    Any two different keys of a counter-based generator give independent streams.
    """
    words = jax.random.key_data(key)
    words = words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
    masks = np.random.SeedSequence(0).generate_state(2 * count).reshape(count, 2)
    return [jax.random.wrap_key_data(words ^ mask, impl="philox4x32") for mask in masks]


def positive_integer(value: object, name: str, most: int = 2**31 - 1) -> int:
    """`value`, which sets a shape, as a Python integer."""
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole Python number of 1 or more, not {value!r}.")
    if int(value) > most:
        raise ValueError(f"{name} is limited to {most:,}, but it is {int(value):,}. Lower it.")
    return int(value)


def require_room(rows: int, width: int, remedy: str) -> None:
    """Refuse a block that no device could hold several times over."""
    if rows * width > _MOST_ENTRIES:
        raise ValueError(
            f"This call would hold {width:,} probes of {rows:,} numbers each, and the limit is "
            f"{_MOST_ENTRIES:,} numbers on each device. {remedy}"
        )
