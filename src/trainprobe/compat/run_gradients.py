"""Finds the gradients at modules' edges in a recorded step, where the recording shows them."""

from collections import defaultdict

from trainprobe.schema.records import NONE, RECOMPUTED, Kind, Phase
from trainprobe.schema.run import Step

_ADDING = ("aten.add", "aten.add_")
InputSlot = tuple[int, int]  # a call, and one of its input slots


class RunGradients:
    def __init__(self, step: Step) -> None:
        self._step, self._producers = step, step.producers()
        self._readers: dict[int, list[int]] = defaultdict(list)  # forward operators, by value
        self._backward: dict[int, list[int]] = defaultdict(list)  # operators, by forward call
        self._at_edges: dict[object, InputSlot] = {}  # of a run without operators
        for index, call in enumerate(step.calls):
            signature = step.signature(index)
            if signature.kind == Kind.BOUNDARY_GRADIENT and call.forward != NONE:
                names, values = step.signature(call.forward).inputs, step.calls[call.forward].inputs
                if signature.name in names:
                    value = values[names.index(signature.name)]
                    self._at_edges.setdefault(self._contents(value), (index, 0))
            elif signature.kind != Kind.OPERATOR or call.flags & RECOMPUTED:
                continue
            elif call.phase != Phase.BACKWARD:
                for value in call.inputs:
                    self._readers[value].append(index)
            elif signature.name not in _ADDING:  # autograd's own sums are no part of a formula
                self._backward[call.forward].append(index)

    def whole(self, value: int) -> InputSlot | None:
        """Where the whole gradient of a forward value is read."""
        if self._at_edges:
            return self._at_edges.get(self._contents(value))
        step, waiting = self._step, [value]
        while waiting:  # a sum may have thousands of terms
            producer = self._producers[value := waiting.pop()]
            if producer == NONE:
                continue
            if step.signature(producer).name not in _ADDING:
                if found := self._read_by_formula(value, producer):
                    return found
            elif step.signature(producer).arguments.get("alpha", 1) == 1:
                # A sum hands its gradient on as it is, to operands that nothing else reads.
                sole = [v for v in step.calls[producer].inputs if self._readers[v] == [producer]]
                waiting += [v for v in reversed(sole) if step.spec(v) == step.spec(value)]
        return None

    def _read_by_formula(self, value: int, producer: int) -> InputSlot | None:
        step = self._step
        shape, made = step.spec(value).shape, step.calls[producer]
        if made.outputs[0] != value:
            return None
        for index in self._backward[producer]:
            for slot, read in enumerate(step.calls[index].inputs):
                source = self._producers[read]
                if source != NONE and step.calls[source].phase == Phase.BACKWARD:
                    if step.calls[source].forward != producer and step.spec(read).shape == shape:
                        return index, slot
        return None

    def share(self, value: int, enter: int, leave: int) -> InputSlot | None:
        """A module's share of a gradient shows only where nothing else reads the value."""
        readers = self._readers[value]
        is_alone = readers and all(enter < reader < leave for reader in readers)
        return self.whole(value) if is_alone else None

    def _contents(self, value: int) -> object:
        """Without operators, each look at a tensor is a value of its own."""
        record = self._step.values[value]
        return (record.spec, record.fingerprint) if record.fingerprint else value
