"""The optax optimizers that depart from its protocol, known by their public state types."""

from typing import Any

import jax
import optax

from jaxspec.optim.svrg import SVRGState
from jaxspec.optim.trees import refused_if

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


def with_keywords(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer, taking any keywords. Optax's own adapter drops those of `MultiSteps`."""
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)  # pyright: ignore
    return optax.with_extra_args_support(optimizer)


def trained(params: Any) -> Any:
    """The parameters that the loss sees: under `lookahead`, the fast ones."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def keywords(state: Any, grad_fn: Any, **others: Any) -> dict[str, Any]:
    """Those that `update` can take. SAM needs `grad_fn`, and refuses all others."""
    return {"grad_fn": grad_fn} if _parts(state, optax.contrib.SAMState) else others


def require_compatible(params: Any, state: Any) -> None:
    """Raise if the optimizer with this state cannot do what it promises."""
    if bool(_parts(state, optax.LookaheadState)) != isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "`optax.lookahead` and params=optax.LookaheadParams.init_synced(params) go together. "
            "The loss then gets the fast parameters, and the result is `fit.params.slow`."
        )
    if _parts(state, SVRGState) and _parts(state, _LINE_SEARCHES):
        raise ValueError(
            "`svrg` cannot be used with a line search, which tests its steps on the noisy loss and "
            "so brings the noise back. Use a constant step, as in optax.sgd(0.1)."
        )
    needs_keywords = SVRGState, *_LINE_SEARCHES
    wrappers = _parts(state, optax.contrib.SAMState) or _parts(state, optax.LookaheadState)
    if wrappers and _parts(state, needs_keywords):
        raise ValueError(
            "`svrg` and line searches need keywords that optax's `sam` and `lookahead` do not pass "
            "on. Use one or the other."
        )


def synchronized[T](value: T, state: Any) -> T:
    """`value`, unless SAM has left the parameters at one of its adversarial points."""
    message = (
        "The run ends on an adversarial step of `sam`, away from the optimum. Make `steps` a "
        "multiple of its `sync_period`, or pass opaque_mode=True."
    )
    for part in _parts(state, optax.contrib.SAMState):
        value = refused_if(part.steps_since_sync != 0, value, message)
    return value


def _parts(state: Any, kind: type | tuple[type, ...]) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
