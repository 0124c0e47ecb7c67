"""One run from a folder that holds a compiled part and an eager part, as MindSpore's dumps do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from numpy.typing import NDArray

from trainprobe.schema.records import NONE, Header, Note, SavedTensor, StepEnd, Tables
from trainprobe.schema.run import Process, Run, Status, Step

PARTS = ("graph", "pynative")
_APART = "the graph and pynative parts are read one after the other: their true order is unknown"


class _Numbers:
    """Where one part's records are in the joined tables."""

    def __init__(self) -> None:
        self.places, self.modules, self.specs = {NONE: NONE}, {NONE: NONE}, dict[int, int]()
        self.signatures, self.groups = dict[int, int](), dict[int, int]()

    def extend(self, joined: Tables, own: Tables) -> None:
        for index in range(len(self.places) - 1, len(own.places)):
            place, self.places[index] = own.places[index], len(joined.places)
            joined.places.append(replace(place, caller=self.places[place.caller]))
        paths = {module.path: index for index, module in enumerate(joined.modules)}
        for index in range(len(self.modules) - 1, len(own.modules)):
            module = own.modules[index]
            self.modules[index] = paths.setdefault(module.path, len(joined.modules))
            if self.modules[index] == len(joined.modules):
                joined.modules.append(replace(module, parent=self.modules[module.parent]))
        for name in "specs", "signatures", "groups":
            numbers, table = getattr(self, name), getattr(joined, name)
            for record in getattr(own, name)[len(numbers) :]:
                numbers[len(numbers)] = len(table)
                table.append(record)


class JoinedProcess:
    def __init__(self, parts: dict[str, Process]) -> None:
        self._parts, self._numbers = parts, {name: _Numbers() for name in parts}
        first = next(iter(parts.values()))
        self.path, self.tables = first.path, Tables()
        self.header: Header = replace(first.header, options={"format": "parts"})

    @property
    def status(self) -> Status:
        return Status(self.header, self.step_numbers, self.problem, self.notes)

    @property
    def problem(self) -> str:
        problems = ((name, part.problem) for name, part in self._parts.items())
        return "; ".join(f"{name}: {problem}" for name, problem in problems if problem)

    @property
    def notes(self) -> Sequence[Note]:
        return [note for part in self._parts.values() for note in part.notes]

    @property
    def step_numbers(self) -> list[int]:
        return sorted({number for part in self._parts.values() for number in part.step_numbers})

    @property
    def size(self) -> int:
        return sum(part.size for part in self._parts.values())

    def step(self, number: int) -> Step:
        parts = {n: p.step(number) for n, p in self._parts.items() if number in p.step_numbers}
        steps = list(parts.values())

        def load(saved: SavedTensor) -> NDArray[Any]:
            return steps[saved.file].load(saved)

        joined = Step(number, self.header.rank, self.tables, load, is_dump=True)
        for position, (name, step) in enumerate(parts.items()):
            self._numbers[name].extend(self.tables, step.tables)
            _append(joined, step, self._numbers[name], position)
        joined.notes += [Note("unseen", _APART)] * (len(steps) > 1)
        joined.end = StepEnd() if all(step.end for step in steps) else None
        return joined

    def unread(self) -> "JoinedProcess":
        return JoinedProcess({name: part.unread() for name, part in self._parts.items()})


def _append(joined: Step, step: Step, numbers: _Numbers, position: int) -> None:
    first_value, first_call = len(joined.values), len(joined.calls)

    def values(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([index + first_value for index in indices])

    def call(index: int) -> int:
        return index if index == NONE else index + first_call

    joined.values += [
        replace(each, spec=numbers.specs[each.spec], sources=values(each.sources))
        for each in step.values
    ]
    joined.calls += [
        replace(
            each, signature=numbers.signatures[each.signature], module=numbers.modules[each.module],
            scope=call(each.scope), place=numbers.places[each.place], inputs=values(each.inputs),
            outputs=values(each.outputs), forward=call(each.forward),
        )
        for each in step.calls
    ]  # fmt: skip
    for value, saved in step.tensors.items():
        moved = replace(saved, value=value + first_value, file=position)
        joined.tensors[moved.value] = moved
    joined.transfers += [
        replace(
            each, call=call(each.call), group=numbers.groups[each.group], sent=values(each.sent)
        )
        for each in step.transfers
    ]
    joined.labels += step.labels
    joined.notes += [replace(note, call=call(note.call)) for note in step.notes]


def join_parts(path: Path, parts: dict[str, Run]) -> Run:
    """The parts are dumps. Steps of one number are joined."""
    ranks = sorted({rank for run in parts.values() for rank in run.processes})
    processes = {
        rank: JoinedProcess({n: r.processes[rank] for n, r in parts.items() if rank in r.processes})
        for rank in ranks
    }
    return Run(path, processes)
