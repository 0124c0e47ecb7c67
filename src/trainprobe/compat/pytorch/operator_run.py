"""Level L2 and the tasks that look beneath APIs: they record a trainprobe run of operators."""

import sys
from contextlib import ExitStack

from trainprobe.api.recording import record, session_of
from trainprobe.api.session import open_session
from trainprobe.capture.interventions.rerouting import UNTREATED, Rerouting, Treatment
from trainprobe.capture.selection import PatternSet
from trainprobe.capture.torch_base import private
from trainprobe.compat.pytorch.api_checks import ApiChecks
from trainprobe.compat.pytorch.dumper import Dumper
from trainprobe.compat.selection import Call
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE

_NO_LIMIT = 1 << 30


class OperatorRun:
    """Recorded into `dump_path` itself, which `trainprobe compare` and the others then take."""

    def __init__(self, dumper: Dumper, models: object) -> None:
        self._dumper, config = dumper, dumper.config
        if open_session() is not None:
            raise TrainprobeError(
                f"the task {config.task} at level {config.level} records a run of its own into "
                f"{config.dump_path}, and this process is recording already. Leave out -o."
            )
        self.checks = ApiChecks(dumper) if config.checks_operators else None
        self._is_narrowed = False  # to the operators of chosen APIs
        namespaces = ["aten", *["npu"] * ("torch_npu" in sys.modules), *config.custom_op_namespaces]
        overflows = config.overflow_nums % _NO_LIMIT if config.task == "overflow_check" else 0
        recorder = record(
            models,
            config.dump_path,
            depth="structure" if config.task == "structure" else "operators",
            steps=str(config.steps) or None,
            tensors=[f"{name}.*" for name in namespaces] if config.task == "tensor" else False,
            watch=overflows,
            overwrite=True,  # as msprobe does
        )
        self._session = session_of(recorder)
        self._session.attachments.checker = self.checks
        self._session.open()
        self._step = 0

    def start(self, step: int, by_token: bool) -> None:
        config = self._dumper.config
        self._is_narrowed = self.checks is None and bool(config.listed or config.scope or by_token)
        for _ in range(self._step, step):
            self._session.step()
        self._step = max(step, self._step)
        self._session.let_through(not self._is_narrowed)

    def stop(self) -> None:
        self._session.let_through(False)
        if self.checks is not None:
            self._dumper.guarded(self.checks.write)

    def next_step(self) -> None:
        self._session.step()
        self._step += 1
        self._session.let_through(False)
        if self.checks is not None:
            self.checks.next_step()

    def close(self, error: BaseException | None) -> None:
        self._session.close(error)

    def enter_api(self, call: Call) -> None:
        if self.checks is not None:
            self.checks.enter_api(call)
        elif self._is_narrowed:
            self._session.let_through(self._dumper.selection.selects(call))

    def leave_api(self, call: Call) -> None:
        if self.checks is not None:
            self.checks.leave_api(call)
        elif self._is_narrowed:
            self._session.let_through(False)


class Fixes:
    """free_benchmark's handler `fix`: `widen` or `on_cpu`, for the operators of chosen APIs."""

    def __init__(self, dumper: Dumper) -> None:
        self._dumper, self._chosen = dumper, False
        on_cpu = dumper.config.pert_mode == "to_cpu"
        self._treatment = Treatment(NONE, not on_cpu, on_cpu)

    def install(self, undo: ExitStack) -> None:
        nothing = PatternSet("", ())
        mode = Rerouting(nothing, nothing, self._present_treatment, self._dumper.warn_once)
        private.start_mode(mode)
        undo.callback(private.stop_mode, mode)

    def enter_api(self, call: Call) -> None:
        self._chosen = self._dumper.selection.selects(call)

    def leave_api(self, call: Call) -> None:
        self._chosen = False

    def _present_treatment(self) -> Treatment | None:
        if self._chosen:
            return self._treatment
        follows_forward = self._dumper.config.fuzz_stage == "backward"
        return None if follows_forward and private.graph_task() != -1 else UNTREATED
