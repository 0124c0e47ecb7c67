"""Tells whether two runs are spread over their ranks in different ways."""

import math
from collections.abc import Iterator

from trainprobe.analysis.layouts.outline import Outline, OutlineJob, outline_rank
from trainprobe.numerics.cuts import DECLARED, Shape
from trainprobe.schema.records import Phase
from trainprobe.schema.run import Run


def differ_in_layout(reference: Run, suspect: Run) -> bool:
    if not (reference.processes and suspect.processes):
        return False
    if reference.world_size != suspect.world_size:
        return True
    shared = reference.processes.keys() & suspect.processes.keys()
    has_layout = any(
        "layout" in p.header.options for r in (reference, suspect) for p in r.processes.values()
    )
    if not shared or (suspect.world_size == 1 and not has_layout):
        return False
    traits, shapes, described = [], [], []
    for run in reference, suspect:
        process = run.processes[min(shared)].unread()
        outline = outline_rank(OutlineJob(process, min(process.step_numbers, default=0), None))[0]
        if outline is None or outline.end is None:
            return False
        sizes = [(site, p.shape) for site, pieces in outline.sites.items() for p in pieces.values()]
        weights = sum(math.prod(shape) for site, shape in sizes if site.phase == Phase.PARAMETER)
        edges = [(site.micro_batch, shape) for site, shape in sizes if site.phase == Phase.FORWARD]
        spread = sorted(outline.peers), max((number for number, _ in edges), default=0)
        stages = outline.has_messages * len({site.module[0] for site in outline.sites})
        described.append(outline.end.layout)
        shapes.append(sorted(_declared_shapes(outline)))
        traits.append((weights, edges[:1], spread, stages))
    if described[0] != described[1] and suspect.world_size > 1:
        return True
    (theirs, their_input, their_spread, their_stages), (ours, our_input, our_spread, our_stages) = (
        traits
    )
    if their_stages and our_stages and their_stages != our_stages:
        return True
    wholes = [[whole for whole, _ in own] for own in shapes]
    if shapes[0] != shapes[1] and wholes[0] == wholes[1]:
        return True  # as much may be on each rank, but cut along other dimensions
    is_resharded = suspect.world_size > 1 and not math.isclose(theirs, ours, rel_tol=0.01)
    return is_resharded or (their_input != our_input and their_spread != our_spread)


def _declared_shapes(outline: Outline) -> Iterator[tuple[Shape, Shape]]:
    """Of each weight in the whole job, and on this rank."""
    for site, pieces in outline.sites.items():
        for piece in pieces.values() if site.phase == Phase.PARAMETER else ():
            wholes = (shard.box.whole for shard in piece.shards if shard.box.cut == DECLARED)
            yield next(wholes, piece.shape), piece.shape
