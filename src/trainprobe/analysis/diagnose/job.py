"""Applies the rules to each rank, adds what `nan` and `ranks` find, and ranks it all."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache, partial

from msgspec.structs import replace

from trainprobe.analysis.diagnose import rules as _registered  # noqa: F401
from trainprobe.analysis.diagnose.rule import JOB_RULES, STEP_RULES, Harm, Rule
from trainprobe.analysis.diagnose.rules.ranks import RankStep, summary_of
from trainprobe.analysis.diagnose.tally import Tally
from trainprobe.analysis.diagnose.training_step import TrainingStep
from trainprobe.analysis.graph.completeness import counted, gaps_of, is_filtered, notes_on
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.garbage import collection_paused
from trainprobe.analysis.graph.reads import has_every_operator
from trainprobe.analysis.nonfinite.ranks import Progress, find_in_run
from trainprobe.analysis.nonfinite.search import Trail
from trainprobe.analysis.ranks.consistency import check_ranks
from trainprobe.analysis.ranks.sets import mask_of, named
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Coverage, Culprit, Outcome
from trainprobe.schema.records import OTHER_THREAD
from trainprobe.schema.run import Process, Run
from trainprobe.schema.source_lines import location
from trainprobe.workers.executor import Executor, runner_for_runs

NAN, RANKS = "nan", "ranks"  # the commands whose findings are included
RULES = STEP_RULES | JOB_RULES
NAMES = (*RULES, NAN, RANKS)
_KEPT_STEPS = 3  # before the one that is looked at
_MOST_LINES = 3  # beside a finding's own
_ALL_OPERATORS = "Record it with `trainprobe run`, without filters and at the default depth"


@dataclass
class _Rank:
    number: int
    tally: Tally = field(default_factory=Tally)
    coverage: Coverage = field(default_factory=Coverage)
    summaries: dict[int, RankStep] = field(default_factory=dict)
    longest: int = 0  # run of consecutive steps with an update
    unseen: dict[str, None] = field(default_factory=dict)


def parse_ignored(given: str | Iterable[str]) -> frozenset[str]:
    items = [given] if isinstance(given, str) else list(given)
    names = {
        part.strip().lower().replace("_", "-") for item in items for part in str(item).split(",")
    }
    if unknown := sorted(names - {*NAMES, ""}):
        raise TrainprobeError(f"there is no rule {unknown[0]!r}. The rules are {', '.join(NAMES)}.")
    return frozenset(names - {""})


def _apply(names: list[str], is_one_of_many: bool, process: Process) -> _Rank:
    process, catalogue = process.unread(), Catalogue()
    rank, window, streak = _Rank(process.header.rank), list[TrainingStep](), 0
    for number in process.step_numbers:
        with collection_paused():
            graph = Graph(process.step(number), catalogue)
            rank.coverage.steps += 1
            rank.coverage.calls += len(graph.counted_calls)
            rank.unseen |= dict.fromkeys(_unseen_in(graph))
            if graph.step.end is None or not has_every_operator(graph):
                continue
            if window and window[-1].graph.step.number != number - 1:
                window, streak = [], 0
            step = TrainingStep(graph, window[-1] if window else None)
            window = [*window[-_KEPT_STEPS:], step]
            window[0].previous = None
            streak += step.trains
            rank.longest = max(rank.longest, streak)
            rank.coverage.compared += len(graph.counted_calls)
            for rule in map(STEP_RULES.__getitem__, names):
                if rank.tally.add(rule, list(rule.check(step)), number, lambda: graph):  # noqa: B023
                    if step.trains:
                        rank.tally.note_applied(rule)
            if is_one_of_many and step.trains:
                rank.summaries[number] = summary_of(step)
    return rank


def _unseen_in(graph: Graph) -> list[str]:
    found = [OTHER_THREAD] * any(note.text == OTHER_THREAD for note in graph.step.notes)
    if graph.is_compiled:
        found.append(
            "the operators inside compiled code were not seen. Record with TORCH_COMPILE_DISABLE=1"
        )
    return found


def has_whole_steps(run: Run) -> bool:
    """Whether it holds every operator, as the rules need."""
    options = next((each.header.options for each in run.processes.values()), {})
    has_operators = options.get("depth", "operators") == "operators"
    return has_operators and not (run.is_dump or is_filtered(run))


def diagnose_run(
    run: Run,
    ignored: Collection[str],
    executor: Executor,
    progress: Progress | None = None,
    trails: list[Trail] | None = None,
) -> Outcome:
    """`trails` receives those of `find_in_run`."""
    is_whole = has_whole_steps(run)
    chosen = [name for name in STEP_RULES if name not in ignored and is_whole]
    ranks, is_job = [], len(run.processes) > 1
    with runner_for_runs(executor, run) as runner:
        processes = [each.unread() for each in run.processes.values()]
        for each in runner.map(partial(_apply, chosen, is_job and is_whole), processes):
            ranks.append(each)
            if progress:
                progress(len(ranks), len(processes))
    tallies = [*(each.tally for each in ranks), _across(run, ranks, ignored)]
    found = [
        (RULES[x.kind].harm, x) for x in _merged(x for t in tallies for x in t.culprits(False))
    ]
    others = {NAN: lambda: find_in_run(run, None, executor, trails)}
    others |= {RANKS: lambda: check_ranks(run, executor)} if is_job else {}
    outcomes = [check() for name, check in others.items() if name not in ignored]
    for outcome in outcomes:
        harm = Harm.NONFINITE if outcome.question == NAN else Harm.LEARNS_NOTHING
        found += [(harm, each) for each in (outcome.culprit, *outcome.further) if each]
    culprits = [each for _, each in sorted(found, key=_precedence)]
    coverage, longest = Coverage(), min((each.longest for each in ranks), default=0)
    for each in ranks:
        coverage.add(each.coverage)
    gaps = gaps_of(run, "the run") + [text for each in ranks for text in each.unseen]
    gaps = gaps or _gaps(is_whole, longest)
    gaps += [text for each in outcomes for text in each.gaps]
    notes = [_as_note(x) for x in _merged(x for t in tallies for x in t.culprits(True))]
    notes += [*notes_on(run), *(text for each in outcomes for text in each.notes)]
    unapplied = _unapplied(run, ranks, ignored, longest if is_whole else 0)
    return Outcome(
        status="faulty" if culprits else "inconclusive" if gaps else "clean",
        question="diagnose",
        culprit=next(iter(culprits), None),
        further=tuple(culprits[1:]),
        gaps=tuple(dict.fromkeys(gaps)),
        notes=tuple(dict.fromkeys(notes)),
        coverage=coverage,
        applied=tuple(
            x
            for x in NAMES
            if x not in unapplied and (run.world_size > 1 or x in STEP_RULES or x == NAN)
        ),
        unapplied=unapplied,
    )


def _across(run: Run, ranks: list[_Rank], ignored: Collection[str]) -> Tally:
    tally = Tally()
    graph_of: Callable[[int, int], Graph] = cache(lambda *at: Graph(run.step(*at), Catalogue()))
    for number in sorted({step for each in ranks for step in each.summaries}):
        summaries = {x.number: x.summaries[number] for x in ranks if number in x.summaries}
        for rule in (each for each in JOB_RULES.values() if each.name not in ignored):
            for rank, result in rule.check(summaries):
                tally.add(rule, [result], number, partial(graph_of, rank, number))
    return tally


def _precedence(found: tuple[Harm, Culprit]) -> tuple[int, int, int, int]:
    harm, culprit = found
    order = NAMES.index(culprit.kind) if culprit.kind in RULES else len(NAMES)
    return harm, order, culprit.step, culprit.call


def _merged(culprits: Iterable[Culprit]) -> list[Culprit]:
    """One for each rule, however many lines, modules and ranks it is found in."""
    groups: dict[str, list[Culprit]] = {}
    for each in sorted(culprits, key=lambda each: (each.step, each.rank, each.call)):
        groups.setdefault(each.kind, []).append(each)
    found = []
    for first, *others in groups.values():
        own = location(first.file, first.line)
        lines = {location(each.file, each.line): each for each in reversed(others)}
        elsewhere = [
            f"also at {line}: {x.reason}" for line, x in reversed(lines.items()) if line != own
        ]
        ranks = mask_of(each.rank for each in others if each.rank != first.rank)
        details = (
            *first.details,
            *elsewhere[:_MOST_LINES],
            *[f"the same on {named(ranks)}"] * bool(ranks),
        )
        modules = {
            each.module for each in others if (each.file, each.line) == (first.file, first.line)
        }
        found.append(replace(first, details=details, repeats=len(modules - {first.module})))
    return found


def _as_note(culprit: Culprit) -> str:
    where = "   ".join(filter(None, (culprit.module, location(culprit.file, culprit.line))))
    return f"this may be meant ({culprit.kind}): {where}   {culprit.op}: {culprit.reason}"


def _gaps(is_whole: bool, updates: int) -> list[str]:
    if not is_whole:
        return [f"the rules need every operator of a step. {_ALL_OPERATORS}"]
    if not updates:
        return ["no step updates a weight. Record three steps, and check that the optimizer steps"]
    if updates == 1:
        return [
            "no two steps in a row update the weights. Record three, and without an optimizer, end "
            "each with the recorder's step()"
        ]
    return []


def _unapplied(
    run: Run, ranks: list[_Rank], ignored: Collection[str], updates: int
) -> dict[str, str]:
    def reason(rule: Rule) -> str:
        if rule.steps > updates:
            return f"it needs {counted(max(rule.steps, 1), 'whole step')} of training in a row"
        reasons = [each.tally.unapplied().get(rule.name, "") for each in ranks]
        return reasons[0] if all(reasons) else ""

    found = {name: reason(rule) for name, rule in STEP_RULES.items()}
    if run.world_size > 1:
        found |= {name: reason(rule) for name, rule in JOB_RULES.items()}
        if len(run.processes) < 2:
            found |= dict.fromkeys([*JOB_RULES, RANKS], "only one rank was recorded")
    found |= dict.fromkeys(sorted(ignored), "switched off")
    return {name: why for name, why in found.items() if why}
