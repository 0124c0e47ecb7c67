"""What the sweep knows so far. It never leaves this package."""

import math

from msgspec.structs import replace

from trainprobe.analysis.compare.align.pairing import Pairing
from trainprobe.analysis.compare.bound.ledger import Ledger
from trainprobe.analysis.compare.bound.noise import Calibration
from trainprobe.analysis.compare.bound.other_ranks import rounding_received
from trainprobe.analysis.compare.bound.propagation import Propagation
from trainprobe.analysis.compare.bound.size_changes import kernel_changes_the_norm
from trainprobe.analysis.compare.bound.statistics import StatisticsBounds
from trainprobe.analysis.compare.bound.trace import (
    CANCELLED,
    Effect,
    ResultCheck,
    RouteCheck,
    is_steered,
)
from trainprobe.analysis.compare.bound.unseen_code import UnseenCode
from trainprobe.analysis.compare.differences import (
    Bound,
    Bounded,
    Difference,
    Excesses,
    Key,
    Pair,
    Route,
    Unbounded,
    bounded,
)
from trainprobe.analysis.compare.measure.distances import FP16_UNDERFLOW, Distances
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.numerics.distance import (
    FLOOR,
    WIDEST_LIMIT,
    is_multiple,
    is_spread,
    relative_distance,
)
from trainprobe.numerics.fingerprint import BUCKETS, Fingerprint
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.schema.records import NONE, POINTWISE

OTHER_CHOICE = Unbounded("rounding changed a top-k, argmax or comparison before it")
_LEAST_FACTOR = 0.02  # off 1: a smaller one may come from a rounded constant


class SweepState:
    def __init__(
        self,
        pairing: Pairing,
        distances: Distances,
        calibration: Calibration | None,
        every_bound: bool,
    ) -> None:
        self.pair, self.pairing, self.distances = distances.pair, pairing, distances
        pair, self.calibration = self.pair, calibration
        self.graphs, self.evidence, self.history = pair.graphs, pair.evidence, pair.history
        # Noise runs may tighten a bound, and saved tensors are searched for single elements.
        self.may_screen = not (calibration or distances.saved.exist)
        self.needs_every_bound = every_bound
        self.ledger = Ledger(pair.history)
        self.statistics = StatisticsBounds(pair) if pair.evidence.only_statistics else None
        self.unseen = UnseenCode(pair, self.ledger, self.statistics)
        received = [rounding_received(pair.graphs[s], s, pair.history.remote) or {} for s in (0, 1)]
        self.reference, self.suspect = (
            Propagation(pair.graphs, side, self.unseen.expect, self.ledger, received[side])
            for side in (0, 1)
        )
        self.differences: dict[Key, Difference] = {}
        self.bounds: dict[Key, Bound] = {}
        self.result_checks: list[ResultCheck] = []
        self.route_checks: list[RouteCheck] = []
        self.steered: set[int] = set()  # modules whose code follows a changed choice
        self.agrees = bytearray(len(pair.graphs[1].calls))
        self.is_rounded = self.choice_may_differ = self.choice_differs = False
        self.loss_excesses: Excesses = ()
        self.notes: list[str] = []

    def key(self, values: Pair) -> Key:
        return self.graphs[0].hashes[values[0]], self.graphs[1].hashes[values[1]]

    def same_size(self, a: int, b: int) -> bool:
        return self.graphs[0].elements[a].size == self.graphs[1].elements[b].size

    def settle(self, a: int, b: int, found: Difference) -> None:
        self.reference.settle(a, found)
        self.suspect.settle(b, found)

    @heuristic
    def choice_steers_python(self, call: int) -> None:
        """`call` reads a choice that rounding has changed. As in a mixture of experts, its module
        may then make other calls, on other shapes."""
        record, op = self.graphs[1].calls[call], self.graphs[1].ops[call]
        if record.phase <= phases.FORWARD and record.module != NONE:
            # Arithmetic steers nothing, but a comparison such as `choice == expert` may.
            computes = any(self.graphs[1].elements[each].is_float for each in record.outputs)
            if not (op.signature.traits & POINTWISE and computes):
                self.steered.add(record.module)

    def control_flow_may_differ(self, call: int) -> bool:
        return is_steered(self.graphs[1], call, self.steered, self.pair.updates_differ)

    def judge(
        self, values: Pair, found: Difference, expected: Difference, bound: Bound, same_code: bool
    ) -> tuple[Difference, Bound, bool]:
        """The last word on every bound. Returns `found` with what it inherits, the bound, and
        whether it is beyond that with no earlier excess to account for it."""
        is_discrete, is_choice = not self.graphs[1].elements[values[1]].is_float, False
        least = min(_LEAST_FACTOR + 2 * SAFETY * self.pair.roundoff, LINEAR_LIMIT)
        if self._judged_by_its_sender(values[1]):
            bound, is_choice = Unbounded("another rank has judged it"), is_discrete
        elif least < found.actual < bound.limit and self._scaled_copy(values, found, expected):
            bound = bounded(least, "a multiple of the reference")
        elif found.actual < bound.limit:
            sides = self.reference, self.suspect
            is_tied = self.ledger.are_tie_orders(expected.excesses)
            moved = kernel_changes_the_norm(self.distances, sides, values, found, expected, is_tied)
            bound = moved or bound
        if self.calibration:
            bound = self.calibration.bound(values[0], found.actual, expected.explained, bound)
            is_choice |= is_discrete and bound.limit > FLOOR
        is_choice |= found.other_choice
        self.choice_differs |= is_choice or self.calibration is not None
        self.choice_may_differ |= self.choice_differs or expected.other_choice
        self.bounds[self.key(values)] = bound
        error, excesses = found.actual, expected.excesses
        if found.nonfinite and not expected.other_choice:
            explained = 0.0
        elif error < bound.limit and not (
            excesses and self._is_still_there(error, expected, bound, same_code)
        ):
            self.is_rounded |= error > 0
            if error and excesses:
                spared = self._undone_under_a_wide_bound(excesses, bound) or ()
                faded = tuple(each for each in excesses if each not in spared)
                self.ledger.fade(faded, error < CANCELLED * expected.actual, same_code)
            return replace(found, explained=error, other_choice=is_choice), bound, False
        else:
            explained = min(expected.explained, error)
        found = replace(found, explained=explained, excesses=excesses, other_choice=is_choice)
        return found, bound, not excesses

    def _is_still_there(
        self, error: float, expected: Difference, bound: Bound, same_code: bool
    ) -> bool:
        """Whether a value that lies within its bound still carries the excesses before it."""
        excesses, has_fallen = expected.excesses, error < CANCELLED * expected.actual
        is_kept = self.statistics is not None and self._statistics_undo_nothing(
            error, excesses, same_code
        )
        # A wide bound, as behind a kink, must not turn another order into rounding.
        is_reordered = error > WIDEST_LIMIT and expected.explained <= LINEAR_LIMIT
        is_kept |= is_reordered and self.ledger.are_tie_orders(excesses)
        return is_kept or (
            not has_fallen and self._wide_bound_clears_nothing(error, excesses, bound)
        )

    @heuristic
    def _statistics_undo_nothing(self, error: float, excesses: Excesses, same_code: bool) -> bool:
        """Statistics come to agree behind any norm layer, whatever the elements are."""
        entries = self.ledger.of(excesses)
        for each in entries:
            if same_code and error > 0 and not (each.crossed or each.undone):
                each.effect = each.effect or Effect.UNTRACEABLE
        return any(each.effect for each in entries)

    @heuristic
    def _wide_bound_clears_nothing(self, error: float, excesses: Excesses, bound: Bound) -> bool:
        """A bound too wide to mean anything clears no excess that could account for the error."""
        if bound.limit <= LINEAR_LIMIT or error <= SAFETY * (self.pair.roundoff + FLOOR):
            return False
        entries = (each for each in self.ledger.of(excesses) if not each.undone)
        return any(error > CANCELLED * (each.excess.measured or 0.0) for each in entries)

    @heuristic
    def _undone_under_a_wide_bound(self, excesses: Excesses, bound: Bound) -> Excesses:
        """Nor does such a bound show that an excess has come back which other code was seen to
        undo: the error may as well be noise, as that of Adam's steps is."""
        if bound.limit <= WIDEST_LIMIT or not self.evidence.sees_writes:
            return ()
        entries = zip(excesses, self.ledger.of(excesses), strict=True)
        return tuple(index for index, each in entries if each.undone and each.crossed)

    @heuristic
    def _judged_by_its_sender(self, value: int) -> bool:
        """A message has the error that it had on the rank that sent it."""
        return self.graphs[1].hashes[value] in self.history.remote.sent

    @heuristic
    def _scaled_copy(self, values: Pair, found: Difference, expected: Difference) -> bool:
        """However wide a bound is, rounding does not negate or multiply a whole tensor."""
        if found.other_choice or expected.other_choice or expected.route == Route.UNKNOWN:
            return False
        size = self.graphs[1].elements[values[1]].size
        underflow = FP16_UNDERFLOW * math.sqrt(size)
        if self.pair.updates_differ or (self.distances.underflow and found.norm < underflow):
            return False
        a, b = (graph.fingerprint(v) for graph, v in zip(self.graphs, values, strict=True))
        if not is_multiple(a, b) or _few_elements_are_left(b, size, found, expected):
            return False
        if found.actual <= LINEAR_LIMIT:  # so close, any two tensors are in line
            rest = relative_distance(a, b, b.body_norm / a.body_norm)
            if not is_spread(b) or 2 * SAFETY * rest > found.actual:
                return False
        # A factor may itself be a value that is mostly rounding error.
        entered = self.reference.entering_error(values[0]), self.suspect.entering_error(values[1])
        return 2 * SAFETY * max(entered) < found.actual


@heuristic
def _few_elements_are_left(
    result: Fingerprint, size: int, found: Difference, expected: Difference
) -> bool:
    """A ReLU or a mask may keep a few elements that are no larger than their input's error. So few
    are in line with any others."""
    is_few = not is_spread(result) or size - result.zeros < min(result.zeros, BUCKETS)
    return is_few and found.actual < expected.explained


def reported_limit(bound: Bound, is_float: bool) -> float:
    return bound.limit if isinstance(bound, Bounded) and bound.limit else FLOOR * is_float
