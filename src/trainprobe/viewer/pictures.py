"""A saved tensor as a histogram and a heat map, beside its counterpart if there is one."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.elements import as_real
from trainprobe.numerics.fingerprint import is_mask_fill
from trainprobe.viewer.subject import Data

_BINS, _CELLS = 40, 64
_CHUNK = 1 << 20  # elements that are widened at a time
Floats = NDArray[np.float64]


def as_base64(table: NDArray[Any], is_precise: bool = False) -> str:
    """As float32 or float64. NaN marks an empty cell, and infinity one that holds NaN or Inf."""
    dtype = np.dtype("<f8" if is_precise else "<f4")
    limit = np.finfo(dtype).max
    kept = np.where(np.isinf(table), np.inf, np.clip(table, -limit, limit))
    return base64.b64encode(kept.astype(dtype).tobytes()).decode()


def picture(tensors: list[tuple[Graph, int]]) -> Data | None:
    """Of the suspect's value and then the reference's. The heat map shows their distance."""
    loaded = [graph.step.tensor(value) for graph, value in tensors]
    if loaded[0] is None or not loaded[0].size:
        return None
    arrays = [as_real(np.asarray(each)) for each in loaded if each is not None]
    arrays = [each for each in arrays if each.size == arrays[0].size]
    width = (arrays[0].shape or (1,))[-1]
    with np.errstate(all="ignore"):
        low, high = _range(arrays)
        counts = [sum(_counts(part, low, high) for _, part in _parts(each)) for each in arrays]
        heat = _heat(arrays, width)
    return {
        "low": low,
        "high": high,
        "counts": [np.asarray(each).tolist() for each in counts],
        "size": (arrays[0].size // width, width),
        "cells": heat.shape,
        "heat": as_base64(heat),
    }


def _parts(array: NDArray[Any]) -> Iterator[tuple[int, Floats]]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        yield start, flat[start : start + _CHUNK].astype(np.float64)


def _body(part: Floats) -> Floats:
    body: Floats = part[np.isfinite(part) & ~is_mask_fill(part)]
    return body


def _range(arrays: list[NDArray[Any]]) -> tuple[float, float]:
    bodies = (_body(part) for array in arrays for _, part in _parts(array))
    ends = [float(end) for body in bodies if body.size for end in (body.min(), body.max())]
    return min(ends, default=0.0), max(ends, default=0.0)


def _counts(part: Floats, low: float, high: float) -> NDArray[np.int64]:
    shares = (_body(part) / 2 - low / 2) / (high / 2 - low / 2 or 1.0)  # halved: no overflow
    return np.bincount(np.minimum(shares * _BINS, _BINS - 1).astype(np.int64), minlength=_BINS)


def _heat(arrays: list[NDArray[Any]], width: int) -> Floats:
    """Each cell has the largest of its elements, so that a single wrong one shows."""
    height = arrays[0].size // width
    rows, columns = min(height, _CELLS), min(width, _CELLS)
    heat = np.zeros(rows * columns)
    for (start, ours), *others in zip(*map(_parts, arrays), strict=True):
        if others:
            theirs = others[0][1]
            alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            sizes = np.where(
                alike | (is_mask_fill(ours) & is_mask_fill(theirs)), 0.0, abs(ours - theirs)
            )
        else:
            sizes = np.where(is_mask_fill(ours), 0.0, abs(ours))
        row, column = np.divmod(np.arange(start, start + len(ours)), width)
        cells = row * rows // height * columns + column * columns // width
        np.maximum.at(heat, cells, np.where(np.isnan(sizes), np.inf, sizes))
    return heat.reshape(rows, columns)
