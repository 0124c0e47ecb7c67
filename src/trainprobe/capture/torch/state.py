"""Records parameters, buffers and gradients at the boundaries between phases."""

from collections.abc import Iterator
from typing import Any

import torch

from trainprobe.capture.state_selection import StateSelection, full_name, listing_call
from trainprobe.capture.torch.context import Context, flattened
from trainprobe.capture.torch.models import Entry
from trainprobe.schema.records import NONE, Call, Kind, Phase

_Member = tuple[Entry | None, str, torch.Tensor]


class StateRecorder:
    """Fingerprints afresh each time, because weights are often written where no mode sees it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._listed: set[int] = set()  # modules whose weights this step has recorded
        self._gradients_listed = False
        self._selection = StateSelection(context.recording)

    def before_forward(self, place: int) -> None:
        """Record the weights of every model that this step has not seen yet."""
        models = self._context.models
        if not self._listed:
            models.rescan()
        known, self._listed = self._listed, {NONE, *self._listed}
        for kind in Kind.PARAMETER, Kind.BUFFER:
            for entry, name, tensor in models.tensors(buffers=kind == Kind.BUFFER):
                if entry.index not in known:
                    self._listed.add(entry.index)
                    self._record(kind, Phase.PARAMETER, (entry, name, tensor), place)

    @property
    def has_weights(self) -> bool:
        return bool(self._listed)

    def before_update(self, optimizer: Any, place: int, with_gradients: bool) -> None:
        self._gradients(self._members_of(optimizer) if with_gradients else iter(()), place)
        groups = [
            {name: value for name, value in group.items() if name not in ("params", "param_names")}
            for group in optimizer.param_groups
        ]
        if self._selection.wants(Phase.OPTIMIZER, None):
            call = Call(NONE, Phase.OPTIMIZER, NONE, NONE, place, ())
            name, leaves = type(optimizer).__name__, flattened(param_groups=groups)
            self._context.observe(call, Kind.OPTIMIZER, name, leaves, saved=False, afresh=True)

    def after_update(self, optimizer: Any, place: int) -> None:
        for member in self._members_of(optimizer):
            self._record(Kind.PARAMETER, Phase.OPTIMIZER, member, place)

    def finish_step(self) -> None:
        context = self._context
        if context.journal.call_count:
            if not self._gradients_listed:
                self._gradients(context.models.tensors(buffers=False), NONE)
            for member in context.models.tensors(buffers=True):
                self._record(Kind.BUFFER, Phase.FORWARD, member, NONE)
        self._listed, self._gradients_listed = set(), False

    def finish_run(self) -> None:
        """No later step will show what an update without an optimizer object did."""
        if not self._context.recording.updated and self._context.journal.call_count:
            for member in self._context.models.tensors(buffers=False):
                self._record(Kind.PARAMETER, Phase.OPTIMIZER, member, NONE)

    def _gradients(self, members: Iterator[_Member], place: int) -> None:
        self._gradients_listed = True
        for entry, name, parameter in members:
            # Megatron-style trainers accumulate beside the parameter.
            gradient = getattr(parameter, "main_grad", None)
            if gradient is None and parameter.is_leaf:
                gradient = parameter.grad
            if gradient is not None:
                self._record(
                    Kind.GRADIENT, Phase.BACKWARD, (entry, name, parameter), place, gradient
                )

    def _members_of(self, optimizer: Any) -> Iterator[_Member]:
        """An optimizer's parameters, by their names in a model where they have one."""
        unnamed = {
            id(parameter): (None, f"param_groups[{group}][{index}]", parameter)
            for group, settings in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(settings["params"])
        }
        for member in self._context.models.tensors(buffers=False):
            if unnamed.pop(id(member[2]), None):
                yield member
        yield from unnamed.values()

    def _record(
        self, kind: Kind, phase: Phase, member: _Member, place: int, gradient: Any = None
    ) -> None:
        entry, name, owner = member
        tensor = owner if gradient is None else gradient
        saved = self._selection.saves(phase, entry, name)
        if self._selection.wants(phase, entry):
            call = listing_call(kind, phase, entry, place)
            leaves, shares = flattened(value=tensor), self._context.shares
            index = self._context.observe(call, kind, name, leaves, saved, afresh=True)
            if shares and kind != Kind.BUFFER:
                shares.add_weight(index, tensor, call.inputs[0], full_name(entry, name), owner)
                if phase == Phase.PARAMETER:
                    shares.add_replicas(index, owner)
