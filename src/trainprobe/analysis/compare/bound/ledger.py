"""Keeps each excess while the sweep follows it, and notes what becomes of it."""

from dataclasses import dataclass, replace

from trainprobe.analysis.compare.bound.trace import Effect, Excess, Site
from trainprobe.analysis.compare.differences import Excesses
from trainprobe.analysis.compare.history import History
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.schema.records import NONE, Phase


@dataclass(slots=True)
class Followed:
    excess: Excess
    is_exact: bool = False  # integers or a mask's positions differ, which nothing cancels
    is_sized: bool = True  # its size is a distance, so rules can predict what should follow
    crossed: bool = False  # it has passed through code that differs, which may undo it
    undone: bool = False  # on some path, later code has made up for it
    passed_forward: bool = False  # it was undone, and had no effect until backward
    before_update: bool = False  # it took effect in forward or backward
    escaped: bool = False  # it has left the module in which it arose
    is_reordered: bool = False  # a weight in another order, which its readers may expect
    effect: Effect | None = None
    followers: int = 0
    phase: Phase | None = None


class Ledger:
    def __init__(self, history: History) -> None:
        earlier = Excess(Site.FACT, (NONE, NONE), measured=history.cause_error)
        self.entries = [Followed(earlier, effect=Effect.EARLIER)]
        self.sweep_phase = Phase.PARAMETER  # of the call that the sweep has come to

    @property
    def has_new(self) -> bool:
        return len(self.entries) > 1

    def add(self, entry: Followed) -> Excesses:
        self.entries.append(entry)
        return (len(self.entries) - 1,)

    def of(self, excesses: Excesses) -> list[Followed]:
        return [self.entries[index] for index in excesses]

    def without_effect(self, excesses: Excesses) -> Excesses:
        return tuple(index for index in excesses if not self.entries[index].effect)

    def are_tie_orders(self, excesses: Excesses) -> bool:
        return bool(excesses) and all(self.entries[i].excess.is_tie_order for i in excesses)

    def count_follower(self, excesses: Excesses, call: int) -> None:
        """The call in which an excess arose does not follow from it."""
        entry = self.entries[excesses[0]]
        entry.followers += entry.excess.calls[1] != call

    def cross(self, excesses: Excesses) -> None:
        for index in excesses:
            self.entries[index].crossed = True

    def undo(self, excesses: Excesses) -> None:
        for index in excesses:
            self.entries[index].undone |= not self.entries[index].effect

    def reach_a_result(self, excesses: Excesses, is_reordered: bool = False) -> None:
        """`is_reordered`: the result is the reference's in another order, as it may be."""
        entries = self.of(excesses)
        if is_reordered and any(each.is_reordered for each in self.entries):
            entries = [each for each in entries if not (each.is_reordered or each.undone)]
        for each in _not_undone_elsewhere(entries) or entries:
            self._take_effect(each, Effect.REACHES_A_RESULT)

    def _take_effect(self, entry: Followed, effect: Effect) -> None:
        if not entry.effect:
            entry.effect, entry.before_update = effect, self.sweep_phase < Phase.OPTIMIZER
            entry.passed_forward = entry.undone and self.sweep_phase > Phase.FORWARD

    def fade(self, excesses: Excesses, cancelled: bool, same_code: bool) -> None:
        """The difference has sunk into the rounding noise. If nothing undid it, it was real."""
        if cancelled and _undo_each_other(self.of(excesses)):
            self.cross(excesses)
        for each in self.of(excesses):
            if each.undone and (each.is_reordered or self.sweep_phase == Phase.OPTIMIZER):
                continue
            if _diluted_outside_its_module(each, cancelled) or (
                same_code and _faded_in_the_same_code(each, cancelled)
            ):
                self._take_effect(each, Effect.DILUTED)
            # A norm for clipping hides any error, and takes none out of the gradient.
            each.undone |= cancelled and not each.effect and self.sweep_phase != Phase.OPTIMIZER

    def closed(self) -> tuple[Excess, ...]:
        return tuple(
            replace(
                each.excess,
                effect=each.effect,
                followers=each.followers,
                phase=each.phase,
                is_doubtful=each.passed_forward or each.is_reordered or each.excess.is_tie_order,
                is_reordered=each.is_reordered,
                before_update=each.before_update,
            )
            for each in self.entries
        )


@heuristic
def _not_undone_elsewhere(entries: list[Followed]) -> list[Followed]:
    """One that was undone on another path, as a mask in another form is, only travels along."""
    return [each for each in entries if not each.undone]


@heuristic
def _undo_each_other(entries: list[Followed]) -> bool:
    """As labels and logits do that both stand in another order."""
    return len({each.is_exact for each in entries if not each.effect}) == 2


@heuristic
def _diluted_outside_its_module(entry: Followed, cancelled: bool) -> bool:
    """A module that is written in another way still returns the same."""
    return entry.escaped and entry.is_sized and not cancelled


@heuristic
def _faded_in_the_same_code(entry: Followed, cancelled: bool) -> bool:
    """Only code that differs between the runs can make up for a difference."""
    return not entry.crossed and (entry.is_exact or not cancelled)
