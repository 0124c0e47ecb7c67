"""Launches the fused kernel on a device, for each dtype that has proved right there."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from trainprobe.capture.device import fused_layout
from trainprobe.capture.device.fused_layout import WIDTH, Plan
from trainprobe.capture.device.streams import current_stream, on_stream, to_host
from trainprobe.numerics import probes
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.placement import place
from trainprobe.numerics.scan import KINDS, fingerprint_array
from trainprobe.schema.dtypes import numpy_dtype
from trainprobe.schema.errors import warn

SWITCH = "TRAINPROBE_TRITON"
# Records of scratch memory on each stream: 10 MB, enough for sixteen of the largest tensors.
SCRATCH = 1 << 14

# Triton's names for the backends that serve each type of device.
_BACKENDS = {"cuda": ("cuda", "hip"), "xpu": ("xpu",), "npu": ("npu", "ascend")}
_ROW_MAJOR_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW
_CHECKED_PROGRAMS = 18  # more than `gather` adds in one turn

_lock = threading.RLock()
_launchers: dict[torch.device, "Launcher | None"] = {}


class KernelError(Exception):
    """Why the kernel is not used."""


class WrongResultError(KernelError):
    """It ran, and failed its check."""


class _Variant(NamedTuple):
    table: int  # the address of the values of a one-byte dtype
    constants: tuple[Any, ...]


def launcher_for(device: torch.device) -> "Launcher | None":
    """None on a device that Triton is not tried on."""
    if device not in _launchers:
        _launchers.setdefault(device, Launcher(device) if _is_tried(device) else None)
    return _launchers[device]


def _is_tried(device: torch.device) -> bool:
    if os.environ.get(SWITCH) == "0":
        return False
    if device.type == "cpu":
        return os.environ.get("TRITON_INTERPRET") == "1"
    # PyTorch brings Triton along for CUDA, so there its absence is worth the warning.
    if device.type == "cuda":
        return True
    return device.type in _BACKENDS and bool(sys.modules.get("triton") or find_spec("triton"))


def covered_name(dtype: torch.dtype) -> str | None:
    """The name of a dtype that the kernel reads."""
    name = str(dtype).removeprefix("torch.")
    is_table = name.startswith("float8_") and numpy_dtype(name) is not None
    return name if name in KINDS or is_table else None


def is_in_blocks(tensor: torch.Tensor) -> bool:
    """An NPU may keep a tensor in a format of its own, which its strides do not describe."""
    return int(sys.modules["torch_npu"].get_npu_format(tensor)) not in _ROW_MAJOR_FORMATS


def describe(error: BaseException) -> str:
    # A compiler's message starts with source code, and ends with the cause.
    cause = (str(error).strip().splitlines() or [""])[-1][:300]
    return cause if isinstance(error, KernelError) else f"{type(error).__name__}: {cause}"


def not_used(where: str, cause: str) -> str:
    return (
        f"the Triton kernel is not used on {where} ({cause}). Fingerprints are taken with plain "
        f"operators, which is slower. Set {SWITCH}=0 to skip the attempt."
    )


class Launcher:
    """The kernel on one device. A failure, unless for lack of memory, ends its use there."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index
        self.failure: KernelError | None = None
        self._module: Any = getattr(torch, device.type, None)
        self.is_npu = device.type == "npu"
        self._kernels: Any = None
        self._driver: Any = None  # stays None under the interpreter
        self._compiled: dict[str, tuple[Any, int]] = {}
        self._variants: dict[str, _Variant] = {}
        self._tables: list[torch.Tensor] = []

    def variant(self, dtype: str) -> _Variant:
        """The first call for a dtype compiles and checks the kernel, and raises if that fails."""
        if dtype not in self._variants:
            with _lock:
                if dtype not in self._variants:
                    self._variants[dtype] = self._prepare(dtype)
        return self._variants[dtype]

    def give_up(self, error: Exception) -> None:
        with _lock:
            if self.failure:
                return
            # A new one, because the traceback would keep the training's tensors alive.
            kind = type(error) if isinstance(error, KernelError) else KernelError
            self.failure = kind(describe(error))
        warn(not_used(self.device.type, str(self.failure)))

    def selected(self) -> AbstractContextManager[Any]:
        """Triton compiles for the current device and launches there, wherever the tensor is."""
        return self._module.device(self._index) if self._is_elsewhere() else nullcontext()

    def _is_elsewhere(self) -> bool:
        return self._driver is not None and self._module.current_device() != self._index

    def stream_handle(self) -> int:
        return self._driver.get_current_stream(self._index) if self._driver else 0

    def launch(
        self, name: str, grid: tuple[int, ...], stream: int, arguments: Any, constants: Any = ()
    ) -> None:
        """`name` is a dtype to scan, or "gather". `stream` is the handle of the current one."""
        if self._is_elsewhere():
            with self.selected():
                return self.launch(name, grid, stream, arguments, constants)
        if known := self._compiled.get(name):
            compiled, count = known
            compiled[grid](*(arguments + constants)[:count], stream=stream)
            return
        kernel = self._kernels.gather if name == "gather" else self._kernels.scan
        with np.errstate(all="ignore"):  # the interpreter computes in NumPy
            compiled = kernel[grid](*arguments, *constants, **self._kernels.OPTIONS)
        if self._driver is not None:
            # Later launches skip Triton's search for it. Before 3.3 they took no constants.
            self._compiled[name] = compiled, len(compiled.src.signature)

    def _prepare(self, dtype: str) -> _Variant:
        if self._kernels is None:
            self._load()
        # On a stream of its own, the check waits for none of the training's work.
        stream = self._module.Stream(self.device) if self._driver else None
        with self.selected(), on_stream(self.device, stream), np.errstate(all="ignore"):
            size = getattr(torch, dtype).itemsize
            element = self._kernels.ELEMENTS["uint8" if size == 1 else dtype]
            table = self._table(dtype).data_ptr() if size == 1 else 0
            variant = _Variant(table, (element, size, fused_layout.THREADS))
            self._check(dtype, variant)
        return variant

    def _load(self) -> None:
        kernels = import_module("trainprobe.capture.device.fused_kernel")
        if (self.device.type == "cpu") != kernels.IS_INTERPRETED:
            raise KernelError("Triton's interpreter reads CPU tensors, and only it does")
        if not kernels.IS_INTERPRETED:
            self._driver = kernels.active_driver()
            backend = self._driver.get_current_target().backend
            if backend not in _BACKENDS[self.device.type]:
                raise KernelError(f"this Triton compiles for {backend}")
        self._kernels = kernels

    def _table(self, dtype: str) -> torch.Tensor:
        codes = torch.arange(256, dtype=torch.uint8, device="cpu")
        values = codes != 0 if dtype == "bool" else codes.view(getattr(torch, dtype))
        self._tables.append(values.float().to(self.device))
        return self._tables[-1]

    def _check(self, dtype: str, variant: _Variant) -> None:
        element: Any = numpy_dtype(dtype)
        cases = probes.probes(element)
        if not self._variants:
            values = probes.ordinary(element, _CHECKED_PROGRAMS * 8 * fused_layout.THREADS + 99)
            cases.append(probes.Probe("many programs", values, values.shape, (1,)))
        lane = Lane(self, len(cases) * fused_layout.BANDS * _CHECKED_PROGRAMS)
        memories = [torch.from_numpy(c.memory.view(np.uint8)).to(self.device) for c in cases]
        for case, memory in zip(cases, memories, strict=True):
            placement = place(case.shape, case.offset, case.global_shape)
            plan: Any = fused_layout.plan_for(dtype, case.shape, case.strides, placement)
            if plan.programs > 1:
                plan = plan._replace(programs=_CHECKED_PROGRAMS)
            # Only the first goes through Triton's search, so both ways to launch are checked.
            lane.scan(case, variant, plan, memory.data_ptr())
        table, scans = lane.gather()
        for case, got in read(scans, to_host(table)):
            want = fingerprint_array(case.array, case.offset, case.global_shape)
            if field := probes.disagreement(decode(got), decode(want)):
                raise WrongResultError(f"its {field} is wrong for {case.name} of {dtype}")


class Scan(Struct):
    owner: Any
    plan: Plan
    # What the lane holds after it.
    records: int
    results: int


class Lane:
    """The launches on the current stream, whose order lets them share one scratch memory."""

    def __init__(self, launcher: Launcher, capacity: int) -> None:
        self.launcher = launcher
        self.stream, self._handle = current_stream(launcher.device), launcher.stream_handle()
        self._scratch = self._records(capacity)
        self._address, self._capacity = self._scratch.data_ptr(), capacity
        # The only state, so that Ctrl-C at any point leaves each result with its owner.
        self.scans: list[Scan] = []

    def has_room(self, plan: Plan) -> bool:
        used = self.scans[-1].records if self.scans else 0
        return used + plan.programs * plan.bands <= self._capacity

    def scan(self, owner: Any, variant: _Variant, plan: Plan, data: int) -> None:
        last = self.scans[-1] if self.scans else None
        records, results = (last.records, last.results) if last else (0, 0)
        end = records + plan.programs * plan.bands
        if end > self._capacity:
            raise KernelError("its scratch memory is too small")
        arguments = data, variant.table, self._address, records, results, *plan.geometry
        grid = plan.programs, plan.bands, 1
        self.launcher.launch(plan.dtype, grid, self._handle, arguments, variant.constants)
        self.scans.append(Scan(owner, plan, end, results + plan.bands))

    def gather(self) -> tuple[torch.Tensor, list[Scan]]:
        """Frees the scratch memory. Returns a table on the device, and the scans that it is of."""
        # Memory from another stream's pool might still be in use there.
        with self.launcher.selected(), on_stream(self.launcher.device, self.stream):
            out = self._records(self.scans[-1].results)
            scans, self.scans = self.scans, []
            arguments = self._address, out.data_ptr()
            self.launcher.launch("gather", (len(out), 1, 1), self._handle, arguments)
        return out, scans

    def _records(self, count: int) -> torch.Tensor:
        return torch.empty((count, WIDTH), dtype=torch.int64, device=self.launcher.device)


def read(scans: list[Scan], words: NDArray[np.int64]) -> Iterator[tuple[Any, bytes]]:
    """Each owner with its fingerprint, from a copy of the table that `gather` gave."""
    fingerprints = fused_layout.read(words, [scan.plan for scan in scans])
    return zip((scan.owner for scan in scans), fingerprints, strict=True)
