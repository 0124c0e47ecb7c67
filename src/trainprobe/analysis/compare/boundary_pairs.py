"""Judges one pair of calls that only look at values: module edges, weights, saved values."""

import math

from trainprobe.analysis.compare.differences import EQUAL, Difference, Site
from trainprobe.analysis.compare.inquiry import Inquiry, Pair
from trainprobe.analysis.compare.step_results import Result, ResultKind
from trainprobe.analysis.compare.structure import qualified_name
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.arguments import Changed, changed_groups, changed_settings
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Kind

# A difference that reaches one of these has changed the training.
_FINAL = (kinds.PARAMETER, kinds.GRADIENT, kinds.SAVED, kinds.SAVED_GRADIENT)
_EDGES = (kinds.ENTER, kinds.EXIT)
_RESULTS = (kinds.GRADIENT, kinds.SAVED, kinds.SAVED_GRADIENT)


class BoundaryJudge:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._reference, self._suspect = inquiry.graphs
        self.last_difference = NONE  # the suspect's last call at which final values differ
        self.differing_scopes: set[int] = set()
        self.output_error: float | None = None
        self.compared = 0
        self.entering_error = 0.0  # the largest of the inputs', and the weights' taken together
        self._weight_squares = [0.0, 0.0]
        self._routing: set[int] | None = None

    def judge(self, calls: Pair) -> None:
        inquiry, suspect = self._inquiry, self._suspect
        call, kind = suspect.calls[calls[1]], suspect.roles[calls[1]].kind
        expectations, is_root = inquiry.expectations, False
        if kind == kinds.ENTER:
            expectations.scopes.absorb(calls[1], expectations.weights.of(call.module))
            self._notice_routing(calls[1])
        if kind in _EDGES:
            entry = call if kind == kinds.ENTER else suspect.calls[call.scope]
            is_root = entry.scope == NONE and suspect.step.is_root_call(calls[1])
        for a, b in self._value_pairs(calls, is_root):
            lent = kind == kinds.ENTER and self._judge_displaced(calls, a, b)
            found = inquiry.meet(a, b, calls)
            assert found is not None
            if lent:
                inquiry.reference.known[a] = found
            theirs, ours = self._reference.hashes[a], suspect.hashes[b]
            self.compared += bool(theirs and ours)
            inquiry.history.has_results |= kind == kinds.EXIT and bool(theirs and ours)
            if is_root or kind in _RESULTS:
                inquiry.results.append(self._result(calls, (a, b)))
            if theirs != ours or found.actual:
                self._differs(calls, kind, is_root, b, found)
        if kind == suspect.counted_kind:
            known = (inquiry.suspect.known[value] for value in call.inputs)
            inquiry.agreeing += not any(each and each.leads for each in known)
        if kind == kinds.EXIT:
            self._check_module_settings(calls)
            results = (inquiry.suspect.known[value] for value in call.inputs)
            # A port's modules may end elsewhere, as a Dense does that holds its activation.
            if is_root and inquiry.is_port and not any(each and each.leads for each in results):
                expectations.scopes.forget_unconfirmed(NONE)
                inquiry.reference.forget_undone()
                inquiry.suspect.forget_undone()
        elif kind in (kinds.OPTIMIZER, kinds.SAVED):
            self._check_scalars(calls, kind)

    def _result(self, calls: Pair, values: Pair) -> Result:
        suspect = self._suspect
        call, role = suspect.calls[calls[1]], suspect.roles[calls[1]]
        if role.kind == kinds.GRADIENT:
            weight = qualified_name(suspect, calls[1])
            name = f"the gradient of {weight}"
            return Result(ResultKind.GRADIENT, name, values, calls, weight=weight)
        if role.kind not in _EDGES:
            return Result(ResultKind.SAVED, repr(call_name(suspect, calls[1])), values, calls)
        kind = ResultKind.INPUT if role.kind == kinds.ENTER else ResultKind.OUTPUT
        name = role.signature.inputs[call.inputs.index(values[1])]
        module = suspect.step.module_path(calls[1]) or "the model"
        return Result(kind, f"the {kind.value} {name!r} of {module}", values, calls)

    def _judge_displaced(self, calls: Pair, a: int, b: int) -> bool:
        """An input that was replaced ends here: nothing later could confirm its difference."""
        inquiry, own = self._inquiry, self._suspect.displaced(b)
        found = None if own == NONE else inquiry.meet(a, own, calls)
        if found is None:
            return False
        if found.actual or found.leads:
            self.last_difference = calls[1]
            inquiry.confirm(found.leads)
        inquiry.reference.known[a] = EQUAL
        return True

    def _notice_routing(self, entry: int) -> None:
        """Without operators, a tipped choice shows only as other numbers of rows handed on."""
        inquiry, suspect = self._inquiry, self._suspect
        if inquiry.expectations.sees_operators:
            return
        if self._routing is None:
            self._routing = set()
            for index, other in enumerate(inquiry.alignment.suspect.partner):
                if other != NONE and suspect.roles[index].kind == kinds.ENTER:
                    rows = [
                        [graph.elements[value].shape[:1] for value in graph.calls[call].inputs[:1]]
                        for graph, call in zip(inquiry.graphs, (other, index), strict=True)
                    ]
                    if all(rows) and rows[0] != rows[1]:
                        self._routing.add(suspect.calls[index].scope)
        scope = suspect.calls[entry].scope
        if scope != NONE and scope in self._routing:
            seen = inquiry.expectations.scopes.of(scope)
            if seen.explained and not seen.leads:
                inquiry.shake(scope)
                inquiry.choices_differ = True

    def _differs(
        self, calls: Pair, kind: Kind, is_root: bool, value: int, found: Difference
    ) -> None:
        inquiry, suspect = self._inquiry, self._suspect
        call, expectations = suspect.calls[calls[1]], inquiry.expectations
        is_output = is_root and kind == kinds.EXIT
        # All of them are of this step.
        open_leads = [lead for lead in found.leads if not lead.confirmed] if found.leads else ()
        if is_output and self._weight_squares[1]:
            weights = math.sqrt(self._weight_squares[0] / self._weight_squares[1])
            self.entering_error = max(self.entering_error, weights)
        if call.phase == phases.INPUT:
            self.entering_error = max(self.entering_error, found.actual)
        if kind == kinds.ENTER:
            expectations.scopes.absorb(calls[1], found)
        elif kind == kinds.EXIT:
            self.differing_scopes.add(call.scope)
            if inquiry.has_dump and not (found.leads or expectations.sees_operators):
                expectations.ambient.note(found.actual, call.phase)
            expectations.scopes.absorb(suspect.calls[call.scope].scope, found)
            for lead in open_leads:
                lead.escaped |= suspect.encloses(call.scope, lead.calls[1])
        elif call.phase == phases.PARAMETER:
            expectations.weights.absorb(call.module, found)
            self._weight_squares[0] += (found.actual * found.norm) ** 2
            self._weight_squares[1] += found.norm**2
        if call.phase != phases.PARAMETER and kind != kinds.GRADIENT:
            expectations.scopes.absorb(call.scope if kind == kinds.ENTER else NONE, found)
        if kind in (kinds.GRADIENT, kinds.BOUNDARY_GRADIENT):
            if found.actual > inquiry.history.gradient_error:
                inquiry.history.gradient_error = found.actual
        if kind == kinds.GRADIENT and not (expectations.sees_operators or inquiry.has_dump):
            self._confirm_by_gradient(calls[1], value, found)
        if is_output and suspect.elements[value].is_float:
            if not found.leads and (self.output_error or 0.0) < found.actual:
                self.output_error = found.actual
        if call.phase in (phases.INPUT, phases.PARAMETER):
            for lead in open_leads:  # made by code outside the model, for the model
                made_outside = lead.calls == calls or suspect.calls[lead.calls[1]].module == NONE
                if made_outside and not suspect.from_model[lead.values[1]]:
                    lead.phase = call.phase
        changed_buffer = kind == kinds.BUFFER and call.phase != phases.PARAMETER
        read_input = call.phase == phases.INPUT and suspect.used[value]
        if kind in _FINAL or is_output or read_input or changed_buffer:
            self.last_difference = calls[1]
            inquiry.confirm(found.leads)
        if found.leads and call.phase != phases.PARAMETER and not expectations.sees_operators:
            found.leads[0].followers += 1

    def _confirm_by_gradient(self, index: int, value: int, found: Difference) -> None:
        """A wrong gradient at a module's edge widens every later bound, and seems undone by any
        other branch that agrees. So that module's weights are held to the bound from before."""
        inquiry, suspect = self._inquiry, self._suspect
        for lead in inquiry.suspicions:
            if suspect.roles[lead.calls[1]].kind != kinds.BOUNDARY_GRADIENT or not lead.bound:
                continue
            module, edge = suspect.calls[index].module, suspect.calls[lead.calls[1]].module
            while module not in (NONE, edge):
                module = suspect.step.tables.modules[module].parent
            gain = inquiry.expectations.cancellation(inquiry.suspect, value, index)
            if module == edge and found.actual > SAFETY * gain * lead.bound:
                lead.confirmed, found.leads = True, found.leads or (lead,)

    def _value_pairs(self, calls: Pair, is_root: bool) -> list[Pair]:
        reference, suspect = self._reference, self._suspect
        lefts, rights = reference.calls[calls[0]].inputs, suspect.calls[calls[1]].inputs
        names = reference.roles[calls[0]].signature.inputs, suspect.roles[calls[1]].signature.inputs
        if len(rights) == 1 and names[0] == names[1]:
            theirs, ours = reference.elements[lefts[0]], suspect.elements[rights[0]]
            if theirs.size == ours.size and theirs.is_float == ours.is_float:
                return [(lefts[0], rights[0])]
        return self._pairs_by_name(calls, is_root)

    def _pairs_by_name(self, calls: Pair, is_root: bool) -> list[Pair]:
        """Positions and names change with refactoring, so what is left goes by size alone."""
        graphs = self._inquiry.graphs
        left, right = (
            dict(zip(g.roles[c].signature.inputs, g.calls[c].inputs, strict=True))
            for g, c in zip(graphs, calls, strict=True)
        )

        def form(side: int, value: int) -> tuple[int, bool]:
            return graphs[side].elements[value].size, graphs[side].elements[value].is_float

        # Between inner modules, one name may carry a mask of flags here and of fills there.
        pairs = [
            (left.pop(name), right.pop(name))
            for name in list(right)
            if name in left and (is_root or form(0, left[name]) == form(1, right[name]))
        ]
        for b in right.values():
            alike = [a for a in left.values() if form(0, a) == form(1, b)]
            if (
                len(alike) == 1
                and sum(form(1, other) == form(1, b) for other in right.values()) == 1
            ):
                pairs.append((alike[0], b))
        return pairs

    def _check_module_settings(self, calls: Pair) -> None:
        """A module's attributes are exact evidence where its operators cannot be paired."""
        inquiry, suspect = self._inquiry, self._suspect
        scope = suspect.calls[calls[1]].scope
        if inquiry.expectations.sees_operators and scope not in inquiry.alignment.rewritten:
            return
        for change in module_changes(inquiry, calls):
            if isinstance(change.suspect, float) and change.gap > max(FLOOR, inquiry.roundoff):
                user = calls[1]
                if inquiry.expectations.sees_operators:
                    user = self._call_using(change.suspect, scope, calls[1])
                if user != NONE:
                    inquiry.evidence(calls, Cause.SETTING, reason=change.describe(), blamed=user)

    def _call_using(self, scalar: float, scope: int, end: int) -> int:
        """An unmatched call directly inside `scope` that has `scalar` as an argument."""
        suspect, partner = self._suspect, self._inquiry.alignment.suspect.partner
        for index in range(scope + 1, end):
            if suspect.calls[index].scope == scope and partner[index] == NONE:
                if scalar in suspect.roles[index].signature.arguments.values():
                    return index
        return NONE

    def _check_scalars(self, calls: Pair, kind: Kind) -> None:
        inquiry = self._inquiry
        left, right = self._reference.roles[calls[0]], self._suspect.roles[calls[1]]
        changes = changed_settings(left.signature.arguments, right.signature.arguments, False)
        if kind == kinds.OPTIMIZER:
            settings = left.signature.arguments, right.signature.arguments
            if inquiry.is_port:
                changes = changed_groups(*settings)
            decays = any(v for name, v in settings[1].items() if name.endswith(".weight_decay"))
            reasons = [
                change.describe()
                for change in changes
                if change.gap > FLOOR and (decays or "decoupled" not in change.name)
            ]
            if len({any(".betas" in name for name in each) for each in settings}) == 2:
                reasons = [f"the reference uses {left.name}"]
            if reasons and not inquiry.history.updates_differ:
                inquiry.evidence(calls, Cause.SETTING, reason=reasons[0])
            return
        # A saved number is often a loss or a norm that Python has read.
        seen = inquiry.expectations.scopes.of(NONE)
        tolerance = 2 * SAFETY * (seen.actual + inquiry.roundoff) if seen.actual else FLOOR
        for change in changes:
            if isinstance(change.suspect, float) and change.gap <= tolerance:
                inquiry.rounded = True
            elif not (seen.tipped or seen.leads):
                lead = inquiry.suspicion(
                    Site.FACT, calls, cause=Cause.INPUT, reason=change.describe()
                )
                lead.confirmed = True
                return


def module_changes(inquiry: Inquiry, calls: Pair) -> list[Changed]:
    """The attributes that differ between the modules of two calls."""
    modules = [graph.calls[call].module for graph, call in zip(inquiry.graphs, calls, strict=True)]
    if NONE in modules:
        return []
    left, right = (g.step.tables.modules[m] for g, m in zip(inquiry.graphs, modules, strict=True))
    changes = changed_settings(left.settings, right.settings, types_differ=False)
    # MindSpore's momentum of 0.9 is PyTorch's 0.1 but for the last bit.
    return [each for each in changes if not 0 < each.gap < 1e-12]
