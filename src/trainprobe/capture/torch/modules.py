"""Records module calls, through global hooks.

Global hooks leave the model untouched: it can be copied or pickled while it is recorded, and
fast paths that look for hooks on a module stay on.
"""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainprobe.capture.boundaries import Boundary
from trainprobe.capture.nested import Flattened
from trainprobe.capture.recording import Scope
from trainprobe.capture.torch import distributed, private
from trainprobe.capture.torch.context import Context, flattened
from trainprobe.capture.torch.models import Entry
from trainprobe.capture.torch.state import StateRecorder
from trainprobe.capture.torch.values import FINGERPRINT
from trainprobe.schema.records import NONE, RECOMPUTED, Call, Kind, Phase


class ModuleHooks:
    def __init__(
        self, context: Context, state: StateRecorder, on_root_forward: Callable[[Flattened], None]
    ) -> None:
        self._context, self._recording, self._state = context, context.recording, state
        self._on_root_forward = on_root_forward
        self._boundaries: dict[int, tuple[weakref.ref[torch.Tensor], int, Boundary]] = {}
        self._handles: list[Any] = []

    def switch(self, on: bool) -> None:
        """Even an idle global hook sends every module call down a slower path."""
        if on and not self._handles:
            hooks = nn.modules.module
            self._handles.append(hooks.register_module_forward_pre_hook(self._before))
            self._handles.append(hooks.register_module_forward_hook(self._after, always_call=True))
        while self._handles and not on:
            self._handles.pop().remove()

    def next_step(self) -> None:
        self._boundaries.clear()

    def _before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        recording = self._recording
        if recording.live or recording.updated:
            self._context.guarded(self.enter, module, args, sys._getframe(1))

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling():
            return
        scopes = self._recording.scopes
        if scopes and not (scopes[-1].late_hook and scopes[-1].owner is module):
            self._after_own_hooks(module, args, result)

    def enter_unseen(self, modules: list[nn.Module], frame: FrameType) -> None:
        """A compiled function is about to call these, where no hook will fire."""
        models, recording = self._context.models, self._recording
        if [module for module in modules if models.find(module) or models.discover(module)]:
            recording.begin_root_forward()
            self._on_root_forward(flattened())
            if recording.live:
                self._state.before_forward(self._context.places.capture(frame, None, NONE))

    def tap(self, module: nn.Module, leaves: Flattened, entering: bool, frame: FrameType) -> None:
        """The edge of a module inside the compiled code that `frame` has called."""
        entry, scopes = self._context.models.find(module), self._recording.scopes
        if entry is not None and entering:
            in_backward = private.graph_task() != -1
            call = scopes[-1].call if scopes else NONE
            entry.place = place = self._context.places.capture(frame, None, NONE)
            scope = Scope(module, entry.index, entry.choice, frame, place, in_backward, call)
            scope.compiled = True
            self._record_entry(scope, entry, leaves, is_root=not scopes and not in_backward)
            scopes.append(scope)
        elif entry is not None:
            self.leave(module, leaves)

    def enter(self, module: nn.Module, args: Any, frame: FrameType, compiled: bool = False) -> None:
        if private.is_compiled_wrapper(module):
            return  # what it wraps is entered next, and stands for it
        context, recording, scopes = self._context, self._recording, self._recording.scopes
        entry = context.models.find(module)
        if not context.on_own_thread():
            if entry and recording.live:
                context.unseen("the model also ran on another thread, which is not recorded")
            return
        in_backward = private.graph_task() != -1
        while (
            scopes and scopes[-1].in_backward == in_backward and has_ended(scopes[-1].frame, frame)
        ):
            scopes.pop().release()
        is_root = not scopes and not in_backward
        if is_root and context.shares:
            context.shares.notice(module)
            if distributed.is_rehearsal(frame):
                recording.in_window, recording.rehearsing = False, True
                return
        discovered = entry is None and is_root
        if discovered:
            entry = context.models.discover(module)
        if entry is None:
            return
        if is_root:
            recording.begin_root_forward()
            self._on_root_forward(call_arguments(args, frame))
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
        scope = Scope(module, entry.index, entry.choice, frame, place, in_backward, call)
        if scope.choice.recorded and recording.in_window:
            self._record_entry(scope, entry, call_arguments(args, frame), is_root)
        if private.has_forward_hooks(module) and not compiled:
            # These run after global hooks and may change the result, so end the call after them.
            scope.late_hook = module.register_forward_hook(self._after_own_hooks, always_call=True)
        scopes.append(scope)

    def _record_entry(self, scope: Scope, entry: Entry, leaves: Flattened, is_root: bool) -> None:
        context, recording, module = self._context, self._recording, entry.module()
        assert module is not None
        phase = Phase.BACKWARD if scope.in_backward else Phase.FORWARD
        if not (scope.choice.recorded and recording.in_window):
            return
        leaves.scalars["self.training"] = module.training
        inputs = leaves
        if is_root:
            phase = Phase.INPUT
            if context.shares:
                context.shares.begin_model_call(scope.module)
        if phase not in recording.options.phases:
            inputs = flattened()  # the call still gives the run its structure
        for own, lent in context.what_if.replaced if context.what_if and inputs.tensors else ():
            context.values.exchanged(own, lent, min(context.most_of_inputs, FINGERPRINT))
        flags = RECOMPUTED * scope.in_backward
        call = Call(NONE, phase, scope.module, scope.call, scope.place, (), flags=flags)
        saved = scope.choice.saved or (is_root and recording.options.save_start)
        scope.call = context.observe(
            call, Kind.ENTER, entry.class_name, inputs, saved, afresh=is_root
        )
        scope.recorded = True
        self._watch_boundaries(leaves, scope.call, scope, entering=True)

    def _after_own_hooks(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._context.on_own_thread():
            self._context.guarded(self.leave, module, result)

    def leave(self, module: nn.Module, result: Any) -> None:
        context, recording, scopes = self._context, self._recording, self._recording.scopes
        if not any(scope.owner is module for scope in scopes):
            return
        while scopes[-1].owner is not module:  # left by a KeyboardInterrupt, which skips hooks
            scopes.pop().release()
        scope = scopes.pop()
        scope.release()
        if scope.recorded and recording.live:
            phase = Phase.BACKWARD if scope.in_backward else Phase.FORWARD
            leaves = result if isinstance(result, Flattened) else flattened(out=result)
            outputs = leaves if phase in recording.options.phases else flattened()
            if scope.compiled:
                outputs.scalars["self.compiled"] = True
            flags = RECOMPUTED * scope.in_backward
            call = Call(NONE, phase, scope.module, scope.call, scope.place, (), flags=flags)
            name = type(module).__name__
            index = context.observe(call, Kind.EXIT, name, outputs, scope.choice.saved, False)
            self._watch_boundaries(leaves, index, scope, entering=False)
        if scope.choice.closes_scope and not scope.in_backward:
            recording.set_scope_window(False)

    def _watch_boundaries(self, leaves: Flattened, call: int, scope: Scope, entering: bool) -> None:
        """Without operators, the gradients at modules' edges are all that shows backward."""
        recording = self._recording
        if self._context.sees_writes or Phase.BACKWARD not in recording.options.phases:
            return
        outer = recording.scopes[-1] if recording.scopes else None
        for name, tensor in zip(leaves.names, leaves.tensors, strict=True):
            if not (isinstance(tensor, torch.Tensor) and tensor.requires_grad):
                continue
            node = private.sequence_number(tensor.grad_fn) if tensor.grad_fn else NONE
            known = self._boundaries.get(id(tensor))
            if known is None or known[0]() is not tensor or known[1] != node:
                known = weakref.ref(tensor), node, Boundary(name, call, outer)
                self._boundaries[id(tensor)] = known
                self._context.watch_gradient(tensor, self._gradient_recorder(known[2], scope))
            known[2].passes(scope, entering, recording.scopes)

    def _gradient_recorder(
        self, boundary: Boundary, seen_by: Scope
    ) -> Callable[[torch.Tensor], None]:
        def record(gradient: torch.Tensor) -> None:
            call = boundary.gradient_call(seen_by)
            leaves, saved = flattened(value=gradient), seen_by.choice.saved
            self._context.observe(call, Kind.BOUNDARY_GRADIENT, boundary.name, leaves, saved, True)

        return record


def call_arguments(args: Any, frame: FrameType) -> Flattened:
    leaves = flattened(args=args)
    for name, value in private.keyword_arguments(frame).items():
        leaves.add(name, value)
    return leaves


def has_ended(call: FrameType | None, frame: FrameType | None) -> bool:
    """A KeyboardInterrupt leaves a module without calling its hooks."""
    while frame is not None and frame is not call:
        frame = frame.f_back
    return frame is None
