"""msprobe's `run_ut`, `acc_check` and `run_overflow_check`."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainprobe.analysis.graph.completeness import counted
from trainprobe.compat.config_section import Section, read_section, section_of
from trainprobe.compat.results.items import items_of
from trainprobe.compat.results.opening import one_dump
from trainprobe.compat.results.precheck.calls import ApiCall, Half, Replayed, Way, read_calls
from trainprobe.compat.results.precheck.ledger import RESULT, Ledger
from trainprobe.compat.results.precheck.processes import replay_all
from trainprobe.compat.results.precheck.tally import Tally
from trainprobe.compat.results.reports import Report, free_stamp, write_verdict
from trainprobe.schema.errors import TrainprobeError

_ADVICE = "`trainprobe msprobe op_generate` writes a script that shows it."
_FORM = (
    'Write {"acc_check": {"white_list": ["linear"], "black_list": [], "error_data_path": "./"}}.'
)
_ONLINE_KEYS = ("is_online", "nfs_path", "host", "port", "rank_list", "tls_path")
_KEYS = ("white_list", "black_list", "error_data_path", *_ONLINE_KEYS)


@dataclass
class Precheck:
    dump: Path
    output: Path | None
    devices: tuple[str, ...] = ("0",)
    processes: int = 1  # for each device
    imports: tuple[str, ...] = ()
    timeout: float = 600.0
    config: Path | None = None
    resume: Path | None = None
    once_each: bool = False
    save_errors: bool = False
    progress: Callable[[int, int], None] | None = None

    def replay(self, calls: list[ApiCall], keep: Path | None = None) -> Iterator[Replayed]:
        way, devices = Way(imports=self.imports, keep=keep), self.devices * self.processes
        return replay_all([(call, way) for call in calls], devices[: len(calls)], self.timeout)


def check_calls(request: Precheck) -> Report:
    dump, config = one_dump(request.dump), _read_config(request.config)
    calls, problem = read_calls(dump)
    tally = Tally(_ADVICE)
    tally.gaps += [problem] * bool(problem)
    calls = _chosen(calls, config, request.once_each, tally.notes)
    output = request.resume.parent if request.resume else request.output or Path()
    stamp, keep = free_stamp(output), None
    if request.save_errors:
        keep = (
            config.given_path("error_data_path") if config.get("error_data_path") else output
        ) / f"ut_error_data{stamp}"
    ledger = Ledger(request.resume or output / f"{RESULT}{stamp}.csv")
    finished = ledger.resume() if request.resume else {}
    if strange := finished.keys() - {call.name for call in calls}:
        raise TrainprobeError(
            f"{request.resume} holds {min(strange)}, which is not among the calls to check. "
            "Give the same dump and options as before, or leave out -csv_path."
        )
    for replayed in finished.values():
        tally.add(replayed)
    waiting = [call for call in calls if call.name not in finished]
    for done, replayed in enumerate(request.replay(waiting, keep), 1):
        if done == 1 and not request.resume:
            ledger.start()  # only now, so that a wrong device leaves no files behind
        ledger.add(replayed)
        tally.add(replayed)
        if request.progress:
            request.progress(done, len(waiting))
    verdict = tally.verdict(dump)
    files = [*ledger.files, write_verdict(output, stamp, verdict)]
    return Report([verdict], [*files, keep] if keep and keep.exists() else files)


def _read_config(path: Path | None) -> Section:
    if path is None:
        return section_of({}, _KEYS, "", _FORM)
    whole = read_section(path, (), _FORM)
    tasks = [task for task in ("acc_check", "run_ut") if whole.get(task)]
    if not tasks and not any(map(whole.get, ("task", *_KEYS))):
        raise TrainprobeError(f"{path} has no section acc_check or run_ut. {_FORM}")
    task = str(whole.get("task")).lower()
    section = whole.get(task if task in tasks else tasks[0]) if tasks else None
    config = section_of(section, _KEYS, str(path), _FORM) if section else whole
    if config.flag("is_online", False):
        raise TrainprobeError(
            f"{path}: is_online sends calls to another machine, which is not supported. "
            "Use `trainprobe run --check`, which checks while the training runs."
        )
    return config


def _chosen(calls: list[ApiCall], config: Section, once: bool, notes: list[str]) -> list[ApiCall]:
    white, black = ({x.casefold() for x in config.texts(k)} for k in ("white_list", "black_list"))
    chosen: dict[Hashable, ApiCall] = {}
    seen, repeats = set(), 0
    for call in calls:
        names = {call.api.casefold(), call.api.partition(".")[2].casefold()}
        seen |= names
        if (names & white or not white) and not names & black:
            repeats += chosen.setdefault(call.likeness() if once else call.name, call) is not call
    if not chosen:
        raise TrainprobeError(
            f"{config.source}: white_list and black_list leave no call of {calls[0].dump}. "
            f"List bare names, such as {calls[0].api.partition('.')[2]}."
        )
    if idle := sorted((white | black) - seen):
        notes.append(f"{config.source}: the dump has no call of {', '.join(idle)}")
    if repeats:
        notes.append(f"-f left out {counted(repeats, 'call')} with the shapes of an earlier one")
    return list(chosen.values())


def check_overflows(request: Precheck) -> Report:
    """Says of each call that gave NaN or Inf whether its inputs, its dtype or the device is why."""
    dump = one_dump(request.dump)
    calls, problem = read_calls(dump)
    calls = [call for call in calls if any(_overflows(call, x) for x in call.directions)]
    if not calls:
        lines = [f"No call of an API in {dump} gave NaN or Inf, so none was run again."]
        return Report(lines=lines, notes=[problem] * bool(problem))
    tally, report = Tally(_ADVICE), Report()
    tally.gaps += [problem] * bool(problem)
    stamp = free_stamp(request.output or Path())
    ledger = Ledger(request.output / f"{RESULT}{stamp}.csv") if request.output else None
    results = request.replay(calls)
    for call, replayed in zip(calls, results, strict=True):
        if ledger:
            if call is calls[0]:
                ledger.start()
            ledger.add(replayed)
        tally.add(replayed)
        for direction in (x for x in call.directions if _overflows(call, x)):
            why = _explained(replayed.halves[direction], replayed.device)
            report.lines.append(f"{call.name}.{direction}: {why}.")
    report.verdicts.append(tally.verdict(dump))
    if ledger and request.output:
        report.files = [*ledger.files, write_verdict(request.output, stamp, report.verdicts[0])]
    return report


def _overflows(call: ApiCall, direction: str) -> bool:
    items = items_of(call.name, getattr(call, direction))
    extremes = (x for item in items if item.is_output for x in item.statistics[:2])
    return any(isinstance(x, float) and not math.isfinite(x) for x in extremes)


def _explained(half: Half, device: str) -> str:
    if not half.outputs:
        return f"SKIP, {half.check.reason}"
    if (bad := next((each for each in half.outputs if not each.is_finite), None)) is None:
        return f"on {device} it gives no NaN or Inf now"
    if not bad.metrics:
        return f"it overflows on {device} again, and there is no result from the CPU to hold it to"
    if not bad.bench_is_finite:
        return f"its inputs cause it: the CPU gives NaN or Inf in {bad.bench_dtype} too"
    if half.check.result == "failed":
        return f"the overflow on {device} is a fault: the CPU's result is finite"
    return f"{bad.dtype} overflows: in {bad.bench_dtype} the result reaches {bad.bench_peak:.3g}"
