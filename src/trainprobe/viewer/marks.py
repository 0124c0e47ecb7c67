"""What the analyses say of each call of a step, which the page shows as colour and sign."""

from dataclasses import dataclass, field

from trainprobe.analysis.compare.explain import marks as results
from trainprobe.analysis.compare.explain.report import StepReport
from trainprobe.analysis.graph import kinds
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
_SEEN_LATER, _WRAPPER = "cause, measured further on", "a wrapper hands it on"
# Each state with its group. A call has the last of its results' states.
STATES = {
    **dict.fromkeys((_VIEW, _WRAPPER), "hidden"),
    **dict.fromkeys((_FINITE, _MASK), "plain"),
    **dict.fromkeys((results.IDENTICAL, results.ROUNDING, results.AGREES_LATER), "agrees"),
    **dict.fromkeys((results.ONE_SIDED, _THEIRS_ALONE, results.NOT_COMPARED), "unchecked"),
    **dict.fromkeys((_NO_RESULT, _UNSEEN, results.NOT_JUDGED), "unchecked"),
    **dict.fromkeys((_NONFINITE, _BEHIND, results.FOLLOWS), "victim"),
    **dict.fromkeys((_SEEN_LATER, results.CAUSE), "cause"),
}
_CODES = {state: code for code, state in enumerate(STATES)}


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
            is_identical = self.level[call] == 0
            self.state[call] = _CODES[results.CAUSE]
            if culprit and culprit.error_out is not None:
                if is_identical and culprit.error_out:  # its statistics will show no difference
                    self.state[call] = _CODES[_SEEN_LATER]
                self.level[call], self.bound[call] = map(
                    rounded, (culprit.error_out, culprit.bound)
                )

    def hide_edges(self, graph: Graph, wrappers: set[int]) -> None:
        """Having no counterpart, they would make the whole model look unchecked."""
        alone = _CODES[results.ONE_SIDED], _CODES[_THEIRS_ALONE]
        for index, call in enumerate(graph.calls if wrappers else ()):
            is_edge = call.module in wrappers and graph.ops[index].kind != kinds.OPERATOR
            if is_edge and self.state[index] in alone:
                self.state[index] = _CODES[_WRAPPER]

    def columns(self) -> Data:
        return vars(self)


def comparison_marks(report: StepReport) -> tuple[Marks, Marks]:
    """The reference's and the suspect's."""
    (reference, suspect), partners = report.trace.graphs, report.trace.pairing.partners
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


def unpaired_marks(graph: Graph, is_reference: bool) -> Marks:
    marks = Marks(partner=[NONE] * len(graph.calls))
    alone = _THEIRS_ALONE if is_reference else results.ONE_SIDED
    marks.state = [_CODES[_VIEW if op.is_copy else alone] for op in graph.ops]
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
