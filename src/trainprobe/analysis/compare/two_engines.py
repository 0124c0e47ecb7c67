"""Compares the dump of a training engine with that of an inference engine, token by token."""

from collections.abc import Iterator
from typing import NamedTuple

from trainprobe.analysis.compare.batching.dump_rows import add_rows
from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.steps import least_roundoff, versions
from trainprobe.analysis.compare.batching.tokens import judge_tokens
from trainprobe.analysis.compare.conclusion import conclude
from trainprobe.analysis.compare.rank import RankComparison
from trainprobe.analysis.graph.completeness import gaps_of
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.schema.findings import Outcome
from trainprobe.schema.run import Run

_SAME_STATISTICS = 0.05


class Tensor(NamedTuple):
    entry: str  # as the dump names its call
    name: str


def compare_engines(reference: Run, suspect: Run) -> tuple[Outcome, dict[Tensor, Tensor]]:
    """Each is one step of one rank. Also the reference's tensor for each of the suspect's."""
    processes = [next(iter(run.processes.values())) for run in (reference, suspect)]
    theirs, ours = (Graph(each.step(each.step_numbers[0]), Catalogue()) for each in processes)
    graphs, has_tensors = (theirs, ours), bool(theirs.step.tensors and ours.step.tensors)
    for graph in graphs:
        add_rows(graph, has_tensors)
    pairs: dict[Tensor, Tensor] = {}
    if not all(graph.step.rows for graph in graphs):
        judgement = Judgement(gaps=["no module embeds tokens in both dumps. Dump with level L0"])
    else:
        rows = PairedRows(graphs, [range(len(graph.step.tokens)) for graph in graphs])
        pairs = dict(_paired_tensors(rows, has_tensors))
        gap = "statistics cannot show whether each token agrees. Dump both with the task tensor"
        judgement = versions(graphs, rows) if has_tensors else Judgement(gaps=[gap])
        if judgement.agrees:
            notes, judgement = judgement.notes, judge_tokens(rows, least_roundoff(graphs))
            judgement.notes += notes
    comparison = RankComparison((processes[0].header, processes[1].header))
    comparison.result.coverage.steps = 1
    comparison.add_judgement(ours, judgement)
    gaps = gaps_of(reference, "the reference") + gaps_of(suspect, "the suspect")
    return conclude([comparison.result], gaps, []), pairs


def _paired_tensors(rows: PairedRows, has_tensors: bool) -> Iterator[tuple[Tensor, Tensor]]:
    for pair in rows.edge_pairs:
        if has_tensors or (pair.errors(rows.token_pairs) < _SAME_STATISTICS).any():
            theirs, ours = (
                Tensor(graph.step.labels[call], graph.ops[call].signature.inputs[edge.name.slot])
                for graph, edge in zip(rows.graphs, pair, strict=True)
                for call, _, _ in edge.parts[:1]
            )
            yield ours, theirs
