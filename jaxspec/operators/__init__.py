"""Matrices as pytrees that multiply a block of vectors, and say what else they know."""

from jaxspec.operators import arithmetic as arithmetic
from jaxspec.operators.adjoint import Adjoint, Conjugate
from jaxspec.operators.algebra import (
    Bounded,
    Product,
    Scaled,
    Shifted,
    Sum,
    Symmetrized,
)
from jaxspec.operators.base import AbstractOperator, Interval, Preconditioner
from jaxspec.operators.convert import as_operand, as_operator
from jaxspec.operators.convolution import Convolution
from jaxspec.operators.curvature import GaussNewton, Hessian
from jaxspec.operators.dense import Dense
from jaxspec.operators.diagonal import Diagonal
from jaxspec.operators.kernel import Kernel
from jaxspec.operators.kronecker import Kronecker
from jaxspec.operators.matvec import Matvec
from jaxspec.operators.pauli import PauliSum
from jaxspec.operators.preconditioned import Preconditioned
from jaxspec.operators.sandwich import Gram, Sandwich
from jaxspec.operators.sparse.operator import Sparse
from jaxspec.operators.submatrix import Submatrix
from jaxspec.operators.toeplitz import Toeplitz
from jaxspec.preconditioners.banded import banded
from jaxspec.preconditioners.circulant import circulant
from jaxspec.preconditioners.diagonal import jacobi
from jaxspec.preconditioners.low_rank import nystrom
from jaxspec.preconditioners.vecchia import vecchia

__all__ = [
    "AbstractOperator",
    "Adjoint",
    "Bounded",
    "Conjugate",
    "Convolution",
    "Dense",
    "Diagonal",
    "GaussNewton",
    "Gram",
    "Hessian",
    "Interval",
    "Kernel",
    "Kronecker",
    "Matvec",
    "PauliSum",
    "Preconditioned",
    "Preconditioner",
    "Product",
    "Sandwich",
    "Scaled",
    "Shifted",
    "Sparse",
    "Submatrix",
    "Sum",
    "Symmetrized",
    "Toeplitz",
    "as_operand",
    "as_operator",
    "banded",
    "circulant",
    "jacobi",
    "nystrom",
    "vecchia",
]
