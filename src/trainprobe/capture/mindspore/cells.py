"""Records the calls of Cells."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import mindspore as ms

from trainprobe.capture.boundaries import Boundary
from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.backward import Backward
from trainprobe.capture.mindspore.context import Context, flattened, tensors_of
from trainprobe.capture.mindspore.models import Entry
from trainprobe.capture.mindspore.state import StateRecorder
from trainprobe.capture.mindspore.values import Source
from trainprobe.capture.nested import Flattened
from trainprobe.capture.recording import Scope
from trainprobe.schema.records import NONE, RECOMPUTED, Call, Kind, Phase


class Cells:
    def __init__(
        self,
        context: Context,
        state: StateRecorder,
        backward: Backward,
        on_root_forward: Callable[[], None],
    ) -> None:
        self._context, self._recording, self._state = context, context.recording, state
        self._backward, self._on_root_forward = backward, on_root_forward
        self._boundaries: dict[tuple[int, int], Boundary] = {}

    def next_step(self) -> None:
        self._boundaries.clear()

    def around(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        context, scopes = self._context, self._recording.scopes
        depth = len(scopes)
        try:
            context.look(self._enter, args[0], args[1:], kwargs, sys._getframe())
            result = call(*args, **kwargs)
            if len(scopes) > depth:
                context.look(self._leave, result)
            return result
        finally:
            while len(scopes) > depth:
                scopes.pop().release()

    def enter_unseen(self, cells: list[Any], frame: FrameType) -> bool:
        """Compiled code is about to call these. False if none of them is a model."""
        models = self._context.models
        if not [cell for cell in cells if models.find(cell) or models.discover(cell)]:
            return False
        self._recording.begin_root_forward()
        self._on_root_forward()
        if self._recording.live:
            self._state.before_forward(self._context.places.capture(frame, None, NONE))
        return True

    def here(self, place: int = NONE) -> Source:
        """Stands for unseen code in the innermost open call."""
        recording = self._recording
        scope = recording.scopes[-1] if recording.scopes else None
        module, outer = (scope.module, scope.place) if scope else (NONE, NONE)
        in_window = recording.in_window or bool(self._context.in_backward)
        return Source(recording.journal.step, module, outer if place == NONE else place, in_window)

    def _enter(self, cell: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> None:
        context, recording, scopes = self._context, self._recording, self._recording.scopes
        entry, in_backward = context.models.find(cell), bool(context.in_backward)
        is_root = not (scopes or in_backward or recording.in_optimizer)
        discovered = entry is None and is_root
        if discovered:
            entry = context.models.discover(cell)
        if entry is None:
            return
        leaves = flattened(args=args)
        for name, value in kwargs.items():
            leaves.add(name, value)
        if is_root:
            recording.begin_root_forward()
            self._on_root_forward()
        if not recording.live:
            return
        outer = scopes[-1] if scopes and scopes[-1].in_backward == in_backward else None
        if outer:
            place = context.places.capture(frame, outer.frame, outer.place)
        else:
            place = context.places.capture(frame, None, entry.place if in_backward else NONE)
        if not in_backward:
            entry.place = place
        if is_root and (discovered or not self._state.has_weights):
            self._state.before_forward(place)
        if entry.choice.opens_scope and not in_backward:
            recording.set_scope_window(True)
        call = outer.call if outer else NONE
        scope = Scope(cell, entry.index, entry.choice, frame, place, in_backward, call)
        if scope.choice.recorded and recording.in_window:
            self._record_entry(scope, entry, leaves, is_root)
        self._claim(leaves, place)
        scopes.append(scope)

    def _record_entry(self, scope: Scope, entry: Entry, leaves: Flattened, is_root: bool) -> None:
        options = self._recording.options
        phase = Phase.INPUT if is_root else Phase.BACKWARD if scope.in_backward else Phase.FORWARD
        leaves.scalars["self.training"] = bool(getattr(scope.owner, "training", False))
        inputs = leaves if phase in options.phases else flattened()  # it still gives structure
        flags = RECOMPUTED * scope.in_backward
        call = Call(NONE, phase, scope.module, scope.call, scope.place, (), flags=flags)
        saved = scope.choice.saved or (is_root and options.save_start)
        scope.call = self._context.observe(call, Kind.ENTER, entry.class_name, inputs, saved)
        scope.recorded = True
        self._watch_boundaries(leaves, scope.call, scope, entering=True)

    def _leave(self, result: Any) -> None:
        recording, leaves = self._recording, flattened(out=result)
        scope, index = recording.scopes[-1], NONE
        if scope.recorded and recording.live:
            phase = Phase.BACKWARD if scope.in_backward else Phase.FORWARD
            outputs = leaves if phase in recording.options.phases else flattened()
            if scope.compiled:
                outputs.scalars["self.compiled"] = True
            flags = RECOMPUTED * scope.in_backward
            call = Call(NONE, phase, scope.module, scope.call, scope.place, (), flags=flags)
            name = type(scope.owner).__name__
            index = self._context.observe(call, Kind.EXIT, name, outputs, scope.choice.saved)
        if recording.live:
            self._claim(leaves, scope.place)
        recording.scopes.pop().release()
        if index != NONE:
            self._watch_boundaries(leaves, index, scope, entering=False)
        if scope.choice.closes_scope and not scope.in_backward:
            recording.set_scope_window(False)

    def _claim(self, leaves: Flattened, place: int) -> None:
        for tensor in tensors_of(leaves):
            self._backward.claim(tensor, self.here(place))

    def _watch_boundaries(self, leaves: Flattened, call: int, scope: Scope, entering: bool) -> None:
        """Without operators, the gradients at Cells' edges are all that shows backward."""
        recording = self._recording
        if self._context.sees_operators or Phase.BACKWARD not in recording.options.phases:
            return
        for name, tensor in zip(leaves.names, leaves.tensors, strict=True):
            node = private.node_of(tensor) if isinstance(tensor, ms.Tensor) else None
            if node is not None:
                key = private.sequence_number(node), private.output_index(tensor)
                if key not in self._boundaries:
                    outer = recording.scopes[-1] if recording.scopes else None
                    known = self._boundaries[key] = Boundary(name, call, outer)
                    self._backward.watch(tensor, self._gradient_recorder(known, scope))
                self._boundaries[key].passes(scope, entering, recording.scopes)

    def _gradient_recorder(self, boundary: Boundary, seen_by: Scope) -> Callable[[Any], None]:
        def record(gradient: Any) -> None:
            leaves, saved = flattened(value=gradient), seen_by.choice.saved
            call = boundary.gradient_call(seen_by)
            self._context.observe(call, Kind.BOUNDARY_GRADIENT, boundary.name, leaves, saved)

        return record
