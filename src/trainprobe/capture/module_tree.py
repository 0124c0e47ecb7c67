"""The recorded models as a tree of named modules, whichever framework they belong to."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from trainprobe.capture.nested import storable, storable_text
from trainprobe.capture.selection import Choice, Selection
from trainprobe.schema.records import NONE, Module

_MAX_HEAP_SEARCHES = 8  # each takes a tenth of a second in a large process
_SIMPLE = (bool, int, float, str)


@dataclass(slots=True)
class Entry:
    module: weakref.ref[Any]
    index: int
    model: int
    parent: int
    path: str
    choice: Choice
    class_name: str
    place: int = NONE  # of its latest call


Member = tuple[Entry | None, str, Any]  # a weight or buffer, with its holder and its name there


def joined(path: str, name: str) -> str:
    return storable_text(f"{path}.{name}" if path else name)


def simple_settings(attributes: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Attributes such as `eps`, which explain a difference when operators are not recorded."""
    return {
        name: [storable(item) for item in value] if isinstance(value, tuple) else storable(value)
        for name, value in attributes
        if isinstance(value, _SIMPLE)
        or (isinstance(value, tuple) and len(value) < 9 and all(type(v) is int for v in value))
    }


class ModuleTree(ABC):
    """Holds modules weakly: a model that the script drops must be freed."""

    def __init__(
        self, add: Callable[[Module], int], selection: Selection, given: Sequence[Any] | None
    ) -> None:
        """The models are first walked by `rescan`, or when a module is looked for."""
        self._add, self._selection, self._discovers = add, selection, given is None
        self._roots = [weakref.ref(model) for model in given or ()]
        self.entries: dict[int, Entry] = {}
        self.by_index: list[Entry] = []
        self._heap_searches = 0

    def find(self, module: Any) -> Entry | None:
        if not self.by_index:
            self.rescan()
        entry = self.entries.get(id(module))
        return entry if entry is not None and entry.module() is module else None

    def discover(self, module: Any) -> Entry | None:
        """Take an unknown module for a model, or part of one, if it has weights."""
        if not self._discovers or not self._is_model(module):
            return None
        self._roots.append(weakref.ref(self._outermost(module)))
        self.rescan()
        return self.find(module)

    def rescan(self) -> None:
        """Modules may have been added or replaced since the last look."""
        for model, root in enumerate(self._roots):
            if (module := root()) is not None:
                self._scan(module, model, (), NONE, set())

    def choose_again(self) -> None:
        for entry in self.by_index:
            entry.choice = self._selection.module(entry.path, self.choice(entry.parent))

    def choice(self, index: int) -> Choice:
        return self._selection.outside if index == NONE else self.by_index[index].choice

    def roots(self) -> list[Any]:
        return [module for root in self._roots if (module := root()) is not None]

    @abstractmethod
    def tensors(self, buffers: bool) -> list[tuple[Entry, str, Any]]:
        """Tied weights are listed under each of their names."""

    @abstractmethod
    def _children(self, module: Any) -> Iterable[tuple[str, Any]]: ...

    @abstractmethod
    def _describe(self, module: Any) -> tuple[str, dict[str, Any]]:
        """Its class's name, and its settings."""

    @abstractmethod
    def _is_model(self, module: Any) -> bool: ...

    @abstractmethod
    def _possible_parents(self) -> Iterable[Any]:
        """Of all modules in the process."""

    def _scan(
        self, module: Any, model: int, names: tuple[str, ...], parent: int, seen: set[int]
    ) -> None:
        seen.add(id(module))
        entry = self.entries.get(id(module))
        if entry is None or entry.module() is not module:
            path, name = reduce(joined, names, ""), storable_text("".join(names[-1:]))
            class_name, settings = self._describe(module)
            index = self._add(Module(model, path, name, parent, class_name, settings))
            choice = self._selection.module(path, self.choice(parent))
            entry = Entry(weakref.ref(module), index, model, parent, path, choice, class_name)
            self.entries[id(module)] = entry
            self.by_index.append(entry)
        for name, child in self._children(module):
            if child is not None and id(child) not in seen:
                self._scan(child, model, (*names, name), entry.index, seen)

    def _outermost(self, module: Any) -> Any:
        """Scripts call `model.encoder(x)` or `model.forward(x)`, and nothing sees `model`."""
        if self._heap_searches >= _MAX_HEAP_SEARCHES:
            return module
        self._heap_searches += 1
        parents = {
            id(child): parent
            for parent in self._possible_parents()
            for _, child in self._children(parent)
        }
        while id(module) in parents:
            module = parents.pop(id(module))
        return module
