"""Memory that another rank is still writing. The recorder never waits for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trainprobe.capture.memory import Memory

# Waiting holds on to the tensor. Results that nothing reads must not pile up.
_MOST_WAITING = 32


@dataclass(eq=False)
class Arrival:
    memory: Memory
    start: int
    end: int
    is_done: Callable[[], bool]
    then: list[Callable[[], None]] = field(default_factory=list)


class Arrivals:
    def __init__(self) -> None:
        self.waiting: dict[int, list[Arrival]] = {}  # by the memory's key

    def expect(self, arrival: Arrival) -> Arrival:
        if sum(map(len, self.waiting.values())) >= _MOST_WAITING:
            self.poll()
        self.waiting.setdefault(arrival.memory.key, []).append(arrival)
        return arrival

    def under_way(self, memory: Memory, start: int, end: int) -> Arrival | None:
        """For those who only look. What the backend reports as complete lands first."""
        for arrival in self._touching(memory, start, end):
            if not arrival.is_done():
                return arrival
            self._land(arrival)
        return None

    def land(self, memory: Memory, start: int, end: int) -> None:
        """The program uses these bytes, so it has waited for them, or should have."""
        for arrival in self._touching(memory, start, end):
            self._land(arrival)

    def poll(self) -> None:
        for arrival in [each for listed in self.waiting.values() for each in listed]:
            if arrival.is_done():
                self._land(arrival)

    def next_step(self) -> None:
        """Values are numbered by step. The memory stays out of bounds for a look."""
        for listed in self.waiting.values():
            for arrival in listed:
                arrival.then.clear()
        while len(self.waiting) > 32 * _MOST_WAITING:  # a backend that never says "done"
            del self.waiting[next(iter(self.waiting))]

    def _touching(self, memory: Memory, start: int, end: int) -> list[Arrival]:
        return [a for a in self.waiting.get(memory.key, ()) if a.start < end and start < a.end]

    def _land(self, arrival: Arrival) -> None:
        listed = self.waiting.get(arrival.memory.key, [])
        if arrival in listed:
            listed.remove(arrival)
            if not listed:
                del self.waiting[arrival.memory.key]
            for action in arrival.then:
                action()
