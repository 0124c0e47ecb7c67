"""`vc` at the prompt: a row for each tensor of two kernel dumps, by the formulas of msprobe."""

import time
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.api.verdicts import compare
from trainprobe.compat.results.reports import Report, free_stamp, write_verdict
from trainprobe.formats.cann.folders import CannDump, find_cann_dump
from trainprobe.formats.cann.kernels import Kernels
from trainprobe.formats.cann.names import Named, without_counter
from trainprobe.formats.mindspore.dumped import Dumped
from trainprobe.numerics.elements import as_real
from trainprobe.report.tables import write_csv
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import output_folder

_METRICS = (
    "CosineSimilarity MaxAbsoluteError AccumulatedRelativeError RelativeEuclideanDistance "
    "KullbackLeiblerDivergence StandardDeviation MeanAbsoluteError RootMeanSquareError "
    "MaxRelativeError MeanRelativeError"
).split()
_OF_DUMPS = [
    *"Index OpType NPUDump DataType Address GroundTruth DataType Address TensorIndex Shape".split(),
    *_METRICS,
    "CompareFailReason",
]
_OF_CONVERTED = [
    "NPU File Name", "Bench File Name", "Mean", "Bench Mean", "Md5 Consistency", "Max Abs Error",
    "Max Relative Error", "CompareFailReason",
]  # fmt: skip
_EPSILON, _LEAST_SHARE = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)
_Array = NDArray[Any]


class _Tensor(NamedTuple):
    kernels: Kernels
    number: int  # of its kernel
    file: Named
    dumped: Dumped

    def read(self) -> _Array | None:
        try:
            return self.kernels.read(self.dumped.file) if self.dumped.file else None
        except TrainprobeError:  # the verdict has it
            return None


class _Pair(NamedTuple):
    tensors: tuple[_Tensor | None, _Tensor | None]  # the target's comes first
    arrays: tuple[_Array | None, _Array | None]

    def problem(self) -> str:
        ours, theirs = self.arrays
        if None in self.tensors:
            return f"only in the {'target' if self.tensors[0] else 'golden'} dump"
        if ours is None or theirs is None:
            return "its values cannot be read"
        if ours.size != theirs.size or (ours.dtype.kind == "c") != (theirs.dtype.kind == "c"):
            return f"{ours.dtype} {list(ours.shape)} against {theirs.dtype} {list(theirs.shape)}"
        return "" if ours.size else "it is empty"

    def numbers(self) -> list[_Array]:
        return [as_real(x).astype(np.float64).reshape(-1) for x in self.arrays if x is not None]


def compare_kernels(reference: Path, target: Path, output: Path | None, home: Path) -> Report:
    """Other folders of tensors get only the verdict. `home` holds the usual places for tables."""
    verdict, ours, theirs = compare(reference, target), *map(find_cann_dump, (target, reference))
    if not (ours and theirs):
        return Report([verdict], notes=["only kernel dumps get a table"] * bool(output))
    is_converted = next(iter(next(iter(ours.by_rank.values())).values()))[0].is_converted
    folder = output_folder(output or home / f"{'batch_' * is_converted}compare_result")
    stamp, pairs = free_stamp(folder), _pairs(ours, theirs)
    if is_converted:
        paths = (folder / f"batch_compare_{second}.csv" for second in count(int(time.time())))
        path = next(each for each in paths if not each.exists())
        write_csv(path, _OF_CONVERTED, map(_row_of_converted, pairs))
    else:
        write_csv(path := folder / f"result_{stamp}.csv", _OF_DUMPS, map(_row_of_dumps, pairs))
    return Report([verdict], [path, write_verdict(folder, stamp, verdict)])


def _pairs(*dumps: CannDump) -> Iterator[_Pair]:
    parts = [
        {(rank, step): own for rank, steps in x.by_rank.items() for step, own in steps.items()}
        for x in dumps
    ]
    if all(len(each) == 1 for each in parts):
        parts = [dict.fromkeys([(0, 0)], *each.values()) for each in parts]
    for part in sorted({*parts[0], *parts[1]}):
        ours, theirs = (dict(_tensors(each.get(part, []))) for each in parts)
        for key in ours | theirs:
            a, b = ours.get(key), theirs.get(key)
            yield _Pair((a, b), (a.read() if a else None, b.read() if b else None))


def _tensors(files: list[Named]) -> Iterator[tuple[Hashable, _Tensor]]:
    """Kernels pair by their names, and those of one name in their order."""
    kernels, seen = Kernels(files), Counter[Hashable]()
    for number, kernel in enumerate(kernels.all):
        name = without_counter(kernel.file.type), kernel.file.name
        seen[name] += 1
        for each in kernel.tensors():
            key = name, seen[name], each.is_output, each.slot
            yield key, _Tensor(kernels, number, kernel.file, each)


@np.errstate(all="ignore")
def _row_of_converted(pair: _Pair) -> list[Any]:
    names = [x.dumped.file.name if x and x.dumped.file else "*" for x in pair.tensors]
    if problem := pair.problem():
        return [*names, *["NaN"] * 5, problem]
    (x, y), (a, b) = pair.numbers(), (np.asarray(each).tobytes() for each in pair.arrays)
    error = np.abs(x - y)
    largest = error.max(), (error / np.where(y == 0, _EPSILON, np.abs(y))).max()
    return [*names, float(x.mean()), float(y.mean()), a == b, *map(float, largest), ""]


def _row_of_dumps(pair: _Pair) -> list[Any]:
    own = next(each for each in pair.tensors if each)
    row: list[Any] = [own.number, own.file.type]
    for tensor in pair.tensors:
        row += [tensor.file.name, tensor.dumped.dtype, "NaN"] if tensor else ["*", "NaN", "NaN"]
    side = "output" if own.dumped.is_output else "input"
    shape = next((list(each.shape) for each in pair.arrays if each is not None), "NaN")
    row += [f"{own.file.name}:{side}:{own.dumped.slot}", str(shape)]
    problem = pair.problem()
    return [*row, *(["NaN"] * len(_METRICS) if problem else _metrics(*pair.numbers())), problem]


@np.errstate(all="ignore")
def _metrics(x: _Array, y: _Array) -> list[Any]:
    error, norms = np.abs(x - y), (np.linalg.norm(x), np.linalg.norm(y))
    relative = np.where(np.abs(y) > _EPSILON, error / np.abs(y), 0)
    cosine = 1.0 if not any(norms) else np.minimum(x @ y / norms[0] / norms[1], 1)
    distance = np.linalg.norm(error) / norms[1] if error.any() else 0.0
    p, q = map(_as_distribution, (x, y))
    spreads = ",".join(f"({each.mean():.3f};{each.std():.3f})" for each in (x, y))
    first = cosine, error.max(), relative.sum(), distance, np.sum(p * np.log(p / q))
    rest = error.mean(), np.sqrt(np.mean(error**2)), relative.max(), relative.mean()
    return [*map(float, first), spreads, *map(float, rest)]


def _as_distribution(values: _Array) -> _Array:
    scaled = np.maximum((values - values.min()) / (np.ptp(values) or 1), _LEAST_SHARE)
    return np.asarray(scaled / scaled.sum())
