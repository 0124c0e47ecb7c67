"""Records parameters, buffers and gradients at the boundaries between phases."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import mindspore as ms

from trainprobe.capture.mindspore.context import Context, flattened
from trainprobe.capture.mindspore.models import Member
from trainprobe.capture.mindspore.settings import parameter_groups
from trainprobe.capture.nested import storable_text
from trainprobe.capture.state_selection import StateSelection, listing_call
from trainprobe.schema.records import NONE, Call, Kind, Phase


class StateRecorder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._listed: set[int] = set()  # Cells whose weights this step has recorded
        self._selection = StateSelection(context.recording)
        # Of the latest backward pass, by parameter, for a step in which no optimizer gets them.
        self._gradients: dict[int, Any] = {}
        self._gradients_listed = False

    @property
    def has_weights(self) -> bool:
        return bool(self._listed)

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

    def after_backward(self, weights: Sequence[Any], gradients: Sequence[Any]) -> None:
        if not self._gradients_listed:
            self._gradients.update(zip(map(id, weights), gradients, strict=True))

    def before_update(self, optimizer: Any, place: int, gradients: Any) -> None:
        """`gradients` is None if compiled code has hidden them."""
        given = gradients if isinstance(gradients, tuple | list) else ()
        by_weight = dict(zip(map(id, optimizer.parameters), given, strict=False))
        self._record_gradients(self._members_of(optimizer), by_weight, place)
        if self._selection.wants(Phase.OPTIMIZER, None):
            call = Call(NONE, Phase.OPTIMIZER, NONE, NONE, place, ())
            leaves = flattened(param_groups=parameter_groups(optimizer))
            self._context.observe(call, Kind.OPTIMIZER, type(optimizer).__name__, leaves, False)

    def after_update(self, optimizer: Any, place: int) -> None:
        for member in self._members_of(optimizer):
            self._record(Kind.PARAMETER, Phase.OPTIMIZER, member, place)

    def finish_step(self) -> None:
        models = self._context.models
        if self._context.journal.call_count:
            self._record_gradients(models.tensors(buffers=False), self._gradients, NONE)
            for member in models.tensors(buffers=True):
                self._record(Kind.BUFFER, Phase.FORWARD, member, NONE)
        self._listed, self._gradients, self._gradients_listed = set(), {}, False

    def finish_run(self) -> None:
        """No later step will show what an update without an optimizer object did."""
        if not self._context.recording.updated and self._context.journal.call_count:
            for member in self._context.models.tensors(buffers=False):
                self._record(Kind.PARAMETER, Phase.OPTIMIZER, member, NONE)

    def _record_gradients(
        self, members: Iterable[Member], gradients: dict[int, Any], place: int
    ) -> None:
        self._gradients, self._gradients_listed = {}, True
        for member in members:
            gradient = gradients.get(id(member[2]))
            if isinstance(gradient, ms.Tensor):
                self._record(Kind.GRADIENT, Phase.BACKWARD, member, place, gradient)
            elif gradient is not None:
                self._context.unseen(f"gradients of type {type(gradient).__name__} are not read")

    def _members_of(self, optimizer: Any) -> Iterator[Member]:
        """An optimizer's parameters, by their names in a model where they have one."""
        unnamed = {id(p): (None, storable_text(p.name), p) for p in optimizer.parameters}
        for member in self._context.models.tensors(buffers=False):
            if unnamed.pop(id(member[2]), None):
                yield member
        yield from unnamed.values()

    def _record(
        self, kind: Kind, phase: Phase, member: Member, place: int, gradient: Any = None
    ) -> None:
        entry, name, owner = member
        saved = self._selection.saves(phase, entry, name)
        if self._selection.wants(phase, entry):
            call = listing_call(kind, phase, entry, place)
            leaves = flattened(value=owner if gradient is None else gradient)
            self._context.observe(call, kind, name, leaves, saved)
