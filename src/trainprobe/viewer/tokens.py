"""The map of error by token and layer, of runs that were recorded with `per_token`.

It holds places and errors, and nothing of what the tokens are.
"""

import numpy as np

from trainprobe.analysis.compare.batching.edges import Edge
from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.paired_rows import PairedRows
from trainprobe.analysis.compare.batching.rollouts import Rollouts, training_and_rollout
from trainprobe.analysis.compare.batching.token_map import TokenMap, token_map
from trainprobe.analysis.compare.differences import RUNS
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.viewer.pictures import as_base64
from trainprobe.viewer.subject import Data


def between_runs(graphs: tuple[Graph, Graph], judgement: Judgement | None = None) -> Data:
    """Of the reference and the suspect. Equal batches have no judgement of their tokens."""
    followed = judgement.followed if judgement else None
    batches = [range(len(graph.step.tokens)) for graph in graphs]
    rows = followed.rows if followed else PairedRows(graphs, batches)
    return _as_data(token_map(rows, followed), RUNS)


def has_rollout(graph: Graph) -> bool:
    return bool(graph.step.tokens) and all(training_and_rollout(graph))


def within_run(graph: Graph, judgement: Judgement | None = None) -> Data:
    """Of a step's rollout against its training, which is judged here unless it has been."""
    judgement = judgement or Rollouts().add(graph)
    followed = judgement.followed if judgement else None
    rows = followed.rows if followed else PairedRows((graph, graph), training_and_rollout(graph))
    return _as_data(token_map(rows, followed), ("training", "rollout"))


def _as_data(found: TokenMap, sides: tuple[str, str]) -> Data:
    return {
        "noun": found.noun,
        "sides": sides,
        "floor": found.floor,
        "worst": found.worst,
        "columns": [each._asdict() for each in found.columns],
        "unpaired": [each._asdict() for each in found.unpaired],
        "rows": [_edge(row.pair.ours) | {"calls": row.calls.tolist()} for row in found.rows],
        "errors": as_base64(np.array([row.errors for row in found.rows])),
    }


def _edge(edge: Edge) -> Data:
    name = edge.name
    is_output, numbers = name.kind == kinds.EXIT, [x.isdigit() for x in name.path.split(".")]
    words = ["output" if is_output else "input"]
    words += [str(name.slot)] * bool(name.slot) + [f"of call {name.repeat}"] * bool(name.repeat)
    return {
        "module": edge.module,
        "edge": " ".join(words),
        # A numbered layer as a whole, or a module outside them all.
        "isLayer": is_output and not any(numbers[:-1]),
    }
