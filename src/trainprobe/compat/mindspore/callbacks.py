"""The callbacks that drive a debugger from `Model.train`."""

from typing import Any

from mindspore.train import Callback

from trainprobe.capture.mindspore.monitor.names import unwrapped
from trainprobe.compat.mindspore.debugger import PrecisionDebugger
from trainprobe.schema.errors import TrainprobeError


class MsprobeStep(Callback):  # type: ignore[misc]
    """Starts the debugger before each step, and stops and steps it after."""

    def __init__(self, debugger: PrecisionDebugger) -> None:
        if not isinstance(debugger, PrecisionDebugger):
            raise TrainprobeError(f"MsprobeStep takes a PrecisionDebugger, not {debugger!r}.")
        super().__init__()
        self._debugger = debugger

    def on_train_step_begin(self, run_context: Any) -> None:
        is_named = self._debugger._steps.models is not None
        self._debugger.start(None if is_named else unwrapped(run_context.original_args().network))

    def on_train_step_end(self, run_context: Any) -> None:
        self._debugger.stop()
        self._debugger.step()


class MsprobeInitStep(Callback):  # type: ignore[misc]
    """Numbers the steps from where a resumed training goes on."""

    def on_train_begin(self, run_context: Any) -> None:
        PrecisionDebugger.set_init_step(run_context.original_args().get("cur_step_num") or 0)
