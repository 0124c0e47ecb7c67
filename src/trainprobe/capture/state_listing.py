"""Lists weights, buffers, gradients and optimizer state at the boundaries between phases."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from trainprobe.capture.module_tree import Entry, Member
from trainprobe.capture.observer import Observer
from trainprobe.capture.update_samples import StateOf, UpdateSampler
from trainprobe.schema.records import NONE, Call, Kind, Phase

Listing = tuple[Member, Any, int, int]  # with the tensor that was looked at, its call and its value


def full_name(entry: Entry | None, name: str) -> str:
    return f"{entry.path}.{name}" if entry and entry.path else name


def no_state(weights: list[Any]) -> list[Mapping[str, Any]]:
    return []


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
        # The latest answer of `members_of`, while an optimizer steps.
        self._held: list[Any] = []
        self._members: list[Member] = []

    def before_forward(self, place: int, has_new_model: bool = False) -> None:
        """Record the weights of every model that this step has not seen yet."""
        models = self._observer.models
        if not self._listed:
            models.rescan()
        elif not has_new_model:
            return
        known, self._listed = self._listed, {NONE, *self._listed}
        for kind in Kind.PARAMETER, Kind.BUFFER:
            tensors = models.tensors(buffers=True) if kind == Kind.BUFFER else self._weights()
            members = [member for member in tensors if member[0].index not in known]
            self._listed.update([member[0].index for member in members])
            self._record_all(kind, Phase.PARAMETER, members, place)

    def before_update(self, optimizer: Any, place: int, gradients: Any) -> None:
        """`gradients` is what `_gradients_of` takes, or None if compiled code has hidden them."""
        self.before_forward(place)
        self._gradients_listed = self._has_optimizer = True
        if gradients is not None:
            self._record_gradients(self.members_of(optimizer), gradients, place)
        if self._wants(Phase.OPTIMIZER, None):
            call = Call(NONE, Phase.OPTIMIZER, NONE, NONE, place, ())
            leaves = self._observer.leaves("param_groups", self._settings_of(optimizer))
            self._observer.observe(call, Kind.OPTIMIZER, type(optimizer).__name__, leaves, False)

    def sample(self, optimizer: Any, gradients: Any) -> None:
        """After `before_update`, unless compiled code has made the update already."""
        self._sample(self.members_of(optimizer), gradients, self._state_of(optimizer))

    def before_update_by_hand(self, is_certain: bool) -> None:
        """After backward, an operator outside any optimizer writes to a weight, or only reads it.
        Then the gradients may yet be clipped, and a write takes them again."""
        is_new = not self._sampler.is_open or (is_certain and not self._is_updating)
        if is_new and not (self._optimizers or (self._has_optimizer and not is_certain)):
            self._sample(self._observer.models.tensors(buffers=False), True, no_state)
        self._is_updating |= is_certain

    def after_update(self, optimizer: Any, place: int) -> None:
        self._sampler.end(self._state_of(optimizer))
        self._record_all(Kind.PARAMETER, Phase.OPTIMIZER, self.members_of(optimizer), place)
        self._record_state(optimizer, place)
        self._held, self._members = [], []
        if weakref.ref(optimizer) not in self._optimizers:
            self._optimizers.append(weakref.ref(optimizer))

    def finish_step(self, last: bool) -> None:
        tensors = self._observer.models.tensors
        if not self._recording.in_optimizer:
            self._sampler.end(no_state)
        self._sampler.finish_step()
        self._is_updating = False
        if self._observer.journal.call_count:
            self.before_forward(NONE)
            if not self._gradients_listed:
                self._record_gradients(tensors(buffers=False), True, NONE)
            self._record_all(Kind.BUFFER, Phase.FORWARD, tensors(buffers=True), NONE)
            options = self._recording.options
            is_followed = self._recording.selects(self._observer.journal.step + 1)
            if options.lockstep or options.save_lockstep:
                is_followed = False  # the next step would overwrite them
            # No later step will show what an update without an optimizer object did.
            if last and not self._recording.updated:
                self._record_all(Kind.PARAMETER, Phase.OPTIMIZER, self._weights(), NONE)
            elif last or not self._optimizers or not is_followed:
                self._look_again()
        self._listed, self._gradients_listed, self._optimizers = set(), False, []
        self._held, self._members = [], []

    @abstractmethod
    def _gradients_of(self, members: Sequence[Member], gradients: Any) -> list[Any]:
        """None where it has none. `gradients` is True for those of the latest backward pass."""

    @abstractmethod
    def _weights_of(self, optimizer: Any) -> list[Any]: ...

    @abstractmethod
    def _names_of(self, optimizer: Any) -> list[str]:
        """Of those weights, for the ones that are in no model."""

    @abstractmethod
    def _settings_of(self, optimizer: Any) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _state_of(self, optimizer: Any) -> StateOf: ...

    def _weights(self) -> Sequence[tuple[Entry, str, Any]]:
        """As they are kept between two steps."""
        return self._observer.models.tensors(buffers=False)

    def _on_listed(self, kind: Kind, phase: Phase, listed: Iterable[Listing]) -> None:  # noqa: B027
        pass

    def members_of(self, optimizer: Any) -> list[Member]:
        """In the models' order. A tied weight comes under its first name."""
        weights = self._weights_of(optimizer)
        if len(weights) != len(self._held) or not all(map(is_, weights, self._held)):
            self._held, self._members = weights, self._named(optimizer, weights)
        return self._members

    def _named(self, optimizer: Any, weights: list[Any]) -> list[Member]:
        unnamed = dict(zip(map(id, weights), weights, strict=True))
        members = self._observer.models.tensors(buffers=False)
        held = [unnamed.pop(id(member[2]), None) for member in members]
        if unnamed:
            others = [m[2] for m, own in zip(members, held, strict=True) if own is None]
            masters = self._masters(others, list(unnamed.values()))
            held = [
                unnamed.pop(masters.get(id(member[2]), 0), None) if own is None else own
                for member, own in zip(members, held, strict=True)
            ]
        found: list[Member] = [
            (member[0], member[1], own)
            for member, own in zip(members, held, strict=True)
            if own is not None
        ]
        if unnamed:
            ids = map(id, self._weights_of(optimizer))
            names = dict(zip(ids, self._names_of(optimizer), strict=True))
            found += [(None, names[key], weight) for key, weight in unnamed.items()]
        return found

    def _masters(self, weights: list[Any], held: list[Any]) -> Mapping[int, int]:
        """By id: the wider copy among those `held` that stands for a model's weight."""
        return {}

    def _sample(self, members: Sequence[Member], gradients: Any, state_of: StateOf) -> None:
        if self._observer.most_of_inputs and self._observer.most_of_outputs:
            if self._recording.options.modules or Phase.OPTIMIZER not in self._phases:
                members = [each for each in members if self._wants(Phase.OPTIMIZER, each[0])]
            self._sampler.begin(members, self._gradients_of(members, gradients), state_of)

    def _look_again(self) -> None:
        """An update by hand, or what was written after an update, may show in no later step."""
        self._record_all(Kind.STATE, Phase.OPTIMIZER, self._weights(), NONE)
        for reference in self._optimizers:
            if (optimizer := reference()) is not None:
                self._record_state(optimizer, NONE)

    def _record_state(self, optimizer: Any, place: int) -> None:
        members = self.members_of(optimizer)
        found: list[Member] = []
        states = self._state_of(optimizer)([member[2] for member in members])
        for (entry, name, _), state in zip(members, states, strict=False):
            leaves = self._observer.leaves(name, state)
            found += zip(repeat(entry), leaves.names, leaves.tensors)
        self._record_all(Kind.STATE, Phase.OPTIMIZER, found, place)

    def _record_gradients(self, members: Sequence[Member], gradients: Any, place: int) -> None:
        found = self._gradients_of(members, gradients)
        has = [gradient is not None for gradient in found]
        members, found = list(compress(members, has)), list(compress(found, has))
        self._record_all(Kind.GRADIENT, Phase.BACKWARD, members, place, found)

    def _record_all(
        self,
        kind: Kind,
        phase: Phase,
        members: Sequence[Member],
        place: int,
        gradients: list[Any] | None = None,
    ) -> None:
        """Looks at the members' own tensors, or at their `gradients`."""
        selection, options = self._recording.selection, self._recording.options
        tensors = [member[2] for member in members] if gradients is None else gradients
        saved = [False] * len(members)
        if kind != Kind.STATE and (selection.saves_any or options.save_start):
            saved = [self._saves(phase, entry, name) for entry, name, _ in members]
        if options.modules or phase not in self._phases:
            wanted = [self._wants(phase, member[0]) for member in members]
            members, tensors = list(compress(members, wanted)), list(compress(tensors, wanted))
            saved = list(compress(saved, wanted))
        at_call = kind in (Kind.BUFFER, Kind.GRADIENT)
        rows = [
            (entry.index, entry.place if at_call and entry.place != NONE else place, name, t, saves)
            if entry is not None
            else (NONE, place, name, t, saves)
            for (entry, name, _), t, saves in zip(members, tensors, saved, strict=True)
        ]
        first = self._observer.journal.call_count
        values = self._observer.observe_each(kind, phase, rows)
        self._on_listed(kind, phase, zip(members, tensors, count(first), values))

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
