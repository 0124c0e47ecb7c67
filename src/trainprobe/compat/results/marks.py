"""The result, message and colour that each version of msprobe gives the rows of an entry.

These are its fixed thresholds, kept for the scripts that read them. The verdict never uses them.
"""

import json
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

from trainprobe.compat.results import measures
from trainprobe.compat.results.items import ABSENT, CHECKSUM, STATISTICS, Item
from trainprobe.compat.results.measures import Measured, is_number
from trainprobe.compat.results.pairing import plain_dtype
from trainprobe.report.workbooks import PLAIN, RED, YELLOW

Mark = tuple[str, str, int]  # result, message and colour

_PASS: Mark = ("pass", "[]", PLAIN)
_BLANK: Mark = ("", "", PLAIN)
_EXEMPT = frozenset(
    "empty empty_like empty_strided new_empty new_empty_strided empty_with_format numpy to "
    "__setitem__".split()
)
_UNWRITTEN_INPUTS = frozenset(
    "_reduce_scatter_base _all_gather_base all_to_all_single batch_isend_irecv".split()
)
_NONFINITE = "error: The max or min of NPU is nan or inf, and that of Bench is not."
_GROWN_NORM = "warning: The norm relative error of output is 10 times that of input."
_DIFFERS = "error: The {} of NPU and Bench are inconsistent."


def _api(name: str) -> str:
    parts = name.split(".", 2)
    return parts[1] if len(parts) > 2 and parts[0] not in ("Module", "Cell") else ""


def _is_nonfinite(item: Item) -> bool:
    high, low = item.statistics[:2]
    return type(high) is float and type(low) is float and not -math.inf < low <= high < math.inf


def _cosine(row: Measured) -> float:
    cosine = row.elements.cosine if row.elements else math.nan
    return math.nan if isinstance(cosine, str) else cosine


def _thousandth(row: Measured) -> float:
    return row.elements.within_thousandth if row.elements else math.nan


def _least(values: Iterator[float]) -> float:
    return min((value for value in values if value == value), default=math.nan)


@cache
def _mark_of_26(messages: tuple[str, ...]) -> Mark:
    is_error = any(message.startswith("error") for message in messages)
    return "error" if is_error else "warning", json.dumps(messages), RED if is_error else YELLOW


GROWN_NORM_MARK = _mark_of_26((_GROWN_NORM,))


def has_special_rules(name: str) -> bool:
    return _api(name) in _EXEMPT or _api(name) in _UNWRITTEN_INPUTS


def marks_of_26(name: str, rows: list[Measured], mode: str) -> list[Mark]:
    """The worst output is compared with the worst input, and the first output bears the mark."""
    api, marks = _api(name), [_PASS] * len(rows)
    if api in _EXEMPT:
        return marks
    inputs = [] if api in _UNWRITTEN_INPUTS else [row for row in rows if not row.ours.is_output]
    is_first_output = bool(inputs)
    for index, row in enumerate(rows):
        ours, theirs = row.ours, row.theirs
        if theirs is None or not (inputs or ours.is_output):
            continue
        found = (
            _checksum_of_26(*row.cells) if mode == CHECKSUM else _items_of_26(name, ours, theirs)
        )
        if ours.is_output and is_first_output and mode != CHECKSUM:
            rule = _statistics_of_26 if mode == STATISTICS else _elements_of_26
            found, is_first_output = found + rule(inputs, rows[index:]), False
        if found:
            marks[index] = _mark_of_26(found)
    return marks


def _items_of_26(name: str, ours: Item, theirs: Item) -> tuple[str, ...]:
    found: tuple[str, ...] = ()
    if ours.statistics != theirs.statistics:
        if _is_nonfinite(ours) and not _is_nonfinite(theirs):
            found += (_NONFINITE,)
        if ours.is_scalar and not ours.is_output:
            if str(ours.statistics[0]) != str(theirs.statistics[0]):  # NaN equals NaN
                found += (_DIFFERS.format("scalar parameters"),)
    if ours.requires_grad != theirs.requires_grad:
        if ABSENT not in (ours.requires_grad, theirs.requires_grad):
            found += (_DIFFERS.format("requires_grad"),)
    if ours.dtype != theirs.dtype and plain_dtype(ours.dtype) != plain_dtype(theirs.dtype):
        if "qkv" not in name and "gate_up" not in name:
            found += (_DIFFERS.format("dtype"),)
    if ours.shape != theirs.shape:
        found += (_DIFFERS.format("shape"),)
    return found


def _statistics_of_26(inputs: list[Measured], outputs: list[Measured]) -> tuple[str, ...]:
    if not (leaving := [row.norm_percent for row in outputs if row.norm_percent > 0]):
        return ()
    entering = max([row.norm_percent for row in inputs if row.norm_percent >= 0] or [math.inf])
    if max(leaving) > 50 and entering < 10:
        return ("error: The norm relative error of input < 0.1 while the output > 0.5.",)
    if max(leaving) > (10 * entering or 10):
        return (_GROWN_NORM,)
    return ()


def _checksum_of_26(ours: str, theirs: str) -> tuple[str, ...]:
    if ours == theirs:
        return ()
    if ABSENT in (ours, theirs):
        return ("warning: Only one of NPU and the bench has a CRC-32 value.",)
    return ("error: The CRC-32 value of NPU differs from that of the bench.",)


def _elements_of_26(inputs: list[Measured], outputs: list[Measured]) -> tuple[str, ...]:
    found: tuple[str, ...] = ()
    # The message says 0.6, and the rule is 0.1.
    if _least(map(_thousandth, inputs)) > 0.9 and _least(map(_thousandth, outputs)) < 0.1:
        found += (
            "error: The input/parameters of One Thousandth Err Ratio > 0.9 while the output < 0.6.",
        )
    cosine = _least(map(_cosine, inputs))
    if cosine > 0.9 and cosine - _least(map(_cosine, outputs)) > 0.1:
        found += ("warning: The cosine of the output is more than 0.1 below that of the input.",)
    return found


def marks_of_8(name: str, rows: list[Measured], mode: str, highlight: bool) -> list[Mark]:
    marks = [_result_of_8(row, mode) for row in rows]
    if not highlight or mode == CHECKSUM or _api(name) in _EXEMPT:
        return marks
    inputs = [row for row in rows if not row.ours.is_output and row.max_diff == row.max_diff]
    for index, row in enumerate(rows):
        if found := dict(_highlights(inputs, row)):
            result, message, _ = marks[index]
            colour = RED if RED in found.values() else YELLOW
            marks[index] = result, "\n".join(filter(None, (message, *found))), colour
    return marks


def _result_of_8(row: Measured, mode: str) -> Mark:
    if row.theirs is None:
        return ABSENT, "" if mode == CHECKSUM else "No bench data matched.", PLAIN
    if mode == CHECKSUM:
        ours, theirs = row.cells
        return ABSENT if ABSENT in row.cells else "pass" if ours == theirs else "Different", "", 0
    if mode == STATISTICS:
        left, right = row.ours.statistics, row.theirs.statistics
        if left != right and any(map(_is_far, left, right)):
            return "Warning", "Need double check api accuracy. ", PLAIN
        return _BLANK
    if row.elements is None:
        results = {measures.OTHER_SHAPE: "Unmatched", measures.NONFINITE: "No"}
        return results.get(row.obstacle, "None"), row.problem, PLAIN
    cosine, error = _cosine(row), row.max_diff
    fails = (cosine < 0.99 and error > 0.001) or cosine < 0.9 or error > 1
    return "No" if fails else "Yes" if cosine == cosine else "None", "", PLAIN


def _is_far(n: Any, b: Any) -> bool:
    if (type(n) is float and type(b) is float) or (is_number(n) and is_number(b)):
        return bool(abs(n - b) / (abs(n if n > b else b) + 1e-10) > 0.5)
    return False


def _highlights(inputs: list[Measured], row: Measured) -> Iterator[tuple[str, int]]:
    ours, theirs = row.ours, row.theirs
    if _is_nonfinite(ours):
        yield "maximum or minimum is nan, -inf, or inf", RED
    if abs(row.max_diff) > 1e10:
        yield "maximum absolute error exceeds 1e+10", RED
    if theirs and ours.requires_grad != theirs.requires_grad:
        yield "requires_grad is inconsistent", YELLOW
    for each in inputs if ours.is_output else ():
        if 1 < abs(each.max_diff) <= abs(row.max_diff) / 10:
            yield "maximum absolute errors exceed 1, and the output's is 10 times larger", YELLOW
        if row.max_percent > 50:
            yield "maximum relative error exceeds 0.5", RED
        elif row.max_percent > 10 and each.max_percent < 1:
            yield (
                "the output's maximum relative error exceeds 0.1, an input's is below 0.01",
                YELLOW,
            )
        if row.elements is None:
            continue
        if _thousandth(each) > 0.9 and _thousandth(row) < 0.6:
            yield "an input's one thousandth err ratio exceeds 0.9, the output's is below 0.6", RED
        elif _thousandth(each) - _thousandth(row) > 0.1:
            yield "the one thousandth err ratio falls by more than 0.1", YELLOW
        if _cosine(each) - _cosine(row) > 0.1:
            yield "the cosine falls by more than 0.1", YELLOW
