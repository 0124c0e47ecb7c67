"""The short way to the statistics rows of an entry whose sides are close, as most are.

It gives the cells that `table.py` would, in a fraction of the time.
"""

from typing import Any

import msgspec

from trainprobe.compat.results.items import ABSENT, Item
from trainprobe.compat.results.marks import GROWN_NORM_MARK, has_special_rules
from trainprobe.compat.results.pairing import Partner
from trainprobe.report.workbooks import PLAIN, ColouredRow

_HARMLESS_PERCENT = 10  # 8 marks nothing below it, while differences stay under 1
_encode = msgspec.json.Encoder().encode  # prints a float several times faster than repr
_REMEMBERED = 1024


class _Cells(msgspec.Struct, gc=False):
    """What the rows of one pair of tensors have in common, whichever calls they are of."""

    ours: tuple[Any, ...]  # kept so that nothing else can take its identity
    theirs: tuple[Any, ...]
    cells: tuple[Any, ...]
    norm_percent: float


class PlainRows:
    def __init__(self, version: int) -> None:
        self._is_new = version == 26
        self._mark = ("pass", "[]") if self._is_new else ("", "")
        # By the identity of the target's statistics, which the items of one tensor share.
        self._recent: dict[int, _Cells] = {}

    def of(
        self, name: str, items: list[Item], partners: list[Partner], stack: str
    ) -> list[ColouredRow]:
        """Empty if the entry needs the long way."""
        rows: list[ColouredRow] = []
        recent, entering, leaving = self._recent, -1.0, 0.0
        if len(recent) > _REMEMBERED:
            recent.clear()
        for index, ours in enumerate(items):
            if (partner := partners[index]) is None:
                return []
            other, theirs = partner
            known = recent.get(id(ours.statistics))
            if known is None or known.theirs is not theirs.statistics:
                if (known := self._cells(ours, theirs)) is None:
                    return []
                recent[id(ours.statistics)] = known
            if ours.is_output:
                leaving = known.norm_percent if known.norm_percent > leaving else leaving
            elif known.norm_percent > entering:
                entering = known.norm_percent
            rows.append(([name + ours.key, other + theirs.key, *known.cells, stack, ""], PLAIN))
            stack = "None"
        if self._is_new and leaving > 10 * entering > 0 and not has_special_rules(name):
            at = next(index for index, item in enumerate(items) if item.is_output)
            cells, (result, message, colour) = rows[at][0], GROWN_NORM_MARK
            rows[at] = (*cells[:-4], result, message, *cells[-2:]), colour
        return rows

    def _cells(self, ours: Item, theirs: Item) -> _Cells | None:
        dtype, shape, needs = ours.dtype, ours.shape, ours.requires_grad
        if dtype != theirs.dtype or shape != theirs.shape or needs != theirs.requires_grad:
            return None
        n0, n1, n2, n3 = left = ours.statistics
        b0, b1, b2, b3 = right = theirs.statistics
        errors: Any
        if self._is_new and left == right:
            d0 = d1 = d2 = d3 = p3 = 0
            errors = 0, 0, 0, 0
            if not type(n0) is type(n1) is type(n2) is type(n3) is float:
                if type(n3) not in (int, float):
                    p3 = -1
                n0, n1, n2, n3, b0, b1, b2, b3 = map(cell_of, left + right)
        elif (ours.is_scalar and left != right) or type(n0) is bool or dtype == ABSENT:
            return None
        else:
            try:
                d0, d1, d2, d3 = n0 - b0, n1 - b1, n2 - b2, n3 - b3
                p0, p1 = abs(d0 / b0) * 100, abs(d1 / b1) * 100
                p2, p3 = abs(d2 / b2) * 100, abs(d3 / b3) * 100
            except (TypeError, ArithmeticError):
                return None
            if not (p0 + p1 + p2 + p3 < _HARMLESS_PERCENT and -1 < d0 < 1):  # nor NaN
                return None
            errors = (_encode((p0, p1, p2, p3)).decode()[1:-1].replace(",", "%,") + "%").split(",")
            if self._is_new and not (d0 and d1 and d2 and d3):
                errors = [0 if error == "0.0%" else error for error in errors]
                d0, d1, d2, d3 = d0 or 0, d1 or 0, d2 or 0, d3 or 0
        (e0, e1, e2, e3), (result, message) = errors, self._mark
        cells = (
            dtype, dtype, shape, shape, needs, needs, d0, d1, d2, d3, e0, e1, e2, e3,
            n0, n1, n2, n3, b0, b1, b2, b3, "True", result, message,
        )  # fmt: skip
        return _Cells(left, right, cells, p3)


def cell_of(statistic: Any) -> Any:
    return statistic if type(statistic) in (float, int, str) else str(statistic)
