"""What a dump needs of MindSpore's autograd and files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import numpy as np

from trainprobe.capture.mindspore.private import unobserved
from trainprobe.compat.config import Config
from trainprobe.compat.dumping.dumper import BaseDumper
from trainprobe.compat.mindspore import internals
from trainprobe.compat.mindspore.values import Values


class Dumper(BaseDumper):
    suffix = ".npy"

    def __init__(self, config: Config) -> None:
        super().__init__(config, Values)

    def is_watching(self) -> bool:
        return super().is_watching() and not internals.is_tracing()

    def backward_pass(self) -> int:
        return internals.backward_pass()

    def after_backward(self, action: Callable[[], None]) -> None:
        internals.after_backward(self.hook(action))

    def hook(self, action: Callable[..., None]) -> Callable[..., None]:
        return self.in_this_step(action)

    def takes_gradient(self, tensor: Any) -> bool:
        return self.thread.with_grad and internals.node_of(tensor) is not None

    def _is_grad_enabled(self) -> bool:
        return bool(internals.executor.requires_grad())

    def _unobserved(self) -> AbstractContextManager[Any]:
        return unobserved()

    def _save(self, tensor: Any, file: BinaryIO) -> None:
        np.save(file, tensor)
