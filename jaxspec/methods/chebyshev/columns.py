"""The columns that stand in for the identity: probes projected off a basis, then that basis."""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.operators import AbstractOperator
from jaxspec.probes import Colored

if TYPE_CHECKING:
    from jaxspec.methods.chebyshev.method import Chebyshev

_DEFLATED = 16


class Basis(NamedTuple):
    """Orthonormal columns, or zeros if deflation is not `active`."""

    columns: Array
    active: Array


class Columns(NamedTuple):
    """Blocks of columns v, with E Σ weight · v vᴴ = I. The basis may be off at run time."""

    probes: Colored
    deflated: int
    width: int

    @classmethod
    def of(cls, method: Chebyshev, operator: AbstractOperator) -> Columns:
        """The columns that `method` asks for, in the colors of its set-up if it has one."""
        rows, setup = operator.shape[0], method.setup
        scheme = method.probes if setup is None else method.scheme(setup.purpose)
        colors = scheme.coloring(operator.colors, rows) if setup is None else setup.colors
        return cls.around(scheme.resolve(rows, colors), method, rows, deflates=True)

    @classmethod
    def around(cls, probes: Colored, method: Chebyshev, rows: int, deflates: bool) -> Columns:
        """These probes, with room for a basis if `method` asks for one or f usually `deflates`."""
        automatic = _DEFLATED if deflates and not probes.is_plain else 0
        deflated = automatic if method.deflate is None else method.deflate
        deflated = 0 if probes.is_exact(rows) else min(deflated, rows)
        return cls(probes, deflated, min(method.chunk or probes.size, probes.size))

    @property
    def probe_blocks(self) -> int:
        """The number of blocks of probes, which come first."""
        return -(-self.probes.size // self.width)

    @property
    def blocks(self) -> int:
        """The number of blocks in all."""
        return self.probe_blocks + -(-self.deflated // self.width)

    def block(
        self, index: Array, operator: AbstractOperator, key: Array, basis: Basis | None
    ) -> Array:
        """Block `index`, of shape (rows, width), padded with zeros."""

        def draw() -> Array:
            rows = operator.shape[0]
            return self.probes.block(key, rows, operator.dtype, index * self.width, self.width)

        if basis is None:
            return draw()

        def projected() -> Array:
            block = draw()
            return block - matmul(basis.columns, adjoint_matmul(basis.columns, block))

        def of_basis() -> Array:
            padded = jnp.pad(basis.columns, ((0, 0), (0, -self.deflated % self.width)))
            first = (index - self.probe_blocks) * self.width
            return lax.dynamic_slice_in_dim(padded, first, self.width, axis=1)

        branch = jnp.where(index < self.probe_blocks, basis.active.astype(int), 2)
        return lax.switch(branch, [draw, projected, of_basis])

    def weight(self, index: Array, basis: Basis | None) -> Array:
        """1/repeats for probes, 1 for the basis, and 0 for a basis that is switched off."""
        active = basis is not None and basis.active
        return jnp.where(index < self.probe_blocks, 1 / self.probes.repeats, active)

    def joined(self, parts: Array) -> Array:
        """Results of shape (blocks, …, width) as (…, probes + deflated), without the padding."""
        flat = jnp.moveaxis(parts, 0, -2).reshape(*parts.shape[1:-1], -1)
        of_basis = flat[..., self.probe_blocks * self.width :][..., : self.deflated]
        return jnp.concatenate([flat[..., : self.probes.size], of_basis], axis=-1)
