"""The recorded models: their Cells' names, weights and buffers."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mindspore import nn

from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.monitor.names import OPTIMIZERS, instances, joined, unwrapped
from trainprobe.capture.nested import storable, storable_text
from trainprobe.capture.selection import Choice, Selection
from trainprobe.schema.records import NONE, Module

_MAX_HEAP_SEARCHES = 8  # each takes a tenth of a second in a large process
# A Parameter that does not learn is MindSpore's way to write a buffer, unless it has such a name.
_WEIGHTS = frozenset(("weight", "bias", "gamma", "beta", "embedding_table"))
_PYTORCH_NAMES = {"epsilon": "eps", "group": "groups"}
_NO_SETTINGS = frozenset(
    "training requires_grad is_top_cell arguments_key grad_ops_label has_bprop phase_cache "
    "parallel_mode".split()
)


@dataclass(slots=True)
class Entry:
    cell: weakref.ref[Any]
    index: int
    parent: int
    path: str
    class_name: str
    choice: Choice
    place: int = NONE  # of its latest call


Member = tuple[Entry | None, str, Any]


class Models:
    """Holds Cells weakly: a model that the script drops must be freed."""

    def __init__(
        self, add: Callable[[Module], int], selection: Selection, given: Sequence[Any] | None
    ) -> None:
        self._add, self._selection, self._discovers = add, selection, given is None
        self._roots = [weakref.ref(unwrapped(model)) for model in given or ()]
        self._entries: dict[int, Entry] = {}
        self._by_index: list[Entry] = []
        self._heap_searches = 0
        self.rescan()

    def find(self, cell: Any) -> Entry | None:
        entry = self._entries.get(id(cell))
        return entry if entry is not None and entry.cell() is cell else None

    def discover(self, cell: Any) -> Entry | None:
        """Take an unknown Cell for a model, or part of one, if it has weights."""
        if not self._discovers or unwrapped(cell) is not cell or not _is_network(cell):
            return None
        self._roots.append(weakref.ref(self._outermost(cell)))
        self.rescan()
        return self.find(cell)

    def rescan(self) -> None:
        """Cells may have been added or replaced since the last look."""
        for model, root in enumerate(self._roots):
            if (cell := root()) is not None:
                self._scan(cell, model, "", "", None, set())

    def choose_again(self) -> None:
        for entry in self._by_index:
            entry.choice = self._selection.module(entry.path, self.choice(entry.parent))

    def choice(self, index: int) -> Choice:
        return self._selection.outside if index == NONE else self._by_index[index].choice

    def roots(self) -> list[Any]:
        return [cell for root in self._roots if (cell := root()) is not None]

    def tensors(self, buffers: bool) -> Iterator[tuple[Entry, str, Any]]:
        """Tied weights are listed under each of their names."""
        for entry in self._by_index:
            if (cell := entry.cell()) is not None:
                for name, tensor in private.own_tensors(cell):
                    learns = getattr(tensor, "requires_grad", False) or name in _WEIGHTS
                    if learns != buffers:
                        yield entry, storable_text(name), tensor

    def addresses(self) -> Iterator[int]:
        return (each.data_ptr() for _, _, each in self.tensors(False) if not each.has_init)

    def _scan(
        self, cell: Any, model: int, path: str, name: str, parent: Entry | None, seen: set[int]
    ) -> None:
        if id(cell) in seen or isinstance(cell, OPTIMIZERS):
            return
        seen.add(id(cell))
        entry = self.find(cell)
        if entry is None:
            above, class_name = parent.index if parent else NONE, type(cell).__name__
            index = self._add(Module(model, path, name, above, class_name, _settings(cell)))
            choice = self._selection.module(path, self.choice(above))
            entry = Entry(weakref.ref(cell), index, above, path, class_name, choice)
            self._entries[id(cell)] = entry
            self._by_index.append(entry)
        for name, child in private.children(cell):
            self._scan(
                unwrapped(child), model, joined(path, name), storable_text(name), entry, seen
            )

    def _outermost(self, cell: Any) -> Any:
        """Scripts call `model.encoder(x)` or `model.construct(x)`, and nothing sees `model`."""
        if self._heap_searches >= _MAX_HEAP_SEARCHES:
            return cell
        self._heap_searches += 1
        built = (each for each in instances(nn.Cell) if "_cells" in vars(each))
        parents = {
            id(child): parent
            for parent in built
            if unwrapped(parent) is parent and _is_network(parent)
            for _, child in private.children(parent)
        }
        while id(cell) in parents:
            cell = parents.pop(id(cell))
        return cell


def _is_network(cell: Any) -> bool:
    """As opposed to a loss, or to a Cell that holds an optimizer and runs a whole step."""
    cells = [each for _, each in cell.cells_and_names()]
    holders = (c for c in cells if not type(c).__module__.startswith("mindspore.nn.wrap."))
    has_weights = any(map(private.own_tensors, holders))
    return has_weights and not any(isinstance(each, OPTIMIZERS) for each in cells)


def _settings(cell: Any) -> dict[str, Any]:
    """Attributes such as `eps`, which explain a difference when operators are not recorded."""
    return {
        _PYTORCH_NAMES.get(name, name): (
            [storable(item) for item in value] if isinstance(value, tuple) else storable(value)
        )
        for name, value in vars(cell).items()
        if not (name.startswith("_") or name.endswith("_init") or name in _NO_SETTINGS)
        if isinstance(value, bool | int | float | str)
        or (isinstance(value, tuple) and len(value) < 9 and all(type(v) is int for v in value))
    }
