"""Starts and stops the parts of one recording, for whichever framework the process uses."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprobe.capture import frameworks
from trainprobe.capture.backend import FrameworkRecorder, Gate, Intervention, RecordingRequest
from trainprobe.capture.disk import given_reserve
from trainprobe.capture.frameworks import Framework
from trainprobe.capture.options import Options, refuse_unsupported
from trainprobe.capture.signals import is_from_handler
from trainprobe.schema.errors import DivergenceError, TrainprobeError, warn, warning_once_per_job

if TYPE_CHECKING:
    from trainprobe.api.live import LiveComparison, NonfiniteWatch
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
    gate: Gate | None = None
    dump_copies: Path | None = None
    space: "Space | None" = None  # for those copies
    before_exit: list[Callable[[BaseException | None], None]] = field(default_factory=list)


class Session:
    _framework: Framework  # known once it is open

    def __init__(self, model: Any, folder: Path, options: Options) -> None:
        self._model, self._folder, self._options = model, folder, options
        self.attachments = Attachments()
        self.recorder: FrameworkRecorder | None = None
        self.supervisor: LiveComparison | NonfiniteWatch | None = None
        self._what_if: Intervention | None = None
        self._undo, self._of_rank = ExitStack(), ExitStack()

    def prepare(self, framework: Framework, rank: int, world_size: int, may_grow: bool) -> None:
        """Refuse what `open` would, and clear the folder, for a recording that opens later.

        `may_grow`: the script may start more ranks than `world_size`.
        """
        from trainprobe.schema.records import Header
        from trainprobe.store.writer import prepare_folder

        options = self._options
        given_reserve()
        refuse_unsupported(options, framework)
        if any(getattr(options, name) for name in framework.checked_options):
            framework.backend().check_options(options, rank)
        if rank in options.ranks:
            _supervisor(self._folder, options, rank, framework)
            if options.layout and not may_grow:
                options.layout.sizes(world_size)
        if rank in options.ranks or world_size == 1:
            header = Header(rank, world_size, framework.name, {}, options.for_header(), 0.0)
            prepare_folder(self._folder, header, options.overwrite)

    def open(self) -> None:
        from trainprobe.capture.requests import request_on_signal

        self._framework = framework = frameworks.framework_of(self._model)
        backend = framework.backend()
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
            refuse_unsupported(self._options, framework)
            if self._options.on_request:  # on every rank, since the signal would end the others
                request_on_signal(self._folder, undo)
            self.attachments.gate = backend.prepare_process(self._options, undo)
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
        recorder, self.recorder, self._what_if = self.recorder, None, None
        self.attachments.dump_copies = None
        with self._of_rank:
            if recorder is not None:
                recorder.close("")

    def _start(self) -> None:
        from trainprobe.store.job_warnings import is_first_to_warn
        from trainprobe.store.layout import dump_copies

        framework, options, attachments = self._framework, self._options, self.attachments
        backend, undo = framework.backend(), self._of_rank
        rank, world_size = backend.rank_and_world_size()
        if world_size > 1:
            is_first = functools.partial(is_first_to_warn, self._folder)
            undo.enter_context(warning_once_per_job(rank, is_first))
        self._what_if = backend.start_intervention(
            self._model, options, rank, attachments.gate, undo
        )
        if rank not in options.ranks or framework.is_scheduler():
            return
        self.supervisor = _supervisor(self._folder, options, rank, framework)
        request = RecordingRequest(
            self._model,
            self._folder,
            options,
            attachments.wait_for_model,
            self.supervisor,
            attachments.checker or _checker(options, framework),
            attachments.gate,
            self._what_if,
        )
        self.recorder = backend.start_recorder(request, undo)
        attachments.dump_copies = dump_copies(self._folder, rank)
        attachments.space = self.recorder.disk

    def close(self, error: BaseException | None) -> None:
        while self.attachments.before_exit:
            self.attachments.before_exit.pop()(error if describe_failure(error) else None)
        recorder, self.recorder = self.recorder, None
        what_if, self._what_if = self._what_if, None
        with self._undo:
            try:
                if recorder is not None:
                    recorder.close(describe_failure(error) or self.attachments.problem)
            except DivergenceError:
                if not describe_failure(error):  # the training's own exception comes first
                    raise
            for text in what_if.unmatched() if what_if and not describe_failure(error) else ():
                warn(text)

    def step(self) -> None:
        if self._what_if is not None:
            self._what_if.step()
        if self.recorder is not None:
            self.recorder.step()

    def let_through(self, calls: bool) -> None:
        """Record calls, or not, until the step ends. Only `step` ends steps from now on."""
        if self.recorder is not None:
            self.recorder.let_through(calls)


def open_session() -> Session | None:
    return _open[0] if _open else None


def _supervisor(
    folder: Path, options: Options, rank: int, framework: Framework
) -> "LiveComparison | NonfiniteWatch | None":
    if options.against is None and not options.watch:
        return None
    from trainprobe.api.live import LiveComparison, NonfiniteWatch

    if options.against is not None:
        return LiveComparison(
            folder, options.against, rank, options.stop, framework.name, options.for_header()
        )
    return NonfiniteWatch(folder, options.watch, options.window)


def _checker(options: Options, framework: Framework) -> Any:
    if not options.check:
        return None
    from trainprobe.replay.service import backend_of

    return backend_of(framework).new_checker()


def describe_failure(error: BaseException | None) -> str:
    if error is None or isinstance(error, GeneratorExit):
        return ""
    if isinstance(error, SystemExit):
        if error.code:
            return f"the program exited with {error.code!a}"
        # A pre-empted job exits from its handler, at whatever point of a step it has reached.
        return "the program was stopped by a signal" if is_from_handler(error) else ""
    return f"the program raised {type(error).__name__}"
