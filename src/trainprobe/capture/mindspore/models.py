"""The recorded models: their Cells' names, weights and buffers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mindspore import nn

from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.monitor.names import OPTIMIZERS, instances, unwrapped
from trainprobe.capture.module_tree import Entry, ModuleTree, simple_settings
from trainprobe.capture.nested import storable_text
from trainprobe.capture.selection import Selection
from trainprobe.schema.records import Module

# A Parameter that does not learn is MindSpore's way to write a buffer, unless it has such a name.
_WEIGHTS = frozenset(("weight", "bias", "gamma", "beta", "embedding_table"))
_PYTORCH_NAMES = {"epsilon": "eps", "group": "groups"}
_NO_SETTINGS = frozenset(
    "training requires_grad is_top_cell arguments_key grad_ops_label has_bprop phase_cache "
    "parallel_mode".split()
)


class Models(ModuleTree):
    def __init__(
        self, add: Callable[[Module], int], selection: Selection, given: Sequence[Any] | None
    ) -> None:
        super().__init__(add, selection, None if given is None else list(map(unwrapped, given)))
        self.rescan()

    def tensors(self, buffers: bool) -> list[tuple[Entry, str, Any]]:
        return [
            (entry, storable_text(name), tensor)
            for entry in self.by_index
            if (cell := entry.module()) is not None
            for name, tensor in private.own_tensors(cell)
            if (getattr(tensor, "requires_grad", False) or name in _WEIGHTS) != buffers
        ]

    def addresses(self) -> Iterator[int]:
        return (each.data_ptr() for _, _, each in self.tensors(False) if not each.has_init)

    def _children(self, module: Any) -> Iterator[tuple[str, Any]]:
        children = ((name, unwrapped(child)) for name, child in private.children(module))
        return (each for each in children if not isinstance(each[1], OPTIMIZERS))

    def _describe(self, module: Any) -> tuple[str, dict[str, Any]]:
        return type(module).__name__, simple_settings(
            (_PYTORCH_NAMES.get(name, name), value)
            for name, value in vars(module).items()
            if not (name.startswith("_") or name.endswith("_init") or name in _NO_SETTINGS)
        )

    def _is_model(self, module: Any) -> bool:
        """As opposed to a loss, or to a Cell that holds an optimizer and runs a whole step."""
        if unwrapped(module) is not module:
            return False
        cells = [each for _, each in module.cells_and_names()]
        holders = (c for c in cells if not type(c).__module__.startswith("mindspore.nn.wrap."))
        has_weights = any(map(private.own_tensors, holders))
        return has_weights and not any(isinstance(each, OPTIMIZERS) for each in cells)

    def _possible_parents(self) -> Iterator[Any]:
        built = (each for each in instances(nn.Cell) if "_cells" in vars(each))
        return filter(self._is_model, built)
