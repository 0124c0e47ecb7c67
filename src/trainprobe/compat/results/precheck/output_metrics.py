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
_CHUNK = 1 << 18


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
        sums[UNEQUAL] += int(((ours[part] != rounded) & ~both_nan).sum())
        if not is_discrete(dtype):
            n, b, r = (each.astype(np.float64) for each in (ours[part], theirs[part], rounded))
            _accumulate(sums, n, b, r, dtype)
    metrics = {UNEQUAL: sums[UNEQUAL] / max(ours.size, 1)}
    if ours.size and not is_discrete(dtype):
        metrics |= _finished(sums, ours.size)
    facts = is_finite, not sums["bench not finite"], sums["peak"]
    return Output(index, bench.dtype.name, dtype, actual.shape, metrics, *facts)


def _accumulate(sums: dict[str, float], n: Array, b: Array, rounded: Array, dtype: str) -> None:
    limits, finite = constants_of(dtype), np.isfinite(n) & np.isfinite(b)
    agree = (n == rounded) | (np.isnan(n) & np.isnan(rounded))
    sums[NONFINITE] += int((~finite & ~agree).sum())
    sums["bench not finite"] += int((~np.isfinite(b)).sum())
    sums["peak"] = max(sums["peak"], float(np.abs(b[np.isfinite(b)]).max(initial=0)))
    n, b = n[finite], b[finite]
    error, size = np.abs(n - b), np.abs(b)
    relative, small = error / (size + 2 * roundoff(dtype)), size <= limits.small
    exponent = np.maximum(np.where(b == 0, 0, np.frexp(b)[1] - 1), limits.least_exponent)
    ulps = np.ldexp(error, limits.mantissa - exponent)
    added = {
        **{name: (relative < x).sum() + (~finite & agree).sum() for name, x in _LEVELS.items()},
        **{"nn": n @ n, "bb": b @ b, "nb": n @ b, "small": small.sum(), "normal": (~small).sum()},
        BALANCE: (n > b).sum() - (n < b).sum(),
        RMSE: error @ error,
        SMALL_WRONG: (error[small] > limits.benchmark_atol).sum(),
        MEAN_RELATIVE: relative[~small].sum(),
        OVER_RTOL: (relative[~small] > limits.rtol).sum(),
        OVER_ATOL: (error[small] > limits.atol).sum(),
        MEAN_ULP: ulps.sum(),
        OVER_ULP: (ulps > limits.ulp_limit).sum(),
    }
    for name, value in added.items():
        sums[name] += float(value)
    for name, values in (MAX_ABS, error), (MAX_RELATIVE, relative[~small]), (MAX_ULP, ulps):
        sums[name] = max(sums[name], float(values.max(initial=0)))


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
