"""Decides whose the run is, when several of a script's processes call a model."""

import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.store import layout
from trainprobe.store.claims import NotClaimedError


class Standing(IntEnum):
    """A group takes the run over from a lower one. So a trial call of the model in the script's
    own process gives way to its ranks, and a helper that only runs the model gives way to it."""

    HELPER = 0  # a worker without a process group
    SCRIPT = 1
    RANK = 2
    TRAINED = 3  # an optimizer has stepped


@dataclass
class _State:
    group: str = ""  # that has the run
    standing: int = -1
    ranks: list[int] = field(default_factory=list)
    refused: set[str] = field(default_factory=set)


class Ownership:
    """Kept in memory until the script starts a worker, and from then on in a temporary folder."""

    def __init__(self) -> None:
        self._state = _State()
        self._folder: Path | None = None

    def shared_folder(self) -> Path:
        if self._folder is None:
            folder = Path(tempfile.mkdtemp(prefix="trainprobe"))
            (folder / "state").write_bytes(pickle.dumps(self._state))
            self._folder = folder
        return self._folder

    def remove(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def state(self) -> Iterator[_State]:
        """Changes to it are kept. Once the script has ended, each worker has its own."""
        file = None
        with suppress(FileNotFoundError):
            file = (self._folder / "state").open("r+b") if self._folder else None
        if file is None:
            yield self._state
            return
        with file:
            if os.name == "posix":
                os.lockf(file.fileno(), os.F_LOCK, 0)
            self._state = pickle.load(file)
            try:
                yield self._state
            finally:
                file.seek(0)
                pickle.dump(self._state, file)


def group_of_ranks(world_size: int) -> str:
    return f"{world_size} ranks"


class RunClaim:
    """Of one process, for one rank of one group of processes."""

    def __init__(
        self, ownership: Ownership, folder: Path, group: str, standing: Standing, rank: int
    ) -> None:
        self._ownership, self._folder = ownership, folder
        self.group, self._standing, self._rank = group, standing, rank
        self.is_held = self.has_trained = self._is_over = False

    def hold(self, create: Callable[[], object], is_update: bool) -> None:
        if not (self._is_over or self.has_trained):
            with self._ownership.state() as state:
                if not self.is_held:
                    self._take(state, create)
                elif state.group != self.group:
                    self._refuse(state, self._held_by_others())
                if is_update and not self._is_over:
                    self.has_trained, state.standing = True, Standing.TRAINED
        if self._is_over:
            raise NotClaimedError

    def give_up(self) -> None:
        """Also removes what was stored."""
        if self.is_held and not self._is_over:
            with self._ownership.state() as state:
                if state.group == self.group:
                    self._remove([self._rank])
                    state.ranks.remove(self._rank)
                    if not state.ranks:
                        state.group, state.standing = "", -1
        self._is_over = True

    def _take(self, state: _State, create: Callable[[], object]) -> None:
        try:
            if state.group != self.group and state.standing < self._standing:
                self._remove(state.ranks)
                state.group, state.standing, state.ranks = self.group, self._standing, []
            if state.group != self.group or self._rank in state.ranks:
                raise self._held_by_others()
            create()
        except TrainprobeError as error:
            self._refuse(state, error)
        else:
            self.is_held = True
            state.ranks.append(self._rank)

    def _held_by_others(self) -> TrainprobeError:
        who = "the script's own process" if self._standing is Standing.SCRIPT else "a worker"
        return TrainprobeError(
            f"{who} uses a model too, and is not recorded: {self._folder} holds the run of other "
            "processes. To record it, call trainprobe.record() there, with another folder"
        )

    def _refuse(self, state: _State, error: TrainprobeError) -> None:
        self._is_over = True
        if str(error) not in state.refused:
            state.refused.add(str(error))
            warn(f"{str(error).rstrip('.')}. The script goes on.")

    def _remove(self, ranks: list[int]) -> None:
        for rank in ranks:
            with suppress(OSError):  # then making the new file says why
                layout.remove_rank(self._folder, rank)
