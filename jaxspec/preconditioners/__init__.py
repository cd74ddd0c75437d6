"""Factors W with W A Wᴴ close to the identity, and a known determinant. Start at choice.py."""

from jaxspec.operators.base import Preconditioner
from jaxspec.preconditioners.choice import (
    default,
    for_inverse,
    multilevel_for_many_calls,
    refreshed,
    strong,
)
from jaxspec.preconditioners.congruence import amplification, conditioned, whitened_trace
from jaxspec.preconditioners.diagonal import jacobi
from jaxspec.preconditioners.multilevel import is_stale, up_to_date

__all__ = [
    "Preconditioner",
    "amplification",
    "conditioned",
    "default",
    "for_inverse",
    "is_stale",
    "jacobi",
    "multilevel_for_many_calls",
    "refreshed",
    "strong",
    "up_to_date",
    "whitened_trace",
]
