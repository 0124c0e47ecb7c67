"""What to expect of values that no recorded call computed."""

import math
import statistics

from msgspec.structs import replace

from trainprobe.analysis.compare.ambient import Ambient
from trainprobe.analysis.compare.differences import Difference, History, Leads, Route, joined
from trainprobe.analysis.compare.propagation import CAST, Propagation
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.rounding import LINEAR_LIMIT, SAFETY
from trainprobe.schema.records import NONE, Kind, Origin, Phase

# Code that was not recorded may amplify what enters it. With the safety factor on routes, the
# bound is 8 times the largest error that its module has seen.
_HIDDEN_GAIN = 2.0
# Calls left out by a selection may be a whole network.
_UNRECORDED_GAIN = 8.0


class Surroundings:
    """The largest errors that each open module call has seen, for judging hidden code."""

    def __init__(self) -> None:
        self._seen: dict[int, Difference] = {}

    def absorb(self, key: int, difference: Difference) -> None:
        seen = self._seen.get(key)
        if seen is None:
            seen = self._seen[key] = Difference(0.0, 0.0)
        if difference.actual > seen.actual:
            seen.actual = difference.actual
        if difference.explained > seen.explained:
            seen.explained = difference.explained
        seen.tipped |= difference.tipped
        if difference.leads:
            seen.leads = joined(seen.leads, difference.leads)

    def forget_unconfirmed(self, key: int) -> None:
        seen = self._seen.get(key)
        if seen and not any(lead.confirmed for lead in seen.leads):
            seen.leads, seen.actual = (), seen.explained

    def of(self, key: int) -> Difference:
        return self._seen.get(key) or Difference(0.0, 0.0)


class Expectations:
    def __init__(
        self, history: History, roundoff: float, has_operators: tuple[bool, bool], has_dump: bool
    ) -> None:
        """`roundoff` is that of the narrower run's working type."""
        self.history, self._has_operators = history, has_operators
        self.sees_operators = all(has_operators)
        self._roundoff = max(roundoff, FLOOR)
        self.scopes, self.weights = Surroundings(), Surroundings()
        self._has_dump, self.ambient = has_dump, Ambient(self._roundoff, history.output_error)
        self._gradients: dict[int, tuple[dict[int, float], float]] = {}
        self.scope = NONE  # the suspect's module call that the sweep is in

    def __call__(self, side: Propagation, value: int, call: int) -> Difference:
        graph, history = side.graph, self.history
        record, phase, kind = graph.values[value], graph.calls[call].phase, graph.roles[call].kind
        if graph.displaced(value) != NONE:
            return self._source(side, value, Phase.PARAMETER)  # only loaded and cast
        earlier, fingerprint = self._earlier(side, value, call)
        if earlier is not None and fingerprint[:8] in (b"", graph.hashes[value]):
            return earlier
        if earlier is not None and not graph.hashes[value]:
            return earlier
        is_state = kind in (Kind.PARAMETER, Kind.BUFFER)
        if earlier is not None and kind in (Kind.PARAMETER, Kind.STATE):
            return self._hidden_update(side, value, earlier, fingerprint)
        if record.origin == Origin.CARRIED and earlier is None and phase != Phase.INPUT:
            if phase != Phase.FORWARD or history.unseen_steps or self._has_dump:
                return Difference(0.0, 0.0, Route.UNKNOWN, history.causes)
            error = _HIDDEN_GAIN * (history.output_error + self._roundoff)  # a state, a cache
            return Difference(error, error, Route.OPAQUE, history.causes, history.tipped)
        if history.unseen_steps and earlier is None and (is_state or phase == Phase.OPTIMIZER):
            return Difference(0.0, 0.0, Route.UNKNOWN, history.causes)
        if record.origin == Origin.UNRECORDED and self._has_dump:
            return self._between_entries(side, value, call)
        if record.origin == Origin.UNRECORDED:
            return self._unrecorded(phase)
        from_outside = phase in (Phase.INPUT, Phase.PARAMETER) or self._has_operators[side.index]
        from_outside &= not graph.is_from_compiled(value, call)
        if record.origin == Origin.EXTERNAL and earlier is None and from_outside:
            seen = self.scopes.of(self.scope)
            is_next_batch = phase == Phase.OPTIMIZER and not graph.elements[value].is_float
            if phase in (Phase.INPUT, Phase.PARAMETER) or is_next_batch or not seen.actual:
                return self._source(side, value, phase)
        hidden = self._hidden(phase, earlier)
        if kind == Kind.GRADIENT:
            gain = self.cancellation(side, value, call)
            hidden.actual, hidden.explained = gain * hidden.actual, gain * hidden.explained
        return hidden

    def most_in_a_port(self, side: Propagation, value: int, call: int) -> float:
        """Few operators of two frameworks pair, and over long routes predictions grow until they
        allow anything. So no more is allowed than a kink makes of the errors measured so far."""
        graph, seen = side.graph, (self.scopes.of(NONE), self.scopes.of(self.scope))
        is_flowing = graph.calls[call].phase in (Phase.FORWARD, Phase.BACKWARD)
        if not is_flowing or any(each.tipped for each in seen) or side.is_noise(value):
            return math.inf
        most = SAFETY * math.sqrt(max(each.explained for each in seen) + self._roundoff)
        if graph.roles[call].kind == Kind.GRADIENT:
            most *= self.cancellation(side, value, call)
        return most if most < LINEAR_LIMIT else math.inf

    def _between_entries(self, side: Propagation, value: int, call: int) -> Difference:
        """A dump's calls lie close together, with views and sums of gradients between them."""
        graph = side.graph
        error = self.ambient.bound(graph.calls[call].phase) / SAFETY
        if graph.roles[call].kind == Kind.GRADIENT:
            error *= self.cancellation(side, value, call)
        elif graph.roles[call].kind in (Kind.SAVED, Kind.SAVED_GRADIENT):
            error = max(error, self._unrecorded(graph.calls[call].phase).explained)
        around = self.scopes.of(NONE), self.scopes.of(self.scope)
        leads = joined(joined(around[1].leads, around[0].leads), self.history.causes)
        actual = max(error, *(each.actual for each in around)) if leads else error
        is_exact = not (graph.elements[value].is_float or self.ambient.level())
        return Difference(0.0 if is_exact else actual, error, Route.OPAQUE, leads)

    def cancellation(self, side: Propagation, value: int, call: int) -> float:
        """A gradient far below its neighbours, as of a bias before a norm, is only noise."""
        if side.index not in self._gradients:
            graph, sizes = side.graph, []
            largest: dict[int, float] = {}
            for record, role in zip(graph.calls, graph.roles, strict=True):
                if role.kind == Kind.GRADIENT and (found := side.operand(record.inputs[0], "")):
                    largest[record.module] = max(largest.get(record.module, 0.0), found.norm)
                    sizes.append(found.rms if found.size else 0.0)
            self._gradients[side.index] = largest, statistics.median(sizes or [0.0])
        largest, usual_rms = self._gradients[side.index]
        own = side.operand(value, "")
        if own is None or not own.norm:
            return 1.0
        return max(1.0, largest[side.graph.calls[call].module] / own.norm, usual_rms / own.rms)

    def _earlier(self, side: Propagation, value: int, call: int) -> tuple[Difference | None, bytes]:
        """What the same memory held when it was last looked at."""
        record, history = side.graph.values[value], self.history
        if record.origin == Origin.REFRESHED and record.sources:
            source = record.sources[0]
            if side.graph.calls[call].phase != Phase.INPUT:  # else a reused batch buffer
                return side.get(source, call), side.graph.values[source].fingerprint
        elif 0 <= record.prior < len(history.values[side.index]):
            fingerprint = history.fingerprints[side.index][record.prior]
            refilled = fingerprint[:8] not in (b"", side.graph.hashes[value])
            if not (refilled and side.graph.calls[call].phase == Phase.INPUT):
                return history.values[side.index][record.prior], fingerprint
        return None, b""

    def _source(self, side: Propagation, value: int, phase: Phase) -> Difference:
        element, found = side.graph.elements[value], side.statistics(value)
        lost = CAST * element.roundoff
        if found and found[0]:
            lost += min(element.spacing * math.sqrt(element.size) / found[0], 1.0)
        if phase == Phase.PARAMETER and not self._has_operators[side.index]:
            lost += self.history.weight_error  # a model that is first called now may be an average
        # Inputs are often computed, on whatever device; weights are only loaded and cast.
        route = Route.SOURCE if phase == Phase.PARAMETER else Route.OPAQUE
        if phase == Phase.INPUT and not self._has_operators[side.index]:
            seen = self.scopes.of(NONE)  # it may have been made from an earlier output
            made = max(lost, seen.explained) if element.is_float else 0.0
            may_be_sampled = not element.is_float and seen.explained > 4 * FLOOR
            return Difference(made, made, route, seen.leads, tipped=may_be_sampled)
        return Difference(lost, lost, route, fresh=True)

    def _hidden(self, phase: Phase, earlier: Difference | None) -> Difference:
        seen = self.scopes.of(NONE if phase != Phase.FORWARD else self.scope)
        earlier = earlier or Difference(0.0, 0.0)
        added = self._roundoff
        if phase != Phase.FORWARD:  # a kink turns an error e in forward into sqrt(e)
            added += math.sqrt(seen.explained) / 4 if seen.explained else 0.0
        return Difference(
            _HIDDEN_GAIN * (max(seen.actual, earlier.actual) + added),
            _HIDDEN_GAIN * (max(seen.explained, earlier.explained) + added),
            Route.OPAQUE,
            joined(seen.leads, earlier.leads),
            seen.tipped,
        )

    def _unrecorded(self, phase: Phase) -> Difference:
        seen = self.scopes.of(NONE)
        base = self._roundoff if phase != Phase.BACKWARD else math.sqrt(self._roundoff) / 4
        drift = math.sqrt(self.history.gradient_error) if self.history.last_step >= 0 else 0.0
        explained = max(_UNRECORDED_GAIN * base, seen.explained, drift / 4)
        route = Route.UNKNOWN if self.history.unseen_steps else Route.OPAQUE
        leads: Leads = joined(seen.leads, self.history.causes)
        return Difference(max(explained, seen.actual), explained, route, leads)

    def _hidden_update(
        self, side: Propagation, value: int, earlier: Difference, before: bytes
    ) -> Difference:
        """A weight changed where no operator was seen. The change itself limits the damage."""
        graph = side.graph
        moved = relative_distance(decode(before), graph.fingerprint(value))
        # Where gradients differ at all, Adam may take whole steps in other directions.
        share = 1.0 if self.history.gradient_error or self.history.updates_differ else FLOOR
        added = share * moved + graph.elements[value].roundoff
        record, norms = graph.values[value], (decode(before).norm, graph.fingerprint(value).norm)
        is_late = record.prior in self.history.updated[side.index]
        if (is_late or graph.updated_weights.intersection(record.sources)) and all(norms):
            # The optimizer has had its turn, so this is clipping or the like, of the same error.
            shrunk = max(norms[0] / norms[1], 1.0)
            added = (_HIDDEN_GAIN * shrunk - 1) * earlier.explained + graph.elements[value].roundoff
        leads = joined(earlier.leads, self.scopes.of(NONE).leads)
        if self.history.is_port:  # what the gradients have not confirmed has not reached it
            leads = tuple(lead for lead in leads if lead.confirmed)
        explained = min(earlier.explained + added, 1.0)
        return replace(earlier, actual=max(earlier.actual, explained), explained=explained,
                       route=Route.OPAQUE, leads=leads, length=0)  # fmt: skip
