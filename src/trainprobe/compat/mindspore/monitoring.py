"""MindSpore, as msprobe's monitors see it. Measured tensors are NumPy arrays."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from trainprobe.capture.mindspore.module_hooks import follow_cell_calls
from trainprobe.capture.mindspore.monitor import names
from trainprobe.capture.mindspore.monitor.sampler import Sampler, values_of
from trainprobe.capture.mindspore.monitor.watching import MindSporeWatch
from trainprobe.capture.monitor.sampling import MOST_CALLS
from trainprobe.capture.monitor.watch import Owner
from trainprobe.capture.nested import Flattened
from trainprobe.capture.selection import PatternSet
from trainprobe.compat.dumping.stacks import Stacks
from trainprobe.compat.mindspore import internals
from trainprobe.compat.monitor.adapters import Chosen, Pipeline, PlaceRows
from trainprobe.compat.monitor.requests import Request
from trainprobe.schema.dtypes import is_discrete
from trainprobe.schema.errors import warn
from trainprobe.schema.history import ACTIVATION, ACTIVATION_GRADIENT, MOMENTS, Key

_MOMENTS = (("exp_avg", "moment1", "moments1"), ("exp_avg_sq", "moment2", "moments2"))
_MOST_LEAVES, _MOST_TENSORS = 1024, 16


class MindSpore:
    def __init__(self, model: Any, optimizer: Any, owner: Owner, place: PlaceRows) -> None:
        if isinstance(model, names.OPTIMIZERS):  # grad_probe is given nothing else
            model, optimizer = names.owners_of(model), model
        self.models = names.as_models(model) or []
        self.watch: Any = MindSporeWatch(self.models, names.as_optimizers(optimizer), {}, owner)
        self.sides = _CellSides(self.watch.sampler, place)

    def rank(self) -> int:
        return internals.place_in_job()[0]

    def pipeline(self, group: Any) -> Pipeline:
        rank, _, is_grouped = internals.place_in_job()
        if group is None or not is_grouped:
            return Pipeline(0, [rank])
        mates = list(ms.communication.get_process_group_ranks(group))
        return Pipeline(mates.index(rank), mates)

    def names(self) -> list[str]:
        cells, parameters = names.named_cells(self.models), names.named_parameters(self.models)
        return [name for name, _ in (*cells, *parameters.values())]

    def states(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        named = names.named_parameters(self.models)
        for optimizer in self.watch.optimizers:
            found = (
                next(filter(None, (getattr(optimizer, n, None) for n in each)), None)
                for each in _MOMENTS
            )
            moments = {kind: held for kind, held in zip(MOMENTS, found, strict=True) if held}
            for index, parameter in enumerate(optimizer.parameters):
                if id(parameter) in named and self.watch.sampler.wants(
                    name := named[id(parameter)][0]
                ):
                    yield name, {kind: held[index] for kind, held in moments.items()}, {}

    def floats(self, tensor: Any, dense: bool = False) -> Any:
        array = values_of(tensor)
        if array is None or is_discrete(array.dtype.name) or array.dtype.kind == "c":
            return None
        return array.astype(np.float32) if dense or array.itemsize < 4 else array

    def norm(self, values: Any) -> float:
        return float(np.linalg.norm(values.astype(np.float64).ravel()))

    def on_host(self, values: Any) -> NDArray[Any]:
        return np.asarray(values)

    def scalar(self, value: float) -> Any:
        return ms.Tensor(np.array(value, np.float32))

    def type_name(self, tensor: Any) -> str:
        return str(tensor.dtype.name).capitalize().replace("Bf", "BF").replace("Ui", "UI")

    def close(self) -> None:
        self.sides.patch.remove()
        self.watch.close()


class _CellSides:
    """An input's gradient is that of the tensor: with several readers, not one Cell's share."""

    def __init__(self, sampler: Sampler, place: PlaceRows) -> None:
        self._sampler, self._place, self.stacks = sampler, place, dict[str, str]()
        self._cells: dict[int, tuple[str, Any, bool, bool]] = {}
        self._turns, self._epoch, self._request = Counter[str](), 0, Request()
        self._is_told = False
        # Once and for all: a wrapper that has been put on top keeps calling this one.
        self.patch = follow_cell_calls(self._around)

    def look(self, models: Sequence[Any], chosen: Chosen, request: Request) -> None:
        if (chosen.linear or chosen.attention) and not self._is_told:
            self._is_told = True
            warn("recording_l2_features is not measured under MindSpore. The other measures are")
        tests = [PatternSet("targets", each) for each in (chosen.forward, chosen.backward)]
        self._request = request
        for path, cell in names.named_cells(models) if any(tests) else ():
            forward, backward = (bool(test) and test.matches([path]) for test in tests)
            if forward or backward:
                self._cells[id(cell)] = path, cell, forward, backward

    def remove(self) -> None:
        self._cells, self._turns, self._epoch = {}, Counter(), self._epoch + 1

    def _around(self, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        known, sampler = self._cells.get(id(args[0])), self._sampler
        is_training = known and internals.executor.requires_grad() and not internals.is_tracing()
        if not known or not is_training or internals.backward_pass() != -1:
            return original(*args, **kwargs)
        turn, self._turns[known[0]] = self._turns[known[0]], self._turns[known[0]] + 1
        keys: list[Key] = []
        if turn < MOST_CALLS:
            sampler.guarded(self._measure, known, "input", turn, (args[1:], kwargs), keys)
        output = original(*args, **kwargs)
        if turn < MOST_CALLS:
            sampler.guarded(self._measure, known, "output", turn, output, keys)
            self._place(keys * known[2])
        return output

    def _measure(self, known: Any, side: str, turn: int, value: Any, keys: list[Key]) -> None:
        path, _, forward, backward = known
        if self._request.with_stacks and path not in self.stacks:
            self.stacks[path] = "\n".join(Stacks().capture(sys._getframe(1))[0])
        leaves = Flattened(lambda each: isinstance(each, ms.Tensor), _MOST_LEAVES, False)
        leaves.add("", value)
        tensors = leaves.tensors[:_MOST_TENSORS]
        for number, tensor in enumerate(tensors):
            key = Key(ACTIVATION, f"{path}.{side}" + f"_{number}" * (len(tensors) > 1), turn)
            if forward:
                self._sampler.tensor(key, tensor)
                keys += [key] * (side == "output" or not self._request.inputs_first)
            node = internals.node_of(tensor) if backward else None
            if node is not None and not node.is_leaf():
                own, slot = key._replace(kind=ACTIVATION_GRADIENT), internals.edge_of(tensor)[1]
                node.register_prehook(functools.partial(self._arrive, self._epoch, own, slot))

    def _arrive(self, epoch: int, key: Key, slot: int, gradients: Sequence[Any]) -> None:
        if epoch == self._epoch:
            self._sampler.guarded(self._sampler.tensor, key, gradients[slot])
