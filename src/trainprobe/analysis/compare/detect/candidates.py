"""What detectors return, and the register of them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.differences import Excesses, Pair
from trainprobe.analysis.compare.evidence import Evidence
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Phase


class Needs(Enum):
    """What `attribute` asks of a candidate before it is a cause."""

    NOTHING = "it is a fault in itself"
    AN_EFFECT = "its excess must have had an effect"
    A_LATER_DIFFERENCE = "it is exact, so any difference after it will do"
    NO_OTHER_CAUSE = "it shows that something is wrong, which any other cause explains better"
    OTHER_GRADIENTS = "it matters only if backward differs, or could not show that"
    OTHER_UPDATES = "it matters only if something differs between backward and the new weights"


@dataclass(frozen=True)
class Candidate:
    needs: Needs
    calls: Pair
    cause: Cause | None = None  # None: to be told from the values
    reason: str = ""
    site: Site = Site.FACT
    values: Pair = (NONE, NONE)
    blamed: int = NONE  # the suspect's call, where that is not `calls[1]`
    blamed_before: int = NONE  # the same, where that is a call of the step before
    phase: Phase | None = None  # where that is not the call's
    inherited: float | None = None
    measured: float | None = None
    limit: float | None = None
    excess: int = NONE  # its index in the trace
    behind: Excesses = ()  # those that its inputs carried
    explains_updates: bool = False  # and all else that differs between backward and them
    detector: str = ""


Detector = Callable[[Trace], Iterable[Candidate]]
DETECTORS: list[tuple[Detector, Callable[[Evidence], bool]]] = []


def detector(when: Callable[[Evidence], bool] = lambda _: True) -> Callable[[Detector], Detector]:
    """Registers a detector, for the kinds of evidence that it can work with."""

    def register(function: Detector) -> Detector:
        DETECTORS.append((heuristic(function), when))
        return function

    return register


def calls_may_differ(evidence: Evidence) -> bool:
    return not evidence.same_calls


def sketches_and_calls_may_differ(evidence: Evidence) -> bool:
    return not (evidence.same_calls or evidence.only_statistics)


def run_detectors(trace: Trace) -> Iterator[Candidate]:
    for function, when in DETECTORS:
        if when(trace.pair.evidence):
            for found in function(trace) or ():
                yield replace(found, detector=function.__name__)
