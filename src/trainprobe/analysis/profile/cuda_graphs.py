"""Gives the kernels of a replayed CUDA graph to the operators that once launched them."""

import re

import numpy as np

from trainprobe.analysis.profile.calls import Calls, Mask, Rows
from trainprobe.formats.profiles.lanes import by_lane
from trainprobe.schema.profile import RUNTIME, Table

_LAUNCHES = re.compile(r"Launch(Cooperative)?Kernel|Mem(set|cpy)\w*Async")
_MOST_GRAPHS = 200  # each is searched for among all kernels


def origins(calls: Calls, kernels: Table, launched: Rows, is_replayed: Mask) -> tuple[Rows, int]:
    """The span that each kernel stems from; and how many are of graphs that stay unknown.

    A graph is known by a capture with the same calls, or by an eager run with the same kernels.
    """
    rows = launched.copy()
    if not is_replayed.any():
        return rows, 0
    order = np.argsort(kernels["start"], kind="stable")
    replayed, eager = order[is_replayed[order]], order[~is_replayed[order]]
    eager_names, captures = _spelled(kernels["name"][eager]), _captures(calls)
    known: dict[str, Rows | None] = {}
    unknown = 0
    for own in by_lane(rows[replayed]).values():
        names = _spelled(kernels["name"][own := replayed[own]])
        if names not in known and len(known) < _MOST_GRAPHS:
            kinds = _kinds(calls, kernels["name"][own])
            alike = [each for each in captures if _kinds(calls, calls.spans["name"][each]) == kinds]
            known[names] = alike[0] if len(alike) == 1 else None
            if known[names] is None and (at := eager_names.find(names)) >= 0:
                known[names] = rows[eager[at // 2 : at // 2 + len(own)]]
        if (found := known.get(names)) is None:
            unknown += len(own)
        else:
            rows[own] = found
    return rows, unknown


def _spelled(names: Rows) -> str:
    """Two letters for each, from different ranges, so that a search cannot fall between them."""
    letters = np.stack([0x10000 + (names >> 15), names & 0x7FFF], axis=1)
    return letters.astype("<u4").tobytes().decode("utf-32-le")


def _kinds(calls: Calls, names: Rows) -> list[str]:
    """Both a call and its kernel say if they set or copy memory."""
    found = (re.match(r"(?:cuda|hip|cu)?(Memset|Memcpy)", calls.text(n)) for n in names.tolist())
    return [match[1] if match else "" for match in found]


def _captures(calls: Calls) -> list[Rows]:
    """The launches within each, in order."""
    starts, is_runtime = calls.spans["start"], calls.spans["kind"] == RUNTIME
    begins, ends = (
        np.sort(starts[is_runtime & calls.named(re.compile(f"Stream{word}Capture").search)])
        for word in ("Begin", "End")
    )
    launches = np.flatnonzero(is_runtime & calls.named(_LAUNCHES.search))
    launches = launches[np.argsort(starts[launches], kind="stable")]
    ends = ends[ends > begins.min(initial=2**62)]
    edges = np.searchsorted(starts[launches], [begins[: len(ends)], ends[: len(begins)]])
    return [launches[first:last] for first, last in edges.T[:_MOST_GRAPHS]]
