"""The numbers or strings by which people name users, items and nodes."""

import dataclasses
import functools
from typing import Any

import numpy as np


def distinct(name: str, given: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct ids, and the position among them of each id."""
    ids = np.asarray(given)
    if ids.dtype.kind in "Uf" and not hasattr(given, "dtype"):
        # NumPy turns the numbers among strings into text, and rounds large integers among floats.
        exact = np.asarray(given, object)
        ids = ids if np.array_equal(ids.astype(object), exact) else exact
    try:
        values, inverse = np.unique(ids, return_inverse=True)
        is_missing = np.ma.is_masked(given) or np.any(values != values) or None in values[:1]
    except TypeError:
        raise TypeError(
            f"The ids in `{name}` must be all numbers or all strings, with none missing or NaN."
        ) from None
    if is_missing:
        raise ValueError(
            f"`{name}` has an id that is NaN, None or masked. Leave those entries out."
        )
    return values, inverse.reshape(ids.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """Sorted distinct ids, and the way back from an id to its position."""

    name: str
    values: np.ndarray

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        return {value: position for position, value in enumerate(self.values.tolist())}

    def find(self, ids: Any) -> np.ndarray:
        """The position of each id. All unseen ids share the position past the last."""
        asked, inverse = distinct(self.name, ids)
        if len(asked) and isinstance(asked[0], str) != isinstance(self.values[0], str):
            raise TypeError(
                f"`{self.name}` has ids such as {asked.tolist()[0]!r}, but the model was fitted "
                f"on ids such as {self.values.tolist()[0]!r}. Convert them to the same type."
            )
        found = [self._positions.get(value, len(self.values)) for value in asked.tolist()]
        return np.array(found, np.intp)[inverse]
