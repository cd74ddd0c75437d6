"""A pattern cut into equal runs of rows, one for each device, and what each needs of the others.

Every array here is the parts' arrays, padded to one length and joined along the first axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspec._jax.sparse_product import Tier
from jaxspec.operators.sparse.layout import Layout, arranged, widths_for
from jaxspec.operators.sparse.pattern import Pattern


class Halo(NamedTuple):
    """The lines of a sharded array that each device reads from the others."""

    sent: Any
    """On one device, of shape (devices, lines): which of its own lines each device needs."""

    def extended(self, own: Array, axis: str) -> Array:
        """Inside `shard_map`: this device's lines, and then those that it needs."""
        received = lax.all_to_all(own[self.sent], axis, 0, 0)
        return jnp.concatenate([own, lax.collapse(received, 0, 2)])


class Partition(NamedTuple):
    """The indices of each part, in its own numbering. Columns count along its extended lines."""

    layout: Layout
    halo: Halo
    rows: Any
    """Padding lies in the row after the last, and is on the diagonal."""
    columns: Any
    first: Any
    """The position in CSR order of the part's first nonzero."""
    mirror: tuple[Halo, Any] | None
    """For a symmetric pattern, where the nonzero a_ji is to be found for each a_ij."""


def partition(pattern: Pattern, devices: int) -> tuple[Partition, np.ndarray]:
    """The parts, and the position among their padded nonzeros of each nonzero in CSR order."""
    height, span = (-(-size // devices) for size in pattern.shape)
    indptr = np.pad(pattern.indptr, (0, devices * height - pattern.shape[0]), "edge")
    cuts = indptr[::height]
    width = int(np.diff(cuts).max())
    owners = pattern.rows // height
    places = np.arange(pattern.size) + (owners.astype(np.int64) * width - cuts[owners])

    def padded(entries: Sequence[np.ndarray], filler: int) -> np.ndarray:
        joined = np.full(devices * width, filler, np.int32)
        joined[places] = np.concatenate(entries)
        return joined

    halo, columns = _halo(np.split(pattern.columns, cuts[1:-1]), span)
    widths, layouts = widths_for(pattern.lengths), []
    for device, own in enumerate(columns):
        starts = indptr[device * height :][: height + 1] - cuts[device]
        # A part with no nonzeros still needs one column for its padding to read.
        part = Pattern((height, span), starts, np.append(own, np.int32(0)))
        layouts.append(arranged(part, *widths))

    transposed, order = pattern.transposed
    mirror = None
    if transposed == pattern:
        other_halo, mirrored = _halo(np.split(places[order], cuts[1:-1]), width)
        mirror = other_halo, padded(mirrored, 0)
    rows = padded([pattern.rows % height], height)
    return Partition(
        _joined(layouts), halo, rows, padded(columns, height), cuts[:-1], mirror
    ), places


def _halo(wanted: Sequence[np.ndarray], span: int) -> tuple[Halo, list[np.ndarray]]:
    """For devices that hold `span` lines each, the halo, and `wanted` renumbered for it."""
    devices = len(wanted)
    foreign = [np.unique(lines[lines // span != own]) for own, lines in enumerate(wanted)]
    most = max(np.bincount(lines // span, minlength=1).max() for lines in foreign)
    sent, renumbered = np.zeros((devices, devices, max(most, 1)), np.int32), []
    for own, (lines, needed) in enumerate(zip(wanted, foreign, strict=True)):
        owners = needed // span
        ranks = np.arange(len(needed)) - np.searchsorted(owners, owners)
        sent[owners, own, ranks] = needed % span
        numbers, remote = lines % span, lines // span != own
        numbers[remote] = (span + owners * most + ranks)[np.searchsorted(needed, lines[remote])]
        renumbered.append(numbers.astype(np.int32))
    return Halo(sent.reshape(devices**2, -1)), renumbered


def _joined(layouts: Sequence[Layout]) -> Layout:
    """A line of padding spans no nonzeros, and reads and writes where the part's last line does."""

    def join(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        lines = max(1, *map(len, parts))
        filled = (part if len(part) else np.zeros((1, *part.shape[1:]), np.int32) for part in parts)
        return np.concatenate([part.take(np.arange(lines), 0, mode="clip") for part in filled])

    def join_spans(*parts: np.ndarray) -> np.ndarray:
        lines = max(1, *map(len, parts))
        return np.concatenate([np.pad(part, (0, lines - len(part))) for part in parts])

    tiers = zip(*(each.tiers for each in layouts), strict=True)
    spans = zip(*(each.spans for each in layouts), strict=True)
    return Layout(
        tuple(Tier(*map(join, *same, strict=True)) for same in tiers),
        tuple(tuple(map(join_spans, *same, strict=True)) for same in spans),  # pyright: ignore
    )
