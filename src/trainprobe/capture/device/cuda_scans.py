"""Fingerprints that the native recorder launches itself, on NVIDIA GPUs."""

import functools
import os
from itertools import chain
from types import ModuleType
from typing import Any

import torch

from trainprobe.capture.device import cuda_driver, fused_layout
from trainprobe.capture.device.fused_launch import SCRATCH, KernelError
from trainprobe.capture.device.streams import current_stream, is_capturing, on_stream, to_host
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import dtype_name
from trainprobe.numerics.placement import place

CUDA, SWITCH = "cuda", "TRAINPROBE_CUDA_KERNEL"  # a path on a device, and how to turn it off


def is_tried(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.version.cuda) and os.environ.get(SWITCH) != "0"


def not_used(where: str, cause: str) -> str:
    return (
        f"the CUDA kernel is not used on {where} ({cause}). Fingerprints are launched from "
        f"Python, which is slower. Set {SWITCH}=0 to skip the attempt."
    )


class Kernel:
    """On one device. `native/cuda_lanes.h` calls these methods."""

    threads = fused_layout.THREADS

    def __init__(self, device: torch.device) -> None:
        self._device, self.addresses = device, cuda_driver.load_on(device)

    def stream_handle(self) -> int:
        return private.raw_cuda_stream(self._device.index)

    def stream(self) -> Any:
        return current_stream(self._device)

    def records(self, stream: Any, count: int = SCRATCH) -> torch.Tensor | None:
        """From that stream's pool: another's memory might still be in use there."""
        try:
            with private.unobserved(), on_stream(self._device, stream):
                shape = count, fused_layout.WIDTH
                return torch.empty(shape, dtype=torch.int64, device=self._device)
        except torch.OutOfMemoryError:
            return None


@functools.cache
def _loaded(library: ModuleType, device: torch.device) -> Any:
    return library.CudaKernel(Kernel(device))


@functools.lru_cache(20_000)
def _route(
    library: ModuleType,
    device: torch.device,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    global_shape: tuple[int, ...] | None,
) -> Any:
    plan = fused_layout.plan_for(dtype, shape, strides, place(shape, offset, global_shape))
    element = cuda_driver.ELEMENTS.index(dtype)
    return plan and library.CudaRoute(_loaded(library, device), plan, element)


class CudaScans:
    def __init__(self, library: ModuleType) -> None:
        self._library, self.lanes = library, library.CudaLanes()
        self.failure: KernelError | None = None  # after which `lanes` takes no more

    def __len__(self) -> int:
        return int(self.lanes.count)

    def route(self, tensor: torch.Tensor, offset: int, global_shape: tuple[int, ...] | None) -> Any:
        """What `lanes.add` needs for tensors like this one. None if it cannot walk them."""
        geometry = dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride()
        return _route(self._library, tensor.device, *geometry, offset, global_shape)

    def collect(self) -> list[tuple[int, bytes]]:
        """Waits for the devices. What cannot be read during a graph's capture is left out."""
        error, tables = self.lanes.finish()
        if error:
            self.failure = KernelError(f"a launch gave error {error}")
        found: list[tuple[int, bytes]] = []
        for device in {table.device for table, *_ in tables}:
            if is_capturing(device):
                continue
            own, streams, keys, plans = zip(
                *(t for t in tables if t[0].device == device), strict=True
            )
            for stream in set(streams) - {None, current_stream(device)}:
                current_stream(device).wait_stream(stream)
            fingerprints = fused_layout.read(to_host(torch.cat(own)), [*chain(*plans)])
            found += zip(chain(*keys), fingerprints, strict=True)
        return found
