"""One run that serves many functions, a density and counts of eigenvalues."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax.control_flow import is_traced
from jaxspec._jax.devices import compiled
from jaxspec.functions import SpectralFunction
from jaxspec.methods.base import AbstractMethod, Key
from jaxspec.methods.checks import as_square
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.gibbs import log_partition
from jaxspec.methods.measure import AbstractMeasure
from jaxspec.methods.status import Status, combined, first_failure, poisoned
from jaxspec.operators.base import Interval
from jaxspec.operators.convert import as_operator
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, finished, method_and_key

_GRID_POINTS = 1024
# A default grid goes this far past each end, in units of the interval or of a given width.
_GRID_MARGIN, _GRID_WIDTHS = 0.02, 4


class Spectrum(eqx.Module):
    """The spectrum of A as one run saw it. Its methods take no further products with A.

    With an observable O, each eigenvalue has the weight uᴴOu of its eigenvector, so that sums are
    tr O f(A). Results are differentiable in A, in O and in their own arguments. A function that
    the run does not resolve is refused, by an error or, if `throw` is false, by NaN.

    Example:
        >>> found = js.spectrum(np.diag([1.0, 2.0, 3.0]))
        >>> print(f"{found.sum(jnp.square):.1f} {found.bounds.upper:.1f}")
        14.0 3.0
    """

    measure: AbstractMeasure
    throw: bool = eqx.field(static=True)

    @property
    def bounds(self) -> Interval:
        """The interval that holds the spectrum."""
        return self.measure.record.interval

    @property
    def degree(self) -> Array:
        """The last moment that is stored, or 0 for `Exact`."""
        return self.measure.record.degree

    @property
    def resolution(self) -> Array:
        """The standard deviation of the blur in `count` and `density`, at its widest."""
        return self.measure.resolution()

    @property
    def status(self) -> Any:
        """A `Status`, which says whether the matrix was refused, and why."""
        return self.measure.record.status

    def estimate(self, f: Callable[[Array], Array]) -> Estimate:
        """tr f(A), with its status and an error bar that includes the truncation of the series."""
        return _estimate(self.measure, functions.as_function(f, self.bounds.lower.dtype))

    def sum(self, f: Callable[[Array], Array]) -> Array:
        """tr f(A). Use `jax.vmap` for a family of functions."""
        result = self.estimate(f)
        return delivered(result.value, result.status, self.throw)

    def log_trace_exp(self, scale: ArrayLike = 1.0) -> Array:
        """log tr exp(scale · A) for each entry of `scale`, without overflow."""
        return delivered(*log_partition(self.measure, self._real(scale)), self.throw)

    def count(self, lower: ArrayLike | None = None, upper: ArrayLike | None = None) -> Array:
        """The number of eigenvalues in [lower, upper], for ends that broadcast. `None` is no end.

        An eigenvalue within about two `resolution`s of an end counts in part. The count is refused
        if a cluster there could change it by more than a few percent.
        """
        return delivered(*_count(self.measure, *self._ends(lower, upper)), self.throw)

    def count_range(
        self, lower: ArrayLike | None = None, upper: ArrayLike | None = None
    ) -> Interval:
        """The least and the most that `count` could truly be, given the blur and the noise."""
        ends, status = _count_range(self.measure, *self._ends(lower, upper))
        return Interval(*delivered(ends, status, self.throw))

    def density(
        self, grid: ArrayLike | None = None, width: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Points x and the density of eigenvalues there, which integrates to 1.

        By default x is 1,024 even steps across the spectrum, and the density has Jackson's
        damping. With `width`, no less than `resolution`, it is Σ N(x; λ_i, width²) / n instead.
        """
        if width is not None and (
            np.ndim(width) or not (is_traced(width) or np.asarray(width) > 0)
        ):
            raise ValueError(f"`width` is one positive number, not {width}.")
        grid, width = (None if x is None else self._real(x) for x in (grid, width))
        points, density, status = _density(self.measure, grid, width)
        return points, delivered(density, status, self.throw)

    def _ends(self, lower: ArrayLike | None, upper: ArrayLike | None) -> tuple[Array, Array]:
        lower, upper = -np.inf if lower is None else lower, np.inf if upper is None else upper
        if not is_traced(lower, upper) and not np.all(np.asarray(lower) <= np.asarray(upper)):
            raise ValueError(f"A count needs lower ≤ upper, not {lower} and {upper}.")
        return self._real(lower), self._real(upper)

    def _real(self, x: ArrayLike) -> Array:
        return jnp.asarray(x, self.bounds.lower.dtype)

    def __repr__(self) -> str:
        rows, (lower, upper) = self.measure.rows, self.bounds
        if is_traced(lower) or np.ndim(lower):
            return f"Spectrum({rows:,} eigenvalues, bounds={eqx.tree_pformat(self.bounds)})"
        if self.status != Status.ok:
            return f"Spectrum(refused: {Status[self.status]})"
        cost = f"degree {self.degree}, {self.measure.record.matvecs:,} products"
        detail = f"resolution {self.resolution:.2g}, {cost}" if self.degree else "exact"
        return f"Spectrum({rows:,} eigenvalues in [{lower:.5g}, {upper:.5g}], {detail})"


def spectrum(
    A: Any,
    resolve: Callable[[Array], Array] | None = None,
    observable: Any = None,
    *,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Spectrum:
    """The moments of a Hermitian A, stored so that any number of sums costs one run.

    Args:
        A: The matrix.
        resolve: The hardest function that will be summed: it sets the interval, the deflation and
            the degree. `None` takes degree 256, which suits a plot.
        observable: A Hermitian O, for tr O f(A) in place of tr f(A).
        key: A random key.
        method: `Exact()`, or `Chebyshev`, where `degree=Fixed(n)` sets the degree.
        throw: Whether a refusal, here or in a method of the result, is an error or a NaN.

    Returns:
        A `Spectrum`: the measure Σ_i (u_iᴴ O u_i) δ(λ_i), as far as the run resolves it.

    Example:
        >>> found = js.spectrum(np.diag([1.0, 2.0, 3.0]), key=key)
        >>> print(f"{found.count(1.5, None):.1f} {found.sum(jnp.square):.1f}")
        2.0 14.0
    """
    return spectra(A, resolve, [observable], key=key, method=method, throw=throw)[0]


def spectra(
    A: Any,
    resolve: Callable[[Array], Array] | None,
    observables: Sequence[Any],
    *,
    key: Key = None,
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> tuple[Spectrum, ...]:
    """A `spectrum` for each observable, or `None`, from the same set-up and the same probes."""
    operator = as_square(A)
    if operator.shape[0] == 0:
        raise ValueError("A 0 × 0 matrix has no spectrum.")
    weights = tuple(None if each is None else as_operator(each) for each in observables)
    if any(each is not None and each.shape != operator.shape for each in weights):
        raise ValueError(f"An observable must have the shape of the matrix, {operator.shape}.")
    method, key = method_and_key(method, key)
    # Only the shape of the function matters here, and this form of exp cannot overflow.
    resolve = functions.relative_exp if resolve is jnp.exp or resolve is functions.exp else resolve
    f = None if resolve is None else functions.as_function(resolve, operator.real_dtype)
    measures = method.measures(f, operator, weights, key)
    delivered(measures[0].record.movement, measures[0].record.status, throw)
    return tuple(Spectrum(measure, throw) for measure in measures)


@compiled
def _estimate(measure: AbstractMeasure, f: SpectralFunction) -> Estimate:
    return finished(measure.estimate(f), None)


@compiled
def _count(measure: AbstractMeasure, lower: Array, upper: Array) -> tuple[Array, Any]:
    lower, upper = jnp.broadcast_arrays(lower, upper)
    counts = measure.between(lower.ravel(), upper.ravel()).reshape(lower.shape)
    blurred = measure.count_is_blurred(lower.ravel(), upper.ravel()).any()
    status = combined(measure.record.status, first_failure((blurred, Status.blurred)))
    return poisoned(counts, status), status


@compiled
def _count_range(measure: AbstractMeasure, lower: Array, upper: Array) -> tuple[Array, Any]:
    lower, upper = jnp.broadcast_arrays(lower, upper)
    ends = jnp.stack(measure.count_range(lower.ravel(), upper.ravel())).reshape(2, *lower.shape)
    return poisoned(ends, measure.record.status), measure.record.status


@compiled
def _density(
    measure: AbstractMeasure, grid: Array | None, width: Array | None
) -> tuple[Array, Array, Any]:
    (lower, upper), status = measure.record.interval, measure.record.status
    span = jnp.maximum(upper - lower, 1e-3 * jnp.where(upper == 0, 1, abs(upper)))
    margin = _GRID_MARGIN * span if width is None else _GRID_WIDTHS * lax.stop_gradient(width)
    even = jnp.linspace(lower - margin, upper + margin, _GRID_POINTS)
    grid = even if grid is None else grid
    if width is None:
        density = measure.density(grid.ravel(), (even[-1] - even[0]) / (_GRID_POINTS - 1))
    else:
        density = measure.smoothed(grid.ravel(), width)
        too_narrow = ~(width >= measure.resolution())
        status = combined(status, first_failure((too_narrow, Status.unresolved)))
    return grid, poisoned(density.reshape(grid.shape) / measure.rows, status), status
