"""Judges one pair of calls that only look at values: module edges, weights, saved values."""

from trainprobe.analysis.differences import Difference, Site
from trainprobe.analysis.inquiry import Inquiry, Pair
from trainprobe.analysis.settings import Changed, changed_settings
from trainprobe.numerics.distance import FLOOR
from trainprobe.numerics.rounding import SAFETY
from trainprobe.schema.findings import Cause
from trainprobe.schema.records import NONE, Kind, Phase

# A difference that reaches one of these has changed the training.
_FINAL = (Kind.PARAMETER, Kind.GRADIENT, Kind.SAVED, Kind.SAVED_GRADIENT)


class BoundaryJudge:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._reference, self._suspect = inquiry.graphs
        self.last_difference = NONE  # the suspect's last call at which final values differ
        self.differing_scopes: set[int] = set()
        self.output_error: float | None = None
        self.unreadable = 0  # outputs and gradients that one run has no fingerprint of
        self.compared = 0

    def judge(self, calls: Pair) -> None:
        inquiry, suspect = self._inquiry, self._suspect
        call, kind = suspect.calls[calls[1]], suspect.roles[calls[1]].kind
        scopes = inquiry.expectations.scopes
        if kind == Kind.ENTER:
            scopes.absorb(calls[1], inquiry.expectations.weights.of(call.module))
        is_root = kind in (Kind.ENTER, Kind.EXIT) and suspect.step.is_root_call(calls[1])
        for a, b in self._value_pairs(calls, is_root):
            found = inquiry.meet(a, b, calls)
            assert found is not None
            hashes = self._reference.hashes[a], suspect.hashes[b]
            if all(hashes):
                self.compared += 1
            elif kind == Kind.GRADIENT or (is_root and kind == Kind.EXIT):
                self.unreadable += 1
            if hashes[0] != hashes[1] or found.actual:
                self._differs(calls, kind, is_root, b, found)
        if kind == Kind.EXIT:
            self._check_module_settings(calls)
        elif kind in (Kind.OPTIMIZER, Kind.SAVED):
            self._check_scalars(calls, kind)

    def _differs(
        self, calls: Pair, kind: Kind, is_root: bool, value: int, found: Difference
    ) -> None:
        inquiry, suspect = self._inquiry, self._suspect
        call, expectations = suspect.calls[calls[1]], inquiry.expectations
        is_output = is_root and kind == Kind.EXIT
        if kind == Kind.ENTER:
            expectations.scopes.absorb(calls[1], found)
        elif kind == Kind.EXIT:
            self.differing_scopes.add(call.scope)
            expectations.scopes.absorb(suspect.calls[call.scope].scope, found)
            for lead in found.leads:
                lead.escaped |= suspect.encloses(call.scope, lead.calls[1])
        elif call.phase == Phase.PARAMETER:
            expectations.weights.absorb(call.module, found)
        if call.phase != Phase.PARAMETER and kind != Kind.GRADIENT:
            expectations.scopes.absorb(call.scope if kind == Kind.ENTER else NONE, found)
        if kind in (Kind.GRADIENT, Kind.BOUNDARY_GRADIENT):
            inquiry.history.gradient_error = max(inquiry.history.gradient_error, found.actual)
        if is_output and suspect.elements[value].is_float:
            if not found.leads and (self.output_error or 0.0) < found.actual:
                self.output_error = found.actual
        if call.phase in (Phase.INPUT, Phase.PARAMETER):
            for lead in found.leads:  # made by code outside the model, for the model
                made_outside = suspect.calls[lead.calls[1]].module == NONE
                if not lead.confirmed and made_outside and not suspect.from_model[lead.values[1]]:
                    lead.phase = call.phase
        changed_buffer = kind == Kind.BUFFER and call.phase != Phase.PARAMETER
        read_input = call.phase == Phase.INPUT and suspect.used[value]
        if kind in _FINAL or is_output or read_input or changed_buffer:
            self.last_difference = calls[1]
            inquiry.confirm(found.leads)
        if found.leads and call.phase != Phase.PARAMETER and not expectations.sees_operators:
            found.leads[0].followers += 1

    def _value_pairs(self, calls: Pair, is_root: bool) -> list[Pair]:
        """By name. Positions and names change with refactoring, so then by size alone."""
        graphs = self._inquiry.graphs
        left, right = (
            dict(zip(g.roles[c].signature.inputs, g.calls[c].inputs, strict=True))
            for g, c in zip(graphs, calls, strict=True)
        )
        if list(left) == list(right):
            return list(zip(left.values(), right.values(), strict=True))
        pairs = []
        for name in [name for name in right if name in left]:
            if (
                is_root
                or graphs[0].elements[left[name]].size == graphs[1].elements[right[name]].size
            ):
                pairs.append((left.pop(name), right.pop(name)))

        def form(side: int, value: int) -> tuple[tuple[int, ...], bool]:
            return graphs[side].elements[value].shape, graphs[side].elements[value].is_float

        for b in right.values():
            alike = [a for a in left.values() if form(0, a) == form(1, b)]
            if (
                len(alike) == 1
                and sum(form(1, other) == form(1, b) for other in right.values()) == 1
            ):
                pairs.append((alike[0], b))
        return pairs

    def _check_module_settings(self, calls: Pair) -> None:
        """Where operators are not recorded, a module's attributes are the exact evidence."""
        inquiry = self._inquiry
        if inquiry.expectations.sees_operators:
            return
        for change in module_changes(inquiry, calls):
            if isinstance(change.suspect, float) and change.gap > max(FLOOR, inquiry.roundoff):
                inquiry.evidence(calls, Cause.SETTING, reason=change.describe())

    def _check_scalars(self, calls: Pair, kind: Kind) -> None:
        inquiry = self._inquiry
        left, right = self._reference.roles[calls[0]], self._suspect.roles[calls[1]]
        changes = changed_settings(left.signature.arguments, right.signature.arguments, False)
        if kind == Kind.OPTIMIZER:
            changes = [c for c in changes if c.gap > FLOOR and not inquiry.history.updates_differ]
            if changes and left.name == right.name:
                inquiry.evidence(calls, Cause.SETTING, reason=changes[0].describe())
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
    return changed_settings(left.settings, right.settings, types_differ=False)
