"""Pairs allocations with their releases."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.intervals import Times
from trainprobe.schema.profile import BLOCK, UNKNOWN, Table, blank


def pair(sizes: Times, keys: Sequence[NDArray[Any]]) -> tuple[Times, Times]:
    """The records of each allocation and its release, in order of release; then the unreleased.

    A release with no match is dropped, and a second allocation under one key replaces the first.
    """
    real = np.flatnonzero(sizes)
    order = real[np.lexsort([key[real] for key in keys])]
    is_alike = np.logical_and.reduce([key[order][1:] == key[order][:-1] for key in keys])
    goes_on = np.append(is_alike, False)[: len(order)]
    allocates = sizes[order] > 0
    released = np.flatnonzero(allocates & goes_on & ~np.roll(allocates, -1))
    released = released[np.argsort(order[released + 1])]
    kept = np.sort(order[allocates & ~goes_on])
    releases = np.append(order[released + 1], np.full(len(kept), UNKNOWN))
    return np.append(order[released], kept), releases


def blocks_of(names: Any, sizes: Times, times: Times, addresses: Any, devices: Any) -> Table:
    allocations, releases = pair(sizes, [addresses, devices])
    blocks = blank(BLOCK, len(allocations))
    blocks["name"] = names[allocations]
    blocks["device"] = devices[allocations]
    blocks["size"] = sizes[allocations]
    blocks["start"] = times[allocations]
    blocks["end"] = np.where(releases == UNKNOWN, UNKNOWN, times[releases])
    return blocks
