"""Turns the tables of msprobe's monitors into the series and rows of a history."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.guards import MAX_AXES
from trainprobe.formats.msprobe.monitor_folders import PROBE
from trainprobe.formats.msprobe.monitor_tables import (
    LABELS,
    Columns,
    distinct_rows,
    with_call_numbers,
)
from trainprobe.schema import history
from trainprobe.schema.history import ACTIVATION, ACTIVATION_GRADIENT, GRADIENT, ROW, Key, Series

# By the kind of file, or by the scope in the files of V2.
KINDS = {
    **dict.fromkeys(("actv", "forward", "attention_hook"), ACTIVATION),
    **dict.fromkeys(("actv_grad", "backward"), ACTIVATION_GRADIENT),
    **dict.fromkeys(("grad_unreduced", "unreduced"), history.LOCAL_GRADIENT),
    **dict.fromkeys(("grad_reduced", "reduced", PROBE), GRADIENT),
    **dict.fromkeys(("param_origin", "linear_hook"), history.WEIGHT_BEFORE),
    **dict.fromkeys(("cc", "comm"), history.COLLECTIVE),
    **{name: name for name in history.MOMENTS},
    "param_updated": history.WEIGHT,
}
_STATISTICS = ("norm", "min", "max", "mean", "nans", "zeros")
_SIDE = re.compile(r"(?:^|(?<=\.))(?:grad_)?(input|output)(?:[._](\d+))?$")
_LISTED = [name for name in LABELS if name not in ("step", "md5")]
_MIX = np.uint64(0x9E3779B97F4A7C15)

_Labels = list[tuple[Any, ...]]


class Rows(NamedTuple):
    series: list[Series]
    places: NDArray[Any]  # of each row among the series
    steps: NDArray[np.int64]
    rows: NDArray[np.void]


class _Tensors:
    """What the distinct labels of a table say."""

    def __init__(self, kind: str, has_stages: bool, names: list[str], labels: _Labels) -> None:
        self.origin = kind, has_stages, names, labels
        described = [dict(zip(names, row, strict=True)) for row in labels]
        self.series = [_series(kind, has_stages, **each) for each in described]
        kinds = np.array([each.key.kind for each in self.series])
        self.counts = np.array([min(math.prod(s.shape), 1e30) for s in self.series], np.float32)
        self.is_gradient = kinds == GRADIENT
        self.may_be_masked = np.isin(kinds, (ACTIVATION, history.COLLECTIVE))
        # A tensor that was not there has nan for its shape too.
        self.has_no_shape = np.array(["[" not in (d.get("shape", "[") or "") for d in described])


class Translator:
    def __init__(self) -> None:
        self._last: _Tensors | None = None  # the next table usually lists the same

    def __call__(self, kind: str, table: Columns, has_stages: bool) -> Iterator[Rows]:
        if "scope" in table:
            table = with_call_numbers(table)
        steps, names = table["step"], [name for name in _LISTED if name in table]
        labels, places = _distinct([table[name] for name in names], steps)
        last, origin = self._last, (kind, has_stages, names, labels)
        if last is None or last.origin != origin:
            last = self._last = _Tensors(*origin)
        return _translated(table, last, places, steps)


def _translated(table: Columns, tensors: _Tensors, places: Any, steps: Any) -> Iterator[Rows]:
    """The tensors' own rows, and those of each other column."""
    series = tensors.series
    if any(name in table for name in _STATISTICS):
        yield Rows(series, places, steps, _rows(table, tensors, places))
    for name in table:
        if name not in (*LABELS, *_STATISTICS) and name != "=0":
            values, rows = table[name], np.zeros(len(places), ROW)
            rows["count"], rows["nonfinite"] = 1, ~np.isfinite(values)
            rows["norm"] = np.abs(values)
            rows["min"] = rows["max"] = rows["mean"] = values
            yield Rows([Series(s.key._replace(metric=name)) for s in series], places, steps, rows)


def _distinct(labels: list[NDArray[Any]], steps: Any) -> tuple[_Labels, NDArray[Any]]:
    """The distinct labels in order of appearance, and each row's place among them."""
    # Usually each step lists the same as the one before, which is far cheaper to confirm.
    period = int(np.argmax(steps != steps[0]))
    if period and all(np.array_equal(each[period:], each[:-period]) for each in labels):
        rows, places = distinct_rows(each[:period] for each in labels)
        return rows, np.resize(places, len(steps))
    return distinct_rows(labels)


@lru_cache(1 << 16)
def _series(file_kind: str, has_stages: bool, **labels: Any) -> Series:
    given = labels.get("scope") or file_kind
    kind, name = KINDS.get(given, given), (labels["name"] or "").strip()
    if kind in (ACTIVATION, ACTIVATION_GRADIENT):
        name = _SIDE.sub(lambda m: m[1] + (m[2] or "").lstrip("0"), name).removeprefix(".")
    elif kind in history.MOMENTS:
        name = name.removesuffix(f".{kind}")
    elif kind == history.COLLECTIVE:
        name = re.sub(r"/rank\d+", "", name)
    if has_stages:
        name = f"{max(labels.get('vpp_stage') or 0, 0)}.{name}"
    shape = tuple(map(int, re.findall(r"\d{1,15}", labels.get("shape") or "")[:MAX_AXES]))
    dtype = (labels.get("dtype") or "").lower().removeprefix("torch.").replace("nan", "")
    return Series(Key(kind, name, labels.get("micro_step") or 0), shape, dtype)


def _rows(table: Columns, tensors: _Tensors, places: Any) -> NDArray[np.void]:
    rows = np.zeros(len(places), ROW)
    given = {name: table[name] for name in _STATISTICS[:4] if name in table}
    hashes, is_nan = np.zeros(len(places), np.uint64), np.zeros(len(places), bool)
    for name in _STATISTICS[:4]:
        rows[name] = given.get(name, np.nan)
    for values in given.values():
        is_nan |= np.isnan(values)
        hashes = (hashes ^ (hashes >> np.uint64(29)) ^ (values + 0.0).view(np.uint64)) * _MIX
    if zeros := next((name for name in ("zeros", "=0") if name in table), None):
        rows["zeros"] = table[zeros]
    counts = tensors.counts[places]
    nans = table["nans"] if "nans" in table else np.zeros(len(places))
    is_infinite = _is_infinite(given, tensors.may_be_masked[places])
    nonfinite = np.where(nans > 0, nans, is_nan | is_infinite)
    rows["count"], rows["nonfinite"], rows["hash"] = np.fmax(counts, nonfinite), nonfinite, hashes
    if "norm" in given:  # a mask, or a sum that overflowed in half precision
        rows["norm"][np.isinf(given["norm"])] = np.nan
    if tensors.has_no_shape.any():
        is_absent = tensors.has_no_shape[places] & (is_nan | np.isnan(nans))
        rows[is_absent] = np.zeros((), ROW)
        missing = np.array((1, 0, 1, 0.0, np.nan, np.nan, np.nan, 0), ROW)
        rows[is_absent & tensors.is_gradient[places]] = missing
    return rows


def _is_infinite(given: dict[str, Any], may_be_masked: NDArray[np.bool_]) -> Any:
    """The extremes decide where they are known. Minus infinity in an activation is a mask."""
    found = np.zeros(len(may_be_masked), bool)
    if "max" in given:
        found |= given["max"] == np.inf
    if "mean" in given and "max" not in given:
        found |= given["mean"] == np.inf
    for name in ("min",) if {"min", "max"} <= given.keys() else given:
        found |= np.isinf(given[name]) & ~may_be_masked
    return found
