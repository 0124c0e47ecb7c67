"""msprobe's two alert rules, and its anomaly.json."""

import errno
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainprobe.store.files import own_file

TURBULENCE, NAN = RULES = ("AnomalyTurbulence", "AnomalyNan")
_MEMORY = 0.99
_END = b"\n}"
Event = dict[str, Any]


class Rule(NamedTuple):
    name: str
    threshold: float | None

    def fires(self, op: str, value: float, usual: float) -> bool:
        if self.name == NAN:
            return math.isnan(value) or (self.threshold is not None and abs(value) > self.threshold)
        return op in ("norm", "mean") and abs(value) > (1 + (self.threshold or 0)) * usual


class Rules:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules, self._usual = rules, dict[tuple[str, str], float]()

    def message(self, tag: str, step: int, values: Mapping[str, float]) -> str:
        """Empty if no rule fires. Every value goes into its history."""
        found = ""
        for op, value in values.items():
            usual = self._usual.get((tag, op), abs(value))
            if rule := next((r for r in self._rules if r.fires(op, value, usual)), None):
                found = f"{rule.name}: the {op} of {tag} is {value} at step {step}, after {usual}."
            if math.isfinite(value):  # one NaN would silence the rule for good
                self._usual[tag, op] = _MEMORY * usual + (1 - _MEMORY) * abs(value)
        return found


def append_events(path: Path, events: Iterable[Event]) -> None:
    """In place of the closing brace, so that a step costs the same however long the file is."""
    named = {f"{e['tag_name']}_step_{e['step']}_call_{e['call_id']}": e for e in events}
    text = json.dumps(named, indent=1).encode()
    with open(path, "r+b", 0, opener=lambda name, how: own_file(name, how | os.O_CREAT)) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - len(_END), 0))
        goes_on = size > 2 * len(_END) and file.read() == _END
        start, text = (size - len(_END), b"," + text[1:]) if goes_on else (0, text)
        file.seek(start)
        if file.write(text) < len(text):
            file.seek(start)
            file.truncate(start + file.write(_END * goes_on))  # the earlier events stay readable
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.truncate()
