"""Numbers the values and calls of the open step. `native/step_records.h` is its twin."""

import threading
from contextlib import AbstractContextManager

from trainprobe.schema.records import Call, StepPart, Value


class StepRecords:
    def __init__(self) -> None:
        self.step = 0
        self.lock: AbstractContextManager[object] = threading.RLock()
        self._part = StepPart()
        self._values_taken = self._calls_taken = 0

    @property
    def call_count(self) -> int:
        return self._calls_taken + len(self._part.calls)

    def add_value(self, value: Value) -> int:
        values = self._part.values
        values.append(value)
        return self._values_taken + len(values) - 1

    def add_call(self, call: Call) -> int:
        calls = self._part.calls
        calls.append(call)
        return self._calls_taken + len(calls) - 1

    def add_fingerprint(self, value: int, fingerprint: bytes) -> None:
        if value >= self._values_taken:
            self._part.values[value - self._values_taken].fingerprint = fingerprint
        else:
            self._part.fingerprints.append((value, fingerprint))

    def move_into(self, part: StepPart) -> None:
        """Hands over all that was added since the last time."""
        own, self._part = self._part, StepPart()
        part.values, part.calls, part.fingerprints = own.values, own.calls, own.fingerprints
        self._values_taken += len(own.values)
        self._calls_taken += len(own.calls)

    def count_from_zero(self) -> None:
        self._values_taken = self._calls_taken = 0
