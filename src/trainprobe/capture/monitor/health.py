"""Measures of a training's health on the host, and the constants that those on a device share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

BOUNDS = (-1.0, -1e-2, -1e-4, -1e-6, 0.0, 1e-6, 1e-4, 1e-2, 1.0)
ITERATIONS = 30
# Half the least subnormal; for the 8-bit types, as a share of the largest value.
_FP16_ZERO = 2.0**-25
_FP8_ZEROS = {"underflow_e4m3": 2.0**-10 / 448, "underflow_e5m2": 2.0**-17 / 57344}
Floats = NDArray[np.float32]


def underflow_limits(largest: Any) -> dict[str, Any]:
    return {"underflow_fp16": _FP16_ZERO} | {n: s * largest for n, s in _FP8_ZEROS.items()}


def intervals(bounds: Sequence[float], share_up_to: Any) -> dict[str, Any]:
    edges = (-math.inf, *bounds, math.inf)
    names = (f"({a:g}, {b:g}{']' if b < math.inf else ')'}" for a, b in pairwise(edges))
    shares = pairwise(map(share_up_to, edges))
    return {name: high - low for name, (low, high) in zip(names, shares, strict=True)}


def underflow(values: Floats) -> dict[str, Any]:
    sizes = np.abs(values)
    limits = underflow_limits(sizes.max()).items()
    return {name: np.mean((sizes > 0) & (sizes <= limit)) for name, limit in limits}


def histogram(values: Floats) -> dict[str, Any]:
    return intervals(BOUNDS, lambda bound: np.mean(values <= np.float32(bound)))


def agreement(gradient: Floats, momentum: Floats) -> dict[str, Any]:
    return {"agreement": np.mean(np.sign(gradient).ravel() == np.sign(momentum).ravel())}


def spectrum(weight: Floats) -> dict[str, Any]:
    matrix = weight.reshape(len(weight), -1)
    vector = np.sin(np.sqrt(np.arange(1, matrix.shape[1] + 1, dtype=np.float32)) * 1e3)
    for _ in range(ITERATIONS):
        vector = _unit(matrix @ _unit(vector)) @ matrix
    largest = np.linalg.norm(vector)
    ratio = np.linalg.norm(matrix) / np.maximum(largest, 1e-30)  # adapters start at zero
    return {"spectral_norm": largest, "stable_rank": ratio**2}


def spread(inputs: Floats) -> dict[str, Any]:
    return {"spread": inputs.std(axis=-1).mean()}


def similarity(output: Floats) -> dict[str, Any]:
    tokens = output.shape[1]
    pairs = np.square(_unit(output).sum(axis=1)).sum(axis=-1).mean() - tokens
    return {"token_similarity": pairs / (tokens * (tokens - 1))}


def _unit(vectors: Floats) -> Any:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
