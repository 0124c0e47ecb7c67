"""Compares two whole runs: every rank, every step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from trainprobe.analysis.alignment import Alignment
from trainprobe.analysis.completeness import gaps_between, notes_on
from trainprobe.analysis.culprits import make_culprit
from trainprobe.analysis.differences import History, Site, Suspicion
from trainprobe.analysis.explanation import Explainer
from trainprobe.analysis.graph import Catalogue, Graph, collection_paused
from trainprobe.analysis.inquiry import Inquiry
from trainprobe.analysis.module_pairs import ModulePairs
from trainprobe.analysis.noise import NoiseProfile
from trainprobe.analysis.rows import Row, comparison_rows
from trainprobe.analysis.step_comparison import StepResult, compare_step
from trainprobe.analysis.structure import weights_of
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Cause, Coverage, Culprit, Outcome
from trainprobe.schema.records import FAILED, NONE, Kind
from trainprobe.schema.run import Process, Run, Step

_MAX_EXPLAINED = 40  # causes in one step; one wrong setting repeats in every layer
_MAX_FURTHER = 5

Progress = Callable[[int, int], None]


@dataclass
class Options:
    mapping: ModuleMapping | None = None
    noise: list[Run] = field(default_factory=list)
    progress: Progress | None = None
    tables: list[Callable[[Row], None]] = field(default_factory=list)


@dataclass
class Found:
    culprit: Culprit
    lead: Suspicion | None = None


class RankComparison:
    """Fed one step at a time, so that memory does not grow with the length of the runs."""

    def __init__(self, options: Options, coverage: Coverage) -> None:
        self._options, self._coverage = options, coverage
        self._catalogues = Catalogue(), Catalogue()
        self._history = History()
        self._modules: tuple[tuple[int, int], dict[int, int]] | None = None
        self._agreeing = 0
        self.found: dict[object, Found] = {}
        self.gaps: list[str] = []
        self.notes: list[str] = []
        self.differs = self.unrelated = self.compared_values = False
        self.largest_error: float | None = None

    def add(
        self, reference: Step, suspect: Step, prepare: Callable[[Inquiry], None] | None = None
    ) -> None:
        graphs = Graph(reference, self._catalogues[0]), Graph(suspect, self._catalogues[1])
        self._coverage.steps += 1
        computing = sum(r.kind == Kind.OPERATOR and not r.is_copy for r in graphs[1].roles)
        self._coverage.calls += computing or sum(r.kind == Kind.EXIT for r in graphs[1].roles)
        self._history.unseen_steps = suspect.number != self._history.last_step + 1
        if self._history.unseen_steps:
            self._history.values, self._history.fingerprints = ([], []), ([], [])
        alignment = Alignment(*graphs, self._module_pairs(graphs))
        if self._history.last_step < 0 and _are_unrelated(graphs, alignment):
            self.unrelated = True
            return
        inquiry = Inquiry(graphs, alignment, self._history, self._coverage)
        inquiry.agreeing = self._agreeing
        inquiry.needs_bounds |= bool(self._options.tables)
        if prepare is not None:
            prepare(inquiry)
        result = compare_step(inquiry)
        for row in comparison_rows(inquiry) if self._options.tables else ():
            for add_row in self._options.tables:
                add_row(row)
        if not computing:
            partner = alignment.suspect.partner
            exits = (i for i, role in enumerate(graphs[1].roles) if role.kind == Kind.EXIT)
            self._coverage.compared += sum(partner[i] != NONE for i in exits)
        self._agreeing = inquiry.agreeing
        self.compared_values |= any(inquiry.suspect.compared)
        self._keep(inquiry, result)
        self._note_exception(graphs[1], reference)

    def _module_pairs(self, graphs: tuple[Graph, Graph]) -> dict[int, int]:
        # A model's weights are first listed in the step in which it is first called.
        sizes = len(weights_of(graphs[0])), len(weights_of(graphs[1]))
        if self._modules is None or self._modules[0] != sizes:
            pairs = ModulePairs(*graphs, self._options.mapping).to_reference
            self._modules = sizes, {k: v for k, v in pairs.items() if k != NONE}
        return self._modules[1]

    def _keep(self, inquiry: Inquiry, result: StepResult) -> None:
        self.differs |= result.differs
        self.gaps += result.gaps[: max(6 - len(self.gaps), 0)]
        self.notes += result.notes[: max(3 - len(self.notes), 0)]
        if result.output_error is not None:
            self.largest_error = max(self.largest_error or 0.0, result.output_error)
        had_cause = bool(self.found)
        causes = sorted(result.causes, key=lambda lead: lead.calls[1])
        culprits = [
            Found(Explainer(inquiry, lead).culprit(), lead) for lead in causes[:_MAX_EXPLAINED]
        ]
        for found in sorted(culprits, key=_order):
            culprit = found.culprit
            # After a first cause, only exact evidence is independent of it for certain.
            is_exact = found.lead and found.lead.cause == Cause.SETTING
            if had_cause and not (is_exact or culprit.phase == "input"):
                continue
            key = culprit.kind if culprit.phase == "parameter" else (culprit.file, culprit.line)
            first = self.found.setdefault(key, found)
            if (first.culprit.step, first.culprit.phase) == (culprit.step, culprit.phase):
                if first is not found and first.culprit.module != culprit.module:
                    first.culprit = replace(first.culprit, repeats=first.culprit.repeats + 1)
            if first is not found and first.lead and found.lead:
                first.lead.followers += found.lead.followers

    def _note_exception(self, suspect: Graph, reference: Step) -> None:
        operators = [i for i, role in enumerate(suspect.roles) if role.kind == Kind.OPERATOR]
        failed = [i for i in operators[-8:] if suspect.calls[i].flags & FAILED]
        if failed and suspect.step.end is None and reference.end is not None:
            text = next((n.text for n in suspect.step.notes if n.call == failed[-1]), "an error")
            reason = f"raised {text.splitlines()[0]}"
            self.found["raised"] = Found(make_culprit(suspect, failed[-1], Cause.RAISED, reason))


@collection_paused()
def compare_runs(reference: Run, suspect: Run, options: Options) -> Outcome:
    coverage, ranks = Coverage(), []
    shared = sorted(reference.processes.keys() & suspect.processes.keys())
    pairs = [(reference.processes[rank], suspect.processes[rank]) for rank in shared]
    if options.mapping and pairs:
        paths = [{m.path for pair in pairs for m in pair[side].tables.modules} for side in (0, 1)]
        options.mapping.check(*paths)
    total = sum(len(_shared_steps(*pair)) for pair in pairs)
    notes = dict.fromkeys(notes_on(reference, suspect))
    for left, right in pairs:
        rank, noise = RankComparison(options, coverage), _Noise(options, left.header.rank)
        ranks.append(rank)
        for number in _shared_steps(left, right):
            steps = left.step(number), right.step(number)
            texts = (
                n.text for step in steps for n in step.notes if n.topic in ("unseen", "changed")
            )
            notes.update(dict.fromkeys(texts))
            rank.add(*steps, noise.calibration(steps[0]))
            if options.progress:
                options.progress(coverage.steps, total)
            if rank.unrelated:
                break
        notes.update(dict.fromkeys(noise.warnings()))
    gaps = gaps_between(reference, suspect)
    if not gaps and not coverage.calls and not any(rank.compared_values for rank in ranks):
        gaps.append("the runs hold no calls to compare")
    return conclude(ranks, coverage, gaps, list(notes))


class _Noise:
    """Compares each healthy run with the reference, a step ahead of the suspect."""

    def __init__(self, options: Options, rank: int) -> None:
        self._runs = []
        for run in options.noise:
            if rank not in run.processes:
                raise TrainprobeError(
                    f"the noise run {run.path} has no rank {rank}. Record it like the suspect."
                )
            comparison = RankComparison(Options(options.mapping), Coverage())
            self._runs.append((run, run.processes[rank], comparison))

    def calibration(self, reference: Step) -> Callable[[Inquiry], None] | None:
        profile = NoiseProfile()
        for run, process, comparison in self._runs:
            if reference.number in process.step_numbers:
                comparison.add(reference, process.step(reference.number), profile.learn_from)
            if comparison.unrelated:
                raise TrainprobeError(
                    f"the noise run {run.path} is of another model. Record it like the suspect."
                )
        return profile.apply_to if self._runs else None

    def warnings(self) -> Iterator[str]:
        for run, _, comparison in self._runs:
            for found in list(comparison.found.values())[:1]:
                where = found.culprit.module or "the root"
                yield f"the noise run {run.path} is not healthy: in {where}, {found.culprit.reason}"
            if not comparison.compared_values:
                yield f"the noise run {run.path} has no values in common, and was not used"


def conclude(
    ranks: list[RankComparison], coverage: Coverage, gaps: list[str], notes: list[str]
) -> Outcome:
    found = sorted((each for rank in ranks for each in rank.found.values()), key=_order)
    if any(rank.unrelated for rank in ranks):
        found, gaps = [], ["these are runs of unrelated models: hardly any weights match", *gaps]
    gaps = list(dict.fromkeys([*gaps, *(gap for rank in ranks for gap in rank.gaps)]))
    notes = list(dict.fromkeys([*notes, *(note for rank in ranks for note in rank.notes)]))
    if found:
        status = "diverged"
        if lead := found[0].lead:
            coverage.agree_before, coverage.follow = lead.agreeing_before, lead.followers
    elif gaps:
        status = "inconclusive"
    else:
        status = "rounding" if any(rank.differs for rank in ranks) else "identical"
    places = {(f.culprit.file, f.culprit.line, f.culprit.kind): f for f in reversed(found)}
    culprits = [each.culprit for each in sorted(places.values(), key=_order)]
    errors = [rank.largest_error for rank in ranks if rank.largest_error is not None]
    return Outcome(
        status=status,
        culprit=culprits[0] if culprits else None,
        further=tuple(culprits[1 : 1 + _MAX_FURTHER]),
        gaps=tuple(gaps[:8]),
        notes=tuple(notes[:8]),
        coverage=coverage,
        largest_error=max(errors, default=None),
    )


def _order(found: Found) -> tuple[int, bool, int, int]:
    culprit = found.culprit
    # By where it first showed: a mask that is made early in another form may be harmless.
    shown = found.lead.calls[1] if found.lead and found.lead.site == Site.ROUTE else culprit.call
    return culprit.step, culprit.phase != "parameter", shown, culprit.rank


def _shared_steps(left: Process, right: Process) -> list[int]:
    return sorted(set(left.step_numbers) & set(right.step_numbers))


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
