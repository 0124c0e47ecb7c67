"""Which elements of a tensor are kept raw. This is part of the stored format."""

import math
from functools import lru_cache

from trainprobe.schema.records import SAMPLED


@lru_cache(maxsize=4096)
def sampled(size: int) -> slice:
    """Of the elements in row-major order. The stride shares no factor with any length of the
    tensor, so the sample crosses its rows and its columns."""
    stride = max(size // SAMPLED, 1)
    while math.gcd(stride, size) > 1:
        stride -= 1
    return slice(0, min(stride * SAMPLED, size), stride)
