"""The result of the stage. It holds observations, and blames nobody."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from trainprobe.analysis.compare.align.pairing import Pairing
from trainprobe.analysis.compare.align.results import Result
from trainprobe.analysis.compare.differences import (
    Bound,
    Difference,
    Excesses,
    Key,
    KnownValues,
    Pair,
)
from trainprobe.analysis.compare.history import Drift, StepPair
from trainprobe.analysis.compare.measure.distances import Distances
from trainprobe.analysis.compare.measure.updates import UpdateChecks
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.arguments import Changed
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE, Kind, Phase

# A difference was undone, not merely diluted, if this little is left of what should arrive.
CANCELLED = 0.1


class Site(Enum):
    """Where a difference shows."""

    RESULT = "in a call's result, although its inputs agree"
    ROUTE = "between two compared values"
    FACT = "in something exact: an argument, a flag, a missing weight"


class Effect(Enum):
    """What shows that an excess matters. A refactoring also changes values, but has none."""

    EARLIER = "it stands for the cause in an earlier step, if there was one"
    SAME_CODE = "the same code gives it from inputs that agree"
    REACHES_A_RESULT = "it reaches an output, a loss, a gradient, a weight or a saved value"
    DILUTED = "it sinks into the rounding noise, and nothing has undone it"
    UNTRACEABLE = "statistics cannot show whether it is undone"


@dataclass(frozen=True)
class Excess:
    """A difference beyond its bound that no earlier one accounts for."""

    site: Site
    calls: Pair
    values: Pair = (NONE, NONE)
    changes: str = ""  # of the scalar arguments, in words
    inherited: float | None = None
    measured: float | None = None
    limit: float | None = None
    # What became of it:
    effect: Effect | None = None
    followers: int = 0  # calls that carry it on
    phase: Phase | None = None  # of the input or weight that code outside the model made with it
    is_doubtful: bool = False  # it looks like a rewrite, through which another fault has passed
    is_reordered: bool = False  # of a weight that holds the reference's values in another order
    before_update: bool = False  # it had its effect in forward or backward
    is_tie_order: bool = False  # of a sort that is free to put equal keys in another order


class Compared(NamedTuple):
    """An input or a result of a pair of calls."""

    name: str
    values: Pair
    difference: Difference


class ResultCheck(NamedTuple):
    """A result of two paired operators that needed its rule."""

    calls: Pair
    inputs: Sequence[Compared]
    result: Compared
    inherited: Difference
    typical: float  # what the rule expects
    bound: Bound
    deliberate: Sequence[Changed]
    is_excess: bool


class RouteCheck(NamedTuple):
    """Two values that reached a pair of calls by different code, or through a cast."""

    calls: Pair
    values: Pair
    predicted: tuple[Difference, Difference]
    found: Difference
    is_tight: bool  # it lies within a bound that means something, behind no excess


class Totals(NamedTuple):
    """The weights under one module that have no counterparts, or their gradients."""

    kind: Kind
    listings: tuple[Sequence[int], Sequence[int]]
    calls: Pair  # to show
    sizes: Pair
    has_unpaired_weights: bool


@dataclass(frozen=True)
class Trace:
    pair: StepPair
    pairing: Pairing  # with the guesses settled
    distances: Distances
    values: tuple[KnownValues, KnownValues]
    differences: Mapping[Key, Difference]
    bounds: Mapping[Key, Bound]
    excesses: Sequence[Excess]  # the first stands for the earlier steps
    loss_excesses: Excesses  # those that reached the loss while they had no effect
    result_checks: Sequence[ResultCheck]
    route_checks: Sequence[RouteCheck]
    results: Sequence[Result]
    totals: Sequence[Totals]
    drift: Drift  # including this step
    agrees: bytes  # by the suspect's call: it is counted, and carries no excess
    unjudged: int  # operators whose results had no bound
    is_rounded: bool  # some difference was put down to rounding
    last_difference: int  # the suspect's last call at which a result differs
    differing_scopes: frozenset[int]  # the suspect's ENTER calls whose modules' outputs differ
    steered_modules: frozenset[int]
    entering_error: float  # the largest of the inputs', and the weights' taken together
    output_error: float | None
    has_compared_edges: bool
    has_compared_outputs: bool  # of any module
    written_later: tuple[frozenset[str], ...]
    gaps: Sequence[str]
    notes: Sequence[str]

    @property
    def graphs(self) -> tuple[Graph, Graph]:
        return self.pair.graphs

    @property
    def reordered(self) -> list[Excess]:
        return [each for each in self.excesses if each.is_reordered and not each.effect]

    @property
    def updates(self) -> UpdateChecks:
        return self.distances.updates

    def control_flow_may_differ(self, call: int) -> bool:
        return is_steered(self.graphs[1], call, self.steered_modules, self.drift.updates_differ)

    def agreeing_before(self, call: int) -> int:
        return self.pair.history.agreeing + self.agrees.count(1, 0, max(call, 0))


def is_steered(graph: Graph, call: int, modules: set[int] | frozenset[int], updates: bool) -> bool:
    """Whether a call lies in one of the `modules` whose Python code follows a choice that
    rounding has changed, or in an update where `updates` differ."""
    if graph.calls[call].phase == phases.OPTIMIZER:
        return updates
    module = graph.calls[call].module
    while modules and module != NONE and module not in modules:
        module = graph.step.tables.modules[module].parent
    return module in modules
