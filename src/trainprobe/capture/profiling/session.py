"""Starts, marks and stops the profiler of one process as its steps go by."""

import os
import shlex
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

from trainprobe.capture.disk import JobDisk
from trainprobe.capture.frameworks import TORCH
from trainprobe.capture.options import Spans
from trainprobe.capture.profiling import ascend, private
from trainprobe.capture.profiling.kineto import KinetoTrace
from trainprobe.capture.profiling.request import Request
from trainprobe.capture.profiling.steps import StepWatch
from trainprobe.capture.signals import own_errors_suppressed, pass_on_if_from_handler
from trainprobe.schema.errors import TrainprobeError, say, warn
from trainprobe.store.claims import Claim, NotClaimedError

_FIRST_PLAIN_STEP = 2  # earlier ones allocate, compile and tune
_MOST_PLAIN_STEPS = 10
_OWN_PROFILER = "the script runs a profiler of its own, and there can be only one"


class ProfileSession:
    """A context manager. No error of its own reaches the training."""

    def __init__(self, request: Request, claim: Claim) -> None:
        self._request, self._claim, self._process = request, claim, os.getpid()
        self._rank, self._world_size = TORCH.backend().rank_and_world_size()
        self._trace: KinetoTrace | ascend.AscendTrace | None = None
        self._thread = threading.current_thread()  # a profiler belongs to the one that starts it
        self._of_thread, self._outlives_script = threading.local(), False
        self._step, self._began = 0, 0.0
        self._marked: list[int] = []  # in the present trace
        self._saved: list[int] = []
        self._has_announced = False
        self._plain_us: deque[float] = deque(maxlen=_MOST_PLAIN_STEPS)
        self._is_acting = self._has_other_profiler = self._has_failed = self._is_closed = False
        self._undo = ExitStack()

    def __enter__(self) -> "ProfileSession":
        self._watch = StepWatch(self)
        self._undo.callback(self._watch.close)
        private.follow_profilers(self._before_other_profiler, self._after_profiler, self._undo)
        ascend.follow_profilers(self._before_other_profiler, self._undo)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._in_fork)
        if self._wants(0) or self._wants(1):  # building the model is no part of step 0
            self._watch.at_model_call(lambda: self._act(self._begin_step))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_elsewhere() and os.getpid() == self._process and not self._thread.daemon:
            self._outlives_script = True  # Python waits for that thread, which alone can stop it
            return
        with self._undo:
            self.close(error is not None and not (isinstance(error, SystemExit) and not error.code))

    def close(self, has_raised: bool) -> None:
        """From any thread. The hooks stay."""
        if self._is_closed or os.getpid() != self._process:
            return
        self._is_closed = True
        self._watch.stop()
        self._act(lambda: self._finish(has_raised))
        self._discard()
        self._announce()

    def _announce(self) -> None:
        if self._saved and self._rank == self._speaker() and not self._has_announced:
            self._has_announced = True
            command = f"trainprobe profile {shlex.quote(str(self._request.folder))}"
            say(f"profiled {_listed(self._saved)}. Read it with: {command}")

    def on_first_update(self, count: int | None) -> None:
        self._claim.hold(lambda: None, is_update=True)

    def on_step_end(self) -> None:
        self._watch.end_step_then(lambda: self._act(self._next_step))

    def on_failure(self, error: Exception) -> None:
        pass_on_if_from_handler(error)
        has_failed, self._has_failed = self._has_failed, True
        self._watch.stop()
        self._discard()
        if not (has_failed or isinstance(error, NotClaimedError)):
            reason = str(error) if isinstance(error, TrainprobeError) else repr(error)
            where = f" on rank {self._rank}" if self._world_size > 1 else ""
            kept = f"only {_listed(self._saved)} could be" if self._saved else "nothing was"
            warn(f"{kept} profiled{where}: {reason.rstrip('.')}. The script goes on")

    def _act(self, action: Callable[[], None]) -> None:
        if self._has_failed or os.getpid() != self._process:
            return
        self._is_acting = True
        try:
            action()
        except Exception as error:
            self.on_failure(error)
        finally:
            self._is_acting = False

    def _wants(self, step: int) -> bool:
        return step in self._request.steps and self._rank in self._request.ranks

    def _next_step(self) -> None:
        if self._is_elsewhere():
            return
        if self._trace is None and self._step >= _FIRST_PLAIN_STEP:
            self._plain_us.append(round((time.perf_counter() - self._began) * 1e6, 1))
        self._step += 1
        if self._marked and not self._wants(self._step):
            self._stop(saves=True)
            if self._request.steps.ends_before(self._step):  # the training may go on for days
                self._announce()
        self._begin_step()

    def _begin_step(self) -> None:
        step = self._step
        if self._trace is None and (self._wants(step) or self._wants(step + 1)):
            self._prepare(self._request.stretch_from(step if self._wants(step) else step + 1))
        if self._trace is not None and self._wants(step):
            if not self._marked and sys.getprofile() is not None:  # cProfile's would be replaced
                raise TrainprobeError(_OWN_PROFILER)
            self._trace.begin_step(step)
            self._marked.append(step)
        self._began = time.perf_counter()

    def _prepare(self, steps: range) -> None:
        request = self._request
        self._claim.hold(lambda: None, is_update=False)
        if self._has_other_profiler or private.is_profiler_enabled() or sys.getprofile():
            raise TrainprobeError(_OWN_PROFILER)
        self._thread = threading.current_thread()
        if self._thread is not threading.main_thread() and not vars(self._of_thread):
            self._of_thread.sentinel = _Sentinel()
            weakref.finalize(self._of_thread.sentinel, self._before_thread_ends).atexit = False
        if ascend.is_in_use():
            self._trace = ascend.AscendTrace(request.folder, self._rank, steps, [*self._plain_us])
        else:
            disk = JobDisk(request.folder, TORCH, self._world_size, request.ranks, request.steps)
            self._trace = KinetoTrace(request.trace_file(self._rank, steps.start), disk)

    def _stop(self, saves: bool, ends_in_step: bool = False) -> None:
        if (trace := self._trace) is None:
            return
        if self._is_elsewhere():
            raise TrainprobeError("only the training's thread can stop the profiler")
        self._trace, marked, self._marked = None, self._marked, []
        trace.stop()
        if saves and marked:
            whole = marked[:-1] if ends_in_step else marked
            trace.save([*self._plain_us], ends_in_step and bool(whole))
            self._saved += whole or marked

    def _discard(self) -> None:
        was_acting, self._is_acting = self._is_acting, True
        with own_errors_suppressed():
            self._stop(saves=False)
        self._is_acting = was_acting

    def _is_elsewhere(self) -> bool:
        return self._trace is not None and threading.get_ident() != self._thread.ident

    def _before_thread_ends(self) -> None:
        """A profiler that is left running would crash the process."""
        if os.getpid() == self._process and not self._is_elsewhere():
            self._act(lambda: self._stop_early(has_raised=False))
            self._discard()
            if self._outlives_script:
                self.close(has_raised=False)

    def _stop_early(self, has_raised: bool) -> None:
        # What follows the last update is no step, unless the script has no update at all.
        self._stop(len(self._marked) > 1 or has_raised or not self._step, ends_in_step=True)

    def _finish(self, has_raised: bool) -> None:
        self._claim.hold(lambda: None, is_update=False)
        self._stop_early(has_raised)
        if self._rank != self._speaker():
            return
        if self._rank not in self._request.ranks:
            last = self._world_size - 1
            warn(f"nothing was profiled: the job's last rank is {last}. Give other --ranks")
        elif not self._saved:
            warn(f"nothing was profiled: {self._advice()}")

    def _advice(self) -> str:
        count = self._step
        if count:
            first = max(count - 3, min(count - 1, _FIRST_PLAIN_STEP))
            steps = _listed(list(range(first, count))).partition(" ")[2]
            return f"the script ended after {_listed(list(range(count)))}. Give --steps {steps}"
        if self._wants(0):
            return "the script called no model"
        return "no optimizer stepped, so the whole script is step 0. Give --steps 0"

    def _speaker(self) -> int:
        """The rank that speaks for the job."""
        first = self._request.ranks.first
        return first if first < self._world_size else 0

    def _before_other_profiler(self) -> None:
        def give_way() -> None:
            self._stop(saves=len(self._marked) > 1, ends_in_step=True)
            raise TrainprobeError(_OWN_PROFILER)

        if not self._is_acting:
            if self._trace is not None:
                self._act(give_way)
            self._has_other_profiler = True

    def _after_profiler(self) -> None:
        self._has_other_profiler = False

    def _in_fork(self) -> None:
        if self._trace is not None:
            with own_errors_suppressed():
                self._trace.leave_in_fork()


class _Sentinel:
    """Is freed with its thread's local data, and on that thread."""


def _listed(steps: list[int]) -> str:
    known = set(steps)
    firsts = [step for step in steps if step - 1 not in known]
    lasts = [step for step in steps if step + 1 not in known]
    spans = Spans(tuple(zip(firsts, lasts, strict=True)))
    return f"step{'s' * (len(steps) > 1)} {spans}"
