"""Derivatives of every order, for functions whose loops run to a degree drawn at run time.

JAX cannot reverse a `while_loop`, and a `custom_vjp` that does so by hand rules out `jvp`. But the
gradient G of a scalar, computed with such a rule, can be differentiated forwards, and DᵏG(x)[u…] is
symmetric in its directions, so it is its own transpose. One primitive for it therefore gives
`grad`, `jvp`, `hessian` and any nesting of them.

Its batching rule is a loop. Each member of a `vmap` then stops at its own degree, takes its own
branches, and reuses the buffers of the last.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxspec._jax.control_flow import is_traced

type Leaves = tuple[int, ...]

_PLAIN: dict[str, Any] = {"wanted": (), "depth": 0}

# A batch on an accelerator runs this many members at once.
_ACCELERATOR_BATCH = 64


def differentiable(fn: Callable[..., tuple[Array, Any]], *args: Any) -> tuple[Array, Any]:
    """`fn(*args)`, an array and a pytree of constants, with derivatives of every order.

    `fn` need only support `jax.grad`. An array y is the gradient in u of the scalar Re Σ u·y.
    """
    if not is_traced(args):
        return fn(*args)
    dynamic, static = eqx.partition(args, eqx.is_array)
    program, result = jax.make_jaxpr(lambda x: fn(*eqx.combine(x, static)), return_shape=True)(
        dynamic
    )
    # A jaxpr holds its constants, which may be tracers, and this one is kept as a parameter.
    leaves, program = [*program.consts, *jax.tree.leaves(dynamic)], program.with_consts([])
    structure, like = jax.tree.structure(result), result[0]
    if like.shape == () and like.dtype.kind == "f":
        return structure.unflatten(_bind(leaves, [], program=program, **_PLAIN, linear=None))

    def paired(weights: Array, *leaves: Array) -> list[Array]:
        first, *rest = jax.core.eval_jaxpr(program, [], *leaves)
        return [jnp.sum(weights * first).real, *rest]

    zeros = jnp.zeros(like.shape, like.dtype)
    pairing = jax.make_jaxpr(paired)(zeros, *leaves)

    def call(weights: Array) -> tuple[Array, list[Array]]:
        total, *rest = _bind([weights, *leaves], [], program=pairing, **_PLAIN, linear=0)
        return total, rest

    first, rest = jax.grad(call, has_aux=True)(zeros)
    return structure.unflatten([first, *rest])


def with_adjoint(
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[..., Any],
    inputs: Any,
    *constants: Any,
) -> Any:
    """The result of `forward(inputs, *constants)`, which also returns what `backward` needs.

    `backward(saved, cotangent, moving, inputs, *constants)` returns the cotangent of `inputs`.
    `moving` marks the leaves that need one; the others may be `None`.
    """
    if not is_traced(inputs, constants):
        return forward(inputs, *constants)[0]
    dynamic, static = eqx.partition((inputs, constants), eqx.is_array)

    def arguments(dynamic: Any) -> tuple[Any, ...]:
        inputs, constants = eqx.combine(dynamic, static)
        return inputs, *constants

    def run(marked: Any) -> tuple[Any, Any]:
        dynamic = jax.tree.map(lambda x: x.value, marked)
        # `None` for a leaf at rest is structure, and so stays known while tracing.
        marks = jax.tree.map(lambda x: () if x.perturbed else None, marked[0])
        result, saved = forward(*arguments(dynamic))
        return result, (saved, dynamic, marks)

    def reverse(residuals: Any, cotangent: Any) -> tuple[Any]:
        saved, dynamic, marks = residuals
        inputs, *constants = arguments(dynamic)
        moving = jax.tree.map(lambda x, mark: mark == () and eqx.is_inexact_array(x), inputs, marks)
        cotangent = jax.tree.map(_instantiated, cotangent)
        return ((backward(saved, cotangent, moving, inputs, *constants), None),)

    call = jax.custom_vjp(lambda dynamic: forward(*arguments(dynamic))[0])
    call.defvjp(run, reverse, symbolic_zeros=True)
    return call(dynamic)


def _instantiated(cotangent: Any) -> Any:
    shape, dtype = cotangent.shape, cotangent.dtype
    is_zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
    return np.zeros(shape, dtype) if is_zero else cotangent


def constant(tree: Any) -> Any:
    """`tree`, as a constant to autodiff."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, tree)


def _evaluate(
    *operands: Array,
    program: core.Jaxpr,
    wanted: Leaves,
    directions: tuple[Leaves, ...],
    depth: int,
    linear: int | None,
) -> list[Array]:
    """With no directions, the program's outputs and then G; otherwise DᵏG[directions].

    G has an entry for each leaf in `wanted`. The operands are the leaves, and then the entries of
    each direction. They have `depth` leading batch axes, of length 1 where they are not batched.
    """
    if depth:
        inner = functools.partial(
            _evaluate,
            program=program,
            wanted=wanted,
            directions=directions,
            depth=depth - 1,
            linear=linear,
        )
        return _loop(inner, operands)
    leaves, tangents = _split(operands, program, directions)
    if linear is not None and directions == ((linear,),) and linear not in wanted:
        # This is the reverse derivative of an array: one reverse pass, not the change of one.
        leaves[linear] = tangents.pop()[linear]
    # A `custom_vjp` refuses `jvp` until `grad` has opened it, so `grad` sees all that moves.
    active = sorted(set(wanted).union(*tangents))

    def run(moving: dict[int, Array]) -> tuple[Array, list[Array]]:
        inputs = [moving.get(index, leaf) for index, leaf in enumerate(leaves)]
        outputs = jax.core.eval_jaxpr(program, program.consts, *inputs)
        return outputs[0], outputs

    def derivative(order: int, moving: dict[int, Array]) -> list[Array]:
        if order:
            along = tangents[order - 1]
            start = {index: moving[index] for index in along}
            return jax.jvp(lambda x: derivative(order - 1, moving | x), (start,), (along,))[1]
        gradient, outputs = jax.grad(run, has_aux=True)(moving) if moving else ({}, run({})[1])
        return ([] if directions else outputs) + [gradient[index] for index in wanted]

    return derivative(len(tangents), {index: leaves[index] for index in active})


def _split(
    operands: Sequence[Any], program: core.Jaxpr, directions: tuple[Leaves, ...]
) -> tuple[list[Any], list[dict[int, Any]]]:
    rest = iter(operands)
    leaves = [next(rest) for _ in program.invars]
    return leaves, [{index: next(rest) for index in direction} for direction in directions]


def _bind(leaves: Sequence[Array], tangents: Sequence[dict[int, Array]], **params: Any) -> list:
    entries = (entry for tangent in tangents for entry in tangent.values())
    return _derivative.bind(*leaves, *entries, directions=tuple(map(tuple, tangents)), **params)


def _loop(fn: Callable[..., list[Array]], operands: Sequence[Array]) -> list[Array]:
    (size,) = jnp.broadcast_shapes(*(operand.shape[:1] for operand in operands))
    batched = {index: x for index, x in enumerate(operands) if len(x) == size}
    shared = [x[0] if len(x) == 1 else None for x in operands]
    width = None if jax.default_backend() == "cpu" else min(size, _ACCELERATOR_BATCH)
    return lax.map(
        lambda member: fn(*(member.get(index, x) for index, x in enumerate(shared))),
        batched,
        batch_size=width,
    )


def _abstract(
    *operands: Any,
    program: core.Jaxpr,
    wanted: Leaves,
    directions: tuple[Leaves, ...],
    depth: int,
    **_: Any,
) -> list[Any]:
    batch = jnp.broadcast_shapes(*(operand.shape[:depth] for operand in operands))
    inputs = program.invars
    results = [*([] if directions else program.outvars), *(inputs[index] for index in wanted)]
    if not depth:
        return [var.aval for var in results]
    avals: list[Any] = [var.aval for var in results]
    return [jax.core.ShapedArray(batch + aval.shape, aval.dtype) for aval in avals]


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    wanted: Leaves,
    directions: tuple[Leaves, ...],
    **params: Any,
) -> tuple[list[Array], list[Any]]:
    program, depth = params["program"], params["depth"]
    leaves, along = _split(primals, program, directions)
    leaf_tangents, along_tangents = _split(tangents, program, directions)
    moved = _nonzero(dict(enumerate(leaf_tangents)))
    terms = [[*along, moved]] + [
        [*along[:order], _nonzero(tangent), *along[order + 1 :]]
        for order, tangent in enumerate(along_tangents)
    ]
    changes = [
        _bind(leaves, term, wanted=wanted, **params) for term in terms if wanted and all(term)
    ]
    change = [functools.reduce(jnp.add, parts) for parts in zip(*changes, strict=True)]
    if directions:
        return _bind(leaves, along, wanted=wanted, **params), change

    needed, count = tuple(sorted({*wanted, *moved})), len(program.outvars)
    results = _bind(leaves, [], wanted=needed, **params)
    outputs, gradient = results[:count], dict(zip(needed, results[count:], strict=True))
    slope = sum(
        jnp.sum(gradient[index] * tangent, axis=tuple(range(depth, tangent.ndim))).real.astype(
            outputs[0].dtype
        )
        for index, tangent in moved.items()
    )
    constants = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs[1:]]
    return outputs + [gradient[index] for index in wanted], [slope, *constants, *change]


def _nonzero(tangents: dict[int, Any]) -> dict[int, Array]:
    return {
        index: tangent
        for index, tangent in tangents.items()
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    wanted: Leaves,
    directions: tuple[Leaves, ...],
    **params: Any,
) -> list[Array | None]:
    leaves, along = _split(operands, params["program"], directions)
    incoming = _nonzero(dict(zip(wanted, cotangents, strict=True)))
    results: list[Array | None] = [None] * len(leaves)
    for order, tangent in enumerate(along):
        linear = {index: x for index, x in tangent.items() if ad.is_undefined_primal(x)}
        found = {}
        if linear and incoming:
            swapped = [*along[:order], incoming, *along[order + 1 :]]
            parts = _bind(leaves, swapped, wanted=tuple(linear), **params)
            for (index, x), part in zip(linear.items(), parts, strict=True):
                shared = tuple(axis for axis in range(params["depth"]) if x.aval.shape[axis] == 1)
                found[index] = jnp.sum(part, axis=shared, keepdims=True)
        results += [found.get(index) for index in tangent]
    return results


def _batch(
    _: Any, operands: Sequence[Array], axes: Sequence[int | None], *, depth: int, **params: Any
) -> tuple[list[Array], list[int | None]]:
    if all(axis is None for axis in axes):
        results = _derivative.bind(*operands, depth=depth, **params)
        return results, [None] * len(results)
    leading = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    results = _derivative.bind(*leading, depth=depth + 1, **params)
    return results, [0] * len(results)


class _Opaque(core.Primitive):
    def is_high(self, *avals: Any, **params: Any) -> bool:
        """JAX 0.12 would otherwise want to expand the program's custom rules before lowering."""
        return False


_derivative = _Opaque("spectral_derivative")
_derivative.multiple_results = True
_derivative.def_impl(
    jax.jit(_evaluate, static_argnames=("program", "wanted", "directions", "depth", "linear"))
)
_derivative.def_abstract_eval(_abstract)
ad.primitive_jvps[_derivative] = _jvp
ad.primitive_transposes[_derivative] = _transpose
batching.fancy_primitive_batchers[_derivative] = _batch
mlir.register_lowering(_derivative, mlir.lower_fun(_evaluate, multiple_results=True))
