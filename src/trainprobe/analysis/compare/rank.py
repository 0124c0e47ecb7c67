"""Compares one rank of two runs, step by step, and sums it up for the job."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from trainprobe.analysis.compare.align.calls import align_calls
from trainprobe.analysis.compare.align.common_ground import on_common_ground
from trainprobe.analysis.compare.align.early_stops import cut_where_stopped
from trainprobe.analysis.compare.align.modules import ModulePairs
from trainprobe.analysis.compare.batching.judgement import Judgement
from trainprobe.analysis.compare.batching.late_updates import LateUpdate, late_update
from trainprobe.analysis.compare.batching.reduction import without_passes
from trainprobe.analysis.compare.batching.steps import Rebatched, judge_batches
from trainprobe.analysis.compare.bound.noise import Applying, Calibration, Learning, NoiseProfile
from trainprobe.analysis.compare.differences import EARLIER
from trainprobe.analysis.compare.evidence import evidence_of
from trainprobe.analysis.compare.explain.report import Finding, StepReport
from trainprobe.analysis.compare.history import RESUMED, History, Remote, StepPair
from trainprobe.analysis.compare.step import compare_step, history_after
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.garbage import collection_paused
from trainprobe.analysis.graph.selections import overlap_of
from trainprobe.analysis.ranks.parts import Part, parts_of
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Cause, Coverage
from trainprobe.schema.records import NONE, Header, Phase
from trainprobe.schema.run import Process, Status, Step

_NOTED = ("unseen", "changed", "statistics", "checksums")
# One mistake of these kinds shows on many lines.
_ONCE = (Cause.ACCUMULATION, Cause.RAISED, Cause.STALE, Cause.MISSING_COLLECTIVE)
_MOST_GAPS, _MOST_NOTES = 6, 4

Calibrate = Callable[[tuple[Graph, Graph]], Calibration]
Receive = Callable[[StepReport], None]


@dataclass
class RankResult:
    """The sum of a rank's reports, small enough to send from a worker."""

    coverage: Coverage = field(default_factory=Coverage)
    found: list[Finding] = field(default_factory=list)  # one for each line of code
    unconfirmed: Finding | None = None  # only other ranks can confirm it
    sent: dict[int, set[bytes]] = field(default_factory=dict)  # differing values, by destination
    sent_error: float = 0.0  # the largest that rounding put into what it gave other ranks
    rounding: dict[Hashable, float] = field(default_factory=dict)  # its share of `Remote`'s
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)  # notes for a verdict without a culprit
    differs: bool = False
    unrelated: bool = False
    compared_values: bool = False  # that a step computed
    has_gradients: bool | None = None  # False: all of them overflowed under a scaler
    largest_error: float | None = None
    has_trainer: bool = False  # Megatron, DeepSpeed or FSDP1 has stated a layout


class RankComparison:
    """Fed one step at a time, so that memory does not grow with the length of the runs."""

    def __init__(
        self,
        headers: tuple[Header, Header],
        mapping: ModuleMapping | None = None,
        remote: Remote | None = None,
        every_bound: bool = False,
        is_resumed: bool = False,
    ) -> None:
        self.result = RankResult()
        self._mapping, self._every_bound = mapping, every_bound
        self._two_frameworks = headers[0].framework != headers[1].framework
        self._overlap = overlap_of(headers[0].options, headers[1].options)
        self._catalogues, self._history = (Catalogue(), Catalogue()), History(remote or Remote())
        if is_resumed:
            self._history = replace(self._history, last_number=RESUMED)
        self._modules: tuple[tuple[int, int], dict[int, int]] | None = None
        self._updates = [0, 0]
        self._late_updates: list[LateUpdate] = []
        self._notes: list[str] = []
        self._places: dict[Hashable, tuple[int, set[tuple[int, str]]]] = {}

    def add(
        self, reference: Step, suspect: Step, calibrate: Calibrate | None = None
    ) -> StepReport | None:
        """None if the runs are of unrelated models, or have no calls to compare."""
        are_whole = bool(reference.end and suspect.end)
        self.result.has_trainer |= bool(suspect.end and suspect.end.layout)
        reference, suspect, stops = cut_where_stopped(reference, suspect, self._updates)
        reduced = on_common_ground(reference, suspect)
        if reduced[0] is not reference:  # with signatures of its own
            (reference, suspect), self._catalogues = reduced, (Catalogue(), Catalogue())
        graphs = Graph(reference, self._catalogues[0]), Graph(suspect, self._catalogues[1])
        self._updates = [len(graph.by_kind[kinds.OPTIMIZER]) for graph in graphs]
        modules, is_first = self._module_pairs(graphs), self._history.last_number < 0
        # Fewer model calls are no sign of an early stop, if the batches are larger.
        are_whole = are_whole and not (stops and self._updates[0] != self._updates[1])
        if not self._history.has_cause and (late := late_update(graphs)):
            self._late_updates = [*self._late_updates[-1:], late]
        if rebatched := judge_batches(graphs, modules, are_whole):
            self.result.gaps += [] if are_whole else stops
            return self._add_rebatched(graphs, modules, rebatched)
        self.result.gaps += stops
        if is_first and not self._overlap.lopsided and _are_unrelated(graphs, modules):
            self.result.unrelated = True
            self.result.coverage = Coverage(steps=1, calls=len(graphs[1].counted_calls))
            return None
        pair = StepPair(
            graphs, evidence_of(graphs, self._two_frameworks, self._overlap), self._history
        )
        report = compare_step(
            pair, modules, calibrate(graphs) if calibrate else None, self._every_bound
        )
        self._history = history_after(report)
        if report.findings and (first := self._as_late_update(report.findings[0])):
            causes = (
                {first.culprit.call: first.culprit} if first.culprit.step == report.number else {}
            )
            report = replace(report, findings=[first], causes=causes)
        self._sum_up(report)
        return report

    def _as_late_update(self, finding: Finding) -> Finding | None:
        found = (each for each in self._late_updates if each.explains(finding))
        late = None if self.result.found else next(found, None)
        return late and replace(finding, culprit=late.culprit)

    def _add_rebatched(
        self, graphs: tuple[Graph, Graph], modules: dict[int, int], rebatched: Rebatched
    ) -> StepReport | None:
        """The passes have been judged. The weights and their update are compared as ever."""
        judgement, result, report = rebatched.judgement, self.result, None
        has_cause = self._history.has_cause
        if rebatched.has_updates:
            theirs, ours = (Graph(without_passes(graph), Catalogue()) for graph in graphs)
            if self._history.last_number < 0 and _are_unrelated((theirs, ours), modules):
                result.unrelated = True
                return None
            evidence = evidence_of((theirs, ours), self._two_frameworks, self._overlap)
            pair = StepPair((theirs, ours), evidence, self._history)
            report = compare_step(pair, modules, None, self._every_bound)
            self._history = history_after(report)
            numbers = ours.step.call_numbers
            findings = [_renumbered(each, numbers, report.number) for each in report.findings]
            if judgement.culprit:  # all that comes after the weights follows from it
                findings = [each for each in findings if each.culprit.phase == "parameter"]
                early = (c for c in report.causes if ours.calls[c].phase == Phase.PARAMETER)
                report = replace(report, causes={call: report.causes[call] for call in early})
            has_cause = has_cause or any(each.culprit.phase == "parameter" for each in findings)
            gaps = report.gaps if judgement.agrees and graphs[1].by_kind[kinds.GRADIENT] else []
            counts = Coverage(compared=report.coverage.compared)
            self._sum_up(replace(report, findings=findings, gaps=gaps, coverage=counts, hints=()))
        else:
            result.coverage.steps += 1
        if not has_cause:
            self._history = replace(
                self._history, has_cause=self._history.has_cause or bool(judgement.culprit)
            )
            self.add_judgement(graphs[1], judgement)
        else:
            self._count(graphs[1], judgement)
        return report

    def _count(self, suspect: Graph, judgement: Judgement) -> None:
        coverage = self.result.coverage
        coverage.calls += len(suspect.counted_calls)
        counted = len(judgement.compared.intersection(suspect.counted_calls))
        coverage.compared += counted
        coverage.boundaries += len(judgement.compared) - counted

    def add_judgement(self, suspect: Graph, judgement: Judgement) -> None:
        result = self.result
        result.differs = result.compared_values = True
        self._count(suspect, judgement)
        result.largest_error = max(result.largest_error or 0.0, judgement.error) or None
        gaps = [f"in step {suspect.step.number}, {gap}" for gap in judgement.gaps]
        result.gaps += gaps[: max(_MOST_GAPS - len(result.gaps), 0)]
        self._notes = list(dict.fromkeys([*self._notes, *judgement.notes]))[:_MOST_NOTES]
        result.notes = list(dict.fromkeys([*result.notes, *self._notes]))
        if culprit := judgement.culprit:
            finding = Finding(culprit, culprit.call, judgement.agreeing)
            # Data without a counterpart shows only once all passes are read.
            shown = len(suspect.calls) if culprit.kind == Cause.INPUT else culprit.call
            self._add_finding(self._as_late_update(replace(finding, shown=shown)) or finding)

    def _module_pairs(self, graphs: tuple[Graph, Graph]) -> dict[int, int]:
        # A model's weights are first listed in the step in which it is first called.
        sizes = len(graphs[0].weights), len(graphs[1].weights)
        if self._modules is None or self._modules[0] != sizes:
            pairs = ModulePairs(*graphs, self._mapping).to_reference
            self._modules = sizes, {k: v for k, v in pairs.items() if k != NONE}
        return self._modules[1]

    def _sum_up(self, report: StepReport) -> None:
        result, trace, steps = self.result, report.trace, self.result.coverage.steps
        result.coverage.add(report.coverage)
        result.coverage.steps = steps + 1
        result.differs |= report.differs
        result.compared_values |= report.has_results
        result.gaps += report.gaps[: max(_MOST_GAPS - len(result.gaps), 0)]
        self._notes = list(dict.fromkeys([*self._notes, *report.notes]))[:_MOST_NOTES]
        result.notes = [*filter(None, [report.standing_note]), *self._notes]
        result.hints = result.hints or list(report.hints)
        if trace.output_error is not None:
            result.largest_error = max(result.largest_error or 0.0, trace.output_error)
        if report.passed.has_gradients or report.passed.has_discarded_gradients:
            result.has_gradients = report.passed.has_gradients
        for to, messages in report.sent.messages.items():
            result.sent.setdefault(to, set()).update(messages)
        result.sent_error = max(result.sent_error, report.sent.error)
        result.rounding.update(report.sent.rounding)
        result.unconfirmed = result.unconfirmed or report.sent.unconfirmed
        if result.found:
            first = result.found[0]
            result.found[0] = replace(
                first, followers=first.followers + trace.excesses[EARLIER].followers
            )
        for finding in report.findings:
            self._add_finding(finding)

    def _add_finding(self, finding: Finding) -> None:
        """One wrong line repeats in every layer and step, and is reported once."""
        culprit, found = finding.culprit, self.result.found
        key: Hashable = culprit.file, culprit.line, finding.arrived
        if culprit.phase == "parameter" or culprit.kind in _ONCE:
            key = culprit.kind
        index, modules = self._places.setdefault(key, (len(found), set()))
        if index == len(found):
            found.append(replace(finding, followers=0))
        first = found[index].culprit
        if (first.step, first.phase) == (culprit.step, culprit.phase):
            modules.add((culprit.model, culprit.module))
        found[index] = replace(
            found[index],
            culprit=structs.replace(first, repeats=len(modules) - 1),
            followers=found[index].followers + finding.followers,
        )


@dataclass(frozen=True)
class RankJob:
    reference: Process
    suspect: Process
    mapping: ModuleMapping | None = None
    noise: Sequence[Process] = ()
    remote: Remote | None = None
    is_resumed: bool = False

    def comparison(self, every_bound: bool) -> RankComparison:
        headers = self.reference.header, self.suspect.header
        return RankComparison(headers, self.mapping, self.remote, every_bound, self.is_resumed)


@dataclass(frozen=True)
class RankSummary:
    result: RankResult
    statuses: tuple[Status, Status]
    module_paths: tuple[set[str], set[str]]  # only where there is a mapping to check
    parts: list[Part]


@collection_paused()
def compare_rank(
    job: RankJob, receive: Receive | None = None, progress: Callable[[int, int], None] | None = None
) -> RankSummary:
    left, right = job.reference.unread(), job.suspect.unread()
    comparison, noise, numbers = (
        job.comparison(receive is not None),
        _Noise(job),
        right.step_numbers,
    )
    shared = set(left.step_numbers) & set(numbers)
    notes: dict[str, None] = {}
    parts, queue = [], _ReportQueue()
    for done, number in enumerate(numbers, 1):
        if shared and number not in shared and right.header.world_size == 1:
            continue
        suspect = right.step(number)
        parts += [] if suspect.is_dump else parts_of(suspect)
        if number in shared and not comparison.result.unrelated:
            steps = left.step(number), suspect
            texts = (n.text for step in steps for n in step.notes if n.topic in _NOTED)
            notes.update(dict.fromkeys(texts))
            report = comparison.add(*steps, noise.calibration(steps[0]))
            if receive and report and (ready := queue.push(report)):
                receive(ready)
        if progress:
            progress(done, len(numbers))
    if receive and queue.waiting:
        receive(queue.waiting)
    result = comparison.result
    result.notes[:0] = [*notes, *noise.warnings()]
    theirs, ours = ({m.path for m in p.tables.modules if job.mapping} for p in (left, right))
    return RankSummary(result, (left.status, right.status), (theirs, ours), parts)


def rank_reports(job: RankJob) -> Iterator[StepReport]:
    """The same comparison again, a step at a time and with every bound."""
    left, right = job.reference.unread(), job.suspect.unread()
    comparison, noise = job.comparison(every_bound=True), _Noise(job)
    queue = _ReportQueue()
    for number in sorted(set(left.step_numbers) & set(right.step_numbers)):
        with collection_paused():
            reference = left.step(number)
            report = comparison.add(reference, right.step(number), noise.calibration(reference))
        if comparison.result.unrelated:
            return
        if report and (ready := queue.push(report)):
            yield ready
    if queue.waiting:
        yield queue.waiting


class _ReportQueue:
    """Holds a report back for one step, which may show that a call in it did harm."""

    def __init__(self) -> None:
        self.waiting: StepReport | None = None

    def push(self, report: StepReport) -> StepReport | None:
        ready, self.waiting = self.waiting, report
        if ready is None:
            return None
        late = {
            f.culprit.call: f.culprit for f in report.findings if f.culprit.step == ready.number
        }
        return replace(ready, causes={**ready.causes, **late}) if late else ready


class _Noise:
    """Compares each healthy run with the reference, a step ahead of the suspect."""

    def __init__(self, job: RankJob) -> None:
        self._runs = [
            (
                p.path.parent,
                p.unread(),
                RankComparison((job.reference.header, p.header), job.mapping),
            )
            for p in job.noise
        ]

    def calibration(self, reference: Step) -> Calibrate | None:
        profile = NoiseProfile()
        for path, process, comparison in self._runs:
            if reference.number in process.step_numbers:
                comparison.add(
                    reference, process.step(reference.number), partial(Learning, profile)
                )
            if comparison.result.unrelated:
                raise TrainprobeError(
                    f"the noise run {path} is of another model. Record it like the suspect."
                )
        return partial(Applying, profile) if self._runs else None

    def warnings(self) -> Iterator[str]:
        for path, process, comparison in self._runs:
            if process.problem:
                yield f"the noise run {path} is incomplete: {process.problem}"
            for found in comparison.result.found[:1]:
                where = found.culprit.module or "the root"
                yield f"the noise run {path} is not healthy: in {where}, {found.culprit.reason}"
            if not comparison.result.compared_values:
                yield f"the noise run {path} has no values in common, and was not used"


def _renumbered(finding: Finding, numbers: Sequence[int], step: int) -> Finding:
    culprit = finding.culprit
    call = numbers[culprit.call] if culprit.step == step and culprit.call != NONE else NONE
    return replace(finding, culprit=structs.replace(culprit, call=call), shown=max(call, 0))


def _are_unrelated(graphs: tuple[Graph, Graph], modules: dict[int, int]) -> bool:
    """Judged by the weights: few have a counterpart of their size, and the totals differ."""
    sizes = [
        {call: graph.elements[graph.calls[call].inputs[0]].size for call in graph.weights}
        for graph in graphs
    ]
    if not all(sizes) or sum(sizes[0].values()) == sum(sizes[1].values()):
        return False
    partner = align_calls(graphs, modules).partner
    matched = sum(sizes[0].get(partner[call]) == size for call, size in sizes[1].items())
    return 4 * matched <= min(map(len, sizes))
