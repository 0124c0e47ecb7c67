"""Lets a training's fingerprints take only the paths that have proved right on their device."""

import time
from collections.abc import Sequence

import torch

from trainprobe.capture.device import cuda_scans, fingerprint, fused_launch, trials
from trainprobe.capture.device.cache import ResultCache
from trainprobe.capture.device.child import Request, Result, Status, failure, run_trials
from trainprobe.capture.device.cuda_scans import CUDA
from trainprobe.capture.device.fingerprint import OPERATORS, TRITON, DeviceFingerprints
from trainprobe.capture.device.identity import Backend, backend_of, identity
from trainprobe.capture.device.trials import FIRST_DTYPE
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import dtype_name
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.errors import warn

# Tried together at first use: a later child might find the device's memory taken by the training.
_COMMON_DTYPES = (FIRST_DTYPE, "int64", "bool", "float16", "int32", "uint8", "bfloat16")
# A fork's trials are repeated for each recording, so its large tensor is kept quick to scan.
_LARGE_IN_A_FORK = 1 << 18
_NO_MORE_CHILDREN = (Status.HUNG, Status.INTERRUPTED, Status.UNOPENED)


def proven_fingerprints() -> DeviceFingerprints:
    """The only kind that may run inside a training."""
    return DeviceFingerprints(guard=Proofs())


def prove(
    path: str, device: torch.device, dtypes: Sequence[str], job_start: float | None
) -> dict[str, Result]:
    """Has a result for the first dtype, at least. Without `job_start`, stored ones are ignored."""
    backend = backend_of(device, path)
    if backend.is_in_python:  # the script decides what it does, so no result holds for another
        return run_trials(_request(path, device, dtypes, backend))
    cache = ResultCache(identity(device, path, backend))
    if job_start is not None and dtypes[0] in (known := cache.read(job_start)):
        return known
    with cache.locked():
        known = {} if job_start is None else cache.read(job_start)
        if dtypes[0] not in known:
            unknown = [dtype for dtype in dtypes if dtype not in known]
            results = run_trials(_request(path, device, unknown, backend))
            cache.add(results)
            known |= results
    return known


def _request(path: str, device: torch.device, dtypes: Sequence[str], backend: Backend) -> Request:
    large = _LARGE_IN_A_FORK if backend.is_in_python else fingerprint.CHUNK
    large *= device.type != "cpu"  # Triton's interpreter would take hours
    return Request(path, str(device), tuple(dict.fromkeys(dtypes)), large, backend)


class Proofs:
    """Those of one recording, monitor or dump."""

    def __init__(self) -> None:
        self._start = time.time()
        self._allowed: dict[tuple[str, torch.device, torch.dtype], bool] = {}
        self._results: dict[tuple[str, torch.device], dict[str, Result]] = {}
        self._without_children: set[tuple[str, torch.device]] = set()
        self._given_up: set[torch.device] = set()

    def allows(self, path: str, device: torch.device, dtype: torch.dtype) -> bool:
        if path == OPERATORS and (device.type == "cpu" or device in self._given_up):
            return device not in self._given_up
        key = path, device, dtype
        if key not in self._allowed:
            with private.unobserved():
                self._allowed[key] = self._decide(path, device, dtype_name(dtype))
        return self._allowed[key]

    def failed(self, device: torch.device, error: Exception) -> None:
        # Memory may be free again for the next tensor.
        if not isinstance(error, torch.OutOfMemoryError) and device not in self._given_up:
            self._given_up.add(device)
            _warn(OPERATORS, device.type, failure(error))

    def _decide(self, path: str, device: torch.device, dtype: str) -> bool:
        if numpy_dtype(dtype) is None:
            return False
        if dtype != FIRST_DTYPE and not self.allows(path, device, getattr(torch, FIRST_DTYPE)):
            return False
        try:
            result = self._from_child(path, device, dtype)
            if result is None:
                return False
            # The child had neither this process's settings nor, perhaps, the same card. The
            # Triton kernel has such a check of its own, and a fork needs none.
            is_checked = path == TRITON or backend_of(device, path).is_in_python
            if result.status is Status.PASSED and not is_checked:
                trials.check(path, device, dtype)
        except Exception as error:
            result = failure(error)
        if result.status is not Status.PASSED:
            _warn(
                path, device.type if dtype == FIRST_DTYPE else f"{device.type} for {dtype}", result
            )
        return result.status is Status.PASSED

    def _from_child(self, path: str, device: torch.device, dtype: str) -> Result | None:
        """None if it has not been tried, and the user has been told why."""
        known = self._results.setdefault((path, device), {})
        if dtype not in known and (path, device) not in self._without_children:
            others = () if device.type == "cpu" else _COMMON_DTYPES
            wanted = [dtype, *(each for each in others if each not in known)]
            known |= prove(path, device, wanted, self._start)
        result = known.get(dtype)
        if result is not None and result.status in _NO_MORE_CHILDREN:
            self._without_children.add((path, device))
            if result.status is Status.UNOPENED and path != OPERATORS:
                self._without_children |= {(TRITON, device), (OPERATORS, device)}
        return result


def _warn(path: str, where: str, result: Result) -> None:
    if result.status is Status.UNOPENED:
        warn(
            f"fingerprints could not be tried on {where} in a child process ({result.cause}). "
            "Tensors are copied to the host instead, which is slower. If the device takes only one "
            "process, run `trainprobe selftest` once while it is free: the result is kept."
        )
    elif path == CUDA:
        warn(cuda_scans.not_used(where, result.cause))
    elif path == TRITON:
        warn(fused_launch.not_used(where, result.cause))
    else:
        warn(
            f"plain operators do not take fingerprints on {where} ({result.cause}). "
            "Tensors are copied to the host instead, which is slower."
        )
