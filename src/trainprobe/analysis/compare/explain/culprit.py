"""Places a cause on a call, and says what kind it is."""

from dataclasses import replace as replace_fields
from itertools import chain

from msgspec.structs import replace

from trainprobe.analysis.compare.bound.trace import Site, Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.differences import EQUAL
from trainprobe.analysis.compare.explain.advice import advice_for
from trainprobe.analysis.compare.explain.blame import Blame, Placed
from trainprobe.analysis.compare.explain.broadcasts import blown_up
from trainprobe.analysis.compare.explain.compiled_backward import first_wrong_backward
from trainprobe.analysis.compare.explain.cut_gradients import not_differentiated
from trainprobe.analysis.compare.explain.generators import details_on_generators
from trainprobe.analysis.compare.explain.lost_collectives import lost_collective
from trainprobe.analysis.compare.explain.overwrites import (
    overwritten_in_the_step_before,
    overwritten_in_this_step,
    shared_gradient_overwritten,
)
from trainprobe.analysis.compare.explain.patterns import pattern_of
from trainprobe.analysis.compare.explain.random_draws import drawn_again, draws
from trainprobe.analysis.compare.explain.repeated_updates import (
    average_with_another_decay,
    repeated_update,
)
from trainprobe.analysis.compare.explain.reused_batches import details_on_reused_batch
from trainprobe.analysis.compare.explain.route_causes import RouteExplainer
from trainprobe.analysis.compare.explain.stale_values import stale_value
from trainprobe.analysis.compare.explain.tie_orders import order_of_ties
from trainprobe.analysis.compare.explain.wide_bounds import details_on_the_norm
from trainprobe.analysis.graph.arguments import changed_settings, module_changes, show
from trainprobe.analysis.graph.compiled import (
    backward_unit,
    compiled_culprit,
    compiled_exits,
)
from trainprobe.analysis.graph.culprits import make_culprit
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.numerics.statistics import has_sketch
from trainprobe.schema.findings import Cause, Culprit
from trainprobe.schema.records import COLLECTIVE, NONE, Kind, Phase, StackFrame
from trainprobe.schema.source_lines import location

# Each knows one family of mistakes by its dataflow. The first that applies is the answer.
_EXPLANATIONS = {
    Site.FACT: (),
    Site.RESULT: (order_of_ties, blown_up, drawn_again),
    Site.ROUTE: (
        blown_up,
        drawn_again,
        lost_collective,
        repeated_update,
        average_with_another_decay,
        not_differentiated,
        overwritten_in_this_step,
        shared_gradient_overwritten,
        overwritten_in_the_step_before,
        stale_value,
    ),
}


class Explainer:
    def __init__(self, trace: Trace, candidate: Candidate, loose: frozenset[int]) -> None:
        """`loose` are the suspect's unpaired calls whose results lead to nothing compared."""
        candidate = _begun_in_forward(trace, candidate)
        self._trace, self._candidate, self._loose = trace, candidate, loose
        self._reference, self._suspect = trace.graphs
        self._details: list[str] = []
        self._reference_call, self._phase = candidate.calls[0], candidate.phase

    def culprit(self) -> Culprit:
        candidate = self._candidate
        call = candidate.calls[1] if candidate.blamed == NONE else candidate.blamed
        if (
            candidate.cause is None
            and candidate.site == Site.ROUTE
            and (found := self._in_compiled_code())
        ):
            return found
        if candidate.cause is not None and (earlier := candidate.blamed_before) != NONE:
            return self._blamed(Blame(earlier, candidate.cause, candidate.reason, is_earlier=True))
        if blame := self._known_mistake():
            return self._blamed(blame)
        if candidate.cause is not None:
            cause, reason = candidate.cause, candidate.reason
        else:
            call, cause, reason = self._result() if candidate.site == Site.RESULT else self._route()
        return self._placed(self._forward_origin(call), cause, reason)

    def _known_mistake(self) -> Blame | None:
        evidence, candidate = self._trace.pair.evidence, self._candidate
        if candidate.cause is not None or candidate.phase == Phase.INPUT:
            return None
        if not evidence.sees_operators or evidence.only_statistics or evidence.is_port:
            return None
        found = (explain(self._trace, candidate) for explain in _EXPLANATIONS[candidate.site])
        return next(filter(None, found), None)

    def _blamed(self, blame: Blame) -> Culprit:
        if blame.is_earlier and (last := self._trace.pair.history.last):
            graph, error = last.values[1].graph, self._candidate.measured
            culprit = make_culprit(
                graph, blame.call, blame.cause, blame.reason, error_out=error, details=blame.details
            )
        else:
            self._details += blame.details
            self._reference_call, self._phase = blame.reference_call, blame.phase
            culprit = self._placed(blame.call, blame.cause, blame.reason)
        if line := blame.line:
            culprit = replace(culprit, file=line.file, line=line.line, source=line.text)
        return replace(culprit, advice=blame.advice or culprit.advice)

    def _placed(self, call: int, cause: Cause, reason: str) -> Culprit:
        candidate, suspect, phase = self._candidate, self._suspect, self._phase
        record = suspect.calls[call]
        after_backward = (record.phase, record.module, record.forward) == (
            Phase.BACKWARD,
            NONE,
            NONE,
        )
        if phase is None and after_backward and suspect.updates_by_hand:
            phase = Phase.OPTIMIZER
        if candidate.phase == Phase.INPUT and cause != Cause.RANDOM:
            cause = Cause.INPUT
        if cause == Cause.INPUT and record.phase == Phase.INPUT:
            self._details += details_on_reused_batch(self._trace, candidate)
        elements = (
            []
            if NONE in candidate.values
            else self._trace.distances.saved.describe(*candidate.values)
        )
        self._details += elements
        if not any("times the reference" in each for each in (reason, *self._details)):
            self._details += details_on_the_norm(self._trace, candidate.values)
        if suspect.calls[call].phase != Phase.PARAMETER and not suspect.calls[call].flags:
            self._details += details_on_generators(self._trace, cause)
        self._add_context(call, cause, reason)
        culprit = make_culprit(
            suspect,
            call,
            cause,
            reason,
            phase,
            saved=NONE in candidate.values or self._trace.distances.saved.has(*candidate.values),
            error_in=candidate.inherited,
            error_out=candidate.measured,
            bound=candidate.limit,
            precision=self._trace.pair.working_dtype,
            details=tuple(self._details),
        )
        if line := _first_use_of_a_weight(suspect, call):
            culprit = replace(culprit, file=line.file, line=line.line, source=line.text)
        return replace(
            culprit, advice=advice_for(self._trace, candidate, call, cause) or culprit.advice
        )

    def _in_compiled_code(self) -> Culprit | None:
        trace, candidate, suspect = self._trace, self._candidate, self._suspect
        places = zip(trace.graphs, candidate.values, candidate.calls, strict=True)
        if candidate.phase is not None or not any(
            g.is_from_compiled(g.original(v), c) for g, v, c in places
        ):
            return None
        unit = reader = candidate.calls[1]
        if suspect.calls[reader].phase == Phase.BACKWARD:
            theirs = (trace.pairing.partners[0][i] for i in compiled_exits(self._reference))
            units = sorted({*compiled_exits(suspect), *theirs} - {NONE})
            known = trace.values[1].of
            unit = backward_unit(
                suspect, units, reader, lambda v: bool((known(v) or EQUAL).excesses)
            )
            inner = first_wrong_backward(trace, candidate.limit or 0.0)
            unit = unit if inner == NONE else inner
        pattern = pattern_of(self._trace, self._candidate)[1]
        return compiled_culprit(
            trace.graphs,
            unit,
            reader,
            Cause.UNRECORDED,
            "code that ran under torch.compile gives another result from inputs that agree",
            error_in=candidate.inherited,
            error_out=candidate.measured,
            bound=candidate.limit,
            precision=trace.pair.working_dtype,
            details=(pattern,) if pattern else (),
        )

    def _result(self) -> Placed:
        call, (cause, pattern) = self._candidate.calls[1], pattern_of(self._trace, self._candidate)
        op = self._suspect.ops[call]
        if draws(self._suspect, call):
            return call, Cause.RANDOM, "draws other random numbers than in the reference"
        if op.signature.traits & COLLECTIVE:
            return call, Cause.UNRECORDED, "the difference arrives from another rank"
        values = self._suspect.fingerprint(self._candidate.values[1])
        if pattern and (values.nan or values.posinf):
            return call, Cause.NAN if values.nan else Cause.OVERFLOW, pattern
        sizes = (
            g.elements[v].size
            for g, v in zip(self._trace.graphs, self._candidate.values, strict=True)
        )
        if len(set(sizes)) == 2:
            return call, Cause.LAYOUT, f"{pattern}: its inputs have other shapes"
        if self._reads_scaled_gradient():
            return call, Cause.FACTOR, "reads gradients that still carry the loss scale"
        if not all(
            has_sketch(self._suspect.fingerprint(v))
            for v in self._suspect.calls[call].inputs
            if self._suspect.hashes[v] and self._suspect.elements[v].size
        ):
            self._details += [pattern] * bool(pattern)
            reason = "gives another result from inputs whose statistics agree"
            return call, Cause.UNRECORDED, f"{reason}: their elements may stand in another order"
        if op.standard and (changes := module_changes(self._trace.graphs, self._candidate.calls)):
            return call, Cause.SETTING, changes[0].describe()  # under a name that only one has
        inputs = "the same inputs" if not self._candidate.inherited else "inputs that agree"
        reason = f"the same operator gives another result on {inputs}"
        if cause is not None:
            self._details.append(pattern)
        return call, Cause.OPERATOR, reason

    def _reads_scaled_gradient(self) -> bool:
        trace = self._trace
        theirs, ours = (
            g.calls[c].inputs for g, c in zip(trace.graphs, self._candidate.calls, strict=True)
        )
        for a, b in zip(theirs, ours, strict=False) if trace.distances.scale != 1 else ():
            left, right = self._reference.statistics(a), self._suspect.statistics(b)
            if left and right and left[0] and right[0] and not 0.5 < left[0] / right[0] < 2:
                return self._suspect.calls[self._candidate.calls[1]].module == NONE
        return False

    def _route(self) -> Placed:
        route = RouteExplainer(self._trace, self._candidate)
        found = route.finding()
        self._details += route.details
        self._reference_call, self._phase = route.reference_call, route.phase
        return found

    def _forward_origin(self, call: int) -> int:
        """A change to the loss itself first shows in the gradient: nothing else reads the loss."""
        forward = self._suspect.calls[call].forward
        return forward if forward in self._loose else call

    def _add_context(self, call: int, cause: Cause, reason: str) -> None:
        suspect, reference = self._suspect, self._reference
        ours = suspect.step.stack(call)[:1]
        theirs = (
            reference.step.stack(self._reference_call)[:1] if self._reference_call != NONE else []
        )
        # The line of a reader that both runs share says nothing of the call before it.
        shared = [*ours, *suspect.step.stack(self._candidate.calls[1])[:1]]
        if self._reference_call != self._candidate.calls[0]:
            shared = ours
        is_other = theirs and ours and all(each.text != theirs[0].text for each in shared)
        if is_other and cause != Cause.PRECISION:
            place = theirs[0]
            self._details.append(f"reference: {location(place.file, place.line)}   {place.text}")
        scope = suspect.calls[call].scope
        other = NONE if scope == NONE else self._trace.pairing.partner[scope]
        if other != NONE:
            arguments = (
                reference.ops[other].signature.arguments,
                suspect.ops[scope].signature.arguments,
            )
            changes = module_changes(self._trace.graphs, (other, scope)) + changed_settings(
                *arguments, False
            )
            for change in changes[:3]:
                if change.describe() not in reason:
                    self._details.append(f"in this module, {change.describe()}")
        self._details += self._lone_arguments(call)
        if suspect.calls[call].phase == Phase.OPTIMIZER and (
            weight := _updated_weight(suspect, call)
        ):
            self._details.append(f"while updating {weight}")

    def _lone_arguments(self, call: int) -> list[str]:
        """Where shapes differ: the numbers that only one run passes to the modules around."""
        graphs, values = self._trace.graphs, self._candidate.values
        if NONE in values or self._trace.pair.evidence.is_port:
            return []
        if len({g.elements[v].size for g, v in zip(graphs, values, strict=True)}) == 1:
            return []
        found: dict[str, str] = {}
        while (call := self._suspect.calls[call].scope) != NONE:
            if (other := self._trace.pairing.partner[call]) == NONE:
                continue
            theirs = self._reference.ops[other].signature.arguments
            ours = self._suspect.ops[call].signature.arguments
            module = self._suspect.step.module_path(call) or "the model"
            for who, own, foreign in ("this run", ours, theirs), ("the reference", theirs, ours):
                for name, value in own.items():
                    if type(value) in (int, float) and name not in foreign:
                        found[name] = f"only {who} passes {name}={show(value)} to {module}"
        return list(found.values())[:3]


def _begun_in_forward(trace: Trace, candidate: Candidate) -> Candidate:
    """A backward call has its forward call's scalars. What differed there may have been too small
    to show in the loss."""
    forward = trace.graphs[1].calls[candidate.calls[1]].forward
    if candidate.cause != Cause.SETTING or forward == NONE:
        return candidate
    for each in trace.excesses:
        if each.calls[1] == forward and each.site != Site.FACT:
            return replace_fields(
                candidate,
                calls=each.calls,
                cause=Cause.SETTING if each.changes else None,
                reason=each.changes,
                site=each.site,
                values=each.values,
                inherited=each.inherited,
                measured=each.measured,
                limit=each.limit,
            )
    return candidate


def _first_use_of_a_weight(graph: Graph, listing: int) -> StackFrame | None:
    """All weights are listed at the model's call, whose line says nothing of any one of them."""
    call = graph.calls[listing]
    if graph.ops[listing].kind != Kind.PARAMETER or call.phase != Phase.PARAMETER:
        return None
    # A tied weight has readers in several modules, and without operators none has any.
    uses = [*readers_of(graph, call.inputs[0]), *graph.by_kind[Kind.ENTER]]
    uses = [each for each in uses if graph.calls[each].phase == Phase.FORWARD]
    own = (each for each in uses if graph.calls[each].module == call.module)
    readers = (each for each in uses if graph.ops[each].kind == Kind.OPERATOR)
    return next((frame for each in chain(own, readers) for frame in graph.step.stack(each)), None)


def _updated_weight(graph: Graph, call: int) -> str:
    marks = bytearray(len(graph.values))
    for value in graph.calls[call].outputs[:1]:
        marks[value] = True
    graph.inherited_marks(marks)
    for index in range(call, len(graph.calls)):
        if graph.ops[index].kind == Kind.PARAMETER and marks[graph.calls[index].inputs[0]]:
            return graph.qualified_name(index)
    return ""
