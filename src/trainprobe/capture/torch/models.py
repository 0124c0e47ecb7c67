"""The recorded PyTorch models, and who owns each parameter."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from trainprobe.capture.module_tree import Entry, ModuleTree, simple_settings
from trainprobe.capture.selection import Selection
from trainprobe.capture.torch_base import private
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Module

_PLAIN = (torch.Tensor, nn.Parameter)
_NO_SETTINGS = ("training", "call_super_init", "dump_patches")


def as_models(given: Any) -> Sequence[torch.nn.Module] | None:
    models = list(given) if isinstance(given, list | tuple) else [given]
    if given is not None and not all(isinstance(model, torch.nn.Module) for model in models):
        raise TrainprobeError(
            f"the model must be a torch.nn.Module, a list of them, or None, not "
            f"{type(given).__name__}. Call record(model, folder)."
        )
    return None if given is None else models


class Models(ModuleTree):
    def __init__(
        self, add: Callable[[Module], int], selection: Selection, given: Sequence[nn.Module] | None
    ) -> None:
        super().__init__(add, selection, given)
        self.owners: dict[int, Entry] = {}
        self._parameter_memory: set[int] | None = None  # until it is needed

    def rescan(self) -> None:
        super().rescan()
        self._parameter_memory = None
        self.owners = {id(each): entry for entry, _, each in reversed(self.tensors(buffers=False))}

    def owner(self, parameter: torch.Tensor) -> tuple[int, int]:
        """Module and place."""
        entry = self.owners.get(id(parameter))
        return (entry.index, entry.place) if entry else (NONE, NONE)

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        """Also through `.data`."""
        if self._parameter_memory is None:
            self._parameter_memory = {_address(each) for _, _, each in self.tensors(buffers=False)}
        return id(tensor) in self.owners or 0 != _address(tensor) in self._parameter_memory

    def modules(self) -> Iterator[nn.Module]:
        return (module for entry in self.by_index if (module := entry.module()) is not None)

    def tensors(self, buffers: bool) -> list[tuple[Entry, str, torch.Tensor]]:
        table_of = private.tensor_table(buffers)
        return [
            (entry, name, tensor)
            for entry in self.by_index
            if (module := entry.module()) is not None and (table := table_of(module))
            for name, tensor in table.items()
            if type(tensor) in _PLAIN or (tensor is not None and not nn.parameter.is_lazy(tensor))
        ]

    _children = staticmethod(private.own_children)

    def _describe(self, module: nn.Module) -> tuple[str, dict[str, Any]]:
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        name = getattr(module, "original_name", None) if is_scripted else None
        public = (
            item
            for item in vars(module).items()
            if not item[0].startswith(("_", "ds_")) and item[0] not in _NO_SETTINGS
        )
        return str(name or type(module).__name__), simple_settings(public)

    def _is_model(self, module: nn.Module) -> bool:
        return next(module.parameters(), None) is not None

    def _possible_parents(self) -> Iterator[nn.Module]:
        return living_modules()


def living_modules() -> Iterator[nn.Module]:
    """All that the process has built."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return (each for each in modules if "_modules" in vars(each))


def _address(tensor: torch.Tensor) -> int:
    plain = type(tensor) in _PLAIN and tensor.layout is torch.strided
    try:
        return tensor.data_ptr() if plain else 0
    except RuntimeError:  # it has no storage
        return 0
