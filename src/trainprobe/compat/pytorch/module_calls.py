"""Entries of modules: level L0."""

import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from trainprobe.capture.torch.module_hooks import ModuleHooks
from trainprobe.capture.torch_base import private
from trainprobe.compat.dumping import forward_entries
from trainprobe.compat.dumping.backward import needs_backward
from trainprobe.compat.dumping.values import Entry
from trainprobe.compat.pytorch import gradients
from trainprobe.compat.pytorch.dumper import Dumper
from trainprobe.compat.pytorch.input_override import DumpedInputs
from trainprobe.compat.selection import Call


class _Open(NamedTuple):
    module: nn.Module
    call: Call
    entry: Entry | None
    sources: list[gradients.Source]
    first_node: int
    handled: BaseException | None  # the exception that the caller is handling


class ModuleCalls:
    def __init__(self, dumper: Dumper) -> None:
        self._dumper = dumper
        self.input_override: DumpedInputs | None = None
        self.loaded: set[str] = set()
        # By identity, since a module may define its own equality.
        self._stems: dict[int, tuple[weakref.ref[nn.Module], str, bool]] = {}
        self._roots: set[int] = set()
        self._parameters: dict[str, gradients.ParameterGradients] = {}

    def set_models(self, models: nn.Module | Sequence[nn.Module]) -> None:
        """A model itself has no entry. Those of a list are told apart by their index."""
        self._stems = {key: known for key, known in self._stems.items() if known[2]}
        listed = {"": models} if isinstance(models, nn.Module) else dict(enumerate(models))
        self._roots = {id(model) for model in listed.values()}
        for index, model in listed.items():
            for path, module in model.named_modules(prefix=str(index)):
                if module is not model and self._stem_of(module) is None:
                    self._name(module, path, is_named=False)

    def name_tree(self, root: nn.Module, name: str) -> None:
        for path, module in root.named_modules(prefix=name):
            self._name(module, path, is_named=True)

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(ModuleHooks(self._before, self._after, after_errors=True))

    def next_step(self) -> None:
        while self._parameters:
            self._parameters.popitem()[1].remove()

    def _name(self, module: nn.Module, path: str, is_named: bool) -> None:
        stem = f"Module.{path}.{type(module).__name__}"
        self._stems[id(module)] = weakref.ref(module), stem, is_named

    def _stem_of(self, module: nn.Module) -> tuple[str, bool] | None:
        known = self._stems.get(id(module))
        return known[1:] if known is not None and known[0]() is module else None

    def _before(self, module: nn.Module, args: Any, frame: FrameType) -> Any:
        dumper = self._dumper
        if not dumper.is_watching():
            return None
        if id(module) in self._roots and private.graph_task() == -1:
            dumper.token += 1
        known = self._stem_of(module)
        if known is None or not dumper.in_tokens:
            return None
        call = dumper.guarded(dumper.new_call, known[0], True, known[1])
        if call is None:
            return None
        kwargs, load = private.keyword_arguments(frame), dumper.config.load
        if self.input_override and load and call.name("forward") in load.modules:
            args = self._load(self.input_override, call.name("forward"), args, kwargs)
        dumper.guarded(self._enter, module, call, args, kwargs)
        return args

    def _load(
        self, input_override: DumpedInputs, name: str, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Unguarded: a run that went on with its own inputs would mislead."""
        thread = self._dumper.thread
        was_busy, thread.busy = thread.busy, True
        try:
            self.loaded.add(name)
            kwargs.update(input_override.loaded(dict(kwargs), f"{name}.input"))
            return input_override.loaded(args, f"{name}.input")
        finally:
            thread.busy = was_busy

    def _enter(self, module: nn.Module, call: Call, args: Any, kwargs: dict[str, Any]) -> None:
        dumper = self._dumper
        entry = forward_entries.begin_forward(dumper, call, args, kwargs)
        inputs = forward_entries.differentiable(dumper, args) if dumper.thread.with_grad else ()
        sources = [gradients.source_of(tensor) for tensor in inputs]
        for source in sources:
            dumper.nodes.mark_module_edge(source.tensor.grad_fn)
        first_node, handled = private.next_sequence_number(), sys.exc_info()[1]
        dumper.thread.modules.append(_Open(module, call, entry, sources, first_node, handled))

    def _after(self, module: nn.Module, args: Any, result: Any, frame: FrameType) -> None:
        dumper = self._dumper
        if dumper.thread.modules and dumper.is_watching():
            dumper.guarded(self._leave, module, result)

    def _leave(self, module: nn.Module, result: Any) -> None:
        dumper, calls = self._dumper, self._dumper.thread.modules
        if not any(each.module is module for each in calls):
            return
        while calls[-1].module is not module:  # left by a KeyboardInterrupt, which skips hooks
            calls.pop()
        _, call, entry, sources, first_node, handled = calls.pop()
        if (error := sys.exc_info()[1]) not in (None, handled):
            assert error is not None
            failed = entry if forward_entries.is_failure(error) else None
            forward_entries.end_forward(dumper, call, failed)
            return
        own = private.own_tensors(module, buffers=False)
        parameters = {name: tensor for name, tensor in own if tensor is not None}
        if entry is not None:
            forward_entries.add_result(dumper, entry, result)
            if "output" in dumper.config.sides:
                item = f"{entry.name}.parameters"
                entry.fields["parameters"] = dumper.values.describe(parameters, item, entry)
        forward_entries.end_forward(dumper, call, entry)
        with_grad = dumper.thread.with_grad
        if not with_grad or dumper.writer is None or "backward" not in dumper.config.directions:
            return
        outputs = list(forward_entries.differentiable(dumper, result))
        if outputs and needs_backward(dumper, call):
            gradients.ModuleBackward(dumper, call, sources, outputs, first_node)
        if parameters:
            if call.stem not in self._parameters:
                self._parameters[call.stem] = gradients.ParameterGradients(dumper, call)
            self._parameters[call.stem].watch(parameters)
