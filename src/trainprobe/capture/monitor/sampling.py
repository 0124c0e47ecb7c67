"""What a monitor's sampler does in every framework."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trainprobe.capture.monitor.plan import Plan
from trainprobe.capture.monitor.readings import Readings
from trainprobe.capture.selection import PatternSet, enclosing_paths
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema import history
from trainprobe.schema.errors import warn
from trainprobe.schema.history import Key

Metric = Callable[[Any], Any]
UNDERFLOWING = (history.ACTIVATION, history.ACTIVATION_GRADIENT, history.GRADIENT)
MOST_CALLS = 1024  # of one module in a step
MOST_TENSORS = 8  # of one call
_HALF, _FULL = 2.0**-8, 2.0**-24


class BaseSampler(ABC):
    def __init__(self, metrics: Mapping[str, Metric], fail: Callable[[Exception], None]) -> None:
        self.readings, self._metrics, self._fail = Readings(), dict(metrics), fail
        self.measures: frozenset[str] = frozenset()  # those of the present step
        self.targets = PatternSet("modules", ())
        self._plan, self._wanted = Plan(), dict[str, bool]()
        self._lock = threading.RLock()  # backward runs on a thread for each device

    @abstractmethod
    def guarded(self, action: Callable[..., Any], *args: Any) -> None:
        """Take a measure if the step has any, so that no error of ours reaches the training."""

    @abstractmethod
    def statistics(self, key: Key, given: Any) -> Any:
        """Only a tensor's own row, without metrics."""

    @abstractmethod
    def collect(self) -> None:
        """Wait for the fingerprints that devices still owe."""

    def setting(self, key: Key, value: Any) -> None:
        if isinstance(value, int | float):
            if math.isfinite(value):
                self.readings.put_number(key, float(value))
        elif getattr(value, "shape", None) in ((), (1,)):
            self.number(key, value)

    def follow(self, plan: Plan, is_live: bool) -> None:
        if plan.modules != self._plan.modules:
            self.targets, self._wanted = PatternSet("modules", plan.modules), {}
        if plan != self._plan:
            self.readings.forget_weights()
        self._plan, self.measures = plan, plan.measures if is_live else frozenset()

    def wants(self, name: str) -> bool:
        """A target takes in all that is inside it."""
        if name not in self._wanted:
            self._wanted[name] = not self.targets or self.targets.matches(enclosing_paths(name))
        return self._wanted[name]

    def number(self, key: Key, value: Any) -> None:
        fingerprint = fingerprint_array(np.array(float(value)))
        self.readings.put(self.readings.open(key, 1), fingerprint)

    def note_precision(self, extremes: list[float], is_reduced: bool) -> None:
        """Under mixed precision, gradients are fp32 but hold values of 16 bits."""
        values = np.array(extremes)
        values = values[np.isfinite(values) & (values != 0)]
        is_short = np.frexp(values)[0] * 2**11 % 1 == 0
        is_half = is_reduced or is_short.sum() >= len(values) / 4
        self.number(Key(history.VALUE, "", 0, history.ROUNDOFF), _HALF if is_half else _FULL)

    def _take_metrics(self, key: Key, apply: Callable[[Metric], Any]) -> None:
        for name, metric in list(self._metrics.items()):
            try:
                self.number(key._replace(metric=name), apply(metric))
            except Exception as error:
                pass_on_if_from_handler(error)
                del self._metrics[name]
                warn(f"the metric {name} raised {error!r} on {key.name}, and is switched off")
