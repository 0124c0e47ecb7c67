"""What the hooks share: the open step, its entries, and the guard that protects the training."""

import math
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, TypeVar

from trainprobe.api.session import open_session
from trainprobe.capture.disk import JobDisk, stop_reason
from trainprobe.capture.frameworks import MINDSPORE, TORCH
from trainprobe.compat.config import Config
from trainprobe.compat.dump_writer import DumpWriter, copy_dump, tensor_file_name
from trainprobe.compat.dumping.earlier_dumps import EarlierStep
from trainprobe.compat.dumping.stacks import Stacks
from trainprobe.compat.dumping.values import BaseValues, Described, Entry
from trainprobe.compat.selection import Call, Selection
from trainprobe.compat.summaries import holds_nonfinite
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.store.atomic import atomic_output
from trainprobe.store.files import make_folder
from trainprobe.store.space import NoRoomError

_MOST_WAITING = 4096  # tensors whose statistics the host has not fetched
_MOST_LEFT = 32  # folders that can be resumed. A trainer that never calls `step` leaves thousands.
_Result = TypeVar("_Result")
_FILE_BYTES = 4096  # the header of a tensor's file, and the rest of its last block


@dataclass
class _OnThread(threading.local):
    busy: bool = False  # inside an API or our own code, whose calls get no entries
    with_grad: bool = False  # the grad mode of the code that we have interrupted
    api: Call | None = None
    modules: list[Any] = field(default_factory=list)  # open calls, each with its `call`


class BaseDumper(ABC):
    suffix: ClassVar[str]  # of tensors' files

    def __init__(self, config: Config, values: type[BaseValues]) -> None:
        self.config, self.selection = config, Selection(config)
        self.values = values(config, self.warn_once)
        self.step = self.rank = 0
        self.epoch = 0  # rises with each step, so that late hooks know that theirs is over
        self.on = False  # between start and stop
        self.tokens: range | None = None  # the model calls that are dumped
        self.token = -1
        self.ended = False  # for good: by an error, or by `overflow_nums`
        self.folder: Path | None = None  # of the open step
        self.writer: DumpWriter | None = None
        self.thread = _OnThread()
        self._owner, self._process = threading.get_ident(), os.getpid()
        self._lock, self._stacks = threading.RLock(), Stacks()
        self._queue: list[Entry] = []
        self._disks: dict[int, JobDisk] = {}  # by device
        self._left: dict[Path, tuple[DumpWriter, Counter[str]]] = {}  # in this step
        self._written: set[Path] = set()  # folders of this step's number
        self._copied: Path | None = None  # the dump_path of which a recording keeps a copy
        self._bench: EarlierStep | None = None
        self._findings = 0  # entries kept for a NaN, or for another checksum
        self._warned: set[str] = set()

    @abstractmethod
    def backward_pass(self) -> int:
        """The number of the one that is running on this thread, or -1."""

    @abstractmethod
    def after_backward(self, action: Callable[[], None]) -> None: ...

    @abstractmethod
    def hook(self, action: Callable[..., None]) -> Callable[..., None]:
        """`action` as a gradient's hook, by way of `in_this_step`."""

    @abstractmethod
    def takes_gradient(self, tensor: Any) -> bool: ...

    @abstractmethod
    def _is_grad_enabled(self) -> bool: ...

    @abstractmethod
    def _unobserved(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _save(self, tensor: Any, file: BinaryIO) -> None: ...

    def in_this_step(self, action: Callable[..., None]) -> Callable[..., None]:
        """It changes no gradient, and falls silent when its step is over."""
        epoch = self.epoch

        def hook(*args: Any) -> None:
            if self.epoch == epoch and self.is_watching():
                self.guarded(action, *args)

        return hook

    def open_step(self, step: int, rank: int, process: str, writes: bool) -> None:
        config = self.config
        if step != self.step:
            self._written.clear()
            self._left.clear()
        self.step, self.rank = step, rank
        self.folder = config.dump_path / f"step{step}" / process
        if config.bench_path is not None:
            self._bench = EarlierStep("bench_path", config.bench_path, step, rank)
            if not any(map(self._bench.checksum, self._bench.tensors)):
                raise TrainprobeError(
                    f"bench_path: {self._bench.file} has no checksums. "
                    'Dump it with "summary_mode": "md5".'
                )
        if self.folder in self._left:
            self.writer, self.selection.counts = self._left.pop(self.folder)
        elif writes:
            self.writer = self._new_writer(self.make_step_folder(config.dump_path))

    def _new_writer(self, folder: Path) -> DumpWriter:
        config, device = self.config, folder.stat().st_dev
        if replaces := folder in self._written:
            self.warn_once(
                "a dump is replaced by a later one of the same step and dump_path. To keep both, "
                "call step() between them, or give each its own dump_path"
            )
        self._written.add(folder)
        if device not in self._disks:
            framework = MINDSPORE if config.framework == MINDSPORE.name else TORCH
            job = framework, config.ranks, config.steps
            self._disks[device] = JobDisk.of_this_process(config.dump_path, *job)
        self._disks[device].measure_process()
        saves = config.task in ("tensor", "overflow_check") or bool(config.tensor_list)
        writer = DumpWriter(
            folder, config.task, config.level, saves, config.extra_info, config.framework
        )
        writer.space = self._disks[device]
        writer.lost = "it has replaced an earlier dump of the same step" * replaces
        return writer

    def make_step_folder(self, root: Path, *own: str) -> Path:
        """The open step's folder of this process, below `root` and `own`."""
        assert self.folder is not None
        return make_folder(root, *own, *self.folder.parts[-2:])

    def switch_on(self) -> None:
        self._owner, self.on, self.thread = threading.get_ident(), True, _OnThread()
        if self.writer is not None:
            self.writer.reopen()

    def finish(self, problem: str = "") -> None:
        """Make the files whole. More entries may follow in this step."""
        if self.writer is not None:
            self._write_queue()
            self.writer.finish(problem)

    def leave_folder(self, problem: str = "") -> None:
        """If the step comes back to this folder, its entries and their numbers go on."""
        self.guarded(self.finish, problem)
        writer, self.writer = self.writer, None
        if writer is not None and self.folder is not None:
            writer.close()
            self._copy_into_recording(writer)
            self._left[self.folder] = writer, self.selection.counts
            if len(self._left) > _MOST_LEFT:
                del self._left[next(iter(self._left))]
        self.folder, self.token = None, -1
        self.selection.next_step()

    def close_step(self, problem: str = "") -> None:
        """After a reset the step keeps its number, and may still come back to its folders."""
        self.leave_folder(problem)
        self.epoch += 1

    def _copy_into_recording(self, writer: DumpWriter) -> None:
        recorder = open_session()
        if recorder is None or (kept := recorder.attachments.dump_copies) is None:
            return
        self._copied = self._copied or self.config.dump_path
        if self._copied != self.config.dump_path:
            self.warn_once(f"`trainprobe export` will give only the dump in {self._copied}")
            return
        try:
            target = self.make_step_folder(kept.parent, kept.name)
            copy_dump(writer.folder, target, recorder.attachments.space)
        except (OSError, TrainprobeError):
            self.warn_once(f"cannot copy the dump into {kept}")

    @property
    def in_tokens(self) -> bool:
        return self.tokens is None or self.token in self.tokens

    def in_own_process(self) -> bool:
        """A DataLoader's worker inherits the hooks and the open file, and must use neither."""
        return os.getpid() == self._process

    def adopt_process(self) -> None:
        """A forked worker that calls `start` itself is a trainer."""
        if self.folder is None:
            self._process = os.getpid()

    def is_watching(self) -> bool:
        if not self.on or self.ended or not self.in_own_process():
            return False
        return threading.get_ident() == self._owner or self.backward_pass() != -1

    def guarded(self, action: Callable[..., _Result], *args: Any) -> _Result | None:
        """Run a piece of the dump, so that no error or operator of ours reaches the training."""
        thread = self.thread
        was_busy, thread.busy, thread.with_grad = thread.busy, True, self._is_grad_enabled()
        try:
            with self._lock, self._unobserved():
                return None if self.ended else action(*args)
        except Exception as error:
            self.fail(error)
            return None
        finally:
            thread.busy = was_busy

    def fail(self, error: Exception) -> None:
        """dump.json keeps its open end, by which readers know that it is incomplete."""
        self.ended, self._queue = True, []
        if isinstance(error, NoRoomError):
            cause = stop_reason(error)
        elif isinstance(error, OSError):
            cause = f"writing failed ({error.strerror or error})"
        elif isinstance(error, TrainprobeError):
            cause = str(error).rstrip(".")
        else:
            cause = f"an internal error occurred ({type(error).__name__}: {error})"
        warn(
            f"dumping stopped in step {self.step}: {cause}. The training goes on; "
            f"the dump in {self.config.dump_path} is incomplete."
        )

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn(text)

    def new_call(self, stem: str, is_module: bool, is_named: bool = False) -> Call:
        modules = self.thread.modules
        parent = modules[-1].call if modules else None
        return Call(stem, self.selection.number(stem), is_module, parent, is_named)

    def begin(self, call: Call, direction: str, name: str = "") -> Entry | None:
        """None if the entry is not to be written. `name` is for one that is not the call's own."""
        is_own, name = not name, name or call.name(direction)
        wanted = self.selection.begins(name) and self.selection.wants(call, direction, name)
        writer, config = self.writer, self.config
        if writer is None or (call.is_module and config.level == "L1" and not call.is_named):
            return None
        if config.extra_info and is_own:
            stage = None
            if wanted and direction == "forward":
                stack, stage = self._stacks.capture(sys._getframe(1))
                writer.add_stack(name, stack)
            if config.level != "L1":
                writer.parents[name] = call.parent.name(direction) if call.parent else stage
                if stage is not None:
                    writer.parents.setdefault(stage, None)
        if wanted and name in writer.names and is_own:
            self.warn_once("backward ran twice through one call. Its entry shows the first pass")
        if not wanted or name in writer.names or config.task == "structure":
            return None
        writer.names.add(name)
        return self.new_entry(name)

    def new_entry(self, name: str) -> Entry:
        if self._bench is not None:
            return Entry(name, self._differs_from_bench)
        saves = self.config.task in ("tensor", "overflow_check") or self.selection.saves(name)
        return Entry(name, (lambda *_: True) if saves else None)

    def complete(self, entry: Entry) -> None:
        config = self.config
        if config.task == "overflow_check":
            self.values.settle()
            if not holds_nonfinite(entry.fields):
                return
            self._findings += 1
        elif self._bench is not None:
            self._findings += bool(entry.tensors)
        self._queue.append(entry)
        waiting = self.values.waiting
        if config.task == "overflow_check" and self._findings == config.overflow_nums:
            self.finish()
            self.ended = True
            warn(
                f"{entry.name} holds NaN or Inf in step {self.step}. That reaches overflow_nums, "
                f"so dumping ends and the training goes on. The tensors are in {self.folder}."
            )
        elif not config.async_dump and (entry.tensors or not 0 < waiting < _MOST_WAITING):
            self._write_queue()

    def _differs_from_bench(self, item: str, described: Described) -> bool:
        assert self._bench is not None
        if 0 < self.config.diff_nums <= self._findings:
            return False
        expected = self._bench.checksum(item)
        return expected is not None and expected != described["md5"]

    def _write_queue(self) -> None:
        assert self.writer is not None
        self.values.settle()
        queue, self._queue = self._queue, []
        for entry in queue:
            for item, described, tensor in entry.tensors:
                described["data_name"] = tensor_file_name(item, self.suffix)
                path = self.writer.tensor_folder / described["data_name"]
                if not getattr(tensor, "is_sparse", False):  # whose shape says nothing of its size
                    self.writer.take(math.prod(tensor.shape) * tensor.itemsize + _FILE_BYTES)
                # Through a Python file, so that a full disk is an OSError with its cause.
                with atomic_output(path) as scratch, scratch.open("wb") as file:
                    self._save(tensor, file)
            self.writer.add(entry.name, entry.fields)
            entry.tensors = []
