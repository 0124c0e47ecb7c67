"""Adds up the checks of a dump's calls into one verdict."""

from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.compat.results.precheck.calls import Half, Replayed
from trainprobe.formats.runs import open_run
from trainprobe.report.verdict import Verdict
from trainprobe.schema.findings import Cause, Coverage, Culprit, Outcome
from trainprobe.schema.names import abridged

_LISTED = 6


class Tally:
    """Forward and backward count as a call each."""

    def __init__(self, advice: str) -> None:
        self._advice, self._coverage = advice, Coverage(steps=1)
        self._left_out: dict[tuple[str, str], Counter[str]] = {}
        self._failures: dict[str, tuple[Replayed, str]] = {}  # each API's first
        self._failed: Counter[str] = Counter()
        self._generated = 0
        self._devices: set[str] = set()
        self.gaps: list[str] = []
        self.notes: list[str] = []

    def add(self, replayed: Replayed) -> None:
        api = replayed.call.rpartition(".")[0] or replayed.call
        for direction, half in replayed.halves.items():
            check = half.check
            self._coverage.calls += 1
            if check.result in ("passed", "failed"):
                self._coverage.compared += 1
                self._generated += replayed.is_generated
                self._devices.add(replayed.device)
            else:
                self._left_out.setdefault((check.result, check.reason), Counter())[api] += 1
            if check.result == "failed":
                self._failed[api] += 1
                self._failures.setdefault(api, (replayed, direction))

    def verdict(self, dump: Path | None) -> Verdict:
        """With the dump, a culprit gets its module and line."""
        gaps, notes = list(self.gaps), list(self.notes)
        for (result, reason), apis in sorted(self._left_out.items(), key=lambda x: -x[1].total()):
            names = abridged([name for name, _ in apis.most_common()], 3)
            text = f"{counted(apis.total(), 'call')} of {names}: {reason}"
            if result == "exempt":
                notes.append(f"skipped, as no check can apply: {text}")
            else:
                gaps.append(text)
        if not self._coverage.compared and not gaps:
            gaps.append("no call could be checked")
        if self._generated:
            notes.append(
                f"{counted(self._generated, 'call')} had generated inputs, so faults that need "
                "the real values are not seen: dump with the task tensor"
            )
        if self._devices == {"cpu"}:
            notes.append("the calls ran on the CPU, so this says nothing about another device")
        if rest := list(self._failures)[_LISTED:]:
            notes.insert(0, f"{', '.join(rest)} failed too")
        graph = _graph(dump) if dump and self._failures else None
        culprits = [self._culprit(api, graph) for api in list(self._failures)[:_LISTED]]
        outcome = Outcome(
            status="inaccurate" if culprits else "inconclusive" if gaps else "accurate",
            question="check",
            culprit=culprits[0] if culprits else None,
            further=tuple(culprits[1:]),
            gaps=tuple(gaps[:12]),
            notes=tuple(notes[:12]),
            coverage=self._coverage,
        )
        return Verdict(outcome)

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
            details=(_evidence(half, replayed.device, self._failed[api]),),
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
