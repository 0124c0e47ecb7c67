"""What the PyTorch hooks share, and how they record a call that only looks at values."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from trainprobe.capture.journal import Journal
from trainprobe.capture.nested import Flattened
from trainprobe.capture.places import Places
from trainprobe.capture.recording import Recording
from trainprobe.capture.torch import private
from trainprobe.capture.torch.job_values import JobValues
from trainprobe.capture.torch.models import Models
from trainprobe.capture.torch.operator_traits import OperatorTraits
from trainprobe.capture.torch.shares import Shares
from trainprobe.capture.torch.values import FINGERPRINT, MENTION, SAVE, is_array
from trainprobe.schema.records import GRAD_ENABLED, Call, Kind, Phase, Signature

if TYPE_CHECKING:
    from trainprobe.capture.torch.what_if import WhatIf

_TORCH = os.path.dirname(torch.__file__)
_FRAMEWORK = (_TORCH + os.sep, _TORCH + "_npu" + os.sep)
_MAX_ARGUMENT_LEAVES = 1024  # a module may be handed a long list at every call
_INPUT_KINDS = frozenset((Kind.ENTER, Kind.PARAMETER, Kind.BUFFER))
_SAVED_KINDS = frozenset((Kind.SAVED, Kind.SAVED_GRADIENT))
_OPTIMIZER = Phase.OPTIMIZER
_encode = msgspec.msgpack.encode

# Called before an operator with its traits, signature and arguments. What it returns is called
# afterwards with the result, the call's number, its input values and the journal.
Conclude = Callable[[Any, int, tuple[int, ...], Journal], None]
Checker = Callable[[OperatorTraits, Signature, Any, dict[str, Any]], Conclude | None]


class Context:
    def __init__(
        self,
        recording: Recording,
        models: Sequence[torch.nn.Module] | None,
        checker: Checker | None,
        what_if: "WhatIf | None",
    ) -> None:
        self.checker = checker
        self.what_if = what_if
        self.recording, self.journal = recording, recording.journal
        self.guarded, options = recording.guarded, recording.options
        self.places = Places(self.journal.add_place, _FRAMEWORK, private.ENGINE_ENTRIES)
        self.values = JobValues(self.journal, self.unseen)
        self.models = Models(self.journal.add_module, recording.selection, models)
        header, self.shares = recording.header, None
        if (header.world_size > 1 or options.layout) and options.depth != "structure":
            self.shares = Shares(self.journal, self.values, self.models, header, options.layout)
        self.sees_writes = options.depth != "modules"
        most = MENTION if options.depth == "structure" else SAVE
        self.most_of_inputs = MENTION if options.values == "outputs" else most
        self.most_of_outputs = MENTION if options.values == "inputs" else most
        self._gradient_hooks: list[torch.utils.hooks.RemovableHandle] = []

    def unseen(self, text: str) -> None:
        self.recording.warn_once("unseen", text)

    def on_own_thread(self) -> bool:
        """The thread that opened the recording, or one that runs a backward pass."""
        return threading.get_ident() == self.recording.owner_thread or private.graph_task() != -1

    def observe(
        self, call: Call, kind: Kind, name: str, leaves: Flattened, saved: bool, afresh: bool
    ) -> int:
        """Complete and add a call that looks at `leaves`. Returns its index."""
        if kind in _INPUT_KINDS and call.phase != _OPTIMIZER:
            most = self.most_of_inputs
        else:
            most = SAVE if kind in _SAVED_KINDS else self.most_of_outputs
        keep = most if saved or not most else FINGERPRINT
        afresh = afresh or not self.sees_writes
        # An optimizer is about to read its gradients, so the program has waited for them.
        read = self.values.look if self.shares and kind != Kind.GRADIENT else self.values.read
        if self.shares and not self.sees_writes:
            self.values.arrivals.poll()
        inputs: list[int] = []
        tracked: tuple[int, ...] = ()
        for leaf in leaves.tensors:
            if isinstance(leaf, torch.Tensor):
                if leaf.requires_grad:
                    tracked += (len(inputs),)
                inputs.append(read(leaf, keep, afresh))
            else:
                inputs.append(self.values.array(leaf, keep))
        call.inputs = tuple(inputs)
        if self.journal.supervision:
            self.values.offer([x for x in leaves.tensors if isinstance(x, torch.Tensor)], ())
        names, traits = tuple(leaves.names), GRAD_ENABLED * torch.is_grad_enabled()
        # The encoding tells 1 from 1.0 and True, and is several times as fast as repr.
        scalars = _encode(leaves.scalars) if leaves.scalars else b""
        key = kind, name, names, scalars, tracked, traits
        signature = self.journal.signatures.get(key)
        if signature is None:
            new = Signature(kind, name, "", leaves.scalars, names, (), traits, tracked)
            signature = self.journal.add_signature(key, new)
        if leaves.truncated:
            self.journal.note("unseen", f"a value of {name} is too large or deep to record whole")
        call.signature = signature
        index = self.journal.add_call(call)
        if self.shares and keep and kind in (Kind.ENTER, Kind.EXIT) and not call.flags:
            self.shares.add_edge(index, leaves.tensors, inputs)
        return index

    def watch_gradient(self, tensor: Any, action: Callable[[torch.Tensor], object]) -> None:
        """Call `action` with the tensor's gradient, if that arrives within this step."""

        def hook(gradient: torch.Tensor | None) -> None:
            if gradient is not None and self.recording.live and not torch.compiler.is_compiling():
                self.guarded(action, gradient)

        if _requires_grad(tensor) and not private.is_functorch_wrapper(tensor):
            self._gradient_hooks.append(
                tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))
            )

    def drop_gradient_hooks(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()


def flattened(**named: Any) -> Flattened:
    leaves = Flattened(is_array, _MAX_ARGUMENT_LEAVES, open_objects=False)
    for name, value in named.items():
        leaves.add(name, value)
    return leaves


def _requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad
