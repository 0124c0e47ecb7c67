"""What the public functions need of a framework. `frameworks.py` says where each backend is."""

import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # `--seed` loads a backend too, and needs none of these
    from trainprobe.capture.config.keeper import ConfigKeeper
    from trainprobe.capture.disk import Held, JobDisk
    from trainprobe.capture.monitor.plan import Plan
    from trainprobe.capture.monitor.sampling import Metric
    from trainprobe.capture.monitor.watch import Owner, Watch
    from trainprobe.capture.options import Options
    from trainprobe.capture.supervision import Supervisor

StartWatch = Callable[[Mapping[str, "Metric"], "Owner"], "Watch"]


class Gate(Protocol):
    """Tells its listeners where compiled code begins and ends."""

    listeners: list[Any]


class Intervention(Protocol):
    """Changes chosen modules and operators, also in the ranks and steps that are not recorded."""

    warnings: list[str]
    replaced: list[tuple[Any, Any]]  # each input of the present call, and what has taken its place

    def step(self) -> None: ...

    def unmatched(self) -> list[str]:
        """A warning for each pattern that has changed nothing."""


class FrameworkRecorder(Protocol):
    """A framework's hooks, which fill a `Recording`. The public `Recorder` passes its calls on."""

    disk: "JobDisk"

    def step(self) -> None: ...

    def let_through(self, calls: bool) -> None:
        """Record calls, or not, until the step ends. Only `step` ends steps from now on."""

    def save(self, name: str, value: Any) -> None: ...

    def batch(self, value: Any) -> None: ...

    def close(self, problem: str) -> None:
        """Removes every hook. `problem` says why the open step is not whole."""


@dataclass(frozen=True)
class RecordingRequest:
    model: Any  # as the user gave it
    folder: Path
    options: "Options"
    wait_for_model: bool  # operators before the first model call are left out
    supervisor: "Supervisor | None"
    checker: Any  # from the framework's replay backend, or None
    gate: Gate | None
    intervention: Intervention | None


class Weight(NamedTuple):
    """A weight or a running statistic, for copying between models."""

    shape: tuple[int, ...]
    is_needed: bool  # a buffer that only one framework has is not
    is_transposed: bool  # its layer keeps a matrix as [in, out]
    read: Callable[[], NDArray[Any]]
    write: Callable[[NDArray[Any]], object]


class Backend(ABC):
    """It has no state. What a method installs, it removes through the `undo` that it is given."""

    @abstractmethod
    def rank_and_world_size(self) -> tuple[int, int]: ...

    @abstractmethod
    def seed(self, seed: int, deterministic: bool) -> None:
        """Seeds the framework's own generators."""

    def seed_everything(self, seed: int, deterministic: bool) -> None:
        """Seeds Python and NumPy too."""
        os.environ["PYTHONHASHSEED"] = str(seed % 2**32)  # for the processes that this one starts
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self.seed(seed, deterministic)

    def seed_on_import(self, seed: int, undo: ExitStack) -> None:
        """For `--seed`: the script has just imported the framework, and has yet to configure it."""
        self.seed(seed, deterministic=True)

    def check_options(self, options: "Options", rank: int) -> None:
        """Raises TrainprobeError if a recording would refuse one of the `checked_options`."""
        return

    @abstractmethod
    def prepare_process(self, options: "Options", undo: ExitStack) -> Gate | None:
        """Installs what does not depend on the rank, such as `dropout=False`.

        It is called on every rank, recorded or not, since all must train alike.
        """

    def start_intervention(
        self, model: Any, options: "Options", rank: int, gate: Gate | None, undo: ExitStack
    ) -> Intervention | None:
        """For `widen`, `on_cpu` and `inputs_of`. It too is called on every rank."""
        return None

    @abstractmethod
    def start_recorder(self, request: RecordingRequest, undo: ExitStack) -> FrameworkRecorder: ...

    @abstractmethod
    def prepare_watch(self, model: Any, optimizer: Any, plan: "Plan") -> StartWatch:
        """Refuses wrong input, and returns the function that installs a monitor's hooks."""

    @abstractmethod
    def config_keeper(self, folder: Path, rank: int) -> "ConfigKeeper": ...

    @abstractmethod
    def checkpoint_tensors(
        self, models: Iterable[Any], optimizers: Iterable[Any]
    ) -> tuple[list["Held"], list["Held"]]:
        """What a checkpoint would hold of the models, and of the optimizers."""

    @abstractmethod
    def living(self) -> tuple[list[Any], list[Any]]:
        """All models and optimizers that the process has built."""

    @abstractmethod
    def weights(self, model: Any) -> Iterator[tuple[str, Weight]] | None:
        """Each with its name. None if `model` is not a model."""
