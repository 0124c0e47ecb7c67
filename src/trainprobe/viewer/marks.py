"""What the analyses say of each call of a step, which the page shows as colour and sign."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trainprobe.analysis.compare import results
from trainprobe.analysis.compare.aftermath import aftermath
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.results import Judged, confirmed_calls, judged_results, results_of
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.nonfinite.origins import Births
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.fingerprint import Fingerprint, is_mask_fill
from trainprobe.numerics.rounding import SAFETY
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
_NAMES = list(STATES)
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
            is_identical = self.state[call] == _CODES[results.IDENTICAL]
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
            is_edge = call.module in wrappers and graph.roles[index].kind != kinds.OPERATOR
            if is_edge and self.state[index] in alone:
                self.state[index] = _CODES[_WRAPPER]

    def columns(self) -> Data:
        return vars(self)


def comparison_marks(inquiry: Inquiry, has_diverged: bool) -> tuple[Marks, Marks]:
    """The reference's and the suspect's. Only the verdict on all ranks can name the causes."""
    reference, suspect = inquiry.graphs
    ours, confirmed = Marks(partner=inquiry.alignment.suspect.partner), confirmed_calls(inquiry)
    for index, (role, other) in enumerate(zip(suspect.roles, ours.partner, strict=True)):
        judged = list(judged_results(inquiry, index, index in confirmed))
        if not judged:  # it has no tensor, so a counterpart is all that can be asked
            alone = results.ONE_SIDED if other == NONE else _NO_RESULT
            ours.add(_VIEW if role.is_copy else alone)
            continue
        worst = max(judged, key=lambda each: (_CODES[each.result], each.error or 0.0))
        state = worst.result
        if state in (results.CAUSE, results.FOLLOWS):
            state = results.FOLLOWS if has_diverged else results.NOT_JUDGED
        ours.add(state, worst.error, _explained(worst))
    theirs = unpaired_marks(reference, is_reference=True)
    theirs.partner = inquiry.alignment.reference.partner
    return theirs, ours


def unpaired_marks(graph: Graph, is_reference: bool) -> Marks:
    marks = Marks(partner=[NONE] * len(graph.calls))
    alone = _THEIRS_ALONE if is_reference else results.ONE_SIDED
    marks.state = [_CODES[_VIEW if role.is_copy else alone] for role in graph.roles]
    marks.level, marks.bound = [None] * len(graph.calls), [None] * len(graph.calls)
    return marks


def mark_aftermath(marks: Marks, inquiry: Inquiry, is_after_a_cause: bool) -> None:
    is_wrong = {name for name, group in STATES.items() if group in ("cause", "victim")}
    states = [results.FOLLOWS if _NAMES[code] in is_wrong else _NAMES[code] for code in marks.state]
    if not is_after_a_cause and results.FOLLOWS not in states:
        return
    reached, limit = aftermath(inquiry, states, marks.bound, is_after_a_cause)
    limit, rounding = rounded(limit) or 0.0, _CODES[results.ROUNDING]
    for call, bound in enumerate(marks.bound):
        if reached[call] and STATES[_NAMES[marks.state[call]]] != "cause":
            marks.bound[call] = bound and min(bound, limit)
            if marks.state[call] == rounding and (marks.level[call] or 0.0) > limit:
                marks.state[call] = _CODES[_BEHIND]


def _explained(judged: Judged) -> float | None:
    """A victim's bound allows for the error that it inherits. The band must not."""
    if judged.bound is None or judged.difference is None:
        return None
    if judged.result == results.FOLLOWS:
        return min(judged.bound, SAFETY * judged.difference.explained) + FLOOR
    return max(judged.bound, 0.0) + FLOOR


def causes_like(inquiry: Inquiry, culprits: Sequence[Culprit]) -> list[int]:
    """Calls that begin a difference on a culprit's line: in other layers, or on other ranks."""
    step = inquiry.graphs[1].step
    paths = [module.path for module in step.tables.modules]
    classes = {module.path: module.class_name for module in step.tables.modules}

    def is_like(call: int, culprit: Culprit) -> bool:
        stack, module = step.stack(call), step.calls[call].module
        if not stack or (stack[0].file, stack[0].line) != (culprit.file, culprit.line):
            return False
        # All of a Sequential's modules are called from one line.
        own = classes.get("" if module == NONE else paths[module])
        return culprit.step == step.number and classes.get(culprit.module, own) == own

    return [c for c in confirmed_calls(inquiry) if any(is_like(c, each) for each in culprits)]


def run_marks(graph: Graph) -> Marks:
    marks, lineages = Marks(), Births(graph, {}).lineages
    for index, role in enumerate(graph.roles):
        values = results_of(graph, index).values()
        seen = ((graph.fingerprint(v), graph.elements[v]) for v in values if graph.hashes[v])
        found = [each for each, elements in seen if _has_values(each, elements.is_float)]
        bad = [lineages[value].deliberate for value in values if value in lineages]
        state = _NONFINITE if not all(bad) else _MASK if bad else _FINITE if found else _UNSEEN
        sizes = [size for each in found for size in _magnitudes(each)]
        state = _VIEW if role.is_copy else state if values else _NO_RESULT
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
