"""Keeps a few raw elements of each weight, its gradient and its state around an update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.capture.module_tree import Member
from trainprobe.capture.observer import Observer
from trainprobe.schema.records import GRADIENT, NONE, STATE, WEIGHT, Sample, Update

# What an optimizer keeps for each of some weights. Empty if it keeps nothing at all.
StateOf = Callable[[list[Any]], list[Mapping[str, Any]]]


class UpdateSampler(ABC):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._open: list[Update] = []
        self._weights: list[Any] = []  # of those
        self._ended: list[Update] = []

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def begin(self, members: Sequence[Member], gradients: list[Any], state_of: StateOf) -> None:
        """With a gradient, or None, for each member."""
        start, weights = self._observer.journal.call_count, [member[2] for member in members]
        samples = self._samples({WEIGHT: weights, GRADIENT: gradients}, state_of)
        self._weights = weights
        self._open = [
            Update(entry.index if entry else NONE, name, start, before)
            for (entry, name, _), before in zip(members, samples, strict=True)
        ]

    def end(self, state_of: StateOf) -> None:
        samples = self._samples({WEIGHT: self._weights}, state_of) if self._open else []
        end = self._observer.journal.call_count
        for update, after in zip(self._open, samples, strict=True):
            update.end, update.after = end, after
        self._ended += self._open
        self._open, self._weights = [], []

    def finish_step(self) -> None:
        self._fetch()
        self._observer.journal.add_updates(self._ended)
        self._open, self._weights, self._ended = [], [], []

    @abstractmethod
    def _sample(self, tensor: Any) -> Sample | None:
        """Its elements may be left for `_fetch` to fill in."""

    def _copy_out(self) -> None:  # noqa: B027
        """The training is about to write to the tensors again."""

    def _fetch(self) -> None:  # noqa: B027
        pass

    def _sample_each(self, tensors: list[Any]) -> list[Sample | None]:
        return [None if tensor is None else self._sample(tensor) for tensor in tensors]

    def _samples(self, columns: dict[str, list[Any]], state_of: StateOf) -> list[dict[str, Sample]]:
        """For each weight, those of its tensors in `columns` and of its state."""
        found: list[dict[str, Sample]] = [{} for _ in columns[WEIGHT]]
        for name, tensors in columns.items():
            for samples, sample in zip(found, self._sample_each(tensors), strict=True):
                if sample is not None:
                    samples[name] = sample
        for samples, state in zip(found, state_of(columns[WEIGHT]), strict=False):
            leaves = self._observer.leaves(STATE, state)
            for name, number in leaves.scalars.items():
                if type(number) in (int, float):
                    samples[name] = Sample(NONE, "float64", 1, encoded(np.array([number])))
            for name, sample in zip(leaves.names, self._sample_each(leaves.tensors), strict=True):
                if sample is not None:
                    samples[name] = sample
        self._copy_out()
        return found


def encoded(elements: NDArray[Any]) -> bytes:
    with np.errstate(over="ignore"):
        return elements.astype("<f4").tobytes()
