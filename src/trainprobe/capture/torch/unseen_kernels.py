"""Records a call for each result of a kernel that bypasses the dispatcher.

Triton, Apex and Transformer Engine write through raw pointers. Such a kernel has run if memory
that no operator has written is read, or if a custom autograd Function returns memory that has
changed. It is taken to have read what its Function or module was given, and had computed by then.
"""

import linecache
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from trainprobe.capture.journal import FINGERPRINT, SAVE
from trainprobe.capture.launch_lines import launch_lines
from trainprobe.capture.memory import Memory
from trainprobe.capture.nested import storable_text
from trainprobe.capture.patching import Patch, Patches
from trainprobe.capture.recording import Scope
from trainprobe.capture.selection import Choice
from trainprobe.capture.torch.context import Context
from trainprobe.capture.torch.node_links import NodeLinks
from trainprobe.capture.torch.values import is_array
from trainprobe.capture.torch_base import private
from trainprobe.schema.records import NONE, RECOMPUTED, UNSEEN, Call, Kind, Signature, StackFrame

_TORCH = os.path.dirname(torch.__file__) + os.sep
_WRAPPERS = ("_ops.py", "_compile.py", "eval_frame.py", "_device.py")  # around any operator
LATEST_RESULTS = 4
_MOST_INPUTS = 16

# The phase, module and place of a call that a frame makes now, its choice, and "in the window".
Situate = Callable[[FrameType | None], tuple[Call, Choice, bool]]


class Body(Struct, eq=False):
    """A call of a module, or of a Function's forward or backward, that has not yet returned."""

    name: str
    given: Iterable[Any]
    scope: Scope | None = None  # of a module
    saved: tuple[int, ...] = ()  # in backward: what forward was given, and its result
    forward: int = NONE  # in backward: forward's kernel
    results: list[int] = []  # the latest
    last: int = NONE  # the latest result, be it a kernel's
    kernel: int = NONE  # the first of its own


@dataclass(slots=True)
class _Buffer:
    """Memory that a kernel may be about to write."""

    memory: Memory
    body: Body
    call: Call  # placed on the caller of the frame that allocated
    keep: int
    file: str
    line: int
    function: str
    is_filled: bool  # with a constant, so only a change shows that a kernel has run


class UnseenKernels:
    def __init__(self, context: Context, links: NodeLinks, situate: Situate) -> None:
        self._context, self._links, self._situate = context, links, situate
        self._is_on = bool(context.most_of_inputs and context.most_of_outputs)
        self.bodies: list[Body] = []
        self.buffers: dict[int, _Buffer] = {}  # by their memory's key
        self._forwards: dict[tuple[int, type], tuple[tuple[int, ...], int]] = {}
        self._places: dict[tuple[int, str, int], int] = {}
        self.patches = Patches()

    def install(self) -> Patches:
        """Beneath `Function.apply`, so that a script's own reference to that passes here too."""
        functions = torch.autograd.function
        base, node = getattr(functions, "_SingleLevelFunction", None), functions.BackwardCFunction
        if base is None or not self._is_on:
            return self.patches
        original = node.apply

        def forward(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = super(base, cls).apply  # type: ignore[misc]
            if not self._is_watched(cls):
                return run(*args, **kwargs)
            body = Body(cls.__name__, (*args, *kwargs.values()))
            key = private.next_sequence_number(), cls
            return self._run(body, key, lambda: run(*args, **kwargs))

        def backward(ctx: Any, *args: Any) -> Any:
            cls = getattr(ctx, "_forward_cls", None)
            if cls is None or not self._is_watched(cls):
                return original(ctx, *args)
            known = self._forwards.get((private.sequence_number(ctx), cls), ((), NONE))
            body = Body(f"{cls.__name__}_backward", args, None, *known)
            return self._run(body, None, lambda: original(ctx, *args))

        self.patches.add(Patch(base, "apply", classmethod(forward)))
        self.patches.add(Patch(node, "apply", backward))
        return self.patches

    def next_step(self) -> None:
        self.bodies.clear()
        self.buffers.clear()
        self._forwards.clear()

    def enter(self, scope: Scope, tensors: Iterable[Any]) -> None:
        """Before a module's inputs are looked at."""
        if self.buffers:
            self.before_reading(tensors, only_hands_on=True)
        self.bodies.append(Body(type(scope.owner).__name__, tensors, scope))

    def leave(self, scope: Scope, tensors: Iterable[Any]) -> None:
        """Before a module's outputs are looked at."""
        if self.buffers:
            self.before_reading(tensors)
        for body in reversed(self.bodies):
            if body.scope is scope:
                self._close(body)
                break

    def allocated(self, tensor: torch.Tensor, frame: FrameType | None, is_filled: bool) -> None:
        """`frame` has just made `tensor`, with no arithmetic."""
        while frame is not None and frame.f_code.co_filename.endswith(_WRAPPERS):
            frame = frame.f_back
        if not (self._is_on and self.bodies and frame) or (is_filled and not tensor.is_cpu):
            return
        code, memory = frame.f_code, self._context.values.memory_of(tensor)
        if code.co_filename.startswith(_TORCH) or memory is None:
            return
        if tensor.is_floating_point() and tensor.numel():
            (call, choice, _), body = self._situate(frame.f_back), self.bodies[-1]
            call.inputs = self._inputs(body, may_read=True)
            where = code.co_filename, frame.f_lineno, code.co_name
            keep = SAVE if choice.saved else FINGERPRINT
            self.buffers[memory.key] = _Buffer(memory, body, call, keep, *where, is_filled)

    def is_result(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor from outside is an array that a Function has computed."""
        if self.bodies[-1].scope is not None or tensor.layout is not torch.strided:
            return False
        return type(tensor) is torch.Tensor and not tensor.untyped_storage().resizable()

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        """An operator writes these."""
        for tensor in tensors:
            self._take(tensor)

    def before_reading(self, tensors: Iterable[Any], only_hands_on: bool = False) -> None:
        values = self._context.values
        for tensor in _tensors(tensors):
            buffer = self._take(tensor)
            if buffer is None or (buffer.is_filled and not values.has_changed(tensor)):
                continue
            lines = launch_lines(buffer.file, buffer.line)
            # A backward may return a placeholder, as Megatron's does for a weight's gradient.
            is_placeholder = not lines and buffer.function == "backward"
            may_be_empty = is_placeholder or (only_hands_on and not _is_past(buffer.file, lines))
            if may_be_empty and values.holds_garbage(tensor):
                continue  # the buffer itself is being moved, or passed on
            place = self._place(buffer, lines.start if lines else buffer.line)
            self._add(buffer.body, replace(buffer.call, place=place), tensor, buffer.keep)

    def _take(self, tensor: torch.Tensor) -> _Buffer | None:
        memory = self._context.values.memory_of(tensor)
        return None if memory is None else self.buffers.pop(memory.key, None)

    def _is_watched(self, function: type) -> bool:
        """PyTorch's own Functions run checkpoints, sharding, custom operators and compiled code."""
        context = self._context
        if not context.recording.live or str(function.__module__).startswith("torch."):
            return False
        return private.operators_are_intercepted() and context.on_own_thread()

    def _run(self, body: Body, key: tuple[int, type] | None, run: Callable[[], Any]) -> Any:
        self.bodies.append(body)
        result = None
        try:
            result = run()
            return result
        finally:
            self._context.guarded(self._finish, body, key, result, sys._getframe())
            if body in self.bodies:
                self.bodies.remove(body)

    def _finish(
        self, body: Body, key: tuple[int, type] | None, result: Any, frame: FrameType
    ) -> None:
        recording, values = self._context.recording, self._context.values
        if not recording.live or body not in self.bodies:
            return
        results = _tensors(result if isinstance(result, tuple | list) else [result])
        given = self._inputs(body, may_read=False)
        self.before_reading(results)
        for tensor in results:
            if tensor.is_floating_point() and values.has_changed(tensor):
                call, choice, in_window = self._situate(frame)
                if in_window and choice.recorded and call.phase in recording.options.phases:
                    call.inputs = given
                    self._add(body, call, tensor, SAVE if choice.saved else FINGERPRINT)
                    self._link(call)
        if key is not None and any(each.requires_grad for each in results):
            made = (values.last_seen(each) for each in results[:1])
            self._forwards[key] = (*given, *(each for each in made if each != NONE)), body.kernel
        self._close(body)

    def _close(self, body: Body) -> None:
        del self.bodies[self.bodies.index(body) :]  # and what an interruption has left inside
        if self.buffers:
            self.buffers = {k: each for k, each in self.buffers.items() if each.body in self.bodies}
        if self.bodies and body.last != NONE:
            self.computed(body.last)

    def computed(self, value: int) -> None:
        body = self.bodies[-1]
        body.results = [*body.results[1 - LATEST_RESULTS :], value]
        body.last = value

    def _inputs(self, body: Body, may_read: bool) -> tuple[int, ...]:
        values, given = self._context.values, _tensors(body.given)
        if body.scope is not None and isinstance(module := body.scope.owner, torch.nn.Module):
            given += _tensors(tensor for _, tensor in private.own_tensors(module, buffers=False))
        found = []
        for tensor in given[:_MOST_INPUTS]:
            value = values.last_seen(tensor)
            if value == NONE and may_read and not values.holds_garbage(tensor):
                value = values.look(tensor, FINGERPRINT)
            found.append(value)
        return tuple(x for x in dict.fromkeys((*found, *body.saved, *body.results)) if x != NONE)

    def _add(self, body: Body, call: Call, tensor: torch.Tensor, keep: int) -> None:
        journal = self._context.journal
        call.outputs = (self._context.values.written_unseen(tensor, keep),)
        call.forward = call.forward if body.forward == NONE else body.forward
        numbers = {f"args[{i}]": x for i, x in enumerate(body.given) if type(x) is float}
        key = UNSEEN, body.name, len(call.inputs), repr(numbers)
        if (index := journal.signatures.get(key)) is None:
            names = tuple(f"input{slot}" for slot in range(len(call.inputs)))
            name = storable_text(UNSEEN + body.name)
            signature = Signature(Kind.OPERATOR, name, "", numbers, names, ("out",))
            index = journal.add_signature(key, signature)
        call.signature, body.last = index, call.outputs[0]
        index = journal.add_call(call)
        body.kernel = index if body.kernel == NONE else body.kernel

    def _link(self, call: Call) -> None:
        """A Function that runs no operator would leave its node to the next module's first."""
        number, last = private.next_sequence_number(), self._context.journal.call_count - 1
        index = self._links.index_here(call.flags & RECOMPUTED != 0, number - 1)
        if index and number > index.next_number:
            index.add(number, last, call.module, call.place, True)

    def _place(self, buffer: _Buffer, line: int) -> int:
        key = caller, file, _ = buffer.call.place, buffer.file, line
        if key not in self._places:
            text = storable_text(linecache.getline(file, line).strip()[:240])
            installed = "site-packages" in file or "dist-packages" in file
            frame = StackFrame(caller, storable_text(file), line, buffer.function, text, installed)
            self._places[key] = self._context.journal.add_place(frame)
        return self._places[key]


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor) and is_array(each)]


def _is_past(file: str, lines: range) -> bool:
    """Whether these lines are known, and not the ones that are running."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_filename == file and frame.f_lineno in lines):
        frame = frame.f_back
    return bool(lines) and frame is None
