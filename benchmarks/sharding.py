"""Memory on each device under sharding: python -m benchmarks.sharding [KIND ...].

It compiles the default log det and its gradient in every parameter, and reads the program's
arguments, results and temporary space. Nothing is timed, so simulated CPU devices will do.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from benchmarks import problems
from benchmarks.harness import print_machine, print_table
from jaxspec.operators import AbstractOperator, Dense, Gram, Hessian, Kernel

DEVICES = (2, 4, 8)


def kernel(rows: int, store: bool) -> Kernel:
    points = np.zeros((rows, 3), np.float32)
    return Kernel(lambda x, y: jnp.exp(-jnp.sum((x - y) ** 2)), points, store=store)


def hessian() -> Hessian:
    def loss(weights: jax.Array, batch: jax.Array) -> jax.Array:
        return jnp.sum(jnp.tanh(batch @ weights) ** 2)

    return Hessian(loss, jnp.zeros((64, 16)), np.zeros((4, 32_768, 64), np.float32))


OPERATORS: dict[str, Callable[[], AbstractOperator]] = {
    "dense, 16,384 rows": lambda: Dense(np.zeros((16_384,) * 2, np.float32)),
    "sparse, grid 1000²": lambda: js.as_operator(problems.grid(1000, 2, 0.1).matrix),
    "stored kernel, 20,000 points": lambda: kernel(20_000, True),
    "tiled kernel, 400,000 points": lambda: kernel(400_000, False),
    "Gram, 200,000 × 1,000": lambda: Gram(np.zeros((200_000, 1000), np.float32)),
    "Hessian, 131,072 examples": hessian,
}


def program(operator: AbstractOperator) -> Any:
    def loss(moving: Any, fixed: Any, key: jax.Array) -> jax.Array:
        return js.logdet(
            eqx.combine(moving, fixed).shift(0.1), key=key, throw=False, method=js.Chebyshev()
        )

    arguments = *eqx.partition(operator, eqx.is_inexact_array), jax.random.key(0)
    return jax.jit(jax.value_and_grad(loss)).lower(*arguments).compile()


def device_bytes(operator: AbstractOperator) -> int:
    memory = program(operator).memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def rows(counts: list[int]) -> Iterator[list[Any]]:
    for name, build in OPERATORS.items():
        if sys.argv[1:] and not name.startswith(tuple(sys.argv[1:])):
            continue
        operator = build()
        whole, shares = device_bytes(operator), []
        for count in counts:
            with jax.set_mesh(jax.make_mesh((count,), ("rows",))):
                shares.append(count * device_bytes(operator.sharded("rows")) / whole)
        yield [name, f"{whole / 1e6:,.0f}", *shares]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", max(DEVICES))
    print_machine()
    counts = [count for count in DEVICES if count <= jax.device_count()]
    header = [f"{count} devices, all together (≤ 1.25)" for count in counts]
    print_table(["operator", "one device, MB", *header], rows(counts))
