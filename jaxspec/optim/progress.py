"""A progress bar that a compiled loop can advance."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# The loop names its bar by a number, which is data, so a new bar does not compile a new loop.
_bars: dict[int, Any] = {}
_handles = count()


@contextmanager
def progress_bar(steps: int) -> Iterator[Array]:
    """Open a bar, and give the handle that `report` takes."""
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: install the extra `plot`.") from error
    handle = next(_handles)
    _bars[handle] = tqdm(total=steps, unit="step")
    try:
        yield jnp.int32(handle)
        jax.effects_barrier()
    finally:
        _bars.pop(handle).close()


def report(handle: Array, done: Array, steps: int, loss: Array) -> None:
    """Show that `done` steps are done. A call to the host is slow, so a run makes at most 200."""
    due = (done % max(steps // 100, 1) == 0) | (done == steps)
    lax.cond(due, lambda: jax.debug.callback(_advance, handle, done, loss), lambda: None)


def _advance(handle: Array, done: Array, loss: Array) -> None:
    # Under an outer `jit`, the bar has closed by the time the loop runs.
    if (bar := _bars.get(int(handle))) is not None:
        bar.set_postfix_str(f"loss {float(loss):.6g}", refresh=False)
        bar.update(max(int(done) - bar.n, 0))
