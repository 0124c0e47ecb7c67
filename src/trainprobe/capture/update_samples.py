"""Keeps a few raw elements of each weight, its gradient and its state around an update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.capture.module_tree import Member
from trainprobe.capture.observer import Observer
from trainprobe.schema.records import GRADIENT, NONE, STATE, WEIGHT, Sample, Update

StateOf = Callable[[Any], Mapping[str, Any]]


class UpdateSampler(ABC):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._open: list[tuple[Update, Any]] = []  # each with its weight
        self._ended: list[Update] = []

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def begin(self, members: Iterable[tuple[Member, Any]], state_of: StateOf) -> None:
        """Each member comes with its gradient, or None."""
        start, self._open = self._observer.journal.call_count, []
        for (entry, name, weight), gradient in members:
            tensors = {WEIGHT: weight} | ({} if gradient is None else {GRADIENT: gradient})
            before = self._samples(tensors, state_of(weight))
            self._open.append((Update(entry.index if entry else NONE, name, start, before), weight))
        self._copy_out()

    def end(self, state_of: StateOf) -> None:
        for update, weight in self._open:
            update.end = self._observer.journal.call_count
            update.after = self._samples({WEIGHT: weight}, state_of(weight))
            self._ended.append(update)
        self._open = []
        self._copy_out()

    def finish_step(self) -> None:
        self._fetch()
        self._observer.journal.add_updates(self._ended)
        self._open, self._ended = [], []

    @abstractmethod
    def _sample(self, tensor: Any) -> Sample | None:
        """Its elements may be left for `_fetch` to fill in."""

    def _copy_out(self) -> None:  # noqa: B027
        """The training is about to write to the tensors again."""

    def _fetch(self) -> None:  # noqa: B027
        pass

    def _samples(self, tensors: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Sample]:
        leaves = self._observer.leaves(STATE, state)
        found = {
            name: Sample(NONE, "float64", 1, encoded(np.array([number])))
            for name, number in leaves.scalars.items()
            if type(number) in (int, float)
        }
        for name, tensor in (*tensors.items(), *zip(leaves.names, leaves.tensors, strict=True)):
            if sample := self._sample(tensor):
                found[name] = sample
        return found


def encoded(elements: NDArray[Any]) -> bytes:
    with np.errstate(over="ignore"):
        return elements.astype("<f4").tobytes()
