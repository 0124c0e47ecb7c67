"""Writes one graph's operations as the calls of a step, inside the calls of their Cells."""

from collections.abc import Iterable

from trainprobe.formats.mindspore.dataflow import Dataflow, Operation
from trainprobe.formats.mindspore.dumped import stem_of
from trainprobe.formats.mindspore.ir import Frame, Node
from trainprobe.formats.mindspore.placing import is_update
from trainprobe.formats.mindspore.shared_code import Cell
from trainprobe.formats.mindspore.vocabulary import signature_of
from trainprobe.formats.msprobe.tables import ROOT, DumpTables
from trainprobe.schema.records import GRAD_ENABLED, NONE, Call, Kind, Phase, Signature, StackFrame
from trainprobe.schema.run import Step
from trainprobe.store.redaction import redact_signature

# Under these names MindSpore's training wrappers keep the net. Weights' names leave them out.
_WRAPPED = ("network", "_network", "_backbone")


class GraphTables(DumpTables):
    def __init__(self) -> None:
        super().__init__()
        self._listed: dict[str, int] = {}
        self._places: dict[tuple[int, Frame], int] = {}

    def listed(self, signature: Signature) -> int:
        index = self._listed.setdefault(repr(signature), len(self.tables.signatures))
        if index == len(self.tables.signatures):
            self.tables.signatures.append(redact_signature(signature))
        return index

    def stack(self, frames: Iterable[Frame]) -> int:
        """Without MindSpore's own frames, so that the innermost is a line of the user's."""
        place, places = NONE, self.tables.places
        for frame in frames:
            if not frame.is_of_framework:
                caller, place = place, self._places.setdefault((place, frame), len(places))
                if place == len(places):
                    is_installed, text = "-packages" in frame.file, frame.text[:240]
                    places.append(
                        StackFrame(
                            caller, frame.file, frame.line, frame.function, text, is_installed
                        )
                    )
        return place


class Translation:
    def __init__(self, step: Step, tables: GraphTables, flow: Dataflow) -> None:
        self._step, self._tables, self._flow = step, tables, flow
        self._calls: dict[Node, int] = {}
        self._forward = [each for each in flow.operations if each.placed.phase == Phase.FORWARD]
        self._last_read = dict.fromkeys(flow.results(), len(self._forward))
        for position, operation in reversed(list(enumerate(self._forward))):
            for value in operation.inputs.values():
                self._last_read.setdefault(value, position)
        self._weights = set(flow.weights.values())
        self._gradients = set[int]()

    def write(self) -> None:
        flow = self._flow
        for name, value in flow.weights.items():
            self._state(Kind.PARAMETER, Phase.PARAMETER, name, value)
        root = self._edge(Kind.ENTER, "model", Phase.INPUT, ROOT, NONE, flow.data.values())
        self._inside(0, len(self._forward), 0, root)
        self._edge(Kind.EXIT, "model", Phase.FORWARD, ROOT, root, flow.results())
        buffers = {
            each.weights[slot]: value
            for each in self._forward
            for slot, value in each.written.items()
            if slot in each.weights
        }
        for name, value in buffers.items():
            self._state(Kind.BUFFER, Phase.FORWARD, name, value)
        updated: dict[str, int] = {}
        for operation in flow.operations[len(self._forward) :]:
            name = operation.weights.get(0, "")
            if is_update(operation.kernel.operator) and name in flow.weights:
                self._gradient(operation, name)
                updated |= {name: operation.written[0]} if 0 in operation.written else {}
            self._operator(operation, NONE)
            if operation.placed.phase == Phase.BACKWARD:
                self._gradients.update(operation.outputs.values())
        for name, value in updated.items():
            self._state(Kind.PARAMETER, Phase.OPTIMIZER, name, value)

    def _inside(self, start: int, end: int, depth: int, scope: int) -> None:
        """Each stretch of kernels in one Cell counts as a call of it."""
        while start < end:
            cells, stop = _unwrapped(self._forward[start].placed.cells)[: depth + 1], start + 1
            if len(cells) == depth:
                self._operator(self._forward[start], scope)
            else:
                while (
                    stop < end
                    and _unwrapped(self._forward[stop].placed.cells)[: depth + 1] == cells
                ):
                    stop += 1
                self._cell(start, stop, cells, scope)
            start = stop

    def _cell(self, start: int, stop: int, cells: list[Cell], scope: int) -> None:
        inside, module, name = self._forward[start:stop], self._module(cells), cells[-1][1]
        made = [value for each in inside for value in each.outputs.values()]
        own = set(made).union(*map(_states, inside))
        inputs = (value for each in inside for value in each.inputs.values())
        read = (value for value in inputs if value not in own and value not in self._weights)
        entered = self._edge(Kind.ENTER, name, Phase.FORWARD, module, scope, dict.fromkeys(read))
        self._inside(start, stop, len(cells), entered)
        results = [value for value in made if self._last_read.get(value, NONE) >= stop]
        self._edge(Kind.EXIT, name, Phase.FORWARD, module, entered, results)

    def _module(self, cells: list[Cell]) -> int:
        module, path = ROOT, ""
        for name, class_name in cells:
            path = f"{path}.{name}" if path else name
            module = self._tables.module(path, class_name)
        return module

    def _operator(self, operation: Operation, scope: int) -> None:
        placed, kernel = operation.placed, operation.kernel
        forward = self._calls.get(placed.forward, NONE) if placed.forward else NONE
        module = self._module(_unwrapped(placed.cells))
        if forward != NONE:
            module = self._step.calls[forward].module
        elif operation.weights and (module == ROOT or is_update(kernel.operator)):
            # A graph that starts at a function has no scopes, but weights keep their paths.
            module = self._tables.module(min(operation.weights.items())[1].rpartition(".")[0])
        signature, inputs, outputs = signature_of(operation)
        call = Call(
            self._tables.listed(signature), placed.phase, module, scope,
            self._tables.stack(placed.frames), inputs, outputs, forward,
        )  # fmt: skip
        if kernel.node:
            self._calls[kernel.node] = len(self._step.calls)
        # The end of its name. The scopes before that are shown as the module.
        number = kernel.name.removeprefix(stem_of(kernel.name))
        self._call(call, kernel.operator + number)

    def _gradient(self, update: Operation, name: str) -> None:
        """The one result of backward, of its weight's shape, that an update reads."""
        shape = self._step.spec(self._flow.weights[name]).shape
        read = self._gradients.intersection(update.inputs.values())
        if len(fitting := [v for v in read if self._step.spec(v).shape == shape]) == 1:
            self._state(Kind.GRADIENT, Phase.BACKWARD, name, fitting[0])

    def _state(self, kind: Kind, phase: Phase, name: str, value: int) -> None:
        path, _, short = name.rpartition(".")
        signature = self._tables.listed(Signature(kind, short, inputs=("value",)))
        self._call(Call(signature, phase, self._tables.module(path), NONE, NONE, (value,)))

    def _edge(
        self, kind: Kind, name: str, phase: Phase, module: int, scope: int, values: Iterable[int]
    ) -> int:
        inputs, stem = tuple(values), "args" if kind == Kind.ENTER else "out"
        names = tuple(f"{stem}[{slot}]" for slot in range(len(inputs)))
        names = ("out",) if names == ("out[0]",) else names
        signature = self._tables.listed(Signature(kind, name, "", {}, names, (), GRAD_ENABLED))
        return self._call(Call(signature, phase, module, scope, NONE, inputs))

    def _call(self, call: Call, label: str = "") -> int:
        self._step.calls.append(call)
        self._step.labels.append(label)
        return len(self._step.calls) - 1


def _states(operation: Operation) -> list[int]:
    """Weights and constants, which no caller hands to a Cell."""
    operands = operation.placed.operands
    return [
        value
        for slot, value in operation.inputs.items()
        if slot in operation.weights or (slot < len(operands) and isinstance(operands[slot], str))
    ]


def _unwrapped(cells: list[Cell]) -> list[Cell]:
    start = 0
    while start < len(cells) and cells[start][0] in _WRAPPED:
        start += 1
    return cells[start : start + 100]
