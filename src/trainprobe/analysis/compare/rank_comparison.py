"""Compares one rank of two runs, step by step, and sums it up for the job."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from trainprobe.analysis.compare.alignment import Alignment
from trainprobe.analysis.compare.common_ground import on_common_ground
from trainprobe.analysis.compare.differences import History, Remote, Site, Suspicion
from trainprobe.analysis.compare.early_stops import cut_where_stopped
from trainprobe.analysis.compare.explanation import Explainer
from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.module_pairs import ModulePairs
from trainprobe.analysis.compare.noise import NoiseProfile
from trainprobe.analysis.compare.rows import Row, comparison_rows
from trainprobe.analysis.compare.step_comparison import StepResult, compare_step
from trainprobe.analysis.compare.structure import weights_of
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Catalogue, Graph, collection_paused
from trainprobe.analysis.graph.selections import overlap_of
from trainprobe.analysis.ranks.parts import Part, parts_of
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Cause, Coverage, Culprit
from trainprobe.schema.records import COLLECTIVE, FAILED, NONE, Header, Kind
from trainprobe.schema.run import Process, Status, Step

_MAX_EXPLAINED = 40  # causes in one step; one wrong setting repeats in every layer
_NOTED = ("unseen", "changed", "statistics", "checksums")

AddRow = Callable[[Row], None]
Keep = Callable[[Inquiry], None]


@dataclass
class Found:
    culprit: Culprit
    shown: int  # the call at which it first showed: a mask made early in another form is harmless
    agreeing_before: int = 0
    followers: int = 0
    digest: bytes = b""  # of the suspect's value
    arrived: bool = False  # from another rank
    after_arrival: bool = False

    def order(self) -> tuple[int, bool, bool, int, int]:
        culprit = self.culprit
        return (
            culprit.step,
            self.after_arrival,
            culprit.phase != "parameter",
            self.shown,
            culprit.rank,
        )


@dataclass
class RankResult:
    coverage: Coverage = field(default_factory=Coverage)
    found: list[Found] = field(default_factory=list)
    # Suspicions that only other ranks can confirm.
    handed: list[Found] = field(default_factory=list)
    sent: dict[int, set[bytes]] = field(default_factory=dict)  # differing values, by destination
    sent_error: float = 0.0  # the largest that rounding put into what it gave other ranks
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    differs: bool = False
    unrelated: bool = False
    compared_values: bool = False  # that a step computed
    has_gradients: bool | None = None  # False: all of them overflowed under a scaler
    largest_error: float | None = None


class RankComparison:
    """Fed one step at a time, so that memory does not grow with the length of the runs."""

    def __init__(
        self,
        headers: tuple[Header, Header],
        mapping: ModuleMapping | None = None,
        tables: Sequence[AddRow] = (),
        remote: Remote | None = None,
        keep: Keep | None = None,
    ) -> None:
        """`keep` receives each step's inquiry, with every bound worked out."""
        self._mapping, self._tables, self._receive = mapping, tables, keep
        self._catalogues = Catalogue(), Catalogue()
        is_port = headers[0].framework != headers[1].framework
        overlap = overlap_of(headers[0].options, headers[1].options)
        self._history = History(remote or Remote(), is_port, overlap)
        self._modules: tuple[tuple[int, int], dict[int, int]] | None = None
        self._agreeing, self._updates = 0, [0, 0]
        self._found: dict[object, tuple[Found, Suspicion | None]] = {}
        self._modules_with: dict[object, set[tuple[int, str]]] = {}  # by the same keys
        self._result = RankResult()

    @property
    def result(self) -> RankResult:
        for found, lead in self._found.values():
            found.followers = lead.followers if lead else 0
        self._result.found = [found for found, _ in self._found.values()]
        return self._result

    def add(
        self, reference: Step, suspect: Step, prepare: Callable[[Inquiry], None] | None = None
    ) -> None:
        reference, suspect, stops = cut_where_stopped(reference, suspect, self._updates)
        self._result.gaps += stops
        reduced = on_common_ground(reference, suspect)
        if reduced[0] is not reference:  # with signatures of its own
            (reference, suspect), self._catalogues = reduced, (Catalogue(), Catalogue())
        graphs = Graph(reference, self._catalogues[0]), Graph(suspect, self._catalogues[1])
        self._updates = [len(graph.by_kind[Kind.OPTIMIZER]) for graph in graphs]
        coverage = self._result.coverage
        coverage.steps += 1
        counted = graphs[1].by_kind[graphs[1].counted_kind]
        coverage.calls += sum(not graphs[1].roles[index].is_copy for index in counted)
        self._history.unseen_steps = suspect.number != self._history.last_step + 1
        if self._history.unseen_steps:
            self._history.values, self._history.fingerprints = ([], []), ([], [])
        alignment = Alignment(*graphs, self._module_pairs(graphs))
        is_first = self._history.last_step < 0
        if is_first and not self._history.overlap.lopsided and _are_unrelated(graphs, alignment):
            self._result.unrelated = True
            return
        inquiry = Inquiry(graphs, alignment, self._history, coverage)
        inquiry.agreeing = self._agreeing
        inquiry.needs_bounds |= bool(self._tables) or self._receive is not None
        if prepare is not None:
            prepare(inquiry)
        result = compare_step(inquiry)
        if self._receive is not None:
            self._receive(inquiry)
        for row in comparison_rows(inquiry, bool(self._found)) if self._tables else ():
            for add_row in self._tables:
                add_row(row)
        if graphs[1].counted_kind != Kind.OPERATOR:
            coverage.compared += sum(alignment.suspect.partner[index] != NONE for index in counted)
        self._agreeing = inquiry.agreeing
        history = self._history
        has_operators = graphs[1].counted_kind == Kind.OPERATOR and any(inquiry.suspect.compared)
        self._result.compared_values |= history.has_results or has_operators
        if history.has_gradients or history.has_discarded_gradients:
            self._result.has_gradients = history.has_gradients
        self._keep(inquiry, result)
        self._note_transfers(inquiry)
        self._note_exception(graphs[1], reference)

    def _module_pairs(self, graphs: tuple[Graph, Graph]) -> dict[int, int]:
        # A model's weights are first listed in the step in which it is first called.
        sizes = len(weights_of(graphs[0])), len(weights_of(graphs[1]))
        if self._modules is None or self._modules[0] != sizes:
            pairs = ModulePairs(*graphs, self._mapping).to_reference
            self._modules = sizes, {k: v for k, v in pairs.items() if k != NONE}
        return self._modules[1]

    def _keep(self, inquiry: Inquiry, step: StepResult) -> None:
        result = self._result
        # Equal statistics are no proof of equal bits.
        topics = {note.topic for graph in inquiry.graphs for note in graph.step.notes}
        result.differs |= step.differs or "statistics" in topics
        result.gaps += step.gaps[: max(6 - len(result.gaps), 0)]
        result.notes = list(dict.fromkeys(result.notes + step.notes))[:3]
        if step.output_error is not None:
            result.largest_error = max(result.largest_error or 0.0, step.output_error)
        had_cause = bool(self._found)
        causes = sorted(step.causes, key=lambda lead: lead.calls[1])
        explained = [(_explain(inquiry, lead), lead) for lead in causes[:_MAX_EXPLAINED]]
        for found, lead in sorted(explained, key=lambda each: each[0].order()):
            culprit = found.culprit
            # After a first cause, only exact evidence is independent of it for certain.
            if had_cause and not (lead.cause == Cause.SETTING or culprit.phase == "input"):
                continue
            key = (
                culprit.kind
                if culprit.phase == "parameter" or culprit.kind == Cause.ACCUMULATION
                else (culprit.file, culprit.line, found.arrived)
            )
            first, first_lead = self._found.setdefault(key, (found, lead))
            if (first.culprit.step, first.culprit.phase) == (culprit.step, culprit.phase):
                modules = self._modules_with.setdefault(key, set())
                modules.add((culprit.model, culprit.module))
                first.culprit = replace(first.culprit, repeats=len(modules) - 1)
            if first is not found and first_lead:
                first_lead.followers += lead.followers

    def _note_transfers(self, inquiry: Inquiry) -> None:
        result, suspect = self._result, inquiry.graphs[1]
        for transfer in suspect.step.transfers:
            for value in transfer.sent:
                known = inquiry.suspect.known[value]
                if known is None or not (known.actual or known.leads):
                    continue
                if transfer.pattern in ("send", "broadcast"):
                    to = transfer.peer if transfer.pattern == "send" else NONE
                    result.sent.setdefault(to, set()).add(suspect.hashes[value])
                if not known.leads:
                    error = float("inf") if known.tipped else known.actual
                    result.sent_error = max(result.sent_error, error)
                elif not (result.handed or known.leads[0].confirmed):
                    result.handed.append(_explain(inquiry, known.leads[0]))

    def _note_exception(self, suspect: Graph, reference: Step) -> None:
        operators = suspect.by_kind[Kind.OPERATOR]
        failed = [i for i in operators[-8:] if suspect.calls[i].flags & FAILED]
        if failed and suspect.step.end is None and reference.end is not None:
            text = next((n.text for n in suspect.step.notes if n.call == failed[-1]), "an error")
            reason = f"raised {text.splitlines()[0]}"
            culprit = make_culprit(suspect, failed[-1], Cause.RAISED, reason)
            arrived = bool(suspect.roles[failed[-1]].signature.traits & COLLECTIVE)
            self._found["raised"] = Found(culprit, culprit.call, arrived=arrived), None


def _explain(inquiry: Inquiry, lead: Suspicion) -> Found:
    culprit, suspect = Explainer(inquiry, lead).culprit(), inquiry.graphs[1]
    value = lead.values[1]
    found = Found(culprit, lead.calls[1] if lead.site == Site.ROUTE else culprit.call)
    found.agreeing_before, found.followers = lead.agreeing_before, lead.followers
    if value != NONE:
        found.digest, maker = suspect.hashes[value], suspect.producers[inquiry.suspect.base[value]]
        is_transfer = maker != NONE and suspect.roles[maker].signature.traits & COLLECTIVE
        is_paired = maker != NONE and inquiry.alignment.suspect.partner[maker] != NONE
        found.arrived = bool(is_transfer and is_paired and culprit.kind == Cause.UNRECORDED)
    return found


@dataclass
class RankJob:
    reference: Process
    suspect: Process
    mapping: ModuleMapping | None = None
    noise: Sequence[Process] = ()
    remote: Remote | None = None

    def comparison(self, tables: Sequence[AddRow] = (), keep: Keep | None = None) -> RankComparison:
        headers = self.reference.header, self.suspect.header
        return RankComparison(headers, self.mapping, tables, self.remote, keep)


@dataclass
class RankSummary:
    result: RankResult
    statuses: tuple[Status, Status]
    module_paths: tuple[set[str], set[str]]  # only where there is a mapping to check
    parts: list[Part]


@collection_paused()
def compare_rank(
    job: RankJob,
    tables: Sequence[AddRow] = (),
    progress: Callable[[int, int], None] | None = None,
    keep: Keep | None = None,
) -> RankSummary:
    left, right = job.reference.unread(), job.suspect.unread()
    comparison = job.comparison(tables, keep)
    noise = _Noise(job)
    shared = set(left.step_numbers) & set(right.step_numbers)
    notes: dict[str, None] = {}
    parts = []
    for done, number in enumerate(right.step_numbers, 1):
        if shared and number not in shared and right.header.world_size == 1:
            continue
        suspect = right.step(number)
        parts += [] if suspect.is_dump else parts_of(suspect)
        if number in shared and not comparison.result.unrelated:
            steps = left.step(number), suspect
            texts = (n.text for step in steps for n in step.notes if n.topic in _NOTED)
            notes.update(dict.fromkeys(texts))
            comparison.add(*steps, noise.calibration(steps[0]))
        if progress:
            progress(done, len(right.step_numbers))
    result = comparison.result
    result.notes[:0] = [*notes, *noise.warnings()]
    theirs, ours = ({m.path for m in p.tables.modules if job.mapping} for p in (left, right))
    return RankSummary(result, (left.status, right.status), (theirs, ours), parts)


def rank_inquiries(job: RankJob) -> Iterator[Inquiry]:
    """The same comparison again, step by step, for those who want to see each call."""
    left, right, kept = job.reference.unread(), job.suspect.unread(), list[Inquiry]()
    comparison, noise = job.comparison(keep=kept.append), _Noise(job)
    for number in sorted(set(left.step_numbers) & set(right.step_numbers)):
        with collection_paused():
            reference = left.step(number)
            comparison.add(reference, right.step(number), noise.calibration(reference))
        if not kept:
            return
        yield kept.pop()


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

    def calibration(self, reference: Step) -> Callable[[Inquiry], None] | None:
        profile = NoiseProfile()
        for path, process, comparison in self._runs:
            if reference.number in process.step_numbers:
                comparison.add(reference, process.step(reference.number), profile.learn_from)
            if comparison.result.unrelated:
                raise TrainprobeError(
                    f"the noise run {path} is of another model. Record it like the suspect."
                )
        return profile.apply_to if self._runs else None

    def warnings(self) -> Iterator[str]:
        for path, process, comparison in self._runs:
            if process.problem:
                yield f"the noise run {path} is incomplete: {process.problem}"
            for found in comparison.result.found[:1]:
                where = found.culprit.module or "the root"
                yield f"the noise run {path} is not healthy: in {where}, {found.culprit.reason}"
            if not comparison.result.compared_values:
                yield f"the noise run {path} has no values in common, and was not used"


def _are_unrelated(graphs: tuple[Graph, Graph], alignment: Alignment) -> bool:
    """Judged by the weights: few have a counterpart of their size, and the totals differ."""
    sizes = [
        {call: graph.elements[graph.calls[call].inputs[0]].size for call in weights_of(graph)}
        for graph in graphs
    ]
    if not all(sizes) or sum(sizes[0].values()) == sum(sizes[1].values()):
        return False
    partner = alignment.suspect.partner
    matched = sum(sizes[0].get(partner[call]) == size for call, size in sizes[1].items())
    return 4 * matched <= min(map(len, sizes))
