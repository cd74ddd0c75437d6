"""Traced programs with the mesh taken out of their types.

A user's function is traced where the mesh's axes are of one kind, and runs where they are of
another: automatic inside a verb, or manual on one device. JAX refuses to mix the kinds.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxspec._jax.interpreter import bind, interpret

_NO_MESH = jax.sharding.AbstractMesh((), ())


def plain(array: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype alone."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def without_mesh(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """The same program, traced again outside any mesh."""
    inputs = [plain(var.aval) for var in jaxpr.invars]
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return jax.make_jaxpr(functools.partial(_replay, jaxpr))(*inputs)


def _replay(jaxpr: core.Jaxpr, *inputs: Any) -> list[Any]:
    return interpret(jaxpr, inputs, _apply, lambda value: value)


def _apply(equation: Any, operands: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return _replay(params["jaxpr"], *operands)
    if name == "custom_jvp_call":
        return _with_its_rule(equation, operands)
    if name == "reshard":
        return operands
    if name in ("scan", "while", "cond"):
        nested = {key: x for key, x in params.items() if key.endswith(("jaxpr", "branches"))}
        params = params | jax.tree.map(without_mesh, nested)
    elif name != "sharding_constraint":
        params = params | dict.fromkeys({"sharding", "out_sharding"} & params.keys())
    return bind(equation, operands, params)


def _with_its_rule(equation: Any, operands: list[Any]) -> Sequence[Any]:
    """A `custom_jvp` call, whose rule is traced on the old mesh and then replayed."""
    body, types = equation.params["call_jaxpr"], [atom.aval for atom in equation.invars]
    moving = [index for index, x in enumerate(types) if jnp.issubdtype(x.dtype, np.inexact)]

    def differentiated(primals: list[Any], tangents: list[Any]) -> Any:
        def call(*moved: Any) -> Sequence[Any]:
            inputs = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
            return bind(equation, [*inputs.values()])

        return jax.jvp(call, [primals[index] for index in moving], tangents)

    def rule(primals: tuple, tangents: tuple) -> tuple[list[Any], list[Any]]:
        with equation.ctx.manager:
            traced = jax.make_jaxpr(differentiated)(types, [types[index] for index in moving])
        # JAX traces a rule once, under whichever mesh first needs it, and reuses that everywhere.
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            results = _replay(traced, *primals, *(tangents[i] for i in moving))
        return results[: len(equation.outvars)], results[len(equation.outvars) :]

    call = jax.custom_jvp(functools.partial(_replay, body))
    call.defjvp(rule)
    return call(*operands)
