"""The stochastic Chebyshev method. Start at pipeline.py."""

from jaxspec.methods.chebyshev.method import Chebyshev

__all__ = ["Chebyshev"]
