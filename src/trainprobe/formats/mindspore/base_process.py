"""What the ranks of MindSpore's and of CANN's kernel dumps have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from trainprobe.formats.mindspore.translation import GraphTables
from trainprobe.schema.records import Header, Note, Tables
from trainprobe.schema.run import Status

STATISTICS = Note(
    "statistics", "statistics cannot show elements in another order, nor small errors"
)
_Part = TypeVar("_Part")


@dataclass
class FoundDump(Generic[_Part]):
    by_rank: dict[int, dict[int, list[_Part]]] = field(default_factory=dict)  # and by step
    is_one_step: bool = False
    is_one_rank: bool = False

    def ranks(self, name: str, framework: str) -> Iterator[tuple[dict[int, list[_Part]], Header]]:
        """`name` is the format's."""
        given = {"format": name, "one_step": self.is_one_step, "one_rank": self.is_one_rank}
        options, size = {key: v for key, v in given.items() if v}, max(self.by_rank) + 1
        for rank, parts in self.by_rank.items():
            yield parts, Header(rank, size, framework, {}, options, 0.0)


class BaseKernelProcess(Generic[_Part]):
    notes: Sequence[Note] = ()

    def __init__(self, parts: dict[int, list[_Part]], header: Header, path: Path) -> None:
        """`parts` are each step's files or folders."""
        self._parts, self.header, self.path = parts, header, path
        self._tables = GraphTables()
        self._problems: dict[int, str] = {}

    @property
    def status(self) -> Status:
        return Status(self.header, self.step_numbers, self.problem)

    @property
    def problem(self) -> str:
        return next(iter(self._problems.values()), "")

    @property
    def tables(self) -> Tables:
        return self._tables.tables

    @property
    def step_numbers(self) -> list[int]:
        return sorted(self._parts)
