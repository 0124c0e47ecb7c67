"""SingleComparator: a sheet for each key of two SingleSave folders, and the verdict."""

import os
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.saved_values.comparison import ValueOptions, compare_values
from trainprobe.analysis.saved_values.pairs import ValuePair
from trainprobe.formats.saved_values import file_name, read_single_save
from trainprobe.numerics.casts import paired_chunks, unequal
from trainprobe.numerics.elements import as_real
from trainprobe.report.saved_values import ValuesReport
from trainprobe.report.tables import table_writer
from trainprobe.schema.paths import user_path

_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("step", "rank", "micro_step", "id"), int),
    **dict.fromkeys(("shape1", "shape2"), str),
    "相同元素百分比(%)": float,
    "首个不匹配元素索引": int,
    "最大绝对误差": float,
    "最大相对误差": float,
    "误差在千分之一内元素占比(%)": float,
    "误差在百分之一内元素占比(%)": float,
}


class SingleComparator:
    @classmethod
    def compare(
        cls,
        dir1: str | os.PathLike[str],
        dir2: str | os.PathLike[str],
        output_path: str | os.PathLike[str] = "./msprobe_compare_output",
        num_processes: int = 8,
    ) -> ValuesReport:
        """`dir1` is the reference. One process does the work, whatever `num_processes` is."""
        sheets: dict[str, list[list[Any]]] = defaultdict(list)

        def add_row(pair: ValuePair, a: NDArray[Any], b: NDArray[Any]) -> None:
            item = int(pair.item) if pair.item.isdecimal() else pair.item or 0
            place = [pair.step, pair.rank, pair.micro_step, item]
            shapes = [str(list(x.shape)) for x in (a, b)]
            sheets[pair.key].append([*place, *shapes, *_figures(pair, as_real(a), as_real(b))])

        sides = read_single_save(dir1), read_single_save(dir2)
        report = ValuesReport(compare_values(*sides, ValueOptions(observe=add_row)))
        folder = user_path(output_path)
        for key, rows in sheets.items():
            with table_writer(folder / f"{file_name(key)}.xlsx", _COLUMNS) as add:
                for row in sorted(rows, key=lambda row: row[:3]):
                    add(row)
        print(report)
        return report


@np.errstate(all="ignore")
def _figures(pair: ValuePair, a: NDArray[Any], b: NDArray[Any]) -> list[Any]:
    """Of the elements that both have, if they are tokens."""
    if not pair.elements:
        return [None] * 6
    if a.ndim == b.ndim and a.size != b.size:
        shared = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=True))
        a, b = a[shared], b[shared]
    first, largest, close = None, np.zeros(2), np.zeros(2)
    for start, x, y in paired_chunks(a, b):
        differs, x, y = unequal(x, y), x.astype(np.float64), y.astype(np.float64)
        if first is None and differs.any():
            first = start + int(differs.argmax())
        error = np.where(differs, np.abs(x - y), 0)
        # This sheet, unlike all others, divides by the larger of the two.
        relative = np.where(differs, error / np.maximum(np.abs(x), np.abs(y)), 0)
        largest = np.maximum(largest, [error.max(), relative.max()])
        close += [np.count_nonzero(relative <= limit) for limit in (1e-3, 1e-2)]
    equal = 100 * (1 - pair.differing / pair.elements)
    return [equal, first, *largest.tolist(), *(100 * close / a.size).tolist()]
