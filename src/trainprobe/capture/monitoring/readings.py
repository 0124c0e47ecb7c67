"""Turns the fingerprints of one step into its rows."""

import math
from typing import NamedTuple

import numpy as np

from trainprobe.numerics.fingerprint import BUCKETS, Fingerprint, decode, sketch_distance
from trainprobe.schema import history
from trainprobe.schema.history import ROW, UPDATE, VECTOR, WEIGHT, Block, Key, Series

_MASKED = (history.ACTIVATION, history.COLLECTIVE)  # there, minus infinity is no fault
_SCALED = (history.ACTIVATION_GRADIENT, history.MICRO_GRADIENT, history.LOCAL_GRADIENT)


class Scales(NamedTuple):
    """The loss scale in backward, and what is left of it when the optimizer is called."""

    backward: float = 1.0
    optimizer: float = 1.0


class Readings:
    def __init__(self) -> None:
        self.series: list[Series] = []
        self._columns: dict[Key, int] = {}
        self._counts: dict[int, int] = {}
        self._prints: dict[int, bytes] = {}
        self._vectors: dict[int, bytes] = {}
        self._weights: dict[int, Fingerprint] = {}

    def open(
        self,
        key: Key,
        count: int,
        shape: tuple[int, ...] = (),
        dtype: str = "",
        shard: bool = False,
    ) -> int:
        """Returns the column. Until it gets a fingerprint, the row stands for a missing tensor."""
        column = self._columns.get(key)
        if column is None:
            column = self._columns[key] = len(self.series)
            self.series.append(Series(key, shape, dtype, shard))
        self._counts[column] = count
        return column

    def put(self, column: int, fingerprint: bytes) -> None:
        self._prints[column] = fingerprint

    def put_vector(self, column: int, vector: bytes) -> None:
        self._vectors[column] = vector.ljust(VECTOR.itemsize, b"\0")

    def forget_weights(self) -> None:
        self._weights = {}

    def finish(self, step: int, skipped: bool, scales: Scales) -> Block:
        rows: dict[int, tuple[float, ...]] = {}
        for column, count in list(self._counts.items()):
            key, raw = self.series[column].key, self._prints.get(column)
            if raw is None:
                rows[column] = count, 0, 1, 0.0, math.nan, math.nan, math.nan, 0
                continue
            found, scale = decode(raw), 1.0
            if not key.metric and key.kind in (*_SCALED, history.GRADIENT):
                scale = (scales.backward if key.kind in _SCALED else scales.optimizer) or 1.0
            rows[column] = _row(found, count, scale, key.kind in _MASKED)
            if key.kind == history.GRADIENT and not key.metric and found.body_norm:
                sketch = np.zeros(BUCKETS, "<f2")
                sketch[: len(found.sketch)] = found.sketch / found.body_norm
                self._vectors[column] = sketch.tobytes()
            elif key.kind == WEIGHT and not key.metric:
                if (size := self._update(column, found)) is not None:
                    update = self.open(key._replace(metric=UPDATE), 1)
                    rows[update] = 1, 0, size == 0, size, size, size, size, 0
        shape = 1, len(self.series)
        block = Block(np.array([step]), np.zeros(shape, ROW), np.array([skipped]))
        block.rows[0, list(rows)] = np.array(list(rows.values()), ROW)
        block.vectors = np.zeros(shape, VECTOR)
        block.vectors[0, list(self._vectors)] = np.frombuffer(
            b"".join(self._vectors.values()), VECTOR
        )
        self.clear()
        return block

    def clear(self) -> None:
        self._counts, self._prints, self._vectors = {}, {}, {}

    def _update(self, column: int, weight: Fingerprint) -> float | None:
        """From the sketches, so that no copy of the weights is needed."""
        before, self._weights[column] = self._weights.get(column), weight
        if before is None or len(before.sketch) != len(weight.sketch):
            return None
        if before.hash == weight.hash:
            return 0.0
        size = sketch_distance(weight, before) / (max(weight.norm, before.norm) or 1.0)
        return max(size, 1e-12)


def _row(found: Fingerprint, count: int, scale: float, has_masks: bool) -> tuple[float, ...]:
    nonfinite = found.nan + found.posinf + found.neginf * (not has_masks)
    norm = found.body_norm if has_masks else found.norm
    statistics = (value / scale for value in (norm, found.minimum, found.maximum, found.mean))
    return count, nonfinite, found.zeros / count, *statistics, found.hash
