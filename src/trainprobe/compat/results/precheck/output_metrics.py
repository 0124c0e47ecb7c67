"""The 17 metrics of msprobe's precheck, and its first-stage thresholds."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from trainprobe.compat.results.precheck.calls import ERROR, PASS, WARNING, Output
from trainprobe.numerics.elements import as_real
from trainprobe.replay.invocation import Array
from trainprobe.schema.dtypes import is_discrete, roundoff

COSINE, MAX_ABS = "余弦相似度", "最大绝对误差"
HUNDREDTH, THOUSANDTH, TEN_THOUSANDTH = "双百指标", "双千指标", "双万指标"
UNEQUAL, BALANCE, RMSE, SMALL_WRONG = (
    "二进制一致错误率",
    "误差均衡性",
    "均方根误差",
    "小值域错误占比",
)
MAX_RELATIVE, MEAN_RELATIVE, NONFINITE = "相对误差最大值", "相对误差平均值", "inf/nan错误率"
OVER_RTOL, OVER_ATOL = "相对误差错误率", "绝对误差错误率"
MAX_ULP, MEAN_ULP, OVER_ULP = "ULP误差最大值", "ULP误差平均值", "ULP误差大于阈值占比"
METRIC_COLUMNS = (
    *(COSINE, MAX_ABS, HUNDREDTH, THOUSANDTH, TEN_THOUSANDTH, UNEQUAL, BALANCE, RMSE, SMALL_WRONG),
    *(MAX_RELATIVE, MEAN_RELATIVE, NONFINITE, OVER_RTOL, OVER_ATOL, MAX_ULP, MEAN_ULP, OVER_ULP),
)
_LEVELS = {HUNDREDTH: 0.01, THOUSANDTH: 0.001, TEN_THOUSANDTH: 0.0001}
_CHUNK = 1 << 14  # stays in the cache
_EXPONENT = np.uint64(0x7FF << 52)


class Constants(NamedTuple):
    small: float
    atol: float
    benchmark_atol: float
    rtol: float
    floor: float
    mantissa: int
    least_exponent: int
    ulp_limit: int


_SINGLE = Constants(2**-20, 2**-30, 2**-30, 2**-20, 2**-14, 23, -126, 32)
_HALVES = {
    "float16": Constants(2**-10, 2**-16, 1e-16, 2**-10, 2**-11, 10, -14, 1),
    "bfloat16": Constants(2**-10, 1e-16, 1e-16, 2**-8, 2**-8, 7, -126, 1),
}


def constants_of(dtype: str) -> Constants:
    return _HALVES.get(dtype, _SINGLE)


@np.errstate(all="ignore")
def measure(index: int, actual: Array, bench: Array | None) -> Output:
    """Without a `bench` of the same shape there are no metrics."""
    dtype, ours = actual.dtype.name, as_real(actual).reshape(-1)
    is_finite = is_discrete(dtype) or bool(np.isfinite(ours).all())
    if bench is None or as_real(bench).shape != as_real(actual).shape:
        return Output(index, "", dtype, actual.shape, {}, is_finite, True, math.nan)
    theirs, sums = as_real(bench).reshape(-1), defaultdict[str, float](float)
    for start in range(0, ours.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        rounded = theirs[part].astype(ours.dtype)
        both_nan = (ours[part] != ours[part]) & (rounded != rounded)
        sums[UNEQUAL] += int(np.count_nonzero((ours[part] != rounded) & ~both_nan))
        if not is_discrete(dtype):
            n, b = (each[part].astype(np.float64, copy=False) for each in (ours, theirs))
            _accumulate(sums, n, b, rounded, dtype)
    metrics = {UNEQUAL: sums[UNEQUAL] / max(ours.size, 1)}
    if ours.size and not is_discrete(dtype):
        metrics |= _finished(sums, ours.size)
    facts = is_finite, not sums["bench not finite"], sums["peak"]
    return Output(index, bench.dtype.name, dtype, actual.shape, metrics, *facts)


def _accumulate(sums: dict[str, float], n: Array, b: Array, rounded: Array, dtype: str) -> None:
    limits, count, agreeing = constants_of(dtype), np.count_nonzero, 0
    if not math.isfinite(n.sum() + b.sum()):
        finite, rounded = np.isfinite(n) & np.isfinite(b), rounded.astype(np.float64)
        agree = (n == rounded) | (np.isnan(n) & np.isnan(rounded))
        agreeing = int(count(~finite & agree))
        sums[NONFINITE] += int(count(~finite & ~agree))
        sums["bench not finite"] += int(count(~np.isfinite(b)))
        sums["peak"] = max(sums["peak"], float(np.abs(b[np.isfinite(b)]).max(initial=0)))
        n, b = n[finite], b[finite]
    error, size = np.abs(n - b), np.abs(b)
    relative, small = error / (size + 2 * roundoff(dtype)), size <= limits.small
    binade = (size.view(np.uint64) & _EXPONENT).view(np.float64) + (size == 0)
    ulps = error / (np.maximum(binade, 2.0**limits.least_exponent) * 2.0**-limits.mantissa)
    of_normal, of_small = np.where(small, 0.0, relative), error * small
    added = {
        **{name: count(relative < x) + agreeing for name, x in _LEVELS.items()},
        **{"nn": _dot(n, n), "bb": _dot(b, b), "nb": _dot(n, b)},
        **{"small": count(small), "normal": small.size - count(small)},
        BALANCE: int(count(n > b)) - int(count(n < b)),
        RMSE: _dot(error, error),
        SMALL_WRONG: count(of_small > limits.benchmark_atol),
        MEAN_RELATIVE: of_normal.sum(),
        OVER_RTOL: count(of_normal > limits.rtol),
        OVER_ATOL: count(of_small > limits.atol),
        MEAN_ULP: ulps.sum(),
        OVER_ULP: count(ulps > limits.ulp_limit),
    }
    for name, value in added.items():
        sums[name] += float(value)
    largest = {MAX_ABS: error, MAX_RELATIVE: of_normal, MAX_ULP: ulps, "peak": size}
    for name, values in largest.items():
        sums[name] = max(sums[name], float(values.max(initial=0)))


def _dot(x: Array, y: Array) -> float:
    return float(np.einsum("i,i->", x, y))  # not BLAS, whose threads would fight PyTorch's


def _finished(sums: dict[str, float], size: int) -> dict[str, float]:
    norms = math.sqrt(sums["nn"]) * math.sqrt(sums["bb"])
    return {
        COSINE: min(sums["nb"] / norms, 1.0) if norms else float(sums["nn"] == sums["bb"]),
        RMSE: math.sqrt(sums[RMSE] / size),
        **{name: sums[name] for name in (MAX_ABS, MAX_RELATIVE, MAX_ULP)},
        **{x: abs(sums[x]) / size for x in (*_LEVELS, BALANCE, NONFINITE, MEAN_ULP, OVER_ULP)},
        **{name: sums[name] / max(sums["small"], 1) for name in (SMALL_WRONG, OVER_ATOL)},
        **{name: sums[name] / max(sums["normal"], 1) for name in (MEAN_RELATIVE, OVER_RTOL)},
    }


def first_stage(output: Output) -> str:
    """What msprobe's own thresholds make of an output that has metrics."""
    metrics = output.metrics
    if COSINE not in metrics:
        return ERROR if metrics[UNEQUAL] else PASS
    if metrics[COSINE] <= 0.99:
        return ERROR
    if metrics[MAX_ABS] < 0.001:
        return PASS
    tests = (HUNDREDTH, THOUSANDTH) if output.dtype in _HALVES else (THOUSANDTH, TEN_THOUSANDTH)
    for test, status in zip(tests, (ERROR, WARNING), strict=True):
        if not metrics[test] > 1 - _LEVELS[test]:
            return status
    return PASS
