"""Gathers one step's files into kernels, whose tensors are read when they are asked for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.cann.files import Orders, Stored, read_kernel_file
from trainprobe.formats.cann.names import Named, is_aclnn
from trainprobe.formats.mindspore.dumped import Dumped
from trainprobe.formats.mindspore.statistics import tensor_of_row
from trainprobe.formats.profiles.csv_files import CsvFile
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.schema.dtypes import is_discrete, numpy_dtype
from trainprobe.schema.errors import TrainprobeError

# Under the names that MindSpore's table has for them. The first five must be there.
_COLUMNS = {
    "IO": ("Input/Output",), "Slot": ("Index",), "Data Type": ("Data Type",), "Shape": ("Shape",),
    "Data Size": ("Data Size",), "Max Value": ("Max Value",), "Min Value": ("Min Value",),
    "Avg Value": ("Avg Value",), "L2Norm Value": ("l2norm",), "NaN Count": ("Nan Count",),
    "Positive Inf Count": ("Positive Inf Count",), "Negative Inf Count": ("Negative Inf Count",),
}  # fmt: skip
_LEAST_FOR_BFLOAT16 = 16  # elements


@dataclass(eq=False)
class Kernel:
    """One execution. `file` is its last."""

    file: Named
    inputs: dict[int, Dumped] = field(default_factory=dict)
    outputs: dict[int, Dumped] = field(default_factory=dict)

    def tensors(self) -> Iterator[Dumped]:
        return (side[slot] for side in (self.inputs, self.outputs) for slot in sorted(side))


class Kernels:
    """In the order in which they ended."""

    def __init__(self, files: list[Named]) -> None:
        self.problems: list[str] = []  # each rules out a pass
        self.tiled: set[str] = set()  # layouts that were not undone, among what has been read
        self.has_guessed = False  # an order of axes, likewise
        self._orders = Orders()
        self._stored: dict[Path, Stored] = {}
        latest: dict[tuple[str, str, int], Kernel] = {}
        self.all: list[Kernel] = []
        for file in sorted(files, key=lambda x: (x.time, x.type, x.name, x.is_output, x.slot)):
            try:
                tensors = list(self._tensors(file))
            except TrainprobeError as error:
                if len(files) == 1:
                    raise
                self.problems.append(str(error).rpartition(". ")[0])
                continue
            kernel = latest.get(key := (file.type, file.name, file.stream))
            if kernel is None or not _goes_on(kernel, file, tensors):
                kernel = latest[key] = Kernel(file)
                self.all.append(kernel)
            kernel.file = file
            for each in tensors:
                (kernel.outputs if each.is_output else kernel.inputs)[each.slot] = each
        self.all = sorted((x for x in self.all if x.inputs or x.outputs), key=lambda x: x.file.time)
        last = self.all[-1] if any(each.outputs for each in self.all) else None
        if last and is_aclnn(last.file.type) and not last.outputs:
            self.problems.append(f"the dump ends before the outputs of {last.file.path}")

    def read(self, key: Path) -> NDArray[Any]:
        """`key` is the `file` of a kernel's tensor."""
        try:
            if (stored := self._stored.get(key)) is None:
                return read_tensor(key) if key.suffix == ".pt" else _narrowed(read_tensor(key))
            plain = stored.plain()
        except TrainprobeError as error:
            self.problems.append(str(error).rpartition(". ")[0])
            raise
        self.tiled.update([] if plain.is_undone else [stored.layout])
        self.has_guessed |= plain.is_guess
        return plain.array

    def _tensors(self, file: Named) -> Iterator[Dumped]:
        kernel = file.type, file.name, file.time
        if file.is_overflow_report:
            self.problems.append(f"the device has reported an overflow in {file.path}")
        elif file.is_converted:
            yield Dumped(*kernel, file.is_output, file.slot, "", file.path)
        elif file.is_statistics:
            yield from self._statistics(file)
        else:
            found = read_kernel_file(file.path)
            if found.spare_bytes:
                self.problems.append(f"{file.path} is longer than its header says")
            for each in found.tensors:
                key = file.path / each.name
                self._stored[key] = self._orders.completed(each)
                dumped = Dumped(*kernel, each.is_output, each.slot, each.dtype, key)
                # Packed integers are equal if their bytes are. Of others, bytes say nothing.
                if not (each.is_decoded or is_discrete(each.dtype)):
                    self.problems.append(f"the dtype {each.dtype} in {file.path} is not decoded")
                    dumped.file, dumped.dtype, dumped.shape = None, "uint8", (each.size,)
                yield dumped

    def _statistics(self, file: Named) -> Iterator[Dumped]:
        table = CsvFile(file.path, _COLUMNS, 5, "Use the file as CANN wrote it.")
        own = {"Op Type": file.type, "Op Name": file.name, "Timestamp": str(file.time)}
        count = 0
        for count, row in enumerate(table, 1):  # noqa: B007
            shape = f"({','.join(re.split('[xX]', row['Shape'].replace('-', '')))})"
            dtype = row["Data Type"].upper().replace("BF16", "BFLOAT16")
            try:
                if row["Data Size"] != "0":
                    yield tensor_of_row(row | own | {"Shape": shape, "Data Type": dtype})
            except ValueError as error:
                self.problems.append(f"{file.path} has a row with {error!s:.200}")
        if table.warnings or not count:
            self.problems.append(f"{file.path} is cut short")


def _goes_on(kernel: Kernel, file: Named, tensors: list[Dumped]) -> bool:
    """Under PyTorch, a kernel's inputs have one file, and its outputs a later one."""
    sides = kernel.inputs, kernel.outputs
    if any(each.slot in sides[each.is_output] for each in tensors):
        return False
    are_outputs = all(each.is_output for each in tensors)
    return file.time == kernel.file.time or (are_outputs and not kernel.outputs)


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    """bfloat16 is converted to float32. Its rounding would be an alarm under that name."""
    if array.dtype != np.float32 or array.size < _LEAST_FOR_BFLOAT16:
        return array
    bits = array.reshape(-1).view(np.uint32)
    if (bits & 0xFFFF).any() or not (bits & 0x10000).any():
        return array
    return (
        (bits >> 16).astype(np.uint16).view(np.dtype(numpy_dtype("bfloat16"))).reshape(array.shape)
    )
