"""The operator protocol: one product that is required, and knowledge that is optional."""

import abc
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxspec._jax.fusion import stored
from jaxspec.arrays import extremes, floating

# One block of 16 float32 vectors of this length takes 8 GiB, and an estimate holds several.
_MOST_ROWS = 2**27


def require_size(*shape: int) -> None:
    """Refuse a matrix whose vectors could not be held, before any memory is asked for."""
    if max(shape) > _MOST_ROWS and max(shape) > _MOST_ROWS * jax.device_count():
        raise ValueError(
            f"An operator with {max(shape):,} rows or columns is too large: the limit is "
            f"{_MOST_ROWS:,} for each device. Use a smaller matrix, or shard it over more devices."
        )


class Interval(NamedTuple):
    """The closed interval [lower, upper]. An end that is not known is infinite.

    Example:
        >>> [float(end) for end in js.operators.Dense([[3, 1], [1, 3]]).bounds()]
        [2.0, 4.0]
    """

    lower: Array
    upper: Array

    def intersect(self, other: Interval) -> Interval:
        """The tighter of the two at each end. A NaN end counts as unknown."""
        return Interval(jnp.fmax(self.lower, other.lower), jnp.fmin(self.upper, other.upper))

    def plus(self, other: Interval) -> Interval:
        """Weyl's inequality: holds the spectrum of a sum, given one interval for each term."""
        return Interval(self.lower + other.lower, self.upper + other.upper)

    def times(self, other: Interval) -> Interval:
        """Every product of a point of each, with 0 · ∞ = 0."""
        corners = [jnp.where((x == 0) | (y == 0), 0, x * y) for x in self for y in other]
        return Interval(*(functools.reduce(end, corners) for end in (jnp.minimum, jnp.maximum)))


class Preconditioner(NamedTuple):
    """A square `factor` W with W A Wᴴ close to the identity, and `logdet` = −log det WᴴW.

    Example:
        >>> js.operators.Diagonal([4, 16]).preconditioner(key).factor.diagonal().tolist()
        [0.5, 0.25]
    """

    factor: AbstractOperator
    logdet: Array


class AbstractOperator(eqx.Module):
    """A matrix that is known by its product with a block of vectors.

    A subclass gives `shape`, `dtype` and `matmat`. The other methods say what else it knows, and
    each has a default that knows nothing. Arrays in its fields are pytree leaves, so gradients
    reach them.

    Example:
        >>> class Reversal(js.operators.AbstractOperator):
        ...     shape, dtype = (2, 2), np.dtype("float32")
        ...
        ...     def matmat(self, block):
        ...         return block[::-1]
        >>> Reversal().shift(2).to_dense().tolist()
        [[2.0, 1.0], [1.0, 2.0]]
    """

    # A field or a property may fill these, but type checkers would take them for fields.
    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, int]: ...
        @property
        def dtype(self) -> np.dtype: ...
    else:
        shape: eqx.AbstractVar[tuple[int, int]]
        dtype: eqx.AbstractVar[np.dtype]

    # NumPy then leaves `array * operator` and `array @ operator` to the methods below.
    __array_ufunc__ = None

    def __check_init__(self) -> None:
        require_size(*self.shape)

    @abc.abstractmethod
    def matmat(self, block: Array) -> Array:
        """A X, for a block X of shape (columns, m)."""

    def rmatmat(self, block: Array) -> Array:
        """Aᴴ X, for a block X of shape (rows, m)."""
        dtype = jnp.result_type(self.dtype, block)
        _, transpose = jax.vjp(self.matmat, jnp.zeros((self.shape[1], block.shape[1]), dtype))
        return transpose(block.conj().astype(dtype))[0].conj()

    def hermitian_matmat(self, block: Array) -> Array:
        """(A + Aᴴ) X / 2. Override it if the two products can share work."""
        return (self.matmat(block) + self.rmatmat(block)) / 2

    def to_dense(self) -> Array:
        """The matrix as an array."""
        return self.matmat(jnp.eye(self.shape[1], dtype=self.dtype))

    def to_sparse(self) -> Any:
        """The same matrix as one `Sparse` with differentiable values, or None if it is not one."""
        return None

    # What the operator knows. These assume a Hermitian matrix, which the verbs check.

    def diagonal(self) -> Array | None:
        """The exact diagonal, if it costs no more than about one product."""
        return None

    def entries_at(self, rows: Array, cols: Array) -> Array | None:
        """The entries a_ij of any matrix, for index arrays of equal rank that broadcast."""
        return None

    def radii(self) -> Array | None:
        """Gershgorin's radii Σ_{j≠i} |a_ij|, or upper bounds on them."""
        return None

    def squares(self, weights: Array) -> Array | None:
        """Σ_{i≠j} |a_ij|² w_i w_j for a vector w ≥ 0: with the diagonal, this gives tr A².

        Weigh the entries before squaring them, or a matrix of scale 1e20 overflows float32.
        """
        return None

    def column_squares(self, weights: Array) -> Array | None:
        """Σ_i w_i |a_ij|² for each column j of any matrix: the diagonal of Aᴴ diag(w) A."""
        return None

    def bounds(self) -> Interval:
        """An interval that provably holds the spectrum: by default, Gershgorin's."""
        diagonal, radii = self.diagonal(), self.radii()
        if diagonal is None or radii is None:
            infinity = jnp.asarray(jnp.inf, self.real_dtype)
            return Interval(-infinity, infinity)
        return Interval(*extremes(diagonal.real - radii, diagonal.real + radii))

    def positions(self) -> Array | None:
        """A place on a line for each row, if rows are coupled most to those nearest on it."""
        return None

    def colors(self, count: int) -> Array | None:
        """A color below `count` for each row, from structure alone: nearby rows differ."""
        positions = self.positions()
        if positions is None:
            return None
        cycle = jnp.arange(len(positions)) % count
        return jnp.zeros_like(cycle).at[jnp.argsort(positions)].set(cycle)

    def fitted_colors(self, count: int) -> Array | None:
        """Colors that may also weigh the values of the entries. `prepare` pays for these."""
        return self.colors(count)

    def preconditioner(self, key: Array, shift: Array | None = None) -> Preconditioner | None:
        """A preconditioner for the positive definite A + diag(shift), cheap enough for one use.

        `shift` is a scalar or a vector. Unless a subclass knows better, the choice is left to
        `jaxspec.preconditioners.choice`.
        """
        return default_preconditioner(self, key, shift)

    # How the operator wants to be run.

    @property
    def is_dense(self) -> bool:
        """Whether a product costs a pass over every entry, so that set-up may cost one too."""
        return any(child.is_dense for child in self._children())

    def staged(self) -> AbstractOperator:
        """The same matrix with the work that all products share done now, ahead of a loop.

        The result need only multiply: ask the original what it knows.
        """
        return self._map_children(lambda child: child.staged())

    def sharded(self, axis: str) -> AbstractOperator:
        """The same matrix with its rows, or its data, spread over an axis of the current mesh."""
        return self._map_children(lambda child: child.sharded(axis))

    def symmetrized(self) -> AbstractOperator:
        """The same Hermitian matrix, with the derivatives of (A + Aᴴ)/2."""
        return hermitian_part(self)

    # Algebra.

    def shift(self, shift: ArrayLike) -> AbstractOperator:
        """A + shift · I."""
        if self.shape[0] != self.shape[1]:
            raise ValueError(f"Only a square operator can be shifted; this one is {self.shape}.")
        return shifted(self, self._scalar(shift, "For a vector d, write A + Diagonal(d)."))

    def with_bounds(
        self, lower: ArrayLike | None = None, upper: ArrayLike | None = None
    ) -> AbstractOperator:
        """The same matrix, with a claim about its spectrum that the verbs check."""
        lower, upper = -jnp.inf if lower is None else lower, jnp.inf if upper is None else upper
        ends = (jnp.asarray(end, self.real_dtype) for end in (lower, upper))
        return bounded(self, Interval(*ends))

    @property
    def H(self) -> AbstractOperator:
        """The conjugate transpose."""
        return adjoint(self)

    @property
    def T(self) -> AbstractOperator:
        """The transpose."""
        return self.H if self.dtype == self.real_dtype else conjugate(self.H)

    def __add__(self, other: Any) -> AbstractOperator:
        return summed(self, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> AbstractOperator:
        return summed(self, other, negate=True)

    def __rsub__(self, other: Any) -> AbstractOperator:
        return -self + other

    def __neg__(self) -> AbstractOperator:
        return self * -1

    def __mul__(self, factor: ArrayLike) -> AbstractOperator:
        return scaled(self, self._scalar(factor, "For a matrix product, write A @ B."))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> AbstractOperator:
        return scaled(self, 1 / self._scalar(divisor, "For A⁻¹b, call solve(A, b)."))

    @overload
    def __matmul__(self, other: AbstractOperator) -> AbstractOperator: ...
    @overload
    def __matmul__(self, other: ArrayLike) -> Array: ...
    def __matmul__(self, other: Any) -> AbstractOperator | Array:
        return multiplied(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return (self.T @ floating(other).T).T

    def __repr__(self) -> str:
        parts = "".join(f", {child!r}" for child in self._children())
        return f"{type(self).__name__}({self.shape[0]}×{self.shape[1]} {self.dtype}{parts})"

    @property
    def real_dtype(self) -> np.dtype:
        """The dtype of the eigenvalues."""
        return jnp.finfo(self.dtype).dtype

    @property
    def proves_bounds(self) -> bool:
        """False if `bounds` rests on a claim, which the verbs must then check."""
        return all(child.proves_bounds for child in self._children())

    def _scalar(self, value: ArrayLike, remedy: str) -> Array:
        if np.ndim(value) != 0:
            raise ValueError(f"Expected a scalar, not shape {np.shape(value)}. {remedy}")
        # As in NumPy's float32 arithmetic with Python numbers, a scalar keeps the precision.
        dtype = jnp.result_type(self.dtype, 1j) if jnp.iscomplexobj(value) else self.real_dtype
        return floating(value, dtype)

    def _between(self, block: Array) -> Array:
        """The result of one product, for the next. A dense product stores its own."""
        return block if self.is_dense else stored(block)

    def _is_child(self, node: Any) -> bool:
        return node is not self and isinstance(node, AbstractOperator)

    def _children(self) -> list[AbstractOperator]:
        return list(filter(self._is_child, jax.tree.leaves(self, is_leaf=self._is_child)))

    def _map_children(self, fn: Callable[[Any], AbstractOperator]) -> Self:
        return jax.tree.map(
            lambda node: fn(node) if self._is_child(node) else node, self, is_leaf=self._is_child
        )


# What the methods above build. These generic functions dispatch on the operator's type, and get
# their rules from the files that know the types: arithmetic.py, and preconditioners/choice.py.


@functools.singledispatch
def summed(A: AbstractOperator, other: Any, negate: bool = False) -> AbstractOperator:
    """A ± other, for a matrix of any kind."""
    raise NotImplementedError


@functools.singledispatch
def multiplied(A: AbstractOperator, other: Any) -> Any:
    """A @ other: an array for an array, and otherwise an operator."""
    raise NotImplementedError


@functools.singledispatch
def scaled(A: AbstractOperator, factor: Array) -> AbstractOperator:
    """factor · A, for a scalar."""
    raise NotImplementedError


@functools.singledispatch
def shifted(A: AbstractOperator, amount: Array) -> AbstractOperator:
    """A + diag(amount), for a scalar or a vector."""
    raise NotImplementedError


@functools.singledispatch
def adjoint(A: AbstractOperator) -> AbstractOperator:
    """Aᴴ."""
    raise NotImplementedError


@functools.singledispatch
def conjugate(A: AbstractOperator) -> AbstractOperator:
    """The entrywise conjugate."""
    raise NotImplementedError


@functools.singledispatch
def hermitian_part(A: AbstractOperator) -> AbstractOperator:
    """A, with the derivatives of (A + Aᴴ)/2."""
    raise NotImplementedError


@functools.singledispatch
def bounded(A: AbstractOperator, claim: Interval) -> AbstractOperator:
    """A, with a claim about its spectrum."""
    raise NotImplementedError


@functools.singledispatch
def default_preconditioner(
    A: AbstractOperator, key: Array, shift: Array | None
) -> Preconditioner | None:
    """The library's choice of preconditioner for A + diag(shift)."""
    raise NotImplementedError
