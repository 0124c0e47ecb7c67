"""Says what the random generators' states show of other draws, or of another batch."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.findings import Cause


def details_on_generators(trace: Trace, cause: Cause) -> list[str]:
    last = None if trace.pair.after_unseen_steps else trace.pair.history.last
    theirs, ours = map(_states, trace.graphs)
    their_last, our_last = (_states(side.graph) for side in last.values) if last else ({}, {})
    found = []
    for name in ours if cause in (Cause.RANDOM, Cause.INPUT) else ():
        if name not in theirs or theirs[name] == ours[name]:
            continue
        generator = f"the generator of {name}"
        if our_last.get(name) == ours[name] and their_last.get(name) != theirs[name]:
            found.append(
                f"{generator} is where it was a step before: it may be seeded anew in each"
            )
        elif name in our_last and our_last[name] == their_last.get(name):
            found.append(f"{generator} agreed a step before, and differs as this one begins")
        elif cause == Cause.RANDOM and name.startswith("torch"):
            found.append(f"{generator} differs already as this step begins")
    if cause == Cause.RANDOM and not found and "torch" in theirs.keys() & ours.keys():
        found.append("the generators agree as this step begins")
    return found[:2]


def _states(graph: Graph) -> dict[str, int]:
    return graph.step.end.generators if graph.step.end else {}
