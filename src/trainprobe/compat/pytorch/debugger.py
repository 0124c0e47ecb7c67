"""msprobe's PrecisionDebugger for PyTorch, and the functions that go with it."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from trainprobe.compat.config import Config
from trainprobe.compat.dumping.debugger import BaseDebugger, current
from trainprobe.compat.monitor.grad_probe import GradProbe
from trainprobe.compat.pytorch import internals
from trainprobe.compat.pytorch.monitoring import PyTorch
from trainprobe.compat.pytorch.patching import stand_in
from trainprobe.compat.pytorch.steps import Steps
from trainprobe.schema.errors import TrainprobeError


class PrecisionDebugger(BaseDebugger):
    """Dumps what runs between `start` and `stop`. Arguments outrank the file at `config_path`.

    A process has one debugger, so its methods can be called on the class as well.
    """

    _framework, _model_type = "pytorch", (nn.Module, "torch.nn.Module")
    _steps: Steps

    @classmethod
    def save(cls, variable: Any, name: str, save_backward: bool = True) -> None:
        """At level debug, dump any nested value, and the gradients of its tensors."""
        if not torch.compiler.is_compiling():
            super().save(variable, name, save_backward)

    def _make_steps(self, config: Config) -> Steps:
        return Steps(config)

    def _probe(self, given: Any) -> Callable[[], None]:
        return GradProbe(self._steps.config, PyTorch, given, self._steps.number).session.close

    def _set_up(self) -> None:
        if self._steps.config.enable_dataloader:
            self._undo.enter_context(
                stand_in(internals.loader_iterator(), "__next__", self._around_batch)
            )

    def _around_batch(self, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        steps = self._steps
        if not steps.dumper.in_own_process():
            return original(*args, **kwargs)
        if steps.has_batch:
            steps.step()
        steps.has_batch = False
        batch = original(*args, **kwargs)
        steps.has_batch = True
        self.start()
        return batch


def module_dump(module: nn.Module, dump_name: str) -> None:
    """Dump `module` as `Module.<dump_name>.<Class>`, and no APIs until `module_dump_end`."""
    if not isinstance(module, nn.Module) or not isinstance(dump_name, str) or not dump_name:
        raise TrainprobeError("module_dump takes a torch.nn.Module and a name for its entries.")
    _steps().name_module(module, dump_name)


def module_dump_end() -> None:
    """Dump APIs again."""
    _steps().apis.muted = False


def _steps() -> Steps:
    return cast(Steps, current("pytorch")._steps)
