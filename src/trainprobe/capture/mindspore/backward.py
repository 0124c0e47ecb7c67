"""Follows the backward pass through hooks on autograd's nodes.

A dispatch mode sees only some backward kernels, and not which node runs them. The hooks supply
the node, and a call is recorded for each node whose gradients no seen kernel has computed.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mindspore as ms

from trainprobe.capture.journal import FINGERPRINT, MENTION, SAVE
from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.context import Conclude, Context
from trainprobe.capture.mindspore.values import Source
from trainprobe.capture.selection import Choice
from trainprobe.operators.mindspore import gradient_of
from trainprobe.schema.records import NONE, Call, Check, Kind, Origin, Phase, Signature


@dataclass(slots=True)
class _Running:
    name: str
    source: Source
    incoming: list[int]
    computed: list[int] = field(default_factory=list)  # by the kernels that were seen inside it
    conclude: Conclude | None = None


class Backward:
    def __init__(self, context: Context) -> None:
        self._context, self._recording = context, context.recording
        self._claimed: set[int] = set()
        self._choices: dict[str, Choice] = {}
        self._running: list[_Running] = []
        # Gradients are added up between nodes, which counts towards the one that has just run.
        self._latest: Source | None = None

    @property
    def source(self) -> Source | None:
        """Of the node that is running."""
        return self._running[-1].source if self._running else self._latest

    def next_step(self) -> None:
        self._claimed.clear()
        self._choices.clear()

    def end_pass(self) -> None:
        self._running, self._latest = [], None

    def note_results(self, values: tuple[int, ...]) -> None:
        if self._running:
            self._running[-1].computed += values

    def claim(self, tensor: Any, reader: Source) -> None:
        """Hook the nodes behind a tensor. A call's own result does not have them yet."""
        node = private.node_of(tensor) if self._context.sees_operators else None
        if node is None or private.sequence_number(node) in self._claimed:
            return
        maker, waiting = self._context.values.source_of(tensor) or reader, [node]
        while waiting:
            node = waiting.pop()
            if (number := private.sequence_number(node)) not in self._claimed:
                self._claimed.add(number)
                name = node.name()
                is_whole = maker.is_compiled or maker.kernel.startswith(("__", "jit."))
                source = maker if is_whole or name in (maker.kernel, "Contiguous") else reader
                node.register_prehook(functools.partial(self._hook, self._before, name, source))
                node.register_hook(functools.partial(self._hook, self._after, name, source))
                waiting += private.earlier_nodes(node)

    def watch(self, tensor: Any, action: Callable[[Any], object]) -> None:
        """Call `action` with the tensor's gradient, if that arrives within this step."""
        step = self._context.journal.step

        def arrive(gradient: Any) -> None:
            if gradient is not None and self._is_live(step):
                self._context.look(action, gradient)

        if (node := private.node_of(tensor)) is not None:
            index = private.output_index(tensor)
            node.register_prehook(lambda gradients: arrive(gradients[index]))

    def _is_live(self, step: int) -> bool:
        context = self._context
        if context.in_backward:
            context.backward_thread = threading.get_ident()
        return self._recording.live and step == context.journal.step and context.is_attentive

    def _hook(self, action: Callable[..., None], name: str, source: Source, *given: Any) -> None:
        if self._is_live(source.step):
            self._context.look(action, name, source, given[0])

    def _keep(self, source: Source, name: str, most: int) -> int | None:
        """None if this node's calls are not selected."""
        recording, module = self._recording, self._context.models.choice(source.module)
        if (own := self._choices.get(name)) is None:
            own = self._choices[name] = recording.selection.operator(name, "")
        if not (source.in_window and own.recorded and module.recorded):
            return None
        if Phase.BACKWARD not in recording.options.phases:
            return None
        return min(most, SAVE if own.saved or module.saved else FINGERPRINT)

    def _before(self, name: str, source: Source, gradients: Any) -> None:
        # Read now: a kernel may overwrite the gradient that it is given.
        keep = self._keep(source, _operator_name(name), self._context.most_of_inputs)
        read, given = self._context.values.read, _tensors(gradients) if keep is not None else []
        incoming = [read(each, keep or MENTION, Origin.UNRECORDED).value for _, each in given]
        self._running.append(running := _Running(name, source, incoming))
        # A checker may know a node's gradients from the inputs of its forward call.
        if incoming and (begin := getattr(self._context.checker, "before_backward", None)):
            running.conclude = begin(name, _operator_name(name), source.call, gradients[0])

    def _after(self, name: str, source: Source, gradients: Any) -> None:
        context, values = self._context, self._context.values
        while self._running and self._running[-1].source is not source:
            self._running.pop()
        if not self._running:
            return
        running, self._latest = self._running.pop(), source
        fresh = {id(t): (i, t) for i, t in _tensors(gradients) if not values.is_known(t)}.values()
        keep = self._keep(source, _operator_name(name), context.most_of_outputs)
        if keep is None or source.is_compiled:
            for _, tensor in fresh:
                if keep is None:
                    values.unrecorded(tensor, source)
                else:
                    values.read(tensor, MENTION)
        elif fresh:
            inputs = _inputs(running)
            outputs = tuple(values.produced(tensor, keep, source).value for _, tensor in fresh)
            names = tuple(f"out{index}" for index, _ in fresh)
            signature = Signature(
                Kind.OPERATOR, _operator_name(name), f"{name}Backward",
                {each: {"tensor": slot} for slot, each in enumerate(inputs)}, tuple(inputs), names,
            )  # fmt: skip
            call = Call(
                context.signature(signature), Phase.BACKWARD, source.module, NONE, source.place,
                tuple(inputs.values()), outputs, source.call,
            )  # fmt: skip
            index = context.journal.add_call(call)
            self.note_results(outputs)
            values.offer([tensor for _, tensor in fresh], ())
            if running.conclude is not None:
                results = {f"out{slot}": tensor for slot, tensor in fresh}
                running.conclude(results, index, call.inputs, context.journal)
            elif context.checker is not None:
                reason = "MindSpore does not show this backward kernel"
                context.journal.add_check(Check(index, "unchecked", reason=reason))


def _tensors(gradients: Any) -> list[tuple[int, Any]]:
    return [(index, each) for index, each in enumerate(gradients) if isinstance(each, ms.Tensor)]


def _operator_name(node: str) -> str:
    known = gradient_of(node)
    return known[0] if known else f"mindspore.{node}_backward"


def _inputs(running: _Running) -> dict[str, int]:
    forward, known = running.source.values, gradient_of(running.name)
    if known and running.incoming:
        _, gradient, others = known
        saved = {name: forward[own] for name, own in others.items() if own in forward}
        return {gradient: running.incoming[0], **saved}
    names = ("grad_output", *(f"grad_output{n}" for n in range(1, len(running.incoming))))
    inputs = dict(zip(names, running.incoming, strict=False))
    if running.computed:  # the unseen kernel finishes what the seen ones began
        return inputs | {"partial": running.computed[-1]}
    return inputs | (forward if running.name == running.source.kernel else {})
