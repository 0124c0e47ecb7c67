"""Starts and stops the parts of one recording, for whichever framework the process uses."""

import functools
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprobe.capture import frameworks
from trainprobe.capture.options import Options
from trainprobe.schema.errors import DivergenceError, TrainprobeError, warn, warning_once_per_job

if TYPE_CHECKING:
    from trainprobe.capture.mindspore.context import Checker as MindSporeChecker
    from trainprobe.capture.mindspore.recorder import MindSporeRecorder
    from trainprobe.capture.torch.compile_gate import CompileGate
    from trainprobe.capture.torch.context import Checker
    from trainprobe.capture.torch.recorder import TorchRecorder
    from trainprobe.capture.torch.what_if import WhatIf
    from trainprobe.live import LiveComparison, NonfiniteWatch

_one_at_a_time = threading.Lock()
_open: list["Session"] = []


@dataclass
class Attachments:
    """Where the launcher and msprobe's interface take part in a recording."""

    # Set before it starts.
    wait_for_model: bool = False
    checker: Any = None  # the framework's Checker
    # Known once it has started.
    gate: "CompileGate | None" = None
    dump_copies: Path | None = None
    before_exit: list[Callable[[BaseException | None], None]] = field(default_factory=list)


class Session:
    def __init__(self, model: Any, folder: Path, options: Options) -> None:
        self._model, self._folder, self._options = model, folder, options
        self.attachments = Attachments()
        self.backend: TorchRecorder | MindSporeRecorder | None = None
        self.supervisor: LiveComparison | NonfiniteWatch | None = None
        self._what_if: WhatIf | None = None
        self._undo = ExitStack()

    def open(self) -> None:
        from trainprobe.store.files import remove
        from trainprobe.store.job_warnings import is_first_to_warn

        framework = frameworks.framework_of(self._model)
        frameworks.require(framework)
        settings = import_module(f"trainprobe.capture.{framework}.settings")
        rank, world_size = settings.rank_and_world_size()
        if not _one_at_a_time.acquire(blocking=False):
            raise TrainprobeError(
                f"cannot record into {self._folder}: this process is recording already. Pass all "
                "models to one record() as a list; a script that calls it needs no "
                "`trainprobe run`."
            )
        with ExitStack() as undo:
            undo.callback(_one_at_a_time.release)
            if world_size > 1:
                is_first = functools.partial(is_first_to_warn, self._folder)
                undo.enter_context(warning_once_per_job(rank, is_first))
            start = self._start_torch if framework == frameworks.TORCH else self._start_mindspore
            start(rank, undo)
            if self.backend is not None:
                copies = self.attachments.dump_copies = dump_copies(self._folder, rank)
                with suppress(OSError):
                    remove(copies)  # of an overwritten run
            _open.append(self)
            undo.callback(_open.clear)
            self._undo = undo.pop_all()

    def _start_torch(self, rank: int, undo: ExitStack) -> None:
        from trainprobe.capture.torch import randomness
        from trainprobe.capture.torch.compile_gate import CompileGate
        from trainprobe.capture.torch.recorder import TorchRecorder, as_models
        from trainprobe.capture.torch.what_if import WhatIf

        options, attachments = self._options, self.attachments
        gate = attachments.gate = undo.enter_context(CompileGate())
        # On every rank, recorded or not: all must train alike.
        if not options.dropout:
            undo.enter_context(randomness.dropout_off())
        if options.random_on_cpu:
            undo.enter_context(randomness.RandomOnCpu())
        if options.widen or options.on_cpu or options.inputs_of:
            self._what_if = undo.enter_context(WhatIf(as_models(self._model), options, rank))
            gate.listeners.append(self._what_if)
        if rank in options.ranks:
            self.supervisor = _supervisor(options, rank, frameworks.TORCH)
            self.backend = TorchRecorder(
                self._model,
                self._folder,
                options,
                attachments.wait_for_model,
                self.supervisor,
                attachments.checker or _checker(options),
                self._what_if,
            )
            gate.listeners += self.backend.listeners

    def _start_mindspore(self, rank: int, undo: ExitStack) -> None:
        from trainprobe.capture.mindspore.dropout import dropout_off
        from trainprobe.capture.mindspore.recorder import MindSporeRecorder, refuse_unsupported
        from trainprobe.capture.mindspore.settings import is_scheduler

        options, attachments = self._options, self.attachments
        refuse_unsupported(options)
        if not options.dropout:
            undo.enter_context(dropout_off())
        if rank in options.ranks and not is_scheduler():
            self.supervisor = _supervisor(options, rank, frameworks.MINDSPORE)
            self.backend = MindSporeRecorder(
                self._model,
                self._folder,
                options,
                attachments.wait_for_model,
                self.supervisor,
                attachments.checker or _mindspore_checker(options),
            )

    def close(self, error: BaseException | None) -> None:
        while self.attachments.before_exit:
            self.attachments.before_exit.pop()(error if describe_failure(error) else None)
        backend, self.backend = self.backend, None
        what_if, self._what_if = self._what_if, None
        with self._undo:
            try:
                if backend is not None:
                    backend.close(describe_failure(error))
            except DivergenceError:
                if not describe_failure(error):  # the training's own exception comes first
                    raise
            for text in what_if.unmatched() if what_if and not describe_failure(error) else ():
                warn(text)

    def step(self) -> None:
        if self._what_if is not None:
            self._what_if.step()
        if self.backend is not None:
            self.backend.step()

    def let_through(self, calls: bool) -> None:
        """Record calls, or not, until the step ends. Only `step` ends steps from now on."""
        if self.backend is not None:
            self.backend.let_through(calls)


def open_session() -> Session | None:
    return _open[0] if _open else None


def dump_copies(run: Path, rank: int) -> Path:
    """Where a run keeps the steps that msprobe's interface dumped while it was recorded."""
    return run / f"rank{rank}.msprobe"


def require_torch() -> None:
    frameworks.require(frameworks.TORCH)


def _supervisor(
    options: Options, rank: int, framework: str
) -> "LiveComparison | NonfiniteWatch | None":
    if options.against is None and not options.watch:
        return None
    from trainprobe.live import LiveComparison, NonfiniteWatch

    if options.against is not None:
        return LiveComparison(options.against, rank, options.stop, framework, options.for_header())
    return NonfiniteWatch(options.watch, options.window)


def _checker(options: Options) -> "Checker | None":
    if not options.check:
        return None
    from trainprobe.replay.torch.online import OnlineChecker

    return OnlineChecker()


def _mindspore_checker(options: Options) -> "MindSporeChecker | None":
    if not options.check:
        return None
    from trainprobe.replay.mindspore.online import OnlineChecker

    return OnlineChecker()


def describe_failure(error: BaseException | None) -> str:
    if error is None or isinstance(error, GeneratorExit):
        return ""
    if isinstance(error, SystemExit):
        if error.code:
            return f"the program exited with {error.code!a}"
        return "the program was stopped by a signal" if _is_from_signal_handler(error) else ""
    return f"the program raised {type(error).__name__}"


def _is_from_signal_handler(error: BaseException) -> bool:
    """A pre-empted job exits from its handler, at whatever point of a step it has reached."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
