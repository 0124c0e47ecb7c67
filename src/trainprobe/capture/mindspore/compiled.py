"""Records the edges of compiled code, and says what could not be seen inside it."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import mindspore as ms
from msgspec.structs import replace

from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.backward import Backward
from trainprobe.capture.mindspore.cells import Cells
from trainprobe.capture.mindspore.context import Context, flattened, tensors_of
from trainprobe.capture.mindspore.monitor.names import OPTIMIZERS, unwrapped
from trainprobe.capture.mindspore.operators import Operators
from trainprobe.capture.mindspore.updates import Updates
from trainprobe.capture.nested import storable_text
from trainprobe.schema.records import NONE, Call, Kind, Note, Phase

_MOST_NAMES = 4
_MOST_STEPS = 6  # from a function to its model: through value_and_grad's closure, a loss, a list


class _Region(NamedTuple):
    name: str
    place: int
    is_cell: bool  # it is the construct of the innermost open call
    calls_model: bool
    optimizers: list[Any]


class CompiledCalls:
    def __init__(
        self,
        context: Context,
        cells: Cells,
        backward: Backward,
        updates: Updates,
        operators: Operators | None,
    ) -> None:
        self._context, self._recording, self._operators = context, context.recording, operators
        self._cells, self._backward, self._updates = cells, backward, updates
        self._names: dict[str, None] = {}

    def around_function(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        function, owner = args[0].fn, args[0].obj
        given = args[1 if owner is None else 2 :]
        return self.around(function, owner, given, functools.partial(call, *args, **kwargs))

    def around_cell(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        run = functools.partial(call, *args, **kwargs)
        return self.around(args[0].construct, args[0], args[1:], run)

    def around(self, function: Any, owner: Any, given: Any, run: Any) -> Any:
        context, recording = self._context, self._recording
        if not context.is_attentive:
            return run()
        region, operators = None, self._operators
        name = function.__name__.strip("_") if owner is None else type(owner).__name__
        self._updates.has_scaler |= name in private.SCALING
        if recording.in_optimizer:
            self._note_hidden("the optimizer's update is compiled: its kernels are not seen")
        elif not _is_a_kernel(function, owner):
            region = context.look(self._enter, function, owner, given, sys._getframe())
        elif operators and operators.is_on:
            if "Reducer" in name:
                self._note_hidden(f"{name} is compiled: its collectives are not seen")
            return operators.run(f"jit.{name}", lambda *_: run(), given)
        with context.paused():
            result = run()
        if region is not None:
            context.look(self._leave, region, result)
        return result

    def begin_bytecode(self, function: Any, given: Any, frame: FrameType) -> Callable[[Any], None]:
        """Returns what is to be called with the function's result."""
        context, pause = self._context, ExitStack()
        owner = given[0] if given and isinstance(given[0], ms.nn.Cell) else None
        region = None
        if context.is_attentive and not self._recording.in_optimizer:
            region = context.look(self._enter, function, owner, given[owner is not None :], frame)
        if context.is_attentive:
            pause.enter_context(context.paused())

        def end(result: Any) -> None:
            pause.close()
            if region is not None:
                context.look(self._leave, region, result)

        return end

    def notes(self) -> list[Note]:
        names = list(self._names)
        listed = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
        text = "the Cells and operators inside were not seen, only inputs, outputs and weights"
        return [Note("compiled", storable_text(f"{listed} ran under jit: {text}"))] * bool(names)

    def _note_hidden(self, text: str) -> None:
        if self._recording.live and self._operators is not None:
            self._context.guarded(self._context.journal.note, "unseen", text)

    def _enter(self, function: Any, owner: Any, given: Any, frame: FrameType) -> _Region | None:
        context, recording, scopes = self._context, self._recording, self._recording.scopes
        is_cell = bool(scopes) and scopes[-1].owner is owner and function.__name__ == "construct"
        optimizers, calls_model = [], False
        if not scopes and not context.in_backward:
            cells = _reachable_cells([function, owner, *given])
            optimizers = [cell for cell in cells if isinstance(cell, OPTIMIZERS)]
            networks = [unwrapped(cell) for cell in cells if not isinstance(cell, OPTIMIZERS)]
            calls_model = self._cells.enter_unseen(networks, frame)
        name = f"{function.__name__}()" if owner is None else type(owner).__name__
        if not recording.live:
            return _Region(name, NONE, is_cell, False, optimizers)
        if not (scopes or calls_model or optimizers or context.journal.call_count):
            return None
        if entry := context.models.find(owner):
            name = entry.path or "the model"
        scope = scopes[-1] if scopes else None
        if scope:
            scope.compiled = True
        outer = (scope.frame, scope.place) if scope else (None, NONE)
        place = context.places.capture(frame, *outer)
        for tensor in tensors_of(flattened(args=given)):
            self._backward.claim(tensor, self._cells.here(place))
        self._names[name] = None
        if not recording.options.dropout:
            recording.warn_once("changed", "dropout=False does not reach into code under jit")
        context.journal.note("compiled", "some of this step ran under jit")
        if calls_model:
            self._keep(f"arguments of {name}", given, Phase.INPUT, place)
        return _Region(name, place, is_cell, calls_model, optimizers)

    def _leave(self, region: _Region, result: Any) -> None:
        if self._recording.live:
            source = replace(self._cells.here(region.place), is_compiled=True)
            for tensor in tensors_of(flattened(out=result)):
                if not (region.is_cell or region.calls_model):
                    self._context.values.unrecorded(tensor, source)
                self._backward.claim(tensor, source)
            if region.calls_model:
                self._keep(f"result of {region.name}", result, Phase.FORWARD, region.place)
        for optimizer in region.optimizers:
            self._updates.after_unseen_update(optimizer)

    def _keep(self, name: str, value: Any, phase: Phase, place: int) -> None:
        """The batch and the loss are all that shows of a compiled training step."""
        recording = self._recording
        if phase in recording.options.phases and recording.options.depth != "structure":
            call, saved = (
                Call(NONE, phase, NONE, NONE, place, ()),
                recording.selection.outside.saved,
            )
            self._context.observe(call, Kind.SAVED, name, flattened(value=value), saved)


def _is_a_kernel(function: Any, owner: Any) -> bool:
    """MindSpore compiles some small functions of its own, such as the scaling of gradients."""
    if not function.__module__.startswith("mindspore."):
        return False
    if not isinstance(owner, ms.nn.Cell):
        return str(function.__name__) != "after_grad"
    return unwrapped(owner) is owner and not owner.trainable_params()


def _reachable_cells(start: list[Any]) -> list[Any]:
    """Through closures, globals, containers and attributes. Inner Cells too, if optimizers."""
    seen: dict[int, Any] = {}
    for _ in range(_MOST_STEPS):
        start = [x for x in start if id(x) not in seen and seen.setdefault(id(x), x) is x]
        start = [each for value in start for each in _referred(value)]
    cells = [each for each in seen.values() if isinstance(each, ms.nn.Cell)]
    inner = (each for cell in cells for _, each in cell.cells_and_names())
    optimizers = {id(each): each for each in inner if isinstance(each, OPTIMIZERS)}
    return [cell for cell in cells if id(cell) not in optimizers] + list(optimizers.values())


def _referred(value: Any) -> Iterator[Any]:
    if isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # not yet assigned
                continue
        if not (value.__module__ or "").startswith("mindspore."):
            yield from (value.__globals__.get(name) for name in value.__code__.co_names)
    elif isinstance(value, list | tuple):
        yield from value[:64]
    elif isinstance(value, ms.nn.Cell):
        if not isinstance(value, OPTIMIZERS) and any(
            isinstance(c, OPTIMIZERS) for c in value.cells()
        ):
            yield from value.cells()
    elif hasattr(type(value), "__ms_class__"):  # under jit_class
        yield from vars(value).values()
