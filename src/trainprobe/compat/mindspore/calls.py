"""Entries of Cells (level L0) and of APIs (level L1)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mindspore import nn

from trainprobe.capture.mindspore.module_hooks import follow_cell_calls
from trainprobe.capture.mindspore.monitor.names import OPTIMIZERS, unwrapped
from trainprobe.capture.patching import Patches, wrap
from trainprobe.compat.dumping import forward_entries
from trainprobe.compat.dumping.apis import COLLECTIVES, Api
from trainprobe.compat.dumping.backward import needs_backward
from trainprobe.compat.dumping.values import Entry
from trainprobe.compat.mindspore import internals
from trainprobe.compat.mindspore.dumper import Dumper
from trainprobe.compat.mindspore.gradients import Backward, ParameterGradients, Source, source_of
from trainprobe.compat.selection import Call

_Function = Callable[..., Any]
_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]
_IN_GRAPHS = "so the calls inside it get no entries. Level L2 dumps a graph's kernels"


class _Open(NamedTuple):
    call: Call
    entry: Entry | None
    sources: list[Source]


class Calls:
    def __init__(self, dumper: Dumper) -> None:
        self._dumper, self.parameters = dumper, ParameterGradients(dumper)
        self.patches = Patches()
        self._stems: dict[int, tuple[Any, str]] = {}  # each keeps its identity from being reused
        self._roots: set[int] = set()

    def set_models(self, models: Any) -> None:
        """A model itself has no entry. Those of a list are told apart by their index."""
        listed = {"": models} if isinstance(models, nn.Cell) else dict(enumerate(models or ()))
        self._stems, self._roots = {}, {id(unwrapped(model)) for model in listed.values()}
        for index, model in listed.items():
            for path, cell in model.cells_and_names(name_prefix=str(index)):
                if cell is not model:
                    self._stems.setdefault(id(cell), (cell, f"Cell.{path}.{type(cell).__name__}"))
                for name, primitive in internals.own_primitives(cell).items():
                    stem = f"Primitive.{name}.{type(primitive).__name__}"
                    self._stems.setdefault(id(primitive), (primitive, stem))

    def patch(self, apis: Sequence[Api]) -> None:
        patches = self.patches
        patches.remove()
        patches.add(follow_cell_calls(self._around_cell))
        patches.add(wrap(type(internals.executor), "grad", self._around_backward))
        patches.add(wrap(internals.JIT_CALLS, "__call__", self._around_jit))
        patches.add(wrap(internals.CELL_COMPILER, "compile", self._around_compiler))
        for api in apis:
            patches.add(
                wrap(api.owner, api.attribute, functools.partial(self._around_api, api.stem))
            )
        kinds = {type(held) for held, stem in self._stems.values() if stem.startswith("Primitive.")}
        for kind in kinds if apis else ():
            patches.add(wrap(kind, "__call__", self._around_primitive))

    def _is_due(self) -> bool:
        dumper = self._dumper
        if dumper.thread.busy or not (dumper.in_tokens and dumper.is_watching()):
            return False
        # MindSpore computes some gradients in Python. Only what backward recomputes is forward.
        return dumper.backward_pass() == -1 or bool(internals.executor.requires_grad())

    def _around_cell(self, original: _Function, args: _Arguments, kwargs: _Keywords) -> Any:
        dumper, cell = self._dumper, args[0]
        if id(cell) in self._roots and dumper.is_watching() and dumper.backward_pass() == -1:
            dumper.token += 1
        known = self._stems.get(id(cell))
        if not (known and self._is_due()) or isinstance(cell, OPTIMIZERS):
            return original(*args, **kwargs)
        begun = dumper.guarded(self._begin, known[1], True, args[1:], kwargs)
        if begun is None:
            return original(*args, **kwargs)
        modules = dumper.thread.modules
        modules.append(begun)
        try:
            result = self._run(begun, original, args, kwargs)
        finally:
            modules.pop()
        dumper.guarded(self._end, begun, result, internals.own_parameters(cell))
        return result

    def _around_primitive(self, original: _Function, args: _Arguments, kwargs: _Keywords) -> Any:
        if (known := self._stems.get(id(args[0]))) is None:
            return original(*args, **kwargs)
        return self._around_api(known[1], functools.partial(original, args[0]), args[1:], kwargs)

    def _around_api(
        self, stem: str, original: _Function, args: _Arguments, kwargs: _Keywords
    ) -> Any:
        dumper = self._dumper
        begun = dumper.guarded(self._begin, stem, False, args, kwargs) if self._is_due() else None
        if begun is None:
            return original(*args, **kwargs)
        thread = dumper.thread
        thread.busy = True
        try:
            result = self._run(begun, original, args, kwargs)
        finally:
            thread.busy = False
        is_collective = stem.startswith(("Distributed.", "MintDistributed."))
        shown = _received(stem, args, kwargs, result) if is_collective else result
        dumper.guarded(self._end, begun, shown, None)
        return result

    def _around_jit(self, original: _Function, args: _Arguments, kwargs: _Keywords) -> Any:
        """A compiled function is one API. The optimizers' own updates are compiled too."""
        jit, dumper = args[0], self._dumper

        def run(*_: Any, **__: Any) -> Any:
            with self.patches.lifted():  # the compiler knows functions by their identity
                return original(*args, **kwargs)

        if isinstance(jit.obj, OPTIMIZERS) or not self._is_due():
            return run()
        name = getattr(jit.fn, "__name__", "function")
        dumper.warn_once(f"{name} is compiled, {_IN_GRAPHS}")
        if dumper.config.level == "L0":
            return run()
        return self._around_api(f"Jit.{name}", run, args[1 + (jit.obj is not None) :], kwargs)

    def _around_compiler(self, original: _Function, args: _Arguments, kwargs: _Keywords) -> Any:
        self._dumper.warn_once(f"{type(args[1]).__name__} runs as a graph, {_IN_GRAPHS}")
        with self.patches.lifted():
            return original(*args, **kwargs)

    def _around_backward(self, original: _Function, args: _Arguments, kwargs: _Keywords) -> Any:
        result = original(*args, **kwargs)
        dumper = self._dumper
        # Checkpointing runs a pass of its own inside backward.
        if dumper.is_watching() and dumper.backward_pass() == -1:
            dumper.guarded(self.parameters.write, args[3] if len(args) > 3 else None, result)
        return result

    def _run(self, begun: _Open, original: _Function, args: _Arguments, kwargs: _Keywords) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception:
            self._dumper.guarded(forward_entries.end_forward, self._dumper, begun.call, begun.entry)
            raise

    def _begin(self, stem: str, is_cell: bool, args: _Arguments, kwargs: _Keywords) -> _Open:
        dumper = self._dumper
        call = dumper.new_call(stem, is_cell)
        entry = forward_entries.begin_forward(dumper, call, args, kwargs)
        return _Open(call, entry, [*map(source_of, forward_entries.differentiable(dumper, args))])

    def _end(self, begun: _Open, result: Any, parameters: dict[str, Any] | None) -> None:
        dumper, (call, entry, sources) = self._dumper, begun
        if entry is not None:
            forward_entries.add_result(dumper, entry, result)
            if parameters is not None and "output" in dumper.config.sides:
                item = f"{entry.name}.parameters"
                entry.fields["parameters"] = dumper.values.describe(parameters, item, entry)
        forward_entries.end_forward(dumper, call, entry)
        outputs = list(forward_entries.differentiable(dumper, result))
        if outputs and needs_backward(dumper, call):
            Backward(dumper, call, sources, outputs)
        if parameters and dumper.thread.with_grad:
            self.parameters.watch(call, parameters)


def _received(stem: str, args: _Arguments, kwargs: _Keywords, result: Any) -> Any:
    """Some return their result and a handle, and some write to an argument. A dump never waits."""
    parts = result if isinstance(result, tuple | list) else (result,)
    if any(hasattr(part, "wait") for part in parts):
        return None
    if result is None and (place := COLLECTIVES.get(stem.partition(".")[2])):
        return args[place[0]] if place[0] < len(args) else kwargs.get(place[1])
    return result
