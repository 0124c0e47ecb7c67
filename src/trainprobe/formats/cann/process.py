"""One device of a dump, as analyses read it."""

from pathlib import Path

from trainprobe.formats.cann.folders import CannDump
from trainprobe.formats.cann.kernels import Kernels
from trainprobe.formats.cann.layouts import GUESSED
from trainprobe.formats.cann.names import Named
from trainprobe.formats.cann.translation import Translation
from trainprobe.formats.mindspore.base_process import STATISTICS, BaseKernelProcess
from trainprobe.formats.mindspore.values import Values
from trainprobe.schema.records import Header, Note, StepEnd
from trainprobe.schema.run import Run, Step

_UNSEEN = "a kernel dump of CANN has no attributes, modules or source lines"
_NO_INPUTS = (
    "the dump has no inputs, so a kernel may be blamed for its data or weights. "
    'Dump with "dump_mode": "all"'
)


class CannProcess(BaseKernelProcess[Named]):
    def __init__(self, files: dict[int, list[Named]], header: Header) -> None:
        super().__init__(files, header, next(iter(files.values()))[0].path.parent)

    @property
    def size(self) -> int:
        first = (each.path for each in next(iter(self._parts.values())))
        return sum(path.stat().st_size for path in first if path.exists()) * len(self._parts)

    def step(self, number: int) -> Step:
        kernels = Kernels(self._parts[number])
        step = Step(number, self.header.rank, self.tables, lambda s: kernels.read(Path(s.key)))
        step.is_dump, values = True, Values(step, self._tables, kernels.read)
        Translation(step, self._tables, values).write(kernels.all)
        problems = kernels.problems or [f"{self.path} holds no tensor"] * (not step.values)
        if problems:
            more = f", and {len(problems) - 1:,} more such problems" * (len(problems) > 1)
            self._problems[number] = f"in step {number}, {problems[0]}{more}"
        else:
            step.end = StepEnd()
        step.notes.append(Note("unseen", _UNSEEN))
        if not any(each.inputs for each in kernels.all):
            step.notes.append(Note("unseen", _NO_INPUTS))
        if kernels.tiled:
            layouts = ", ".join(sorted(kernels.tiled)[:4])
            text = f"some tensors in the layout {layouts} are taken as stored, with their padding"
            step.notes.append(Note("unseen", text))
        if kernels.has_guessed:
            step.notes.append(Note("unseen", f"some tensors {GUESSED}"))
        if any(each.is_statistics for each in self._parts[number]):
            step.notes.append(STATISTICS)
        return step

    def unread(self) -> "CannProcess":
        return CannProcess(self._parts, self.header)


def open_cann_dump(path: Path, found: CannDump) -> Run:
    processes = {own.rank: CannProcess(files, own) for files, own in found.ranks("cann", "")}
    return Run(path, processes, tuple(found.problems))
