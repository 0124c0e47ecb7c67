"""What one step's comparison could not check."""

from trainprobe.analysis.alignment import Side
from trainprobe.analysis.boundary_pairs import BoundaryJudge
from trainprobe.analysis.completeness import counted
from trainprobe.analysis.culprits import call_name
from trainprobe.analysis.differences import Site
from trainprobe.analysis.graph import Graph
from trainprobe.analysis.inquiry import Inquiry
from trainprobe.analysis.propagation import Propagation
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Kind, Origin, Phase

# With outputs this far apart, the later calls of a step are no longer the same computation.
_DROWNED = 0.5
# Healthy networks multiply the error that enters them by tens. Far more is not believed,
# even if no single call can be blamed.
_MOST_GROWTH = 500


def find_gaps(
    inquiry: Inquiry, boundaries: BoundaryJudge, has_cause: bool
) -> tuple[list[str], list[str]]:
    """Gaps, which rule out a pass, and notes, which do not."""
    if lopsided := inquiry.history.overlap.lopsided:  # all others would follow from it
        return [lopsided], []
    gaps = [note.text for note in inquiry.graphs[1].step.notes if note.topic == "unpaired"]
    notes, ends = [], 0
    for name, side, known in (
        ("reference", inquiry.alignment.reference, inquiry.reference),
        ("suspect", inquiry.alignment.suspect, inquiry.suspect),
    ):
        graph, loose = side.graph, _uncovered(inquiry, side, known)
        gaps += _only_in(name, side, inquiry.graphs[name == "reference"], loose, inquiry.is_port)
        results = (graph.calls[i].outputs for i in loose if graph.calls[i].module == NONE)
        ends += any(graph.from_model[value] for outputs in results for value in outputs)
        if loose:
            notes.append(
                f"only the {name} has calls whose results lead to nothing compared, "
                f"such as {call_name(graph, loose[0])}{_at(graph, loose[0])}"
            )
    is_stale = inquiry.is_port and _is_stale(inquiry.graphs[1])
    if ends == 2 and (is_stale or not _has_backward(inquiry.graphs[1])):
        gaps.append("the runs end in different code. Keep its results with run.save()")
    if boundaries.unreadable:
        gaps.append(f"there are no values for {counted(boundaries.unreadable, 'output')}")
    elif not (boundaries.compared or any(inquiry.suspect.compared)):
        gaps.append("there are no values that both runs recorded")
    if not (has_cause or inquiry.history.causes):
        gaps += _too_far_apart(inquiry, boundaries)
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
                f"{_at(suspect, call)}, perhaps by rounding. Record the phase {hidden.label} too"
            )
    return gaps[:1]


def _only_in(name: str, side: Side, other: Graph, loose: list[int], is_port: bool) -> list[str]:
    graph, gaps = side.graph, []
    if extra := side.unmatched_model_calls():
        by_hand = graph.updates_by_hand or (is_port and not graph.by_kind[Kind.OPTIMIZER])
        hint = ". If it updates weights by hand, call run.step()" * by_hand
        gaps.append(f"the {name} has {counted(extra, 'more model call')}{hint}")
    if _has_backward(graph) and not _has_backward(other) and not (is_port and _is_stale(graph)):
        gaps.append(f"only the {name} has a backward pass")
    elif graph.by_kind[Kind.OPTIMIZER] and not (
        other.by_kind[Kind.OPTIMIZER] or other.updates_by_hand
    ):
        gaps.append(f"only the {name} has an optimizer step")
    elif other.is_compiled and graph.by_kind[Kind.GRADIENT] and not other.by_kind[Kind.GRADIENT]:
        gaps.append(f"only the {name} has gradients. Call the optimizer outside the compiled code")
    if saved := [i for i in graph.by_kind[Kind.SAVED] if side.partner[i] == NONE]:
        gaps.append(f"{graph.roles[saved[0]].name!r} was saved only in the {name}")
    for index in loose:
        call, role = graph.calls[index], graph.roles[index]
        written = [call.inputs[slot] for slot in role.signature.written]
        lasting = any(
            graph.values[v].origin in (Origin.EXTERNAL, Origin.CARRIED)
            and graph.elements[v].size > 1
            for v in written
        )
        if lasting and call.module == NONE and not graph.in_optimizer(index):
            if _writes_outside_optimizer(other):
                break
            return [*gaps, f"only the {name} updates a lasting tensor{_at(graph, index)}"]
    return gaps


def _at(graph: Graph, call: int) -> str:
    stack = graph.step.stack(call)
    return f" at {stack[0].file}:{stack[0].line}" if stack else ""


def _writes_outside_optimizer(graph: Graph) -> bool:
    """Whether it keeps state of its own, such as an average of the weights, in whatever way."""
    return any(
        call.module == NONE and call.phase == Phase.OPTIMIZER and not graph.in_optimizer(index)
        and any(graph.elements[call.inputs[slot]].size > 1 for slot in role.signature.written)
        for index, (call, role) in enumerate(zip(graph.calls, graph.roles, strict=True))
    )  # fmt: skip


def _has_backward(graph: Graph) -> bool:
    return any(call.phase == Phase.BACKWARD and not call.flags for call in graph.calls)


def _is_stale(graph: Graph) -> bool:
    """PyTorch's weights keep their last gradients through an evaluation, and MindSpore's none."""
    backward = (i for i, call in enumerate(graph.calls) if call.phase == Phase.BACKWARD)
    if graph.by_kind[Kind.OPTIMIZER] or graph.step.number == 0:
        return False
    tracked = (graph.roles[i].signature.requires_grad for i in graph.by_kind[Kind.EXIT])
    return not any(tracked) and all(graph.roles[i].kind == Kind.GRADIENT for i in backward)


def _too_far_apart(inquiry: Inquiry, boundaries: BoundaryJudge) -> list[str]:
    error = boundaries.output_error or 0.0
    if error > _DROWNED and boundaries.input_was_tipped:
        return [
            "rounding tipped a choice that was fed back to the model, as in generation. "
            "Record the calls before it with tokens=, or feed both runs the same tokens"
        ]
    if error > _DROWNED:
        return [
            f"the outputs are {error:.1e} apart, too far to judge what follows. Record fewer "
            "steps from equal weights, or record with check=True, which needs no reference"
        ]
    entered = max(boundaries.entering_error, inquiry.history.output_error, inquiry.roundoff, FLOOR)
    if error > _MOST_GROWTH * entered and not inquiry.tipped and not any(inquiry.reduced_precision):
        return [
            f"an error of {entered:.1e} grows to {error:.1e} in the outputs, and no one call can "
            "be blamed. Record with check=True, or give a healthy run with --noise"
        ]
    return []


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
