"""What the analyses say of each call of a step, which the page shows as colour and sign."""

from dataclasses import dataclass, field

from trainprobe.analysis.compare.batching.edge_marks import EdgeMark
from trainprobe.analysis.compare.explain import marks as results
from trainprobe.analysis.compare.explain.report import StepReport
from trainprobe.analysis.compare.explain.wrappers import shown_partners
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.nonfinite.origins import Origins
from trainprobe.numerics.fingerprint import Fingerprint, is_mask_fill
from trainprobe.numerics.statistics import has_sketch
from trainprobe.schema.findings import Culprit
from trainprobe.schema.records import NONE
from trainprobe.viewer.subject import Data, rounded

_VIEW, _THEIRS_ALONE = "a view or copy", "only in the reference"
_FINITE, _MASK, _UNSEEN, _NONFINITE = "finite", "a mask's infinities", "no values", "NaN or Inf"
_NO_RESULT, _BEHIND = "it has no result", "behind a cause"
_SEEN_LATER = "cause, measured further on"
_OTHER_BATCH, _ORIGIN = "not compared: the batches differ", "cause, with NaN or Inf"
# Each state with its group. A call has the last of its results' states.
STATES = {
    _VIEW: "hidden",
    **dict.fromkeys((_FINITE, _MASK), "plain"),
    **dict.fromkeys((results.IDENTICAL, results.ROUNDING, results.AGREES_LATER), "agrees"),
    **dict.fromkeys((results.ONE_SIDED, _THEIRS_ALONE, results.NOT_COMPARED), "unchecked"),
    **dict.fromkeys((_NO_RESULT, _UNSEEN, _OTHER_BATCH, results.NOT_JUDGED), "unchecked"),
    **dict.fromkeys((_NONFINITE, _BEHIND, results.FOLLOWS), "victim"),
    **dict.fromkeys((_SEEN_LATER, _ORIGIN, results.CAUSE), "cause"),
}
_CODES = {state: code for code, state in enumerate(STATES)}
NONFINITE_CODES = _CODES[_NONFINITE], _CODES[_ORIGIN]


@dataclass
class Marks:
    """By call. `level` is what the chart draws: an error, or in one run a largest magnitude."""

    state: list[int] = field(default_factory=list)
    level: list[float | None] = field(default_factory=list)
    bound: list[float | None] = field(default_factory=list)
    partner: list[int] = field(default_factory=list)

    def add(self, state: str, level: float | None = None, bound: float | None = None) -> None:
        self.state.append(_CODES[state])
        self.level.append(rounded(level))
        self.bound.append(rounded(bound))

    def blame(self, call: int, culprit: Culprit | None = None) -> None:
        if 0 <= call < len(self.state):
            is_identical, is_nonfinite = self.level[call] == 0, self.state[call] in NONFINITE_CODES
            self.state[call] = _CODES[_ORIGIN if is_nonfinite else results.CAUSE]
            if culprit and culprit.error_out is not None:
                if is_identical and culprit.error_out:  # its statistics will show no difference
                    self.state[call] = _CODES[_SEEN_LATER]
                # In full: rounded twice, they might differ from the verdict's in the last digit.
                self.level[call], self.bound[call] = culprit.error_out, culprit.bound

    def take(self, call: int, state: int, level: float | None, bound: float | None) -> None:
        self.state[call], self.level[call], self.bound[call] = state, level, bound

    def add_victims(self, edges: dict[int, EdgeMark]) -> None:
        """In one run, whose levels stay magnitudes."""
        for call, edge in edges.items():
            if edge.result == results.FOLLOWS and self.state[call] not in NONFINITE_CODES:
                self.state[call] = _CODES[results.FOLLOWS]

    def columns(self) -> Data:
        return vars(self)


def comparison_marks(report: StepReport) -> tuple[Marks, Marks]:
    """The reference's and the suspect's."""
    (reference, suspect), partners = report.trace.graphs, shown_partners(report.trace)
    ours, theirs = Marks(partner=list(partners[1])), unpaired_marks(reference, is_reference=True)
    for op, other, marks in zip(suspect.ops, ours.partner, results.marks_of(report), strict=True):
        if worst := results.worst(marks):
            ours.add(_BEHIND if worst.is_downstream else worst.result, worst.error, worst.bound)
        else:  # it has no tensor, so a counterpart is all that can be asked
            ours.add(_VIEW if op.is_copy else results.ONE_SIDED if other == NONE else _NO_RESULT)
    for call, culprit in report.causes.items():
        ours.blame(call, culprit)
    theirs.partner = list(partners[0])
    return theirs, ours


def rebatched_marks(
    graphs: tuple[Graph, Graph], edges: dict[int, EdgeMark], report: StepReport | None
) -> tuple[Marks, Marks]:
    """The reference's and the suspect's. `report` has only the weights, gradients and update."""
    theirs, ours = (_all_alike(graph, _OTHER_BATCH) for graph in graphs)
    for call, edge in sorted(edges.items(), key=lambda item: _CODES[item[1].result]):
        ours.take(call, _CODES[edge.result], rounded(edge.error), None)
        ours.partner[call], theirs.partner[edge.other] = edge.other, call  # the gravest stays
    if report:
        numbers = [graph.step.call_numbers for graph in report.trace.graphs]
        for side, (whole, part) in enumerate(
            zip((theirs, ours), comparison_marks(report), strict=True)
        ):
            for index, (call, other) in enumerate(zip(numbers[side], part.partner, strict=True)):
                whole.take(call, part.state[index], part.level[index], part.bound[index])
                whole.partner[call] = NONE if other == NONE else numbers[1 - side][other]
    return theirs, ours


def unpaired_marks(graph: Graph, is_reference: bool) -> Marks:
    return _all_alike(graph, _THEIRS_ALONE if is_reference else results.ONE_SIDED)


def _all_alike(graph: Graph, state: str) -> Marks:
    marks = Marks(partner=[NONE] * len(graph.calls))
    marks.state = [_CODES[_VIEW if op.is_copy else state] for op in graph.ops]
    marks.level, marks.bound = [None] * len(graph.calls), [None] * len(graph.calls)
    return marks


def run_marks(graph: Graph) -> Marks:
    marks, lineages = Marks(), Origins(graph, {}).lineages
    for index, op in enumerate(graph.ops):
        values = graph.results(index).values()
        seen = ((graph.fingerprint(v), graph.elements[v]) for v in values if graph.hashes[v])
        found = [each for each, elements in seen if _has_values(each, elements.is_float)]
        bad = [lineages[value].deliberate for value in values if value in lineages]
        state = _NONFINITE if not all(bad) else _MASK if bad else _FINITE if found else _UNSEEN
        sizes = [size for each in found for size in _magnitudes(each)]
        state = _VIEW if op.is_copy else state if values else _NO_RESULT
        marks.add(state, max(sizes, default=None))
    return marks


def _has_values(found: Fingerprint, is_float: bool) -> bool:
    """A checksum has none. A dump's extremes may pass over a NaN, which its mean does not."""
    telling = found.mean if is_float else found.minimum
    return has_sketch(found) or bool(found.masked) or telling == telling


def _magnitudes(found: Fingerprint) -> list[float]:
    """A mask's fill would leave the other values no room in the chart."""
    ends = (end for end in (found.minimum, found.maximum) if end == end)
    return [abs(end) for end in ends if not (found.masked and is_mask_fill(end))]
