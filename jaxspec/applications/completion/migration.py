"""Opening the pickles of earlier releases.

A recommender from 0.3.0 names `completion._Ids` and `jaxspec.methods.alternating.Factors`. Pickle
imports `completion` before it looks for either, and that import makes both names resolve to here.
"""

import sys
from typing import Any, NamedTuple

FORMAT = 1

sys.modules["jaxspec.methods.alternating"] = sys.modules[__name__]


class Ids:
    """The ids of 0.3.0."""

    values: Any


class Factors(NamedTuple):
    """The factors of 0.3.0."""

    left: Any
    singular_values: Any
    right: Any
    row_offsets: Any
    column_offsets: Any


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled state in today's format."""
    if "format" not in state:
        return state | {
            "users": state["_users"].values,
            "items": state["_items"].values,
            "factors": state["_factors"]._asdict(),
            "rated": (state["_rated"].indices, state["_rated"].indptr),
        }
    if state["format"] > FORMAT:
        raise ValueError(
            f"This recommender has format {state['format']}, and this release of jaxspec reads up "
            f"to format {FORMAT}. Upgrade jaxspec."
        )
    return state
