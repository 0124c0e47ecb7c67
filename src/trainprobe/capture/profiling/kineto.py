"""One trace of torch.profiler's."""

import errno
import gc
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from trainprobe.capture.disk import JobDisk
from trainprobe.capture.profiling import private
from trainprobe.capture.profiling.extras import read_extras
from trainprobe.capture.profiling.trace_file import copy_trace
from trainprobe.store.atomic import atomic_output

_DEVICES = "CUDA", "XPU", "MTIA", "HPU"
_EVENT_BYTES = 400


class KinetoTrace:
    """It warms up from when it is made."""

    def __init__(self, path: Path, disk: JobDisk) -> None:
        self._path, self._disk = path, disk
        self._mark, self._step, self._has_started = ExitStack(), 0, False
        self._gc_callbacks: list[Any] = []
        self._loop_s, self._traced_loop_s = _loop_seconds(), float("inf")
        self._profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *_devices_in_use()],
            record_shapes=True,
            profile_memory=True,
            with_stack=True,
            experimental_config=private.with_garbage_collections(),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is one cycle
            self._profiler.prepare_trace()

    def begin_step(self, step: int) -> None:
        self._start()
        self._mark.close()
        self._step = step
        self._mark.enter_context(record_function(f"ProfilerStep#{step}"))

    def stop(self) -> None:
        self._start()  # a warm-up has no other end
        self._mark.close()
        with ExitStack() as on_device:
            try:
                self._traced_loop_s = min(self._traced_loop_s, _loop_seconds())
                # The profiler waits only for the current device, and would make a context on it.
                for index in (used := _cuda_devices()):
                    torch.cuda.synchronize(index)
                if used and torch.cuda.current_device() not in used:
                    on_device.enter_context(torch.cuda.device(used[0]))
            finally:
                self._profiler.stop_trace()

    def save(self, plain_step_us: list[float], ends_in_step: bool) -> None:
        """With `ends_in_step`, the last mark is given a name that no reader takes for a step's."""
        path, extras = self._path, read_extras(self._profiler)
        summary: dict[str, Any] = {"plain_step_us": plain_step_us, "modules": extras.modules}
        summary["python_slowdown"] = round(
            self._traced_loop_s / min(self._loop_s, _loop_seconds()), 2
        )
        mark = f"ProfilerStep#{self._step}"
        renamed = {mark: f"Unfinished step {self._step}"} if ends_in_step else {}
        self._disk.measure_process()
        self._disk.take(2 * _EVENT_BYTES * extras.events)
        with (
            atomic_output(path) as scratch,
            tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder,
            scratch.open("wb") as target,
        ):
            exported = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(exported))
            self._profiler.profiler = None  # or its events would wait for a garbage collection
            if not exported.exists():
                raise OSError(errno.EIO, "the profiler could not write it")
            copy_trace(exported, target, path.name, summary, extras.lines, renamed)

    def leave_in_fork(self) -> None:
        """A DataLoader's worker would collect events for as long as it lives."""
        if self._has_started:
            private.silence_in_fork()
            gc.callbacks[:] = [each for each in gc.callbacks if each not in self._gc_callbacks]

    def _start(self) -> None:
        if not self._has_started:
            self._has_started, before = True, list(gc.callbacks)  # also if it fails half way
            self._profiler.start_trace()
            self._gc_callbacks = [each for each in gc.callbacks if each not in before]
            self._traced_loop_s = _loop_seconds()


def _loop_seconds() -> float:
    """Some versions of Python interpret at half their speed while calls are traced."""
    times = []
    for _ in range(10):
        start, total = time.perf_counter(), 0
        for number in range(2500):
            total += number * number % 7
        times.append(time.perf_counter() - start)
    return min(times)


def _devices_in_use() -> list[ProfilerActivity]:
    """Profiling another would initialize it."""
    supported = {each.name: each for each in torch.profiler.supported_activities()}
    return [
        supported[name]
        for name in _DEVICES
        if name in supported
        and getattr(getattr(torch, name.lower(), None), "is_initialized", bool)()
    ]


def _cuda_devices() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch.cuda.memory_reserved(index)]
