"""What one step's comparison could not check."""

from trainprobe.analysis.compare.alignment import Side
from trainprobe.analysis.compare.boundary_pairs import BoundaryJudge
from trainprobe.analysis.compare.differences import Site
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.pass_rule import unchecked_results
from trainprobe.analysis.compare.propagation import Propagation
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Kind, Phase


def find_gaps(
    inquiry: Inquiry, boundaries: BoundaryJudge, of_state: list[str], has_cause: bool
) -> tuple[list[str], list[str]]:
    """Gaps, which rule out a pass, and notes, which do not."""
    if lopsided := inquiry.history.overlap.lopsided:  # all others would follow from it
        return [lopsided], []
    gaps = [note.text for note in inquiry.graphs[1].step.notes if note.topic == "unpaired"]
    gaps += of_state
    notes, ends = [], 0
    for name, side, known in (
        ("reference", inquiry.alignment.reference, inquiry.reference),
        ("suspect", inquiry.alignment.suspect, inquiry.suspect),
    ):
        graph, loose = side.graph, _uncovered(inquiry, side, known)
        gaps += _only_in(name, side, inquiry.graphs[name == "reference"], inquiry.is_port)
        results = (graph.calls[i].outputs for i in loose if graph.calls[i].module == NONE)
        ends += any(graph.from_model[value] for outputs in results for value in outputs)
        if loose:
            notes.append(
                f"only the {name} has calls whose results lead to nothing compared, "
                f"such as {call_name(graph, loose[0])}{source_line(graph, loose[0])}"
            )
    is_stale = inquiry.is_port and _is_stale(inquiry.graphs[1])
    if ends == 2 and (is_stale or not inquiry.graphs[1].has_backward):
        gaps.append("the runs end in different code. Keep its results with run.save()")
    if not (has_cause or inquiry.history.causes):
        gaps += unchecked_results(inquiry, boundaries.entering_error)
    if not (boundaries.compared or any(inquiry.suspect.compared)):
        gaps.append("there are no values that both runs recorded")
    number = inquiry.graphs[1].step.number
    return [f"in step {number}, {gap}" for gap in gaps] + inquiry.saved.problems, notes


def doubt_after_hidden_passes(inquiry: Inquiry) -> list[str]:
    """Takes back the causes that rest on a prediction, where a pass before them is not there."""
    suspect, history, gaps = inquiry.graphs[1], inquiry.history, []
    for lead in inquiry.suspicions if history.overlap.left_out else ():
        if not lead.confirmed or (lead.site != Site.ROUTE and lead.cause != Cause.PRECISION):
            continue
        call = lead.calls[1]
        phase = suspect.calls[call].phase
        if history.is_in_doubt and phase == Phase.PARAMETER:
            lead.confirmed = False
        elif (hidden := history.overlap.hidden_before(phase)) is not None:
            lead.confirmed, history.is_in_doubt = False, True
            gaps.append(
                f"in step {suspect.step.number}, values differ at {call_name(suspect, call)}"
                f"{source_line(suspect, call)}, perhaps by rounding. "
                f"Record the phase {hidden.label} too"
            )
    return gaps[:1]


def _only_in(name: str, side: Side, other: Graph, is_port: bool) -> list[str]:
    graph, gaps = side.graph, []
    if extra := side.unmatched_model_calls():
        by_hand = graph.updates_by_hand or (is_port and not graph.by_kind[Kind.OPTIMIZER])
        hint = ". If it updates weights by hand, call run.step()" * by_hand
        gaps.append(f"the {name} has {counted(extra, 'more model call')}{hint}")
    if graph.has_backward and not other.has_backward and not (is_port and _is_stale(graph)):
        gaps.append(f"only the {name} has a backward pass")
    elif graph.by_kind[Kind.OPTIMIZER] and not (
        other.by_kind[Kind.OPTIMIZER] or other.updates_by_hand
    ):
        gaps.append(f"only the {name} has an optimizer step")
    elif other.is_compiled and graph.by_kind[Kind.GRADIENT] and not other.by_kind[Kind.GRADIENT]:
        gaps.append(f"only the {name} has gradients. Call the optimizer outside the compiled code")
    if saved := [i for i in graph.by_kind[Kind.SAVED] if side.partner[i] == NONE]:
        gaps.append(f"{graph.roles[saved[0]].name!r} was saved only in the {name}")
    return gaps


def _is_stale(graph: Graph) -> bool:
    """PyTorch's weights keep their last gradients through an evaluation, and MindSpore's none."""
    backward = (i for i, call in enumerate(graph.calls) if call.phase == Phase.BACKWARD)
    if graph.by_kind[Kind.OPTIMIZER] or graph.step.number == 0:
        return False
    tracked = (graph.roles[i].signature.requires_grad for i in graph.by_kind[Kind.EXIT])
    return not any(tracked) and all(graph.roles[i].kind == Kind.GRADIENT for i in backward)


def _uncovered(inquiry: Inquiry, side: Side, known: Propagation) -> list[int]:
    """The unmatched calls that lead to no compared value."""
    graph = side.graph
    operators = graph.by_kind[Kind.OPERATOR]
    computing = [i for i in operators if side.partner[i] == NONE and not graph.roles[i].is_copy]
    if not computing:
        return []
    reached = graph.ancestor_marks(bytearray(known.compared))
    loose = [i for i in computing if not any(reached[value] for value in graph.calls[i].outputs)]
    if known is inquiry.suspect:
        inquiry.coverage.covered += len(computing) - len(loose)
        inquiry.loose_calls = set(loose)
    return [i for i in loose if graph.calls[i].outputs and not graph.calls[i].flags]
