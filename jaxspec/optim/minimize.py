"""The training loop, compiled as one program."""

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

from jaxspec._jax.equality import ByValue
from jaxspec._jax.errors import Refusal
from jaxspec._jax.memory import require_memory
from jaxspec.optim import wrappers
from jaxspec.optim.fit import Fit, FitState
from jaxspec.optim.problem import Problem
from jaxspec.optim.progress import progress_bar, report
from jaxspec.optim.trees import all_finite, refused_if, split, zeros

# Steps are counted in int32, as optax counts them.
_MOST_STEPS = 2**31 - 1
_REMEDY = (
    "Lower the learning rate, or keep the parameters in the loss's domain with `optim.project`. "
    "With throw=False the run goes on and returns its history."
)


class NotFinite(Refusal, FloatingPointError):
    """A run reached a NaN or an infinity."""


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
        optimizer: any optax optimizer. It sees None in place of the fixed leaves. `lookahead`
            needs `optax.LookaheadParams`, and the functions here then get the fast ones.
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
            as if it had not stopped. If its `prepared` is None, that is made afresh.
        throw: whether to stop and raise at the first loss or parameter that is not finite.
            Otherwise every step is taken, and `Fit.ok` tells.

    Returns:
        The parameters, the history of the loss, and the state from which to resume.

    Example:
        >>> import optax
        >>> loss = lambda x, key: (x - 2) ** 2 + jax.random.uniform(key)
        >>> print(f"{js.minimize(loss, 0.0, optax.sgd(0.2), key=key, steps=30).params:.3f}")
        2.000
    """
    _require_count("steps", steps, least=0)
    _require_count("prepare_every", prepare_every, least=1)
    moving, fixed = split(params)
    if not jax.tree.leaves(moving):
        raise ValueError("`params` has nothing to optimize: it needs floats, not integers.")

    point, settings = wrappers.trained(moving), wrappers.trained(fixed)
    problem = Problem(loss, exact_loss, prepare, data, settings, key, has_aux, int(prepare_every))
    if state is None:
        start = jnp.zeros((), jnp.int32)
        state = FitState(start, optimizer.init(moving), problem.first_prepared(point))
    elif state.prepared is None:
        state = state._replace(prepared=problem.first_prepared(point, resumed_at=state.step))
    wrappers.require_compatible(moving, state.optimizer)

    static = ByValue(wrappers.with_keywords(optimizer))
    shardings = tuple(map(_sharding, jax.tree.leaves(moving)))
    with progress_bar(steps) if progress else nullcontext() as bar:
        fit = _run(problem, static, moving, state, int(steps), shardings, throw, bar)
    if throw:
        fit = wrappers.synchronized(_finite(fit, state.step), fit.state.optimizer)
    return fit._replace(params=eqx.combine(fit.params, fixed))


def _step(
    problem: Problem,
    optimizer: optax.GradientTransformationExtraArgs,
    params: Any,
    state: FitState,
) -> Fit:
    point = wrappers.trained(params)
    prepared = problem.refresh(point, state.step, state.prepared)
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

    def sample_grad(params: Any, _: Any = None) -> Any:
        return differentiate(params)[1]

    (value, aux), grad = differentiate(point)
    keywords = wrappers.keywords(
        state.optimizer,
        grad_fn=sample_grad,
        value=value,
        grad=grad,
        value_fn=value_fn,
        obj_fn=value_fn,
        sample_grad=sample_grad,
        full_grad=None if problem.exact_loss is None else problem.full_grad,
    )
    updates, optimizer_state = optimizer.update(grad, state.optimizer, params, **keywords)
    optimizer_state = jax.tree.map(_keep_dtype, optimizer_state, state.optimizer)
    state = FitState(state.step + 1, optimizer_state, prepared)
    return Fit(optax.apply_updates(params, updates), value, aux, state)


@eqx.filter_jit
def _run(
    problem: Problem,
    optimizer: ByValue,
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
        fit = _step(problem, optimizer.value, params, eqx.combine(arrays, structure))
        if bar is not None:
            report(bar, fit.state.step - state.step, steps, fit.losses)
        # A flag that differed across a `vmap` would batch the step count, and with it turn the
        # occasional work of `prepare` and SVRG into work for every step.
        stop = unvmap_any(~fit.ok) if throw else jnp.array(False)
        carry = _constrain(fit.params, shardings), eqx.filter(fit.state, eqx.is_array), stop
        return carry, (fit.losses, fit.aux)

    start = params, arrays, jnp.array(False)
    _, record = jax.eval_shape(advance, *start)
    history = steps * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(record))
    require_memory(history, f"the history of {steps:,} steps", "Take fewer, and resume.")

    def advance_unless_stopped(carry: Any, _: None) -> Any:
        return lax.cond(carry[2], lambda *carry: (carry, zeros(record)), advance, *carry)

    (params, arrays, _), (losses, aux) = lax.scan(advance_unless_stopped, start, length=steps)
    return Fit(_constrain(params, shardings), losses, aux, eqx.combine(arrays, structure))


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
    if not isinstance(value, Integral) or not least <= int(value) <= _MOST_STEPS:
        raise ValueError(
            f"`{name}` must be an integer from {least} to {_MOST_STEPS:,}, not {value!r}."
        )


def _finite(fit: Fit, start: Array) -> Fit:
    """The fit, or an error if the run is not finite. Outside `jit`, the error names the step."""
    ok = fit.ok
    if not isinstance(ok, Tracer) and not ok:
        step = max(int(fit.state.step) - 1, int(start))
        culprit = "parameters are" if all_finite(fit.losses) else "loss is"
        raise NotFinite(f"The {culprit} not finite at step {step}. {_REMEDY}")
    return refused_if(~ok, fit, f"The loss or the parameters are not finite. {_REMEDY}")
