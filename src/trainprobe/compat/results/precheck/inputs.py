"""The elements of a dumped tensor: from its file, or generated to fit its statistics."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.compat.results.measures import is_number
from trainprobe.compat.results.pairing import plain_dtype
from trainprobe.formats.msprobe.folders import tensor_file
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.numerics.fingerprint import Fingerprint, is_mask_fill
from trainprobe.replay.examination import MAX_ELEMENTS
from trainprobe.replay.generation import generate
from trainprobe.replay.invocation import Array, CannotRunError
from trainprobe.schema.dtypes import is_discrete, numpy_dtype

_IGNORED_LABEL = -100


class Elements:
    """Generated inputs depend only on the seed, so that two devices get the same ones."""

    def __init__(self, dump: Path, saved: bool | None, seed: list[int]) -> None:
        self._dump, self._saved = dump, saved
        self._chance = np.random.default_rng(seed)
        self.has_generated = False

    def of(self, described: dict[str, Any]) -> Array:
        name, shape = plain_dtype(str(described.get("dtype"))), described.get("shape")
        if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in shape):
            raise CannotRunError("the shape of an input is damaged")
        if (dtype := numpy_dtype(name)) is None or "placements" in described:
            raise CannotRunError("it takes a quantised or distributed tensor")
        if (size := math.prod(shape)) > MAX_ELEMENTS:
            raise CannotRunError("it is too large")
        if not size:
            return np.zeros(shape, dtype)
        path = tensor_file(self._dump, described.get("data_name"))
        if path and self._saved is not False:
            return np.array(read_tensor(path))
        if self._saved:
            raise CannotRunError("its inputs were not saved: dump it with the task tensor")
        self.has_generated = True
        found = _fingerprint(described, size * (1 + (dtype.kind == "c")), is_discrete(name))
        ignored = _IGNORED_LABEL if found.minimum == _IGNORED_LABEL else None
        return generate(found, tuple(shape), dtype, self._chance, ignored=ignored)


def _fingerprint(described: dict[str, Any], size: int, discrete: bool) -> Fingerprint:
    """What four statistics leave open is filled in with the most ordinary case."""
    statistics: list[Any] = [described.get(key) for key in ("Max", "Min", "Mean", "Norm")]
    high, low, mean, norm = statistics
    if not (isinstance(high, int | float) and isinstance(low, int | float)):
        raise CannotRunError("the dump has neither the elements nor the range of an input")
    if not low <= high < math.inf:
        raise CannotRunError("an input holds NaN or Inf, and its elements were not saved")
    zeros = masked = 0
    body = 0.0
    if discrete:
        zeros = size // (int(high) - int(low) + 1) * (low <= 0 <= high)
        low, high = int(low), int(high)
    elif is_mask_fill(low) and low < high:
        masked, body = size // 2, abs(high) * math.sqrt(size / 2) / 2
    if not all(is_number(x) and math.isfinite(x) for x in (mean, norm)):
        mean = (low + high) / 2
        norm = math.sqrt(size) * math.hypot(mean, (high - low) / math.sqrt(12))
    return Fingerprint(0, low, high, mean, norm, 0, 0, 0, zeros, masked, 0, body, np.zeros(0))
