"""Detects a tensor that is overwritten while autograd or the optimizer still needs it."""

from collections.abc import Iterator, Sequence

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    detector,
    sketches_and_calls_may_differ,
)
from trainprobe.analysis.compare.differences import EQUAL, Pair
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.analysis.graph.writes import overwritten, versions
from trainprobe.numerics.distance import WIDEST_LIMIT, is_spread, relative_distance
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import COLLECTIVE, NONE, VIEW

_MOST_VERSIONS = 64


@detector(lambda evidence: sketches_and_calls_may_differ(evidence) and evidence.sees_writes)
def saved_tensor_overwritten(trace: Trace) -> Iterator[Candidate]:
    """A write through `.data` escapes autograd's own check, and a stock backward then computes with
    the wrong values, however the code around it is written."""
    suspect, partner = trace.graphs[1], trace.pairing.partner
    for writer, value in _hidden_writes(suspect):
        old = overwritten(suspect, value)
        if partner[writer] != NONE or suspect.hashes[old] in (b"", suspect.hashes[value]):
            continue
        reader = _backward_of_an_earlier_call(suspect, writer, value)
        if reader != NONE and not _hidden_writes(trace.graphs[0]):
            needs = (
                f"{call_name(suspect, suspect.calls[reader].forward)}{source_line(suspect, reader)}"
            )
            reason = f"overwrites a tensor that backward needs for {needs}"
            yield Candidate(Needs.NOTHING, (NONE, writer), Cause.ALIASING, reason)
            return


@detector(sketches_and_calls_may_differ)
def gradient_of_another_weight(trace: Trace) -> Iterator[Candidate]:
    """Two weights' gradients have the same bits, as when they share a buffer."""
    (reference, suspect), firsts = trace.graphs, dict[bytes, Pair]()
    for calls in trace.pairing.paired(suspect.by_kind[kinds.GRADIENT]):
        value = suspect.calls[calls[1]].inputs[0]
        if not (any(suspect.hashes[value]) and suspect.is_plain[value]):
            continue
        if (first := firsts.setdefault(suspect.hashes[value], calls)) == calls:
            continue
        a, b = (reference.calls[each[0]].inputs[0] for each in (first, calls))
        if not (reference.hashes[a] and reference.hashes[b]):
            continue
        if relative_distance(reference.fingerprint(a), reference.fingerprint(b)) > WIDEST_LIMIT:
            errors = [
                trace.values[1].of(suspect.calls[x[1]].inputs[0]) or EQUAL for x in (first, calls)
            ]
            right, wrong = (first, calls) if errors[0].actual < errors[1].actual else (calls, first)
            if is_spread(suspect.fingerprint(value)):
                names = [suspect.qualified_name(each[1]) for each in (wrong, right)]
                reason = f"the gradient of {names[0]} has been overwritten with that of {names[1]}"
                writer = _last_copy(suspect, suspect.calls[wrong[1]].inputs[0])
                yield Candidate(
                    Needs.NO_OTHER_CAUSE,
                    wrong,
                    Cause.ALIASING,
                    reason,
                    blamed=writer,
                    explains_updates=True,
                )
                return


def _last_copy(graph: Graph, value: int) -> int:
    writers = (writer for _, writer in versions(graph, value) if writer != NONE)
    return next((call for call in writers if graph.ops[call].is_copy), NONE)


@structural
def _hidden_writes(graph: Graph) -> Sequence[Pair]:
    """In forward, to what a call has computed, and unknown to autograd. With their results."""
    writes = graph.calls_where(
        lambda op: (
            set(op.signature.written).difference(op.signature.requires_grad) and not op.is_fused
        )
    )
    return [
        (index, value)
        for index in writes
        if graph.calls[index].phase == phases.FORWARD
        if not graph.ops[index].signature.traits & COLLECTIVE
        for value in graph.calls[index].outputs[:1]
        if (old := overwritten(graph, value)) != NONE and graph.elements[old].is_float
        if graph.from_model[old] and graph.producers[graph.copied_from(old)] != NONE
        if not graph.is_garbage(old)
    ]


def _backward_of_an_earlier_call(graph: Graph, writer: int, value: int) -> int:
    waiting, sources = [value], graph.columns.sources
    owners = sources.owners()
    for current in waiting:
        views = owners[sources.items == current].tolist()
        for reader in readers_of(graph, current):
            call, op = graph.calls[reader], graph.ops[reader]
            if op.signature.traits & VIEW:
                views += call.outputs
            elif call.phase == phases.BACKWARD and 0 <= call.forward < writer and not call.flags:
                is_stock = call.place == graph.calls[call.forward].place and op.standard
                if is_stock and not op.is_copy and call.inputs.index(current) in op.read:
                    return reader
        if len(waiting) < _MOST_VERSIONS:
            waiting += [each for each in views if each not in waiting]
    return NONE
