"""Adds up the checks of a dump's calls into one verdict."""

from pathlib import Path

from msgspec.structs import replace

from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.compat.results.precheck.calls import Half, Replayed
from trainprobe.formats.runs import open_run
from trainprobe.replay.counts import MOST_CULPRITS, CheckCounts
from trainprobe.report.verdict import Verdict
from trainprobe.schema.findings import Cause, Culprit


class Tally:
    """Forward and backward count as a call each."""

    def __init__(self, advice: str) -> None:
        self._advice, self._counts = advice, CheckCounts()
        self._counts.coverage.steps = 1
        self._failures: dict[str, tuple[Replayed, str]] = {}  # each API's first
        self._devices: set[str] = set()
        self.gaps: list[str] = []
        self.notes: list[str] = []

    def add(self, replayed: Replayed) -> None:
        api = replayed.call.rpartition(".")[0] or replayed.call
        for direction, half in replayed.halves.items():
            self._counts.add(api, half.check, replayed.is_generated)
            if half.check.result in ("passed", "failed"):
                self._devices.add(replayed.device)
            if half.check.result == "failed":
                self._failures.setdefault(api, (replayed, direction))

    def verdict(self, dump: Path | None) -> Verdict:
        """With the dump, a culprit gets its module and line."""
        gaps = [*self.gaps, *self._counts.gaps()]
        notes = [*self.notes, *self._counts.notes("dump with the task tensor")]
        if not self._counts.coverage.compared and not gaps:
            gaps.append("no call could be checked")
        if self._devices == {"cpu"}:
            notes.append("the calls ran on the CPU, so this says nothing about another device")
        if rest := list(self._failures)[MOST_CULPRITS:]:
            notes.insert(0, f"{', '.join(rest)} failed too")
        graph = _graph(dump) if dump and self._failures else None
        culprits = [self._culprit(api, graph) for api in list(self._failures)[:MOST_CULPRITS]]
        return Verdict(self._counts.outcome(culprits, gaps, notes))

    def _culprit(self, api: str, graph: Graph | None) -> Culprit:
        replayed, direction = self._failures[api]
        half, name = replayed.halves[direction], f"{replayed.call}.{direction}"
        if graph and name in graph.step.labels:
            placed = make_culprit(graph, graph.step.labels.index(name), Cause.OPERATOR, "")
        else:
            placed = Culprit(
                module="", phase=direction, op=name, file=None, line=None, step=0, rank=0,
                reason="", kind=Cause.OPERATOR.value,
            )  # fmt: skip
        return replace(
            placed,
            op=name,
            reason=half.check.reason,
            error_out=half.check.error if half.operator else None,
            bound=half.check.bound or None,
            precision=half.dtype,
            details=(_evidence(half, replayed.device, self._counts.failed[api]),),
            advice=self._advice,
        )


def _graph(dump: Path) -> Graph | None:
    (process,) = open_run(dump).processes.values()
    steps = process.step_numbers
    return Graph(process.step(steps[0]), Catalogue()) if steps else None


def _evidence(half: Half, device: str, failed: int) -> str:
    where = " ".join(filter(None, (half.operator, half.dtype, device and f"on {device}")))
    return (
        f"{where} (standard: {half.check.standard}); {counted(failed, 'call')} of this API failed"
    )
