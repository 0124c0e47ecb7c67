"""Starts and stops the parts of one recording, for whichever framework the process uses."""

import functools
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprobe.capture import frameworks
from trainprobe.capture.disk import given_reserve
from trainprobe.capture.options import Options, refuse_torch_options
from trainprobe.capture.ranks import is_scheduler
from trainprobe.schema.errors import DivergenceError, TrainprobeError, warn, warning_once_per_job

if TYPE_CHECKING:
    from trainprobe.api.live import LiveComparison, NonfiniteWatch
    from trainprobe.capture.interventions.what_if import WhatIf
    from trainprobe.capture.mindspore.context import Checker as MindSporeChecker
    from trainprobe.capture.mindspore.recorder import MindSporeRecorder
    from trainprobe.capture.torch.compile_gate import CompileGate
    from trainprobe.capture.torch.context import Checker
    from trainprobe.capture.torch.recorder import TorchRecorder
    from trainprobe.store.claims import Claim
    from trainprobe.store.space import Space

_one_at_a_time = threading.Lock()
_open: list["Session"] = []


@dataclass
class Attachments:
    """Where the launcher and msprobe's interface take part in a recording."""

    # Set before it starts.
    wait_for_model: bool = False
    checker: Any = None  # the framework's Checker
    waits_for_restart: bool = False  # until then, only what changes the training is in place
    step_aside: Callable[[], None] | None = None  # closes it, for another recording to open
    problem: str = ""  # why the run is not whole, if the program itself ends well
    # Known once it has started.
    gate: "CompileGate | None" = None
    dump_copies: Path | None = None
    space: "Space | None" = None  # for those copies
    before_exit: list[Callable[[BaseException | None], None]] = field(default_factory=list)


class Session:
    def __init__(self, model: Any, folder: Path, options: Options) -> None:
        self._model, self._folder, self._options = model, folder, options
        self.attachments = Attachments()
        self.backend: TorchRecorder | MindSporeRecorder | None = None
        self.supervisor: LiveComparison | NonfiniteWatch | None = None
        self._what_if: WhatIf | None = None
        self._framework = ""
        self._undo, self._of_rank = ExitStack(), ExitStack()

    def prepare(self, framework: str, rank: int, world_size: int, may_grow: bool) -> None:
        """Refuse what `open` would, and clear the folder, for a recording that opens later.

        `may_grow`: the script may start more ranks than `world_size`.
        """
        from trainprobe.schema.records import Header
        from trainprobe.store.writer import prepare_folder

        options = self._options
        given_reserve()
        if framework == frameworks.MINDSPORE:
            refuse_torch_options(options)
            if options.check or options.operators:
                import_module("trainprobe.capture.mindspore.recorder").refuse_unsupported(options)
        elif options.inputs_from:
            import_module("trainprobe.capture.interventions.what_if").WhatIf(None, options, rank)
        if rank in options.ranks:
            _supervisor(options, rank, framework)
            if options.start_from:
                borrowing = import_module("trainprobe.capture.interventions.start_from")
                borrowing.open_lender(options.start_from, rank)
            if options.layout and not may_grow:
                options.layout.sizes(world_size)
        if rank in options.ranks or world_size == 1:
            header = Header(rank, world_size, framework, {}, options.for_header(), 0.0)
            prepare_folder(self._folder, header, options.overwrite)

    def open(self) -> None:
        self._framework = framework = frameworks.framework_of(self._model)
        frameworks.require(framework)
        if _open and _open[0].attachments.step_aside:
            _open[0].attachments.step_aside()
        if not _one_at_a_time.acquire(blocking=False):
            raise TrainprobeError(
                f"cannot record into {self._folder}: this process is recording already. Pass all "
                "models to one record() as a list; a script that calls it needs no "
                "`trainprobe run`."
            )
        with ExitStack() as undo:
            undo.callback(_one_at_a_time.release)
            is_torch = framework == frameworks.TORCH
            (self._intervene_in_torch if is_torch else self._intervene_in_mindspore)(undo)
            undo.callback(self._of_rank.close)
            if not self.attachments.waits_for_restart:
                self._start()
            _open.append(self)
            undo.callback(_open.clear)
            self._undo = undo.pop_all()

    def restart(self, claim: "Claim") -> None:
        """Under the present rank."""
        self.drop_rank()
        self._options = replace(self._options, claim=claim)
        self._start()

    def drop_rank(self) -> None:
        """Silently ends all that depends on the rank. Its claim must have been given up."""
        backend, self.backend, self._what_if = self.backend, None, None
        self.attachments.dump_copies = None
        with self._of_rank:
            if backend is not None:
                backend.close("")

    def _start(self) -> None:
        from trainprobe.store.job_warnings import is_first_to_warn
        from trainprobe.store.layout import dump_copies

        settings = import_module(f"trainprobe.capture.{self._framework}.settings")
        rank, world_size = settings.rank_and_world_size()
        if world_size > 1:
            is_first = functools.partial(is_first_to_warn, self._folder)
            self._of_rank.enter_context(warning_once_per_job(rank, is_first))
        (self._start_torch if self._framework == frameworks.TORCH else self._start_mindspore)(rank)
        if self.backend is not None:
            self.attachments.dump_copies = dump_copies(self._folder, rank)
            self.attachments.space = self.backend.disk

    def _intervene_in_torch(self, undo: ExitStack) -> None:
        """On every rank, recorded or not: all must train alike."""
        from trainprobe.capture.interventions import randomness
        from trainprobe.capture.torch.compile_gate import CompileGate

        self.attachments.gate = undo.enter_context(CompileGate())
        if not self._options.dropout:
            undo.enter_context(randomness.dropout_off())
        if self._options.random_on_cpu:
            undo.enter_context(randomness.RandomOnCpu())

    def _intervene_in_mindspore(self, undo: ExitStack) -> None:
        from trainprobe.capture.mindspore.dropout import dropout_off
        from trainprobe.capture.mindspore.recorder import refuse_unsupported

        refuse_unsupported(self._options)
        if not self._options.dropout:
            undo.enter_context(dropout_off())

    def _listen(self, listener: Any) -> None:
        assert self.attachments.gate is not None
        listeners = self.attachments.gate.listeners
        listeners.append(listener)
        self._of_rank.callback(listeners.remove, listener)

    def _start_torch(self, rank: int) -> None:
        from trainprobe.capture.interventions.what_if import WhatIf
        from trainprobe.capture.torch.recorder import TorchRecorder, as_models

        options, attachments = self._options, self.attachments
        if options.widen or options.on_cpu or options.inputs_of:
            what_if = WhatIf(as_models(self._model), options, rank)
            self._what_if = self._of_rank.enter_context(what_if)
            self._listen(what_if)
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
            for listener in self.backend.listeners:
                self._listen(listener)

    def _start_mindspore(self, rank: int) -> None:
        from trainprobe.capture.mindspore.recorder import MindSporeRecorder

        options, attachments = self._options, self.attachments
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
                    backend.close(describe_failure(error) or self.attachments.problem)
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


def require_torch() -> None:
    frameworks.require(frameworks.TORCH)


def _supervisor(
    options: Options, rank: int, framework: str
) -> "LiveComparison | NonfiniteWatch | None":
    if options.against is None and not options.watch:
        return None
    from trainprobe.api.live import LiveComparison, NonfiniteWatch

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
