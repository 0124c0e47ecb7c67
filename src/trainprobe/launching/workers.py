"""Follows the workers that a script starts with multiprocessing, and gives them their ranks."""

import os
import pickle
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trainprobe.capture import frameworks, ranks
from trainprobe.capture.patching import wrap
from trainprobe.capture.script_hooks import after_import
from trainprobe.launching import endings, ray_workers
from trainprobe.launching.commands import Commands
from trainprobe.launching.job import Job
from trainprobe.launching.ownership import Ownership, Standing, group_of_ranks
from trainprobe.launching.process import Process
from trainprobe.launching.seeding import seed_on_import
from trainprobe.schema.errors import warn
from trainprobe.store import layout

# By the module of the function that the worker runs.
_SPAWN = "torch.multiprocessing.spawn"
_POOLS = ("multiprocessing.pool", "concurrent.futures.", "loky.", "joblib.")
_LIBRARIES_OWN = ("torch.", "torchdata.", "mindspore.", "multiprocessing.")  # DataLoader's too
# Workers with one target are the ranks of one job, if each starts this soon after the last.
_GAP_SECONDS = 1.0
_POLL_SECONDS = 0.01
_STARTING, _OPEN, _CLOSED = "starting", "open", "closed"
# Runs before a spawned worker imports the script, when its sys.path is not yet the parent's.
_BEFORE_MAIN = """
import pickle, sys
sys.path.append(package)
try:
    pickle.loads(ticket).arrive()
except ImportError:
    pass
finally:
    sys.path.pop()
"""

_following: list["Following"] = []


class Following:
    """All that is done to one process that runs the script, or a part of it."""

    def __init__(
        self,
        job: Job,
        ownership: Ownership,
        undo: ExitStack,
        seed: int | None,
        is_program: bool = False,
        on_any_thread: bool = False,
    ) -> None:
        """`seed` is its own. The others are those of `Process.watch_imports`."""
        self._job, self._ownership, self._undo = job, ownership, undo
        self.process = Process(job, ownership, undo) if job.folder else None
        self.first_pid = os.getpid()
        self.forget_workers()
        _following[:] = [self]
        undo.callback(_following.clear)
        undo.enter_context(frameworks.chosen(job.framework if job.folder else None))
        if seed is not None:
            seed_on_import(seed, undo)
        self._commands = Commands(job, ownership, self.process, undo)
        if self.process:
            self.process.watch_imports(is_program, on_any_thread)
            ray_workers.follow_driver(ownership, undo)
        if self.process or job.seed is not None:
            undo.enter_context(after_import("multiprocessing.process", self._follow_starts))
            undo.enter_context(after_import("multiprocessing.spawn", self._follow_spawns))

    def forget_workers(self) -> None:
        self._batch: _Batch | None = None
        self._count = 0
        self._starting = threading.local()

    def end(self, error: BaseException | None) -> None:
        """Of the script, or of a program that it has started."""
        if not self.process or self.first_pid != os.getpid():
            return
        trainings = self._commands.trainings
        with self._ownership.state() as state:
            # Ranks on other machines share the run's folder, and not the temporary one.
            is_elsewhere = bool(trainings) and not state.group and _holds_run(self._job)
        if not is_elsewhere:
            self._commands.report_lost()
        is_running = any(each.is_running() for each in trainings)
        self.process.end(error, self.has_live_workers() or is_running or is_elsewhere)
        if self._ownership.is_maker:
            endings.await_programs(self._ownership.folder, error)

    def has_live_workers(self) -> bool:
        """Those that Python will wait for, after the script's last line."""
        module = sys.modules.get("multiprocessing")
        return bool(module and self._count and any(not p.daemon for p in module.active_children()))

    def _follow_starts(self, module: Any) -> None:
        self._undo.enter_context(wrap(module.BaseProcess, "start", self._around_start))
        self._undo.enter_context(wrap(module.BaseProcess, "join", self._around_join))

    def _follow_spawns(self, module: Any) -> None:
        def around(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            data = original(*args, **kwargs)
            if ticket := getattr(self._starting, "ticket", None):
                data["trainprobe"] = _BeforeMain(ticket)
            return data

        self._undo.enter_context(wrap(module, "get_preparation_data", around))

    def _around_start(self, start: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        worker = args[0]
        try:
            ticket = self._ticket_for(worker)
        except OSError as error:
            warn(f"a worker is not recorded: cannot write a temporary file ({error.strerror})")
            ticket = None
        if ticket is None:
            return start(worker)
        if self.process:
            self.process.before_worker()
        own, batch = vars(worker).get("run"), self._batch if ticket.batch else None
        worker.run, self._starting.ticket = partial(_run, ticket, own), ticket
        try:
            return start(worker)
        finally:
            self._starting.ticket = None
            del worker.run
            if own is not None:
                worker.run = own
            if batch is not None:
                batch.tell(_OPEN)

    def _around_join(self, join: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.tell(_CLOSED)
        return join(*args, **kwargs)

    def _ticket_for(self, worker: Any) -> "_Ticket | None":
        target = getattr(worker, "_target", None) or type(worker).run
        target = target.func if isinstance(target, partial) else target
        module = str(getattr(target, "__module__", ""))
        is_pool = module.startswith(_POOLS)
        if module.startswith(_LIBRARIES_OWN) and not (is_pool or module == _SPAWN):
            return None
        self._count += 1
        name = f"{os.getpid()}.{self._count}"
        folder = self._ownership.shared_folder() if self.process else None
        ticket = _Ticket(
            self._job, self._ownership, ranks.from_variables(self._job.framework), name
        )
        if is_pool:
            ticket.seed_offset = self._count  # or all would draw the same numbers for their tasks
        elif module == _SPAWN:
            ticket.index, ticket.size = worker._args[1], _spawned_count()
            ticket.group = group_of_ranks(ticket.inherited[1] * ticket.size)
            ticket.standing = Standing.RANK
        elif folder is not None:
            code = getattr(target, "__code__", type(target))
            if self._batch is None or not self._batch.takes(code):
                self._batch = _Batch(folder / name, code)
            ticket.index, ticket.batch = self._batch.add(), self._batch.file
            ticket.group = ticket.batch.name
            ticket.seed_offset = ticket.index  # they may be actors, which must not act alike
        return ticket


def _holds_run(job: Job) -> bool:
    with suppress(OSError):
        return bool(
            job.folder and (layout.rank_files(job.folder) or layout.is_monitored(job.folder))
        )
    return False


def _spawned_count() -> int:
    """The `nprocs` of the call of torch.multiprocessing that is starting a worker."""
    for frame in sys._current_frames().values():  # it may start them from other threads
        each: Any = frame
        while each is not None:
            if each.f_globals.get("__name__") == _SPAWN and "nprocs" in each.f_code.co_varnames:
                return int(each.f_locals["nprocs"])
            each = each.f_back
    return 1


class _Batch:
    """Workers that are started one by one. A file tells them how many they have become."""

    def __init__(self, file: Path, code: object) -> None:
        self.file, self._code, self._size, self._last = file, code, 0, time.monotonic()

    def takes(self, code: object) -> bool:
        return code is self._code and time.monotonic() - self._last < _GAP_SECONDS

    def add(self) -> int:
        self._size += 1
        self.tell(_STARTING)
        return self._size - 1

    def tell(self, stage: str) -> None:
        self._last = time.monotonic()
        with suppress(OSError):
            self.file.with_name("next").write_text(f"{self._size} {stage}")
            self.file.with_name("next").replace(self.file)


def _final_size(file: Path) -> int:
    import multiprocessing

    parent, text, since = multiprocessing.parent_process(), "", time.monotonic()
    with suppress(OSError):  # the script has ended
        while parent is not None and parent.is_alive() and not text.endswith(_CLOSED):
            if (present := file.read_text()) != text or present.endswith(_STARTING):
                text, since = present, time.monotonic()
            elif time.monotonic() - since > 1.5 * _GAP_SECONDS:  # the parent decides first
                break
            time.sleep(_POLL_SECONDS)
    return int(text.partition(" ")[0] or 1)


@dataclass
class _Ticket:
    """What a worker is told."""

    job: Job
    ownership: Ownership
    inherited: tuple[int, int]  # the rank and world size in its parent's variables
    group: str
    standing: Standing = Standing.HELPER
    index: int = 0
    size: int = 1
    batch: Path | None = None  # holds the size instead
    seed_offset: int = 0

    def arrive(self) -> Following:
        if not _following:
            job = self.job
            if job.seed is not None:
                job = replace(job, seed=job.seed + self.seed_offset)
            Following(job, self.ownership, ExitStack(), job.seed)  # its hooks stay until the end
        return _following[0]

    def identify(self) -> tuple[str, Standing]:
        own = ranks.from_variables(self.job.framework)
        if own != self.inherited:  # the worker has set them before it imported the framework
            ranks.assign(*own)
            return group_of_ranks(own[1]), Standing.RANK
        if self.batch is not None:
            self.size, self.batch = max(_final_size(self.batch), self.index + 1), None
        ranks.assign(own[0] * self.size + self.index, own[1] * self.size)
        return self.group, self.standing


@dataclass
class _BeforeMain:
    ticket: _Ticket

    def __reduce__(self) -> tuple[Any, ...]:
        names = {"ticket": pickle.dumps(self.ticket), "package": str(Path(__file__).parents[2])}
        return exec, (_BEFORE_MAIN, names)


def _run(ticket: _Ticket, own: Callable[[], object] | None) -> None:
    """Takes the place of the worker's `run`."""
    import multiprocessing

    worker: Any = multiprocessing.current_process()
    following = ticket.arrive()
    following.forget_workers()
    if ticket.job.seed is not None and following.first_pid != os.getpid():
        random.seed(ticket.job.seed + ticket.seed_offset)  # Python seeds it anew in a fork
    run = own or partial(type(worker).run, worker)
    if not (process := following.process):
        run()
        return
    module = getattr(getattr(worker, "_target", None), "__module__", "")
    if module == _SPAWN:  # which hides how the function has ended
        function, *rest = worker._args
        worker._args = partial(_recorded, process, ticket, function), *rest
        run()
        return
    if module == "multiprocessing.pool":
        _end_cleanly_when_idle(*worker._args[:2])
    _recorded(process, ticket, run)


def _recorded(process: Process, ticket: _Ticket, function: Any, *args: Any) -> None:
    process.begin(ticket.identify)
    try:
        function(*args)
    except BaseException as error:
        process.end(None if isinstance(error, _Dismissed) else error)
        raise
    process.end(None)


class _Dismissed(SystemExit):
    """Ends a pool's worker that has finished its tasks. Unlike a pre-emption, it cuts nothing."""


def _end_cleanly_when_idle(tasks: Any, results: Any) -> None:
    """Leaving `with Pool()` ends its workers with SIGTERM, which would cut their files short."""
    get, put, is_waiting = tasks.get, results.put, False

    def on_sigterm(*_: object) -> None:
        if is_waiting:
            raise _Dismissed

    def put_result(result: object) -> None:
        nonlocal is_waiting
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            is_waiting = True
            signal.signal(signal.SIGTERM, on_sigterm)
        put(result)

    def get_task() -> Any:
        nonlocal is_waiting
        task = get()
        is_waiting = False
        if task is not None and signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler could not end a hung task
        return task

    tasks.get, results.put = get_task, put_result
