"""The state of one recording: its steps, phases and open module calls. Framework-neutral."""

import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from trainprobe.capture import frameworks
from trainprobe.capture.disk import REMEDY, JobDisk
from trainprobe.capture.journal import Journal
from trainprobe.capture.options import Options
from trainprobe.capture.requests import Requests
from trainprobe.capture.selection import Choice, Selection
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.capture.step_records import StepRecords
from trainprobe.capture.supervision import Decision, Supervision, Supervisor
from trainprobe.schema.errors import TrainprobeError, say_stored, warn
from trainprobe.schema.records import NONE, Header, Note, Phase, RunEnd, StepEnd
from trainprobe.store.claims import NotClaimedError
from trainprobe.store.space import NoRoomError
from trainprobe.store.writer import ProcessWriter

BATCH = "batch"  # the name under which Recorder.batch saves
_open_recordings: "weakref.WeakSet[Recording]" = weakref.WeakSet()
_fork_handler_installed = False


class Scope(Struct, eq=False):
    """A module call that has begun and not yet returned."""

    owner: object
    module: int
    choice: Choice
    frame: FrameType | None
    place: int
    in_backward: bool
    call: int  # its ENTER call; if it is not recorded, that of the nearest scope that is
    recorded: bool = False
    compiled: bool = False  # it runs compiled code, or runs inside some
    late_hook: Any = None

    def release(self) -> None:
        self.frame = self.owner = None  # the frame holds the call's tensors
        if self.late_hook is not None:
            self.late_hook.remove()


class Hooks(Protocol):
    """What a recording asks of the framework's recorder."""

    def finish_step(self, whole: bool, last: bool) -> StepEnd:
        """Record what belongs at the end of a step, and fetch pending fingerprints."""

    def run_notes(self) -> list[Note]:
        """What is to be said of the run as a whole."""

    def choose_again(self) -> None:
        """Apply the selection anew, if `Selection.changed`."""

    def follow_selection(self) -> None:
        """Switch the costly hooks on or off, after `Recording.live` has changed."""


class Recording:
    def __init__(
        self,
        folder: Path,
        header: Header,
        options: Options,
        hooks: Hooks,
        supervisor: Supervisor | None,
        new_records: Callable[[], StepRecords] = StepRecords,
    ) -> None:
        self.folder, self.header, self.options = folder, header, options
        self.selection = Selection(options)
        job = frameworks.named(header.framework), header.world_size, options.ranks, options.steps
        self.disk = JobDisk(folder, *job)
        self.writer = writer = ProcessWriter(
            folder, header, options.overwrite, options.claim, self.disk
        )
        supervision = Supervision(supervisor, header.rank) if supervisor else None
        self.journal = Journal(writer, options.tensor_budget, self.fail, supervision, new_records())
        self.journal.begin(options.first_step)
        self._supervisor, self._decision = supervisor, Decision()
        self.interrupt: BaseException | None = None  # to be raised once the lock is free
        self.owner_thread = threading.get_ident()
        self.open = True  # False for good once the file is closed
        self._requests = Requests(folder, options.on_request, header.world_size)
        self.live = options.selects(options.first_step)  # whether the present step is recorded
        self.scopes: list[Scope] = []
        self.outside_phase = Phase.FORWARD  # of operators outside any module
        self.in_optimizer = 0
        self.automatic_steps = True
        self.updated = False  # an optimizer has stepped since the last root forward
        self.in_window = False  # inside the chosen scope and token range
        self.rehearsing = False  # since a model call on made-up input
        self.forked = False
        self._is_done = False  # the supervisor wants no more steps
        self._hooks = hooks
        self._warned: set[str] = set()
        self._steps_recorded = 0
        self._model_called = self._token_matched = False  # in a selected step
        self._reset_windows()
        _watch_for_forks(self)

    def begin_root_forward(self) -> None:
        if self.updated and self.automatic_steps:
            self.next_step()
        self.updated, self.in_optimizer, self.rehearsing = False, 0, False
        self.outside_phase = Phase.FORWARD
        self.token += 1
        self._model_called |= self.live
        self._token_matched |= self.live and self.token in self.options.tokens
        self.set_scope_window(self._in_scope)

    def set_scope_window(self, inside: bool) -> None:
        self._in_scope = inside
        self.in_window = inside and max(self.token, 0) in self.options.tokens

    def selects(self, step: int) -> bool:
        return (self.options.selects(step) and not self._is_done) or step in self._requests

    def next_step(self) -> None:
        self._requests.poll(self.journal.step + 1)
        if self.live:
            self._store_step(whole=True, last=False)
        self.journal.begin(self.journal.step + 1)
        self.updated, self.outside_phase = False, Phase.FORWARD
        self._is_done |= self._decision.done
        self.live = self.selects(self.journal.step)
        for scope in self.scopes:  # their ENTER calls belong to the step that has ended
            scope.call, scope.recorded = NONE, False
        self._reset_windows()
        if self._is_done and (self.interrupt or not self.options.on_request):
            self.live = False
            self.close("it was stopped at its first divergence" if self.interrupt else "")
        elif self.options.steps.ends_before(self.journal.step) and not self.options.on_request:
            if not self._requests.reach(self.journal.step):
                self.close()
                is_first = self.header.rank == self.options.ranks.first
                if self.options.claim and self._steps_recorded and is_first:
                    say_stored(self.folder)
        self._hooks.follow_selection()

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run a piece of the recorder, so that no error of ours reaches the training."""
        result = None
        if self.open:
            with self.journal.lock:
                try:
                    if self.open:
                        result = action(*args)
                except Exception as error:
                    self.fail(error)
            if self.interrupt is not None:
                interrupt, self.interrupt = self.interrupt, None
                raise interrupt
        return result

    def warn_once(self, topic: str, text: str) -> None:
        """Tell the user now, and whoever reads the run later."""
        self.journal.note(topic, text)
        if text not in self._warned:
            self._warned.add(text)
            warn(text)

    def close(self, problem: str = "") -> None:
        """`problem` says why the open step is not whole."""
        if not self.open:
            return
        if self.live and self.in_optimizer and not problem:  # the script has caught an interrupt
            problem = "it ended within an optimizer's step"
        if self.live and self.journal.call_count:
            self._store_step(whole=not problem, last=True)
        unmatched = [] if problem else self._what_matched_nothing()
        notes = [Note("unmatched", text) for text in unmatched]
        notes += [n for n in self._hooks.run_notes() if not (problem and n.topic == "unmatched")]
        notes += self._supervisor.finish(problem) if self._supervisor else []
        self.journal.store_window()
        self.open = self.live = False
        self.journal.close(RunEnd(problem, tuple(notes)))
        for text in unmatched:
            warn(text)

    def fail(self, error: Exception) -> None:
        """Give up recording, so that the training can go on."""
        pass_on_if_from_handler(error)
        if not self.open:
            return
        self.open = self.live = False
        if isinstance(error, NotClaimedError):
            self.writer.close()
            return
        remedy = ""
        if isinstance(error, NoRoomError):
            cause, remedy = repr(error), f" {REMEDY}."
        elif isinstance(error, InterruptedError):
            cause = "the program was interrupted while records were being written"
        elif isinstance(error, OSError | TrainprobeError):
            cause = f"writing failed ({getattr(error, 'strerror', None) or error})"
        else:
            cause = f"an internal error occurred ({type(error).__name__}: {error})"
        problem = f"recording stopped in step {self.journal.step}: {cause}"
        salvages = self.journal.flush, lambda: self.journal.close(RunEnd(problem))
        for salvage in salvages[isinstance(error, InterruptedError) :]:
            try:
                salvage()
            except Exception:  # a missing end marker says the same
                continue
        text = f"{problem}. The training goes on; the run in {self.folder} is incomplete.{remedy}"
        warn(text, topic=remedy)

    def _store_step(self, whole: bool, last: bool) -> None:
        end = replace(self._hooks.finish_step(whole, last), closed=last)
        self._steps_recorded += bool(self.journal.call_count)
        self._decision = self.journal.end_step(
            end if whole else None, self.journal.step in self._requests
        )
        self.interrupt = self._decision.interrupt
        self.selection.save_for_one_step(self._decision.save_next)
        self._hooks.choose_again()

    def _reset_windows(self) -> None:
        self.token = -1
        self.set_scope_window(not self.options.scope)

    def _what_matched_nothing(self) -> list[str]:
        steps, tokens = self.options.steps, self.options.tokens
        if steps.spans and not self._steps_recorded and not self._model_called:
            return [f"steps={steps} matched nothing: the run ended in step {self.journal.step}"]
        if self.options.on_request and not self._steps_recorded and not self._model_called:
            return ["nothing was recorded: no step was requested"]
        unmatched = self.selection.unmatched()
        if tokens.spans and not self._token_matched:
            unmatched.append(f"tokens={tokens}")
        if self._steps_recorded or (self._model_called and unmatched):
            return [f"{pattern} matched nothing" for pattern in unmatched]
        if self._model_called:
            return ["nothing was recorded: the options together matched nothing"]
        cause = frameworks.adapter_problem() or "no model was called in this process"
        return [f"nothing was recorded: {cause}"]


def flush_open_recordings() -> None:
    for recording in list(_open_recordings):
        recording.guarded(recording.journal.flush)


def close_open_recordings(problem: str) -> None:
    for recording in list(_open_recordings):
        recording.guarded(recording.close, problem)


def _watch_for_forks(recording: Recording) -> None:
    global _fork_handler_installed
    _open_recordings.add(recording)
    if not _fork_handler_installed and hasattr(os, "register_at_fork"):
        _fork_handler_installed = True
        os.register_at_fork(after_in_child=_silence_after_fork)


def _silence_after_fork() -> None:
    """A DataLoader worker inherits the hooks and the file, and must use neither."""
    for recording in _open_recordings:
        recording.open = recording.live = False
        recording.forked = True
