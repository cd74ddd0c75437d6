"""A low-rank matrix from noisy entries, under a smoothed Schatten-½ penalty.

The penalty is 2 λ √τ Σ (σ_k² + ε)^¼. Its slope at σ = τ is that of λ times the nuclear norm, and τ
is about the smallest singular value that stands out of the noise. So λ decides which components
enter as it does for the nuclear norm, but strong ones are shrunk less. The penalty is not convex,
and λ is lowered gradually so that components enter in order of strength.
"""

import math
from collections import deque
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxspec.applications.completion import alternating
from jaxspec.applications.completion.alternating import Factors, Observations
from jaxspec.functions import SpectralFunction
from jaxspec.operators import Sparse

# Each is tried if the last was used up. With the offsets, the blocks are 32, 64 and 128 wide.
RANKS = (31, 63, 127)
# An offset is shrunk as if by at most this many further entries of 0.
_OFFSET_RIDGE = 5.0
# τ in units of λ / density, and √ε in units of τ.
_KNEE, _SMOOTHING = 1 / 3, 0.18
# Below this density, √ε would be so large that a few heavy rows could be fitted free of charge.
_LEAST_DENSITY = 0.04
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 50_000
# The ratio of successive penalties while choosing one, and on the way to a given one.
_FINE, _COARSE = 1.2, 1.7
_SWEEPS_PER_PENALTY, _MOST_SWEEPS = 2, 50
# The range of penalties, as a share of the first.
_DEPTH = 1e-4
# The search ends once the held-out squared error has twice in a row been this far above its least.
_WORSE = 1.01
# How many of the best fits so far are kept to fall back on.
_LEADERS = 4
# Sweeps end when the singular values move by less than this, relative to their norm.
_SETTLED = 5e-3


class _Scales(NamedTuple):
    """What the pattern alone says of the spectrum, for entries of unit variance."""

    density: float
    noise: float
    """The spectral norm of noise on evenly spread entries."""
    ceiling: float
    """A penalty above the spectral norm of noise on these entries."""
    dtype: np.dtype

    @classmethod
    def of(cls, matrix: Sparse) -> _Scales:
        counts = matrix.pattern.lengths, matrix.pattern.transposed[0].lengths
        return cls(
            max(matrix.pattern.size / math.prod(matrix.shape), _LEAST_DENSITY),
            sum(math.sqrt(count.mean()) for count in counts),
            1.5 * sum(math.sqrt(count.max()) for count in counts),
            matrix.dtype,
        )

    def knee(self, penalty: float) -> float:
        """τ. It stops growing with λ, so that a large λ leaves only the offsets."""
        return _KNEE * min(max(penalty, _DEPTH * self.noise), self.noise) / self.density

    def sweep(self, penalty: float, seen: Observations, factors: Factors) -> Factors:
        knee = self.knee(penalty)
        weight = 2 * np.clip(penalty, 1e-9, 1e15) * math.sqrt(knee)
        numbers = (np.asarray(x, self.dtype) for x in (weight, (_SMOOTHING * knee) ** 2))
        f = SpectralFunction(Partial(_fourth_root, *numbers))
        # A ridge is a ratio of variances, and λ follows the standard deviation of the noise.
        ridge = _OFFSET_RIDGE * float(np.clip(2 * penalty / self.noise, _DEPTH, 1)) ** 2
        return alternating.sweep(f, ridge, seen, factors)

    def path(self, ratio: float, end: float = 0.0) -> np.ndarray:
        """Falling penalties, all above `end`."""
        penalties = self.ceiling / ratio ** np.arange(-math.log(_DEPTH, ratio))
        return penalties[penalties > end]


class _Candidate(NamedTuple):
    """A fit, and its squared error at each held-out entry."""

    factors: Factors
    penalty: float
    errors: np.ndarray

    def beats(self, other: _Candidate) -> bool:
        """Whether it is better by a standard error. Short of that, the larger penalty is safer."""
        gains = other.errors - self.errors
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))


def _fourth_root(weight: Array, smoothing: Array, square: Array) -> Array:
    return weight * (square + smoothing) ** 0.25


def complete(matrix: Sparse, penalty: float | None, key: Array) -> tuple[Factors, float]:
    """Factors and offsets that fit the stored entries, and the penalty λ, chosen here if `None`.

    The entries should have mean 0 and variance 1.
    """
    scales = _Scales.of(matrix)
    # Drawing on the host saves compiling a generator for each shape.
    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    seen = alternating.observe(matrix, np.ones(matrix.pattern.size, matrix.dtype))

    def at_rank(rank: int) -> tuple[Factors, float]:
        factors = alternating.start(matrix, rank, scales.knee(scales.ceiling), generator)
        if penalty is None:
            factors, chosen = _choose(matrix, scales, factors, generator)
            return _settle(scales, chosen, seen, factors), chosen
        for larger in scales.path(_COARSE, penalty).repeat(_SWEEPS_PER_PENALTY):
            factors = scales.sweep(larger, seen, factors)
        return _settle(scales, penalty, seen, factors), penalty

    *smaller, largest = sorted({min(rank, *matrix.shape) for rank in RANKS})
    for rank in smaller:
        factors, chosen = at_rank(rank)
        if np.asarray(factors.singular_values)[-1] < scales.knee(chosen):
            return factors, chosen
    return at_rank(largest)


def _choose(
    matrix: Sparse, scales: _Scales, factors: Factors, generator: np.random.Generator
) -> tuple[Factors, float]:
    """The fit with the least error on entries that are held out of it, and its penalty."""
    pattern = matrix.pattern
    count = min(math.ceil(_HELD_OUT_SHARE * pattern.size), _MOST_HELD_OUT)
    held = np.sort(generator.choice(pattern.size, count, replace=False))
    weights = np.ones(pattern.size, matrix.dtype)
    weights[held] = 0
    seen = alternating.observe(matrix, weights)
    entries = pattern.rows[held], pattern.columns[held], np.asarray(matrix.values)[held]

    def scored(factors: Factors, penalty: float) -> _Candidate:
        return _Candidate(factors, penalty, np.asarray(_squared_errors(factors, *entries), float))

    leaders: deque[_Candidate] = deque(maxlen=_LEADERS)
    means = []
    fine = scales.path(_FINE)
    # The best penalty is seldom above the norm of noise as large as the entries themselves.
    for penalty in (*scales.path(_COARSE, scales.noise), *fine[fine <= scales.noise]):
        for _ in range(_SWEEPS_PER_PENALTY):
            factors = scales.sweep(penalty, seen, factors)
        candidate = scored(factors, float(penalty))
        if not leaders or candidate.beats(leaders[-1]):
            leaders.append(candidate)
        means.append(candidate.errors.mean())
        if min(means[-2:]) > _WORSE * min(means):
            break
    # A component of noise grows slowly at first, so a leader must keep its lead once it settles.
    best = leaders.pop()
    while leaders:
        best = scored(_settle(scales, best.penalty, seen, best.factors), best.penalty)
        if best.errors.mean() <= leaders[-1].errors.mean():
            break
        best = leaders.pop()
    # The spectral norm of noise grows as the square root of the number of entries.
    return best.factors, best.penalty * math.sqrt(pattern.size / max(pattern.size - count, 1))


@jax.jit
def _squared_errors(factors: Factors, rows: Array, columns: Array, values: Array) -> Array:
    return (factors.entries_at(rows, columns) - values) ** 2


def _settle(scales: _Scales, penalty: float, seen: Observations, factors: Factors) -> Factors:
    for done in range(1, _MOST_SWEEPS + 1):
        before = np.asarray(factors.singular_values)
        factors = scales.sweep(penalty, seen, factors)
        change = np.linalg.norm(np.asarray(factors.singular_values) - before)
        if done > _SWEEPS_PER_PENALTY and change <= _SETTLED * np.linalg.norm(before):
            break
    return factors
