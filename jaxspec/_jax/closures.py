"""Python functions as pytrees: the arrays that they close over become leaves."""

from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.ref import AbstractRef

from jaxspec._jax.mesh_types import plain, without_mesh


class _Program:
    """A jaxpr that equals any other with the same equations."""

    def __init__(self, jaxpr: core.Jaxpr, result: Any) -> None:
        self.jaxpr, self.result = jaxpr, result
        self.signature = (_signature(jaxpr), jax.tree.structure(result))
        self.hash = hash(self.signature)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self.signature == other.signature


class Closure(eqx.Module):
    """`fn`, traced once for arguments with the shapes and dtypes of `examples`.

    Gradients reach whatever `fn` closes over. Two closures that run the same operations have the
    same structure, so a lambda written afresh for each call does not compile afresh, and a function
    that reads a global variable sees its current value.
    """

    constants: list[Array]
    program: _Program = eqx.field(static=True)

    def __init__(self, fn: Callable[..., Any], *examples: Any) -> None:
        # JAX caches traces by the identity of the function, so it gets a new one.
        traced, result = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(
            *jax.tree.map(plain, examples)
        )
        types = [jax.typeof(constant) for constant in traced.consts]
        if any(isinstance(each, AbstractRef) for each in types):
            raise TypeError(
                "The function closes over a jax.Ref, whose value could change between products. "
                "Read it first, as in `value = ref[...]`, and close over that array."
            )
        meshes = [jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in types)]
        constants = traced.consts
        if not all(mesh.empty for mesh in meshes):
            traced = without_mesh(traced.with_consts([]))
            constants = [*traced.consts, *constants]
        self.constants = [jnp.asarray(constant) for constant in constants]
        # A static field outlives the call, so it must hold no array and no tracer.
        self.program = _Program(traced.with_consts([]), jax.tree.map(plain, result))

    @property
    def arguments(self) -> list[Any]:
        """The shapes and dtypes of the leaves of its arguments."""
        return [var.aval for var in self.program.jaxpr.invars[len(self.constants) :]]

    @property
    def result(self) -> Any:
        """The shapes and dtypes of what the function returns."""
        return self.program.result

    def __call__(self, *args: Any) -> Any:
        leaves = core.jaxpr_as_fun(self.program.jaxpr)(*self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)


def _signature(jaxpr: core.Jaxpr) -> Hashable:
    """Nested programs and custom derivatives compare by identity, which errs towards compiling."""
    inputs = jaxpr.invars
    defined = [*inputs, *(var for equation in jaxpr.eqns for var in equation.outvars)]
    position = {var: index for index, var in enumerate(defined)}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return position[atom]

    equations = tuple(
        (equation.primitive, tuple(map(name, equation.invars)), tuple(equation.params.items()))
        for equation in jaxpr.eqns
    )
    return tuple(var.aval for var in inputs), equations, tuple(map(name, jaxpr.outvars))
