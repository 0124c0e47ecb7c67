"""Finds the first NaN or Inf that does harm: one that reaches a loss, a gradient or a weight."""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from trainprobe.analysis.compare.align.persistent import Persistent, persistent_tensors
from trainprobe.analysis.graph.compiled import (
    backward_unit,
    compiled_culprit,
    compiled_exits,
    gradient_taps,
    unit_of_gradient,
)
from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.culprits import call_name, make_culprit
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.nonfinite.origins import Lineage, Origins
from trainprobe.numerics.fingerprint import Fingerprint, decode, has_nonfinite
from trainprobe.numerics.statistics import has_sketch
from trainprobe.operators import Role, lookup
from trainprobe.schema.dtypes import float_format
from trainprobe.schema.findings import Cause, Coverage, Culprit
from trainprobe.schema.records import (
    COLLECTIVE,
    GRAD_ENABLED,
    NONE,
    OTHER_THREAD,
    Kind,
    Phase,
    StepPart,
)
from trainprobe.schema.run import Step

# A scaler halves its scale at each skip. After this many, even 2**24 has fallen below 1.
_HOPELESS_SKIPS = 25
_MOST_HANDED = 64
_MOST_SIGNATURES = 20_000  # an optimizer's scalars make new ones in every step
_MOST_OUTLINES, _MOST_KEPT_GRAPHS = 1024, 4  # a lineage holds its whole step


class Stop(NamedTuple):
    step: int
    call: int
    module: str
    phase: str
    op: str


class Trail(NamedTuple):
    """The way of a NaN or Inf through one rank: the first call of each module that computes with
    it. Views and copies only hand it on."""

    rank: int
    stops: list[Stop]
    target: str
    is_origin: bool = True  # otherwise it arrives from another rank


def outline(parts: list[StepPart]) -> Hashable:
    """Equal for steps of the same size that have NaNs and infinities in the same values."""
    fingerprints = [value.fingerprint for part in parts for value in part.values]
    for part in parts:
        for value, fingerprint in part.fingerprints:
            fingerprints[value] = fingerprint
    nonfinite = tuple(
        (value, found.nan > 0, found.posinf > 0, math.isnan(found.minimum))
        for value, each in enumerate(fingerprints)
        if len(each) > 8 and has_nonfinite(each) and (found := decode(each))
    )
    calls, notes = sum(len(part.calls) for part in parts), sum(len(part.notes) for part in parts)
    return calls, notes, len(fingerprints), fingerprints.count(b""), nonfinite


class NonfiniteSearch:
    """Fed one rank's steps in order."""

    def __init__(self, coverage: Coverage) -> None:
        self._coverage, self._catalogue = coverage, Catalogue()
        self._earlier: tuple[int, dict[int, Lineage]] = (-1, {})
        self._skips: list[Culprit] = []  # of the latest steps in a row
        self._unapplied: Culprit | None = None
        self.skipped_steps = self.unreadable = 0
        self.arrived = False  # whether the latest culprit only received it from another rank
        self.origin: Lineage | None = None
        # The latest that originated on this rank and were sent, each with the value's hash.
        self.handed: deque[tuple[Culprit, bytes]] = deque(maxlen=_MOST_HANDED)
        self.trails: deque[tuple[Culprit, Trail]] = deque(maxlen=2 * _MOST_HANDED)
        # By outline: the calls that were counted and compared, and the lineages.
        self._harmless: dict[Hashable, tuple[int, int, dict[int, Lineage]]] = {}

    def repeat(self, number: int, outline: Hashable) -> bool:
        """Takes a step as read, if one with its outline was harmless. Harm would be a NaN or an
        infinity in a loss, a gradient or a weight, where that step had none."""
        if outline not in self._harmless or self._skips:
            return False
        calls, compared, lineages = self._harmless[outline]
        self._coverage.steps += 1
        self._coverage.calls += calls
        self._coverage.compared += compared
        self._earlier = number, lineages
        return True

    def add(self, step: Step, outline: Hashable = None) -> Culprit | None:
        if len(self._catalogue.ops) > _MOST_SIGNATURES:
            self._catalogue = Catalogue()
        graph, coverage = Graph(step, self._catalogue), self._coverage
        before = coverage.calls, coverage.compared
        self._count(graph)
        earlier = self._earlier[1] if self._earlier[0] == step.number - 1 else {}
        origins = Origins(graph, earlier)
        self._earlier = step.number, origins.lineages
        self._note_handed(graph, origins.lineages)
        harms = []
        if origins.lineages:
            harms = [*_harms(graph, origins.lineages), *_persistent_harms(graph, origins.lineages)]
            for lineage, is_certain in _losses_that_are_views(graph, origins.lineages):
                harms += [(lineage, "the loss", False)] * is_certain
                self.unreadable += not is_certain
        if outline is not None and not harms:
            if len(self._harmless) >= (_MOST_KEPT_GRAPHS if origins.lineages else _MOST_OUTLINES):
                self._harmless.clear()
            counts = coverage.calls - before[0], coverage.compared - before[1]
            self._harmless[outline] = *counts, origins.lineages
        scaled = bool(step.end and step.end.scaled) or any("_amp_" in r.name for r in graph.ops)
        updates = any(role.kind == Kind.OPTIMIZER for role in graph.ops)
        excused = None
        self.skipped_steps += self._unapplied is not None and not harms
        self._unapplied = None
        for lineage, target, persistent in harms:
            origin = lineage.origin()
            call = origin.graph.calls[origin.call]
            is_scaling = call.module == NONE and origin.graph.ops[origin.call].name == "mul"
            passing = not persistent and (call.phase > Phase.FORWARD or is_scaling)
            if passing and (scaled or (graph.working_dtype == "float16" and not updates)):
                excused = excused or self._culprit(lineage, target)
            else:
                return self._culprit(lineage, target)
        self._skips = [*self._skips, excused] if excused else []
        if excused and not scaled:  # a trainer's own scaler, if the run goes on unharmed
            self._unapplied = excused
        self.skipped_steps += bool(excused and scaled)
        return self._skips[0] if len(self._skips) == _HOPELESS_SKIPS else None

    def finish(self) -> Culprit | None:
        return self._unapplied

    def _note_handed(self, graph: Graph, lineages: dict[int, Lineage]) -> None:
        sent = (value for each in graph.step.transfers for value in each.sent if value in lineages)
        origins = {
            id(lineages[v].origin()): v for v in reversed(list(sent)) if not lineages[v].deliberate
        }
        for value in list(origins.values())[-4:]:
            culprit = self._culprit(lineages[value], "other ranks")
            if not self.arrived:
                self.handed.append((culprit, graph.hashes[value]))

    def _count(self, graph: Graph) -> None:
        self._coverage.steps += 1
        notes = graph.step.notes
        self.unreadable += any(n.topic == "checksums" or n.text == OTHER_THREAD for n in notes)
        for call, role in zip(graph.calls, graph.ops, strict=True):
            if role.kind == graph.counted_kind and not role.is_copy:
                self._coverage.calls += 1
                seen = any(graph.hashes[value] for value in call.outputs or call.inputs)
                self._coverage.compared += seen or not (call.outputs or call.inputs)
            if role.kind == Kind.GRADIENT or (
                role.kind == Kind.EXIT and graph.calls[call.scope].phase == Phase.INPUT
            ):
                self.unreadable += not all(graph.hashes[value] for value in call.inputs)

    def _culprit(self, lineage: Lineage, target: str) -> Culprit:
        trail = Trail(lineage.graph.step.rank, _stops(lineage), target)
        culprit = self._origin_of(lineage, _path(trail))
        self.trails.append((culprit, trail))
        return culprit

    def _origin_of(self, lineage: Lineage, path: str) -> Culprit:
        self.origin = origin = lineage.origin()
        graph, index = origin.graph, origin.call
        call, role = graph.calls[index], graph.ops[index]
        self.arrived = bool(role.signature.traits & COLLECTIVE)
        element, phase = graph.elements[origin.value], call.phase
        what = f"{_counts(origin.found)} of {counted(element.size, 'element')}"
        cause = Cause.NAN if origin.found.nan else Cause.OVERFLOW
        details = []
        if graph.is_from_compiled(origin.value, index):
            return _origin_in_compiled_code(origin, cause, what, path)
        if role.kind == Kind.OPERATOR and graph.producers[origin.value] != NONE:
            inputs = [(role.signature.inputs[slot], call.inputs[slot]) for slot in role.read]
            if Role.ATTENTION in role.roles:  # a logsumexp's padding explains nothing
                inputs = [each for each in inputs if not each[0].endswith(("lse", "sumexp"))]
            known = [
                (name, graph.fingerprint(value)) for name, value in inputs if graph.hashes[value]
            ]
            hint, divides = _hint(
                role.name, [found for _, found in known], origin.found, element.dtype
            )
            if role.name == "div" and role.signature.arguments.get("other") == 0:
                hint, divides = ": a division by zero", True
            cause = Cause.NAN if divides else cause
            reason = f"makes {what}{hint}"
            details = [f"input {name}: {_summary(found)}" for name, found in known[:4]]
            if self.arrived:
                cause, reason = Cause.UNRECORDED, f"{what} arrive from another rank"
            elif (
                call.module == NONE
                and not graph.from_model[origin.value]
                and _enters_model(lineage)
            ):
                cause, phase = Cause.INPUT, Phase.INPUT
        elif phase == Phase.PARAMETER:
            cause, reason = (
                Cause.WEIGHTS,
                f"{graph.qualified_name(index)} holds {what} from the start",
            )
        elif phase == Phase.INPUT or role.kind == Kind.OPERATOR:
            name = role.signature.inputs[call.inputs.index(origin.value)]
            cause, reason = Cause.INPUT, f"{name} arrives with {what}"
        elif role.kind == Kind.STATE:
            reason = f"{graph.qualified_name(index)} holds {what}, and all before it was finite"
        else:
            reason = f"has {what}, and all before it was finite"
        details.append(f"path: {path}")
        saved = graph.step.saved(origin.value) is not None
        culprit = make_culprit(graph, index, cause, reason, phase, saved, details=tuple(details))
        if phase == Phase.INPUT and graph is not lineage.graph:
            # The next batch is prepared before its step begins.
            culprit = replace(culprit, step=lineage.graph.step.number, call=NONE)
        return culprit


def _origin_in_compiled_code(origin: Lineage, cause: Cause, what: str, path: str) -> Culprit:
    graph, unit = origin.graph, origin.call
    if graph.calls[unit].phase == Phase.BACKWARD:
        unit = backward_unit(graph, compiled_exits(graph), unit, graph.has_nonfinite)
        bad = (i for i in gradient_taps(graph) if graph.has_nonfinite(graph.calls[i].inputs[0]))
        inner = next((unit_of_gradient(graph, tap) for tap in bad), NONE)
        unit = unit if inner == NONE else inner
    reason = f"code that ran under torch.compile makes {what}"
    return compiled_culprit([graph], unit, origin.call, cause, reason, details=(f"path: {path}",))


def _harms(graph: Graph, lineages: dict[int, Lineage]) -> Iterator[tuple[Lineage, str, bool]]:
    """Each harmful value, what it is, and whether it outlives a skipped update."""
    passed_on = bytearray(len(graph.values))  # read by a call that computes a float from it
    for call, role in zip(graph.calls, graph.ops, strict=True):
        if role.kind == Kind.OPERATOR and call.phase == Phase.FORWARD:
            if (
                any(graph.elements[value].is_float for value in call.outputs)
                and role.name != "detach"
            ):
                for slot in role.read or range(len(call.inputs) * role.is_copy):
                    passed_on[call.inputs[slot]] = True
    trains = any(call.phase == Phase.BACKWARD for call in graph.calls)
    has_gradients = any(role.kind == Kind.GRADIENT for role in graph.ops)
    from_outputs: set[int] = set()  # lineages that a model has returned
    for index, (call, role) in enumerate(zip(graph.calls, graph.ops, strict=True)):
        for value in call.outputs if role.kind == Kind.OPERATOR else call.inputs:
            lineage = lineages.get(value)
            if lineage is None or lineage.deliberate:
                continue
            is_scalar, learns = (
                graph.elements[value].size == 1,
                role.signature.traits & GRAD_ENABLED,
            )
            if role.kind == Kind.SAVED and graph.step.is_dump:
                yield lineage, role.name, True  # saved values are all that such a dump has
            elif role.kind == Kind.GRADIENT:
                yield lineage, f"the gradient of {graph.qualified_name(index)}", False
            elif role.kind == Kind.PARAMETER or (
                role.kind == Kind.BUFFER
                and call.phase != Phase.PARAMETER
                and lineage.origin().graph.ops[lineage.origin().call].kind != Kind.BUFFER
            ):
                yield lineage, graph.qualified_name(index), True
            elif role.kind == Kind.EXIT and graph.step.is_root_call(index):
                from_outputs.add(id(lineage))
                if not passed_on[value] and (is_scalar or not (trains and learns)):
                    yield lineage, "the loss" if is_scalar else "the model's output", False
            elif role.kind == Kind.OPERATOR and call.phase == Phase.BACKWARD:
                if not (has_gradients or graph.used[value] or call.flags):
                    yield lineage, "a gradient", False
            elif role.kind == Kind.OPERATOR and call.module == NONE:
                if id(lineage.parent) in from_outputs:
                    from_outputs.add(id(lineage))
                is_loss = is_scalar and learns and role.signature.requires_grad
                is_result = not trains or (id(lineage) in from_outputs and not learns)
                if not passed_on[value] and graph.from_model[value] and (is_loss or is_result):
                    yield lineage, "the loss" if is_scalar else "a result", False


def _losses_that_are_views(
    graph: Graph, lineages: dict[int, Lineage]
) -> Iterator[tuple[Lineage, bool]]:
    """Backward starts from `out[0]` without reading it. So all that is known is whether some
    elements of `out` are not finite, or all."""
    for call in graph.calls_where(lambda op: op.name == "ones_like"):
        record = graph.calls[call]
        if record.module == NONE and record.inputs and not graph.hashes[value := record.inputs[0]]:
            is_scalar = graph.elements[value].size == 1
            while not graph.hashes[value] and len(parents := graph.parents(value)) == 1:
                value = parents[0]
            if is_scalar and (lineage := lineages.get(value)) and not lineage.deliberate:
                found = lineage.found
                yield lineage, found.nan + found.posinf + found.neginf == graph.elements[value].size


def _persistent_harms(
    graph: Graph, lineages: dict[int, Lineage]
) -> Iterator[tuple[Lineage, str, bool]]:
    """What the step leaves in weights, optimizer state and other tensors that outlive it."""
    gradients = (graph.calls[index].inputs[0] for index in graph.by_kind[Kind.GRADIENT])
    is_skipped = graph.step.end and graph.step.end.skipped
    has_overflowed = is_skipped or any(map(graph.has_nonfinite, gradients))
    for tensor in persistent_tensors(graph):
        look = tensor.last_look
        lineage = lineages.get(tensor.value if look == NONE else graph.calls[look].inputs[0])
        if lineage is not None and _is_harmful(graph, tensor, lineage):
            # A tensor without a name may only gather gradients, which a skipped update discards.
            yield lineage, tensor.name, tensor.listing != NONE or not has_overflowed


def _is_harmful(graph: Graph, tensor: Persistent, lineage: Lineage) -> bool:
    """Buffers also hold masks and placeholders, and data may have NaN for what is missing."""
    if tensor.listing == NONE:
        return not lineage.deliberate and bool(graph.from_model[tensor.value])
    if graph.ops[tensor.listing].kind == Kind.PARAMETER:
        return True
    origin, found = lineage.origin(), lineage.found
    if origin.graph.ops[origin.call].kind != Kind.BUFFER:
        return not lineage.deliberate
    start, size = graph.calls[tensor.listing].inputs[0], graph.elements[lineage.value].size
    has_changed = graph.elements[start].size == size and not graph.has_nonfinite(start)
    return has_changed and bool(found.nan or found.posinf or found.neginf == size)


def _enters_model(lineage: Lineage | None) -> bool:
    while lineage is not None:
        calls = lineage.graph.calls
        if any(call.phase == Phase.INPUT and lineage.value in call.inputs for call in calls):
            return True
        lineage = lineage.parent
    return False


def _stops(lineage: Lineage | None) -> list[Stop]:
    stops: list[Stop] = []
    while lineage is not None:
        graph, index = lineage.graph, lineage.call
        place = graph.step.module_path(index), graph.calls[index].phase.label
        if lineage.parent is None or not graph.ops[index].is_copy:  # a cast may be the origin
            if stops and (stops[-1].module, stops[-1].phase) == place:
                stops.pop()
            stops.append(Stop(graph.step.number, index, *place, call_name(graph, index)))
        lineage = lineage.parent
    return stops[::-1]


def _path(trail: Trail) -> str:
    names = (
        (stop.module or "(root)") + f" ({stop.phase})" * (stop.phase in ("backward", "optimizer"))
        for stop in trail.stops
    )
    stops = list(dict.fromkeys(names))
    if len(stops) > 6:
        stops[3:-2] = [f"{len(stops) - 5} more"]
    return " -> ".join([*stops, trail.target])


def _counts(found: Fingerprint) -> str:
    counts = ((found.nan, "NaN"), (found.posinf, "+Inf"), (found.neginf, "-Inf"))
    # Statistics show that there are some, not how many.
    texts = ((f"{n:,}" if has_sketch(found) else "some", name) for n, name in counts if n)
    return " and ".join(map(" ".join, texts))


def _summary(found: Fingerprint) -> str:
    parts = [f"from {found.minimum:.6g} to {found.maximum:.6g}"] * (found.minimum == found.minimum)
    parts += [counted(found.zeros, "zero")] * bool(found.zeros)
    return ", ".join(filter(None, [*parts, _counts(found)]))


def _hint(
    operator: str, inputs: list[Fingerprint], result: Fingerprint, dtype: str
) -> tuple[str, bool]:
    """The likely reason, and whether it is a matter of domain and not of range."""
    roles = lookup(operator).roles
    if inputs and Role.SOFTMAX in roles and inputs[0].neginf:
        return ": a row is masked entirely", True
    if inputs and Role.DIVIDES in roles and inputs[-1].zeros:
        return ": a division by zero", True
    if inputs and inputs[0].minimum <= 0:
        if Role.LOGARITHM in roles or (Role.POWER in roles and result.nan):
            return f": its input goes down to {inputs[0].minimum:.6g}", True
    if any(found.posinf or found.neginf for found in inputs):
        return " from infinities that were harmless until here", True
    number = float_format(dtype)
    if number and not result.nan:
        return f": {dtype} ends at {number.largest:.6g}", False
    return " from finite inputs", True
