"""Matrix completion: predict the ratings that users have not given, and recommend items.

A rating is modeled as a mean, a bias for the user, a bias for the item, and an entry of a matrix
with a penalty on its singular values. Memory grows with the ratings, not with users × items.
"""

import math
import numbers
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array
from numpy.typing import ArrayLike

from jaxspec._jax.memory import require_memory
from jaxspec.applications.completion import low_rank, migration
from jaxspec.applications.completion.alternating import Factors
from jaxspec.applications.ids import Index, distinct
from jaxspec.methods.checks import as_key
from jaxspec.operators import Sparse
from jaxspec.operators.sparse.pattern import Pattern
from jaxspec.probes import positive_integer

__all__ = ["Recommender", "fit"]

# Peak memory in float32: for each rating, and for each user or item and unit of rank.
_BYTES_PER_RATING, _BYTES_PER_FACTOR = 200, 64
# Predictions are made in pieces of about this many numbers.
_PIECE = 2**22

_Ids = migration.Ids


class Recommender:
    """What `fit` returns. Since ids may be strings, it takes and returns NumPy arrays.

    It pickles as plain arrays with a format version, which later releases will open.

    Attributes:
        penalty: The penalty that was given or chosen.
        clip: The range to which predictions are clipped, or `None`.

    Example:
        >>> from jaxspec.applications import completion
        >>> model = completion.fit(["ann"], ["film"], [4], key=key, penalty=2, clip=(1, 5))
        >>> model
        Recommender(penalty=2.0, clip=(1.0, 5.0))
        >>> model.top_k("bob", 1).tolist()
        ['film']
    """

    def __init__(self, state: dict[str, Any]) -> None:
        """`state` holds plain arrays. Its factors have one more row and column, for unseen ids."""
        self.penalty: float = state["penalty"]
        self.clip: tuple[float, float] | None = state["clip"]
        self._users, self._items = Index("users", state["users"]), Index("items", state["items"])
        self._factors = Factors(**state["factors"])
        columns, starts = state["rated"]
        shape = len(starts) - 1, len(state["items"])
        self._rated = scipy.sparse.csr_array((np.ones(len(columns), bool), columns, starts), shape)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": migration.FORMAT,
            "penalty": self.penalty,
            "clip": self.clip,
            "users": self._users.values,
            "items": self._items.values,
            "factors": self._factors._asdict(),
            "rated": (self._rated.indices, self._rated.indptr),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(migration.upgraded(state))

    def __repr__(self) -> str:
        return f"Recommender(penalty={self.penalty}, clip={self.clip})"

    def predict(self, users: ArrayLike, items: ArrayLike) -> np.ndarray:
        """The rating of each pair; the arguments broadcast. An unseen id leaves only the biases."""
        rows, columns = self._users.find(users), self._items.find(items)
        try:
            rows, columns = np.broadcast_arrays(rows, columns)
        except ValueError:
            raise ValueError(
                f"`users` of shape {rows.shape} and `items` of shape {columns.shape} do not pair "
                "up. For every combination, pass users[:, None] and items[None, :]."
            ) from None
        pairs = np.stack([rows.ravel(), columns.ravel()])
        pieces = np.array_split(pairs, 1 + rows.size * self._factors.left.shape[1] // _PIECE, 1)
        ratings = np.concatenate([self._factors.entries_at(*piece) for piece in pieces])
        return (ratings if self.clip is None else ratings.clip(*self.clip)).reshape(rows.shape)

    def top_k(self, users: ArrayLike, k: int) -> np.ndarray:
        """The ids of the k best items that each user has not rated, best first, along a last axis.

        Rated items come only after all the others. An unseen user gets those of largest bias.
        """
        k, count = positive_integer(k, "k"), len(self._items.values)
        if k > count:
            raise ValueError(f"k is {k}, but there are only {count} items.")
        rows = self._users.find(users)
        pieces = np.array_split(rows.ravel(), 1 + rows.size * count // _PIECE)
        best = np.concatenate([self._best(piece, k) for piece in pieces])
        return self._items.values[best].reshape(*rows.shape, k)

    def _best(self, rows: np.ndarray, k: int) -> np.ndarray:
        left, singular_values, right, _, item_biases = map(np.asarray, self._factors)
        costs = -(left[rows] * singular_values) @ right[:-1].T - item_biases[:-1]
        costs[self._rated[rows].nonzero()] += 1 + 2 * np.ptp(costs) if costs.size else 0
        best = np.sort(np.argpartition(costs, k - 1, axis=1)[:, :k], axis=1)
        order = np.argsort(np.take_along_axis(costs, best, axis=1), axis=1, kind="stable")
        return np.take_along_axis(best, order, axis=1)


def fit(
    users: ArrayLike,
    items: ArrayLike,
    ratings: ArrayLike,
    *,
    key: Array,
    penalty: float | None = None,
    clip: tuple[float, float] | None = None,
) -> Recommender:
    """Fit biases and a low-rank matrix X to ratings. Repeated pairs are averaged.

    It minimizes ½ Σ (mean + a_i + b_j + X_ij − r_ij)² + 2 λ √τ Σ_k (σ_k² + ε)^¼, plus a ridge on
    the biases a and b. The σ_k are the singular values of X, and τ and ε follow λ.

    Args:
        users: The id of each rating's user: numbers or strings, in any order.
        items: The id of each rating's item.
        ratings: Finite numbers, on any scale.
        key: Draws the starting point and the held-out ratings.
        penalty: The weight λ of the singular values against half the squared error, in the units
            of the ratings. `None` chooses it on a held-out part of them, and then fits them all.
        clip: `(lowest, highest)`, the range to which predictions are clipped.

    Returns:
        The model, with `predict` and `top_k`.

    Example:
        >>> from jaxspec.applications import completion
        >>> model = completion.fit(["ann"], ["film"], [4], key=key, penalty=2)
        >>> model.predict(["ann", "bob"], "film").tolist()
        [4.0, 4.0]
    """
    key, penalty, clip = as_key(key), _checked_penalty(penalty), _checked_clip(clip)
    count = _common_length(users=users, items=items, ratings=ratings)
    _require_memory(count, 0)
    values = _checked_ratings(ratings)
    user_ids, rows = distinct("users", users)
    item_ids, columns = distinct("items", items)
    if not rows.ndim == columns.ndim == values.ndim == 1:
        raise ValueError("`users`, `items` and `ratings` are vectors, with one entry a rating.")
    shape = len(user_ids), len(item_ids)
    _require_memory(count, sum(shape) * min(low_rank.RANKS[-1], *shape))

    pattern, positions = Pattern.holding(shape, rows, columns)
    averages = np.bincount(positions, values) / np.bincount(positions)
    mean, spread = float(averages.mean()), float(averages.std()) or 1.0
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    matrix = Sparse((((averages - mean) / spread).astype(dtype), pattern))
    factors, chosen = low_rank.complete(matrix, None if penalty is None else penalty / spread, key)

    left, singular_values, right, user_biases, item_biases = map(np.asarray, factors)
    parts = (
        np.pad(left, ((0, 1), (0, 0))),
        spread * singular_values,
        np.pad(right, ((0, 1), (0, 0))),
        spread * np.pad(user_biases, (0, 1)) + mean,
        spread * np.pad(item_biases, (0, 1)),
    )
    rated = scipy.sparse.csr_array(
        (np.ones(count, bool), (rows, columns)), (shape[0] + 1, shape[1])
    )
    return Recommender(
        {
            "penalty": float(chosen * spread) if penalty is None else penalty,
            "clip": clip,
            "users": user_ids,
            "items": item_ids,
            "factors": Factors._make(parts)._asdict(),
            "rated": (rated.indices, rated.indptr),
        }
    )


def _common_length(**columns: Any) -> int:
    try:
        lengths = {name: len(column) for name, column in columns.items()}
    except TypeError:
        raise TypeError("`users`, `items` and `ratings` are vectors: arrays or lists.") from None
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Each rating needs one user and one item, but the lengths are {lengths}.")
    if lengths["ratings"] == 0:
        raise ValueError("`ratings` is empty: there is nothing to fit.")
    return lengths["ratings"]


def _require_memory(ratings: int, factors: int) -> None:
    needed = _BYTES_PER_RATING * ratings + _BYTES_PER_FACTOR * factors
    require_memory(needed, f"{ratings:,} ratings", "Drop rare users and items, or sample.")


def _checked_ratings(ratings: ArrayLike) -> np.ndarray:
    values = np.asarray(ratings)
    if values.dtype.kind in "cmMSU":
        raise TypeError(f"`ratings` must be real numbers, not {values.dtype}.")
    narrow = values.dtype.kind in "fV" and values.dtype.itemsize <= 4
    values = values.astype(np.float32 if narrow else np.float64, copy=False)
    bad = np.flatnonzero(~np.isfinite(values) | np.ma.getmask(ratings))
    if len(bad):
        raise ValueError(
            f"`ratings` has {len(bad):,} that are NaN, infinite or masked, the first at index "
            f"{bad[0]}. Leave a missing rating out, along with its user and item."
        )
    return values


def _checked_penalty(penalty: Any) -> float | None:
    if penalty is None:
        return None
    if np.ndim(penalty) != 0 or isinstance(penalty, str) or not 0 < penalty < math.inf:
        raise ValueError(f"`penalty` is a positive number, or None to choose one, not {penalty!r}.")
    return float(penalty)


def _checked_clip(clip: Any) -> tuple[float, float] | None:
    if clip is None:
        return None
    ends: Any = np.asarray(clip).tolist() if np.shape(clip) == (2,) else (math.nan, math.nan)
    if not all(isinstance(end, numbers.Real) for end in ends) or not ends[0] <= ends[1]:
        raise ValueError(f"`clip` is a pair of numbers (lowest, highest), not {clip!r}.")
    return float(ends[0]), float(ends[1])
