"""The stochastic Chebyshev method."""

from jaxspec.methods.chebyshev.method import Chebyshev

__all__ = ["Chebyshev"]
