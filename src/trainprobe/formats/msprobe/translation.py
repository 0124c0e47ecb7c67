"""Writes a dump's entries as the calls of a step."""

from typing import Any

from trainprobe.formats.msprobe.dataflow import Dataflow
from trainprobe.formats.msprobe.items import Entry, Items, Tensor
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD, GRADIENTS, SAVED, parse_name
from trainprobe.formats.msprobe.order import Call as DumpCall
from trainprobe.formats.msprobe.order import (
    call_of,
    in_true_order,
    parents_by_path,
    without_repetitions,
)
from trainprobe.formats.msprobe.tables import ROOT, DumpTables
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.records import (
    COLLECTIVE,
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
        self._root, self._data, self._data_values = NONE, Items(), list[int]()
        self._result: tuple[Tensor, int] | None = None
        self._hidden = Origin.EXTERNAL
        self._is_first = False

    def add(self, entries: list[Entry]) -> None:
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
        self._close_root()

    def _call(self, label: str, call: Call) -> int:
        self._step.calls.append(call)
        self._step.labels.append(label)
        return len(self._step.calls) - 1

    def _place(self, entry: Entry) -> int:
        frames = self._stacks.get(entry.label)
        if id(frames) not in self._places:
            self._places[id(frames)] = self._tables.place(frames)
        return self._places[id(frames)]

    def _read(self, items: Items) -> tuple[int, ...]:
        read, hidden = self._flow.read, self._hidden
        if self._step.number and not self._entries:  # then weights are not told from other values
            return tuple(
                [read(t, Origin.CARRIED if t.requires_grad else hidden) for t in items.tensors]
            )
        return tuple([read(tensor, hidden) for tensor in items.tensors])

    def _forward_call(self, entry: Entry) -> None:
        parent = self._parents.get(entry.label)
        if entry.is_recomputed or entry.is_update or parent in ("optimizer", "clip_grad"):
            if not entry.name.is_module:
                self._close_root()
                phase = Phase.BACKWARD if entry.is_recomputed else Phase.OPTIMIZER
                self._operator(entry, phase, self._module_named(parent, NONE), NONE)
            return
        if self._root == NONE:
            self._root = self._call("", Call(NONE, Phase.INPUT, ROOT, NONE, NONE, ()))
            self._is_first = True
        if entry.name.is_module:
            scope = self._open(entry, 0)
            entered, results = self._step.calls[scope], self._read(entry.outputs)
            signature = self._tables.signature(Kind.EXIT, entry.name.class_name, entry.outputs)
            left = self._call(
                entry.label,
                Call(signature, Phase.FORWARD, entered.module, scope, entered.place, results),
            )
            self._forward[call_of(entry)] = scope, left
        else:
            index = self._operator(
                entry, Phase.FORWARD, self._module_named(parent, ROOT), self._scope(entry, 0)
            )
            results = self._step.calls[index].outputs
        for tensor, value in zip(entry.outputs.tensors[:1], results, strict=False):
            if self._may_be_the_result(entry, tensor):
                self._result = tensor, value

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
        if label in self._opened and (index := self._opened[label or ""]) != NONE:
            return self._step.calls[index].module
        known = self._entries.get(label or "")
        name = known.name if known else parse_name(label or "")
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
        if entry.label in self._opened:
            return self._opened[entry.label]
        scope, tables = self._scope(entry, depth), self._tables
        if entry.name.direction == BACKWARD:
            self._opened[entry.label] = NONE
            self._edge_gradients(entry, entry.inputs, arriving=True)
            return NONE
        module, place = tables.module(entry.name.name, entry.name.class_name), self._place(entry)
        weights = entry.parameters or Items()
        for name, tensor in zip(weights.names, weights.tensors, strict=True):
            if (module, name) not in self._weights:
                self._weights.add((module, name))
                value = self._flow.add(
                    tensor, Origin.CARRIED if self._step.number else Origin.EXTERNAL
                )
                signature = tables.signature(Kind.PARAMETER, name, Items(["value"], [tensor]))
                self._call("", Call(signature, Phase.PARAMETER, module, NONE, place, (value,)))
        inputs = self._read_data(entry, scope)
        signature = tables.signature(Kind.ENTER, entry.name.class_name, entry.inputs)
        index = self._opened[entry.label] = self._call(
            entry.label, Call(signature, Phase.FORWARD, module, scope, place, inputs)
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
                    self._data.names.append(f"data[{len(self._data_values)}]")
                    self._data.tensors.append(tensor)
                    self._data_values.append(value)
        self._is_first = False
        return inputs

    def _close_root(self) -> None:
        if self._root == NONE:
            return
        entered = self._step.calls[self._root]
        entered.signature = self._tables.signature(Kind.ENTER, "model", self._data)
        entered.inputs = tuple(self._data_values)
        result = Items(["result"], [self._result[0]]) if self._result else Items()
        signature = self._tables.signature(Kind.EXIT, "model", result)
        inputs = (self._result[1],) if self._result else ()
        self._call("", Call(signature, Phase.FORWARD, ROOT, self._root, NONE, inputs))
        self._root, self._data, self._data_values, self._result = NONE, Items(), [], None

    def _operator(self, entry: Entry, phase: Phase, module: int, scope: int) -> int:
        name, traits = self._tables.operator(entry.name.name)
        known = len(self._step.values)
        inputs, names = self._read_data(entry, scope), tuple(entry.outputs.names)
        for slot, value in zip(entry.inputs.names, inputs, strict=True):
            is_target = slot == "out" or (slot == "self" and entry.name.name.endswith(_FILLING))
            if is_target and value >= known and not self._step.values[value].sources:
                self._step.values[value].fingerprint = b""  # it may never have been written
        origin = Origin.UNINITIALISED if "empty" in name else Origin.COMPUTED
        outputs = tuple([self._flow.add(tensor, origin) for tensor in entry.outputs.tensors])
        if name.endswith(".setitem") and inputs:
            names, outputs = ("self",), (self._flow.add_unseen_write(entry.inputs.tensors[0]),)
        signature = self._tables.signature(Kind.OPERATOR, name, entry.inputs, names, traits)
        flags = RECOMPUTED * entry.is_recomputed
        index = self._call(
            entry.label,
            Call(signature, phase, module, scope, self._place(entry), inputs, outputs, NONE, flags),
        )
        self._forward[call_of(entry)] = index, index
        if traits & COLLECTIVE:
            self._transfer(index, name, inputs)
        return index

    def _transfer(self, call: int, name: str, inputs: tuple[int, ...]) -> None:
        """A dump does not say whether a result was complete, so only what was sent is kept."""
        groups = self._tables.tables.groups
        if not groups:
            groups.append(Group("", self._ranks))
        pattern = next((each for each in _PATTERNS.split() if each in name), "all_to_all")
        self._step.transfers.append(Transfer(call, 0, pattern, inputs))

    def _forward_of(self, entry: Entry) -> tuple[int, int]:
        call = call_of(entry)
        return self._forward.get(self._originals.get(call, call), (NONE, NONE))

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
        outputs = tuple([self._flow.add(t, Origin.COMPUTED) for t in entry.outputs.tensors])
        kept = traits & (VIEW if len(inputs) == 1 else 0)
        signature = self._tables.signature(
            Kind.OPERATOR, f"{name}_backward", entry.inputs, tuple(entry.outputs.names), kept
        )
        self._call(
            entry.label,
            Call(signature, Phase.BACKWARD, module, NONE, place, inputs, outputs, forward),
        )

    def _edge_gradients(self, entry: Entry, items: Items, arriving: bool) -> None:
        """What arrives at a module was made by the code around it."""
        edge, calls = self._forward_of(entry)[arriving], self._step.calls
        module, place = self._tables.module(entry.name.name, entry.name.class_name), NONE
        if edge != NONE:
            place = calls[edge].place
        if arriving:
            module = self._module_named(self._parents.get(entry.label), ROOT)
        for name, tensor, value in zip(items.names, items.tensors, self._read(items), strict=True):
            slot = name.removeprefix("args[0]" if arriving else "out")
            name = ("out" + slot.removeprefix("args")) if arriving else f"args{slot or '[0]'}"
            signature = self._tables.signature(
                Kind.BOUNDARY_GRADIENT, name, Items(["value"], [tensor])
            )
            self._call(
                entry.label,
                Call(signature, Phase.BACKWARD, module, NONE, place, (value,), (), edge),
            )

    def _gradients(self, entry: Entry) -> None:
        self._close_root()
        module, items = self._tables.module(entry.name.name, entry.name.class_name), entry.outputs
        first = self._forward.get((True, entry.name.name, "0"), (NONE,))[0]
        place = NONE if first == NONE else self._step.calls[first].place
        for name, tensor in zip(items.names, items.tensors, strict=True):
            value = self._flow.read(tensor, self._hidden)
            signature = self._tables.signature(Kind.GRADIENT, name, Items(["value"], [tensor]))
            self._call(
                f"{entry.label}.{name}",
                Call(signature, Phase.BACKWARD, module, NONE, place, (value,)),
            )

    def _saved(self, entry: Entry) -> None:
        name, items = entry.name.name, entry.inputs
        values = tuple([self._flow.read(tensor, Origin.UNRECORDED) for tensor in items.tensors])
        saved = self._forward.get((False, name.removesuffix("_grad"), entry.name.number))
        if saved is None or not name.endswith("_grad"):
            signature = self._tables.signature(Kind.SAVED, name, items)
            index = self._call(
                entry.label, Call(signature, Phase.FORWARD, NONE, NONE, NONE, values)
            )
            self._forward[call_of(entry)] = index, index
            return
        for path, tensor, value in zip(items.names, items.tensors, values, strict=True):
            path = name.removesuffix("_grad") + path.removeprefix(name)
            signature = self._tables.signature(
                Kind.SAVED_GRADIENT, path, Items(["value"], [tensor])
            )
            self._call(
                entry.label,
                Call(signature, Phase.BACKWARD, NONE, NONE, NONE, (value,), (), saved[0]),
            )
