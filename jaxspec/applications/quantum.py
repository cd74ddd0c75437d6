"""Thermal states of spin systems, and the state of greatest entropy that fits measurements."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxspec import functions
from jaxspec._jax.derivatives import constant
from jaxspec._jax.errors import checked
from jaxspec.arrays import floating
from jaxspec.methods.base import AbstractMethod
from jaxspec.methods.checks import as_square
from jaxspec.methods.exact import Exact
from jaxspec.methods.gibbs import Averages, averages
from jaxspec.operators import AbstractOperator, PauliSum
from jaxspec.optim import Fit, minimize
from jaxspec.verbs.bounds import bounds
from jaxspec.verbs.calling import DEFAULT_METHOD, delivered, method_and_key
from jaxspec.verbs.entries import entries
from jaxspec.verbs.spectrum import spectra
from jaxspec.verbs.sums import log_trace_exp

__all__ = ["GibbsState", "Thermal", "max_entropy", "pauli_means", "pauli_sum", "thermal"]

# The coefficients of an impossible state would otherwise grow without end.
_MOST_GAIN = 50
# A state may miss a mean by this share of the observable's norm, beyond the noise of the probes.
_MISS, _CHECKS = 0.02, 16
_UNMET = (
    "`max_entropy` found no state with these means. If they were measured, pass their `stderr`, "
    "since noise can rule out every state. Otherwise take more `steps`."
)


def pauli_sum(strings: Iterable[str], coefficients: ArrayLike) -> PauliSum:
    """Σ_t c_t P_t as an operator, for strings such as "ZZI".

    Args:
        strings: Words in I, X, Y and Z of equal length. The first qubit is the most significant.
        coefficients: One real number for each. Gradients reach them.

    Returns:
        A Hermitian operator with 2^qubits rows.

    Example:
        >>> from jaxspec.applications import quantum
        >>> quantum.pauli_sum(["Z", "X"], [1.0, 2.0]).to_dense().tolist()
        [[1.0, 2.0], [2.0, -1.0]]
    """
    return PauliSum(strings, coefficients)


class Thermal(NamedTuple):
    """Properties of exp(−βH)/Z, each with the shape of `betas`, and their standard errors.

    The entropy is in nats. `expectations` has a last axis that runs over the observables.

    Example:
        >>> from jaxspec.applications import quantum
        >>> print(f"{quantum.thermal(np.diag([1, -1]), 0.0).entropy:.3f}")
        0.693
    """

    log_z: Array
    energy: Array
    entropy: Array
    expectations: Array
    log_z_stderr: Array
    energy_stderr: Array
    entropy_stderr: Array
    expectations_stderr: Array


def thermal(
    H: Any,
    betas: ArrayLike,
    *,
    key: Array | None = None,
    observables: Sequence[Any] = (),
    method: AbstractMethod = DEFAULT_METHOD,
    throw: bool = True,
) -> Thermal:
    """The Gibbs state at each inverse temperature β ≥ 0, for about the cost of the largest.

    An observable is a Pauli string or a Hermitian matrix. Round-off refuses a β at which
    Z · exp(βE₀) falls to 10 ε times the number of states: low temperatures need float64.

    Args:
        H: The Hamiltonian.
        betas: The inverse temperatures.
        key: Draws the probes.
        observables: Those whose expectations tr ρO are wanted, for ρ = exp(−βH)/Z.
        method: How the spectrum is computed.
        throw: Whether a refusal raises. Otherwise the results are NaN.

    Returns:
        log Z, the energy, the entropy and the expectations, with their standard errors.

    Example:
        >>> from jaxspec.applications import quantum
        >>> print(f"{quantum.thermal(np.diag([1, -1]), 1.0).energy:.3f}")
        -0.762
    """
    hamiltonian = as_square(H)
    if not isinstance(betas, Tracer) and not (
        np.size(betas) and np.all(np.isfinite(given := np.asarray(betas)) & (given >= 0))
    ):
        raise ValueError(f"`betas` holds one or more finite numbers ≥ 0, not {betas}.")
    betas = jnp.asarray(betas, hamiltonian.real_dtype)
    unit = lax.stop_gradient(jnp.where(betas.max() > 0, betas.max(), 1))
    weights = [None, *(_observable(each, betas.dtype) for each in _listed(observables))]
    found = spectra(hamiltonian * -unit, jnp.exp, weights, key=key, method=method, throw=throw)
    values, errors, status = averages([each.measure for each in found], betas / unit)
    values = Averages(*(delivered(value, status, throw) for value in values))
    return Thermal(
        *values._replace(mean=-values.mean / unit), *errors._replace(mean=errors.mean / unit)
    )


class GibbsState(NamedTuple):
    """The state ρ = exp(−H)/Z, for H = `hamiltonian` = Σ_i `coefficients`[i] · O_i.

    `fit.losses` falls to the entropy of ρ, less χ²/2.

    Example:
        >>> from jaxspec.applications import quantum
        >>> print(f"{quantum.max_entropy(['Z'], [0.6]).to_dense()[0, 0]:.2f}")
        0.80
    """

    hamiltonian: AbstractOperator
    coefficients: Array
    fit: Fit

    def thermal(self, observables: Sequence[Any] = (), **options: Any) -> Thermal:
        """Its entropy and expectations, with errors. The options are those of `thermal`."""
        return thermal(self.hamiltonian, 1.0, observables=observables, **options)

    def to_dense(self) -> Array:
        """The density matrix, for a few qubits."""
        rows, cols = np.indices(self.hamiltonian.shape)
        weights = entries(functions.relative_exp, -self.hamiltonian, rows, cols, method=Exact())
        return weights / jnp.trace(weights).real

    def __repr__(self) -> str:
        return f"GibbsState({self.hamiltonian!r})"


def max_entropy(
    observables: Sequence[Any],
    means: ArrayLike,
    *,
    key: Array | None = None,
    stderr: ArrayLike | None = None,
    steps: int = 300,
    optimizer: optax.GradientTransformation | None = None,
    method: AbstractMethod = DEFAULT_METHOD,
) -> GibbsState:
    """The state of greatest entropy with tr ρ O_i = means[i], for Pauli strings or matrices O_i.

    With `stderr` it maximizes the entropy less χ²/2 instead, which suits measured means: their
    noise can rule out every state. Either way it minimizes the convex dual
    log tr exp(−Σ c_i O_i) + c · means + ½ Σ (stderr_i c_i)². A state that misses a mean
    by 2% of its observable's norm, beyond what `stderr` and the probes explain, is refused.

    Args:
        observables: The O_i.
        means: One real number for each.
        key: Draws the probes.
        stderr: The standard errors of the means.
        steps: The steps of the descent.
        optimizer: The default is Adam, with a rate that decays to 0.
        method: How log tr exp is computed.

    Returns:
        The state, with its Hamiltonian and the history of the descent.

    Example:
        >>> from jaxspec.applications import quantum
        >>> state = quantum.max_entropy(["Z"], [0.6])
        >>> print(f"{state.coefficients[0]:.2f}")
        -0.69
    """
    observables, means = _listed(observables), floating(means)
    if means.shape != (len(observables),) or not observables or jnp.iscomplexobj(means):
        raise ValueError(
            f"Give one real mean for each of one or more observables: there are {len(observables)} "
            f"observables, and the means are {means.dtype} of shape {means.shape}."
        )
    errors = jnp.broadcast_to(floating(0 if stderr is None else stderr), len(means))
    errors = errors.astype(means.dtype)
    is_valid = jnp.isfinite(means).all() & jnp.all(jnp.isfinite(errors) & (errors >= 0))
    if not isinstance(is_valid, Tracer) and not is_valid:
        raise ValueError("The means must be finite, and `stderr` finite and not negative.")
    if all(isinstance(each, str) for each in observables):
        family = _Strings(tuple(map(str, observables)))
    else:
        family = _Matrices([_observable(each, means.dtype) for each in observables])
    method, key = method_and_key(method, key)
    key = jax.random.key(0) if key is None else key
    schedule = optax.cosine_decay_schedule(0.1, max(steps, 1))
    optimizer = optimizer or optax.adam(schedule, b1=0.9, b2=0.95)
    sizes = family.sizes().astype(means.dtype)
    dual = _Dual(family, sizes, means, errors, method)
    start = (jnp.zeros_like(means), jnp.asarray(0.1, means.dtype))
    fit = minimize(dual, start, optimizer, key=key, steps=steps)
    coefficients = dual.coefficients(fit.params)
    coefficients = checked(coefficients, _misses(*constant((dual, coefficients)), key), (_UNMET,))
    return GibbsState(family(coefficients), coefficients, fit)


def pauli_means(
    settings: Sequence[str], frequencies: ArrayLike, shots: int
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The Pauli strings that some measurements determine, their means, and the standard errors.

    Args:
        settings: The bases of each measurement, such as "XZY".
        frequencies: For each setting, the share of the shots that gave each outcome. Outcomes are
            in binary order, first qubit most significant, 0 for +1.
        shots: How often each setting was measured.

    Returns:
        The strings, the means and the standard errors, as `max_entropy` takes them.

    Example:
        >>> from jaxspec.applications import quantum
        >>> strings, means, _ = quantum.pauli_means(["Z"], [[0.75, 0.25]], 100)
        >>> strings, means.tolist()
        (['Z'], [0.5])
    """
    table, qubits = np.asarray(frequencies, float), len(settings[0])
    if table.shape != (len(settings), 2**qubits) or not np.allclose(table.sum(1), 1, atol=1e-4):
        raise ValueError(
            f"`frequencies` needs shape {(len(settings), 2**qubits)}, with rows that sum to 1, "
            f"but it has shape {table.shape} and sums to {table.sum():g} in all."
        )
    seen: dict[str, list[float]] = {}
    outcomes = np.arange(2**qubits)
    for setting, row in zip(settings, table, strict=True):
        for subset, letters in enumerate(itertools.product(*(("I", x) for x in setting))):
            signs = (-1.0) ** np.bitwise_count(outcomes & subset)
            seen.setdefault("".join(letters), []).append(row @ signs)
    strings = sorted(set(seen) - {"I" * qubits})
    means = np.array([np.mean(seen[string]) for string in strings])
    counts = shots * np.array([len(seen[string]) for string in strings])
    # Laplace's rule of succession keeps an error bar on a mean of ±1.
    return strings, means, np.sqrt((1 - (means * counts / (counts + 2)) ** 2) / counts)


class _Strings(eqx.Module):
    strings: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, coefficients: Array) -> AbstractOperator:
        return PauliSum(self.strings, coefficients)

    def sizes(self) -> Array:
        return jnp.ones(len(self.strings))


class _Matrices(eqx.Module):
    matrices: list[AbstractOperator]

    def __call__(self, coefficients: Array) -> AbstractOperator:
        terms = (each * coefficients[index] for index, each in enumerate(self.matrices))
        return functools.reduce(operator.add, terms)

    def sizes(self) -> Array:
        """About the norm of each, so that one learning rate suits observables in any units."""
        ends = [bounds(each, key=jax.random.key(0)) for each in self.matrices]
        sizes = jnp.max(abs(jnp.array(ends)), axis=1)
        return jnp.where(sizes > 0, sizes, 1)


class _Dual(eqx.Module):
    family: _Strings | _Matrices
    sizes: Array
    means: Array
    stderr: Array
    method: AbstractMethod

    def coefficients(self, params: tuple[Array, Array]) -> Array:
        """A nearly pure state needs large ones, which a common gain reaches in few steps."""
        direction, gain = params
        return (1 + jnp.minimum(gain**2, _MOST_GAIN)) * direction / self.sizes

    def __call__(self, params: tuple[Array, Array], key: Array) -> Array:
        return self.at(self.coefficients(params), key)

    def at(self, c: Array, key: Array) -> Array:
        log_z = log_trace_exp(self.family(-c), key=key, method=self.method)
        return log_z + jnp.sum(c * self.means + (self.stderr * c) ** 2 / 2)


@eqx.filter_jit
def _misses(dual: _Dual, coefficients: Array, key: Array) -> Array:
    """Whether the dual's gradient, which is what the state lacks of each mean, is clearly not 0."""
    keys = jax.random.split(key, _CHECKS)
    gaps = lax.map(lambda key: jax.grad(dual.at)(coefficients, key), keys)
    # The last steps of the descent leave about the noise of one draw.
    return jnp.any(abs(gaps.mean(axis=0)) > _MISS * dual.sizes + 2 * gaps.std(axis=0))


def _listed(observables: Any) -> list[Any]:
    if isinstance(observables, str | AbstractOperator):
        raise TypeError("`observables` is a list. For one observable, pass [observable].")
    return list(observables)


def _observable(observable: Any, dtype: np.dtype) -> AbstractOperator:
    is_string = isinstance(observable, str)
    return PauliSum(observable, jnp.ones(1, dtype)) if is_string else as_square(observable)
