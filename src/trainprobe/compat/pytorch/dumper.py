"""What a dump needs of PyTorch's autograd and files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import torch

from trainprobe.capture.torch_base import private
from trainprobe.compat.config import Config
from trainprobe.compat.dumping.dumper import BaseDumper
from trainprobe.compat.pt_files import write_tensor
from trainprobe.compat.pytorch import internals
from trainprobe.compat.pytorch.seen_nodes import SeenNodes
from trainprobe.compat.pytorch.values import Values


class Dumper(BaseDumper):
    suffix = ".pt"

    def __init__(self, config: Config) -> None:
        super().__init__(config, Values)
        self.nodes = SeenNodes()

    def close_step(self, problem: str = "") -> None:
        super().close_step(problem)
        self.nodes.next_step()

    def backward_pass(self) -> int:
        return int(private.graph_task())

    def after_backward(self, action: Callable[[], None]) -> None:
        internals.after_backward(self.hook(action))

    def hook(self, action: Callable[..., None]) -> Callable[..., None]:
        guarded = self.in_this_step(action)

        def hook(*args: Any) -> None:
            if not torch.compiler.is_compiling():
                guarded(*args)

        return torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-any-return]

    def takes_gradient(self, tensor: Any) -> bool:
        return bool(
            tensor.requires_grad and not (tensor.is_nested or private.is_functorch_wrapper(tensor))
        )

    def _is_grad_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def _unobserved(self) -> AbstractContextManager[Any]:
        return private.unobserved()

    def _save(self, tensor: Any, file: BinaryIO) -> None:
        write_tensor(tensor, file)
