"""Takes the fingerprints and metrics of one monitor, and keeps its errors from the training."""

from collections.abc import Callable, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from trainprobe.capture.mindspore.elements import copied
from trainprobe.capture.mindspore.private import unobserved
from trainprobe.capture.monitor import health
from trainprobe.capture.monitor.sampling import UNDERFLOWING, BaseSampler, Metric
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.history import Key


class Sampler(BaseSampler):
    is_busy = False  # a Cell that a user's metric calls is no part of the training
    observer: Callable[[Key, NDArray[Any]], None] | None = None  # sees each tensor

    def guarded(self, action: Callable[..., object], *args: Any) -> None:
        if self.measures:
            with self._lock:
                was_busy, self.is_busy = self.is_busy, True
                try:
                    with np.errstate(all="ignore"):
                        action(*args)
                except Exception as error:
                    self._fail(error)
                finally:
                    self.is_busy = was_busy

    def tensor(self, key: Key, given: Any) -> NDArray[Any] | None:
        """Returns the values of a floating tensor."""
        if (array := self.statistics(key, given)) is None:
            return None
        if self.observer is not None:
            self.observer(key, array)
        if is_discrete(array.dtype.name) or array.dtype.kind == "c":
            return None
        if "underflow" in self.measures and key.kind in UNDERFLOWING:
            self.numbers(key, health.underflow, array)
        self._take_metrics(key, lambda metric: _apply(metric, array))
        return array

    def statistics(self, key: Key, given: Any) -> NDArray[Any] | None:
        if (array := values_of(given)) is not None:
            column = self.readings.open(key, array.size, array.shape, array.dtype.name)
            self.readings.put(column, fingerprint_array(array))
        return array

    def collect(self) -> None:
        """All are taken on the host, at once."""

    def missing(self, key: Key, like: Any) -> None:
        self.readings.open(key, like.size, tuple(like.shape), str(like.dtype).lower())

    def number(self, key: Key, value: Any) -> None:
        if not isinstance(value, ms.Tensor):
            super().number(key, value)
        elif (array := values_of(value)) is not None:
            self.readings.put(self.readings.open(key, array.size), fingerprint_array(array))

    def numbers(
        self, key: Key, measure: Callable[..., Mapping[str, Any]], *arrays: NDArray[Any]
    ) -> None:
        for name, value in measure(*(x.astype(np.float32, copy=False) for x in arrays)).items():
            self.number(key._replace(metric=name), value)


def values_of(given: Any) -> NDArray[Any] | None:
    """None for what is empty, or no dense tensor."""
    if isinstance(given, ms.Tensor):
        given = copied(given)
    return given if isinstance(given, np.ndarray) and given.size else None


def _apply(metric: Metric, array: NDArray[Any]) -> Any:
    with unobserved():
        state = ms.get_rng_state()
        try:
            if array.dtype.name == "bfloat16":
                return metric(ms.Tensor(array.astype(np.float32)).astype(ms.bfloat16))
            return metric(ms.Tensor(array.copy()))
        finally:
            ms.set_rng_state(state)
