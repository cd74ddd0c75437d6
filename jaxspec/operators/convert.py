"""From the ways in which users hold a matrix to an operator."""

from typing import Any

import scipy.sparse
from jax import Array

from jaxspec.arrays import floating
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.dense import Dense
from jaxspec.operators.matvec import Matvec
from jaxspec.operators.sparse.formats import is_jax_sparse, traced_coordinates
from jaxspec.operators.sparse.operator import Sparse


def as_operator(x: Any) -> AbstractOperator:
    """`x` as an operator.

    Accepts operators, JAX and NumPy arrays, SciPy sparse matrices and arrays, BCOO and BCSR, and
    lineax operators. A SciPy matrix cannot be an argument of `jax.jit`, but its operator can.

    Args:
        x: the matrix. A masked entry, or a value beyond the range of its type, is refused.

    Returns:
        An operator of float32 or wider.

    Example:
        >>> js.as_operator(np.eye(2, dtype=int)).shift(1)
        Shifted(2×2 float32, Dense(2×2 float32))
    """
    operand = as_operand(x)
    return operand if isinstance(operand, AbstractOperator) else Dense(operand)


def as_operand(x: Any) -> AbstractOperator | Array:
    """`x` as an array if it is dense, and as an operator if not.

    Example:
        >>> js.operators.as_operand([1, 2]).tolist()
        [1.0, 2.0]
    """
    if isinstance(x, AbstractOperator):
        return x
    if scipy.sparse.issparse(x):
        return Sparse(x)
    if is_jax_sparse(x):
        return traced_coordinates(x) or Sparse(x)
    if hasattr(x, "mv") and hasattr(x, "in_structure"):  # lineax, which is not a dependency
        return Matvec(x.mv, x.in_structure())
    if callable(x):
        raise TypeError(
            "A function does not say what size of vector it takes. Wrap it: "
            "jaxspec.operators.Matvec(fn, like=jnp.zeros(n))."
        )
    return floating(x)
