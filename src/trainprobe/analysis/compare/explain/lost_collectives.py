"""Explains a tensor that has been through a collective in the reference, and not in the suspect."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.explain.blame import Blame
from trainprobe.analysis.compare.explain.routes import calls_behind, nearest_call
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.analysis.graph.tensor_names import listing_ahead
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Transfer

_AROUND = ("mul", "div", "cat", "stack", "wait_tensor", "_wrap_tensor_autograd")
_LOOK_BACK = 500
_COPY_BACK = "Copy the result back with copy_(), or run the collective on the tensor itself."
_ASSIGN = "A functional collective leaves its input as it was. Use the tensor that it returns."


def lost_collective(trace: Trace, candidate: Candidate) -> Blame | None:
    (reference, suspect), (a, b), reader = trace.graphs, candidate.values, candidate.calls[1]
    if not reference.step.transfers:
        return None
    theirs, ours = ({each.call: each for each in g.step.transfers} for g in trace.graphs)
    wanted, (found, local) = _came_through(reference, a, theirs)[0], _came_through(suspect, b, ours)
    if not wanted or found or reader in ours:
        return None
    # Behind a gradient lie the others' collectives too, by way of the norm for clipping.
    is_gradient = suspect.ops[reader].kind == kinds.GRADIENT
    if not (is_gradient or ours.keys().isdisjoint(calls_behind(trace, 1, b))):
        return None
    name, pattern = listing_ahead(suspect, b), wanted.pattern
    if (sent := _sent_on(suspect, local, ours)) and sent.pattern == pattern:
        what, place = name or "this tensor", source_line(suspect, sent.call)
        if sent.call > reader:
            reason = f"reads {what} before its {pattern}{place}, and the reference after it"
            return Blame(reader, Cause.COLLECTIVE, reason, advice="Run the collective first.")
        stays = f"{name or call_name(suspect, reader)} keeps this rank's own values"
        if suspect.ops[sent.call].signature.written:
            reason = f"its result goes to a copy, and is never copied back: {stays}"
            return Blame(sent.call, Cause.COLLECTIVE, reason, advice=_COPY_BACK)
        return Blame(sent.call, Cause.COLLECTIVE, f"its result is dropped: {stays}", advice=_ASSIGN)
    call, details = _place(trace, candidate, wanted, ours), []
    if others := [each for each in _local_gradients(trace, theirs, ours) if each != name]:
        more = f" and {len(others) - 3:,} more" * (len(others) > 3)
        names = ", ".join(each.removeprefix("the gradient of ") for each in others[:3])
        details.append(f"the gradients of these are not reduced either: {names}{more}")
    what = name or ("its input" if call == reader else "its result")
    reason = (
        f"{what} misses the {pattern} that the reference runs{source_line(reference, wanted.call)}"
    )
    return Blame(
        call,
        Cause.MISSING_COLLECTIVE,
        reason,
        tuple(details),
        reference_call=_line(trace, wanted, candidate),
    )


def _line(trace: Trace, wanted: Transfer, candidate: Candidate) -> int:
    """The reason has the collective's line. That of its reader shows where it is called from."""
    is_listed = trace.graphs[0].ops[candidate.calls[0]].kind != kinds.OPERATOR
    return wanted.call if is_listed else candidate.calls[0]


def _place(trace: Trace, candidate: Candidate, wanted: Transfer, ours: dict[int, Transfer]) -> int:
    """The suspect's call of the same line for other tensors, or else the tensor's next reader."""
    (reference, suspect), reader = trace.graphs, candidate.calls[1]
    if suspect.ops[reader].kind == kinds.OPERATOR:
        return reader
    line = [place.text for place in reference.step.stack(wanted.call)[:1]]
    same = (c for c in ours if line and [p.text for p in suspect.step.stack(c)[:1]] == line)
    if suspect.ops[reader].kind == kinds.GRADIENT:
        return next(same, reader)
    return nearest_call(trace, candidate, wanted.call)


def _came_through(
    graph: Graph, value: int, transfers: dict[int, Transfer]
) -> tuple[Transfer | None, list[int]]:
    """The collective whose result a value is, up to a factor, and the values on the way to it."""
    waiting = [value]
    for current in waiting:
        maker = graph.producers[current]
        if maker in transfers:
            return transfers[maker], waiting
        if (maker == NONE or _hands_on(graph, maker)) and len(waiting) < _LOOK_BACK:
            waiting += [each for each in _operands(graph, current) if each not in waiting]
    return None, waiting


def _sent_on(graph: Graph, values: list[int], transfers: dict[int, Transfer]) -> Transfer | None:
    """The collective that gets one of these values, or a copy of one."""
    waiting, sources = list(values), graph.columns.sources
    owners = sources.owners()
    for current in waiting:
        for call in readers_of(graph, current):
            if call in transfers and current in transfers[call].sent:
                return transfers[call]
            if _hands_on(graph, call) and len(waiting) < _LOOK_BACK:
                made = (v for v in graph.calls[call].outputs if current in _operands(graph, v))
                waiting += [each for each in made if each not in waiting]
        buckets = owners[sources.items == current].tolist()  # filled part by part
        waiting += [each for each in buckets if each not in waiting]
    return None


def _hands_on(graph: Graph, call: int) -> bool:
    op = graph.ops[call]
    return op.is_copy or op.name in _AROUND or op.name.endswith("_unscale")


def _operands(graph: Graph, value: int) -> list[int]:
    """Without a factor. A product of two whole tensors hands on neither."""
    maker, parents = graph.producers[value], graph.parents(value)
    if maker == NONE or graph.ops[maker].name not in ("mul", "div") or len(parents) == 1:
        return parents
    whole = [each for each in parents if graph.elements[each].size > 1]
    return parents[:1] if not whole else whole if len(whole) == 1 else []


def _local_gradients(
    trace: Trace, theirs: dict[int, Transfer], ours: dict[int, Transfer]
) -> list[str]:
    reference, suspect = trace.graphs
    return [
        f"the gradient of {suspect.qualified_name(call)}"
        for other, call in trace.pairing.paired(suspect.by_kind[kinds.GRADIENT])
        if _came_through(reference, reference.calls[other].inputs[0], theirs)[0]
        if not _came_through(suspect, suspect.calls[call].inputs[0], ours)[0]
    ]
