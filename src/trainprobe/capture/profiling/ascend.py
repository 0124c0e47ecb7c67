"""One capture of torch_npu's profiler, which writes and exports a folder of its own."""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainprobe.capture.patching import wrap
from trainprobe.capture.profiling.request import captures_in
from trainprobe.capture.script_hooks import after_import
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import remove

_PROFILER = "torch_npu.profiler"


def is_in_use() -> bool:
    """PyTorch imports torch_npu wherever it is installed."""
    return _PROFILER in sys.modules and bool(sys.modules["torch_npu"].npu.is_initialized())


def follow_profilers(before_made: Callable[[], None], undo: ExitStack) -> None:
    """A process has one output folder, which is set when a profiler or its handler is made."""

    def around(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before_made()
        return original(*args, **kwargs)

    def follow(module: Any) -> None:
        for owner, name in (module.profile, "__init__"), (module, "tensorboard_trace_handler"):
            undo.enter_context(wrap(owner, name, around))

    undo.enter_context(after_import(_PROFILER, follow))


class AscendTrace:
    """It warms up from when it is made."""

    def __init__(self, folder: Path, rank: int, steps: range, plain_step_us: list[float]) -> None:
        npu: Any = sys.modules[_PROFILER]
        self._folder, self._rank, self._has_begun = folder, rank, False
        self._earlier = set(captures_in(folder))
        warmup = min(steps.start, 1)
        self._step = steps.start - warmup
        self._profiler = npu.profile(
            activities=[npu.ProfilerActivity.CPU, npu.ProfilerActivity.NPU],
            schedule=npu.schedule(
                wait=0, warmup=warmup, active=len(steps), repeat=1, skip_first=self._step
            ),
            on_trace_ready=npu.tensorboard_trace_handler(str(folder), worker_name=f"rank{rank}"),
            record_shapes=True,
            profile_memory=True,
            with_stack=True,
            with_modules=True,
            experimental_config=npu._ExperimentalConfig(
                profiler_level=npu.ProfilerLevel.Level1,
                aic_metrics=npu.AiCMetrics.ArithmeticUtilization,
                export_type=npu.ExportType.Text,
            ),
        )
        self._last = steps[-1]
        self._profiler.start()
        for _ in range(self._step):  # it numbers its marks by these calls
            self._profiler.step()
        self._profiler.add_metadata_json("trainprobe", json.dumps({"plain_step_us": plain_step_us}))

    def begin_step(self, step: int) -> None:
        self._has_begun = True
        if step > self._step:
            self._step = step
            self._profiler.step()

    def stop(self) -> None:
        if self._step == self._last:  # or it warns of an unfinished schedule
            self._profiler.step()
        self._profiler.stop()
        for path in () if self._has_begun else self._written():
            remove(path)

    def save(self, plain_step_us: list[float], ends_in_step: bool) -> None:
        """Stopping has done it. torch_npu logs its errors, and raises none."""
        if not self._written():
            raise TrainprobeError("torch_npu's profiler wrote nothing. Its log says why")

    def leave_in_fork(self) -> None:
        """Its export forks too, so it is left alone."""

    def _written(self) -> list[Path]:
        new = set(captures_in(self._folder)) - self._earlier
        return [path for rank, path in new if rank == self._rank]
