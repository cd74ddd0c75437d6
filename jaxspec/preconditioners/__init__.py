"""Factors W with W A Wᴴ close to the identity, and a known determinant. Start at choice.py."""

from jaxspec.operators.base import Preconditioner
from jaxspec.preconditioners.choice import default, strong
from jaxspec.preconditioners.congruence import conditioned
from jaxspec.preconditioners.diagonal import jacobi

__all__ = ["Preconditioner", "conditioned", "default", "jacobi", "strong"]
