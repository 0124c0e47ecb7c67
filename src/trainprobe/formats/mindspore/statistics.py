"""Reads a kernel dump's statistic.csv."""

import math
import re
from pathlib import Path

import numpy as np

from trainprobe.formats.guards import MAX_NAME
from trainprobe.formats.mindspore.dumped import Dumped, type_name
from trainprobe.formats.profiles.csv_files import CsvFile
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.numerics.statistics import from_checksum, from_statistics
from trainprobe.schema.errors import TrainprobeError

_REQUIRED = ("Op Type", "Op Name", "Timestamp", "IO", "Slot", "Data Type", "Shape")
_MEASURES = ("Min Value", "Max Value", "Avg Value", "L2Norm Value")
_COUNTS = ("NaN Count", "Positive Inf Count", "Negative Inf Count")
_COLUMNS = {name: (name,) for name in (*_REQUIRED, *_MEASURES, *_COUNTS, "MD5")}
_SHAPE = re.compile(r"[(\[]\s*((?:\d{1,12}\s*,\s*){0,64}(?:\d{1,12}\s*)?)[)\]]")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))(e.*)?")  # these are no thousands
_REMEDY = "Use the file as MindSpore wrote it"


def read_statistics(path: Path) -> tuple[list[Dumped], str]:
    """Its tensors, and what is wrong with the first row that had to be left out."""
    table, tensors, problem = CsvFile(path, _COLUMNS, len(_REQUIRED), f"{_REMEDY}."), [], ""
    for row in table:
        try:
            tensors.append(tensor_of_row(row))
        except ValueError as error:
            problem = (
                problem or f"{path} has a row for {row['Op Name'][:200]!r} with {error!s:.200}"
            )
    if table.warnings and not problem:
        problem = f"{path} has a row that is cut short"
    if not {"Min Value", "Max Value"} <= table.headers.keys() and "MD5" not in table.headers:
        raise TrainprobeError(
            f"{path} has neither the columns Max Value and Min Value nor MD5. "
            'Dump again with "max" and "min" in statistic_category.'
        )
    return tensors, problem


def tensor_of_row(row: dict[str, str]) -> Dumped:
    for name in "Timestamp", "Slot":
        if not re.fullmatch(r"\d{1,20}", row[name]):
            raise ValueError(f"{name} {row[name]!r}")
    if not all(0 < len(row[name]) <= MAX_NAME for name in ("Op Type", "Op Name")):
        raise ValueError("no usable name")
    if (side := row["IO"].lower()) not in ("input", "output"):
        raise ValueError(f"IO {row['IO']!r}")
    if not (match := _SHAPE.fullmatch(row["Shape"])):
        raise ValueError(f"Shape {row['Shape']!r}")
    tensor = Dumped(
        row["Op Type"], row["Op Name"], int(row["Timestamp"]), side == "output", int(row["Slot"]),
        type_name(row["Data Type"]), None, tuple(map(int, re.findall(r"\d+", match[1]))),
    )  # fmt: skip
    low, high, mean, norm = (_number(row, name) for name in _MEASURES)
    has_nan, has_posinf, has_neginf = (bool(_number(row, name)) for name in _COUNTS)
    checksum, size = row.get("MD5", "").lower(), math.prod(tensor.shape)
    if not size:
        tensor.fingerprint = fingerprint_array(np.zeros(0))
    elif low is not None and high is not None:
        # A device's maximum may pass over NaN and Inf, which its sums and counts do not.
        is_infinite = has_posinf or has_neginf or math.isinf(low) or math.isinf(high)
        sums = [norm] if is_infinite else [norm, mean]
        if has_nan or any(each is not None and math.isnan(each) for each in sums):
            low = high = math.nan
        else:
            low, high = -math.inf if has_neginf else low, math.inf if has_posinf else high
        mean, norm = (math.nan if each is None else each for each in (mean, norm))
        tensor.fingerprint = from_statistics(low, high, mean, norm, checksum)
        tensor.number = None if tensor.shape else high
    elif checksum:
        tensor.fingerprint = from_checksum(checksum)
    elif "float" in tensor.dtype:
        raise ValueError("no statistics")
    return tensor


def _number(row: dict[str, str], name: str) -> float | None:
    text = row.get(name, "").lower()
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if text in ("", "null", "n/a", "na"):
        return None
    try:
        return float({"true": "1", "false": "0"}.get(text, text.replace("\u2212", "-")))
    except ValueError:
        raise ValueError(f"{name} {row[name]!r}") from None
