"""One rank of a dump, as analyses read it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from trainprobe.formats.msprobe.entries import (
    JsonEntries,
    read_parents,
    read_stacks,
    without_collection,
)
from trainprobe.formats.msprobe.folders import DumpFiles
from trainprobe.formats.msprobe.items import read_entry
from trainprobe.formats.msprobe.tables import DumpTables
from trainprobe.formats.msprobe.tensors import TensorReader
from trainprobe.formats.msprobe.translation import Translation
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import Header, Note, StepEnd, Tables
from trainprobe.schema.run import Run, Status, Step

_UNSEEN = "a dump leaves out views, indexing, the optimizer, and what a module computes unrecorded"
_STATISTICS = (
    "a dump of statistics cannot show elements in another order, nor errors that leave the "
    "extremes, the mean and the norm as they were. `trainprobe run` records enough for those"
)
_UNREADABLE = (
    "some tensors' shapes are not integers, or statistics not numbers, "
    "or they lie too deep or under too long a name"
)
_IDLE = "steps without any entry are left out"
_MAX_EMPTY_BYTES, _ERROR_LOG = 8192, "dump_error_info.log"
_CHECKSUMS = "checksums alone cannot tell a fault from rounding: any difference counts as one"


class DumpProcess:
    def __init__(self, files: dict[int, Path], header: Header, ranks: tuple[int, ...]) -> None:
        self.files, self.header, self._ranks = files, header, ranks
        self.path = next(iter(files.values()))
        self._tables = DumpTables()
        self._problems: dict[int, str] = {}
        self._tensor_files: dict[int, tuple[int, int]] = {}

    @property
    def status(self) -> Status:
        return Status(self.header, self.step_numbers, self.problem, self.notes)

    @property
    def problem(self) -> str:
        problems = list(self._problems.values())[:1]
        missing, named = (
            sum(each[side] for each in self._tensor_files.values()) for side in (0, 1)
        )
        if missing:
            problems.append(
                f"{missing:,} of its {named:,} tensor files are missing or unreadable, "
                "and statistics stood in"
            )
        return "; ".join(problems)

    @property
    def notes(self) -> Sequence[Note]:
        return ()

    @property
    def tables(self) -> Tables:
        return self._tables.tables

    @property
    def step_numbers(self) -> list[int]:
        return sorted(self.files.keys() - self._idle)

    @cached_property
    def _idle(self) -> set[int]:
        """Steps in which nothing ran, as when a server has no request. They count as not dumped.

        An empty last step may be a killed one, and a dump of only such steps has missed its aim.
        """
        last = max(self.files)
        idle = {number for number, path in self.files.items() if _is_idle(path, number < last)}
        return idle if len(idle) < len(self.files) else set()

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())

    @without_collection()
    def step(self, number: int) -> Step:
        path = self.files[number]
        given, reader = JsonEntries(path, "data", outlines=True), TensorReader(path)
        entries = [read_entry(label, value, reader) for label, value in given]
        parents, folder = read_parents(path.parent), path.parent / "dump_tensor_data"
        step = Step(
            number, self.header.rank, self.tables, lambda saved: read_tensor(folder / saved.key)
        )
        step.is_dump, task = True, given.header.get("task")
        problem = given.problem or given.header.get("incomplete")
        if task == "structure":
            entries = entries or [read_entry(label, {}, reader) for label in parents]
            problem = "it holds no values: its task is 'structure'"
        elif not entries and not problem:
            problem = "it has no entries: the process was killed, or nothing matched its filters"
        elif _was_sorted(list(given.header), [entry.label for entry in entries]):
            entries = []
            problem = "its keys were sorted, which loses the calls' order. Give the original file"
        elif reader.unreadable:
            problem = problem or _UNREADABLE
        elif path.with_name(_ERROR_LOG).exists():
            problem = problem or "some entries could not be written: see its dump_error_info.log"
        stacks = read_stacks(path.parent)
        Translation(step, self._tables, parents, stacks, self._ranks).add(entries, not problem)
        if problem:
            self._problems[number] = (
                f"in step {number}, {problem if isinstance(problem, str) else 'it was cut short'}"
            )
        else:
            step.end = StepEnd()
        self._tensor_files[number] = reader.missing_files, reader.files
        step.notes += [Note("unseen", _UNSEEN)] * (given.header.get("level") != "debug")
        step.notes += [Note("unseen", _IDLE)] * bool(self._idle)
        if reader.statistics:
            step.notes.append(Note("statistics", _STATISTICS))
        if reader.checksums and not reader.measured:
            step.notes.append(Note("checksums", _CHECKSUMS))
        return step

    def unread(self) -> "DumpProcess":
        files = {number: path.absolute() for number, path in self.files.items()}
        return DumpProcess(files, self.header, self._ranks)


def _is_idle(path: Path, has_ended: bool) -> bool:
    with suppress(OSError, TrainprobeError):  # reported when the step is read
        if path.stat().st_size > _MAX_EMPTY_BYTES or path.with_name(_ERROR_LOG).exists():
            return False
        given = JsonEntries(path, "data")
        if list(given) or given.problem or given.header.get("incomplete"):
            return False
        lists_all = given.header.get("task") in ("statistics", "tensor")
        return lists_all and (has_ended or given.header.get("idle") is True)
    return False


def _was_sorted(header: list[str], labels: list[str]) -> bool:
    """As by `jq -S`. Writers put `task` before `level`."""
    is_moved = [key for key in header if key in ("level", "task")] == ["level", "task"]
    return is_moved and len(labels) > 1 and labels == sorted(labels)


def open_dump(path: Path, found: DumpFiles) -> Run:
    ranks = tuple(found.by_rank)
    options = {"format": "msprobe", "one_step": found.is_one_step, "one_rank": found.is_one_rank}
    options = {name: value for name, value in options.items() if value}
    processes = {
        rank: DumpProcess(files, Header(rank, max(ranks) + 1, "", {}, options, 0.0), ranks)
        for rank, files in found.by_rank.items()
    }
    return Run(path, processes)
