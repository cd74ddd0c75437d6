"""Refusing a problem that cannot fit, before any of it is allocated."""

import os

import jax


def machine_memory() -> int:
    """The bytes of the host."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def device_memory() -> int:
    """The bytes of the default device. A CPU keeps no statistics, and has the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", machine_memory())


def require_memory(needed: float, subject: str, remedy: str) -> None:
    """Raise if `needed` bytes exceed the machine's memory."""
    memory = machine_memory()
    if needed > memory:
        raise ValueError(
            f"This problem is too large: {subject} would take about {needed / 1e9:,.1f} GB of "
            f"memory, and the limit is this machine's {memory / 1e9:,.1f} GB. {remedy}"
        )
