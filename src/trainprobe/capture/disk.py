"""Tells the disk's reserve how large the training's checkpoints are."""

import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from trainprobe.capture.frameworks import Framework
from trainprobe.capture.options import Spans, parse_size
from trainprobe.capture.signals import own_errors_suppressed
from trainprobe.store.space import Checkpoint, NoRoomError, Space

RESERVE = "TRAINPROBE_DISK_RESERVE"
REMEDY = (
    f"Choose fewer steps or a larger disk, or set {RESERVE} to the room that the training needs"
)
# A monitor's row as text or as TensorBoard's events: a name and a dozen numbers.
ROW_BYTES = 300
# Until an optimizer has stepped, it is taken for Adam, with two moments in float32.
_STATE_BYTES = 8


class Held(NamedTuple):
    """One rank's part of a tensor."""

    tensor: object
    elements: int
    itemsize: int
    is_trained: bool


def given_reserve() -> int | None:
    text = os.environ.get(RESERVE)
    return parse_size(RESERVE, text) if text else None


def stop_reason(error: Exception) -> str:
    """For a monitor's warning."""
    return f"{error!r}. {REMEDY}" if isinstance(error, NoRoomError) else ascii(error)


class JobDisk(Space):
    def __init__(
        self, folder: Path, framework: Framework, world_size: int, ranks: Spans, steps: Spans
    ) -> None:
        writers = max(sum(rank in ranks for rank in range(world_size)), 1)
        super().__init__(folder, world_size, writers, steps.has_end, given_reserve())
        self._framework = framework
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._calls, self._has_state = 0, False

    @classmethod
    def of_this_process(
        cls, folder: Path, framework: Framework, ranks: Spans, steps: Spans
    ) -> "JobDisk":
        return cls(folder, framework, framework.backend().rank_and_world_size()[1], ranks, steps)

    def measure(self, models: Callable[[], Iterable[Any]], optimizers: Iterable[Any] = ()) -> None:
        """Call it often. It measures ever more rarely, and anew after each new optimizer."""
        with own_errors_suppressed():  # an odd model leaves the estimate as it was
            for optimizer in optimizers:
                if id(optimizer) in self._optimizers:
                    self._has_state = True
                else:
                    self._optimizers[id(optimizer)], self._calls = optimizer, 0
            self._calls += 1
            if self._calls < 3 or (self._calls >= 16 and self._calls.bit_count() == 1):
                self._measure(models())

    def measure_process(self) -> None:
        """For a dump, which is given no optimizer, and perhaps no model."""
        self._calls += 1
        if self._calls.bit_count() == 1:
            with own_errors_suppressed():
                models, optimizers = self._framework.backend().living()
                self._optimizers.update({id(each): each for each in optimizers})
                self._has_state = self._calls > 1
                self._measure(models)

    def _measure(self, models: Iterable[Any]) -> None:
        own, of_optimizers = self._framework.backend().checkpoint_tensors(
            models, list(self._optimizers.values())
        )
        weights = {id(each.tensor): each for each in own}
        state = {id(each.tensor): each for each in of_optimizers if id(each.tensor) not in weights}
        trained = sum(each.elements for each in weights.values() if each.is_trained)
        expected = 0 if self._has_state else trained * _STATE_BYTES
        self.checkpoint = Checkpoint(_bytes(weights.values()), _bytes(state.values()), expected)


def _bytes(tensors: Iterable[Held]) -> int:
    return sum(each.elements * each.itemsize for each in tensors)
