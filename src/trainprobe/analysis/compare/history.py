"""What the comparison of one step is given, and what it leaves to that of the next."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from trainprobe.analysis.compare.differences import EARLIER, Difference, Excesses, KnownValues
from trainprobe.analysis.compare.evidence import Evidence
from trainprobe.analysis.graph import kinds
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.fingerprint import Fingerprint
from trainprobe.numerics.fingerprint_tables import Floats
from trainprobe.schema.dtypes import roundoff

RESUMED = -2  # as the last step: whatever the first is called, others came before it


@dataclass(frozen=True)
class Remote:
    """What other ranks' comparisons say of the values that they sent."""

    error: float = 0.0  # the largest that they put down to rounding
    sent: frozenset[bytes] = frozenset()  # hashes of messages that they judged themselves
    # By collective: the squared distance that rounding has put into all that went into it.
    rounding: Mapping[Hashable, float] = field(default_factory=dict)


@dataclass(frozen=True)
class LastStep:
    values: tuple[KnownValues, KnownValues]
    faulty: frozenset[int]  # its excesses that were causes or victims

    def carried(self, side: int, value: int) -> Difference | None:
        """The difference of one of its values, as the next step inherits it."""
        known = self.values[side].of(value)
        if known is None or not (known.excesses or known.length):
            return known
        # An excess that came to nothing is raised again if the value matters after all.
        is_faulty = not self.faulty.isdisjoint(known.excesses)
        return Difference(
            known.actual if is_faulty else known.explained,
            known.explained,
            known.norm,
            known.route,
            (EARLIER,) * is_faulty,
            known.other_choice,
        )


@dataclass(frozen=True)
class Drift:
    """How far rounding has taken the runs apart. Each error is the largest so far."""

    output_error: float = 0.0
    gradient_error: float = 0.0
    scalar_error: float = 0.0  # of a value that Python has read, as with `.item()`
    scalar_ratios: tuple[float, ...] = ()  # of the latest such values
    choice_may_differ: bool = False
    choice_differs: bool = False  # as measured
    updates_differ: bool = False  # one run skipped an update, for a reason that is no fault


@dataclass(frozen=True)
class Passed:
    """What the pass rule has seen."""

    roundoff: float = 0.0  # of the coarsest dtype
    update_size: float = 0.0  # of a typical element of a weight, the largest
    noisy_weights: frozenset[str] = frozenset()  # rounding upsets their gradients
    has_gradients: bool = False
    has_discarded_gradients: bool = False  # they overflowed, and a scaler skipped the update


class OfAWeight(NamedTuple):
    """What its next update is judged with."""

    gradient_error: float = 0.0  # of a usual element, the largest so far
    state: Mapping[str, Floats] | None = None  # that one run's rule keeps for the other's weight


class Standstill(NamedTuple):
    updates: int = 0  # in a row that have rounded away
    is_alone: bool = False  # the reference's weight has moved meanwhile


@dataclass(frozen=True)
class History:
    remote: Remote = Remote()
    last_number: int = -1
    last: LastStep | None = None
    drift: Drift = Drift()
    passed: Passed = Passed()
    has_cause: bool = False
    cause_error: float = 0.0  # of the first cause
    cause_sites: frozenset[Hashable] = frozenset()  # by `site_of`
    has_reordered: bool = False  # weights, along with the code that reads them
    is_in_doubt: bool = False  # a difference that could not be judged has reached the weights
    agreeing: int = 0  # calls
    # By side: the names of the tensors that were written after the last update.
    written_later: tuple[frozenset[str], ...] = (frozenset(), frozenset())
    weights: Mapping[str, OfAWeight] = field(default_factory=dict)
    standstills: Mapping[str, Standstill] = field(default_factory=dict)
    first_weights: Mapping[str, Fingerprint] = field(default_factory=dict)  # of a reference dump

    @property
    def causes(self) -> Excesses:
        return (EARLIER,) if self.has_cause else ()


@dataclass(frozen=True)
class StepPair:
    """The input of every stage."""

    graphs: tuple[Graph, Graph]  # the reference's and the suspect's, as in every pair
    evidence: Evidence
    history: History

    @cached_property
    def after_unseen_steps(self) -> bool:
        """Whether the runs had the chance to drift apart in steps that were not compared."""
        return self.graphs[1].step.number != self.history.last_number + 1

    @cached_property
    def working_dtype(self) -> str:
        """Of the run with the lower precision."""
        return max((graph.working_dtype for graph in self.graphs), key=roundoff)

    @cached_property
    def roundoff(self) -> float:
        return roundoff(self.working_dtype)

    @cached_property
    def has_scaler(self) -> bool:
        return any(graph.step.end and graph.step.end.scaled for graph in self.graphs)

    @cached_property
    def updates_differ(self) -> bool:
        """Whether one run has skipped an update, in this step or before it."""
        is_skipped = self.has_scaler and len(set(map(_skips_update, self.graphs))) == 2
        return self.history.drift.updates_differ or is_skipped


def site_of(graph: Graph, call: int) -> Hashable:
    """Equal for the same code in each step: the module, the line and the operator."""
    record = graph.calls[call]
    return record.module, record.place, record.phase, graph.ops[call].signature.name


def _skips_update(graph: Graph) -> bool:
    gradients = (graph.calls[index].inputs[0] for index in graph.by_kind[kinds.GRADIENT])
    end = graph.step.end
    return bool(end and end.scaled and (end.skipped or any(map(graph.has_nonfinite, gradients))))
