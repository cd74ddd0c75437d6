"""What an exact answer costs, in seconds and in bytes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax

from jaxspec.operators import AbstractOperator


class Work(NamedTuple):
    """What a computation does, in units that no machine enters."""

    operations: float = 0
    """Floating-point operations at the speed of a matrix product."""
    numbers: float = 0
    """Numbers in memory at the peak of a gradient."""
    steps: float = 0
    """Steps of a loop, one after another."""
    products: float = 0
    """Products of the operator with a vector."""

    def plus(self, other: Work) -> Work:
        """Both, one after the other."""
        return Work(*(own + more for own, more in zip(self, other, strict=True)))


class Plan(NamedTuple):
    """A way to factor or to diagonalize a matrix."""

    build: Callable[[], Any]
    work: Work
    column: float = 0
    """The operations that it then takes to solve for, or to multiply, one column."""
    diagonal: float = 0
    """Those that it takes to find the diagonal of f(A)."""
    diameter: float = 1
    """The steps that it takes to cross the matrix's graph, where its pattern tells."""


def seconds(work: Work, operator: AbstractOperator) -> float:
    """The time on two CPU cores, fitted to these measurements in milliseconds:

    | Cholesky of              | measured | model |
    |--------------------------|----------|-------|
    | 500 rows, float32        | 1.0      | 1.4   |
    | 2,000 rows, float32      | 33       | 30    |
    | bcsstk16, front 139      | 10       | 7     |
    | Dubcova1, front 252      | 46       | 45    |
    | bcsstk18, front 743      | 113      | 159   |
    | shallow_water1, 322      | 319      | 320   |

    Only ratios of these times matter. An accelerator is taken to do all of it 30 times as fast,
    except the steps of a loop, which each launch a dozen kernels.
    """
    size, speed = operator.dtype.itemsize, 1 if jax.default_backend() == "cpu" else 30
    stored = sum(leaf.size for leaf in jax.tree.leaves(operator) if eqx.is_array(leaf))
    # A dense product reads an entry four times as fast as a sparse one, for 16 columns together.
    reads = max(stored, math.prod(operator.shape)) / 4 if operator.is_dense else stored
    product = 2.5e-11 * (reads + 5 * operator.shape[0])
    busy = 1e-12 * work.operations + 2e-10 * work.numbers + product * work.products
    return busy * size / speed + work.steps * (1.5e-5 if speed == 1 else 1e-4)
