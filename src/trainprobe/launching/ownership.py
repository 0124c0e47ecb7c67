"""Decides whose the run is, when several of a script's processes call a model."""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from pathlib import Path

from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.store import layout
from trainprobe.store.claims import NotClaimedError

_one_folder = threading.Lock()


class Standing(IntEnum):
    """A group takes the run over from a lower one. So a trial call of the model in the script's
    own process gives way to its ranks, and a helper that only runs the model gives way to it."""

    HELPER = 0  # a worker without a process group
    SCRIPT = 1
    RANK = 2
    HAS_OPTIMIZER = 3  # a program that has made one, unlike those that only generate or score
    TRAINED = 4  # an optimizer has stepped


@dataclass
class _State:
    group: str = ""  # that has the run
    port: str = ""  # its MASTER_PORT, if it has one: two jobs may be of one size
    standing: int = -1
    ranks: list[int] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)


class Ownership:
    """Kept in memory until the script starts a worker, and from then on in a temporary folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self._state, self.folder, self._maker = _State(), folder, 0

    def shared_folder(self) -> Path:
        with _one_folder if self.folder is None else nullcontext():
            if self.folder is None:
                chosen = tempfile.tempdir
                folder = Path(tempfile.mkdtemp(prefix="trainprobe"))
                tempfile.tempdir = chosen  # the script may yet set TMPDIR
                (folder / "state").write_text(json.dumps(asdict(self._state)))
                self.folder, self._maker = folder, os.getpid()
            return self.folder

    @property
    def is_maker(self) -> bool:
        """Whether this process has made the folder."""
        return self._maker == os.getpid()

    def remove(self) -> None:
        if self.folder is not None and self.is_maker:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = None

    def refuse(self, reason: str) -> None:
        """Says that a process is not recorded."""
        with self.state() as state:
            _say_once(state, reason)

    @contextmanager
    def state(self) -> Iterator[_State]:
        """Changes to it are kept. Once the script has ended, each worker has its own."""
        file = None
        with suppress(FileNotFoundError):
            file = (self.folder / "state").open("r+b") if self.folder else None
        if file is None:
            yield self._state
            return
        with file:
            if os.name == "posix":
                os.lockf(file.fileno(), os.F_LOCK, 0)
            self._state = _State(**json.load(file))
            try:
                yield self._state
            finally:
                file.seek(0)
                file.write(json.dumps(asdict(self._state)).encode())
                file.truncate()


def _say_once(state: _State, reason: str) -> None:
    if reason not in state.refused:
        state.refused.append(reason)
        warn(f"{reason.rstrip('.')}. The script goes on.")


def group_of_ranks(world_size: int) -> str:
    return f"{world_size} ranks"


class RunClaim:
    """Of one process, for one rank of one group of processes."""

    def __init__(
        self, ownership: Ownership, folder: Path, group: str, standing: Standing, rank: int
    ) -> None:
        self._ownership, self._folder = ownership, folder
        self.group, self.standing, self._rank = group, standing, rank
        self._port = os.environ.get("MASTER_PORT", "")
        self.on_taken: Callable[[], object] = lambda: None
        self.is_held = self.has_trained = self._is_over = False

    def hold(self, create: Callable[[], object], is_update: bool) -> None:
        if not (self._is_over or self.has_trained):
            with self._ownership.state() as state:
                if not self.is_held:
                    self._take(state, create)
                elif not self.is_of_holders(state):
                    self._refuse(state, self._held_by_others())
                if is_update and not self._is_over:
                    self.has_trained, state.standing = True, Standing.TRAINED
        if self._is_over:
            raise NotClaimedError

    def give_up(self) -> None:
        """Also removes what was stored."""
        if self.is_held and not self._is_over:
            with self._ownership.state() as state:
                if self.is_of_holders(state):
                    self._remove([self._rank])
                    state.ranks.remove(self._rank)
                    if not state.ranks:
                        state.group, state.standing = "", -1
        self._is_over = True

    def is_of_holders(self, state: _State) -> bool:
        is_other_job = self._port and state.port and self._port != state.port
        return state.group == self.group and not is_other_job

    def _take(self, state: _State, create: Callable[[], object]) -> None:
        try:
            if not self.is_of_holders(state) and state.standing < self.standing:
                self._remove(state.ranks)
                state.group, state.port, state.ranks = self.group, self._port, []
                state.standing = self.standing
            if not self.is_of_holders(state) or self._rank in state.ranks:
                raise self._held_by_others()
            create()
        except TrainprobeError as error:
            self._refuse(state, error)
        else:
            self.is_held = True
            state.ranks.append(self._rank)
            self.on_taken()

    def _held_by_others(self) -> TrainprobeError:
        from trainprobe.store.job_warnings import mark_unrecorded

        mark_unrecorded(self._folder)
        who = "the script's own process" if self.standing is Standing.SCRIPT else "a worker"
        return TrainprobeError(
            f"{who} uses a model too, and is not recorded: {self._folder} holds the run of other "
            "processes. To record it, call trainprobe.record() there, with another folder"
        )

    def _refuse(self, state: _State, error: TrainprobeError) -> None:
        self._is_over = True
        _say_once(state, str(error))

    def _remove(self, ranks: list[int]) -> None:
        for rank in ranks:
            with suppress(OSError):  # then making the new file says why
                layout.remove_rank(self._folder, rank)
