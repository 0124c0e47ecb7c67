"""The recorded models: their modules' names, and who owns each parameter."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainprobe.capture.nested import storable, storable_text
from trainprobe.capture.selection import Choice, Selection
from trainprobe.capture.torch import private
from trainprobe.schema.records import NONE, Module

_MAX_HEAP_SEARCHES = 8  # each takes a tenth of a second in a large process


@dataclass(slots=True)
class Entry:
    module: weakref.ref[nn.Module]
    index: int
    model: int
    parent: int
    path: str
    class_name: str
    choice: Choice
    place: int = NONE  # of its latest call


class Models:
    """Holds modules weakly: a model that the script drops must be freed."""

    def __init__(
        self, add: Callable[[Module], int], selection: Selection, given: Sequence[nn.Module] | None
    ) -> None:
        self._add, self._selection = add, selection
        self._discovers = given is None
        self._roots = [weakref.ref(model) for model in given or ()]
        self._entries: dict[int, Entry] = {}
        self._by_index: list[Entry] = []
        self._owners: dict[int, Entry] = {}
        self._parameter_memory: set[int] = set()
        self._heap_searches = 0
        self.rescan()

    def find(self, module: nn.Module) -> Entry | None:
        entry = self._entries.get(id(module))
        return entry if entry is not None and entry.module() is module else None

    def discover(self, module: nn.Module) -> Entry | None:
        """Take an unknown module for a model, or part of one, if it has weights."""
        if not self._discovers or next(module.parameters(), None) is None:
            return None
        self._roots.append(weakref.ref(self._outermost(module)))
        self.rescan()
        return self.find(module)

    def rescan(self) -> None:
        """Modules may have been added or replaced since the last look."""
        for model, root in enumerate(self._roots):
            if (module := root()) is not None:
                self._scan(module, model, "", "", None, set())
        self._owners, self._parameter_memory = {}, set()
        for entry, _, parameter in self.tensors(buffers=False):
            self._owners.setdefault(id(parameter), entry)
            self._parameter_memory.add(_address(parameter))

    def choose_again(self) -> None:
        for entry in self._by_index:
            entry.choice = self._selection.module(entry.path, self.choice(entry.parent))

    def choice(self, index: int) -> Choice:
        return self._selection.outside if index == NONE else self._by_index[index].choice

    def owner(self, parameter: torch.Tensor) -> tuple[int, int]:
        """Module and place."""
        entry = self._owners.get(id(parameter))
        return (entry.index, entry.place) if entry else (NONE, NONE)

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        """Also through `.data`."""
        return id(tensor) in self._owners or 0 != _address(tensor) in self._parameter_memory

    def roots(self) -> Iterator[nn.Module]:
        return (module for root in self._roots if (module := root()) is not None)

    def modules(self) -> Iterator[nn.Module]:
        return (module for entry in self._by_index if (module := entry.module()) is not None)

    def tensors(self, buffers: bool) -> Iterator[tuple[Entry, str, torch.Tensor]]:
        """Tied weights are listed under each of their names."""
        for entry in self._by_index:
            if (module := entry.module()) is not None:
                for name, tensor in private.own_tensors(module, buffers):
                    if tensor is not None and not nn.parameter.is_lazy(tensor):
                        yield entry, name, tensor

    def _scan(
        self,
        module: nn.Module,
        model: int,
        path: str,
        name: str,
        parent: Entry | None,
        seen: set[int],
    ) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        entry = self.find(module)
        if entry is None:
            class_name = getattr(module, "original_name", None) or type(module).__name__
            index = parent.index if parent else NONE
            record = Module(model, path, name, index, str(class_name), _settings(module))
            choice = self._selection.module(
                path, parent.choice if parent else self._selection.outside
            )
            index = self._add(record)
            entry = Entry(
                weakref.ref(module), index, model, record.parent, path, record.class_name, choice
            )
            self._entries[id(module)] = entry
            self._by_index.append(entry)
        for name, child in module.named_children():
            name = storable_text(name)
            self._scan(child, model, f"{path}.{name}" if path else name, name, entry, seen)

    def _outermost(self, module: nn.Module) -> nn.Module:
        """Scripts call `model.encoder(x)` or `model.forward(x)`, and no hook sees `model`."""
        if self._heap_searches >= _MAX_HEAP_SEARCHES:
            return module
        self._heap_searches += 1
        parents: dict[int, nn.Module] = {}
        for candidate in gc.get_objects():
            if issubclass(type(candidate), nn.Module) and "_modules" in vars(candidate):
                parents.update((id(child), candidate) for child in candidate.children())
        while id(module) in parents:
            module = parents.pop(id(module))
        return module


def _settings(module: nn.Module) -> dict[str, Any]:
    """Attributes such as `eps`, which explain a difference when operators are not recorded."""
    simple = bool | int | float | str
    return {
        name: [storable(item) for item in value] if isinstance(value, tuple) else storable(value)
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in ("training", "call_super_init", "dump_patches")
        if isinstance(value, simple)
        or (isinstance(value, tuple) and len(value) < 9 and all(type(v) is int for v in value))
    }


def _address(tensor: torch.Tensor) -> int:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    try:
        return tensor.data_ptr() if plain else 0
    except RuntimeError:  # it has no storage
        return 0
