"""Turns the fingerprints of one step into its rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from trainprobe.numerics.fingerprint import (
    BUCKETS,
    Fingerprint,
    decode,
    has_nonfinite,
    sketch_distance,
)
from trainprobe.schema import history
from trainprobe.schema.history import FOLDED, ROW, UPDATE, VECTOR, WEIGHT, Block, Key, Series

_MASKED = (history.ACTIVATION, history.COLLECTIVE)  # there, minus infinity is no fault
_SCALED = (history.ACTIVATION_GRADIENT, history.MICRO_GRADIENT, history.LOCAL_GRADIENT)
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")
# Without signs, the halves of a short, constant tensor would add up instead of averaging out.
_FOLD_SIGNS = np.array([(-1) ** n.bit_count() for n in range(FOLDED)])


class Scales(NamedTuple):
    """The loss scale in backward, and what is left of it when the optimizer is called."""

    backward: float = 1.0
    optimizer: float = 1.0


class Readings:
    def __init__(self, first_infinities: dict[str, int] | None = None) -> None:
        self.first_infinities = {} if first_infinities is None else first_infinities  # by buffer
        self.first_replicas: dict[str, int] = {}  # by the weight's name
        self.series: list[Series] = []
        self._columns: dict[Key, int] = {}
        self._counts: dict[int, int] = {}
        self._prints: dict[int, bytes] = {}
        self._numbers: dict[int, float] = {}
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
            column = self.declare(Series(key, shape, dtype, shard))
        self._counts[column] = count
        return column

    def declare(self, series: Series) -> int:
        if series.key not in self._columns:
            self._columns[series.key] = len(self.series)
            if series.key.kind == WEIGHT and not (series.key.metric or series.is_shard):
                series = replace(series, first_replica=self.first_replicas.get(series.key.name, -1))
            self.series.append(series)
        return self._columns[series.key]

    def put(self, column: int, fingerprint: bytes) -> None:
        """A loop that skips a bad batch measures again, which must not hide the first."""
        earlier, key = self._prints.get(column), self.series[column].key
        if earlier and has_nonfinite(earlier):
            if key.is_loss:
                return
            if key.kind == history.LOCAL_GRADIENT and not has_nonfinite(fingerprint):
                self.mark(history.DISCARDED)
        self._prints[column] = fingerprint

    def mark(self, metric: str) -> None:
        self.put_number(Key(history.VALUE, "", 0, metric), 1.0)

    def put_number(self, key: Key, value: float) -> None:
        """A finite one, which needs no fingerprint."""
        self._numbers[self.open(key, 1)] = value

    def put_vector(self, column: int, vector: bytes) -> None:
        self._vectors[column] = vector.ljust(VECTOR.itemsize, b"\0")

    def forget_weights(self) -> None:
        self._weights = {}

    def finish(self, step: int, skipped: bool, scales: Scales) -> Block:
        rows: dict[int, tuple[float, ...]] = {}
        sketches: dict[int, Any] = {}
        for column, count in list(self._counts.items()):
            key, raw = self.series[column].key, self._prints.get(column)
            if column in self._numbers:
                rows[column] = _number_row(self._numbers[column])
                continue
            if raw is None:
                rows[column] = count, 0, 1, 0.0, math.nan, math.nan, math.nan, 0
                continue
            found, scale = decode(raw), 1.0
            if not key.metric and key.kind in (*_SCALED, history.GRADIENT):
                scale = (scales.backward if key.kind in _SCALED else scales.optimizer) or 1.0
            rows[column] = _row(found, count, scale, self._nonfinite(key, found), key.kind)
            if key.kind in history.PERSISTENT and not key.metric:
                sketches[column] = found.sketch
            if key.kind == history.GRADIENT and not key.metric and found.body_norm:
                sketch = np.zeros(BUCKETS, "<f2")
                sketch[: len(found.sketch)] = found.sketch / found.body_norm
                self._vectors[column] = sketch.tobytes()
            elif key.kind == WEIGHT and not key.metric:
                if (size := self._update(column, found)) is not None:
                    rows[self.open(key._replace(metric=UPDATE), 1)] = _number_row(size)
        shape = 1, len(self.series)
        block = Block(np.array([step]), np.zeros(shape, ROW), np.array([skipped]))
        block.rows[0, list(rows)] = np.array(list(rows.values()), ROW)
        block.vectors = np.zeros(shape, VECTOR)
        block.vectors[0, list(self._vectors)] = np.frombuffer(
            b"".join(self._vectors.values()), VECTOR
        )
        block.vectors[0, list(sketches)] = _folded(list(sketches.values()))
        self.clear()
        return block

    def clear(self) -> None:
        self._counts, self._prints, self._numbers, self._vectors = {}, {}, {}, {}

    def _nonfinite(self, key: Key, found: Fingerprint) -> int:
        """A buffer may be a mask, or begin at infinity to keep a minimum. Statistics do not."""
        if key.kind == history.BUFFER and not key.name.endswith(_STATISTICS):
            expected = self.first_infinities.setdefault(key.name, found.posinf)
            return found.nan + max(found.posinf - expected, 0)
        return found.nan + found.posinf + found.neginf * (key.kind not in _MASKED)

    def _update(self, column: int, weight: Fingerprint) -> float | None:
        """From the sketches, so that no copy of the weights is needed."""
        before, self._weights[column] = self._weights.get(column), weight
        if before is None or len(before.sketch) != len(weight.sketch):
            return None
        if before.hash == weight.hash:
            return 0.0
        size = sketch_distance(weight, before) / (max(weight.norm, before.norm) or 1.0)
        return max(size, 1e-12)


def _folded(sketches: list[Any]) -> Any:
    table = np.zeros((len(sketches), BUCKETS))
    for row, sketch in zip(table, sketches, strict=True):
        row[: len(sketch)] = sketch
    with np.errstate(all="ignore"):
        folded = (table[:, :FOLDED] + _FOLD_SIGNS * table[:, FOLDED:]).astype("<f4")
    return folded.view(VECTOR)[:, 0]


def _number_row(value: float) -> tuple[float, ...]:
    return 1, 0, value == 0, abs(value), value, value, value, 0


def _row(
    found: Fingerprint, count: int, scale: float, nonfinite: int, kind: str
) -> tuple[float, ...]:
    norm = found.body_norm if kind in (*_MASKED, history.BUFFER) else found.norm
    statistics = (value / scale for value in (norm, found.minimum, found.maximum, found.mean))
    return count, nonfinite, found.zeros / count, *statistics, found.hash
