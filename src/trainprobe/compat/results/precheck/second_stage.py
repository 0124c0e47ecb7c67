"""msprobe's `api_precision_compare`: one device's precheck against another's."""

import math
from pathlib import Path
from typing import Any

from trainprobe.compat.results.pairing import plain_dtype
from trainprobe.compat.results.precheck import output_metrics as metric
from trainprobe.compat.results.precheck.calls import (
    ERROR,
    PASS,
    RESULTS,
    SKIP,
    WARNING,
    Half,
    Replayed,
)
from trainprobe.compat.results.precheck.ledger import RESULT_COLUMNS, half_of, split_name
from trainprobe.compat.results.precheck.tally import Tally
from trainprobe.compat.results.reports import Report, free_stamp, write_verdict
from trainprobe.compat.results.table import VERDICT
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD
from trainprobe.formats.tables import folded, read_records
from trainprobe.replay.checking import against_baseline
from trainprobe.replay.jobs import Job, Reply
from trainprobe.report.tables import write_csv
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Check

_BINARY, _ABSOLUTE, _ULP = "二进制一致法", "绝对阈值法", "ULP误差比对法"
_THOUSANDTH, _BENCHMARK = "双千指标法", "标杆比对法"
_APIS = {
    _BINARY: "abs absolute relu neg negative sign gather index_select take masked_fill where "
    "masked_select embedding sort topk argsort argmax argmin max min amax amin maximum minimum "
    "clamp clamp_min clamp_max clip pad tril triu cat concat stack split chunk unbind flip roll "
    "repeat repeat_interleave tile expand expand_as view view_as reshape flatten permute transpose "
    "t squeeze unsqueeze narrow select contiguous clone getitem setitem fill eq ne lt le gt ge "
    "round floor ceil trunc fix",
    _ABSOLUTE: "add iadd radd sub isub rsub mul imul rmul div truediv itruediv rtruediv "
    "true_divide reciprocal rsqrt square leaky_relu prelu",
    _ULP: "matmul mm bmm mv addmm addmv addbmm baddbmm linear bilinear",
    _THOUSANDTH: "conv1d conv2d",
}
_STANDARDS = {api: standard for standard, apis in _APIS.items() for api in apis.split()}
# Each metric, the stem of its two columns, and the ratio above which it is an error.
_RATIOS = (
    (metric.SMALL_WRONG, "小值域错误", 2),
    (metric.RMSE, metric.RMSE, 2),
    (metric.MAX_RELATIVE, metric.MAX_RELATIVE, 10),
    (metric.MEAN_RELATIVE, metric.MEAN_RELATIVE, 2),
    (metric.BALANCE, metric.BALANCE, 2),
)
_RATIO, _JUDGED, _OVERALL, _METHOD = "比值", "判定结果", "比对结果", "比对算法"
_SHARES = {
    metric.NONFINITE: f"inf/nan{_JUDGED}",
    metric.OVER_RTOL: f"相对误差{_JUDGED}",
    metric.OVER_ATOL: f"绝对误差{_JUDGED}",
    metric.UNEQUAL: metric.UNEQUAL + _JUDGED,
}
_COLUMNS = (
    "API Name",
    *(stem + ending for _, stem, _ in _RATIOS for ending in (_RATIO, _JUDGED)),
    *(name for pair in _SHARES.items() for name in pair),
    *(metric.MEAN_ULP, metric.OVER_ULP, metric.OVER_ULP + _RATIO, f"ULP误差{_JUDGED}"),
    *(metric.THOUSANDTH, metric.THOUSANDTH + _JUDGED, _OVERALL, _METHOD, "Message", VERDICT),
)
_SEVERITY = (PASS, WARNING, SKIP, ERROR)
_Row = dict[str, str]


class _NoFigureError(Exception):
    pass


def compare_prechecks(npu: Path, gpu: Path, output: Path) -> Report:
    ours, theirs = _read(npu), _read(gpu)
    tally = Tally("Check this call's inputs, then report the operator to the device's maker.")
    details, calls = [], dict[str, Replayed]()
    statuses: dict[tuple[str, str], str] = {}
    messages: dict[str, dict[str, None]] = {}
    for item, row in ours.items():
        name, direction = split_name(item)
        cells = _by_msprobe(name, row, theirs.get(item))
        half = _by_engine(row, theirs.get(item), cells)
        cells |= {"API Name": item, VERDICT: _worded(half)}
        details.append([cells.get(column, "") for column in _COLUMNS])
        halves = calls.setdefault(name, Replayed(name, {})).halves
        halves[direction] = _worse(halves.get(direction, half), half)
        earlier = statuses.get((name, direction), PASS)
        statuses[name, direction] = max(earlier, cells[_OVERALL], key=_SEVERITY.index)
        messages.setdefault(name, {})[cells.get("Message", "")] = None
    results = []
    for name, replayed in calls.items():
        tally.add(replayed)
        both = [statuses.get((name, direction), "") for direction in (FORWARD, BACKWARD)]
        worst = _worse(*replayed.halves.values())
        results.append([name, *both, "\n".join(filter(None, messages[name])), _worded(worst)])
    if not all(half_of(row) for rows in (ours, theirs) for row in rows.values()):
        tally.notes.append(
            "msprobe wrote these files, so this verdict rests on its standards. "
            "`trainprobe msprobe acc_check` on both devices gives trainprobe's"
        )
    stamp, verdict = free_stamp(output), tally.verdict(None)
    files = [output / f"api_precision_compare_{x}_{stamp}.csv" for x in ("result", "details")]
    write_csv(files[0], (*RESULT_COLUMNS, VERDICT), results)
    write_csv(files[1], _COLUMNS, details)
    return Report([verdict], [*files, write_verdict(output, stamp, verdict)])


def _read(path: Path) -> dict[str, _Row]:
    named = ((row["apiname"], row) for row in read_records(path, "API Name"))
    rows = {name: row for name, row in named if "." in name}  # not a total that someone added
    for column in "DEVICE Dtype", "Status", metric.THOUSANDTH, metric.UNEQUAL:
        if not rows or folded(column) not in next(iter(rows.values())):
            lack = f"column {column!r}" if rows else "rows"
            raise TrainprobeError(
                f"{path} has no {lack}. Give the accuracy_checking_details file of a precheck."
            )
    return rows


def _worse(*halves: Half) -> Half:
    return max(halves, key=lambda half: RESULTS.index(half.check.result))


def _worded(half: Half) -> str:
    return ": ".join(filter(None, (half.check.result, half.check.reason)))


def _by_engine(row: _Row, other: _Row | None, cells: dict[str, Any]) -> Half:
    """Twice the second device's error, as in `trainprobe check --baseline`."""
    ours, theirs = half_of(row), other and half_of(other)
    if ours and (other is None or theirs):
        if theirs:
            job = Job(0, 0, 0)
            replies = Reply(job, ours.check), Reply(job, theirs.check, device="the second device")
            ours.check = against_baseline(*replies, ours.dtype).check
        return ours
    result = {ERROR: "failed", SKIP: "unchecked"}.get(cells[_OVERALL], "passed")
    reason = cells.get("Message", "").rstrip(".") * (result != "passed")
    check = Check(NONE, result, cells.get(_METHOD, ""), reason=reason)
    return Half(check, dtype=plain_dtype(row["devicedtype"]))


def _by_msprobe(name: str, row: _Row, other: _Row | None) -> dict[str, Any]:
    if other is None:
        return {_OVERALL: SKIP, "Message": "the second device's file lacks it."}
    for each in row, other:
        if each["status"].upper() == SKIP:
            return {_OVERALL: SKIP, "Message": each.get("message") or "its precheck was skipped."}
    dtype, parts = plain_dtype(row["devicedtype"]), name.split(".")
    api = parts[-2].strip("_") if len(parts) > 1 else name
    standard = _BINARY if is_discrete(dtype) else _STANDARDS.get(api, _BENCHMARK)
    try:
        cells = _cells(standard, dtype, row, other)
    except _NoFigureError as error:
        return {_OVERALL: SKIP, _METHOD: standard, "Message": str(error)}
    judged = {k: v for k, v in cells.items() if k.endswith(_JUDGED) and metric.BALANCE not in k}
    overall = max(judged.values(), key=_SEVERITY.index)
    beyond = ", ".join(k.removesuffix(_JUDGED) for k, v in judged.items() if v == overall)
    message = f"beyond the limit: {beyond}." * (overall != PASS)
    return cells | {_OVERALL: overall, _METHOD: standard, "Message": message}


def _figure(row: _Row, name: str) -> float:
    text = row.get(folded(name), "")
    try:
        number = float(text.removesuffix("%").replace(",", "."))  # a decimal comma, if any
    except ValueError:
        raise _NoFigureError(f"{name} is {text!r}, not a number.") from None
    return number / 100 if text.endswith("%") else number


def _cells(standard: str, dtype: str, row: _Row, other: _Row) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    limits = metric.constants_of(dtype)
    if standard in (_BINARY, _ABSOLUTE):
        for name in [metric.UNEQUAL] if standard == _BINARY else list(_SHARES)[:3]:
            share = _figure(row, name)
            cells |= {name: share, _SHARES[name]: PASS if share == 0 else ERROR}
    elif standard == _THOUSANDTH:
        share = _figure(row, metric.THOUSANDTH)
        status = PASS if share > 0.999 else ERROR
        cells = {metric.THOUSANDTH: share, metric.THOUSANDTH + _JUDGED: status}
    elif standard == _ULP:
        mean = _figure(row, metric.MEAN_ULP)
        share, their_share = (_figure(each, metric.OVER_ULP) for each in (row, other))
        passes = (mean < 64 or share < 0.05) if limits.ulp_limit == 32 else share < 0.001
        cells = {
            metric.MEAN_ULP: mean,
            metric.OVER_ULP: share,
            metric.OVER_ULP + _RATIO: share / their_share
            if their_share
            else math.inf
            if share
            else 1,
            f"ULP误差{_JUDGED}": PASS if passes or share < their_share else ERROR,
        }
    else:
        for name, stem, limit in _RATIOS:
            ratio = _figure(row, name) / max(_figure(other, name), limits.floor)
            status = PASS if ratio <= 1 else WARNING if ratio <= limit else ERROR
            cells |= {stem + _RATIO: ratio, stem + _JUDGED: status}
    return cells
