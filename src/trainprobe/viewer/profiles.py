"""A profile, with each rank's memory and the merged trace."""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np

from trainprobe.analysis.profile.job import Job
from trainprobe.analysis.profile.ranks import BOUNDS, RankProfile
from trainprobe.api.profiling import Output, profile_job
from trainprobe.report import profile, profile_costs
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import UNKNOWN, Table
from trainprobe.viewer.subject import Data, summary_of
from trainprobe.workers.executor import Executor

FILE_TRACE_BYTES = 60_000_000  # some 6 MB when gzipped


class Profile:
    """A subject. The capture is the last of `paths`. `trace` says what its trace may hold."""

    def __init__(
        self, paths: list[Path], job: Job, data: Data, executor: Executor, trace: Output
    ) -> None:
        self._path, self._job, self._data = paths[-1], job, data
        self._executor, self._output = executor, replace(trace, is_trace_alone=True)
        self._timelines = {rank: own for rank, own in job.memory_timelines().items() if own}
        summary = summary_of(profile.headlines(data), profile.exit_code(data))
        if summary["tone"] == "good" and data.get("against", {}).get("threshold_percent") is None:
            summary["tone"] = "plain"  # nothing was judged
        if "against" not in data:  # the parts of a step are too long for a title
            summary["title"], _, parts = summary["title"].partition(": ")
            summary["lines"][:0] = [f"  {parts}"] * bool(parts)
        self.index: Data = {"view": "profile", "paths": list(map(str, paths)), "summary": summary}

    def answer(self, kind: str, numbers: tuple[int, ...]) -> Data | bytes:
        if kind == "memory":
            return _memory(self._timelines[numbers[0]])
        if kind == "trace":
            return self._trace()
        if kind != "profile":
            raise LookupError(kind)
        data = self._data
        return data | {
            "stepParts": [_step_parts(rank) for rank in self._job.ranks],
            "accountParts": profile_costs.account_parts(data),
            "kernelTotals": {key: profile.kernel_total(data, key) for key in data["kernels"]},
            "notes": {
                "findings": list(profile_costs.findings_note(data)),
                "account": list(profile_costs.account_note(data)),
                "roofline": list(profile_costs.roofline_note(data)),
            },
            "withMemory": list(self._timelines),
            "traceBytes": self._output.trace_bytes,
        }

    def keys(self) -> Iterator[str]:
        yield "profile"
        yield from (f"memory/{rank}" for rank in self._timelines)
        yield "trace"

    def _trace(self) -> bytes:
        packed = BytesIO()
        with tempfile.TemporaryDirectory(prefix="trainprobe-") as folder:
            output = replace(self._output, folder=Path(folder))
            profile_job(self._path, self._executor, output, with_timelines=False)
            if not (path := Path(folder, "trace.json")).is_file():
                raise TrainprobeError("The capture has no events for a trace.")
            with path.open("rb") as file, gzip.GzipFile(None, "wb", 3, packed, mtime=0) as out:
                shutil.copyfileobj(file, out)
        return packed.getvalue()


def _step_parts(rank: RankProfile) -> dict[int, Data]:
    """Of the steps that make up its mean step, in the same form."""
    found = {}
    for step in rank.counted():
        if step.step is not None:
            parts = {name: getattr(step, name) for name in BOUNDS}
            found[step.step] = {"time_us": sum(parts.values()) or step.host_us or 0.0, **parts}
    return found


def _memory(timelines: list[tuple[str, Table]]) -> Data:
    """A profiler's cycles each have a timeline of every component."""
    start, components = min(int(points["time"][0]) for _, points in timelines), {}
    for name in dict.fromkeys(name for name, _ in timelines):
        points = np.sort(np.concatenate([p for n, p in timelines if n == name]), order="time")
        components[name] = {"us": ((points["time"] - start) / 1000).tolist()} | {
            key: [None if size == UNKNOWN else size for size in points[key].tolist()]
            for key in ("allocated", "reserved")
        }
    return {"components": components}
