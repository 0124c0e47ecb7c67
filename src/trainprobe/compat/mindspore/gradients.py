"""Backward entries, from hooks on the nodes that autograd has made anyway.

No hook is put on a Cell or a Parameter: that would add nodes, and jit would compile it.
"""

import functools
from typing import Any, NamedTuple

from trainprobe.capture.mindspore.monitor.watching import gradients_of_weights
from trainprobe.compat.dumping.backward import CallBackward
from trainprobe.compat.dumping.dumper import BaseDumper
from trainprobe.compat.mindspore import internals
from trainprobe.compat.selection import Call


class Source(NamedTuple):
    """Where an input's gradient goes, as it was before the call."""

    shape: tuple[int, ...]
    edge: internals.Edge
    sequence_number: int


def source_of(tensor: Any) -> Source:
    number = internals.sequence_number(internals.node_of(tensor))
    return Source(tuple(tensor.shape), internals.edge_of(tensor), number)


class Backward(CallBackward):
    def __init__(
        self, dumper: BaseDumper, call: Call, sources: list[Source], outputs: list[Any]
    ) -> None:
        super().__init__(dumper, call, sources, outputs)
        targets: dict[internals.Edge, list[int]] = {}
        for slot, source in enumerate(sources):
            targets.setdefault(source.edge, []).append(slot)
        waiting = []
        for slot, output in enumerate(outputs):
            node, edge = internals.node_of(output), internals.edge_of(output)
            if node.is_leaf():
                continue
            if slots := targets.get(edge):
                self._handed_on[slot] = slots
                self._edges += 1
            node.register_prehook(dumper.hook(functools.partial(self._arrive, slot, edge[1])))
            waiting.append(node)
        # The call's own nodes were made after those of all its inputs.
        newest, seen = max((each.sequence_number for each in sources), default=-1), set()
        while waiting and targets:
            node = waiting.pop()
            if internals.sequence_number(node) <= newest or internals.identity(node) in seen:
                continue
            seen.add(internals.identity(node))
            reached: dict[internals.Edge, list[int]] = {}
            for position, (target, number) in enumerate(node.next_functions):
                if target is not None and (edge := (internals.identity(target), number)) in targets:
                    reached.setdefault(edge, []).append(position)
                elif target is not None:
                    waiting.append(target)
            for edge, positions in reached.items():
                # An API that is given one tensor twice reads it in that order, as in `x * x`.
                is_each = not call.is_module and len(positions) == len(targets[edge])
                for turn, position in enumerate(positions):
                    slots = [targets[edge][turn]] if is_each else targets[edge]
                    self._edges += 1
                    node.register_hook(dumper.hook(functools.partial(self._leave, position, slots)))

    def _listed(self, taken: list[Any], given: list[Any]) -> tuple[list[Any], list[Any]]:
        """For a primitive, msprobe lists only the gradients that came, from last to first."""
        if not self._call.stem.startswith("Primitive."):
            return taken, given
        return [x for x in taken if x is not None], [x for x in given[::-1] if x is not None]

    def _copied(self, gradient: Any) -> Any:
        return gradient * 1  # `clone` has no kernel on a CPU


class ParameterGradients:
    """An entry for each Cell with parameters, from what `grad` returns."""

    def __init__(self, dumper: BaseDumper) -> None:
        self._dumper = dumper
        self._owners: dict[str, tuple[Call, dict[str, Any]]] = {}

    def watch(self, call: Call, parameters: dict[str, Any]) -> None:
        self._owners.setdefault(call.stem, (call, parameters))

    def forget(self) -> None:
        self._owners = {}

    def write(self, weights: Any, result: Any) -> None:
        if (gradients := gradients_of_weights(weights, result)) is None:
            return
        dumper, by_weight = self._dumper, dict(zip(map(id, weights), gradients, strict=True))
        owners, self._owners = self._owners, {}
        for call, parameters in reversed(owners.values()):
            found = {name: by_weight[id(p)] for name, p in parameters.items() if id(p) in by_weight}
            name = f"{call.stem}.parameters_grad"
            if found and dumper.config.version != 8:
                name += f".{dumper.selection.number(name)}"
            if found and (entry := dumper.begin(call, "backward", name)):
                for short, gradient in found.items():
                    entry.fields[short] = [
                        dumper.values.describe(gradient, f"{name}.{short}", entry)
                    ]
                dumper.complete(entry)
            dumper.selection.ends(name)
