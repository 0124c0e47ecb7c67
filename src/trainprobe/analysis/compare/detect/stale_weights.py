"""Detects a forward pass that computes with a copy of a weight from before its update."""

from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import (
    Candidate,
    Needs,
    detector,
    sketches_and_calls_may_differ,
)
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.culprits import call_name, source_line
from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Origin


@detector(lambda evidence: sketches_and_calls_may_differ(evidence) and evidence.sees_writes)
def old_copy_of_a_weight(trace: Trace) -> Iterator[Candidate]:
    """One update may move a weight by less than 16 bits round it, and later ones will not."""
    last = None if trace.pair.after_unseen_steps else trace.pair.history.last
    if last is None:
        return
    suspect, homes = trace.graphs[1], trace.pairing.homes
    theirs = {homes[0][trace.graphs[0].calls[call].module] for _, call in _kept(trace.graphs[0])}
    before = last.values[1].graph
    weights = {before.calls[call].inputs[0]: call for call in before.weights}
    for value, call in _kept(suspect):
        prior = suspect.values[value].prior
        if prior == NONE or homes[1][suspect.calls[call].module] in theirs:
            continue
        listing = weights.get(before.original(prior), NONE)
        if listing == NONE or before.hashes[prior] != suspect.hashes[value]:
            continue
        end = before.last_listings[before.calls[listing].module, before.ops[listing].name]
        first, new = (before.hashes[before.calls[each].inputs[0]] for each in (listing, end))
        if first != new and (maker := before.producers[prior]) != NONE:
            reason = (
                f"reads a copy of {before.qualified_name(listing)} from before its last update, "
                f"made by {call_name(before, maker)}{source_line(before, maker)}"
            )
            yield Candidate(Needs.NO_OTHER_CAUSE, (NONE, call), Cause.STALE, reason)
            return


@structural
def _kept(graph: Graph) -> list[tuple[int, int]]:
    """The unlisted tensors from earlier steps that modules compute with, each with a reader."""
    listed = {graph.calls[i].inputs[0] for kind in kinds.LISTINGS for i in graph.by_kind[kind]}
    carried = np.flatnonzero(graph.columns.origin == Origin.CARRIED).tolist()
    return [
        (value, call)
        for value in carried
        if value not in listed and graph.used[value]
        for call in readers_of(graph, value)[:1]
        if graph.calls[call].phase == phases.FORWARD and graph.calls[call].module != NONE
    ]
