"""Lists weights, buffers, gradients and optimizer state at the boundaries between phases."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, repeat
from typing import Any

from trainprobe.capture.module_tree import Entry, Member
from trainprobe.capture.observer import Observer
from trainprobe.capture.update_samples import StateOf, UpdateSampler
from trainprobe.schema.records import NONE, Call, Kind, Phase

Listing = tuple[tuple[Member, Any], tuple[int, int]]  # a member and its tensor; its call and value


def full_name(entry: Entry | None, name: str) -> str:
    return f"{entry.path}.{name}" if entry and entry.path else name


def _no_state(weight: Any) -> Mapping[str, Any]:
    return {}


class StateListing(ABC):
    """Fingerprints afresh each time, because weights are often written where no mode sees it."""

    def __init__(self, observer: Observer, sampler: UpdateSampler) -> None:
        self._observer, self._recording, self._sampler = observer, observer.recording, sampler
        options = observer.recording.options
        # What lies outside a chosen window would only show differences that cannot be placed.
        is_windowed = options.scope or options.tokens.spans
        self._phases = options.phases & {Phase.PARAMETER} if is_windowed else options.phases
        self._listed: set[int] = set()  # modules whose weights this step has recorded
        self._started: set[tuple[int, str]] = set()  # weights whose first value is saved
        self._gradients_listed = self._is_updating = self._has_optimizer = False
        self._optimizers: list[weakref.ref[Any]] = []  # those that have stepped in this step

    def before_forward(self, place: int, has_new_model: bool = False) -> None:
        """Record the weights of every model that this step has not seen yet."""
        models = self._observer.models
        if not self._listed:
            models.rescan()
        elif not has_new_model:
            return
        known, self._listed = self._listed, {NONE, *self._listed}
        for kind in Kind.PARAMETER, Kind.BUFFER:
            tensors = models.tensors(buffers=kind == Kind.BUFFER)
            members = [member for member in tensors if member[0].index not in known]
            self._listed.update([member[0].index for member in members])
            self._record_all(kind, Phase.PARAMETER, members, place)

    def before_update(self, optimizer: Any, place: int, gradients: Any) -> None:
        """`gradients` is what `_gradient_of` takes, or None if compiled code has hidden them."""
        self.before_forward(place)
        self._gradients_listed = self._has_optimizer = True
        if gradients is not None:
            self._record_gradients(self._members_of(optimizer), gradients, place)
        if self._wants(Phase.OPTIMIZER, None):
            call = Call(NONE, Phase.OPTIMIZER, NONE, NONE, place, ())
            leaves = self._observer.leaves("param_groups", self._settings_of(optimizer))
            self._observer.observe(call, Kind.OPTIMIZER, type(optimizer).__name__, leaves, False)

    def sample(self, optimizer: Any, gradients: Any) -> None:
        """After `before_update`, unless compiled code has made the update already."""
        self._sample(self._members_of(optimizer), gradients, self._state_of(optimizer))

    def before_update_by_hand(self, is_certain: bool) -> None:
        """After backward, an operator outside any optimizer writes to a weight, or only reads it.
        Then the gradients may yet be clipped, and a write takes them again."""
        is_new = not self._sampler.is_open or (is_certain and not self._is_updating)
        if is_new and not (self._optimizers or (self._has_optimizer and not is_certain)):
            self._sample(self._observer.models.tensors(buffers=False), True, _no_state)
        self._is_updating |= is_certain

    def after_update(self, optimizer: Any, place: int) -> None:
        self._sampler.end(self._state_of(optimizer))
        self._record_all(Kind.PARAMETER, Phase.OPTIMIZER, self._members_of(optimizer), place)
        self._record_state(optimizer, place)
        if weakref.ref(optimizer) not in self._optimizers:
            self._optimizers.append(weakref.ref(optimizer))

    def finish_step(self, last: bool) -> None:
        tensors = self._observer.models.tensors
        if not self._recording.in_optimizer:
            self._sampler.end(_no_state)
        self._sampler.finish_step()
        self._is_updating = False
        if self._observer.journal.call_count:
            self.before_forward(NONE)
            if not self._gradients_listed:
                self._record_gradients(tensors(buffers=False), True, NONE)
            self._record_all(Kind.BUFFER, Phase.FORWARD, tensors(buffers=True), NONE)
            is_followed = self._recording.selects(self._observer.journal.step + 1)
            # No later step will show what an update without an optimizer object did.
            if last and not self._recording.updated:
                self._record_all(Kind.PARAMETER, Phase.OPTIMIZER, tensors(buffers=False), NONE)
            elif last or not self._optimizers or not is_followed:
                self._look_again()
        self._listed, self._gradients_listed, self._optimizers = set(), False, []

    @abstractmethod
    def _gradient_of(self, weight: Any, gradients: Any) -> Any:
        """None if it has none. `gradients` is True for those of the latest backward pass."""

    @abstractmethod
    def _weights_of(self, optimizer: Any) -> Iterable[tuple[str, Any]]:
        """With names for those that are in no model."""

    @abstractmethod
    def _settings_of(self, optimizer: Any) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _state_of(self, optimizer: Any) -> StateOf:
        """From a weight to what the optimizer keeps for it."""

    def _on_listed(self, kind: Kind, phase: Phase, listed: Iterable[Listing]) -> None:  # noqa: B027
        pass

    def _members_of(self, optimizer: Any) -> Iterator[Member]:
        unnamed = {id(weight): (None, name, weight) for name, weight in self._weights_of(optimizer)}
        members = list(self._observer.models.tensors(buffers=False))
        held = [unnamed.pop(id(member[2]), None) for member in members]
        others = [member[2] for member, own in zip(members, held, strict=True) if not own]
        masters = self._masters(others, [each[2] for each in unnamed.values()]) if unnamed else {}
        for (entry, name, weight), own in zip(members, held, strict=True):
            if own := own or unnamed.pop(masters.get(id(weight), 0), None):
                yield entry, name, own[2]
        yield from unnamed.values()

    def _masters(self, weights: list[Any], held: list[Any]) -> Mapping[int, int]:
        """By id: the wider copy among those `held` that stands for a model's weight."""
        return {}

    def _sample(self, members: Iterable[Member], gradients: Any, state_of: StateOf) -> None:
        if self._observer.most_of_inputs and self._observer.most_of_outputs:
            wanted = (each for each in members if self._wants(Phase.OPTIMIZER, each[0]))
            self._sampler.begin(((m, self._gradient_of(m[2], gradients)) for m in wanted), state_of)

    def _look_again(self) -> None:
        """An update by hand, or what was written after an update, may show in no later step."""
        self._record_all(Kind.STATE, Phase.OPTIMIZER, self._observer.models.tensors(False), NONE)
        for reference in self._optimizers:
            if (optimizer := reference()) is not None:
                self._record_state(optimizer, NONE)

    def _record_state(self, optimizer: Any, place: int) -> None:
        state_of = self._state_of(optimizer)
        members: list[Member] = []
        for entry, name, weight in self._members_of(optimizer):
            if state := state_of(weight):
                leaves = self._observer.leaves(name, state)
                members += [
                    (entry, *leaf) for leaf in zip(leaves.names, leaves.tensors, strict=True)
                ]
        self._record_all(Kind.STATE, Phase.OPTIMIZER, members, place)

    def _record_gradients(self, members: Iterable[Member], gradients: Any, place: int) -> None:
        pairs = [(member, self._gradient_of(member[2], gradients)) for member in members]
        self._record(Kind.GRADIENT, Phase.BACKWARD, [p for p in pairs if p[1] is not None], place)

    def _record_all(self, kind: Kind, phase: Phase, members: Iterable[Member], place: int) -> None:
        self._record(kind, phase, [(member, member[2]) for member in members], place)

    def _record(
        self, kind: Kind, phase: Phase, pairs: list[tuple[Member, Any]], place: int
    ) -> None:
        """Each member comes with the tensor to look at: its own, or its gradient."""
        selection, options = self._recording.selection, self._recording.options
        saved: Iterable[bool] = repeat(False)
        if kind != Kind.STATE and (selection.saves_any or options.save_start):
            saved = [self._saves(phase, entry, name) for (entry, name, _), _ in pairs]
        if options.modules or phase not in self._phases:
            wanted = [self._wants(phase, member[0]) for member, _ in pairs]
            pairs, saved = list(compress(pairs, wanted)), compress(saved, wanted)
        at_call = kind in (Kind.BUFFER, Kind.GRADIENT)
        rows = [
            (entry.index, entry.place if at_call and entry.place != NONE else place, name, t, saves)
            if entry
            else (NONE, place, name, t, saves)
            for ((entry, name, _), t), saves in zip(pairs, saved, strict=False)
        ]
        calls = self._observer.observe_each(kind, phase, rows)
        self._on_listed(kind, phase, zip(pairs, calls, strict=True))

    def _wants(self, phase: Phase, entry: Entry | None) -> bool:
        choice = entry.choice if entry else self._recording.selection.outside
        return choice.recorded and phase in self._phases

    def _saves(self, phase: Phase, entry: Entry | None, name: str) -> bool:
        """Asked once for each listing: only a weight's first is the start."""
        saved = self._recording.selection.saves_parameter(full_name(entry, name))
        saved = saved or bool(entry and entry.choice.saved)
        if self._recording.options.save_start and phase == Phase.PARAMETER:
            identity = entry.index if entry else NONE, name
            saved |= identity not in self._started
            self._started.add(identity)
        return saved
