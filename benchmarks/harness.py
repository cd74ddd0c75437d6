"""Timing and reporting that all benchmarks share."""

import importlib.metadata
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax


def timed(fn: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The finished result of one call, and its seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(fn(*args))
    return result, time.perf_counter() - start


def warm_seconds(fn: Callable[..., Any], *args: Any, repeats: int = 5) -> float:
    """The median time of a call, after one that compiles."""
    timed(fn, *args)
    return statistics.median(timed(fn, *args)[1] for _ in range(repeats))


def print_machine(*peers: str) -> None:
    """Say what the figures that follow were measured on."""
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", *peers)
    )
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    print(f"{devices}, {platform.machine()}, {os.cpu_count()} cores; {versions}\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A Markdown table, printed a row at a time. Floats get three significant digits."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
    print()
