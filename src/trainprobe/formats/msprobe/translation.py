"""Writes a dump's entries as the calls of a step."""

from functools import lru_cache
from itertools import repeat
from typing import Any

from trainprobe.formats.msprobe.dataflow import Dataflow
from trainprobe.formats.msprobe.items import NO_ITEMS, Entry, Items
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD, GRADIENTS, SAVED, parse_name
from trainprobe.formats.msprobe.order import Call as DumpCall
from trainprobe.formats.msprobe.order import (
    call_of,
    in_true_order,
    parents_by_path,
    without_repetitions,
)
from trainprobe.formats.msprobe.tables import ROOT, DumpTables
from trainprobe.formats.msprobe.tensors import Tensor
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.records import (
    COLLECTIVE,
    NO_FORWARD,
    NONE,
    RECOMPUTED,
    VIEW,
    Call,
    Group,
    Kind,
    Note,
    Origin,
    Phase,
    Transfer,
)
from trainprobe.schema.run import Step

_DATA_READERS = ("embedding", "loss", "entropy")  # their integers are tokens and labels
_PATTERNS = (
    "reduce_scatter all_reduce all_gather all_to_all broadcast barrier reduce gather scatter"
)
_FILLING = ("copy_", "put_", "scatter_", "fill_", "zero_", "normal_", "uniform_", "__setitem__")
_MAX_NESTING = 200
# Looking up an enum's member is slow.
_ENTER, _EXIT, _OPERATOR, _EDGE = Kind.ENTER, Kind.EXIT, Kind.OPERATOR, Kind.BOUNDARY_GRADIENT
_IN_FORWARD, _IN_BACKWARD, _COMPUTED = Phase.FORWARD, Phase.BACKWARD, Origin.COMPUTED


class Translation:
    """A dump has no entry for the model itself, so each stretch of forward calls is given one."""

    def __init__(
        self,
        step: Step,
        tables: DumpTables,
        parents: dict[str, str | None],
        stacks: dict[str, list[Any]],
        ranks: tuple[int, ...],
    ) -> None:
        self._step, self._tables, self._parents, self._stacks = step, tables, parents, stacks
        self._ranks, self._flow = ranks, Dataflow(step, tables)
        self._places: dict[int, int] = {}  # by the identity of a list of frames
        self._entries: dict[str, Entry] = {}
        self._opened: dict[str, int] = {}
        self._forward: dict[DumpCall, tuple[int, int]] = {}  # its first call, and its last
        self._originals: dict[DumpCall, DumpCall] = {}
        self._weights: set[tuple[int, str]] = set()
        self._root = NONE
        self._data: list[tuple[Tensor, int]] = []  # the model's input, with its values
        self._result: tuple[Tensor, int] | None = None
        self._hidden = Origin.EXTERNAL
        self._weight_origin = Origin.CARRIED if step.number else Origin.EXTERNAL
        self._is_first, self._is_whole = False, True

    def add(self, entries: list[Entry], is_whole: bool) -> None:
        self._is_whole = is_whole
        entries, self._originals = without_repetitions(in_true_order(entries))
        self._parents = self._parents or parents_by_path(entries)
        if self._originals:
            self._step.notes.append(Note("recomputed", "calls that were repeated are left out"))
        self._entries = {entry.label: entry for entry in entries if entry.name.is_module}
        if len(self._entries) < len(entries):
            self._hidden = Origin.UNRECORDED
        writers = {FORWARD: self._forward_call, BACKWARD: self._backward_call}
        writers |= {GRADIENTS: self._gradients, SAVED: self._saved}
        for entry in entries:
            writers[entry.name.direction](entry)
        self._close_root(is_whole)
        backward = [entry for entry in entries if entry.name.direction == BACKWARD]
        if backward and all(self._forward_of(entry)[0] == NONE for entry in backward):
            self._step.notes.append(Note("unseen", NO_FORWARD))

    def _call(self, label: str, call: Call) -> int:
        step = self._step
        step.calls.append(call)
        step.labels.append(label)
        return len(step.calls) - 1

    def _place(self, entry: Entry) -> int:
        frames = self._stacks.get(entry.label)
        place = self._places.get(id(frames))
        if place is None:
            place = self._places[id(frames)] = self._tables.place(frames)
        return place

    def _read(self, items: Items) -> tuple[int, ...]:
        read, hidden = self._flow.read, self._hidden
        if self._step.number and not self._entries:  # then weights are not told from other values
            return tuple(
                [read(t, Origin.CARRIED if t.requires_grad else hidden) for t in items.tensors]
            )
        if len(items.tensors) == 1:
            return (read(items.tensors[0], hidden),)
        return tuple([read(tensor, hidden) for tensor in items.tensors])

    def _write(self, items: Items, origin: Origin) -> tuple[int, ...]:
        if len(items.tensors) == 1:
            return (self._flow.add(items.tensors[0], origin),)
        return tuple(map(self._flow.add, items.tensors, repeat(origin)))

    def _forward_call(self, entry: Entry) -> None:
        parent = self._parents.get(entry.label)
        if entry.is_recomputed or entry.is_update or parent in ("optimizer", "clip_grad"):
            if not entry.name.is_module:
                self._close_root()
                phase = _IN_BACKWARD if entry.is_recomputed else Phase.OPTIMIZER
                self._operator(entry, phase, self._module_named(parent, NONE), NONE)
            return
        if self._root == NONE:
            self._root = self._call("", Call(NONE, Phase.INPUT, ROOT, NONE, NONE, ()))
            self._is_first = True
        if entry.name.is_module:
            scope = self._open(entry, 0)
            entered, results = self._step.calls[scope], self._read(entry.outputs)
            signature = self._tables.signature(_EXIT, entry.name.class_name, entry.outputs)
            left = self._call(
                entry.label,
                Call(signature, _IN_FORWARD, entered.module, scope, entered.place, results),
            )
            self._forward[call_of(entry)] = scope, left
        else:
            index = self._operator(
                entry, _IN_FORWARD, self._module_named(parent, ROOT), self._scope(entry, 0)
            )
            results = self._step.calls[index].outputs
        tensors = entry.outputs.tensors
        if tensors and results and self._may_be_the_result(entry, tensors[0]):
            self._result = tensors[0], results[0]

    def _may_be_the_result(self, entry: Entry, tensor: Tensor) -> bool:
        """Not what follows a loss: its scaling, backward's first gradient, or a metric."""
        name, inputs = entry.name.name, entry.inputs.tensors
        if is_discrete(tensor.dtype) or not inputs or "_like" in name or "empty" in name:
            return False
        if self._result is None:
            return True
        is_scaled = (
            "mul" in name and not tensor.shape and inputs[0].contents == self._result[0].contents
        )
        return not is_scaled and tensor.requires_grad >= self._result[0].requires_grad

    def _module_named(self, label: str | None, default: int) -> int:
        if label is None:
            return default
        if (index := self._opened.get(label, NONE)) != NONE:
            return self._step.calls[index].module
        known = self._entries.get(label)
        name = known.name if known else parse_name(label)
        return self._tables.module(name.name, name.class_name) if name.is_module else default

    def _scope(self, entry: Entry, depth: int) -> int:
        """Opens the modules around a call, whose entries follow it."""
        label = self._parents.get(entry.label)
        while label is not None and depth < _MAX_NESTING:
            parent = self._entries.get(label)
            if parent is not None and parent.name.direction == entry.name.direction:
                return self._open(parent, depth + 1)
            label, depth = self._parents.get(label), depth + 1
        return self._root

    def _open(self, entry: Entry, depth: int) -> int:
        if (index := self._opened.get(entry.label)) is not None:
            return index
        scope, tables = self._scope(entry, depth), self._tables
        if entry.name.direction == BACKWARD:
            self._opened[entry.label] = NONE
            self._edge_gradients(entry, entry.inputs, arriving=True)
            return NONE
        module, place = tables.module(entry.name.name, entry.name.class_name), self._place(entry)
        for slot, name in enumerate(entry.parameters.names):
            if (module, name) not in self._weights:
                self._weights.add((module, name))
                tensor = entry.parameters.tensors[slot]
                value = self._flow.add(tensor, self._weight_origin)
                signature = tables.signature_of_one(Kind.PARAMETER, name, tensor)
                self._call("", Call(signature, Phase.PARAMETER, module, NONE, place, (value,)))
        inputs = self._read_data(entry, scope)
        signature = tables.signature(_ENTER, entry.name.class_name, entry.inputs)
        index = self._opened[entry.label] = self._call(
            entry.label, Call(signature, _IN_FORWARD, module, scope, place, inputs)
        )
        return index

    def _read_data(self, entry: Entry, scope: int) -> tuple[int, ...]:
        """What the first call reads, and tokens and labels, are the model's input."""
        known, inputs = len(self._step.values), self._read(entry.inputs)
        if scope == self._root != NONE and self._flow.last_unknown >= known:
            is_reader = any(
                word in f"{entry.name.name} {entry.name.class_name}".lower()
                for word in _DATA_READERS
            )
            for tensor, value in zip(entry.inputs.tensors, inputs, strict=True):
                record = self._step.values[value]
                is_data = (self._is_first and not tensor.requires_grad) or (
                    is_reader and is_discrete(tensor.dtype)
                )
                if is_data and value >= known and not record.sources:
                    record.origin = Origin.EXTERNAL
                    self._data.append((tensor, value))
        self._is_first = False
        return inputs

    def _close_root(self, has_ended: bool = True) -> None:
        if self._root == NONE:
            return
        entered = self._step.calls[self._root]
        names = tuple(f"data[{index}]" for index in range(len(self._data)))
        data = Items(names, tuple(tensor for tensor, _ in self._data))
        entered.signature = self._tables.signature(_ENTER, "model", data)
        entered.inputs = tuple(value for _, value in self._data)
        if not has_ended:  # the last value before a cut is not the model's result
            return
        result = Items(("result",), self._result[:1]) if self._result else NO_ITEMS
        signature = self._tables.signature(_EXIT, "model", result)
        inputs = (self._result[1],) if self._result else ()
        self._call("", Call(signature, _IN_FORWARD, ROOT, self._root, NONE, inputs))
        self._root, self._data, self._result = NONE, [], None

    def _operator(self, entry: Entry, phase: Phase, module: int, scope: int) -> int:
        name, traits = self._tables.operator(entry.name.name)
        known = len(self._step.values)
        inputs, names = self._read_data(entry, scope), entry.outputs.names
        if len(self._step.values) > known:
            self._forget_targets(entry, inputs, known)
        origin = Origin.UNINITIALISED if "empty" in name else _COMPUTED
        outputs = self._write(entry.outputs, origin)
        if name.endswith(".setitem") and inputs:
            names, outputs = ("self",), (self._flow.add_unseen_write(entry.inputs.tensors[0]),)
        signature = self._tables.signature(_OPERATOR, name, entry.inputs, names, traits)
        flags = RECOMPUTED * entry.is_recomputed
        index = self._call(
            entry.label,
            Call(signature, phase, module, scope, self._place(entry), inputs, outputs, NONE, flags),
        )
        self._forward[call_of(entry)] = index, index
        if traits & COLLECTIVE:
            self._transfer(index, name, inputs)
        return index

    def _forget_targets(self, entry: Entry, inputs: tuple[int, ...], known: int) -> None:
        """Memory that is first seen as it is being filled may never have been written."""
        for slot, value in zip(entry.inputs.names, inputs, strict=True):
            is_target = slot == "out" or (slot == "self" and entry.name.name.endswith(_FILLING))
            if is_target and value >= known and not self._step.values[value].sources:
                self._step.values[value].fingerprint = b""

    def _transfer(self, call: int, name: str, inputs: tuple[int, ...]) -> None:
        """A dump does not say whether a result was complete, so only what was sent is kept."""
        groups = self._tables.tables.groups
        if not groups:
            groups.append(Group("", self._ranks))
        pattern = next((each for each in _PATTERNS.split() if each in name), "all_to_all")
        self._step.transfers.append(Transfer(call, 0, pattern, inputs))

    def _forward_of(self, entry: Entry) -> tuple[int, int]:
        call = call_of(entry)
        if self._originals:
            call = self._originals.get(call, call)
        return self._forward.get(call, (NONE, NONE))

    def _backward_call(self, entry: Entry) -> None:
        self._close_root()
        if entry.name.is_module:
            self._open(entry, 0)
            self._edge_gradients(entry, entry.outputs, arriving=False)
            return
        name, traits = self._tables.operator(entry.name.name)
        if entry.name.name == "Tensor.view_as":
            return
        self._scope(entry, 0)
        forward = self._forward_of(entry)[0]
        module, place = self._module_named(self._parents.get(entry.label), ROOT), NONE
        if forward != NONE:
            module, place = self._step.calls[forward].module, self._step.calls[forward].place
        inputs = self._read(entry.inputs)
        outputs = self._write(entry.outputs, _COMPUTED)
        kept = traits & (VIEW if len(inputs) == 1 else 0)
        signature = self._tables.signature(
            _OPERATOR, f"{name}_backward", entry.inputs, entry.outputs.names, kept
        )
        self._call(
            entry.label,
            Call(signature, _IN_BACKWARD, module, NONE, place, inputs, outputs, forward),
        )

    def _edge_gradients(self, entry: Entry, items: Items, arriving: bool) -> None:
        """What arrives at a module was made by the code around it."""
        edge, calls = self._forward_of(entry)[arriving], self._step.calls
        module, place = self._tables.module(entry.name.name, entry.name.class_name), NONE
        if edge != NONE:
            place = calls[edge].place
        if arriving:
            module = self._module_named(self._parents.get(entry.label), ROOT)
        for slot, value in enumerate(self._read(items)):
            name, tensor = _edge_name(items.names[slot], arriving), items.tensors[slot]
            signature = self._tables.signature_of_one(_EDGE, name, tensor)
            self._call(
                entry.label,
                Call(signature, _IN_BACKWARD, module, NONE, place, (value,), (), edge),
            )

    def _gradients(self, entry: Entry) -> None:
        self._close_root(self._is_whole)  # version 8 lists them before forward has ended
        module, items = self._tables.module(entry.name.name, entry.name.class_name), entry.outputs
        first = self._forward.get((True, entry.name.name, "0"), (NONE,))[0]
        place = NONE if first == NONE else self._step.calls[first].place
        for name, tensor in zip(items.names, items.tensors, strict=True):
            value = self._flow.read(tensor, self._hidden)
            signature = self._tables.signature_of_one(Kind.GRADIENT, name, tensor)
            self._call(
                f"{entry.label}.{name}",
                Call(signature, _IN_BACKWARD, module, NONE, place, (value,)),
            )

    def _saved(self, entry: Entry) -> None:
        name, items = entry.name.name, entry.inputs
        values = tuple([self._flow.read(tensor, Origin.UNRECORDED) for tensor in items.tensors])
        saved = self._forward.get((False, name.removesuffix("_grad"), entry.name.number))
        if saved is None or not name.endswith("_grad"):
            signature = self._tables.signature(Kind.SAVED, name, items)
            index = self._call(entry.label, Call(signature, _IN_FORWARD, NONE, NONE, NONE, values))
            self._forward[call_of(entry)] = index, index
            return
        for path, tensor, value in zip(items.names, items.tensors, values, strict=True):
            path = name.removesuffix("_grad") + path.removeprefix(name)
            signature = self._tables.signature_of_one(Kind.SAVED_GRADIENT, path, tensor)
            self._call(
                entry.label,
                Call(signature, _IN_BACKWARD, NONE, NONE, NONE, (value,), (), saved[0]),
            )


@lru_cache(256)
def _edge_name(name: str, arriving: bool) -> str:
    """A backward call's inputs are the gradients of the forward call's results, and vice versa."""
    slot = name.removeprefix("args[0]" if arriving else "out")
    return ("out" + slot.removeprefix("args")) if arriving else f"args{slot or '[0]'}"
