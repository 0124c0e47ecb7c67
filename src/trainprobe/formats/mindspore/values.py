"""The values of a step: dumped tensors, linked by the IR or else by their contents."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trainprobe.formats.mindspore.dumped import Dumped
from trainprobe.formats.msprobe.tables import DumpTables
from trainprobe.formats.msprobe.tensors import Tensor
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Origin, SavedTensor, Value
from trainprobe.schema.run import Step


@dataclass
class Counts:
    files: int = 0
    unreadable: int = 0
    statistics: int = 0


class Values:
    def __init__(
        self, step: Step, tables: DumpTables, read: Callable[[Path], NDArray[Any]] = read_tensor
    ) -> None:
        self._step, self._tables, self._read, self.counts = step, tables, read, Counts()
        self._by_contents: dict[object, int] = {}
        self._described: dict[Dumped, Tensor | None] = {}

    def describe(self, dumped: Dumped | None) -> Tensor | None:
        """None for one that was not dumped, or cannot be read."""
        if dumped is not None and dumped not in self._described:
            self._described[dumped] = self._load(dumped)
        return None if dumped is None else self._described[dumped]

    def _load(self, dumped: Dumped) -> Tensor | None:
        dtype, shape, fingerprint = dumped.dtype, dumped.shape, dumped.fingerprint
        self.counts.files += dumped.file is not None
        self.counts.statistics += dumped.file is None
        if dumped.file is not None:
            try:
                array = self._read(dumped.file)
                fingerprint = fingerprint_array(array)
            except (TrainprobeError, ValueError):
                self.counts.unreadable += 1
                return None
            # bfloat16 is written as float32, and only the file's name says so.
            dtype, shape = dtype if dtype == "bfloat16" else array.dtype.name, array.shape
            dumped.number = array.item() if not shape and array.dtype.kind in "biuf" else None
        contents = (dtype, math.prod(shape), fingerprint[:8]) if fingerprint else None
        return Tensor(dtype, shape, fingerprint, False, contents, None, dumped.file)

    def add(self, tensor: Tensor, origin: Origin, sources: tuple[int, ...] = ()) -> int:
        step, value = self._step, len(self._step.values)
        step.values.append(
            Value(self._tables.spec(tensor), tensor.fingerprint, NONE, origin, sources)
        )
        if tensor.contents is not None:
            self._by_contents[tensor.contents] = value
        if tensor.file is not None:
            step.tensors[value] = SavedTensor(value, 0, str(Path(tensor.file)), tensor.dtype)
        return value

    def add_unknown(self, like: Tensor, origin: Origin) -> int:
        return self.add(Tensor(like.dtype, like.shape, b"", False, None, None), origin)

    def read(self, tensor: Tensor, expected: int, origin: Origin) -> int:
        """`expected` is the value that the IR names. It is believed only if the contents agree."""
        values = self._step.values
        known = expected
        if known == NONE or values[known].fingerprint[:8] != tensor.fingerprint[:8]:
            known = self._by_contents.get(tensor.contents, NONE)
        if known == NONE:
            return self.add(tensor, origin)
        if values[known].spec == self._tables.spec(tensor):
            return known
        return self.add(tensor, Origin.REREAD, (known,))
