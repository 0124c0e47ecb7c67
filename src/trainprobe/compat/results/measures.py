"""The metric cells of one row, for each of the three modes."""

import math
from pathlib import Path
from typing import Any

from msgspec import Struct

from trainprobe.compat.results.element_metrics import TensorMetrics, tensor_metrics
from trainprobe.compat.results.items import ABSENT, Item
from trainprobe.formats.msprobe.folders import tensor_file
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.schema.errors import TrainprobeError

NO_FILE, OTHER_SHAPE, NONFINITE, UNREADABLE, EMPTY = range(1, 6)
_ALL_EQUAL = (0,) * 8
_UNSUPPORTED = ("unsupported",) * 6


class Measured(Struct, gc=False):
    """One row, with the figures that its result depends on. NaN stands for no figure."""

    ours: Item
    theirs: Item | None
    cells: tuple[Any, ...]
    max_diff: float = math.nan
    max_percent: float = math.nan
    norm_percent: float = math.nan
    elements: TensorMetrics | None = None
    obstacle: int = 0
    problem: str = ""


def is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 1e300)


def by_statistics(ours: Item, theirs: Item, version: int) -> Measured:
    left, right = ours.statistics, theirs.statistics
    if version == 26 and left == right:
        zero = 0.0 if is_number(left[3]) else math.nan
        return Measured(ours, theirs, _ALL_EQUAL, 0.0, 0.0, zero)
    diffs, errors, percents = zip(*map(_one_statistic, left, right, (version,) * 4), strict=True)
    max_diff = diffs[0] if is_number(diffs[0]) else math.nan
    return Measured(ours, theirs, diffs + errors, max_diff, percents[0], percents[3])


def _one_statistic(n: Any, b: Any, version: int) -> tuple[Any, Any, float]:
    """The two cells, and the relative error in percent."""
    if version == 26 and (n == b or (n != n and b != b)):
        return 0, 0, 0.0 if is_number(n) else math.nan
    if not (is_number(n) and is_number(b)):
        return ABSENT, ABSENT, math.nan
    if (diff := n - b) != diff:
        return "Nan", "Nan", math.nan
    if b == 0:
        return (diff, "inf", math.inf) if version == 26 else (diff, ABSENT, math.nan)
    percent = abs(diff / b) * 100
    return diff, "Nan" if percent != percent else f"{percent}%", percent


def by_checksum(ours: Item, theirs: Item) -> Measured:
    return Measured(ours, theirs, (ours.checksum_text(), theirs.checksum_text()))


def by_elements(
    ours: Item, theirs: Item, dumps: tuple[Path, Path], by_size: bool = False
) -> Measured:
    """`by_size`: the same rows may stand in another shape, as without a dimension for the batch."""

    def without(obstacle: int, problem: str) -> Measured:
        cells = _UNSUPPORTED if obstacle in (NO_FILE, EMPTY) else (ABSENT,) * 6
        return Measured(ours, theirs, cells, obstacle=obstacle, problem=problem)

    sides = tuple(zip(("NPU", "Bench"), (ours.file, theirs.file), dumps, strict=True))
    for side, name, _ in sides:
        if name is None or str(name) == "-1":
            return without(NO_FILE, f"{side} does not have data file.")
    arrays = []
    for side, name, dump in sides:
        if (path := tensor_file(dump, name)) is None:
            return without(UNREADABLE, f"The {side} data file is missing.")
        try:
            arrays.append(read_tensor(path))
        except TrainprobeError as error:
            return without(UNREADABLE, str(error))
    target, reference = arrays
    if by_size and target.size == reference.size:
        reference = reference.reshape(target.shape)
    if target.shape != reference.shape or (target.dtype.kind == "c") != (
        reference.dtype.kind == "c"
    ):
        return without(OTHER_SHAPE, "The shapes of NPU and Bench differ.")
    if not target.size:
        return without(EMPTY, "The tensors are empty.")
    if (metrics := tensor_metrics(target, reference)) is None:
        return without(NONFINITE, "NaN or inf stand in different places in NPU and Bench.")
    return Measured(ours, theirs, tuple(metrics), metrics.max_abs_error, elements=metrics)
