"""The rows of a comparison, in msprobe's columns and one of ours."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from trainprobe.compat.results import marks, measures
from trainprobe.compat.results.items import ABSENT, CHECKSUM, STATISTICS, TENSOR, Item
from trainprobe.compat.results.measures import Measured
from trainprobe.compat.results.pairing import Pairing, PairingByValue
from trainprobe.compat.results.plain_rows import PlainRows, cell_of
from trainprobe.report.workbooks import ColouredRow

NAME, VERDICT = "NPU Name", "trainprobe Verdict"
METRICS = {
    STATISTICS: (
        *("Max diff", "Min diff", "Mean diff", "L2norm diff"),
        *("MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr"),
    ),
    TENSOR: (
        *("Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr"),
        *("One Thousandth Err Ratio", "Five Thousandths Err Ratio"),
    ),
    CHECKSUM: ("NPU MD5", "BENCH MD5"),
}
_SIDES = ("NPU", "Bench")
_DESCRIPTION = ("Name", "Dtype", "Tensor Shape", "Requires_grad")
STATISTIC_COLUMNS = [f"{side} {x}" for side in _SIDES for x in ("max", "min", "mean", "l2norm")]
_NOTHING = Item("", False, statistics=(ABSENT,) * 4)


class Table:
    """`remarks` has the verdict's words for entries, and under "" those for the first row."""

    def __init__(
        self,
        pairing: Pairing,
        mode: str,
        version: int,
        highlight: bool,
        stacks: Mapping[str, list[str]],
        remarks: Mapping[str, str],
    ) -> None:
        self._pairing, self._mode, self._version = pairing, mode, version
        self._highlight, self._stacks, self._remarks = highlight, stacks, remarks
        self._stack_texts: dict[int, str] = {}  # entries with one stack share one list
        self._has_message = mode != CHECKSUM or version == 26
        self.lines: dict[str, tuple[int, str]] = {}  # each remarked entry's line and telling item
        self.columns = [
            *(f"{side} {part}" for part in _DESCRIPTION for side in _SIDES),
            *METRICS[mode],
            *STATISTIC_COLUMNS * (mode != CHECKSUM),
            "Requires_grad Consistent",
            "Accuracy Reached or Not" if (mode, version) == (TENSOR, 8) else "Result",
            *["Err_message"] * self._has_message,
            "NPU_Stack_Info",
            *["Data_name"] * (mode == TENSOR),
            VERDICT,
        ]

    def rows(self) -> Iterator[ColouredRow]:
        return chain.from_iterable(rows for _, rows in self.entries())

    def entries(self) -> Iterator[tuple[str, list[ColouredRow]]]:
        mode, version, line = self._mode, self._version, 2
        dumps = self._pairing.target.path, self._pairing.reference.path
        by_size = isinstance(self._pairing, PairingByValue)
        unmatched, plain = (ABSENT,) * len(METRICS[mode]), PlainRows(version)
        for name, items, partners in self._pairing:
            if mode == STATISTICS and line > 2 and name not in self._remarks:
                if rows := plain.of(name, items, partners, self._stack(name)):
                    line += len(rows)
                    yield name, rows
                    continue
            measured = []
            for item, partner in zip(items, partners, strict=True):
                if partner is None:
                    cells = (item.checksum_text(), ABSENT) if mode == CHECKSUM else unmatched
                    measured.append(Measured(item, None, cells))
                elif mode == STATISTICS:
                    measured.append(measures.by_statistics(item, partner[1], version))
                elif mode == CHECKSUM:
                    measured.append(measures.by_checksum(item, partner[1]))
                else:
                    measured.append(measures.by_elements(item, partner[1], dumps, by_size))
            if version == 26:
                results = marks.marks_of_26(name, measured, mode)
            else:
                results = marks.marks_of_8(name, measured, mode, self._highlight)
            remark = self._remarks.get(name, "")
            if remark and measured:
                differs = (i for i, row in enumerate(measured) if _differs(row))
                index = next(differs, 0)
                self.lines[name] = line + index, name + items[index].key
            stack, rows = self._stack(name), list[ColouredRow]()
            for row, partner, mark in zip(measured, partners, results, strict=True):
                other = partner[0] + partner[1].key if partner else ABSENT
                cells_of_row = self._cells(name, other, row, mark, stack, remark)
                if line == 2:
                    cells_of_row[-1] = " ".join((self._remarks[""], cells_of_row[-1])).strip()
                rows.append((cells_of_row, mark[2]))
                stack, line = "None", line + 1
            yield name, rows

    def _stack(self, name: str) -> str:
        if (frames := self._stacks.get(name)) is None:
            return ABSENT
        if (text := self._stack_texts.get(id(frames))) is None:
            text = self._stack_texts[id(frames)] = str(frames)
        return text

    def _cells(
        self, name: str, other: str, row: Measured, mark: marks.Mark, stack: str, remark: str
    ) -> list[Any]:
        ours, theirs = row.ours, row.theirs or _NOTHING
        cells = [
            *(name + ours.key, other, ours.dtype, theirs.dtype, ours.shape, theirs.shape),
            *(ours.requires_grad, theirs.requires_grad),
            *row.cells,
        ]
        if self._version == 8 and ours.dtype == ABSENT:
            cells[2:6] = ["None", "None"] * 2 if row.theirs else ["None", ABSENT] * 2
        if self._mode != CHECKSUM:
            cells += map(cell_of, ours.statistics + theirs.statistics)
        cells += "True" if ours.requires_grad == theirs.requires_grad else "False", mark[0]
        cells += (mark[1], stack) if self._has_message else (stack,)
        if self._mode == TENSOR:
            cells.append(str([str(ours.file or -1), str(theirs.file or -1)]))
        if row.theirs is None:
            remark = remark or "Not compared in this table: no item of the reference matches."
        elif row.obstacle and row.obstacle != measures.NO_FILE:
            remark = remark or f"Not compared in this table: {row.problem}"
        cells.append(remark)
        return cells


def _differs(row: Measured) -> bool:
    if row.theirs is None:
        return False
    is_apart = row.elements is not None and row.elements.max_abs_error > 0
    ours, theirs = ((item.statistics, item.checksum) for item in (row.ours, row.theirs))
    return is_apart or str(ours) != str(theirs)
