"""Detects values that differ by more than rounding explains."""

from collections.abc import Iterator

from trainprobe.analysis.compare.align.results import ResultKind
from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import Candidate, Needs, detector
from trainprobe.analysis.compare.differences import Pair
from trainprobe.analysis.compare.measure.fills import fill_distance, fill_error, lowest
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.arguments import Changed
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.findings import Cause


@detector()
def beyond_its_bound(trace: Trace) -> Iterator[Candidate]:
    """A value is further from the reference's than its inputs' errors and rounding explain."""
    for index, each in enumerate(trace.excesses[1:], 1):
        cause = Cause.INPUT if each.site == Site.FACT else Cause.SETTING
        yield Candidate(
            Needs.AN_EFFECT,
            each.calls,
            cause if each.changes else None,
            each.changes,
            each.site,
            each.values,
            phase=each.phase,
            inherited=each.inherited,
            measured=each.measured,
            limit=each.limit,
            excess=index,
        )


@detector()
def other_mask_fills(trace: Trace) -> Iterator[Candidate]:
    """Sketches leave very negative values out. In a result they count, and are traced back to an
    input or a scalar argument."""
    graphs, (reference, suspect), measured = (
        trace.graphs,
        trace.graphs,
        trace.distances.counterparts,
    )
    least = SAFETY * max(FLOOR, reference.coarsest_roundoff, suspect.coarsest_roundoff)
    results = (r for r in trace.results if measured[r.values[1]] != r.values[0])
    wrong = (r for r in results if r.kind != ResultKind.INPUT and fill_error(graphs, r) > least)
    if (result := next(wrong, None)) is None:
        return
    is_ancestor = suspect.ancestors(result.values[1])
    for calls in trace.pairing.paired(range(len(suspect.calls))):
        theirs = reference.results(calls[0])
        for name, value in suspect.results(calls[1]).items():
            if is_ancestor[value] and name in theirs:
                if (error := fill_distance(graphs, (theirs[name], value))) > least:
                    yield from _source_of_fills(trace, calls, (theirs[name], value), error)
                    return


def _source_of_fills(trace: Trace, calls: Pair, values: Pair, error: float) -> Iterator[Candidate]:
    reference, suspect = trace.graphs
    theirs = reference.ops[calls[0]].signature.arguments
    scalars = [
        Changed(name, theirs[name], value, error).describe()
        for name, value in suspect.ops[calls[1]].signature.arguments.items()
        if isinstance(value, float | int) and theirs.get(name, value) != value
    ]
    if suspect.ops[calls[1]].kind == kinds.OPERATOR and scalars:
        cause, reason = Cause.SETTING, scalars[0]
    elif suspect.calls[calls[1]].phase == phases.INPUT:
        there, here = (lowest(g.fingerprint(v)) for g, v in zip(trace.graphs, values, strict=True))
        cause = Cause.INPUT
        reason = f"its lowest value is {here:.6g} here and {there:.6g} in the reference"
    else:
        return
    yield Candidate(Needs.NO_OTHER_CAUSE, calls, cause, reason, values=values, measured=error)
