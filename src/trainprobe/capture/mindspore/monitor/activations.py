"""Measures what Cells take and give, and the gradients of that."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import mindspore as ms

from trainprobe.capture.mindspore.monitor.names import named_cells
from trainprobe.capture.mindspore.monitor.sampler import Sampler, values_of
from trainprobe.capture.module_tree import joined
from trainprobe.capture.monitor import health
from trainprobe.capture.monitor.sampling import MOST_CALLS, MOST_TENSORS
from trainprobe.capture.nested import Flattened
from trainprobe.schema.history import ACTIVATION, ACTIVATION_GRADIENT, Key

_MOST_LEAVES = 1024


class Activations:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.paths: dict[int, tuple[str, Any]] = {}
        self._turns: Counter[str] = Counter()
        self._seen_in_forward: set[str] = set()

    def look(self, models: Sequence[Any]) -> None:
        self.paths = {id(c): (p, c) for p, c in named_cells(models) if self._sampler.wants(p)}
        self._turns, self._seen_in_forward = Counter(), set()

    def after_call(self, cell: Any, inputs: Any, output: Any, is_repeat: bool) -> None:
        """`is_repeat`: backward has called it, to recompute what was not kept."""
        path = self.paths[id(cell)][0]
        if self._turns[path] < MOST_CALLS and not (is_repeat and path in self._seen_in_forward):
            if not is_repeat:
                self._seen_in_forward.add(path)
            self._turns[path] += 1
            self._measure(path, self._turns[path] - 1, _floats(inputs), _floats(output))

    def _measure(self, path: str, turn: int, inputs: list[Any], outputs: list[Any]) -> None:
        sampler, measures = self._sampler, self._sampler.measures

        def key(side: str, index: int = 0) -> Key:
            return Key(ACTIVATION, joined(path, side + str(index or "")), turn)

        for side, tensors in ("input", inputs * ("inputs" in measures)), ("output", outputs):
            for index, tensor in enumerate(tensors):
                if "activations" in measures or side == "input":
                    sampler.tensor(key(side, index), tensor)
                if "activation_gradients" in measures and _is_computed(tensor):
                    own = key(side, index)._replace(kind=ACTIVATION_GRADIENT)
                    tensor.register_hook(functools.partial(self._on_gradient, own))
        if "spread" in measures and inputs and inputs[0].ndim:
            if (first := values_of(inputs[0])) is not None:
                sampler.numbers(key("input"), health.spread, first)
        if "similarity" in measures and outputs and outputs[0].ndim == 3:
            if (first := values_of(outputs[0])) is not None and first.shape[1] > 1:
                sampler.numbers(key("output"), health.similarity, first)

    def _on_gradient(self, key: Key, gradient: Any) -> None:
        self._sampler.guarded(self._sampler.tensor, key, gradient)


def _is_computed(tensor: Any) -> bool:
    """A hook on a leaf would outlive the step, and jit would compile it."""
    node = getattr(tensor, "_grad_node", None)
    return node is not None and not node.is_leaf() and not isinstance(tensor, ms.Parameter)


def _floats(values: Any) -> list[Any]:
    leaves = Flattened(lambda each: isinstance(each, ms.Tensor), _MOST_LEAVES, False)
    leaves.add("", values)
    return [x for x in leaves.tensors if x.dtype in ms.dtype.float_type][:MOST_TENSORS]
