"""Covariance functions k(x, x′) of two points, each a vector of coordinates."""

import abc
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec.applications.gp import matern
from jaxspec.arrays import floating


class Guess(NamedTuple):
    """Starting values that the data suggest."""

    lengthscale: float
    lengthscales: np.ndarray
    """One for each coordinate."""
    variance: float


class AbstractKernel(eqx.Module):
    """A kernel that can be added and multiplied. `fit` trains its arrays, and keeps their signs.

    A subclass defines `__call__`. In a sum or a product, a number is a constant kernel.

    Example:
        >>> from jaxspec.applications import gp
        >>> gp.RBF(3.0) + 2
        (RBF(lengthscale=3, variance=1) + 2)
    """

    @abc.abstractmethod
    def __call__(self, left: Array, right: Array) -> Array:
        """The covariance of f at two points."""

    @property
    def is_stationary(self) -> bool:
        """Whether k is known to depend on x − x′ alone."""
        return False

    @property
    def is_separable(self) -> bool:
        """Whether k is known to be a product of one kernel for each coordinate."""
        return False

    def guessed(self, guess: Guess) -> Self:
        """A kernel of this form with the guessed values, where it has a place for them."""
        return self

    def moved(self, step: Any) -> Self:
        """The kernel after a step in the logarithms of its parameters."""
        factors = jax.tree.map(jnp.exp, step)
        return jax.tree.map(lambda x, y: x if y is None else x * y, self, factors, is_leaf=_is_none)

    def __add__(self, other: Any) -> AbstractKernel:
        # Python's `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else Sum(self, as_kernel(other))

    def __mul__(self, other: Any) -> AbstractKernel:
        return Product(self, as_kernel(other))

    __radd__, __rmul__ = __add__, __mul__


class _Radial(AbstractKernel):
    """variance · correlation(r²), with r = ‖(x − x′) / lengthscale‖."""

    lengthscale: Array
    variance: Array

    def __init__(self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        self.lengthscale = positive(lengthscale, "lengthscale", most_axes=1)
        self.variance = positive(variance, "variance")

    @abc.abstractmethod
    def correlation(self, square: Array) -> Array:
        """k / variance, given r²."""

    def __call__(self, left: Array, right: Array) -> Array:
        offset = jnp.atleast_1d(left - right)
        if self.lengthscale.size not in (1, len(offset)):
            raise ValueError(
                f"The kernel has {self.lengthscale.size} length scales, but the points have "
                f"{len(offset)} coordinates. Give one length scale, or one for each coordinate."
            )
        return self.variance * self.correlation(jnp.sum((offset * (1 / self.lengthscale)) ** 2))

    @property
    def is_stationary(self) -> bool:
        return True

    def guessed(self, guess: Guess) -> Self:
        lengths = guess.lengthscales if self.lengthscale.size > 1 else guess.lengthscale
        values = (
            jnp.full_like(self.lengthscale, lengths),
            jnp.full_like(self.variance, guess.variance),
        )
        return eqx.tree_at(lambda kernel: (kernel.lengthscale, kernel.variance), self, values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments()})"

    def _arguments(self) -> str:
        return f"lengthscale={_shown(self.lengthscale)}, variance={_shown(self.variance)}"


class RBF(_Radial):
    """variance · exp(−r²/2), with r = ‖(x − x′) / lengthscale‖.

    Args:
        lengthscale: A positive number, or one for each coordinate (ARD).
        variance: The value at r = 0.

    Example:
        >>> from jaxspec.applications import gp
        >>> print(f"{gp.RBF(2.0)(0.0, 2.0):.4f}")
        0.6065
    """

    def correlation(self, square: Array) -> Array:
        return jnp.exp(-square / 2)

    @property
    def is_separable(self) -> bool:
        return True


class Matern(_Radial):
    """variance · 2¹⁻ᵛ s^ν K_ν(s) / Γ(ν), with s = √(2ν) ‖(x − x′) / lengthscale‖.

    Its derivatives in x of order below 2ν exist, and are right, where x = x′ too.

    Args:
        nu: The smoothness ν: 0.5, 1, 1.5, … or 4.5.
        lengthscale: A positive number, or one for each coordinate (ARD).
        variance: The value at r = 0.

    Example:
        >>> from jaxspec.applications import gp
        >>> print(f"{gp.Matern(0.5)(0.0, 1.0):.4f}")
        0.3679
    """

    nu: float = eqx.field(static=True)

    def __init__(
        self, nu: float = 1.5, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0
    ) -> None:
        if not (isinstance(nu, numbers.Real) and 0 < float(nu) < 5 and float(nu) % 0.5 == 0):
            raise ValueError(f"`nu` is 0.5, 1, 1.5, … or 4.5, not {nu}. For ∞, use RBF.")
        super().__init__(lengthscale, variance)
        self.nu = float(nu)

    def correlation(self, square: Array) -> Array:
        return matern.correlation(self.nu, square)

    def _arguments(self) -> str:
        return f"nu={self.nu}, {super()._arguments()}"


class Custom(AbstractKernel):
    """`function(x, x′, **parameters)`, whose positive `parameters` are trained by `fit`.

    Args:
        function: A positive semidefinite function of two vectors of coordinates, written with JAX.
        **parameters: Its positive arguments, as numbers or arrays.

    Example:
        >>> from jaxspec.applications import gp
        >>> linear = gp.Custom(lambda a, b, scale: scale * a @ b, scale=2.0)
        >>> print(linear(jnp.ones(3), jnp.ones(3)))
        6.0
    """

    function: Callable[..., Array] = eqx.field(static=True)
    parameters: dict[str, Array]

    def __init__(self, function: Callable[..., Array], /, **parameters: ArrayLike) -> None:
        self.function = function
        self.parameters = {name: positive(x, name, most_axes=32) for name, x in parameters.items()}

    def __call__(self, left: Array, right: Array) -> Array:
        return jnp.reshape(self.function(left, right, **self.parameters), ())

    def __repr__(self) -> str:
        values = "".join(f", {name}={_shown(x)}" for name, x in self.parameters.items())
        return f"Custom({getattr(self.function, '__name__', self.function)}{values})"


class Constant(AbstractKernel):
    """What a number becomes in a sum or a product of kernels."""

    variance: Array

    def __call__(self, left: Array, right: Array) -> Array:
        return self.variance

    @property
    def is_stationary(self) -> bool:
        return True

    @property
    def is_separable(self) -> bool:
        return True

    def guessed(self, guess: Guess) -> Constant:
        return Constant(jnp.full_like(self.variance, guess.variance))

    def __repr__(self) -> str:
        return _shown(self.variance)


class Plain(AbstractKernel):
    """Any other callable. If it is a pytree, `fit` trains its arrays without constraint."""

    function: Callable[[Array, Array], Any]

    def __call__(self, left: Array, right: Array) -> Array:
        return jnp.reshape(self.function(left, right), ())

    def moved(self, step: Any) -> Plain:
        return eqx.apply_updates(self, step)


class _Pair(AbstractKernel):
    left: AbstractKernel
    right: AbstractKernel

    @property
    def is_stationary(self) -> bool:
        return self.left.is_stationary and self.right.is_stationary

    def moved(self, step: Any) -> Self:
        return type(self)(self.left.moved(step.left), self.right.moved(step.right))


class Sum(_Pair):
    """left + right."""

    def __call__(self, left: Array, right: Array) -> Array:
        return self.left(left, right) + self.right(left, right)

    def guessed(self, guess: Guess) -> Sum:
        # Terms that started alike would stay alike.
        shorter = Guess(guess.lengthscale / 2, guess.lengthscales / 2, guess.variance / 2)
        longer = Guess(4 * guess.lengthscale, 4 * guess.lengthscales, guess.variance / 2)
        return Sum(self.left.guessed(shorter), self.right.guessed(longer))

    def __repr__(self) -> str:
        return f"({self.left!r} + {self.right!r})"


class Product(_Pair):
    """left · right."""

    def __call__(self, left: Array, right: Array) -> Array:
        return self.left(left, right) * self.right(left, right)

    @property
    def is_separable(self) -> bool:
        return self.left.is_separable and self.right.is_separable

    def guessed(self, guess: Guess) -> Product:
        left = self.left.guessed(guess)
        remaining = guess if left is self.left else guess._replace(variance=1.0)
        return Product(left, self.right.guessed(remaining))

    def __repr__(self) -> str:
        return f"{self.left!r} * {self.right!r}"


def as_kernel(kernel: Any) -> AbstractKernel:
    """A kernel from a kernel, a function of two points or a positive number."""
    if isinstance(kernel, type):
        raise TypeError(f"Pass a kernel, not its class: {kernel.__name__}().")
    if isinstance(kernel, AbstractKernel):
        return kernel
    return Plain(kernel) if callable(kernel) else Constant(positive(kernel, "A constant kernel"))


def positive(value: Any, name: str, most_axes: int = 0) -> Array:
    """`value` as a floating array, which must be positive and finite if it is not traced."""
    with jax.ensure_compile_time_eval():
        array = floating(value)
    if array.ndim > most_axes:
        kind = "a scalar or a vector" if most_axes else "a scalar"
        raise ValueError(f"{name} is {kind}, not an array of shape {array.shape}.")
    if not isinstance(array, Tracer) and not all(0 < x < np.inf for x in _extremes(array)):
        raise ValueError(f"{name} must be positive and finite in {array.dtype}, not {value}.")
    return array


def _extremes(array: Array) -> tuple[float, float]:
    return np.min(np.asarray(array), initial=1), np.max(np.asarray(array), initial=1)


def _is_none(node: Any) -> bool:
    return node is None


def _shown(value: Any) -> str:
    if not eqx.is_array(value) or isinstance(value, Tracer):
        return repr(value)
    return np.array2string(np.asarray(value), formatter={"all": "{:.4g}".format}, separator=", ")
