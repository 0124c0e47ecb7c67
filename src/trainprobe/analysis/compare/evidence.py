"""What a pair of steps offers to be compared by."""

from dataclasses import dataclass

from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.selections import Overlap


@dataclass(frozen=True)
class Evidence:
    """It decides how unseen code is bounded, and which detectors run."""

    has_operators: tuple[bool, bool]  # in the reference and the suspect; else only modules' edges
    sees_operators: bool  # in both
    only_statistics: bool  # another tool's dump: no sketches, and holes in the dataflow
    is_port: bool  # two frameworks, so few operators pair
    sees_writes: bool  # every write to a tensor that outlives the step
    overlap: Overlap
    is_rebatched: bool = False  # forward and backward are left out, and judged in `batching`
    same_calls: bool = False  # known to be so, arguments included: see `align/same_calls.py`


def evidence_of(graphs: tuple[Graph, Graph], two_frameworks: bool, overlap: Overlap) -> Evidence:
    theirs, ours = (bool(graph.by_kind[kinds.OPERATOR]) for graph in graphs)
    has_dump = any(graph.step.is_dump for graph in graphs)
    is_hidden = two_frameworks or any(graph.is_compiled for graph in graphs)
    return Evidence(
        has_operators=(theirs, ours),
        sees_operators=theirs and ours,
        only_statistics=has_dump,
        is_port=two_frameworks and not has_dump,
        sees_writes=theirs and ours and not (is_hidden or has_dump or overlap.is_partial),
        overlap=overlap,
        is_rebatched=bool(graphs[1].step.call_numbers),
    )
