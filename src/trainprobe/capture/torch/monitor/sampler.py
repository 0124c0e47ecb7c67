"""Takes the fingerprints and metrics of one monitor, and keeps its errors from the training."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch

from trainprobe.capture.device.proofs import proven_fingerprints
from trainprobe.capture.monitor.sampling import UNDERFLOWING, BaseSampler, Metric
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.capture.torch import distributed
from trainprobe.capture.torch.monitor import health
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.capture.torch_base.unwrapping import dtype_name, has_data, unwrap
from trainprobe.schema.history import Key, Series

_SHARD = "trainprobe_shard"


class Sampler(BaseSampler):
    def __init__(self, metrics: Mapping[str, Metric], fail: Callable[[Exception], None]) -> None:
        super().__init__(metrics, fail)
        self.observer: Callable[[Key, torch.Tensor], None] | None = None  # sees each tensor
        self._on_device = proven_fingerprints()

    def guarded(self, action: Callable[..., object], *args: Any) -> None:
        if not self.measures or torch.compiler.is_compiling():
            return
        with self._lock:
            try:
                with private.unobserved():
                    action(*args)
            except Exception as error:
                pass_on_if_from_handler(error)
                self._fail(error)

    def tensor(self, key: Key, given: torch.Tensor) -> torch.Tensor | None:
        """Returns what was measured: of a distributed tensor, this rank's part."""
        if (tensor := self.statistics(key, given)) is None:
            return None
        if self.observer is not None:
            self.observer(key, tensor)
        if not (tensor.is_floating_point() and tensor.layout is torch.strided):
            return None
        if "underflow" in self.measures and key.kind in UNDERFLOWING:
            self.numbers(key, health.underflow, tensor)
        self._take_metrics(key, lambda metric: _apply(metric, tensor))
        return tensor

    def statistics(self, key: Key, given: torch.Tensor) -> torch.Tensor | None:
        if (tensor := local_part(given)) is not None:
            described = tuple(tensor.shape), dtype_name(tensor.dtype), is_shard(given)
            self._fingerprint(self.readings.open(key, tensor.numel(), *described), tensor)
        return tensor

    def declare(self, key: Key, like: torch.Tensor) -> None:
        """Gives the series its place among the others, and no row."""
        if (tensor := local_part(like)) is not None:
            described = tuple(tensor.shape), dtype_name(tensor.dtype), is_shard(like)
            self.readings.declare(Series(key, *described))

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
            super().number(key, value)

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


def _apply(metric: Metric, tensor: torch.Tensor) -> Any:
    with torch.random.fork_rng(devices=()):
        return metric(tensor.detach().clone())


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
    if not distributed.is_distributed(tensor):
        return hasattr(tensor, _SHARD)
    return not all(p.is_replicate() for p in tensor.placements)


def as_shard(tensor: Any) -> Any:
    """Another view of a tensor that a trainer has cut out of a weight."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    setattr(view := tensor.detach(), _SHARD, True)
    return view
