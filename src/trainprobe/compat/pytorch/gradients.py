"""Backward entries, from hooks on the nodes that autograd has made anyway.

A node of our own at a module's edge would change the order in which gradients are added, and so
their bits. No hook refers to a node: that cycle would keep the graph alive.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from trainprobe.capture.torch_base import private
from trainprobe.compat.dumping.backward import CallBackward
from trainprobe.compat.dumping.values import Entry
from trainprobe.compat.pytorch import internals
from trainprobe.compat.pytorch.dumper import Dumper
from trainprobe.compat.pytorch.seen_nodes import SeenNodes
from trainprobe.compat.selection import Call

Gradients = Sequence[torch.Tensor | None]
Targets = dict[tuple[int, int], list[int]]  # the inputs that each edge leads to


def watch_api(dumper: Dumper, call: Call, output: torch.Tensor, first_node: int) -> None:
    """Like msprobe's, the entry shows what the last of the API's nodes takes and gives."""
    shape, seen_in = output.shape, [-1]

    def record(gives: Gradients, takes: Gradients) -> None:
        seen_in[0] = private.graph_task()
        if entry := dumper.begin(call, "backward"):
            for side, gradients in ("input", takes), ("output", gives):
                if side in dumper.config.sides:
                    item = f"{entry.name}.{side}"
                    entry.fields[side] = dumper.values.describe(gradients, item, entry)
            dumper.complete(entry)
        dumper.selection.ends(call.name("backward"))

    def record_if_bypassed(number: int, takes: Gradients) -> None:
        if seen_in[0] != private.graph_task() and (gradient := takes[number]) is not None:
            record([gradient], [gradient.reshape(shape)])

    node = output.grad_fn
    assert node is not None
    dumper.nodes.looked_at(node)
    if private.sequence_number(node) < first_node and dumper.nodes.is_module_edge(node):
        # A cast that had nothing to do. Where msprobe has a node of its own, it shows the same.
        unchanged = functools.partial(record_if_bypassed, output.output_nr)
        node.register_prehook(dumper.hook(unchanged))
        return
    node.register_hook(dumper.hook(record))
    if (base := new_base(output, first_node)) is not None:
        bypassed = functools.partial(record_if_bypassed, base.output_nr)
        base.grad_fn.register_prehook(dumper.hook(bypassed))


def new_base(output: torch.Tensor, first_node: int) -> Any:
    """After a write to a view, as by an in-place ReLU, only its base's node sees the gradient."""
    base = internals.whole_base(output)
    is_new = base is not None and base.grad_fn is not None
    return base if is_new and private.sequence_number(base.grad_fn) >= first_node else None  # type: ignore[union-attr]


class Source(NamedTuple):
    """Where an input's gradient goes, as it was before the module ran."""

    tensor: torch.Tensor
    version: int
    edge: tuple[Any, int]
    base_edge: tuple[Any, int] | None


def source_of(tensor: torch.Tensor) -> Source:
    base = internals.whole_base(tensor)
    base_edge = None if base is None else _edge(base)
    return Source(tensor, private.version(tensor), _edge(tensor), base_edge)


def _edge(tensor: torch.Tensor) -> tuple[Any, int]:
    return (tensor, 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def slots_by_edge(sources: Iterable[tuple[int, Source]]) -> Targets:
    targets: Targets = {}
    for slot, source in sources:
        written = private.version(source.tensor) != source.version
        for node, number in filter(None, (source.edge, source.base_edge if written else None)):
            targets.setdefault((id(node), number), []).append(slot)
    return targets


def edges_to(
    nodes: list[Any], targets: Targets, first_node: int, known: SeenNodes
) -> Iterator[tuple[Any, int, list[int]]]:
    """Each node of a call that gives a gradient to its inputs: which of its own, and to which."""
    own_numbers, seen = range(first_node, private.next_sequence_number()), set()
    while nodes and targets:
        node = nodes.pop()
        if node is None or node in seen or private.sequence_number(node) not in own_numbers:
            continue
        seen.add(node)
        known.looked_at(node)
        for position, (target, number) in enumerate(node.next_functions):
            leaf = getattr(target, "variable", target)
            if slots := targets.get((id(leaf), number)):
                yield node, position, slots
            else:
                nodes.append(target)


class ModuleBackward(CallBackward):
    def __init__(
        self,
        dumper: Dumper,
        call: Call,
        sources: list[Source],
        outputs: list[torch.Tensor],
        first_node: int,
    ) -> None:
        super().__init__(dumper, call, [source.tensor for source in sources], outputs)
        targets = slots_by_edge(enumerate(sources))
        for slot, output in enumerate(outputs):
            node, number = _edge(output)
            if output.grad_fn is not None:
                dumper.nodes.looked_at(node)
                dumper.nodes.mark_module_edge(node)
            if slots := targets.get((id(node), number)):
                self._handed_on[slot] = slots
                self._edges += 1
            for tensor in output, new_base(output, first_node):
                if tensor is not None and tensor.grad_fn is not None:
                    arrive = functools.partial(self._arrive, slot, tensor.output_nr)
                    tensor.grad_fn.register_prehook(dumper.hook(arrive))
        nodes = [output.grad_fn for output in outputs]
        for node, position, slots in edges_to(nodes, targets, first_node, dumper.nodes):
            self._edges += 1
            node.register_hook(dumper.hook(functools.partial(self._leave, position, slots)))


class ParameterGradients:
    """One entry for each backward pass through a module's own parameters."""

    def __init__(self, dumper: Dumper, call: Call) -> None:
        self._dumper, self._call = dumper, call
        self._watched: dict[str, tuple[torch.Tensor, Any]] = {}
        self._arrived: set[str] = set()
        self._name = ""
        self._entry: Entry | None = None

    def watch(self, parameters: dict[str, torch.Tensor]) -> None:
        """At each call, because FSDP puts other tensors in their places."""
        for name, parameter in parameters.items():
            known, handle = self._watched.get(name, (None, None))
            if parameter.requires_grad and known is not parameter:
                if handle is not None:
                    handle.remove()
                hook = self._dumper.hook(functools.partial(self._arrive, name))
                self._watched[name] = parameter, parameter.register_hook(hook)

    def remove(self) -> None:
        while self._watched:
            self._watched.popitem()[1][1].remove()

    def _arrive(self, name: str, gradient: torch.Tensor | None) -> None:
        dumper = self._dumper
        if not self._arrived:
            self._name = stem = f"{self._call.stem}.parameters_grad"
            if dumper.config.version != 8:
                self._name += f".{dumper.selection.number(stem)}"
            self._entry = dumper.begin(self._call, "backward", self._name)
            dumper.after_backward(self._close)
        self._arrived.add(name)
        if entry := self._entry:
            entry.fields[name] = [dumper.values.describe(gradient, f"{entry.name}.{name}", entry)]
        if len(self._arrived) == len(self._watched):
            self._close()

    def _close(self) -> None:
        entry, self._entry, self._arrived = self._entry, None, set()
        if entry is not None:
            self._dumper.complete(entry)
        self._dumper.selection.ends(self._name)
