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
from trainprobe.capture.mindspore.state import StateRecorder
from trainprobe.capture.mindspore.values import Source
from trainprobe.capture.module_calls import ModuleCalls
from trainprobe.capture.nested import Flattened
from trainprobe.capture.recording import Scope
from trainprobe.schema.records import NONE


class Cells(ModuleCalls):
    def __init__(
        self,
        context: Context,
        state: StateRecorder,
        backward: Backward,
        on_root_forward: Callable[[], None],
    ) -> None:
        super().__init__(context, state)
        self._context = context
        self._backward, self._on_root_forward = backward, on_root_forward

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
            self._begin_root(leaves)
        if not recording.live:
            return
        scope = self._new_scope(cell, entry, frame, in_backward)
        if is_root:
            self._state.before_forward(scope.place, discovered)
        if scope.choice.recorded and recording.in_window:
            self._record_entry(scope, entry, leaves, is_root)
        self._claim(leaves, scope.place)
        scopes.append(scope)

    def _begin_root(self, inputs: Flattened) -> None:
        self._recording.begin_root_forward()
        self._on_root_forward()

    def _leave(self, result: Any) -> None:
        recording = self._recording
        leaves = self._result_leaves(result, is_root=len(recording.scopes) == 1)
        scope = recording.scopes[-1]
        is_recorded = scope.recorded and recording.live
        call = self._record_exit(scope, scope.owner, leaves) if is_recorded else NONE
        if recording.live:
            self._claim(leaves, scope.place)
        recording.scopes.pop().release()
        self._after_exit(scope, call, leaves if is_recorded else None)

    def _claim(self, leaves: Flattened, place: int) -> None:
        for tensor in tensors_of(leaves):
            self._backward.claim(tensor, self.here(place))

    def boundary_of(self, tensor: Any, name: str, call: int, scope: Scope) -> Boundary | None:
        node = private.node_of(tensor) if isinstance(tensor, ms.Tensor) else None
        if node is None:
            return None
        key = private.sequence_number(node), private.output_index(tensor)
        if key not in self._boundaries:
            self._boundaries[key] = self._new_boundary(tensor, name, call, scope)
        boundary: Boundary = self._boundaries[key]
        return boundary
