"""Curvature matrices of a model's loss, known by automatic differentiation."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxspec._jax.closures import Closure
from jaxspec._jax.devices import placed
from jaxspec.arrays import as_data, floating
from jaxspec.operators.base import AbstractOperator, Interval

# Enough to find a few concave outputs among many. What they miss, the verbs' check refuses.
_CURVATURE_STEPS = 16


class _Term(eqx.Module):
    """Batches of one shape, stacked, and the functions traced for that shape."""

    functions: tuple[Closure, ...]
    batches: Any


class _Curvature(AbstractOperator):
    """A real symmetric matrix over the flattened parameters that is a sum over batches."""

    params: Array
    terms: tuple[_Term, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.params), len(self.params))

    @property
    def dtype(self) -> np.dtype:
        return self.params.dtype

    @abc.abstractmethod
    def _product(self, functions: tuple[Closure, ...], batch: Any, vector: Array) -> Array:
        """One batch's matrix times one vector."""

    def matmat(self, block: Array) -> Array:
        if jnp.iscomplexobj(block):
            return self.matmat(block.real) + 1j * self.matmat(block.imag)
        vectors = block.T.astype(self.dtype)

        # Recomputing activations keeps a gradient's memory to that of one batch.
        @jax.checkpoint
        def add(functions: tuple[Closure, ...], total: Array, batch: Any) -> tuple[Array, None]:
            return total + jax.vmap(lambda v: self._product(functions, batch, v))(vectors), None

        total = jnp.zeros_like(vectors)
        for term in self.terms:
            count = None if jax.tree.leaves(term.batches) else 1
            step = functools.partial(add, term.functions)
            total, _ = jax.lax.scan(step, total, term.batches, count)
        return total.T.astype(jnp.result_type(total, block))

    rmatmat = matmat

    def sharded(self, axis: str) -> _Curvature:
        terms = tuple(_Term(term.functions, placed(term.batches, axis, 1)) for term in self.terms)
        return eqx.tree_at(lambda operator: operator.terms, self, terms)

    def symmetrized(self) -> _Curvature:
        return self


class Hessian(_Curvature):
    """∇² loss(params), or Σ ∇² loss(params, batch) over `batches`.

    The matrix acts on the floating-point arrays of the pytree `params`, flattened and joined in
    pytree order; other leaves are held fixed. `batches` is a list of batches, which may differ in
    size, or a pytree of arrays whose first axis counts batches. Gradients reach the parameters,
    the data, and whatever `loss` closes over.

    Args:
        loss: a scalar function.
        params: where to differentiate it.
        batches: the data, if `loss` takes any.

    Example:
        >>> js.operators.Hessian(jnp.prod, jnp.ones(2)).to_dense().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """

    def __init__(self, loss: Callable[..., Any], params: Any, batches: Any = None) -> None:
        self.params, rebuild = _flatten(params)

        def term(stack: tuple) -> _Term:
            total = _traced(lambda p, batch: _scalar(loss(rebuild(p), *batch)), self.params, stack)
            return _Term((total,), stack)

        self.terms = tuple(map(term, _stacks(batches)))

    def _product(self, functions: tuple[Closure, ...], batch: Any, vector: Array) -> Array:
        return _hessian_product(lambda p: functions[0](p, batch), self.params, vector)


class GaussNewton(_Curvature):
    """Σ Jᵀ H J over `batches`, for J the Jacobian of `predict` and H the Hessian of `loss`.

    The functions are `predict(params, batch)` and `loss(outputs, batch)`, or `predict(params)` and
    `loss(outputs)` without batches. The matrix is semidefinite if `loss` is convex in the outputs.
    `params` and `batches` are as for `Hessian`.

    Args:
        predict: the model.
        loss: a scalar function of its outputs.
        params: where to differentiate it.
        batches: the data, if the functions take any.

    Example:
        >>> js.operators.GaussNewton(jnp.sum, jnp.square, jnp.ones(2)).to_dense().tolist()
        [[2.0, 2.0], [2.0, 2.0]]
    """

    def __init__(
        self,
        predict: Callable[..., Any],
        loss: Callable[..., Any],
        params: Any,
        batches: Any = None,
    ) -> None:
        self.params, rebuild = _flatten(params)

        def term(stack: tuple) -> _Term:
            model = _traced(lambda p, batch: predict(rebuild(p), *batch), self.params, stack)
            total = _traced(lambda out, batch: _scalar(loss(out, *batch)), model.result, stack)
            return _Term((model, total), stack)

        self.terms = tuple(map(term, _stacks(batches)))

    def _product(self, functions: tuple[Closure, ...], batch: Any, vector: Array) -> Array:
        predict, loss = functions
        outputs, push = jax.linearize(lambda p: predict(p, batch), self.params)
        curved = _hessian_product(lambda out: loss(out, batch), outputs, push(vector))
        return jax.linear_transpose(push, vector)(curved)[0]

    @property
    def proves_bounds(self) -> bool:
        return False

    def bounds(self) -> Interval:
        """Semidefinite, unless the loss is seen to curve down in the outputs."""
        constant = jax.lax.stop_gradient(self)

        def curves_down(term: _Term) -> Array:
            predict, loss = term.functions

            def of_batch(_: None, batch: Any) -> tuple[None, Array]:
                outputs, unravel = ravel_pytree(predict(constant.params, batch))
                return None, _curves_down(lambda out: loss(unravel(out), batch), outputs)

            count = None if jax.tree.leaves(term.batches) else 1
            return jax.lax.scan(of_batch, None, term.batches, count)[1].any()

        infinity = jnp.asarray(jnp.inf, self.dtype)
        is_indefinite = jnp.stack([*map(curves_down, constant.terms)]).any()
        return Interval(jnp.where(is_indefinite, -infinity, 0), infinity)


def _curves_down(fn: Callable[[Array], Array], point: Array) -> Array:
    """Whether conjugate gradients on the Hessian meet negative curvature (Steihaug, 1983)."""

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        residual, direction = state
        image = _hessian_product(fn, point, direction)
        curvature, squares = jnp.sum(direction * image), jnp.sum(residual**2)
        residual -= squares / curvature * image
        onward = residual + jnp.sum(residual**2) / squares * direction
        return (residual, onward), curvature / jnp.sum(direction**2)

    start = jax.random.normal(jax.random.key(0), point.shape, point.dtype)
    curvatures = jax.lax.scan(step, (start, start), length=_CURVATURE_STEPS)[1]
    return jnp.nanmin(curvatures) < -(jnp.finfo(point.dtype).eps ** 0.5) * jnp.nanmax(curvatures)


def _hessian_product(fn: Callable[[Any], Array], point: Any, direction: Any) -> Any:
    return jax.jvp(jax.grad(fn), (point,), (direction,))[1]


def _flatten(params: Any) -> tuple[Array, Callable[[Array], Any]]:
    """The floating-point arrays of a pytree as one vector, and the way back."""
    arrays, rest = eqx.partition(params, eqx.is_inexact_array)
    vector, unravel = ravel_pytree(jax.tree.map(as_data, arrays))
    if not vector.size or jnp.iscomplexobj(vector):
        raise ValueError(
            "`params` must hold real floating-point arrays. Wrap Python numbers in jnp.asarray, "
            "and split complex parameters into their real and imaginary parts."
        )
    return floating(vector), lambda p: eqx.combine(unravel(p.astype(vector.dtype)), rest)


def _stacks(batches: Any) -> list[tuple]:
    """For each shape of batch, the further arguments of the user's functions, stacked."""
    if batches is None:
        return [()]
    if isinstance(batches, list):
        groups: dict[Any, list[Any]] = {}
        for batch in batches:
            leaves, structure = jax.tree.flatten(batch)
            groups.setdefault((structure, *map(np.shape, leaves)), []).append(batch)
        stacks = [
            jax.tree.map(lambda *xs: jnp.stack([*map(as_data, xs)]), *same)
            for same in groups.values()
        ]
    else:
        stacks = [jax.tree.map(as_data, batches)]
    counts = [{leaf.shape[:1] for leaf in jax.tree.leaves(stack)} for stack in stacks]
    if not counts or any(len(count) != 1 or count & {(), (0,)} for count in counts):
        raise ValueError(
            "`batches` is a nonempty list of batches, or a pytree of arrays that all have the "
            "number of batches as their first axis. For one batch, pass [batch]."
        )
    return [(stack,) for stack in stacks]


def _traced(fn: Callable[[Any, tuple], Any], first: Any, stack: tuple) -> Closure:
    batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stack)
    with jax.default_matmul_precision("highest"):
        return Closure(fn, first, batch)


def _scalar(value: Any) -> Array:
    if np.shape(value) != ():
        raise ValueError(f"The loss must be a scalar, not shape {np.shape(value)}. Sum it.")
    return floating(value)
