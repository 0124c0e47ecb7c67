"""Finds the forward call behind an autograd node, by the node's sequence number.

`native/forward_index.h` is its twin.
"""

from array import array
from bisect import bisect_right

from msgspec import Struct

from trainprobe.schema.records import NONE


class ForwardCall(Struct, frozen=True, gc=False):
    call: int
    module: int
    place: int
    in_window: int


class ForwardIndex:
    """Costs 40 bytes per differentiable operator, and remembers two steps."""

    def __init__(self, sequence_number: int) -> None:
        self.next_number = sequence_number
        self._starts = array("q")
        self._fields = array("q")
        self._step_start = 0

    def add(self, next_number: int, call: int, module: int, place: int, in_window: bool) -> None:
        """All nodes made since the last entry belong to this call."""
        self._starts.append(self.next_number)
        self._fields.extend((call, module, place, in_window))
        self.next_number = next_number

    def find(self, number: int) -> ForwardCall | None:
        index = bisect_right(self._starts, number) - 1
        if index < 0 or number >= self.next_number:
            return None
        call, module, place, in_window = self._fields[4 * index : 4 * index + 4]
        return ForwardCall(call if index >= self._step_start else NONE, module, place, in_window)

    def next_step(self) -> None:
        del self._starts[: self._step_start], self._fields[: 4 * self._step_start]
        self._step_start = len(self._starts)
