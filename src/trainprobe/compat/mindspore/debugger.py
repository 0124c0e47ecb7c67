"""msprobe's PrecisionDebugger for MindSpore."""

from collections.abc import Callable
from typing import Any

from mindspore import nn

from trainprobe.compat.config import Config
from trainprobe.compat.dumping.debugger import BaseDebugger
from trainprobe.compat.mindspore.monitoring import MindSpore
from trainprobe.compat.mindspore.steps import KernelSteps, Steps
from trainprobe.compat.monitor.grad_probe import GradProbe


class PrecisionDebugger(BaseDebugger):
    """Dumps what runs between `start` and `stop`. Arguments outrank the file at `config_path`.

    A process has one debugger, so its methods can be called on the class as well. At level L2 it
    sets up the kernel dump of graph mode: construct it before the first graph is compiled.
    """

    _framework, _model_type = "mindspore", (nn.Cell, "mindspore.nn.Cell")

    def _make_steps(self, config: Config) -> Steps:
        return KernelSteps(config) if config.dumps_kernels else Steps(config)

    def _probe(self, given: Any) -> Callable[[], None]:
        """It is given the optimizer."""
        return GradProbe(self._steps.config, MindSpore, given, self._steps.number).session.close
