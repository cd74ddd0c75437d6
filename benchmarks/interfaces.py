"""Every verb by every way of calling it: python -m benchmarks.interfaces [ROWS ...] [VERB ...].

The matrix is the precision of a field on a triangular lattice with random couplings, in float32.
The floor is the time of the products that the value takes, alone in a loop. A gradient's floor is
four times that. Warm times are in milliseconds, for each member of a `vmap`.
"""

import collections
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxspec as js
from benchmarks.harness import print_machine, print_table, timed, warm_seconds
from jaxspec._jax import sparse_product as product
from jaxspec.methods.chebyshev.recur import Mapped, sweep
from jaxspec.operators import AbstractOperator, Interval

KEY, BATCH, SIZES = jax.random.key(0), 2, (100, 10_000, 1_000_000)
Verb = Callable[[AbstractOperator, jax.Array, jax.Array], jax.Array]

VERBS: dict[str, Verb] = {
    "logdet": lambda A, v, key: js.logdet(A, key=key, method=js.Chebyshev()),
    "trace_inverse": lambda A, v, key: js.trace_inverse(A, key=key, method=js.Chebyshev()),
    "spectral_sum": lambda A, v, key: js.spectral_sum(jnp.tanh, A, key=key, method=js.Chebyshev()),
    "von_neumann_entropy": lambda A, v, key: js.von_neumann_entropy(
        A, key=key, method=js.Chebyshev()
    ),
    "log_trace_exp": lambda A, v, key: js.log_trace_exp(A, key=key, method=js.Chebyshev()),
    "nuclear_norm": lambda A, v, key: js.nuclear_norm(
        A, smoothing=0.1, key=key, method=js.Chebyshev()
    ),
    "schatten_norm": lambda A, v, key: js.schatten_norm(A, 3.0, key=key, method=js.Chebyshev()),
    "estimate": lambda A, v, key: (
        js.estimate(jnp.log, A, key=key, rtol=0.1, method=js.Chebyshev()).value
    ),
    "bounds": lambda A, v, key: js.bounds(A, key=key, method=js.Chebyshev()).upper,
    "apply": lambda A, v, key: js.apply(jnp.sqrt, A, v, key=key, method=js.Chebyshev()),
    "quadratic_form": lambda A, v, key: js.quadratic_form(
        jnp.log, A, v, key=key, method=js.Chebyshev()
    ),
    "solve": lambda A, v, key: js.solve(A, v, method=js.Chebyshev()),
    "gaussian_logpdf": lambda A, v, key: js.gaussian_logpdf(
        v, covariance=A, key=key, method=js.Chebyshev()
    ),
    "diagonal": lambda A, v, key: js.diagonal(jnp.reciprocal, A, key=key, method=js.Chebyshev()),
    "entries": lambda A, v, key: js.entries(
        jnp.exp, A, np.arange(50), 1, key=key, method=js.Chebyshev()
    ),
    "spectrum": lambda A, v, key: js.spectrum(A, jnp.log, key=key, method=js.Chebyshev()).sum(
        jnp.log
    ),
}

_compiling: list[float] = []


def field(rows: int) -> AbstractOperator:
    side, random = math.isqrt(rows), np.random.default_rng(1)
    offsets = (1, side, side + 1)
    couplings = [random.uniform(0.1, 0.5, rows - offset) for offset in offsets]
    edges = scipy.sparse.diags_array(couplings, offsets=offsets)
    edges = edges + edges.T
    matrix = scipy.sparse.diags_array(edges.sum(axis=1) + 0.2) - edges
    return js.as_operator(scipy.sparse.csr_array(matrix, dtype=np.float32))


def _note(event: str, seconds: float, **_: Any) -> None:
    if event.endswith("backend_compile_duration"):
        _compiling.append(seconds)


def first_and_warm(call: Callable[[], Any]) -> tuple[float, float, int]:
    """The seconds spent compiling in a first call, a later call's, and its compilations."""
    _compiling.clear()
    timed(call)
    first, count = sum(_compiling), len(_compiling)
    times = [timed(call)[1]]
    while sum(times) < 0.3:
        times.append(timed(call)[1])
    return first, float(np.median(times)), len(_compiling) - count


def widths(verb: Verb, operator: AbstractOperator, vector: jax.Array) -> collections.Counter:
    """How many products of each width a call takes."""
    counts, multiply = collections.Counter(), product._multiply

    def counted(tables: Any, block: jax.Array, tiers: Any) -> jax.Array:
        jax.debug.callback(lambda: counts.update([block.shape[1]]))
        return multiply(tables, block, tiers)

    with mock.patch.object(product, "_multiply", counted):
        timed(jax.jit(lambda *arguments: verb(*arguments)), operator, vector, KEY)
    return counts


@functools.cache
def bare_seconds(rows: int, width: int) -> float:
    """One step of the three-term recurrence, which XLA fuses with the product."""

    @jax.jit
    def recurrence(staged: AbstractOperator, block: jax.Array, steps: jax.Array) -> Any:
        mapped = Mapped.of(staged, Interval(jnp.float32(0), jnp.float32(7)))
        return sweep(
            mapped,
            block,
            lambda _, j, w, new: (None, new[0, 0]),
            lambda x, j: (x, j < steps),
            None,
            steps > 0,
        )

    staged = jax.jit(lambda a: a.symmetrized().staged())(field(rows))
    block = jax.random.normal(KEY, (rows, width))
    short, long = (warm_seconds(recurrence, staged, block, count) for count in (2, 62))
    return (long - short) / 60


def row(name: str, operator: AbstractOperator) -> list[Any]:
    verb, rows, keys = VERBS[name], operator.shape[0], jax.random.split(KEY, BATCH)
    vector = jnp.asarray(np.random.default_rng(2).normal(size=rows), jnp.float32)

    def loss(values: jax.Array, operator: Any, vector: jax.Array) -> jax.Array:
        return jnp.sum(verb(operator.with_values(values), vector, KEY))

    calls = (
        functools.partial(verb, operator, vector, KEY),
        functools.partial(jax.jit(verb), operator, vector, KEY),
        functools.partial(jax.jit(jax.grad(loss)), operator.values, operator, vector),
        functools.partial(jax.jit(jax.vmap(verb, (None, None, 0))), operator, vector, keys),
    )
    first, warm, again = zip(*map(first_and_warm, calls), strict=True)
    times = np.array(warm) / [1, 1, 1, BATCH]
    cells = [name, f"{rows:,}", first[0], first[2], sum(again), *(1e3 * times)]
    if rows < 10**5:
        return [*cells, "", ""]
    counts = widths(verb, operator, vector)
    floor = sum(count * bare_seconds(rows, width) for width, count in counts.items())
    return [*cells, times[1] / floor, times[2] / (4 * floor)]


def table(sizes: list[int], names: list[str]) -> Iterator[list[Any]]:
    for rows in sizes:
        operator = field(rows)
        for name in names:
            # Otherwise a verb would find the program of another that it calls.
            jax.clear_caches()
            yield row(name, operator)


if __name__ == "__main__":
    jax.monitoring.register_event_duration_secs_listener(_note)
    print_machine()
    sizes = [int(word) for word in sys.argv[1:] if word.isdigit()] or list(SIZES)
    names = [word for word in sys.argv[1:] if not word.isdigit()] or list(VERBS)
    header = ["verb", "rows", "compiling, s (3)", "for grad", "recompiles (0)"]
    header += ["eager", "jit", "grad", "vmap", "jit ÷ floor (2)", "grad ÷ floor (2)"]
    print_table(header, table(sizes, names))
