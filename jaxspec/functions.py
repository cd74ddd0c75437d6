"""The function f of a spectral sum tr f(A), and where it is defined.

Example:
    >>> from jaxspec.functions import exp, inverse, log, xlogx
    >>> [round(float(f(2.0)), 3) for f in (exp, inverse, log, xlogx)]
    [7.389, 0.5, 0.693, 1.386]
"""

import enum
import math
from collections.abc import Callable
from typing import ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxspec._jax.closures import Closure
from jaxspec.operators import Interval

__all__ = ["SpectralFunction", "exp", "inverse", "log", "power", "xlogx"]

_REAL_LINE = (-math.inf, math.inf)
_HALF_LINE = (0.0, math.inf)


class Congruence(enum.Enum):
    """The identities that let a function be preconditioned, or read off a Cholesky factor."""

    DETERMINANT = "tr f(A) = tr f(W A Wᴴ) − 2 log |det W|"
    SANDWICH = "f(A) = Wᴴ f(W A Wᴴ) W"


class SpectralFunction(eqx.Module):
    """A real function of one eigenvalue, written with JAX, that is smooth inside `domain`.

    An end of the domain belongs to it if the function is finite there. A plain callable needs no
    wrapping unless it has a singularity away from 0: one at 0 is found by evaluating it.

    Example:
        >>> f = js.functions.SpectralFunction(jnp.log1p, domain=(-1, None))
        >>> print(f"{js.spectral_sum(f, 2 * np.eye(3)):.3f}")
        3.296
    """

    fn: Callable[[Array], Array]
    domain: tuple[float, float] = eqx.field(static=True, default=_REAL_LINE)

    def __init__(
        self, fn: Callable[[Array], Array], domain: tuple[float | None, float | None] = _REAL_LINE
    ) -> None:
        lower, upper = domain
        is_pytree = isinstance(fn, Partial | eqx.Module)
        self.fn = cast(Callable, fn if is_pytree else Partial(fn))
        self.domain = (
            -math.inf if lower is None else float(lower),
            math.inf if upper is None else float(upper),
        )
        if not self.domain[0] < self.domain[1]:
            raise ValueError(f"A domain is (lower, upper) with lower < upper, not {domain}.")

    def __call__(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        return jax.vmap(self.fn)(x.ravel()).reshape(x.shape)

    def derivative(self, x: Array) -> Array:
        """f′ at each entry of x."""
        return jax.jvp(self, (x,), (jnp.ones_like(x),))[1]

    def support(self, dtype: np.dtype) -> Interval:
        """The domain, cut at 0 if the function has a pole there or is undefined on one side."""
        lower, upper = (jnp.asarray(end, dtype) for end in self.domain)
        if self.domain != _REAL_LINE:
            return Interval(lower, upper)
        left, middle, right = self(jnp.array([-1, 0, 1], dtype) * jnp.finfo(dtype).eps)
        negative = jnp.isnan(right) & ~jnp.isnan(left)
        positive = ~jnp.isnan(right) & (jnp.isnan(left) | jnp.isinf(middle) & jnp.isfinite(right))
        return Interval(jnp.where(positive, 0, lower), jnp.where(negative, 0, upper))

    def below(self, upper: Array) -> SpectralFunction:
        """The function to sum, once the spectrum is known to end at `upper`."""
        return self

    def traced(self, dtype: np.dtype) -> SpectralFunction:
        """The same function for one dtype, with all that it closes over as pytree leaves."""

        def scalar(x: Array) -> Array:
            y = jnp.asarray(self.fn(x))
            if y.shape != () or jnp.iscomplexobj(y):
                raise TypeError(
                    f"f must map a real scalar to a real scalar, but it returned {y.dtype} of "
                    f"shape {y.shape}. Use jax.vmap for several functions, or for real and "
                    "imaginary parts."
                )
            return y.astype(dtype)

        return SpectralFunction(Closure(scalar, jax.ShapeDtypeStruct((), dtype)), self.domain)

    def root(self, order: Array) -> SpectralFunction:
        """f^(1/order), for an f that is not negative unless the order is 1."""
        return SpectralFunction(Partial(_root_of, self, order), self.domain)

    congruence: ClassVar[Congruence | None] = None
    """How f(A) follows from f(W A Wᴴ), if it does."""
    divisible: ClassVar[bool] = False
    """Whether every `root` is as smooth as f itself, and never underflows where f does not."""


class _BuiltIn(SpectralFunction):
    """A function whose parameters are leaves already, so that calls need not trace it."""

    def support(self, dtype: np.dtype) -> Interval:
        return Interval(*(jnp.asarray(end, dtype) for end in self.domain))

    def traced(self, dtype: np.dtype) -> SpectralFunction:
        return jax.tree.map(lambda parameter: jnp.asarray(parameter, dtype), self)


class _Log(_BuiltIn):
    congruence: ClassVar[Congruence | None] = Congruence.DETERMINANT


class _Inverse(_BuiltIn):
    congruence: ClassVar[Congruence | None] = Congruence.SANDWICH


class _Exp(_BuiltIn):
    """exp(x − origin), where the origin is 0 unless `fn` holds one."""

    divisible: ClassVar[bool] = True

    def root(self, order: Array) -> SpectralFunction:
        (origin,) = getattr(self.fn, "args", ()) or (0,)
        return _BuiltIn(Partial(_exp_root, origin, order))


class _RelativeExp(_Exp):
    def below(self, upper: Array) -> SpectralFunction:
        return _Exp(Partial(_exp_from, upper))


class _RelativePower(_BuiltIn):
    def below(self, upper: Array) -> SpectralFunction:
        return _BuiltIn(Partial(_in_units, self.fn, jnp.where(upper > 0, upper, 1)), self.domain)


def _in_units(fn: Callable[[Array], Array], unit: Array, x: Array) -> Array:
    return fn(x / unit)


def _exp_from(origin: Array, x: Array) -> Array:
    return jnp.exp(x - origin)


def _exp_root(origin: Array, order: Array, x: Array) -> Array:
    return jnp.exp((x - origin) / order.astype(x.dtype))


def _root_of(f: SpectralFunction, order: Array, x: Array) -> Array:
    y = f(x)
    root = jnp.where(y > 0, jnp.where(y > 0, y, 1) ** (1 / order.astype(y.dtype)), 0)
    return jnp.where(order == 1, y, root)


def _power(p: Array, x: Array) -> Array:
    return x**p


def _xlogx(x: Array) -> Array:
    return x * jnp.log(jnp.where(x == 0, 1, x))


class _IntegerPower(eqx.Module):
    p: int = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        return x**self.p


log: SpectralFunction = _Log(jnp.log, _HALF_LINE)
"""log x, for x > 0."""

inverse: SpectralFunction = _Inverse(jnp.reciprocal, _HALF_LINE)
"""1/x, for x > 0."""

exp: SpectralFunction = _Exp(jnp.exp)
"""eˣ."""

xlogx: SpectralFunction = _BuiltIn(_xlogx, _HALF_LINE)
"""x log x, for x ≥ 0."""

relative_exp: SpectralFunction = _RelativeExp(jnp.exp)
"""exp(x − b), where b is the upper bound that the estimate reports: it cannot overflow."""


def power(p: ArrayLike) -> SpectralFunction:
    """xᵖ, differentiable in p: for x ≥ 0, or for any x if p is a whole Python number ≥ 0.

    Example:
        >>> print(js.functions.power(0.5)(4.0))
        2.0
    """
    if np.ndim(p) != 0:
        raise ValueError(f"The power is a scalar, not shape {np.shape(p)}. Use jax.vmap for many.")
    if isinstance(p, int | float | np.number) and float(p).is_integer() and float(p) >= -1:
        return inverse if p == -1 else _BuiltIn(_IntegerPower(int(p)))
    return _BuiltIn(Partial(_power, p), _HALF_LINE)


def relative_power(p: ArrayLike) -> SpectralFunction:
    """(x / b)ᵖ, where b is the upper bound that the estimate reports: it stays in range."""
    plain = power(p)
    return _RelativePower(plain.fn, plain.domain)


def as_function(f: Callable[[Array], Array], dtype: np.dtype) -> SpectralFunction:
    """Any callable as a function that can be an argument of `jit`."""
    if not callable(f):
        raise TypeError(
            f"The function comes first, as in spectral_sum(jnp.tanh, A), not {type(f).__name__}."
        )
    for plain, known in ((jnp.log, log), (jnp.reciprocal, inverse), (jnp.exp, exp)):
        if f is plain:
            return known
    return (f if isinstance(f, SpectralFunction) else SpectralFunction(f)).traced(dtype)
