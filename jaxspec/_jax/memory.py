"""Refusing a problem that cannot fit, before any of it is allocated."""

import os


def require_memory(needed: float, subject: str, remedy: str) -> None:
    """Raise if `needed` bytes exceed the machine's memory."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise ValueError(
            f"This problem is too large: {subject} would take about {needed / 1e9:,.1f} GB of "
            f"memory, and the limit is this machine's {memory / 1e9:,.1f} GB. {remedy}"
        )
