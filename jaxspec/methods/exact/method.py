"""The exact method."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxspec import functions, preconditioners
from jaxspec._jax.derivatives import constant
from jaxspec._jax.devices import compiled
from jaxspec.arrays import inner, matmul
from jaxspec.functions import Congruence, SpectralFunction
from jaxspec.methods.base import AbstractMethod, Answer, Key, Places
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact.eigenvalues import Eigenvalues
from jaxspec.methods.exact.spectral import decompose, dense
from jaxspec.methods.measure import AbstractMeasure
from jaxspec.methods.status import Status, combined, first_failure
from jaxspec.methods.tolerance import Tolerance
from jaxspec.operators.base import AbstractOperator
from jaxspec.operators.dense import Dense


class Exact(AbstractMethod):
    """A dense eigendecomposition, for up to 20,000 rows. It needs no key."""

    @compiled
    def trace(
        self, f: SpectralFunction, A: AbstractOperator, key: Key, tolerance: Tolerance | None = None
    ) -> Estimate:
        A, offset = Dense(dense(A)), jnp.zeros((), A.real_dtype)
        if f.congruence is Congruence.DETERMINANT:
            # An eigenvalue is accurate only relative to the largest, so even out the rows first.
            scaling: Any = preconditioners.jacobi(lax.stop_gradient(A))
            A, offset = preconditioners.conditioned(A, scaling), scaling.logdet
        result = Eigenvalues.of(A, (None,))[0].estimate(f)
        rounding = jnp.finfo(offset.dtype).eps * abs(offset)
        return result.replace(value=result.value + offset, stderr=result.stderr + rounding)

    @compiled
    def product(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        found = decompose(f, dense(A))
        return matmul(found.apply(f.below(found.hull.upper)), block), found.status

    @compiled
    def forms(
        self, f: SpectralFunction, A: AbstractOperator, block: Array, key: Key, rtol: Array | None
    ) -> Answer:
        images, status = self.product(f, A, block, key, rtol)
        return inner(block, images), status

    def solve(
        self, A: AbstractOperator, block: Array, key: Key, rtol: Array | None, throw: bool
    ) -> Answer:
        return self.product(functions.inverse, A, block, key, rtol)

    def inverse_forms(self, A: AbstractOperator, block: Array, key: Key) -> Answer:
        return self.forms(functions.inverse, A, block, key, None)

    @compiled
    def estimate_entries(
        self,
        f: SpectralFunction,
        A: AbstractOperator,
        places: Places,
        key: Key,
        tolerance: Tolerance | None,
    ) -> Estimate:
        found = decompose(f, dense(A))
        matrix = found.apply(f.below(found.hull.upper))
        values = jnp.diagonal(matrix).real if places is None else matrix[places]
        floor = 8 * jnp.finfo(A.dtype).eps * jnp.max(abs(constant(matrix)))
        return Estimate.of(
            "exact", values, found.status, found.hull, floor=jnp.full(values.shape, floor)
        )

    @compiled
    def log_diagonal_exp(self, A: AbstractOperator, key: Key) -> Answer:
        result = self.estimate_entries(functions.relative_exp, A, None, key, None)
        # An eigenvector's entries err by ε, unless the matrix splits into blocks.
        lost = result.value.min() < (100 * jnp.finfo(A.dtype).eps) ** 2
        status = combined(result.status, first_failure((lost, Status.round_off)))
        return jnp.log(result.value) + result.bounds.upper, status

    @compiled
    def enclosure(self, A: AbstractOperator, key: Key) -> Answer:
        found = decompose(functions.power(1), dense(A))
        return jnp.stack(found.hull), found.status

    @compiled
    def measures(
        self,
        f: SpectralFunction | None,
        A: AbstractOperator,
        observables: tuple[AbstractOperator | None, ...],
        key: Key,
    ) -> tuple[AbstractMeasure, ...]:
        return Eigenvalues.of(A, observables)
