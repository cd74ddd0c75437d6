"""The columns that stand in for the identity: probes projected off a basis, then that basis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.arrays import adjoint_matmul, matmul
from jaxspec.probes import Colored


class Basis(NamedTuple):
    """Orthonormal columns, or zeros if deflation is not `active`."""

    columns: Array
    active: Array


class Probes(NamedTuple):
    """Blocks of columns v, with E Σ weight · v vᴴ = I. The basis may be off at run time."""

    scheme: Colored
    key: Array
    rows: int
    dtype: Any
    width: int
    basis: Basis | None = None

    @property
    def is_exact(self) -> bool:
        """Whether they are the columns of the identity."""
        return self.scheme.is_exact(self.rows)

    @property
    def deflated(self) -> int:
        """The number of columns of the basis."""
        return 0 if self.basis is None else self.basis.columns.shape[1]

    @property
    def is_deflating(self) -> Array:
        """Whether the basis is in use."""
        return jnp.asarray(self.basis is not None and self.basis.active)

    def fold[State](
        self, step: Callable[[State, Array, Array, Array], tuple[State, Any]], state: State
    ) -> tuple[State, Any]:
        """`lax.scan` of `step(state, index, weight, block)` over blocks of shape (rows, width).

        The weight is 1/repeats for probes, 1 for the basis, and 0 for a basis that is switched off.
        """

        def on_block(state: State, index: Array) -> tuple[State, Any]:
            is_random = index < self._random_blocks
            weight = jnp.where(is_random, 1 / self.scheme.repeats, self.is_deflating)
            return step(
                state, index, weight.astype(jnp.finfo(self.dtype).dtype), self._block(index)
            )

        blocks = self._random_blocks + -(-self.deflated // self.width)
        if blocks == 1:
            state, results = on_block(state, jnp.int32(0))
            return state, jax.tree.map(lambda result: result[None], results)
        # Without this, a gradient would hold the last two blocks of every chunk at once.
        body = jax.checkpoint(on_block) if self._random_blocks > 1 else on_block  # pyright: ignore
        return lax.scan(body, state, jnp.arange(blocks, dtype=jnp.int32))

    def joined(self, parts: Array) -> Array:
        """Results of shape (blocks, …, width) as (…, probes + deflated), without the padding."""
        flat = jnp.moveaxis(parts, 0, -2).reshape(*parts.shape[1:-1], -1)
        of_basis = flat[..., self._random_blocks * self.width :][..., : self.deflated]
        return jnp.concatenate([flat[..., : self.scheme.size], of_basis], axis=-1)

    def membership(self, index: Array) -> Array:
        """Which repeats each column of a block counts in, of shape (width, repeats)."""
        repeats = self.scheme.repeats
        own = (index * self.width + jnp.arange(self.width))[:, None] % repeats
        return (own == jnp.arange(repeats)[None, :]) | (index >= self._random_blocks)

    @property
    def _random_blocks(self) -> int:
        return -(-self.scheme.size // self.width)

    def _block(self, index: Array) -> Array:
        def draw() -> Array:
            return self.scheme.block(
                self.key, self.rows, self.dtype, index * self.width, self.width
            )

        if (basis := self.basis) is None:
            return draw()

        def projected() -> Array:
            block = draw()
            return block - matmul(basis.columns, adjoint_matmul(basis.columns, block))

        def of_basis() -> Array:
            padded = jnp.pad(basis.columns, ((0, 0), (0, -self.deflated % self.width)))
            first = (index - self._random_blocks) * self.width
            return lax.dynamic_slice_in_dim(padded, first, self.width, axis=1)

        branch = jnp.where(index < self._random_blocks, basis.active.astype(int), 2)
        return lax.switch(branch, [draw, projected, of_basis])
