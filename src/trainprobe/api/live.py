"""Analyses that run while a training is recorded."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trainprobe.analysis.compare.conclusion import conclude
from trainprobe.analysis.compare.rank import RankComparison
from trainprobe.analysis.graph.completeness import spans
from trainprobe.analysis.graph.culprits import tensor_pattern
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.nonfinite.search import NonfiniteSearch, outline
from trainprobe.capture.supervision import Decision
from trainprobe.formats.runs import open_run
from trainprobe.numerics.fingerprint import decode, has_nonfinite
from trainprobe.report.verdict import Verdict
from trainprobe.schema.errors import DivergenceError, TrainprobeError, say, warn
from trainprobe.schema.findings import Coverage, Culprit, Outcome
from trainprobe.schema.records import NONE, Note, StepPart
from trainprobe.schema.run import Step


class LiveComparison:
    """Compares each step with the reference's, until the first real divergence."""

    window, only_nonfinite = 0, False

    def __init__(
        self,
        folder: Path,
        reference: Path,
        rank: int,
        stop: bool,
        framework: str,
        options: Mapping[str, Any],
    ) -> None:
        """`options` are the suspect's, as in its header."""
        processes = open_run(reference).processes
        if rank not in processes or not processes[rank].step_numbers:
            raise TrainprobeError(
                f"against: {reference} has no steps of rank {rank}. Record it first."
            )
        self._folder, self._reference, self._stop = folder, processes[rank], stop
        self._numbers = set(self._reference.step_numbers)
        theirs = self._reference.header
        self._comparison = RankComparison(
            (theirs, replace(theirs, framework=framework, options=dict(options)))
        )
        self._loaded: tuple[int, Step | None, set[bytes]] = (NONE, None, set())
        self._is_job = self._reference.header.world_size > 1
        self._gaps: list[str] = []
        self._awaited = set() if "steps" in options else set(self._numbers)
        self.verdict: Verdict | None = None

    def is_notable(self, step: int, result: bytes, inputs: list[bytes]) -> bool:
        reference, hashes = self._step(step)
        return reference is not None and not (result and result[:8] in hashes)

    def skim(self, step: int, parts: list[StepPart]) -> Decision | None:
        return Decision() if self._comparison.result.found else None

    def review(self, step: Step, held: frozenset[int]) -> Decision:
        reference = self._step(step.number)[0]
        self._awaited.discard(step.number)
        if reference is not None:
            self._comparison.add(reference, step)
        elif not self._gaps:
            self._gaps.append(f"step {step.number} exists only in the suspect")
        self.verdict = verdict = self._verdict()
        if verdict.culprit is None:
            return Decision()
        tensors, pattern = _around(step, verdict.culprit, held)
        if self._stop:
            return Decision(True, tensors, done=True, interrupt=DivergenceError(verdict))
        say(str(verdict))
        return Decision(True, tensors, pattern)

    def finish(self, problem: str) -> list[Note]:
        if not self._comparison.result.found:
            if problem := problem or self._reference.problem:
                self._gaps.append(f"a run is incomplete: {problem}")
            if self._awaited:
                self._gaps.append(f"only the reference has step {spans(self._awaited)}")
            self.verdict = self._verdict()
            if self.verdict.status == "inconclusive":
                warn(str(self.verdict))
        return []

    def _verdict(self) -> Verdict:
        outcome = conclude([self._comparison.result], self._gaps, [], lacks_ranks=self._is_job)
        return Verdict(outcome, self._folder)

    def _step(self, number: int) -> tuple[Step | None, set[bytes]]:
        if (
            self._comparison.result.found
            or self._comparison.result.unrelated
            or number not in self._numbers
        ):
            return None, set()
        if self._loaded[0] != number:
            step = self._reference.step(number)
            step.tensors.clear()
            self._loaded = number, step, {value.fingerprint[:8] for value in step.values}
        return self._loaded[1:]


class NonfiniteWatch:
    """Stores only the steps around the first few harmful NaNs or Infs, with their tensors."""

    only_nonfinite = True

    def __init__(self, folder: Path, events: int, window: int) -> None:
        self._folder, self.window, self._events_left = folder, window, events
        self._coverage = Coverage()
        self._search = NonfiniteSearch(self._coverage)
        self._notes: list[Note] = []
        self._outline: Hashable = None  # of the step that has just ended
        self._owed = False  # the next step is to make up for tensors that were not held
        self.verdict: Verdict | None = None

    def is_notable(self, step: int, result: bytes, inputs: list[bytes]) -> bool:
        """Whether the call may be the origin of a NaN or Inf: none of its inputs has a NaN."""
        if not (result and has_nonfinite(result)):
            return False
        return not any(each and has_nonfinite(each) and decode(each).nan for each in inputs)

    def skim(self, step: int, parts: list[StepPart]) -> Decision | None:
        self._outline = outline(parts)
        if self._owed or not self._events_left or not self._search.repeat(step, self._outline):
            return None
        return Decision(store=False)

    def review(self, step: Step, held: frozenset[int]) -> Decision:
        culprit, owed, self._owed = self._search.add(step, self._outline), self._owed, False
        if culprit is None or not self._events_left:
            return Decision(store=owed, done=not self._events_left)
        self._events_left -= 1
        tensors, pattern = _around(step, culprit, held)
        if self.verdict is None:
            saved = replace(culprit, save_with="")  # the watch saves its tensors
            outcome = Outcome(
                status="nonfinite", question="nan", culprit=saved, coverage=self._coverage
            )
            self.verdict = Verdict(outcome, self._folder)
            self._notes.append(Note("event", f"a NaN or Inf first appeared in step {culprit.step}"))
            say(str(self.verdict))
        self._owed = bool(pattern)
        return Decision(True, tensors, pattern, done=not (self._events_left or self._owed))

    def finish(self, problem: str) -> list[Note]:
        steps = self._coverage.steps
        if self.verdict is None:
            gaps = (
                (problem or "no values were recorded",)
                if problem or not self._coverage.compared
                else ()
            )
            status = "inconclusive" if gaps else "clean"
            self.verdict = Verdict(
                Outcome(status=status, question="nan", gaps=gaps, coverage=self._coverage)
            )
        watched = (
            f"{steps:,} steps were watched; only the last, and those around events, are stored"
        )
        return [*self._notes, Note("watched", watched)]


def _around(step: Step, culprit: Culprit, held: frozenset[int]) -> tuple[frozenset[int], str]:
    """The values of the culprit's module call, and a pattern for later if they were not held."""
    if culprit.step != step.number or culprit.call == NONE:
        return frozenset(), ""
    blamed = step.calls[culprit.call]
    calls = [blamed]
    if blamed.module != NONE:
        same = (blamed.module, blamed.scope, blamed.phase)
        calls += [call for call in step.calls if (call.module, call.scope, call.phase) == same]
    holders = {
        value if step.values[value].same == NONE else step.values[value].same
        for call in calls
        for value in (*call.inputs, *call.outputs)
    }
    tensors = held & holders
    pattern = (
        "" if tensors else tensor_pattern(Graph(step, Catalogue()), culprit.call, culprit.module)
    )
    return frozenset(tensors), pattern
