"""Compares two runs of different layouts, as if one process had run each."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import msgspec

from trainprobe.analysis.compare.conclusion import conclude
from trainprobe.analysis.compare.explain.report import Finding
from trainprobe.analysis.compare.job import Options
from trainprobe.analysis.compare.rank import RankComparison, RankResult
from trainprobe.analysis.graph.completeness import gaps_of, is_filtered, notes_on, spans
from trainprobe.analysis.layouts.blame import Blame
from trainprobe.analysis.layouts.buffers import unmatched_buffer
from trainprobe.analysis.layouts.clipping import hides_the_cause, unclip, wrong_clip
from trainprobe.analysis.layouts.outline import Outline, OutlineJob, outline_rank
from trainprobe.analysis.layouts.pairing import Pairing, has_other_tokens
from trainprobe.analysis.layouts.stages import Pieces, WholeModel
from trainprobe.analysis.layouts.twins import Twins
from trainprobe.analysis.layouts.updates import WeightHistory
from trainprobe.analysis.ranks.collectives import CollectiveMatcher
from trainprobe.numerics.cuts import DECLARED, Shape
from trainprobe.schema.findings import Cause, Outcome
from trainprobe.schema.names import abridged
from trainprobe.schema.parallel import ParallelLayout
from trainprobe.schema.records import Kind, Phase
from trainprobe.schema.run import Run
from trainprobe.workers.executor import TaskRunner

_REMEDY = "Record with the job's layout (--layout), or with --tensors '*' and give it to compare"
_ONE_SIDED = "only one of the runs has gradients"
_ROUGH = "and were compared by norm, mean and range only"
_UNCLIPPED = "the runs clip by other factors, so their gradients were compared as they were before"
_NOTE = "the layouts differ, so modules' edges, weights and gradients were merged and compared"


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


def compare_across(runs: tuple[Run, Run], options: Options, runner: TaskRunner) -> Outcome:
    layouts, mapping, progress = options.layouts, options.mapping, options.progress
    names = "the reference", "the suspect"
    for run, layout in zip(runs, layouts, strict=True):
        if layout:
            layout.sizes(run.world_size)
    if partial := [
        n for n, run in zip(names, runs, strict=True) if len(run.processes) < run.world_size
    ]:
        return conclude(
            [],
            [f"the layouts differ, so all ranks of {partial[0]} are needed. Record them all"],
            [],
        )
    numbers = [set(next(iter(run.processes.values())).unread().step_numbers) for run in runs]
    receive = options.receiver()
    theirs, ours = (next(iter(run.processes.values())).header for run in runs)
    comparison = RankComparison((theirs, ours), None, None, receive is not None, options.is_resumed)
    twins, matcher, history = Twins(), CollectiveMatcher(), WeightHistory()
    found: list[Finding] = []
    gaps, notes, skipped = [], [_NOTE], 0
    for done, number in enumerate(sorted(numbers[0] & numbers[1]), 1):
        outlines = [
            _outlines(
                run, number, layout, runner, matcher if run is runs[1] else CollectiveMatcher()
            )
            for run, layout in zip(runs, layouts, strict=True)
        ]
        if not all(outlines):
            gaps.append(f"not every rank has step {number}")
            break
        everyone = [outline for own in outlines for outline in own]
        for outline in everyone if all(each.last_looks for each in everyone) else ():
            outline.sites.update(outline.last_looks)
        if any(each.end and each.end.scaled and each.end.skipped for each in everyone):
            skipped += 1
            for each in everyone:  # whether a gradient overflows depends on how it is cut
                each.sites = {s: p for s, p in each.sites.items() if s.phase <= Phase.FORWARD}
        is_unclipped = unclip(everyone)
        models = [WholeModel(own) for own in outlines]
        if not gaps and (buffer := unmatched_buffer(*outlines)):
            gaps.append(
                f"in step {number}, the buffer {buffer} is on no rank like the reference's, and "
                "buffers are not merged across layouts. Compare runs of one layout"
            )
        if mapping and done == 1:
            mapping.check(*({path for _, path in model.modules} for model in models))
        models[1].choose_optimizer(models[0])
        pairing = Pairing((models[0], models[1]), mapping, number)
        if not any(each.matches for each in pairing.weights + pairing.edges):
            gaps.append("no tensors could be merged: the models differ")
            break
        if any(site.name == "_flat_param" for model in models for site in model.sites):
            gaps.append("one run has FSDP1's flat weights without their names. Record it again")
            break
        step = comparison.add(*twins.steps(number, pairing))
        if step and receive:  # merged tensors show only the first cause
            first = [each.culprit for each in step.findings[:1]]
            receive(replace(step, causes={culprit.call: culprit for culprit in first}))
        _note_what_was_rough(pairing, number, all(map(is_filtered, runs)), gaps, notes)
        blame = Blame(runs, number, pairing)
        found = _first_finding(comparison.result, twins, pairing, blame)
        if is_unclipped and all(each.culprit.phase == "optimizer" for each in found):
            if wrong := wrong_clip(pairing.weights, max(each.roundoff for each in everyone)):
                found = [Finding(blame.of_clipping(wrong), 0)]
        wrong_weight = history.judge(number, pairing)
        is_before = wrong_weight and wrong_weight.paired.site.phase == Phase.PARAMETER
        if wrong_weight and (not found or (is_before and found[0].culprit.phase != "input")):
            found = [Finding(blame.of_weight(wrong_weight), 0)]
        if found and any(_lacks_its_layout(model, found[0], pairing) for model in models):
            found = []
            gaps.append(f"step {number} was cut short before its layout was stored")
            break
        if found and (expert := _behind_other_routes(found[0], twins, pairing)):
            found = []
            gaps.append(
                f"in step {number}, {expert} gets a few other tokens than in the reference, as "
                "rounding may cause, and what follows cannot be judged. Compare the first step "
                "of both layouts in fp32"
            )
            break
        if found:
            break
        if progress:
            progress(done, len(numbers[0] & numbers[1]))
    if skipped == len(numbers[0] & numbers[1]) > 0:
        gaps.append(
            "in every step a run skips its update, so no gradient was compared. Record more"
        )
    result, report = comparison.result, matcher.report(runs[1])
    result.found, result.differs = found, result.differs or len(notes) > 1
    for name, run, own, other in zip(names, runs, numbers, numbers[::-1], strict=True):
        gaps += gaps_of(run, name) + [f"only {name} has step {spans(own - other)}"] * bool(
            own - other
        )
    return conclude([result], report.gaps + gaps, notes + notes_on(*runs), report.culprits)


def behind_clipping(
    runs: tuple[Run, Run], outcome: Outcome, options: Options, runner: TaskRunner
) -> Outcome:
    """The merged gradients of one layout tell why its runs were clipped differently."""
    if outcome.status in ("identical", "inconclusive") or not hides_the_cause(runs, outcome):
        return outcome
    merged = compare_across(runs, replace(options, progress=None, receive=None, keep=None), runner)
    is_telling = merged.culprit or (merged.gaps and not outcome.culprit)
    return msgspec.structs.replace(merged, notes=(_UNCLIPPED,)) if is_telling else outcome


def _outlines(
    run: Run,
    step: int,
    layout: ParallelLayout | None,
    runner: TaskRunner,
    matcher: CollectiveMatcher,
) -> list[Outline]:
    """Empty unless all ranks have the step."""
    outlines = []
    jobs = (OutlineJob(process.unread(), step, layout, True) for process in run.processes.values())
    for outline, status, parts in runner.map(outline_rank, jobs):
        known = run.statuses.get(status.header.rank)
        run.statuses[status.header.rank] = known if known and known.problem else status
        matcher.add(parts)
        outlines += [outline] if outline else []
    return outlines if len(outlines) == len(run.processes) else []


def _first_finding(
    result: RankResult, twins: Twins, pairing: Pairing, blame: Blame
) -> list[Finding]:
    """Merged tensors show the first cause; what comes after it is not told apart."""
    found = min(result.found, key=Finding.order, default=None)
    site = twins.sites[found.culprit.call] if found else None
    if pairing.strays:
        stray = min(pairing.strays, key=lambda each: each.position)
        if site is None or not (
            site.site.phase == Phase.PARAMETER
            or any(site is e for e in pairing.edges[: stray.position])
        ):
            return [Finding(blame.of_stray(stray), 0)]
    if found is None:
        return []
    if site and (skipped := pairing.skipped_before(site)):
        return [Finding(blame.of_stray(skipped), 0)]
    before = twins.sites[: found.culprit.call]
    agreeing = sum(each is not None and each.site.kind == Kind.EXIT for each in before)
    return [Finding(blame.of(found.culprit, site), found.shown, agreeing)]


def _lacks_its_layout(model: WholeModel, found: Finding, pairing: Pairing) -> bool:
    """A step's end says which ranks are one stage and which experts each has, and that no
    micro-batch is missing."""
    is_unsure = model.is_pipelined or pairing.joins_micro_batches
    return model.end is None and (is_unsure or found.culprit.phase == "parameter")


def _behind_other_routes(found: Finding, twins: Twins, pairing: Pairing) -> str:
    """The expert before the finding whose tokens rounding has changed."""
    if found.culprit.phase == "parameter" or found.culprit.kind == Cause.FACTOR:
        return ""
    shown = twins.sites[found.shown] if found.shown < len(twins.sites) else None
    error = 0.0
    for each in takewhile(lambda each: each is not shown, pairing.edges):
        if has_other_tokens(each, error):
            return each.name
        error = max([error, *(match.distance for match in each.matches.values())])
    return ""


def _note_what_was_rough(
    pairing: Pairing, step: int, is_chosen: bool, gaps: list[str], notes: list[str]
) -> None:
    """Totals say nothing of order. That passes only where positions were at least tried.

    `is_chosen`: both runs were told to leave things out, which a note says already.
    """
    has_gradients = [
        any(site.kind == Kind.GRADIENT for site in model.sites) for model in pairing.models
    ]
    results = pairing.edges[-1:] if not all(has_gradients) else []
    wanted = [*pairing.weights, *results]
    if is_chosen and any(each.matches for each in wanted if each.site.kind == Kind.GRADIENT):
        wanted = [e for e in wanted if not (all(e.pieces) and all(map(_is_unread, e.pieces)))]
    if (unread := [e.name for e in wanted if any(map(_is_unread, e.pieces))]) and not gaps:
        gaps.append(f"in step {step}, one of the runs holds no values of {unread[0]}")
    unplaced = [
        each.name
        for each in wanted
        if not each.matches
        or any(m.by_totals and not m.is_reordered for m in each.matches.values())
    ]
    if unplaced and not gaps:
        names = abridged(list(dict.fromkeys(unplaced)))
        gaps.append(f"in step {step}, the shards of {names} have no known order. {_REMEDY}")
    if has_gradients[0] != has_gradients[1] and not any(_ONE_SIDED in gap for gap in gaps):
        gaps.append(f"in step {step}, {_ONE_SIDED}")
    if len({model.micro_batches(is_evaluation=True) > 0 for model in pairing.models}) > 1:
        notes.append("only one of the runs also calls its model without gradients: not compared")
    if pairing.has_weighted_loss:
        notes.append("the loss is no plain mean over ranks, so it was judged by its gradients")
    rough = [
        e.name
        for e in pairing.weights + pairing.edges
        if any(m.by_totals for m in e.matches.values())
    ]
    if rough and not any(_ROUGH in note for note in notes):
        notes.append(
            f"{len(rough):,} tensors, the first at {rough[0]}, stand in an unknown order, {_ROUGH}"
        )


def _is_unread(pieces: Pieces) -> bool:
    return not (pieces and all(p.fingerprint for listed in pieces.values() for p in listed))
