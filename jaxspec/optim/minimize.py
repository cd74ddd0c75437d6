"""The training loop, compiled as one program."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from equinox.internal import unvmap_any
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import NamedSharding

from jaxspec.optim.fit import Fit, FitState
from jaxspec.optim.progress import progress_bar, report
from jaxspec.optim.recipe import Recipe
from jaxspec.optim.trees import all_finite, split

_REMEDY = (
    "Lower the learning rate, or keep the parameters in the loss's domain with `optim.project`. "
    "With throw=False the run goes on and returns its history."
)


def minimize(
    loss: Callable[..., Any],
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    key: Array,
    steps: int,
    exact_loss: Callable[[Any], Any] | None = None,
    data: Any = None,
    has_aux: bool = False,
    prepare: Callable[..., Any] | None = None,
    prepare_every: int = 50,
    progress: bool = False,
    state: FitState | None = None,
    throw: bool = True,
) -> Fit:
    """Take `steps` steps of an optax optimizer on a noisy loss.

    Args:
        loss: `loss(params, key)`, a real scalar. It also gets `batch=` when there is `data`, and
            `prepared=` when there is `prepare`. All three are held through a step, so SVRG's two
            draws and the trials of a line search see the same function.
        params: any pytree. Floating-point and complex arrays are optimized, as are Python floats
            outside Equinox modules. Other leaves are held fixed.
        optimizer: any optax optimizer. It sees None in place of the fixed leaves.
        key: the key of step t depends on this key and on t alone.
        steps: the number of steps of this call.
        exact_loss: `exact_loss(params)`, the mean of `loss` over keys and batches, for `svrg`.
        data: a pytree of arrays whose leading axis counts batches. Step t gets batch t modulo
            their number.
        has_aux: whether `loss` returns a pair of the value and a pytree of arrays to record.
        prepare: `prepare(params, key)`, a pytree of set-up that is not differentiated. It runs
            inside the loop on steps 0, `prepare_every`, 2 `prepare_every`, ... If it has a
            parameter `previous`, that receives its last result; the first call is then made
            eagerly, with the default of `previous` or None.
        prepare_every: the number of steps between calls of `prepare`.
        progress: whether to show a bar. Without one, the loop itself never calls the host.
        state: the `state` of an earlier fit. With its `params` and the same `key`, the run goes on
            as if it had not stopped.
        throw: whether to stop and raise at the first loss or parameter that is not finite.
            Otherwise every step is taken, and `Fit.ok` tells.
    """
    _require_count("steps", steps, least=0)
    _require_count("prepare_every", prepare_every, least=1)
    _require_batches(data)
    moving, fixed = split(params)
    if not jax.tree.leaves(moving):
        raise ValueError("`params` has nothing to optimize: it needs floats, not integers.")

    problem = _Problem(loss, exact_loss, prepare, data, fixed, key, has_aux, int(prepare_every))
    if state is None:
        start = jnp.zeros((), jnp.int32)
        state = FitState(start, optimizer.init(moving), problem.first_prepared(moving))
    elif prepare is not None and state.prepared is None:
        raise ValueError(
            "`state` comes from a run without `prepare`, so it cannot resume this one."
        )

    shardings = tuple(map(_sharding, jax.tree.leaves(moving)))
    with progress_bar(steps) if progress else nullcontext() as bar:
        fit = _run(problem, Recipe(optimizer), moving, state, int(steps), shardings, throw, bar)
    if throw:
        fit = _require_finite(fit, state.step)
    return fit._replace(params=eqx.combine(fit.params, fixed))


class _Problem(eqx.Module):
    """The user's functions and data. Arrays inside a callable pytree are arguments of the loop."""

    loss: Callable[..., Any]
    exact_loss: Callable[[Any], Any] | None
    prepare: Callable[..., Any] | None
    data: Any
    fixed: Any
    key: Array
    has_aux: bool
    prepare_every: int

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

    def first_prepared(self, params: Any) -> Any:
        if self.prepare is None:
            return None
        if self.previous is not None:
            required = self.previous.default is inspect.Parameter.empty
            return self.call_prepare(params, 0, **({"previous": None} if required else {}))
        # Step 0 fills these zeros. So every result has the structure of a traced call, which an
        # eager one may not, and `prepare` is compiled once.
        shapes = eqx.filter_eval_shape(_traced_prepare, self, params, jnp.zeros((), jnp.int32))
        return _zeros(shapes)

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


_traced_prepare = eqx.filter_jit(_Problem.call_prepare)


def _step(
    problem: _Problem,
    optimizer: optax.GradientTransformationExtraArgs,
    params: Any,
    state: FitState,
) -> Fit:
    prepared = problem.refresh(params, state.step, state.prepared)
    objective = problem.draw(state.step, prepared)

    @jax.jit  # SVRG's second draw reuses the trace of the first.
    def differentiate(params: Any) -> Any:
        result, grad = jax.value_and_grad(objective, has_aux=True)(params)
        # In complex parameters, the direction of ascent is the conjugate of JAX's gradient.
        return result, optax.tree.conj(grad)

    # Optax's line searches refuse any keyword that `value_fn` does not name.
    def value_fn(
        params: Any, sample_grad: Any = None, full_grad: Any = None, obj_fn: Any = None
    ) -> Array:
        return objective(params)[0]

    (value, aux), grad = differentiate(params)
    updates, optimizer_state = optimizer.update(
        grad,
        state.optimizer,
        params,
        value=value,
        grad=grad,
        value_fn=value_fn,
        obj_fn=value_fn,
        sample_grad=lambda params: differentiate(params)[1],
        full_grad=None if problem.exact_loss is None else problem.full_grad,
    )
    optimizer_state = jax.tree.map(_keep_dtype, optimizer_state, state.optimizer)
    state = FitState(state.step + 1, optimizer_state, prepared)
    return Fit(optax.apply_updates(params, updates), value, aux, state)


@eqx.filter_jit
def _run(
    problem: _Problem,
    recipe: Recipe,
    params: Any,
    state: FitState,
    steps: int,
    shardings: tuple[NamedSharding | None, ...],
    throw: bool,
    bar: Array | None,
) -> Fit:
    arrays, structure = eqx.partition(state, eqx.is_array)

    @jax.jit  # The loop reuses the trace that finds the shapes of the history.
    def advance(params: Any, arrays: FitState, _: Array) -> Any:
        fit = _step(problem, recipe.optimizer, params, eqx.combine(arrays, structure))
        if bar is not None:
            report(bar, fit.state.step - state.step, steps, fit.losses)
        # A flag that differed across a `vmap` would batch the step count, and with it turn the
        # occasional work of `prepare` and SVRG into work for every step.
        stop = unvmap_any(~fit.ok) if throw else jnp.array(False)
        carry = _constrain(fit.params, shardings), eqx.filter(fit.state, eqx.is_array), stop
        return carry, (fit.losses, fit.aux)

    start = params, arrays, jnp.array(False)
    _, record = jax.eval_shape(advance, *start)

    def advance_unless_stopped(carry: Any, _: None) -> Any:
        return lax.cond(carry[2], lambda *carry: (carry, _zeros(record)), advance, *carry)

    (params, arrays, _), (losses, aux) = lax.scan(advance_unless_stopped, start, length=steps)
    return Fit(_constrain(params, shardings), losses, aux, eqx.combine(arrays, structure))


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf,
        shapes,
    )


def _keep_dtype(new: Any, old: Any) -> Any:
    """Some optimizers widen their state when the loss is wider than the parameters."""
    return new.astype(old.dtype) if eqx.is_inexact_array(old) else new


def _sharding(leaf: Array) -> NamedSharding | None:
    """A sharding that the compiler would be free to change. Explicit ones are part of the type."""
    sharding = None if isinstance(leaf, Tracer) else leaf.sharding
    if isinstance(sharding, NamedSharding) and not sharding.mesh.explicit_axes:
        return sharding
    return None


def _constrain(params: Any, shardings: tuple[NamedSharding | None, ...]) -> Any:
    leaves, structure = jax.tree.flatten(params)
    return structure.unflatten(
        leaf if sharding is None else lax.with_sharding_constraint(leaf, sharding)
        for leaf, sharding in zip(leaves, shardings, strict=True)
    )


def _require_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, not {value!r}.")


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


def _require_finite(fit: Fit, start: Array) -> Fit:
    ok = fit.ok
    if isinstance(ok, Tracer):
        return eqx.error_if(fit, ~ok, f"The loss or the parameters are not finite. {_REMEDY}")
    if not ok:
        step = max(int(fit.state.step) - 1, int(start))
        culprit = "parameters are" if all_finite(fit.losses) else "loss is"
        raise FloatingPointError(f"The {culprit} not finite at step {step}. {_REMEDY}")
    return fit
