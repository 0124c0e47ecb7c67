"""Takes the fingerprints and metrics of one monitor, and keeps its errors from the training."""

import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch

from trainprobe.capture.monitoring.plan import Plan
from trainprobe.capture.monitoring.readings import Readings
from trainprobe.capture.selection import PatternSet, enclosing_paths
from trainprobe.capture.torch import distributed, private
from trainprobe.capture.torch.device_fingerprint import DeviceFingerprints
from trainprobe.capture.torch.host_fingerprint import fingerprint_host
from trainprobe.capture.torch.monitor import health
from trainprobe.capture.torch.unwrapping import dtype_name, has_data, unwrap
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema import history
from trainprobe.schema.errors import warn
from trainprobe.schema.history import Key

Metric = Callable[[torch.Tensor], Any]
_UNDERFLOWING = (history.ACTIVATION, history.ACTIVATION_GRADIENT, history.GRADIENT)


class Sampler:
    def __init__(self, metrics: Mapping[str, Metric], fail: Callable[[Exception], None]) -> None:
        self.readings, self._metrics, self._fail = Readings(), dict(metrics), fail
        self.measures: frozenset[str] = frozenset()  # those of the present step
        self.targets = PatternSet("targets", ())
        self.observer: Callable[[Key, torch.Tensor], None] | None = None  # sees each tensor
        self._plan, self._wanted = Plan(), dict[str, bool]()
        self._on_device = DeviceFingerprints()
        self._lock = threading.RLock()  # backward runs on a thread for each device

    def follow(self, plan: Plan, is_live: bool) -> None:
        if plan.targets != self._plan.targets:
            self.targets, self._wanted = PatternSet("targets", plan.targets), {}
        if plan != self._plan:
            self.readings.forget_weights()
        self._plan, self.measures = plan, plan.measures if is_live else frozenset()

    def wants(self, name: str) -> bool:
        """A target takes in all that is inside it."""
        if name not in self._wanted:
            self._wanted[name] = not self.targets or self.targets.matches(enclosing_paths(name))
        return self._wanted[name]

    def guarded(self, action: Callable[..., object], *args: Any) -> None:
        if not self.measures or torch.compiler.is_compiling():
            return
        with self._lock:
            try:
                with private.unobserved():
                    action(*args)
            except Exception as error:
                self._fail(error)

    def tensor(self, key: Key, given: torch.Tensor) -> torch.Tensor | None:
        """Returns what was measured: of a distributed tensor, this rank's part."""
        tensor = local_part(given)
        if tensor is None:
            return None
        described = tuple(tensor.shape), dtype_name(tensor.dtype), is_shard(given)
        self._fingerprint(self.readings.open(key, tensor.numel(), *described), tensor)
        if self.observer is not None:
            self.observer(key, tensor)
        if not (tensor.is_floating_point() and tensor.layout is torch.strided):
            return None
        if "underflow" in self.measures and key.kind in _UNDERFLOWING:
            self.numbers(key, health.underflow, tensor)
        for name, metric in list(self._metrics.items()):
            try:
                with torch.random.fork_rng(devices=()):
                    self.number(key._replace(metric=name), metric(tensor.detach().clone()))
            except Exception as error:
                del self._metrics[name]
                warn(f"the metric {name} raised {error!r} on {key.name}, and is switched off")
        return tensor

    def missing(self, key: Key, like: torch.Tensor) -> None:
        if (tensor := local_part(like)) is not None:
            described = tuple(tensor.shape), dtype_name(tensor.dtype), is_shard(like)
            self.readings.open(key, tensor.numel(), *described)

    def number(self, key: Key, value: Any) -> None:
        """A tensor stays on its device until the step ends."""
        if isinstance(value, torch.Tensor):
            if (value := local_part(value)) is not None:
                self._fingerprint(self.readings.open(key, value.numel()), value)
        else:
            fingerprint = fingerprint_array(np.array(float(value)))
            self.readings.put(self.readings.open(key, 1), fingerprint)

    def numbers(self, key: Key, measure: Callable[..., Mapping[str, Any]], *args: Any) -> None:
        device = args[0].device.type
        is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_cast else nullcontext():
            for name, value in measure(*args).items():
                self.number(key._replace(metric=name), value)

    def collect(self) -> None:
        for column, fingerprint in self._on_device.collect():
            self.readings.put(column, fingerprint)

    def _fingerprint(self, column: int, tensor: torch.Tensor) -> None:
        if tensor.is_cpu:
            self.readings.put(column, fingerprint_host(tensor))
        else:
            self._on_device.add(column, tensor)


def local_part(given: torch.Tensor) -> torch.Tensor | None:
    """None where there are no values to read, or not yet."""
    if distributed.unfinished_wrapper(given) is not None:
        return None
    tensor, form = unwrap(given)
    if not (has_data(form) and tensor.numel()):
        return None
    with suppress(RuntimeError, NotImplementedError):  # sparse tensors have no storage
        if not tensor.untyped_storage().nbytes():  # sharding frees it
            return None
    return tensor


def is_shard(tensor: Any) -> bool:
    return distributed.is_distributed(tensor) and not all(
        p.is_replicate() for p in tensor.placements
    )
