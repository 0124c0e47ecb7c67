"""The six metrics of msprobe's tensor mode, by its formulas, in chunks of bounded size."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.numerics.elements import as_real

_CHUNK = 1 << 18
_EPSILON = float(np.finfo(np.float64).eps)


class TensorMetrics(NamedTuple):
    cosine: float | str
    distance: float
    max_abs_error: float
    max_relative_error: float
    within_thousandth: float
    within_five_thousandths: float


@np.errstate(all="ignore")
def tensor_metrics(target: NDArray[Any], reference: NDArray[Any]) -> TensorMetrics | None:
    """None if NaN or Inf stand in different places. The two have one shape, and elements."""
    ours, theirs = (as_real(each).reshape(-1) for each in (target, reference))
    sums, largest, largest_relative = np.zeros(6), 0.0, 0.0
    for start in range(0, ours.size, _CHUNK):
        n, b = (np.array(each[start : start + _CHUNK], np.float64) for each in (ours, theirs))
        odd = ~(np.isfinite(n) & np.isfinite(b))
        if odd.any():
            if any((test(n) != test(b)).any() for test in (np.isnan, np.isinf)):
                return None
            n[odd] = b[odd] = 0
        error = np.abs(n - b)
        relative = error / np.where(b == 0, _EPSILON, np.abs(b))
        near = (np.count_nonzero(relative < limit) for limit in (0.001, 0.005))
        sums += np.array([n @ n, b @ b, n @ b, error @ error, *near])
        largest = max(largest, float(error.max()))
        largest_relative = max(largest_relative, float(relative.max()))
    nn, bb, nb, squares, near_one, near_five = sums.tolist()
    return TensorMetrics(
        "unsupported" if ours.size == 1 else _cosine(nb, math.sqrt(nn), math.sqrt(bb)),
        math.sqrt(squares),
        round(largest, 12),
        round(largest_relative, 12),
        round(near_one / ours.size, 12),
        round(near_five / ours.size, 12),
    )


def _cosine(product: float, norm: float, other_norm: float) -> float | str:
    if min(norm, other_norm) <= _EPSILON:
        return 1.0 if max(norm, other_norm) <= _EPSILON else "Nan"
    cosine = product / norm / other_norm
    return "Nan" if cosine != cosine else round(cosine, 6 if cosine > 0.9999 else 12)
