"""Which weights, buffers and gradients a recording lists, and which of them it saves."""

from typing import Protocol

from trainprobe.capture.recording import Recording
from trainprobe.capture.selection import Choice
from trainprobe.schema.records import NONE, Call, Kind, Phase


class Holder(Protocol):
    """A module or Cell, as its framework's recorder knows it."""

    index: int
    path: str
    choice: Choice
    place: int


def full_name(entry: Holder | None, name: str) -> str:
    return f"{entry.path}.{name}" if entry and entry.path else name


def listing_call(kind: Kind, phase: Phase, entry: Holder | None, place: int) -> Call:
    if entry and kind != Kind.PARAMETER and entry.place != NONE:
        place = entry.place
    return Call(NONE, phase, entry.index if entry else NONE, NONE, place, ())


class StateSelection:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._started: set[tuple[int, str]] = set()  # weights whose first value is saved

    def wants(self, phase: Phase, entry: Holder | None) -> bool:
        recording = self._recording
        choice = entry.choice if entry else recording.selection.outside
        # What lies outside a chosen window would only show differences that cannot be placed.
        windowed = recording.options.scope or recording.options.tokens.spans
        inside = phase == Phase.PARAMETER or not windowed
        return inside and choice.recorded and phase in recording.options.phases

    def saves(self, phase: Phase, entry: Holder | None, name: str) -> bool:
        """Ask once for each listing: only a weight's first is the start."""
        saved = self._recording.selection.saves_parameter(full_name(entry, name))
        saved = saved or bool(entry and entry.choice.saved)
        if phase == Phase.PARAMETER and self._recording.options.save_start:
            identity = entry.index if entry else NONE, name
            saved |= identity not in self._started
            self._started.add(identity)
        return saved
