"""Tries one path to a device's fingerprints on awkward tensors, against the host's results."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainprobe.capture.device import fused_launch
from trainprobe.capture.device.cuda_scans import CUDA, CudaScans
from trainprobe.capture.device.fingerprint import TRITON, DeviceFingerprints
from trainprobe.capture.native import build
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.numerics import probes
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.probes import Probe
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.dtypes import numpy_dtype

# Every other dtype needs the operators that this one needs, so a path that fails it is given up.
FIRST_DTYPE = "float32"

Shard = tuple[torch.Tensor, int, tuple[int, ...] | None]


def check(path: str, device: torch.device, dtype: str, large: int = 0) -> None:
    """Raises WrongResultError, or what the device raises. `large` is a number of elements.

    A fault of the device may end the process.
    """
    tried = list(cases(dtype, large))
    results = fingerprints(path, [shard_of(case, device) for case in tried])
    for case, got in zip(tried, results, strict=True):
        want = fingerprint_array(case.array, case.offset, case.global_shape)
        if field := probes.disagreement(decode(got), decode(want)):
            raise fused_launch.WrongResultError(f"its {field} is wrong for {case.name} of {dtype}")


def cases(dtype: str, large: int = 0) -> Iterator[Probe]:
    element: Any = numpy_dtype(dtype)
    yield from probes.probes(element)
    values = probes.ordinary(element, 2400)
    # These two are of one size, so they are scanned as a batch.
    yield Probe("attention heads", values, (2, 3, 5, 64), (960, 64, 192, 1))
    yield Probe("a transpose", values, (30, 64), (1, 30))
    yield Probe("no dimensions", values, (), ())
    if dtype == FIRST_DTYPE:
        yield Probe("no elements", values, (0, 3), (3, 1))
        yield Probe("an expansion", values, (9, 100), (0, 1))
        if large:  # devices choose other kernels for long reductions
            yield Probe("a large tensor", probes.ordinary(element, large), (large,), (1,))


def shard_of(case: Probe, device: torch.device) -> Shard:
    dtype = getattr(torch, case.memory.dtype.name)
    memory = torch.from_numpy(case.memory.view(np.uint8)).view(dtype).to(device)
    return memory.as_strided(case.shape, case.strides), case.offset, case.global_shape


def fingerprints(path: str, shards: list[Shard]) -> list[bytes]:
    if path == CUDA:
        return _with_cuda_kernel(shards)
    pending = DeviceFingerprints(fused=path == TRITON)
    require_kernel(path, device := shards[0][0].device)
    for key, shard in enumerate(shards):
        pending.add(key, *shard)
        require_kernel(path, device)
    results = pending.collect()
    require_kernel(path, device)
    return [fingerprint for _, fingerprint in results]


def _with_cuda_kernel(shards: list[Shard]) -> list[bytes]:
    scans, found = CudaScans(build.loaded()), {}
    for key, (tensor, offset, global_shape) in enumerate(shards):
        route = scans.route(tensor, offset, global_shape)
        if route is None:  # it has no elements or too many dimensions, and goes another way
            found[key] = fingerprint_host(tensor.cpu(), offset, global_shape)
        elif not scans.lanes.add(key, tensor, route):
            break
    found |= scans.collect()
    if len(found) < len(shards):
        raise scans.failure or MemoryError("the device is out of memory")
    return [found[key] for key in range(len(shards))]


def require_kernel(path: str, device: torch.device) -> None:
    """The operators take over from a kernel that fails. Their results must not pass for its own."""
    launcher = fused_launch.launcher_for(device) if path == TRITON else None
    if launcher and launcher.failure:
        raise type(launcher.failure)(*launcher.failure.args)
