"""Checks the operators of one run: by its stored evidence, and by replaying the other calls."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from trainprobe.analysis.compare.rows import Row
from trainprobe.operators.entry import EXACT, GENERAL, NARROW_SUM, THRESHOLD, ULP, WIDE_SUM
from trainprobe.replay import ledger
from trainprobe.replay.examination import OWN_REFERENCE
from trainprobe.replay.jobs import Job, Reply, Settings
from trainprobe.replay.survey import Entry, Survey, likeness
from trainprobe.replay.tally import REAL, Tally
from trainprobe.replay.workers import replay_all
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.findings import Outcome
from trainprobe.schema.records import Check
from trainprobe.schema.run import Run

SECOND_DEVICE = "second device"
_RATIO = 2.0  # two healthy kernels' errors, each an average over many elements
_BY_RATIO = (ULP, THRESHOLD, WIDE_SUM, NARROW_SUM, GENERAL)


@dataclass
class Options:
    settings: Settings
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    workers: int = 1
    timeout: float = 600.0
    resume: bool = False
    baseline: Path | None = None
    progress: Callable[[int, int], None] | None = None
    tables: list[Callable[[Row], None]] = field(default_factory=list)


def check_run(run: Run, options: Options) -> Outcome:
    settings = options.settings
    survey, tally = Survey(run, options.include, options.exclude), Tally(run, options.tables)
    baseline = _read_baseline(run, options)
    merged: dict[Hashable, Entry] = {}
    for entry, step in survey.calls():
        stored = entry.stored
        asked = settings.device or settings.perturb or options.baseline
        again = asked or (settings.imports and not entry.stock)
        if stored and _stands(stored, bool(again)):
            tally.add(entry, Reply(entry.job, stored, REAL, entry.device))
            continue
        first = merged.setdefault((likeness(step, entry.job.call), stored and stored.result), entry)
        first.count += first is not entry
    tally.unseen_kernels = survey.unseen_kernels
    tally.has_patterns = any(survey.patterns)
    for patterns, texts in zip(survey.patterns, (tally.gaps, tally.notes), strict=True):
        texts += [f"{patterns.option} {text!r} matched nothing" for text in patterns.unmatched]
    entries = {entry.job: entry for entry in merged.values()}
    for done, reply in enumerate(_replies(run, list(entries), options), 1):
        entry = entries[reply.job]
        elsewhere = settings.device.partition(":")[0] not in ("", entry.device.partition(":")[0])
        if reply.check.result == "unchecked" and entry.stored and not elsewhere:
            if entry.stored.result == "passed":
                tally.not_replayed(entry, reply.check.reason)
            reply = Reply(reply.job, entry.stored, REAL, entry.device)
        elif baseline is not None:
            reply = against_baseline(reply, baseline.get(reply.job), entry.dtype)
        tally.add(entry, reply)
        if options.progress:
            options.progress(done, len(entries))
    return tally.outcome(len(survey.steps))


def _stands(stored: Check, again: bool) -> bool:
    """Another device or a new reference can judge a call that was its own reference."""
    if stored.result == "passed" or stored.reason == OWN_REFERENCE:
        return not again
    return stored.result != "unchecked"


def run_identity(run: Run) -> float:
    return min((process.header.started for process in run.processes.values()), default=0.0)


def _replies(run: Run, jobs: list[Job], options: Options) -> Iterator[Reply]:
    if not jobs:
        return
    settings, folder = options.settings, Path(options.settings.folder)
    way = settings.device, settings.perturb, settings.imports
    heading = ledger.Heading(ledger.VERSION, run_identity(run), *way)
    known: dict[Job, Reply] = {}
    if options.resume and (folder / ledger.FILE).exists():
        theirs, known = ledger.read_ledger(folder)
        if theirs != heading:
            raise TrainprobeError(
                f"{folder} holds a check of another run, or with other options. "
                "Leave out --resume, or give the same --device, --perturb and --import."
            )
    known = {job: reply for job, reply in known.items() if "--timeout" not in reply.check.reason}
    with ledger.open_ledger(folder, heading, list(known.values())) as file:
        yield from (known[job] for job in jobs if job in known)
        rest = [job for job in jobs if job not in known]
        for reply in replay_all(settings, rest, options.workers, options.timeout):
            ledger.append(file, reply)
            yield reply


def _read_baseline(run: Run, options: Options) -> dict[Job, Reply] | None:
    if options.baseline is None:
        return None
    if options.baseline.resolve() == Path(options.settings.folder).resolve():
        raise TrainprobeError(f"{options.baseline} is the baseline. Give another folder with -o.")
    heading, replies = ledger.read_ledger(options.baseline)
    if heading.started != run_identity(run):
        raise TrainprobeError(
            f"{options.baseline} holds a check of another run. Copy {run.path} to the second "
            "device's machine, and check it there with --device and -o."
        )
    return replies


def against_baseline(reply: Reply, theirs: Reply | None, dtype: str) -> Reply:
    """On the same inputs, one device may err twice as much as the other, and no more."""
    check = reply.check
    if check.result not in ("passed", "failed") or check.standard not in _BY_RATIO:
        return reply
    if theirs is None or theirs.check.standard not in (*_BY_RATIO, EXACT):
        return reply
    shared = theirs.check.result == "failed" and not theirs.check.bound
    if check.result == "failed" and not check.bound and not shared:
        return reply  # single elements, which no average shows
    unit = roundoff(dtype)
    bound = _RATIO * max(theirs.check.error, unit / 2, 32 * min(unit, roundoff("float32")))
    failed = check.error > bound
    reason = f"its error is {check.error:.1e}, and {theirs.check.error:.1e} on {theirs.device}"
    result = "failed" if failed else "passed"
    check = replace(
        check, result=result, standard=SECOND_DEVICE, bound=bound, reason=reason * failed
    )
    return replace(reply, check=check)
