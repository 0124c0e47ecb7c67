"""Records the entry to and the exit from a module's call, for every framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from types import FrameType
from typing import Any

from trainprobe.capture.boundaries import Boundary
from trainprobe.capture.module_tree import Entry
from trainprobe.capture.nested import Flattened
from trainprobe.capture.observer import Observer
from trainprobe.capture.recording import Scope
from trainprobe.capture.state_listing import StateListing
from trainprobe.schema.records import NONE, RECOMPUTED, Call, Kind, Phase

# Looking up an enum's member is slow.
_FORWARD, _BACKWARD, _ENTER, _EXIT = Phase.FORWARD, Phase.BACKWARD, Kind.ENTER, Kind.EXIT


class ModuleCalls(ABC):
    def __init__(self, observer: Observer, state: StateListing) -> None:
        self._observer, self._recording, self._state = observer, observer.recording, state
        self._phases = observer.recording.options.phases
        # Without operators, the gradients at modules' edges are all that shows backward.
        self.watches_edges = not observer.sees_operators and _BACKWARD in self._phases
        self._boundaries: dict[Any, Any] = {}

    def next_step(self) -> None:
        self._boundaries.clear()

    def enter_unseen(self, modules: Iterable[Any], frame: FrameType) -> bool:
        """Compiled code is about to call these unseen. False if none of them is a model."""
        models = self._observer.models
        if not [module for module in modules if models.find(module) or models.discover(module)]:
            return False
        self._begin_root(self._observer.no_leaves())
        if self._recording.live:
            self._state.before_forward(self._observer.whole_place(frame), has_new_model=True)
        return True

    @abstractmethod
    def _begin_root(self, inputs: Flattened) -> None:
        """A model is called from outside any other."""

    @abstractmethod
    def boundary_of(self, tensor: Any, name: str, call: int, scope: Scope) -> Boundary | None:
        """Made by `_new_boundary` if need be. None for a tensor that gets no gradient."""

    def _new_scope(self, module: Any, entry: Entry, frame: FrameType, in_backward: bool) -> Scope:
        recording, capture = self._recording, self._observer.places.capture
        scopes = recording.scopes
        if scopes and (outer := scopes[-1]).in_backward == in_backward:
            place, call = capture(frame, outer.frame, outer.place), outer.call
        else:
            place, call = capture(frame, None, entry.place if in_backward else NONE), NONE
        if not in_backward:
            entry.place = place
            if entry.choice.opens_scope:
                recording.set_scope_window(True)
        return Scope(module, entry.index, entry.choice, frame, place, in_backward, call)

    def _record_entry(self, scope: Scope, entry: Entry, leaves: Flattened, is_root: bool) -> None:
        phase = Phase.INPUT if is_root else _BACKWARD if scope.in_backward else _FORWARD
        leaves.scalars["self.training"] = bool(getattr(scope.owner, "training", False))
        saved = scope.choice.saved or (is_root and self._recording.options.save_start)
        scope.call = self._observe(scope, phase, _ENTER, entry.class_name, leaves, saved, is_root)
        scope.recorded = True
        self._watch_edge(leaves, scope.call, scope, True)

    def _result_leaves(self, result: Any, is_root: bool) -> Flattened:
        """A model may return its tensors inside an object, as a policy's distribution is."""
        leaves = self._observer.leaves("out", result)
        if leaves.tensors or not is_root:
            return leaves
        return self._observer.leaves("out", result, open_objects=True)

    def _record_exit(self, scope: Scope, module: Any, leaves: Flattened) -> int:
        phase, name = _BACKWARD if scope.in_backward else _FORWARD, type(module).__name__
        return self._observe(scope, phase, _EXIT, name, leaves, scope.choice.saved, False)

    def _observe(
        self,
        scope: Scope,
        phase: Phase,
        kind: Kind,
        name: str,
        leaves: Flattened,
        saved: bool,
        afresh: bool,
    ) -> int:
        if phase not in self._phases:
            leaves = self._observer.no_leaves()  # the call still gives the run its structure
        if scope.compiled and kind == _EXIT:
            leaves.scalars["self.compiled"] = True
        flags = RECOMPUTED if scope.in_backward else 0
        call = Call(NONE, phase, scope.module, scope.call, scope.place, (), (), NONE, flags)
        return self._observer.observe(call, kind, name, leaves, saved, afresh)

    def _after_exit(self, scope: Scope, call: int, leaves: Flattened | None) -> None:
        """Once the scope is closed. `leaves` is None if the exit was not recorded."""
        if leaves is not None:
            self._watch_edge(leaves, call, scope, False)
        if scope.choice.closes_scope and not scope.in_backward:
            self._recording.set_scope_window(False)

    def _watch_edge(self, leaves: Flattened, call: int, scope: Scope, entering: bool) -> None:
        if self.watches_edges:
            for name, tensor in zip(leaves.names, leaves.tensors, strict=True):
                if boundary := self.boundary_of(tensor, name, call, scope):
                    boundary.passes(scope, entering, self._recording.scopes)

    def _new_boundary(self, tensor: Any, name: str, call: int, scope: Scope) -> Boundary:
        scopes = self._recording.scopes
        boundary = Boundary(name, call, scopes[-1] if scopes else None)
        self._observer.watch_gradient(tensor, partial(self.record_gradient, boundary, scope))
        return boundary

    def record_gradient(self, boundary: Boundary, seen_by: Scope, gradient: Any) -> None:
        call, leaves = boundary.gradient_call(seen_by), self._observer.leaves("value", gradient)
        saved = seen_by.choice.saved
        self._observer.observe(call, Kind.BOUNDARY_GRADIENT, boundary.name, leaves, saved)
