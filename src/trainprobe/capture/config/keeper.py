"""Keeps a training's configuration beside its run, once the script has started to train."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from trainprobe.capture.config import files
from trainprobe.capture.nested import storable_text
from trainprobe.capture.signals import pass_on_if_from_handler
from trainprobe.schema.config import Configuration, Settings
from trainprobe.schema.errors import warn
from trainprobe.store.config import write_config

MAX_OPTIMIZERS = 8  # some trainings have one for each parameter
_MAX_GROUPS = 256


class ConfigKeeper(ABC):
    """A failure is a warning."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._directory = files.working_directory()
        self._config: Configuration | None = None
        self._tried = False
        self._optimizers: list[int] = []

    def take(self, moment: str, models: Sequence[Any], in_forward: bool = False) -> None:
        """Only the first call counts."""
        if not self._tried:
            self._tried = True
            self._write(lambda: self._take(moment, models, in_forward))

    def add_optimizer(self, optimizer: Any) -> None:
        """At its first update, before a schedule has moved on."""
        known, config = self._optimizers, self._config
        if config is None or id(optimizer) in known or len(known) >= MAX_OPTIMIZERS:
            return

        def extended() -> Configuration:
            with files.noting_failure(config, "optimizers"):
                found = self._optimizer(optimizer, len(known) - 1)
                config.optimizers = (config.optimizers or {}) | found
            return config

        known.append(id(optimizer))
        self._write(extended)

    @abstractmethod
    def _take(self, moment: str, models: Sequence[Any], in_forward: bool) -> Configuration: ...

    @abstractmethod
    def _optimizer(self, optimizer: Any, index: int) -> Settings: ...

    def _unobserved(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _write(self, make: Callable[[], Configuration]) -> None:
        try:
            with self._unobserved():
                config = make()
            write_config(self._folder, self._rank, config)
            self._config = config
        except Exception as error:
            pass_on_if_from_handler(error)
            warn_not_kept(error)


def warn_not_kept(error: Exception) -> None:
    warn(f"the configuration was not kept ({str(error).rstrip('.')}). The training goes on.")


def fill(config: Configuration, parts: Mapping[str, Callable[[], object]]) -> None:
    """A part that fails is listed as a gap."""
    for name, take in parts.items():
        with files.noting_failure(config, name):
            setattr(config, name, take())


def optimizer_settings(
    optimizer: object,
    index: int,
    groups: Sequence[Any],
    texts: Callable[[Any], Iterable[tuple[object, str]]],
) -> Settings:
    """`texts` gives a group's settings by name."""
    prefix = f"optimizer {index}, " if index else ""
    found = {f"{prefix}class": type(optimizer).__name__, f"{prefix}groups": str(len(groups))}
    for number, group in enumerate(groups[:_MAX_GROUPS]):
        for key, text in texts(group):
            name = storable_text(f"{prefix}group {number}: {key}")
            found[name] = storable_text(text)
    return found
