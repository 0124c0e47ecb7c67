"""`ConfigChecker`."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from trainprobe.capture.config.files import add_file
from trainprobe.capture.torch.config import (
    batch_samples,
    never_raising,
    take_config,
    weight_samples,
)
from trainprobe.capture.torch.models import as_models
from trainprobe.capture.torch.module_hooks import ModuleHooks, call_arguments
from trainprobe.capture.torch.settings import rank_and_world_size
from trainprobe.compat.config_check.packing import add_script_settings, write_pack
from trainprobe.compat.config_check.random_calls import RandomCalls
from trainprobe.schema.config import FIRST_CALLS, Configuration
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path

_Path = str | os.PathLike[str]
_random_calls = RandomCalls()


class ConfigChecker:
    """Writes the configuration to a pack now, and at each of the model's first three calls.

    Args:
        model: Its first weights and batches are added.
        shell_path: Launch scripts, and configuration files.
        output_zip_path: All ranks give the same one. An earlier pack there is replaced.
    """

    def __init__(
        self,
        model: Any = None,
        shell_path: _Path | Sequence[_Path] | None = None,
        output_zip_path: _Path = "./config_check_pack.zip",
        fmk: str = "pytorch",
    ) -> None:
        _check_framework(fmk)
        self._models = as_models(model) or ()
        given = [shell_path] if isinstance(shell_path, str | os.PathLike) else shell_path or ()
        self._files = [user_path(path).absolute() for path in given]
        self._path = user_path(output_zip_path).absolute()
        self._directory, self._process, self._calls = Path.cwd(), os.getpid(), 0
        self._config = self._take(in_forward=False)
        if not self._models:
            _random_calls.finish(self._config)
        self._write()
        if self._models:
            self._hook = ModuleHooks(self._before)

    @staticmethod
    def apply_patches(fmk: str = "pytorch") -> None:
        """Count the calls of random functions, from now until the model's first call."""
        _check_framework(fmk)
        _random_calls.start()

    def _take(self, in_forward: bool) -> Configuration:
        moment = "the start of step 0" if in_forward else "a snapshot"
        config = take_config(self._path, moment, self._models, (), self._directory, in_forward)
        for path in self._files:
            add_file(config, path)
        add_script_settings(config)
        return config

    def _write(self) -> None:
        write_pack(self._path, rank_and_world_size()[0], self._config)

    def _before(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        if module is self._models[0]:
            self._calls += 1
            if self._calls >= FIRST_CALLS:
                self._hook.remove()
            if os.getpid() == self._process:
                with never_raising():
                    self._add_call(self._calls - 1, args, frame)

    def _add_call(self, call: int, args: Any, frame: FrameType) -> None:
        if not call:
            try:
                self._config = self._take(in_forward=True)
            finally:
                _random_calls.finish(self._config)
            self._config.weights = weight_samples(self._models, 0)
        batch = batch_samples(call_arguments(args, frame), call)
        self._config.batches = [*(self._config.batches or ()), *batch]
        self._write()


def _check_framework(name: object) -> None:
    if name != "pytorch":
        raise TrainprobeError(
            f"ConfigChecker: fmk is {name!r}, and only 'pytorch' is supported. For MindSpore, "
            "`trainprobe msprobe config_check -d` packs the environment and the scripts."
        )
