"""One rank's part in each collective, small enough to gather from every rank of a job."""

import zlib
from typing import NamedTuple

from msgspec import Struct

from trainprobe.analysis.ranks.sets import Where, mask_of
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import NONE, Origin, Transfer
from trainprobe.schema.run import Step

DIRECT = ("send", "recv")
_OF_ONE_SIZE = ("all_reduce", "reduce", "broadcast", "reduce_scatter", "all_gather", *DIRECT)


class GroupKey(NamedTuple):
    name: str
    mask: int


class Form(NamedTuple):
    """What all ranks must pass alike."""

    pattern: str
    elements: str
    root: int
    reduction: str

    def __str__(self) -> str:
        facts = (self.reduction, self.elements, f"root {self.root}" * (self.root != NONE))
        return f"{self.pattern}({', '.join(filter(None, facts))})"


class Part(Struct, gc=False):
    where: Where
    group: GroupKey
    sequence: int
    site: int  # a digest of the call's stack
    form: Form
    tag: int
    roundoff: float  # 0 for integers
    sent: list[bytes]  # fingerprints; empty where none was taken
    received: list[bytes]


def parts_of(step: Step) -> list[Part]:
    groups: dict[int, GroupKey] = {}
    parts = []
    for transfer in step.transfers:
        if transfer.group not in groups:
            group = step.tables.groups[transfer.group]
            groups[transfer.group] = GroupKey(group.name, mask_of(group.ranks))
        stack = repr([(place.function, place.line) for place in step.stack(transfer.call)])
        types = {step.spec(value).dtype for value in (*transfer.sent, *transfer.received)}
        parts.append(
            Part(
                Where(step.number, step.rank, transfer.call),
                groups[transfer.group],
                transfer.sequence,
                zlib.crc32(stack.encode()),
                _form(step, transfer),
                transfer.tag,
                max(map(roundoff, types), default=0.0),
                [_fingerprint(step, value) for value in transfer.sent],
                [_fingerprint(step, value) for value in transfer.received],
            )
        )
    return parts


def _fingerprint(step: Step, value: int) -> bytes:
    record = step.values[value]
    return b"" if record.origin == Origin.UNINITIALISED else record.fingerprint


def _form(step: Step, transfer: Transfer) -> Form:
    values = transfer.sent or transfer.received
    if transfer.pattern == "all_gather":  # shards may be uneven
        values = transfer.received
    elements = ""
    if values and transfer.pattern in _OF_ONE_SIZE:
        elements = f"{sum(map(step.size, values)):,} x {step.spec(values[0]).dtype}"
    return Form(transfer.pattern, elements, transfer.peer, transfer.reduction)
