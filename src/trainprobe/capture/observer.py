"""What a framework's hooks share: the recording, and a way to add a call that looks at values."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any

from trainprobe.capture.journal import FINGERPRINT, MENTION, SAVE
from trainprobe.capture.module_tree import ModuleTree
from trainprobe.capture.nested import Flattened
from trainprobe.capture.recording import Recording
from trainprobe.capture.stack_frames import StackFrames
from trainprobe.schema.records import NONE, Call, Kind, Phase

MAX_ARGUMENT_LEAVES = 1024  # a module may be handed a long list at every call
MAX_SAVED_LEAVES = 1_000_000
_INPUT_KINDS = frozenset((Kind.ENTER, Kind.PARAMETER, Kind.BUFFER))
_SAVED_KINDS = frozenset((Kind.SAVED, Kind.SAVED_GRADIENT))
_OPTIMIZER = Phase.OPTIMIZER

Listed = tuple[int, int, str, Any, bool]  # module, place, name, tensor, and whether it is saved


class Observer(ABC):
    models: ModuleTree

    def __init__(
        self,
        recording: Recording,
        is_array: Callable[[Any], bool],
        framework: Iterable[str],
        engine_entries: Iterable[str],
    ) -> None:
        """The last two arguments are those of `StackFrames`."""
        self.recording, self.journal, options = recording, recording.journal, recording.options
        self.places = StackFrames(self.journal.add_place, framework, engine_entries)
        self.sees_operators = options.depth != "modules"
        most = MENTION if options.depth == "structure" else SAVE
        self.most_of_inputs = MENTION if options.values == "outputs" else most
        self.most_of_outputs = MENTION if options.values == "inputs" else most
        self._is_array = is_array

    @abstractmethod
    def observe(
        self, call: Call, kind: Kind, name: str, leaves: Flattened, saved: bool, afresh: bool = True
    ) -> int:
        """Complete and add a call that looks at `leaves`. Returns its index.

        Without `afresh`, a fingerprint may be used again if no operator has written the tensor.
        """

    def observe_each(self, kind: Kind, phase: Phase, rows: list[Listed]) -> list[int]:
        """Adds a call for each row, and no other. Returns the tensors' values."""
        return [self.observe_listed(kind, phase, row) for row in rows]

    def observe_listed(self, kind: int, phase: int, row: Listed) -> int:
        module, place, name, tensor, saved = row
        call = Call(NONE, Phase(phase), module, NONE, place, ())
        self.observe(call, Kind(kind), name, self.leaves("value", tensor), saved)
        return call.inputs[0] if call.inputs else NONE

    @abstractmethod
    def watch_gradient(self, tensor: Any, action: Callable[[Any], object]) -> None:
        """Call `action` with the tensor's gradient, if it has one and that arrives in this step."""

    def unseen(self, text: str) -> None:
        self.recording.warn_once("unseen", text)

    def whole_place(self, frame: FrameType | None = None) -> int:
        return self.places.capture(frame or sys._getframe(), None, NONE)

    def leaves(self, path: str, value: Any, open_objects: bool = False) -> Flattened:
        leaves = Flattened(self._is_array, MAX_ARGUMENT_LEAVES, open_objects)
        leaves.add(path, value)
        return leaves

    def no_leaves(self) -> Flattened:
        return Flattened(self._is_array, 0, False)

    def all_leaves(self, path: str, value: Any) -> Flattened:
        """Of a value that the user has handed over: objects are opened too."""
        leaves = Flattened(self._is_array, MAX_SAVED_LEAVES, open_objects=True)
        leaves.add(path, value)
        return leaves

    def save(self, name: str, value: Any, phase: Phase) -> None:
        """Keep `value` in full, and later its tensors' gradients."""
        leaves, scopes, place = (
            self.all_leaves(name, value),
            self.recording.scopes,
            self.whole_place(),
        )
        module, enter = (scopes[-1].module, scopes[-1].call) if scopes else (NONE, NONE)
        index = self.observe(
            Call(NONE, phase, module, enter, place, ()), Kind.SAVED, name, leaves, True
        )

        def save_gradient(path: str, gradient: Any) -> None:
            call = Call(NONE, Phase.BACKWARD, module, NONE, place, (), forward=index)
            self.observe(call, Kind.SAVED_GRADIENT, path, self.leaves("value", gradient), True)

        for path, leaf in zip(leaves.names, leaves.tensors, strict=True):
            self.watch_gradient(leaf, partial(save_gradient, path))

    def _how_much(self, call: Call, kind: Kind, name: str, leaves: Flattened, saved: bool) -> int:
        """What `observe` is to keep of each leaf."""
        if leaves.truncated:
            self.journal.note("unseen", f"a value of {name} is too large or deep to record whole")
        if kind in _INPUT_KINDS and call.phase != _OPTIMIZER:
            most = self.most_of_inputs
        else:
            most = SAVE if kind in _SAVED_KINDS else self.most_of_outputs
        return most if saved or not most else FINGERPRINT
