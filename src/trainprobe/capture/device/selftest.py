"""Checks each way to take fingerprints on a device against a reference, and times it."""

import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from trainprobe.capture.device import cuda_scans, fused_launch, trials
from trainprobe.capture.device.child import Result, Status
from trainprobe.capture.device.cuda_driver import ELEMENTS
from trainprobe.capture.device.cuda_scans import CUDA, CudaScans
from trainprobe.capture.device.fingerprint import OPERATORS, TRITON, DeviceFingerprints
from trainprobe.capture.device.proofs import prove
from trainprobe.capture.device.streams import current_stream, on_stream
from trainprobe.capture.device.trials import FIRST_DTYPE, Shard
from trainprobe.capture.native import build
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.capture.torch_base.unwrapping import dtype_name
from trainprobe.numerics import plain_scan, probes, scan
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.placement import place
from trainprobe.schema.errors import TrainprobeError, TrainprobeWarning

LARGE_BYTES = 1 << 26
SMALL_ELEMENTS, SMALL_TENSORS = 4096, 500
DTYPES = (*scan.KINDS, "float8_e4m3fn", "float8_e5m2")
_ROUNDS, _STREAMS = 5, 3
_LARGE_IN_A_ROUND = 32  # on a device, where one would time little but the wait for its result

Way = Callable[[list[Shard]], list[bytes]]


@dataclass
class Speed:
    tensor: str
    gb_per_s: float
    sum_gb_per_s: float  # of torch.sum, on the same tensor


@dataclass
class Outcome:
    """Of one implementation."""

    name: str
    checked: int = 0
    wrong: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)
    small_tensor_us: float | None = None


def named_device(name: str | None) -> torch.device:
    """By default, the accelerator if there is one. The device is not opened."""
    if name is None:
        accelerator = torch.accelerator
        name = str(accelerator.current_accelerator()) if accelerator.is_available() else "cpu"
    with _refused_if_unusable(name):
        device = torch.device(name)
        if device.type == "cpu":
            return torch.device("cpu")
        count = getattr(torch, device.type).device_count()
        if (device.index or 0) >= count:
            raise fused_launch.KernelError(f"it finds {count} of that dtype")
    return torch.device(device.type, device.index or 0)


@contextmanager
def _refused_if_unusable(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TrainprobeError(
            f"PyTorch can't use the device {name!r} ({fused_launch.describe(error)}). "
            "Name another with --device."
        ) from None


def examine(device: torch.device, is_native: bool) -> list[Outcome]:
    """The implementation that a recording would use comes first."""
    outcomes, on_cpu = [], device.type == "cpu"
    paths = [TRITON, OPERATORS] if fused_launch.launcher_for(device) else [OPERATORS]
    paths = [CUDA] * (is_native and cuda_scans.is_tried(device)) + paths
    # Before this process opens the device: in exclusive mode, no child could afterwards.
    failures = {path: _failures_in_children(path, device) for path in paths}
    with _refused_if_unusable(str(device)):
        torch.zeros(1, device=device).cpu()
    if on_cpu:
        outcomes.append(_examine(scan.KERNEL, _on_host, device, True, {}))
        if scan.KERNELS == ("plain",):
            outcomes[0].unchecked.append("the C kernel was not built")
    for path in paths:
        way = partial(trials.fingerprints, path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TrainprobeWarning)
            # On the CPU, these are far too slow for large tensors, and are not used for them.
            outcomes.append(_examine(path, way, device, not on_cpu, failures[path]))
    return outcomes


def _failures_in_children(path: str, device: torch.device) -> dict[str, Result]:
    """By dtype. The results are stored for recordings, in place of earlier ones."""
    if path == OPERATORS and device.type == "cpu":
        return {}
    results: dict[str, Result] = {}
    while left := [dtype for dtype in _dtypes(path) if dtype not in results]:
        results |= prove(path, device, left, None)
        if results[FIRST_DTYPE].status is not Status.PASSED:
            break
    return {dtype: each for dtype, each in results.items() if each.status is not Status.PASSED}


def _dtypes(path: str) -> tuple[str, ...]:
    """FIRST_DTYPE comes first."""
    return ELEMENTS if path == CUDA else DTYPES


def _on_host(shards: list[Shard]) -> list[bytes]:
    return [fingerprint_host(*shard) for shard in shards]


def _examine(
    name: str, way: Way, device: torch.device, at_scale: bool, failures: dict[str, Result]
) -> Outcome:
    """What has failed in a child is not tried again here."""
    outcome = Outcome(name)
    for dtype, result in failures.items():
        is_wrong = result.status in (Status.WRONG, Status.CRASHED, Status.HUNG)
        text = result.cause if dtype == FIRST_DTYPE else f"{dtype}: {result.cause}"
        (outcome.wrong if is_wrong else outcome.unchecked).append(text)
    if FIRST_DTYPE in failures:
        return outcome

    def attempt(what: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            is_wrong = isinstance(error, fused_launch.WrongResultError)
            is_general = isinstance(error, fused_launch.KernelError)
            text = fused_launch.describe(error)
            text = text if is_general else f"{what}: {text}"
            if text not in (found := outcome.wrong if is_wrong else outcome.unchecked):
                found.append(text)

    for dtype in _dtypes(name):
        if dtype not in failures:
            attempt(dtype, partial(_check_probes, outcome, way, device, dtype))
    if way is not _on_host:
        attempt("streams and threads", partial(_check_streams, outcome, name, device))
    if at_scale:
        for label, tensor in _large_tensors():
            if dtype_name(tensor.dtype) not in failures:
                attempt(label, partial(_check_and_time, outcome, way, device, label, tensor))
        attempt("small tensors", partial(_time_small, outcome, way, device))
    if at_scale and name in (TRITON, CUDA):
        attempt("2**31 elements", partial(_check_huge, outcome, way, device))
    return outcome


def _check_probes(outcome: Outcome, way: Way, device: torch.device, dtype: str) -> None:
    cases = list(trials.cases(dtype))
    shards = [trials.shard_of(case, device) for case in cases]
    for case, got in zip(cases, way(shards), strict=True):
        placement = place(case.shape, case.offset, case.global_shape)
        _judge(
            outcome, f"{case.name} of {dtype}", got, plain_scan.scan_array(case.array, placement)
        )


def _check_streams(outcome: Outcome, path: str, device: torch.device) -> None:
    """As in backward: from other threads and streams, on memory that is written just before the
    fingerprint is taken and again just after."""
    values = torch.from_numpy(probes.ordinary(np.dtype(np.float32), SMALL_ELEMENTS))
    pending, has_streams = DeviceFingerprints(path == TRITON), current_stream(device) is not None
    if path == CUDA:
        pending.cuda = CudaScans(build.loaded())

    def work(key: int) -> None:
        with on_stream(device, getattr(torch, device.type).Stream(device) if has_streams else None):
            tensor = values.to(device, copy=True)
            busy = torch.ones((4096, 4096) if has_streams else (1, 1), device=device)
            busy @ busy  # the host runs ahead of this stream
            pending.add(key, tensor.mul_(2**key))
            tensor.zero_()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(_STREAMS)))
    results = dict(pending.collect())
    trials.require_kernel(path, device)
    for key in range(_STREAMS):
        _judge(outcome, "a tensor on another stream", results[key], _plainly(values * 2**key))


def _judge(outcome: Outcome, what: str, got: bytes, want: bytes) -> None:
    outcome.checked += 1
    if wrong := probes.disagreement(decode(got), decode(want)):
        outcome.wrong.append(f"its {wrong} is wrong for {what}")


def _large_tensors() -> Iterator[tuple[str, torch.Tensor]]:
    values = torch.randn(LARGE_BYTES // 4, generator=torch.Generator().manual_seed(0))
    yield "float32", values
    yield "bfloat16", values.bfloat16().repeat(2)
    yield "float32, transposed", values.view(-1, 4096).T


def _check_and_time(
    outcome: Outcome, way: Way, device: torch.device, label: str, values: torch.Tensor
) -> None:
    tensor = values.to(device)
    on_cpu = device.type == "cpu"
    # Two in turn, or a device would serve much of one from its cache.
    tensors = [tensor] if on_cpu else [tensor, tensor.clone()] * (_LARGE_IN_A_ROUND // 2)
    shards: list[Shard] = [(each, 0, None) for each in tensors]
    results = way(shards)
    want = _plainly(values) if on_cpu else fingerprint_host(values)
    _judge(outcome, f"large {label}", results[0], want)
    if len(set(results)) > 1:
        outcome.wrong.append(f"its result changes from one time to the next for large {label}")
    size = len(tensors) * tensor.nbytes / 1e9
    own = _seconds(partial(way, shards))
    summing = _seconds(lambda: torch.stack([each.sum() for each in tensors]).cpu())
    outcome.speeds.append(Speed(label, size / own, size / summing))


def _plainly(values: torch.Tensor) -> bytes:
    # An exact cast keeps the fingerprint.
    return plain_scan.scan_array(values.float().numpy(), place(values.shape, 0, None))


def _time_small(outcome: Outcome, way: Way, device: torch.device) -> None:
    values = torch.from_numpy(probes.ordinary(np.dtype(np.float32), SMALL_ELEMENTS))
    shards: list[Shard] = [(values.to(device), 0, None)] * SMALL_TENSORS
    outcome.small_tensor_us = _seconds(partial(way, shards)) / SMALL_TENSORS * 1e6


def _check_huge(outcome: Outcome, way: Way, device: torch.device) -> None:
    row = torch.from_numpy(probes.ordinary(np.dtype(np.float32), 2**20 + 1))
    (got,) = way([(row.to(device).expand(2**11 + 1, -1), 0, None)])
    _judge(outcome, "over 2**31 elements", got, fingerprint_host(row.expand(2**11 + 1, -1)))


def _seconds(work: Callable[[], object]) -> float:
    """The best of some rounds. The work ends with a copy to the host, so it is over on return."""
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
