"""The product of packed nonzeros with a block, as a JAX primitive.

It is a primitive for the sake of one rule. The derivative in the nonzeros is a dot product for each
of them, and the one that JAX derives by itself stores a row of the block for each.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxspec._jax.fusion import stored

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
# XLA splits a longer sum into stages, and stores the terms.
_LONGEST_FUSED_SUM = 32


class Tier(NamedTuple):
    """The indices of one table, whose lines are rows of the matrix or segments of rows.

    Attributes:
        columns: (lines, width), the column of each slot.
        rows: (lines,), the row of each line. None if the lines are the matrix's rows.
        targets: (lines,), for segments: the line of the previous tier that each is added to.
        links: (lines of the previous tier,), for whole rows: the line here that continues each.
            The last line is all padding, for the rows that have ended.
    """

    columns: Any
    rows: Any = None
    targets: Any = None
    links: Any = None


type Tables = tuple[Array, ...]
type Matrix = tuple[Tables, tuple[Tier, ...]]


def _multiply(tables: Tables, block: Array, tiers: Sequence[Tier]) -> Array:
    """y_i = Σ_k a_ik x_{columns[i, k]} in each tier, added up from the last tier to the first."""
    sums = [
        functools.reduce(
            jnp.add,
            (table[:, k, None] * _lines(block, tier.columns[:, k]) for k in range(table.shape[1])),
        )
        for table, tier in zip(tables, tiers, strict=True)
    ]
    total = sums.pop()
    for tier in reversed(tiers[1:]):
        if tier.links is None:
            total = sums.pop().at[tier.targets].add(total, indices_are_sorted=True, **_IN_BOUNDS)
        else:
            total = sums.pop() + _lines(stored(total), tier.links)
    return total


def sample(left: Array, block: Array, tier: Tier) -> Array:
    """The entries of left @ block.T at the slots of a tier."""
    left = left if tier.rows is None else _lines(left, tier.rows)

    def add(total: Array, start: Any, count: int) -> Array:
        x, y = (lax.dynamic_slice_in_dim(part, start, count, axis=1) for part in (block, left))
        terms = y[:, None] * _lines(x, tier.columns)
        # On a CPU, XLA stores the terms of a plain sum, to hand them to a library. This it fuses.
        return total + lax.reduce(terms, terms.dtype.type(0), lambda a, b: a - (-b), (2,))

    total, count = jnp.zeros(tier.columns.shape, block.dtype), block.shape[1]
    if count <= _LONGEST_FUSED_SUM:
        return add(total, 0, count)
    chunks, rest = divmod(count, _LONGEST_FUSED_SUM)
    starts = jnp.arange(chunks) * _LONGEST_FUSED_SUM
    total, _ = lax.scan(lambda t, start: (add(t, start, _LONGEST_FUSED_SUM), None), total, starts)
    return add(total, count - rest, rest)


def _lines(block: Array, indices: Array) -> Array:
    return block.at[indices].get(**_IN_BOUNDS)


def product(matrix: Matrix, block: Array, adjoint: Matrix | None) -> Array:
    """A X, for tables and a block of one dtype."""
    operands, tree = jax.tree.flatten((matrix, block, adjoint))
    return _primitive.bind(*operands, tree=tree)


def _evaluate(*operands: Array, tree: Any) -> Array:
    (tables, tiers), block, _ = tree.unflatten(operands)
    return _multiply(tables, block, tiers)


def _abstract(*operands: Any, tree: Any) -> Any:
    (tables, _), block, _ = tree.unflatten(operands)
    return block.update(shape=(tables[0].shape[0], block.shape[1]), weak_type=False)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, tree: Any) -> tuple[Array, Any]:
    matrix, block, adjoint = tree.unflatten(primals)
    (tables_dot, _), block_dot, _ = tree.unflatten(tangents)
    image, terms = product(matrix, block, adjoint), []
    if not all(isinstance(table, ad.Zero) for table in tables_dot):
        terms.append(
            product((tuple(map(ad.instantiate_zeros, tables_dot)), matrix[1]), block, None)
        )
    if not isinstance(block_dot, ad.Zero):
        terms.append(product(matrix, block_dot, adjoint))
    if not terms:
        return image, ad.Zero(jax.typeof(image).to_tangent_aval())
    return image, functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *operands: Any, tree: Any) -> list[Array | None]:
    (tables, tiers), block, adjoint = tree.unflatten(operands)
    cotangent = ad.instantiate_zeros(cotangent)
    results: list[Array | None] = [None] * len(operands)
    place = tree.children()[0].num_leaves
    if not ad.is_undefined_primal(block):
        for index, (table, tier) in enumerate(zip(tables, tiers, strict=True)):
            if ad.is_undefined_primal(table):
                results[index] = sample(cotangent, block, tier)
    elif adjoint is None:
        transpose = jax.linear_transpose(lambda x: _multiply(tables, x, tiers), block.aval)
        results[place] = transpose(cotangent)[0]
    else:
        results[place] = stored(product(adjoint, cotangent.conj(), (tables, tiers)).conj())
    return results


def _batch(
    _: Any, operands: Sequence[Array], axes: Sequence[Any], *, tree: Any
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _primitive.bind(*operands, tree=tree), None
    matrix, block, adjoint = tree.unflatten(operands)
    block_axis = tree.unflatten(axes)[1]
    if block_axis is None or sum(axis is not None for axis in axes) > 1:
        return jax.vmap(functools.partial(_evaluate, tree=tree), tuple(axes))(*operands), 0
    # A batch of blocks is one wider block.
    block = jnp.moveaxis(block, block_axis, 1)
    image = product(matrix, lax.collapse(block, 1), adjoint)
    return image.reshape(len(image), *block.shape[1:]), 1


_primitive = Primitive("sparse_product")
_primitive.def_impl(jax.jit(_evaluate, static_argnames="tree"))
_primitive.def_abstract_eval(_abstract)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
