"""Where a path names one step or one rank of a dump, that is what the user wants compared."""

from collections.abc import Sequence

from msgspec.structs import replace

from trainprobe.schema.records import Note, Tables
from trainprobe.schema.run import Process, Run, Status, Step


class Excerpt:
    """Some steps of a rank, perhaps under other numbers."""

    def __init__(self, whole: Process, rank: int, steps: dict[int, int]) -> None:
        self._whole, self._steps, self.path = whole, steps, whole.path
        self.header = replace(whole.header, rank=rank)

    @property
    def status(self) -> Status:
        return Status(self.header, self.step_numbers, self.problem, self.notes)

    @property
    def problem(self) -> str:
        return self._whole.problem

    @property
    def notes(self) -> Sequence[Note]:
        return self._whole.notes

    @property
    def tables(self) -> Tables:
        return self._whole.tables

    @property
    def step_numbers(self) -> list[int]:
        return sorted(self._steps)

    @property
    def size(self) -> int:
        return self._whole.size

    def step(self, number: int) -> Step:
        step = self._whole.step(self._steps[number])
        step.number, step.rank = number, self.header.rank
        return step

    def unread(self) -> "Excerpt":
        return Excerpt(self._whole.unread(), self.header.rank, self._steps)


def narrowed(reference: Run, suspect: Run) -> tuple[Run, Run]:
    """Two such paths are compared whatever their numbers, which are then the suspect's."""
    if not (reference.processes and suspect.processes):
        return reference, suspect
    return _fitted(reference, suspect, renumber=True), _fitted(suspect, reference, renumber=False)


def _fitted(run: Run, other: Run, renumber: bool) -> Run:
    chosen = next(iter(other.processes.values()))
    own, theirs = next(iter(run.processes.values())).header.options, chosen.header.options
    if "one_step" not in theirs:
        return run
    ranks = {rank: rank for rank in run.processes}
    if "one_rank" in theirs and "one_rank" in own:
        ranks = {chosen.header.rank: min(ranks)} if renumber else ranks
    elif "one_rank" in theirs and chosen.header.rank in ranks:
        ranks = {chosen.header.rank: chosen.header.rank}
    processes, (wanted,) = {}, chosen.step_numbers
    for rank, source in ranks.items():
        numbers = run.processes[source].step_numbers
        steps = {number: number for number in numbers if number == wanted or wanted not in numbers}
        if "one_step" in own and renumber:
            steps = {wanted: numbers[0]}
        processes[rank] = Excerpt(run.processes[source], rank, steps)
    return Run(run.path, processes, run.problems)
