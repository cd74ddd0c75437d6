"""Matrices as pytrees that multiply a block of vectors, and say what else they know."""

from jaxspec.operators.algebra import (
    Adjoint,
    Bounded,
    Conjugate,
    Product,
    Scaled,
    Shifted,
    Sum,
    Symmetrized,
)
from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner
from jaxspec.operators.convert import as_operand, as_operator
from jaxspec.operators.dense import Dense
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.matvec import Matvec
from jaxspec.operators.preconditioners import jacobi, nystrom
from jaxspec.operators.sandwich import Gram, Sandwich
from jaxspec.operators.sparse import Sparse

__all__ = [
    "AbstractOperator",
    "Adjoint",
    "Bounded",
    "Conjugate",
    "Dense",
    "Diagonal",
    "Gram",
    "Interval",
    "Matvec",
    "Preconditioner",
    "Product",
    "Sandwich",
    "Scaled",
    "Shifted",
    "Sparse",
    "Sum",
    "Symmetrized",
    "as_operand",
    "as_operator",
    "jacobi",
    "nystrom",
]
