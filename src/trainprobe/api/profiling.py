"""Reads the captures of a job, each in a worker, and writes what was asked for."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.peaks import Peak
from trainprobe.analysis.profile.ranks import Process
from trainprobe.analysis.profile.slowdown import slowdown
from trainprobe.analysis.profile.summary import Summary, summarise
from trainprobe.capture.options import Spans
from trainprobe.formats.profiles.reading import read_capture
from trainprobe.formats.profiles.sources import Source, find_sources, kind_of
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.files import make_folder
from trainprobe.workers.executor import Executor, runner_for_files

_PART = "trace.part"


@dataclass(frozen=True)
class Output:
    folder: Path
    trace_bytes: int
    trace_steps: Spans
    trace_ranks: Spans
    is_trace_alone: bool = False


@dataclass(frozen=True)
class _Task:
    source: Source
    number: int
    output: Output | None  # with a folder and a share of the trace for this capture alone
    with_timelines: bool


def _work(task: _Task) -> tuple[Summary, dict[int, str]] | TrainprobeError:
    try:
        capture = read_capture(task.source)
    except TrainprobeError as error:  # the other ranks can still be read
        return error
    summary = summarise(capture, task.with_timelines)
    output, processes = task.output, dict[int, str]()
    if output is not None:
        from trainprobe.report import merged_trace, profile_files

        if not output.is_trace_alone:
            profile_files.write_capture(output.folder, capture, summary.devices)
        if capture.rank is None or capture.rank in output.trace_ranks:
            steps = output.trace_steps.__contains__ if output.trace_steps.spans else None
            processes, dropped = merged_trace.write_part(
                output.folder / _PART, capture, task.number, output.trace_bytes, steps
            )
            if dropped:
                summary.warnings.append(
                    f"its {dropped:,} shortest events were left out of trace.json; see --trace-size"
                )
    return summary, processes


def profile_job(
    path: Path,
    executor: Executor,
    output: Output | None = None,
    progress: Callable[[int, int], None] | None = None,
    with_timelines: bool = True,
) -> Job:
    """`with_timelines` keeps each rank's memory over time, which only the viewer shows."""
    sources, job = find_sources(path), Job()
    written: list[tuple[Path, Process, dict[int, str]]] = []
    failures = []
    with ExitStack() as stack:
        shares = _shares(sources, output, stack) if output else [None] * len(sources)
        tasks = [_Task(source, n, shares[n], with_timelines) for n, source in enumerate(sources)]
        runner = stack.enter_context(
            runner_for_files(executor, len(sources), (s.size for s in sources))
        )
        for task, result in zip(tasks, runner.map(_work, tasks), strict=True):
            if progress:
                progress(task.number + 1, len(tasks))
            if isinstance(result, TrainprobeError):
                failures.append(result)
                continue
            process = job.add(result[0], task.source.worker, task.source.device)
            if task.output is not None:
                written.append((task.output.folder, process, result[1]))
        job.finish()
        if not job.ranks:
            raise failures[0]
        job.is_partial |= bool(failures)
        job.warnings[:0] = [
            f"a capture is left out: {str(error).rstrip('.')}" for error in failures
        ]
        if output is not None:
            ranked = [(folder, process.rank, names) for folder, process, names in written]
            _publish(output, job, ranked, is_alone=len(sources) == 1)
    return job


def profile_data(
    job: Job, baseline: Job | None, threshold: float | None, peak: Peak
) -> dict[str, Any]:
    """What `--json` prints."""
    data = job.to_dict(peak)
    if baseline is not None:
        data["against"] = slowdown(baseline, job, threshold)
        data["warnings"] += [f"in the baseline, {text}" for text in baseline.warnings]
    return data


def output_files(folder: Path) -> list[Path]:
    """All that may be replaced there. Which are written shows only once the captures are read."""
    from trainprobe.report.profile_files import FILE_NAMES

    ranks = (path for path in folder.glob("rank*") if re.fullmatch(r"rank[\d-]+", path.name))
    folders = [folder, *(path for path in ranks if not path.is_symlink())]
    return [folder / "trace.json", *(each / name for each in folders for name in FILE_NAMES)]


def refuse_output_inside(folder: Path, *inputs: Path) -> None:
    for path in inputs:
        # Its own files, or a rank's folder, would be written over.
        has_our_name = kind_of(path.name) or re.fullmatch(r"trace\.json|rank[\d-]+", path.name)
        is_at_risk = has_our_name and folder.resolve() == path.resolve().parent
        if is_at_risk or folder.resolve().is_relative_to(path.resolve()):
            raise TrainprobeError(
                f"--out {folder} would write into the capture {path}. Choose another folder."
            )


def _scratch_in(folder: Path, stack: ExitStack) -> Path:
    try:
        make_folder(folder)
        return Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=folder.absolute()))
        )
    except OSError as error:
        raise TrainprobeError(
            f"cannot write into {folder}: {error.strerror}. Choose another folder."
        ) from None


def _shares(sources: list[Source], output: Output, stack: ExitStack) -> Sequence[Output | None]:
    scratch = _scratch_in(output.folder, stack)
    # Ranks are not known yet, so as many are reckoned with as may be chosen.
    asked = sum(high - low + 1 for low, high in output.trace_ranks.spans)
    repeats = max(Counter(s.rank for s in sources if s.rank is not None).values(), default=1)
    chosen = min(len(sources), asked * repeats or len(sources))
    size = output.trace_bytes // chosen
    return [replace(output, folder=scratch / str(n), trace_bytes=size) for n in range(len(sources))]


def _publish(
    output: Output, job: Job, written: list[tuple[Path, int, dict[int, str]]], is_alone: bool
) -> None:
    from trainprobe.report import merged_trace, profile_files

    parts = [
        (folder / _PART, rank, names)
        for folder, rank, names in written
        if names and rank in output.trace_ranks
    ]
    if parts:
        merged_trace.join_parts(
            output.folder / "trace.json", sorted(parts, key=lambda part: part[1])
        )
    elif output.trace_ranks.spans or output.trace_steps.spans:
        job.warnings.append(
            "no trace.json was written: --trace-ranks and --trace-steps matched nothing"
        )
    if output.is_trace_alone:
        return
    taken: set[str] = set()
    try:
        for folder, rank, _ in written:
            name = f"rank{rank}" + f"-{folder.name}" * (f"rank{rank}" in taken)
            taken.add(name)
            target = make_folder(output.folder, *([] if is_alone else [name]))
            for file in folder.iterdir():
                if file.name != _PART:
                    file.replace(target / file.name)
    except OSError as error:
        raise TrainprobeError(
            f"cannot write into {output.folder}: {error.strerror}. Choose another folder."
        ) from None
    if not is_alone:
        profile_files.write_step_times(output.folder, job.ranks, with_rank=True)
