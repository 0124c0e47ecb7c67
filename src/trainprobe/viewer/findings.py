"""A verdict on runs in its parts, so that the page can show any one finding in full."""

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.report import verdict as text
from trainprobe.report.verdict import Verdict, printable
from trainprobe.schema.findings import Culprit, Outcome
from trainprobe.viewer.culprits import culprit_data, source_around
from trainprobe.viewer.subject import Data, summary_of


def culprits_of(verdict: Verdict) -> list[Culprit]:
    return [each for each in (verdict.culprit, *verdict.further) if each]


def verdict_data(verdict: Verdict) -> Data:
    outcome = text.outcome_of(verdict)
    lines = [str(verdict).partition("\n")[0], *text.remarks(outcome)]
    return {
        "summary": summary_of(lines, text.exit_code(verdict)),
        "question": outcome.question,
        "coverage": text.coverage_line(outcome),
        "culprits": [_finding(outcome, each) for each in culprits_of(verdict)],
    }


def _finding(outcome: Outcome, culprit: Culprit) -> Data:
    _, reason, *evidence = map(printable, text.finding(culprit))
    advice = text.remedy(culprit), *text.saving_hint(outcome, culprit)
    return culprit_data(culprit) | {
        "kind": culprit.kind,
        "moment": text.moment(culprit),
        "reason": reason,
        "lines": [*(f"  {each}" for each in evidence), *map(printable, advice)],
        "sources": [],
    }


def own_source(graph: Graph, culprit: Culprit) -> Data | None:
    """None if it names another line than that of its call, such as where a value was made."""
    found = source_around(graph, culprit.call)
    is_own = found and (found["file"], found["line"]) == (culprit.file, culprit.line)
    return found if is_own else None
