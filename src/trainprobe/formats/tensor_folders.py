"""A tensor file, or a folder of them, as a run of one step in which each was saved."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from trainprobe.formats.guards import Visits
from trainprobe.formats.tensor_files import SUFFIXES, read_tensor
from trainprobe.formats.text import encodable
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.names import natural_order
from trainprobe.schema.records import (
    NONE,
    Call,
    Header,
    Kind,
    Note,
    Origin,
    Phase,
    SavedTensor,
    Signature,
    Spec,
    StepEnd,
    Tables,
    Value,
)
from trainprobe.schema.run import Run, Status, Step

_DEEPEST = 6


class TensorFiles:
    notes: Sequence[Note] = ()

    def __init__(self, path: Path, files: dict[str, Path]) -> None:
        self.path, self._files = path, files
        self.header = Header(
            0, 1, "", {}, {"format": "tensors", "one_step": True, "one_rank": True}, 0.0
        )
        self.tables, self.problem, self.step_numbers, self.size = Tables(), "", [0], 0

    @property
    def status(self) -> Status:
        return Status(self.header, self.step_numbers, self.problem)

    def step(self, number: int) -> Step:
        tables = self.tables = Tables()
        step = Step(
            0,
            0,
            tables,
            lambda saved: read_tensor(self._files[saved.key]),
            end=StepEnd(),
            is_dump=True,
        )
        for name, path in self._files.items():
            try:
                array = read_tensor(path)
            except TrainprobeError as error:
                if len(self._files) == 1:
                    raise
                self.problem = self.problem or str(error).partition(". Save")[0]
                continue
            index = len(step.calls)
            tables.specs.append(Spec(array.dtype.name, array.shape, (), "unknown"))
            tables.signatures.append(Signature(Kind.SAVED, name, inputs=(name,)))
            step.values.append(Value(index, fingerprint_array(array), origin=Origin.UNRECORDED))
            step.calls.append(Call(index, Phase.FORWARD, NONE, NONE, NONE, (index,)))
            step.tensors[index] = SavedTensor(index, 0, name, array.dtype.name)
        return step

    def unread(self) -> "TensorFiles":
        return TensorFiles(self.path, {name: path.absolute() for name, path in self._files.items()})


def open_tensor_files(path: Path) -> Run | None:
    """Files go by their names without the ending. A single one has no name to differ in."""
    if path.is_file():
        return (
            Run(path, {0: TensorFiles(path, {"tensor": path})}) if _is_tensor(path.name) else None
        )
    found, refusals, visits, too_deep = list[Path](), list[OSError](), Visits(), list[str]()
    visits.is_first(path)
    for folder, inner, names in os.walk(path, onerror=refusals.append, followlinks=True):
        within = Path(folder).relative_to(path)
        if any(name.endswith(".trainprobe") or name == "dump.json" for name in names):
            return None  # a folder of runs
        shown = (name for name in sorted(inner) if not name.startswith((".", "__")))
        inner[:] = [name for name in shown if visits.is_first(Path(folder, name))]
        if inner and len(within.parts) >= _DEEPEST:
            too_deep.append(f"the folders in {folder} lie too deep, and were not read")
            inner.clear()
        found += [within / name for name in names if _is_tensor(name)]
    files = {name: path / file for name, file in _by_name(found).items()}
    problems = [f"cannot read {error.filename}: {error.strerror}" for error in refusals]
    return Run(path, {0: TensorFiles(path, files)}, (*problems, *too_deep[:1])) if files else None


def _by_name(files: list[Path]) -> dict[str, Path]:
    """Files that differ only in their endings keep them."""
    counts = Counter(file.with_suffix("") for file in files)
    named = {}
    for file in files:
        bare = file.with_suffix("")
        named[encodable((bare if counts[bare] == 1 else file).as_posix())] = file
    return {name: named[name] for name in sorted(named, key=natural_order)}


def _is_tensor(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")
