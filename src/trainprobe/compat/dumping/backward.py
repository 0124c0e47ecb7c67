"""A call's backward entry, put together from what the hooks on its autograd nodes see."""

from collections.abc import Sequence
from typing import Any

from trainprobe.compat.dumping.dumper import BaseDumper
from trainprobe.compat.dumping.values import Entry
from trainprobe.compat.selection import Call


def needs_backward(dumper: BaseDumper, call: Call) -> bool:
    named = call.name("backward") in dumper.config.scope
    return dumper.writer is not None and (named or dumper.selection.wants(call, "backward"))


class CallBackward:
    """The gradients of a call's results, and its own share of those of its inputs.

    A subclass hooks `_arrive` before each result's node, and `_leave` behind each of the `_edges`.
    """

    def __init__(
        self, dumper: BaseDumper, call: Call, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        self._dumper, self._call = dumper, call
        self._input_shapes = [tensor.shape for tensor in inputs]
        self._output_shapes = [tensor.shape for tensor in outputs]
        self._edges = 0  # that lead from inside the call to its inputs
        self._handed_on: dict[int, list[int]] = {}  # results that are inputs too
        self._entry: Entry | None = None
        self._is_open = False
        self._seen_in = [-1] * len(outputs)  # the backward pass that last reached each result

    def _open(self) -> None:
        if not self._is_open:
            self._is_open, self._entry = True, self._dumper.begin(self._call, "backward")
            self._taken: list[Any] = [None] * len(self._output_shapes)
            self._sums: list[Any] = [None] * len(self._input_shapes)
            # Without an input that needs a gradient, there is nothing to wait for but the results'.
            self._awaited = self._edges or len(self._output_shapes)
            self._dumper.after_backward(self._close)

    def _arrive(self, slot: int, number: int, gradients: Sequence[Any]) -> None:
        gradient, dumper = gradients[number], self._dumper
        if self._seen_in[slot] == dumper.backward_pass():
            return
        self._seen_in[slot] = dumper.backward_pass()
        self._open()
        if self._entry and gradient is not None and "input" in dumper.config.sides:
            item = f"{self._entry.name}.input.{slot}"
            shaped = _shaped(gradient, self._output_shapes[slot])
            self._taken[slot] = dumper.values.describe(shaped, item, self._entry)
        if slot in self._handed_on or not self._edges:
            self._add(self._handed_on.get(slot, []), gradient)

    def _leave(
        self, position: int, slots: list[int], gives: Sequence[Any], takes: Sequence[Any]
    ) -> None:
        if self._is_open:
            self._add(slots, gives[position])

    def _add(self, slots: list[int], gradient: Any) -> None:
        self._awaited -= 1
        if self._entry and gradient is not None and "output" in self._dumper.config.sides:
            # The uses of a tensor that is passed twice cannot be told apart. Their sum, in each
            # place, would look like a fault beside msprobe's dump of the same training.
            for slot in slots if len(slots) == 1 else ():
                share, total = _shaped(gradient, self._input_shapes[slot]), self._sums[slot]
                if total is not None:
                    share = total + share
                elif self._awaited:
                    share = self._copied(share)  # autograd adds the next one in place
                self._sums[slot] = share
        if not self._awaited:
            self._close()

    def _listed(self, taken: list[Any], given: list[Any]) -> tuple[list[Any], list[Any]]:
        return taken, given

    def _copied(self, gradient: Any) -> Any:
        return gradient.clone()

    def _close(self) -> None:
        if not self._is_open:
            return
        dumper, entry, sums = self._dumper, self._entry, self._sums
        self._is_open, self._entry, self._sums = False, None, []
        if entry is not None:
            self._taken, sums = self._listed(self._taken, sums)
            if "input" in dumper.config.sides:
                entry.fields["input"] = self._taken
            if "output" in dumper.config.sides:
                entry.fields["output"] = dumper.values.describe(sums, f"{entry.name}.output", entry)
            dumper.complete(entry)
        dumper.selection.ends(self._call.name("backward"))


def _shaped(gradient: Any, shape: Sequence[int]) -> Any:
    return gradient if gradient.shape == shape else gradient.reshape(shape)
