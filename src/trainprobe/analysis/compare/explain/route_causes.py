"""Explains a difference that arose between two compared values, and not in a paired call."""

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.compare.detect.candidates import Candidate
from trainprobe.analysis.compare.differences import KnownValues
from trainprobe.analysis.compare.explain.blame import Placed
from trainprobe.analysis.compare.explain.patterns import pattern_of
from trainprobe.analysis.compare.explain.random_draws import draws
from trainprobe.analysis.compare.explain.routes import (
    calls_after_agreement,
    calls_behind,
    computing_calls,
    nearest_call,
    reorders,
)
from trainprobe.analysis.compare.explain.source_causes import other_source
from trainprobe.analysis.graph.arguments import changed_settings
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.gradient_treatment import adds_to_old_gradient, constant_factor
from trainprobe.analysis.graph.quantisers import calls_that_quantise, quantisers_of
from trainprobe.numerics.distance import FLOOR
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import COLLECTIVE, NONE, VIEW, Kind, Phase


class RouteExplainer:
    """Besides its finding, it leaves details, a phase and the reference's call to show."""

    def __init__(self, trace: Trace, candidate: Candidate) -> None:
        self._trace, self._candidate = trace, candidate
        self._reference, self._suspect = trace.graphs
        self.details: list[str] = []
        self.reference_call, self.phase = candidate.calls[0], candidate.phase

    def finding(self) -> Placed:
        candidate, trace = self._candidate, self._trace
        cause, pattern = pattern_of(self._trace, self._candidate)
        theirs = calls_behind(trace, 0, candidate.values[0])
        ours = calls_behind(trace, 1, candidate.values[1])
        if (
            trace.pair.evidence.is_port
        ):  # unpaired calls whose result has agreed with another value are sound
            theirs = [] if _has_agreed(trace.values[0], candidate.values[0]) else theirs
            ours = [] if _has_agreed(trace.values[1], candidate.values[1]) else ours
        if later := calls_after_agreement(trace, candidate, 1, ours):
            theirs, ours = [], later
        elif later := calls_after_agreement(trace, candidate, 0, theirs):
            theirs, ours = later, []
        extra, missing = (
            computing_calls(self._suspect, ours),
            computing_calls(self._reference, theirs),
        )
        if bool(extra) != bool(missing) and cause != Cause.LAYOUT:
            cause = _factor_or_none(trace.graphs[bool(extra)], extra or missing, cause)
        if trace.pair.evidence.is_port and (found := self._between_modules(ours, cause)):
            return found
        if missing:
            self.reference_call = missing[0]
        elif theirs and extra:  # the reference does it with views, if at all
            reordering = (c for c in theirs if reorders(self._reference, c))
            self.reference_call = next(reordering, self.reference_call)
        if found := self._uncleared_gradient(theirs, ours):
            return found
        if pattern and (extra or missing):
            self.details.append(pattern)
        drawn = [call for call in extra if draws(self._suspect, call)]
        if drawn and any(draws(self._reference, call) for call in missing):
            return drawn[0], Cause.RANDOM, "draws other random numbers than in the reference"
        if (origin := self._first_nonfinite(extra)) != NONE:
            cause = (
                Cause.NAN if self._suspect.fingerprint(candidate.values[1]).nan else Cause.OVERFLOW
            )
            return origin, cause, "makes NaN or Inf, in code that the reference does not run"
        for each in quantisers_of(self._suspect).found if cause == Cause.FACTOR else ():
            if each.scaling in extra and each.restoring == NONE:
                return (
                    each.scaling,
                    Cause.FACTOR,
                    f"scales for {each.format}, and nothing scales back",
                )
        if extra:  # a quantiser is judged apart, and what it loses has been allowed for
            cleared = calls_that_quantise(self._suspect)
            return self._other_code([c for c in extra if c not in cleared] or extra, missing, cause)
        if missing:
            reason = f"the reference also runs {_listed(self._reference, missing)}"
            if any(self._reference.ops[call].signature.traits & COLLECTIVE for call in missing):
                cause = Cause.MISSING_COLLECTIVE
            return (
                nearest_call(self._trace, self._candidate, missing[0]),
                cause or Cause.CODE,
                reason,
            )
        if self._have_one_base() and (view := self._other_view(ours, theirs)):
            return view
        return other_source(trace, candidate, self.details)

    def _uncleared_gradient(self, *routes: list[int]) -> Placed | None:
        """Also behind other code, such as clipping that is written in another way."""
        theirs, ours = (
            [call for call in route if adds_to_old_gradient(graph, call)]
            for graph, route in zip(self._trace.graphs, routes, strict=True)
        )
        twins = (self._trace.pairing.partner[call] for call in ours)
        if any(x != NONE and adds_to_old_gradient(self._trace.graphs[0], x) for x in twins):
            return None  # a trainer's buffer, which both have zeroed as the last step ended
        if ours and not theirs:
            self.reference_call = NONE
            reason = "adds to an earlier step's gradient, which the reference has cleared"
            return ours[0], Cause.ACCUMULATION, reason
        if theirs and not ours:
            reason = "starts anew, where the reference adds to an earlier step's gradient"
            return self._candidate.calls[1], Cause.ACCUMULATION, reason
        return None

    def _first_nonfinite(self, extra: list[int]) -> int:
        def has_any(graph: Graph, value: int) -> bool:
            found = graph.fingerprint(value) if graph.has_nonfinite(value) else None
            return bool(found and (found.nan or found.posinf))

        if list(map(has_any, self._trace.graphs, self._candidate.values)) != [False, True]:
            return NONE
        suspect = self._suspect
        return next(
            (c for c in extra for v in suspect.calls[c].outputs if has_any(suspect, v)), NONE
        )

    def _between_modules(self, route: list[int], cause: Cause | None) -> Placed | None:
        """In a port, unpaired calls of several modules lie on a route, and any may be at fault."""
        suspect = self._suspect
        modules, pattern = suspect.step.tables.modules, pattern_of(self._trace, self._candidate)[1]

        def lineage(module: int) -> list[int]:
            return [] if module == NONE else [*lineage(modules[module].parent), module]

        backward = [
            call
            for call in route
            if suspect.calls[call].phase == Phase.BACKWARD and not suspect.ops[call].is_copy
        ]
        lines = [lineage(suspect.calls[call].module) for call in backward]
        if len(set(map(tuple, lines))) < 2 or not all(lines):
            return None
        common = [each[0] for each in zip(*lines, strict=False) if len(set(each)) == 1][-1]
        own = [call for call in backward if suspect.calls[call].module == common]
        forward = (c for c in suspect.by_kind[Kind.EXIT] if suspect.calls[c].module == common)
        self.details += [pattern] * bool(pattern)
        self.phase = Phase.BACKWARD
        reason = "its gradient comes to differ in backward calls that have no counterparts"
        return (own or [next(forward, self._candidate.calls[1])])[0], cause or Cause.CODE, reason

    def _have_one_base(self) -> bool:
        """Whether the two values are views of tensors that agree."""
        (reference, suspect), (a, b) = self._trace.graphs, self._candidate.values
        key = reference.hashes[reference.original(a)], suspect.hashes[suspect.original(b)]
        known = self._trace.differences.get(key)
        return key[0] == key[1] or not all(key) or (known is not None and not known.excesses)

    def _other_code(self, extra: list[int], missing: list[int], cause: Cause | None) -> Placed:
        suspect = self._suspect
        reason = f"runs {_listed(suspect, extra)}, which the reference does not"
        if missing:
            reason = (
                f"runs {_listed(suspect, extra)} "
                f"where the reference runs {_listed(self._reference, missing)}"
            )
        names = [
            {g.ops[c].signature.name for c in own}
            for g, own in zip(self._trace.graphs, (missing, extra), strict=True)
        ]
        last = self._reference.ops[missing[-1]].name if missing else ""
        if len(extra) == 1 < len(missing) and suspect.ops[extra[0]].name == last:
            if changes := self._other_arguments(missing[-1], extra[0]):
                self.reference_call = missing[-1]  # the others prepare its arguments
                return extra[0], cause or Cause.CODE, changes
        if names[0] == names[1]:
            for theirs, ours in (
                zip(missing, extra, strict=False) if self._trace.pair.evidence.is_port else ()
            ):
                if self._reference.ops[theirs].name == suspect.ops[ours].name:
                    if scalars := self._other_scalars(theirs, ours):
                        return ours, Cause.SETTING, "; ".join(scalars[:3])
            if changes := self._other_arguments(missing[0], extra[0]):
                return extra[0], Cause.SETTING, changes
            if not _have_equal_shapes(self._trace.graphs, missing[0], extra[0]):
                reason = "runs on tensors of other shapes than in the reference"
            elif len(extra) == len(missing):
                reason = "runs on other tensors than in the reference"
        return extra[0], cause or Cause.CODE, reason

    def _other_arguments(self, theirs: int, ours: int) -> str:
        a, b = self._reference.ops[theirs].signature, self._suspect.ops[ours].signature
        if self._reference.ops[theirs].name != self._suspect.ops[ours].name:
            return ""
        changes = [c.describe() for c in changed_settings(a.arguments, b.arguments, False)]
        changes += [f"only this run passes {name}" for name in b.inputs if name not in a.inputs]
        changes += [f"only the reference passes {n}" for n in a.inputs if n not in b.inputs]
        return "; ".join(changes[:3])

    def _other_scalars(self, *calls: int) -> list[str]:
        """MindSpore wraps a scalar operand in a tensor."""
        arguments = []
        for graph, call in zip(self._trace.graphs, calls, strict=True):
            signature = graph.ops[call].signature
            arguments.append(dict(signature.arguments))
            for name, value in zip(signature.inputs, graph.calls[call].inputs, strict=True):
                is_constant = graph.hashes[value] and not graph.from_model[value]
                if is_constant and graph.elements[value].size == 1:
                    arguments[-1][name] = float(f"{graph.fingerprint(value).mean:.7g}")
        changes = changed_settings(arguments[0], arguments[1], False)
        return [c.describe() for c in changes if c.gap > FLOOR]

    def _other_view(self, ours: list[int], theirs: list[int]) -> Placed | None:
        def views(graph: Graph, calls: list[int]) -> dict[tuple[str, str], int]:
            found = (
                c for c in calls if graph.ops[c].signature.traits & VIEW and reorders(graph, c)
            )
            return {(graph.ops[call].name, graph.ops[call].settings): call for call in found}

        left, right = views(self._reference, theirs), views(self._suspect, ours)
        extra = [call for key, call in right.items() if key not in left]
        missing = [call for key, call in left.items() if key not in right]
        if missing:
            self.reference_call = missing[0]
        if extra and missing:
            a, b = self._reference.ops[missing[0]], self._suspect.ops[extra[0]]
            changes = changed_settings(a.signature.arguments, b.signature.arguments, False)
            if a.name == b.name and changes:
                return extra[0], Cause.LAYOUT, "; ".join(c.describe() for c in changes[:3])
        if extra:
            return (
                extra[0],
                Cause.LAYOUT,
                "takes other elements, or another order, than the reference",
            )
        if missing:
            reason = f"the reference also applies {_listed(self._reference, missing)}"
            return nearest_call(self._trace, self._candidate, missing[0]), Cause.LAYOUT, reason
        return None


def _factor_or_none(graph: Graph, calls: list[int], cause: Cause | None) -> Cause | None:
    """The calls that one run alone makes say more than the values: a norm is near a factor."""
    if all(
        constant_factor(graph, c, graph.calls[c].outputs[0])
        for c in calls
        if graph.calls[c].outputs
    ):
        return Cause.FACTOR
    is_norm = any("norm" in graph.ops[c].name or graph.ops[c].name == "rsqrt" for c in calls)
    return None if is_norm and graph.calls[calls[-1]].module != NONE else cause


def _has_agreed(side: KnownValues, value: int) -> bool:
    known = side.of(value)
    return bool(side.compared[value] and known and not known.excesses)


def _have_equal_shapes(graphs: tuple[Graph, Graph], *calls: int) -> bool:
    theirs, ours = (
        [g.elements[v].shape for v in g.calls[c].inputs] for g, c in zip(graphs, calls, strict=True)
    )
    return theirs == ours


def _listed(graph: Graph, calls: list[int]) -> str:
    names = list(dict.fromkeys(call_name(graph, call) for call in calls))
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
