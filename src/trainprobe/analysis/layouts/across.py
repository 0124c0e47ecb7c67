"""Compares two runs of different layouts, as if one process had run each."""

from dataclasses import replace

import msgspec

from trainprobe.analysis.compare.conclusion import conclude
from trainprobe.analysis.compare.explain.report import Finding
from trainprobe.analysis.compare.job import Options
from trainprobe.analysis.compare.rank import RankComparison
from trainprobe.analysis.graph.completeness import counted, gaps_of, is_filtered, notes_on, spans
from trainprobe.analysis.layouts.buffers import unmatched_buffer
from trainprobe.analysis.layouts.clipping import hides_the_cause, unclip
from trainprobe.analysis.layouts.first_cause import FirstCause
from trainprobe.analysis.layouts.outline import Outline, OutlineJob, outline_rank
from trainprobe.analysis.layouts.pairing import Pairing
from trainprobe.analysis.layouts.stages import Pieces, WholeModel
from trainprobe.analysis.layouts.twins import Twins
from trainprobe.analysis.ranks.collectives import CollectiveMatcher
from trainprobe.schema.findings import Outcome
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
    twins, matcher = Twins(), CollectiveMatcher()
    causes = FirstCause(runs, twins)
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
        unit = max(each.roundoff for each in everyone) if is_unclipped else None
        found, doubt = causes.first(comparison.result, number, pairing, unit)
        gaps += [doubt] * bool(doubt)
        if found or doubt:
            break
        if progress:
            progress(done, len(numbers[0] & numbers[1]))
    if skipped == len(numbers[0] & numbers[1]) > 0:
        gaps.append(
            "in every step a run skips its update, so no gradient was compared. Record more"
        )
    elif skipped:
        notes.append(f"a run skips {counted(skipped, 'update')}, whose gradients were not compared")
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
