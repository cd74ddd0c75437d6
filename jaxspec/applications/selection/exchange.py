"""Choosing k rows of a positive semidefinite G: greedily, and then by exchanges (Fedorov, 1972).

The number of steps depends on the data, and differences of residuals need float64, so this runs
on the host. Each step is an update of rank one, in O(nk).
"""

from collections.abc import Callable

import numpy as np

# An exchange must raise the score by this share, which ends cycles among ties.
_IMPROVEMENT = 1e-4
_MOST_SWEEPS = 20


class Subset:
    """k slots for a set S, with the regression of every row of G on those in S.

    `column(j)` returns G[:, j], with a relative error of `epsilon`. An empty slot holds −1.
    """

    def __init__(
        self, column: Callable[[int], np.ndarray], diagonal: np.ndarray, k: int, epsilon: float
    ) -> None:
        self.column, self.members = column, np.full(k, -1)
        self.residuals = np.array(diagonal, float)  # G_jj − G_jS G_SS⁻¹ G_Sj
        self.weights = np.zeros((k, len(diagonal)))  # G_SS⁻¹ G_S·
        self.inverse = np.zeros((k, k))  # G_SS⁻¹
        self.logdet = 0.0
        self._noise = 16 * epsilon * self.residuals

    def without(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """The residuals if `slot` were empty, and the vector c that takes the weights W there, to
        W − c W[slot]."""
        if self.members[slot] < 0:
            return self.residuals, np.zeros(len(self.members))
        pivot = self.inverse[slot, slot]
        return self.residuals + self.weights[slot] ** 2 / pivot, self.inverse[:, slot] / pivot

    def put(self, slot: int, item: int) -> None:
        """Place `item` in `slot`, in place of any that is there."""
        self.residuals, coupling = self.without(slot)
        if self.members[slot] >= 0:
            self.logdet += np.log(self.inverse[slot, slot])
            self.weights -= np.outer(coupling, self.weights[slot])
            self.inverse -= np.outer(coupling, self.inverse[slot])
        column, pivot = np.asarray(self.column(item), float), self.residuals[item]
        unexplained = column - column[self.members] @ self.weights
        direction = self.weights[:, item].copy()
        direction[slot], self.members[slot] = -1, item
        self.weights -= np.outer(direction / pivot, unexplained)
        self.inverse += np.outer(direction / pivot, direction)
        self.residuals = self.residuals - unexplained**2 / pivot
        self.logdet += np.log(pivot)

    def fill(self, score: Score) -> bool:
        """Put the best item in each empty slot. False if the rank of G runs out first."""
        for slot in np.flatnonzero(self.members < 0).tolist():
            scores = self._allowed(score, slot)
            if not scores.max() > -np.inf:
                return False
            self.put(slot, int(scores.argmax()))
        return True

    def exchange(self, score: Score) -> None:
        """Swap members for better items, until no single swap helps."""
        for _ in range(_MOST_SWEEPS):
            before = self.members.copy()
            for slot, member in enumerate(before):
                scores = self._allowed(score, slot)
                if scores.max() > scores[member] * (1 + _IMPROVEMENT):
                    self.put(slot, int(scores.argmax()))
            if np.array_equal(before, self.members):
                return

    def _allowed(self, score: Score, slot: int) -> np.ndarray:
        residuals, coupling = self.without(slot)
        allowed = residuals > self._noise
        others = np.delete(self.members, slot)
        allowed[others[others >= 0]] = False
        scores = score(self, np.where(allowed, residuals, 1), slot, coupling)
        return np.where(allowed, scores, -np.inf)


type Score = Callable[[Subset, np.ndarray, int, np.ndarray], np.ndarray]
"""The worth of each item, given a subset, `without(slot)[0]`, `slot` and `without(slot)[1]`."""


def volume(preference: np.ndarray | float = 1.0) -> Score:
    """The factor by which an item multiplies det G_SS, times a preference for it."""
    return lambda _, residuals, *__: preference * residuals


def explained(H: np.ndarray, preference: np.ndarray | float = 1.0) -> Score:
    """What an item adds to tr G_SS⁻¹ H_SS, times a preference for it."""

    def score(subset: Subset, residuals: np.ndarray, slot: int, coupling: np.ndarray) -> np.ndarray:
        weights, rows = subset.weights - np.outer(coupling, subset.weights[slot]), H[subset.members]
        inner = rows[:, subset.members] @ weights
        return preference * (H.diagonal() + np.sum(weights * (inner - 2 * rows), 0)) / residuals

    return score
