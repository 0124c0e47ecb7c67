"""The recording, monitor or profile of one process: it starts at the framework's import."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

from trainprobe.capture import ranks, script_hooks
from trainprobe.capture.frameworks import GroupMaker
from trainprobe.capture.patching import wrap
from trainprobe.launching.job import Job, Way
from trainprobe.launching.ownership import Ownership, RunClaim, Standing, group_of_ranks
from trainprobe.schema.errors import TrainprobeError, warn

# Gives the process its rank, and returns its group of processes with that group's standing.
Identify = Callable[[], tuple[str, Standing]]


class Process:
    """Its hooks are there from the framework's import on, and its files from the first model call.

    Until an optimizer has stepped, it can start again under another rank.
    """

    def __init__(self, job: Job, ownership: Ownership, undo: ExitStack) -> None:
        self.job, self.ownership, self._undo = job, ownership, undo
        self._identify: Identify | None = None
        self._is_worker = self._has_framework = self._has_ended = False
        self._opened: Any = None  # the Recorder, Monitor or ProfileSession
        self._records = job.way is Way.RECORD
        self._claim: RunClaim | None = None
        self._rank = 0, 1
        self._started_as = ranks.from_variables(job.framework)
        self._pid, self._thread = os.getpid(), threading.main_thread().ident
        self._has_optimizer = False
        self._too_few_ranks: TrainprobeError | None = None  # for the layout, so far
        self.waits_for_group = False
        self.on_claim: Callable[[], object] = lambda: None

    def watch_imports(self, is_program: bool, on_any_thread: bool) -> None:
        """With `on_any_thread`, it starts on the thread that first makes a model or optimizer."""
        framework = self.job.framework

        def on_import(module: object) -> None:
            if is_program and framework.optimizer_maker:
                self._before_first(module, framework.optimizer_maker, self._on_optimizer)
            if on_any_thread and framework.model_maker:
                for maker in framework.model_maker, framework.optimizer_maker:
                    self._before_first(module, maker, self._on_this_thread)
            else:
                on_main = script_hooks.on_main_thread(framework.name, self._on_framework)
                self._undo.enter_context(on_main)

        self._undo.enter_context(script_hooks.after_import(framework.name, on_import))

    def begin(self, identify: Identify | None = None) -> None:
        """A worker has `identify`. In a fork, the inherited files and claim are the parent's."""
        self._is_worker, self._claim = identify is not None, None
        self._identify = identify or self._as_the_script
        if self._pid != os.getpid():
            self._pid, self._thread = os.getpid(), threading.get_ident()
            self._has_optimizer = self.waits_for_group = False
            self.on_claim = lambda: None
        if self._has_framework:
            self._safely(self._start)

    def end(self, error: BaseException | None, has_live_workers: bool = False) -> None:
        claim = self._claim
        with self.ownership.state() as state:
            holder, has_refused = state.group, bool(state.refused)
            is_holder = claim and claim.is_held and claim.is_of_holders(state)
        if claim and is_holder:
            if has_refused and self._records and not (claim.has_trained or self._is_worker):
                self._session().attachments.problem = "its workers were not recorded"
        elif self._is_worker or holder or has_live_workers:
            self._give_up()
        elif not self._has_framework:  # it leaves an empty run, which says how the script ended
            self._on_framework()
        if self._too_few_ranks and not (self._is_worker or holder or has_live_workers):
            _warn_unrecorded(self._too_few_ranks)
        self._has_ended = True
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.__exit__(error and type(error), error, None)

    def close_files(self, problem: str) -> None:
        """As `end`, from any thread. The hooks stay: only their own thread can remove them."""
        claim, has_ended, self._has_ended = self._claim, self._has_ended, True
        with self.ownership.state() as state:
            if has_ended or not (claim and claim.is_held and claim.is_of_holders(state)):
                return
        from trainprobe.api.monitoring import close_files
        from trainprobe.capture.recording import close_open_recordings

        close_open_recordings(problem)
        if self.job.way is Way.MONITOR and self._opened is not None:
            close_files(self._opened, problem)
        elif self.job.way is Way.PROFILE and self._opened is not None:
            self._opened.close(bool(problem))

    @property
    def thread(self) -> int | None:
        """The one that is recorded."""
        return self._thread

    def before_exec(self) -> None:
        """Another program takes the process over, and no exit handler will run."""
        if self._pid == os.getpid() and self._thread == threading.get_ident():
            if self._claim and not self._claim.has_trained:
                self._give_up()
                self._claim = None
            self.end(None, has_live_workers=True)
        self.ownership.remove()

    def before_worker(self) -> None:
        """The worker may take the run over. Records written after that would pass for new work."""
        if self._claim and self._claim.is_held and not self._claim.has_trained:
            from trainprobe.capture.recording import flush_open_recordings

            flush_open_recordings()

    def _give_up(self) -> None:
        if self._claim is not None:
            self._claim.give_up()
        if self._opened is not None and self._records:
            self._session().drop_rank()

    def _as_the_script(self) -> tuple[str, Standing]:
        world_size = ranks.from_variables(self.job.framework)[1]
        return group_of_ranks(world_size) if world_size > 1 else "script", Standing.SCRIPT

    def _step_aside(self) -> None:
        """For a worker that calls record() itself."""
        self._give_up()
        self.end(None)

    def _session(self) -> Any:
        from trainprobe.api.recording import session_of

        return session_of(self._opened)

    def _before_first(self, framework: object, method: str, action: Callable[[], None]) -> None:
        def around(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if self._pid == os.getpid():  # and not in a DataLoader's worker
                patch.remove()
                action()
            return original(*args, **kwargs)

        owner, _, name = method.rpartition(".")
        patch = self._undo.enter_context(wrap(attrgetter(owner)(framework), name, around))

    def _on_this_thread(self) -> None:
        if not self._has_framework:
            self._thread = threading.get_ident()
            self._on_framework()

    def _on_optimizer(self) -> None:
        self._has_optimizer = True
        if self._claim and not self._claim.has_trained:
            self._claim.standing = Standing.HAS_OPTIMIZER
            if self._thread == threading.get_ident() and self._rank != self._present_rank():
                self._safely(self._start)  # it has set its variables since

    def _on_framework(self) -> None:
        if not self._has_framework:
            self._has_framework = True
            self._safely(self._set_up)

    def _set_up(self) -> None:
        from trainprobe.capture.config import files

        self.job.framework.require()
        self._undo.enter_context(files.started_in(self.job.directory))
        for maker in self.job.framework.group_makers:
            follow = partial(self._follow_groups, maker)
            self._undo.enter_context(script_hooks.after_import(maker.module, follow))
        if self._records:
            from trainprobe.api.recording import session_of

            recorder: Any = self.job.build(overwrite=self._overwrites())
            attachments = session_of(recorder).attachments
            # Building and loading a model is not training; its result is recorded as the weights.
            attachments.wait_for_model = attachments.waits_for_restart = True
            self._opened = recorder.__enter__()
        if self._identify is not None:
            self._start()

    def _overwrites(self) -> bool:
        """A launcher's rank may still find files that a slower rank is to remove."""
        return bool(self.job.keywords.get("overwrite")) and self._started_as[1] > 1

    def _start(self, in_group: bool = False) -> None:
        assert self._identify is not None and self.job.folder is not None
        self._give_up()
        group, standing = self._identify()
        self._rank = rank, world_size = self._present_rank()
        if in_group:
            group, standing = group_of_ranks(world_size), Standing.RANK
        if self._has_optimizer:
            standing = Standing.HAS_OPTIMIZER
        claim = self._claim = RunClaim(self.ownership, self.job.folder, group, standing, rank)
        claim.on_taken, self._too_few_ranks = self.on_claim, None
        if self.waits_for_group and world_size == 1:
            return
        if not self._records:
            before, self._opened = self._opened, None
            if before is not None:
                before.__exit__(None, None, None)
            self._opened = self._watcher(claim).__enter__()
        elif self._opened is not None:
            self._session().attachments.step_aside = self._step_aside if self._is_worker else None
            try:
                self._session().restart(claim)
            except TrainprobeError as error:
                if world_size > 1 or "layout" not in self.job.keywords:
                    raise
                self._too_few_ranks = error  # it may yet start them, or join them

    def _watcher(self, claim: RunClaim) -> Any:
        built: Any = self.job.build(overwrite=self._overwrites())
        if self.job.way is Way.PROFILE:
            from trainprobe.capture.profiling.session import ProfileSession

            return ProfileSession(built, claim)
        from trainprobe.api.monitoring import with_claim

        return with_claim(built, claim)

    def _present_rank(self) -> tuple[int, int]:
        return self.job.framework.backend().rank_and_world_size()

    def _follow_groups(self, maker: GroupMaker, module: Any) -> None:
        if hasattr(module, maker.function):
            around = partial(self._around_new_group, maker)
            self._undo.enter_context(wrap(module, maker.function, around))

    def _around_new_group(
        self, maker: GroupMaker, original: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        result = original(*args, **kwargs)
        is_destroyed = maker.none_destroys and args[:1] == (None,)
        if (
            self._claim
            and not (is_destroyed or self._claim.has_trained)
            and self._thread == threading.get_ident()
        ):
            self._safely(self._join_group)
        return result

    def _join_group(self) -> None:
        assert self._claim is not None
        rank = self._present_rank()
        if rank != self._rank or (self._is_worker and self._claim.group != group_of_ranks(rank[1])):
            self._start(in_group=True)

    def _safely(self, action: Callable[[], None]) -> None:
        """The script is running by now, so nothing is refused any more."""
        if self._has_ended:
            return
        try:
            action()
        except Exception as error:
            _warn_unrecorded(error)


def _warn_unrecorded(error: Exception) -> None:
    warn(f"this process is not recorded: {str(error).rstrip('.')}. The script goes on.")
