"""Monitored runs of any length, written without a training."""

import math

import numpy as np

from trainprobe.schema.history import GRADIENT, ROW, VECTOR, Block, Key, Series
from trainprobe.store.history import HistoryWriter

LAYERS = [f"model.layers.{number}.mlp.down_proj.weight" for number in range(6)]


def gradients(step):
    """Healthy norms, which vary a little."""
    return {
        Key(GRADIENT, name): 1 + 0.05 * math.sin(step * (place + 1))
        for place, name in enumerate(LAYERS)
    }


def write_history(folder, steps, values=gradients, rank=0, world_size=1):
    """`steps` are numbers, or their count. `values` gives a step's norms and numbers by key,
    always for the same keys."""
    writer, keys = HistoryWriter(folder, rank, world_size), list(values(0))
    series = [Series(key, () if key.is_number else (16, 16), "float32") for key in keys]
    vectors = np.zeros((1, len(keys)), VECTOR)
    for step in range(steps) if isinstance(steps, int) else steps:
        rows = np.array([[_row(*each) for each in values(step).items()]], ROW)
        writer.append(series, Block(np.array([step]), rows, np.zeros(1, bool), vectors))
    writer.close("")
    return folder


def _row(key, value):
    is_nan, digest = math.isnan(value), np.float64(value).view(np.uint64)
    if key.is_number:
        return 1, is_nan, 0, abs(value), value, value, value, digest
    return 256, 256 * is_nan, 0, value, -value / 8, value / 8, 0, digest
