"""What `minimize` evaluates at each step: the loss, its batch and its set-up."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxspec.optim.trees import zeros


class Problem(eqx.Module):
    """The user's functions and data. Arrays inside a callable pytree are arguments of the loop."""

    loss: Callable[..., Any]
    exact_loss: Callable[[Any], Any] | None
    prepare: Callable[..., Any] | None
    data: Any
    fixed: Any
    key: Array
    has_aux: bool
    prepare_every: int

    def __check_init__(self) -> None:
        _require_batches(self.data)

    def keys(self, step: Array | int) -> Array:
        """Independent keys for the loss and for `prepare`."""
        return jax.random.split(jax.random.fold_in(self.key, step))

    def draw(self, step: Array, prepared: Any) -> Callable[[Any], tuple[Array, Any]]:
        """The loss of one step, as a function from the parameters to (value, aux)."""
        key, given = self.keys(step)[0], {}
        if self.data is not None:
            given["batch"] = jax.tree.map(lambda leaf: leaf[step % len(leaf)], self.data)
        if self.prepare is not None:
            given["prepared"] = prepared

        def objective(params: Any) -> tuple[Array, Any]:
            result = self.loss(eqx.combine(params, self.fixed), key, **given)
            return result if self.has_aux else (result, None)

        return objective

    def full_grad(self, params: Any) -> Any:
        def exact(params: Any) -> Any:
            assert self.exact_loss is not None
            return self.exact_loss(eqx.combine(params, self.fixed))

        return optax.tree.conj(jax.grad(exact)(params))

    @property
    def previous(self) -> inspect.Parameter | None:
        """The parameter by which `prepare` asks for its last result."""
        assert self.prepare is not None
        return inspect.signature(self.prepare).parameters.get("previous")

    def call_prepare(self, params: Any, step: Array | int, **previous: Any) -> Any:
        assert self.prepare is not None
        return self.prepare(eqx.combine(params, self.fixed), self.keys(step)[1], **previous)

    def first_prepared(self, params: Any, resumed_at: Array | None = None) -> Any:
        if self.prepare is None:
            return None
        if self.previous is not None:
            required = self.previous.default is inspect.Parameter.empty
            return self.call_prepare(params, 0, **({"previous": None} if required else {}))
        if resumed_at is not None:
            return _traced_prepare(self, params, resumed_at)
        # Step 0 fills these zeros. So every result has the structure of a traced call, which an
        # eager one may not, and `prepare` is compiled once.
        shapes = eqx.filter_eval_shape(_traced_prepare, self, params, jnp.zeros((), jnp.int32))
        return zeros(shapes)

    def refresh(self, params: Any, step: Array, prepared: Any) -> Any:
        """`prepared`, renewed if that is due at this step."""
        if self.prepare is None:
            return prepared
        arrays, structure = eqx.partition(prepared, eqx.is_array)
        previous = {} if self.previous is None else {"previous": prepared}

        def renew() -> Any:
            renewed = _traced_prepare(self, params, step, **previous)
            _require_same_structure(prepared, renewed)
            return eqx.filter(renewed, eqx.is_array)

        due = (step % self.prepare_every == 0) & ((step > 0) | (not previous))
        return eqx.combine(lax.cond(due, renew, lambda: arrays), structure)


_traced_prepare = eqx.filter_jit(Problem.call_prepare)


def _require_batches(data: Any) -> None:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(data)]
    counts = {shape[0] if shape else 0 for shape in shapes}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(
            "Every array in `data` needs the same leading axis, which counts the batches, but the "
            f"shapes are {shapes}. Use x[None] for a single batch."
        )


def _require_same_structure(old: Any, new: Any) -> None:
    def outline(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(x.shape, x.dtype) if eqx.is_array(x) else x for x in leaves]

    if outline(old) != outline(new):
        raise ValueError(
            "`prepare` must return the same structure, shapes and dtypes on every call, and "
            f"numbers that change must be arrays. It returned\n{eqx.tree_pformat(old)}\n"
            f"and then\n{eqx.tree_pformat(new)}"
        )
