"""Compares one step of two runs, stage by stage."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from trainprobe.analysis.compare.align.calls import align_calls
from trainprobe.analysis.compare.align.same_calls import pair_by_position
from trainprobe.analysis.compare.attribute import attribute
from trainprobe.analysis.compare.attribute.decisions import Status
from trainprobe.analysis.compare.bound.noise import Calibration
from trainprobe.analysis.compare.bound.sweep import bound
from trainprobe.analysis.compare.detect import detect
from trainprobe.analysis.compare.detect.lost_updates import standstills
from trainprobe.analysis.compare.detect.updates import first_weights
from trainprobe.analysis.compare.explain.report import StepReport
from trainprobe.analysis.compare.explain.step_report import explain
from trainprobe.analysis.compare.history import History, LastStep, StepPair, site_of
from trainprobe.analysis.compare.measure.distances import measure
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import COLLECTIVE, NONE


def compare_step(
    pair: StepPair,
    modules: dict[int, int],
    calibration: Calibration | None = None,
    every_bound: bool = False,
) -> StepReport:
    """`modules` gives the reference's module for each of the suspect's."""
    if not (calibration or every_bound) and (report := _same_calls_that_agree(pair, modules)):
        return report
    pairing = align_calls(pair.graphs, modules)
    distances = measure(pair, pairing)
    trace = bound(pairing, distances, calibration, every_bound)
    candidates = detect(trace)
    decisions = attribute(trace, candidates)
    return explain(trace, decisions)


def _same_calls_that_agree(pair: StepPair, modules: dict[int, int]) -> StepReport | None:
    """The same stages, mostly in arrays. They give up at the first doubt, and never blame."""
    history, evidence = pair.history, pair.evidence
    if history.has_cause or history.drift.choice_may_differ or pair.after_unseen_steps:
        return None
    if not evidence.sees_operators or evidence.only_statistics or evidence.is_port:
        return None
    if not all(g.step.end for g in pair.graphs) or all(g.step.tensors for g in pair.graphs):
        return None
    if (pairing := pair_by_position(pair.graphs, modules)) is None:
        return None
    pair = replace(pair, evidence=replace(evidence, same_calls=True))
    trace = bound(pairing, measure(pair, pairing))
    if len(trace.excesses) > 1 or trace.drift.choice_may_differ or detect(trace):
        return None
    report = explain(trace, ())
    return None if report.gaps else report


def _own_sites(report: StepReport) -> Iterator[Hashable]:
    """Of its causes, without those that may have come from another rank."""
    suspect = report.trace.graphs[1]
    for call, culprit in report.causes.items():
        if call != NONE and not suspect.ops[call].signature.traits & COLLECTIVE:
            if culprit is None or culprit.kind not in (Cause.INPUT, Cause.UNRECORDED):
                yield site_of(suspect, call)


def history_after(report: StepReport) -> History:
    trace, history, updates = report.trace, report.trace.pair.history, report.trace.updates
    causes = [each for each in report.findings if not each.comes_last]
    first_error = (each.culprit.error_out or 0.0 for each in causes)
    return History(
        remote=history.remote,
        last_number=report.number,
        last=LastStep(trace.values, report.faulty),
        drift=trace.drift,
        passed=report.passed,
        has_cause=history.has_cause or bool(causes),
        cause_error=history.cause_error if history.has_cause else next(first_error, 0.0),
        cause_sites=history.cause_sites | set(_own_sites(report)),
        has_reordered=history.has_reordered or bool(trace.reordered),
        is_in_doubt=history.is_in_doubt
        or any(d.status == Status.UNDECIDED for d in report.decisions),
        agreeing=trace.agreeing_before(len(trace.agrees)),
        written_later=trace.written_later,
        weights={**({} if trace.pair.after_unseen_steps else history.weights), **updates.memory},
        standstills=standstills(trace),
        first_weights=first_weights(trace) if trace.pair.evidence.only_statistics else {},
    )
