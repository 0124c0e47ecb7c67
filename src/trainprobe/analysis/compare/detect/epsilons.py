"""Detects another epsilon in a norm that one run writes out and the other calls."""

import math
from collections.abc import Iterator, Sequence

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    detector,
    sketches_and_calls_may_differ,
)
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.arguments import Changed
from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE

_ROOTS = ("sqrt", "rsqrt", "pow", "log")
_LARGEST = 0.1  # the 1 in log(1 + x) is no epsilon


@detector(lambda evidence: sketches_and_calls_may_differ(evidence) and evidence.sees_operators)
def other_epsilon(trace: Trace) -> Iterator[Candidate]:
    """No call pairs, and the effect is mostly below the noise. Under a root that is taken of a sum
    and not of a mean, the same epsilon is multiplied by the number of terms."""
    graphs, partners = trace.graphs, trace.pairing.partners
    lone: list[dict[int, list[tuple[int, float]]]] = [{}, {}]  # by the suspect's module call
    for side, graph in enumerate(graphs):
        for call, name in _epsilons(graph):
            scope, number = graph.calls[call].scope, graph.ops[call].signature.arguments[name]
            is_small = isinstance(number, float) and 0 <= number < _LARGEST
            if is_small and partners[side][call] == NONE and scope != NONE:
                lone[side].setdefault(scope if side else partners[0][scope], []).append(
                    (call, number)
                )
    for scope, ours in lone[1].items():
        if len(ours) == len(theirs := lone[0].get(scope, [])) == 1:
            ((other, there),), ((call, here),) = theirs, ours
            if not _is_a_count(
                max(here, there) / (min(here, there) or math.nan), trace, other, call
            ):
                reason = Changed("eps", there, here, math.inf).describe()
                yield Candidate(Needs.A_LATER_DIFFERENCE, (other, call), Cause.SETTING, reason)


def _is_a_count(ratio: float, trace: Trace, *calls: int) -> bool:
    """Whether it is 1, or the number of elements that one mean is taken of."""
    theirs, ours = (
        g.elements[g.calls[c].inputs[0]] for g, c in zip(trace.graphs, calls, strict=True)
    )
    small, large = sorted((theirs.size or 1, ours.size or 1))
    counts = 1, large / small, *theirs.shape, *ours.shape
    return any(math.isclose(ratio, each, rel_tol=0.01) for each in counts)


@structural
def _epsilons(graph: Graph) -> Sequence[tuple[int, str]]:
    """Forward calls that take one, each with the argument's name."""
    found = [(i, "eps") for i in graph.calls_where(lambda op: "eps" in op.signature.arguments)]
    for index in graph.calls_where(
        lambda op: op.name in _ROOTS and op.signature.outputs and op.read
    ):
        maker = graph.producers[graph.copied_from(graph.calls[index].inputs[0])]
        if maker != NONE and graph.ops[maker].name == "add" and len(graph.calls[maker].inputs) == 1:
            if graph.ops[index].signature.arguments.get("exponent", 0.5) in (0.5, -0.5):
                found += [(maker, "other")] * ("other" in graph.ops[maker].signature.arguments)
    return [
        (call, name)
        for call, name in dict.fromkeys(found)
        if graph.calls[call].phase == phases.FORWARD and graph.calls[call].outputs
    ]
