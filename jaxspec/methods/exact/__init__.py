"""Answers from a factorization."""

from jaxspec.methods.exact.method import Exact

__all__ = ["Exact"]
