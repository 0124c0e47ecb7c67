"""Compares pairs of values, raises suspicions, and follows them until they are confirmed."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from trainprobe.analysis.compare.alignment import Alignment
from trainprobe.analysis.compare.differences import (
    EQUAL,
    Difference,
    History,
    Leads,
    Route,
    Site,
    Suspicion,
    joined,
)
from trainprobe.analysis.compare.expectations import Expectations
from trainprobe.analysis.compare.loss_scale import loss_scale
from trainprobe.analysis.compare.propagation import Propagation
from trainprobe.analysis.compare.saved_tensors import SavedTensors
from trainprobe.analysis.compare.step_results import Result
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.distance import FLOOR, UNRELATED, is_multiple, relative_distance
from trainprobe.numerics.fingerprint import Fingerprint
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.numerics.statistics import has_sketch, plain_statistics_distance
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause, Coverage
from trainprobe.schema.records import NONE, POINTWISE, Kind, Phase

# A difference was undone, not merely diluted, if this little is left of what should arrive.
_CANCELLED = 0.1
# Between copies of one tensor only the sketches' spread counts: 1.4 / 0.7, and room for the
# tail among thousands of weights.
_COPY_SAFETY = 2.5
# Adam turns noise into a few whole updates of either sign. Two can cancel in a weight's sketch, and
# then show in that of its transpose.
_HIDDEN_UPDATES = 4
# In fp32, a flip among fewer elements is too rare to allow for. The largest of a gradient's
# elements is this many times their typical size.
_MANY, _PEAK = 500, 8.0
# 64 of fp16's smallest steps: a gradient is a sum of many terms, each of which may have lost one.
_FP16_UNDERFLOW = 2.0**-18

Pair = tuple[int, int]
# From the reference's value, its error, the expected error and the bound, to a better bound.
Calibrate = Callable[[int, float, float, float], float]


class Inquiry:
    """The shared state of one step's comparison."""

    def __init__(
        self,
        graphs: tuple[Graph, Graph],
        alignment: Alignment,
        history: History,
        coverage: Coverage,
    ) -> None:
        self.graphs, self.alignment, self.history = graphs, alignment, history
        self.coverage = coverage
        self.working_type = max((graph.working_type for graph in graphs), key=roundoff)
        self.roundoff = roundoff(self.working_type)
        self._suspect_roundoff = roundoff(graphs[1].working_type)
        has_operators = tuple(bool(graph.by_kind[Kind.OPERATOR]) for graph in graphs)
        self.has_dump = any(graph.step.is_dump for graph in graphs)
        self.is_port = history.is_port and not self.has_dump
        self.expectations = Expectations(history, self.roundoff, has_operators, self.has_dump)  # type: ignore[arg-type]
        self.reference = Propagation(graphs[0], 0, self.expectations)
        self.suspect = Propagation(graphs[1], 1, self.expectations)
        self.reference.foreign_hashes = set(graphs[1].hashes)
        self.suspect.foreign_hashes = set(graphs[0].hashes)
        self.scale = loss_scale(graphs, alignment)
        has_fp16 = any("float16" in graph.dtypes for graph in graphs)
        # The size of a gradient's elements below which they are mostly lost.
        self.underflow = _FP16_UNDERFLOW * has_fp16 / max(self.scale, 1 / self.scale)
        self.overflow_is_expected = any(g.step.end and g.step.end.scaled for g in graphs)
        self.pairs: dict[tuple[bytes, bytes], Difference] = {}
        self.results: list[Result] = []
        self.suspicions: list[Suspicion] = []
        self.unproven: list[Suspicion] = []  # exact evidence that waits for any effect at all
        self.shaken: set[int] = set()  # modules whose code follows a tipped choice
        self.loose_calls: set[int] = set()  # unmatched, and leading to no compared value
        self.agreeing = 0
        self.rounded = self.tipped = False
        self.choices_differ = False  # as measured, where `tipped` may be only a prediction
        self.loss_leads: Leads = ()
        self.notes: list[str] = []
        self.reduced_precision = [
            g.step.end.reduced_precision for g in graphs if g.step.end and g.is_accelerated
        ]
        self.saved = SavedTensors(graphs)
        self.bounds: dict[tuple[bytes, bytes], float] = {}
        self.needs_bounds = self.saved.exist  # even where the error is plainly within them
        self.calibrate: Calibrate | None = None

    def suspicion(self, site: Site, calls: Pair, **facts: object) -> Suspicion:
        found = Suspicion(site, calls, agreeing_before=self.agreeing, **facts)  # type: ignore[arg-type]
        self.suspicions.append(found)
        return found

    def evidence(
        self, calls: Pair, cause: Cause | None, site: Site = Site.FACT, **facts: object
    ) -> None:
        """Exact evidence needs no measurable error, only some difference after it."""
        self.unproven.append(self.suspicion(site, calls, cause=cause, **facts))

    def shake(self, call: int) -> None:
        """`call` reads a tipped choice, which may steer the Python code around it."""
        record, role = self.graphs[1].calls[call], self.graphs[1].roles[call]
        if record.phase <= Phase.FORWARD and record.module != NONE:
            if not role.signature.traits & POINTWISE:
                self.shaken.add(record.module)

    def is_shaken(self, call: int) -> bool:
        graph = self.graphs[1]
        if graph.calls[call].phase == Phase.OPTIMIZER:
            return self.history.updates_differ
        module = graph.calls[call].module
        while self.shaken and module != NONE and module not in self.shaken:
            module = graph.step.tables.modules[module].parent
        return module in self.shaken

    def measure(self, a: int, b: int, call: int) -> Difference | None:
        """The distance between two values whose hashes differ. None if it cannot be known."""
        reference, suspect = self.graphs
        if not (reference.hashes[a] and suspect.hashes[b]):
            return None
        if reference.elements[a].size != suspect.elements[b].size:
            return Difference(UNRELATED, 0.0)
        left, right = reference.fingerprint(a), suspect.fingerprint(b)
        is_rough = not (has_sketch(left) and has_sketch(right))
        if is_rough and not suspect.elements[b].is_float and relative_distance(left, right) < FLOOR:
            return EQUAL  # the same integers, described in two ways
        self.reference.note_statistics(a, left.body_norm, left.minimum, left.maximum)
        self.suspect.note_statistics(b, right.body_norm, right.minimum, right.maximum)
        record, factor = suspect.calls[call], 1.0
        late = record.phase > Phase.FORWARD
        if self.scale != 1 and (late or record.module == NONE) and left.body_norm * right.body_norm:
            ratio = math.log(right.body_norm / left.body_norm)
            factor = min((1.0, self.scale, 1 / self.scale), key=lambda f: abs(math.log(f) - ratio))
        distance = relative_distance(left, right, factor)
        norm = max(factor * left.body_norm, right.body_norm)
        if distance == UNRELATED and (self.overflow_is_expected or factor != 1):
            out_of_range = (
                left.nan + left.posinf + left.masked + right.nan + right.posinf + right.masked
            )
            if out_of_range and (late or record.module == NONE):
                return Difference(distance, distance, tipped=True, norm=norm)
        if left.mask_hash != right.mask_hash and distance < LINEAR_LIMIT and not is_rough:
            # Values that pass for mask fills leave only a lower bound, which no rule can use.
            return Difference(distance, distance, tipped=True, norm=norm)
        broken = _is_broken(left) != _is_broken(right)
        return Difference(distance, 0.0, broken=broken, norm=norm)

    def meet(self, a: int, b: int, calls: Pair, tentative: bool = False) -> Difference | None:
        """Compare two values that a pair of calls reads. None: `tentative`, and they disagree."""
        reference, suspect = self.reference, self.suspect
        key = reference.graph.hashes[a], suspect.graph.hashes[b]
        if key[0] == key[1] and key[0] and self._same_size(a, b):
            reference.settle(a, EQUAL)
            suspect.settle(b, EQUAL)
            return EQUAL
        if not suspect.graph.elements[b].is_float and suspect.graph.is_garbage(b):
            return EQUAL  # a kernel's scratch space
        found = self.pairs.get(key)
        if found is None and self.has_dump and (found := self._plainly_equal(a, b)):
            self.pairs[key] = found
        if found is None:
            left, right = reference.get(a, calls[0]), suspect.get(b, calls[1])
            found = self.measure(a, b, calls[1])
            if found is None:
                return _merged(left, right)
            if found is not EQUAL and not self._judge_route(
                found, (a, b), (left, right), calls, tentative
            ):
                return None
            self.pairs[key] = found
        elif reference.compared[a] and suspect.compared[b]:
            return found
        reference.settle(a, found)
        suspect.settle(b, found)
        return found

    def _plainly_equal(self, a: int, b: int) -> Difference | None:
        """Within the floor of every bound. In a dump, most values are first met as inputs."""
        reference, suspect = self.graphs
        if self.suspicions or self.needs_bounds or not suspect.elements[b].is_float:
            return None
        error = plain_statistics_distance(
            reference.values[a].fingerprint, suspect.values[b].fingerprint
        )
        if error is None or error[0] > FLOOR or not self._same_size(a, b):
            return None
        self.rounded |= error[0] > 0
        return Difference(error[0], error[0], norm=error[1])

    def final_bound(
        self, values: Pair, found: Difference, expected: Difference, bound: float
    ) -> float:
        if self.graphs[1].hashes[values[1]] in self.history.remote.sent:
            bound = math.inf
            found.tipped |= not self.graphs[1].elements[values[1]].is_float
        if self.has_dump and bound > 2 * LINEAR_LIMIT:  # a distance cannot pass 1 by much
            bound = math.inf
        if bound >= found.actual > LINEAR_LIMIT and self._is_scaled_copy(values, found, expected):
            bound = LINEAR_LIMIT
        if self.calibrate is not None:
            bound = self.calibrate(values[0], found.actual, expected.explained, bound)
            found.tipped |= bound > 0 and not self.graphs[1].elements[values[1]].is_float
        self.tipped |= found.tipped or expected.tipped or self.calibrate is not None
        self.choices_differ |= found.tipped or self.calibrate is not None
        self.bounds[self.graphs[0].hashes[values[0]], self.graphs[1].hashes[values[1]]] = bound
        return bound

    def _is_scaled_copy(self, values: Pair, found: Difference, expected: Difference) -> bool:
        """However wide a bound is, rounding does not negate or multiply a whole tensor."""
        if found.tipped or expected.tipped or expected.route == Route.UNKNOWN:
            return False
        if self.graphs[1].hashes[values[1]] in self.history.remote.sent:
            return False
        prints = (graph.fingerprint(v) for graph, v in zip(self.graphs, values, strict=True))
        underflow = _FP16_UNDERFLOW * math.sqrt(self.graphs[1].elements[values[1]].size)
        if self.history.updates_differ or (self.underflow and found.norm < underflow):
            return False
        if not is_multiple(*prints):
            return False
        # A factor may itself be a value that is mostly rounding error.
        entered = self.reference.entering_error(values[0]), self.suspect.entering_error(values[1])
        return 2 * SAFETY * max(entered) < found.actual

    def resolve(
        self, found: Difference, expected: Difference, bound: float, same_code: bool
    ) -> bool:
        """Fill in what `found` inherits. False if it is beyond `bound` and nobody is suspected."""
        error, leads = found.actual, expected.leads
        if found.broken and not expected.tipped:
            found.explained, found.leads = 0.0, leads
            return bool(leads)
        # A bound too wide to mean anything clears no suspicion that could account for the error.
        lingers = bool(leads) and bound > LINEAR_LIMIT and error > SAFETY * (self.roundoff + FLOOR)
        lingers = lingers and any(
            error > _CANCELLED * (lead.measured or 0.0) and not lead.undone for lead in leads
        )
        if self.has_dump and leads and error <= bound + FLOOR:
            # Statistics come to agree behind any norm layer. That undoes nothing.
            for lead in leads:
                lead.confirmed |= same_code and not (lead.crossed or lead.undone) and error > 0
            lingers |= any(lead.confirmed for lead in leads)
        if error <= bound + FLOOR and not lingers:
            found.explained = error
            self.rounded |= error > 0
            if error and leads:
                self._fade(leads, error < _CANCELLED * expected.actual, same_code)
            return True
        found.explained, found.leads = min(expected.explained, error), leads
        return bool(leads)

    def confirm(self, leads: Leads) -> None:
        """One that was undone elsewhere, as a mask in another form is, only travels along."""
        for lead in [each for each in leads if not each.undone] or leads:
            lead.confirmed = True

    def _fade(self, leads: Leads, cancelled: bool, same_code: bool) -> None:
        """The difference has sunk into the rounding noise. If nothing undid it, it was real."""
        for lead in leads:
            diluted = lead.escaped and lead.sized and not cancelled
            untouched = same_code and not lead.crossed and (lead.exact or not cancelled)
            lead.confirmed |= diluted or untouched
            lead.undone |= cancelled and not lead.confirmed

    def _same_size(self, a: int, b: int) -> bool:
        return self.graphs[0].elements[a].size == self.graphs[1].elements[b].size

    def _judge_route(
        self,
        found: Difference,
        values: Pair,
        known: tuple[Difference, Difference],
        calls: Pair,
        tentative: bool,
    ) -> bool:
        (a, b), expected = values, _merged(*known)
        is_float = self.graphs[1].elements[b].is_float and self.graphs[0].elements[a].is_float
        if (
            expected.route in (Route.COMPUTED, Route.OPAQUE)
            and is_float
            and self._differ_in_masked_rows(values, found)
        ):
            expected = replace(expected, tipped=True)
        if found.tipped or expected.tipped or self.is_shaken(calls[1]):
            bound = math.inf
            found.tipped |= not (is_float and self._same_size(a, b))
        elif expected.route == Route.UNKNOWN:
            bound, found.tipped = math.inf, not is_float
        elif not self._same_size(a, b) and expected.route != Route.OPAQUE:
            bound = -math.inf
        elif not is_float:
            # Hidden code may have tipped a choice. Otherwise, integers are right or wrong.
            inexact = expected.route == Route.OPAQUE and expected.actual > 4 * FLOOR
            bound, found.tipped = (math.inf, True) if inexact else (-math.inf, False)
        else:
            spread = max(self.reference.concentration(a), self.suspect.concentration(b))
            gain = _COPY_SAFETY * spread
            if expected.route >= Route.COMPUTED:
                gain = max(SAFETY, gain)
            bound = gain * expected.explained if expected.explained else 0.0
            if found.actual > bound > 0 and _is_a_weight(self.graphs[1], b):
                hidden = _HIDDEN_UPDATES * self.history.update_size / (found.norm or 1.0)
                bound = math.hypot(bound, min(hidden, LINEAR_LIMIT))
            if self.has_dump and expected.route != Route.SOURCE:
                phase = self.graphs[1].calls[calls[1]].phase
                bound = max(bound, spread * self.expectations.ambient.bound(phase))
            elif self.has_dump:  # a statistic may itself be rounded, or summed in fp32
                bound += (
                    SAFETY
                    * max(self.graphs[side].elements[v].roundoff for side, v in enumerate(values))
                    + 8 * FLOOR
                )
            self._check_precision(found, values, known, calls)
        if self.is_port and is_float and self._same_size(a, b) and not found.tipped:
            most = self.expectations.most_in_a_port(self.suspect, b, calls[1])
            is_predicted = expected.route in (Route.COMPUTED, Route.OPAQUE)
            if most < bound and is_predicted and not self._may_be_a_flip(values, found, calls[1]):
                explained = min(expected.explained, most / SAFETY)
                bound, expected = most, replace(expected, explained=explained, tipped=False)
        bound = self.final_bound(values, found, expected, bound)
        if self.resolve(found, expected, bound, expected.route != Route.COMPUTED):
            if bound < LINEAR_LIMIT and not (expected.leads or tentative):
                self._check_extra_code(found, values, known, calls)
            return True
        if tentative:
            return False
        lead = self.suspicion(
            Site.ROUTE,
            calls,
            values=values,
            inherited=expected.explained,
            measured=found.actual,
            bound=max(bound, 0.0) + FLOOR * is_float,
            exact=not is_float,
            sized=is_float and found.actual != UNRELATED,
            crossed=not self._same_size(a, b),
        )
        found.leads = joined(found.leads, (lead,))
        return True

    def _may_be_a_flip(self, values: Pair, found: Difference, call: int) -> bool:
        """Among many elements, one may lie on either side of a kink. That changes all of its
        gradient, and hardly the norm."""
        size = self.graphs[1].elements[values[1]].size
        theirs, ours = self.reference.statistics(values[0]), self.suspect.statistics(values[1])
        if self.graphs[1].calls[call].phase != Phase.BACKWARD or not (theirs and ours):
            return False
        is_few = size >= _MANY and found.actual < _PEAK / math.sqrt(size) and not self.loss_leads
        return is_few and abs(theirs[0] - ours[0]) < found.actual * ours[0] / 4

    def _differ_in_masked_rows(self, values: Pair, found: Difference) -> bool:
        """For a query that may attend to nothing, fused attention gives zeros and softmax an
        average. Those rows are padding. They must account for the whole difference."""
        fused = [_comes_from_attention(g, v) for g, v in zip(self.graphs, values, strict=True)]
        if (
            fused[0] == fused[1]
            or not self._same_size(*values)
            or found.actual < SAFETY * self.roundoff
        ):
            return False
        prints = [g.fingerprint(v) for g, v in zip(self.graphs, values, strict=True)]
        zeroed, averaged = prints[::-1] if fused[1] else prints
        lost = math.sqrt(max(1 - (zeroed.norm / averaged.norm) ** 2, 0.0)) if averaged.norm else 0.0
        rows_are_zero = zeroed.zeros > 2 * averaged.zeros + 3
        if rows_are_zero and found.actual < _COPY_SAFETY * (lost + math.sqrt(self.roundoff)):
            self.choices_differ = True
            self.notes[:] = [
                "fully masked rows of attention differ, as they do between fused and plain code"
            ]
            return True
        return False

    def _check_precision(
        self, found: Difference, values: Pair, known: tuple[Difference, Difference], calls: Pair
    ) -> None:
        """The suspect went through a type that neither it nor the reference otherwise uses."""
        allowed = max(known[0].coarsest, self.graphs[0].elements[values[0]].roundoff)
        if known[1].coarsest > max(allowed, self._suspect_roundoff) and not self.has_dump:
            blamed = known[1].coarse_call
            self.evidence(
                calls, Cause.PRECISION, values=values, blamed=blamed, measured=found.actual
            )

    def _check_extra_code(
        self, found: Difference, values: Pair, known: tuple[Difference, Difference], calls: Pair
    ) -> None:
        """A change too small to measure between the runs shows plainly within one of them."""
        lengths = known[0].length, known[1].length
        if min(lengths) > 0 or max(lengths) == 0 or self.has_dump:
            return
        longer = int(lengths[1] > 0)
        if known[1 - longer].route > Route.SOURCE or not self.expectations.sees_operators:
            return
        graph, start, end = self.graphs[longer], known[longer].start, values[longer]
        if start == NONE or not graph.hashes[start] or graph.hashes[start] == graph.hashes[end]:
            return
        before = self.measure(*((values[0], start) if longer else (start, values[1])), calls[1])
        moved = relative_distance(graph.fingerprint(start), graph.fingerprint(end))
        noise = max(known[longer].coarsest, FLOOR) * math.sqrt(lengths[longer])
        # If the runs agree better after the extra code than before it, it made up for something.
        if before and before.actual <= found.actual and noise < moved < LINEAR_LIMIT:
            self.evidence(calls, None, Site.ROUTE, values=values, measured=found.actual)


def _original(graph: Graph, value: int) -> int:
    """Before any views and casts."""
    while (call := graph.producers[value]) != NONE and graph.roles[call].is_copy:
        if not (parents := graph.parents(value)):
            break
        value = parents[0]
    return value


def _is_a_weight(graph: Graph, value: int) -> bool:
    value = _original(graph, value)
    return any(graph.calls[call].inputs[0] == value for call in graph.by_kind[Kind.PARAMETER])


def _comes_from_attention(graph: Graph, value: int) -> bool:
    call = graph.producers[_original(graph, value)]
    return (
        call != NONE
        and graph.calls[call].phase == Phase.FORWARD
        and "attention" in graph.roles[call].name
    )


def _is_broken(found: Fingerprint) -> bool:
    return bool(found.nan or found.posinf)


def _merged(left: Difference, right: Difference) -> Difference:
    if left is right:
        return left
    return Difference(
        max(left.actual, right.actual),
        max(left.explained, right.explained),
        max(left.route, right.route),
        joined(left.leads, right.leads),
        left.tipped or right.tipped,
    )
