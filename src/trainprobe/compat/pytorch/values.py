"""Describes PyTorch's tensors and other objects as dump.json does."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import distributed

from trainprobe.capture.device.proofs import proven_fingerprints
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.host_fingerprint import check_storage, fingerprint_host
from trainprobe.capture.torch_base.unwrapping import copy_to_host, dtype_name, has_data, unwrap
from trainprobe.compat import summaries
from trainprobe.compat.config import Config
from trainprobe.compat.dumping.values import BaseValues, Described, Entry


class Values(BaseValues):
    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        super().__init__(config, warn)
        self._on_devices = proven_fingerprints()
        self._waiting: dict[int, tuple[Described, str]] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def settle(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for key, fingerprint in self._on_devices.collect() if waiting else ():
            self._fill(*waiting[key], fingerprint)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def _own(self, value: Any, item: str, entry: Entry) -> Described | None:
        if isinstance(value, torch.Size):
            return {"type": "torch.Size", "value": [self._bound(length) for length in value]}
        if isinstance(value, torch.memory_format):
            return {"type": "torch.memory_format", "format": str(value).removeprefix("torch.")}
        if distributed.is_available():
            if isinstance(value, distributed.P2POp):
                return self._p2p_operation(value, item, entry)
            if isinstance(value, distributed.ProcessGroup):
                return _group(value)
            if isinstance(value, distributed.ReduceOp):
                reduction = getattr(value, "op", value)
                return {"type": "torch.distributed.ReduceOp", "value": str(reduction)}
        return {} if isinstance(value, torch.dtype | torch.device) else None

    def _bound(self, value: Any) -> int | None:
        is_number = type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta
        return int(value) if is_number else super()._bound(value)

    def keywords(self, kwargs: Mapping[str, Any], item: str, entry: Entry) -> Described:
        """A dtype or a device is named only here. By position it shows as `{}`."""
        described = {}
        for name, value in kwargs.items():
            if isinstance(value, torch.dtype):
                described[name] = {"type": "torch.dtype", "value": str(value)}
            elif isinstance(value, torch.device):
                described[name] = {"type": "torch.device", "value": f"{value.type}:{value.index}"}
            elif name == "device" and isinstance(value, str):
                described[name] = {"type": "torch.device", "value": value}
            else:
                described[name] = self.describe(value, f"{item}.{name}", entry)
        return described

    def _p2p_operation(self, operation: Any, item: str, entry: Entry) -> Described:
        return {
            "class_type": "torch.distributed.P2POp",
            "tensor": self.describe(operation.tensor, f"{item}.tensor", entry),
            "op": operation.op.__name__,
            "peer": operation.peer,
            "tag": operation.tag,
            "group_id": operation.group and _group(operation.group)["group_id"],
        }

    def _tensor(self, given: torch.Tensor, item: str, entry: Entry) -> Described:
        tensor, form = unwrap(given)
        is_readable = has_data(form) and _can_read(tensor)
        if is_readable and tensor.layout is torch.strided:
            tensor = self._sliced(tensor.detach())
        mode = self._config.summary_mode
        described: Described = {"type": "torch.Tensor", "dtype": str(tensor.dtype)}
        described["shape"] = list(tensor.shape)
        described.update(dict.fromkeys(() if mode == "xor" else summaries.STATISTICS))
        described["requires_grad"] = given.requires_grad
        if mode != "statistics":
            described["md5"] = None
        if form == "DTensor":
            spread: Any = given
            described["device_mesh"] = spread.device_mesh.mesh.tolist()
            described["placements"] = [repr(placement) for placement in spread.placements]
        try:
            if is_readable:
                self._read(tensor, described, item, entry)
        except (RuntimeError, ValueError) as error:  # one odd tensor is no reason to stop
            cause = str(error).partition("\n")[0][:160]
            self._warn(f"a tensor of {tensor.dtype} cannot be read, so it has no values: {cause}")
        return described

    def _read(self, tensor: torch.Tensor, described: Described, item: str, entry: Entry) -> None:
        mode = self._config.summary_mode
        if mode != "xor" and tensor.numel():
            self._measure(tensor, described)
        if mode != "statistics":
            checksum = summaries.crc32 if mode == "md5" else summaries.xor
            described["md5"] = checksum(copy_to_host(tensor))
        if entry.saves and entry.saves(item, described):
            entry.tensors.append((item, described, self._copy(tensor)))

    def _sliced(self, tensor: torch.Tensor) -> torch.Tensor:
        for cut in self._cuts(tuple(tensor.shape)):
            tensor = tensor.narrow(*cut)
        return tensor

    def _measure(self, tensor: torch.Tensor, described: Described) -> None:
        tensor = tensor.abs() if tensor.is_complex() else tensor
        dtype = "float32" if tensor.is_quantized else dtype_name(tensor.dtype)
        if tensor.is_cpu:
            self._fill(described, dtype, fingerprint_host(tensor))
        else:
            self._on_devices.add(len(self._waiting), tensor)
            self._waiting[len(self._waiting)] = described, dtype

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """It stays on its device where the host is not to wait, or may never need it."""
        if tensor.layout is not torch.strided or tensor.is_quantized:
            return tensor.detach().clone()
        stays = self._config.async_dump or self._config.task == "overflow_check"
        device = tensor.device if stays else "cpu"
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)


def _can_read(tensor: torch.Tensor) -> bool:
    """FSDP frees the storage of parameters that it has sharded."""
    if tensor.is_cpu and private.is_wrapper(tensor):  # whatever holds its data was not found
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    try:
        if tensor.layout is torch.strided:
            check_storage(tensor)
    except (ValueError, RuntimeError):
        return False
    return True


def _group(group: Any) -> Described:
    try:
        ranks = distributed.get_process_group_ranks(group)
    except (KeyError, ValueError):  # made outside torch.distributed's own tables
        ranks = []
    # The same on every member, as the reader that matches ranks' calls needs it.
    identity = summaries.crc32(np.array(ranks, np.int64))
    return {"type": "torch.ProcessGroup", "group_ranks": ranks, "group_id": identity}
