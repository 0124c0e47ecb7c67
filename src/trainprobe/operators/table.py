"""Gathers the families' entries, and finds one by its own name or by a foreign one."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar

from msgspec.structs import replace

from trainprobe.operators.entry import Op, Role
from trainprobe.operators.families import (
    collectives,
    layers,
    movement,
    pointwise,
    reductions,
    vendors,
)
from trainprobe.schema.records import COLLECTIVE, POINTWISE, RANDOM, REDUCTION, UNSEEN, VIEW

T = TypeVar("T")

_FAMILIES = (
    (pointwise.POINTWISE, POINTWISE),
    (pointwise.RANDOM, RANDOM),
    (reductions.REDUCTIONS, REDUCTION),
    (reductions.SCANS + reductions.MATRICES, 0),
    (layers.LAYERS + layers.NORMS + layers.LOSSES + layers.OPTIMIZERS, 0),
    (movement.VIEWS, VIEW),
    (movement.COPIES + movement.FACTORIES + movement.REARRANGING + movement.INDEXING, 0),
    (collectives.COLLECTIVES, COLLECTIVE),
    (vendors.VENDORS, 0),
)
# Vendors and extensions add to these kinds, so their members are known by name.
_OPEN_ENDED = {
    Role.ATTENTION: re.compile("[aA]ttention|flash_attn"),
    Role.ALLOCATES: re.compile("^(new_)?empty"),
    Role.SOFTMAX: re.compile("softmax"),
    Role.LOGARITHM: re.compile("^log"),
}


class Table:
    """Raises ValueError for a second entry of one operator, or a foreign name claimed twice."""

    def __init__(self, entries: Iterable[Op]) -> None:
        ops = [replace(entry, name=name) for entry in entries for name in entry.name.split()]
        self.ops = _once("operator", ((op.name, op) for op in ops))
        self.dumped = _once(
            "dumped name", ((name, op.name) for op in ops for name in op.dumped.split())
        )
        # Each kernel's operator, and the words after the colon.
        self.kernels = _once("kernel", (row for op in ops for row in _rows(op, op.mindspore)))
        self.gradients = _once(
            "backward of", (row for op in ops for row in _rows(op, op.backward_of))
        )


def _rows(op: Op, text: str) -> Iterator[tuple[str, tuple[Op, str]]]:
    for row in filter(None, text.split(";")):
        kernels, words = row.split(":")
        yield from ((kernel, (op, words)) for kernel in kernels.split())


def _once(what: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"The operator table has the {what} {name} twice. Keep one entry.")
        found[name] = value
    return found


TABLE = Table(replace(op, traits=traits) for family, traits in _FAMILIES for op in family)


@cache
def lookup(name: str) -> Op:
    """Returns the entry for a short name such as "addmm", or a default one."""
    op = TABLE.ops.get(name) or Op(name)
    for role, pattern in _OPEN_ENDED.items():
        if pattern.search(name) and not name.startswith(UNSEEN):  # that is a class's name
            op = replace(op, roles=op.roles | role)
    return op


def short_name(qualified: str) -> str:
    """Returns "add" for "aten._foreach_add_"."""
    short = qualified.partition(".")[2]
    return (short if short.endswith("__") else short.removesuffix("_")).removeprefix("_foreach_")
