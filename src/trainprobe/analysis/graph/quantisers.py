"""Finds where a run quantises on purpose, and measures what each tensor loses there.

The intent shows in the scale: a tensor is brought to the format's range before it is rounded. A
bare cast to a lower precision has none.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.op_info import OpInfo
from trainprobe.analysis.graph.readers import readers_of
from trainprobe.numerics.distance import relative_distance
from trainprobe.operators import Role
from trainprobe.schema.dtypes import float_format
from trainprobe.schema.records import NONE, REDUCTION, VIEW, Origin

ROUNDS, _SCALES, _SHIFTS = ("round", "floor"), ("mul", "div"), ("add", "sub")
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "hardtanh")
_EXTREMA = ("amax", "amin", "aminmax", "max", "min", "linalg_vector_norm")
_INTEGERS = {"int8": (-128, 127), "uint8": (0, 255), "qint8": (-128, 127), "quint8": (0, 255)}
_NEAR = 48  # values that are searched around a rounding
_FILLS_THE_RANGE = 0.25  # a scale leaves a margin of a power of two or two

Range = tuple[float, float]


@dataclass
class Quantiser:
    """Errors are relative to the tensor, and measured within the run."""

    call: int  # rounds
    tensor: int  # before it is scaled
    format: str = ""
    scaling: int = NONE  # the call that applies the scale
    scale: int = NONE  # its value, unless it is a Python number
    restoring: int = NONE  # the call that takes the scale out again
    calls: list[int] = field(default_factory=list)  # from the one to the other
    rounding: float = 0.0
    clipping: float = 0.0
    peak: float = 1.0  # the largest magnitude, over the largest that the format holds
    span: float = 1.0  # the share of the format's range that the values cover

    @property
    def loss(self) -> float:
        return math.hypot(self.rounding, self.clipping)


@dataclass
class Quantisers:
    found: list[Quantiser] = field(default_factory=list)
    calls: set[int] = field(default_factory=set)
    losses: dict[int, float] = field(default_factory=dict)  # by call, relative to its result
    codes: set[int] = field(default_factory=set)  # integers that stand for real numbers


_KNOWN: "WeakKeyDictionary[Graph, Quantisers]" = WeakKeyDictionary()


def quantisers_of(graph: Graph) -> Quantisers:
    if graph not in _KNOWN:
        _KNOWN[graph] = _Finder(graph).find()
    return _KNOWN[graph]


def scale_history(graph: Graph, quantiser: Quantiser) -> tuple[set[str], list[int]]:
    """The reductions by which this step takes the scale from a tensor, and the calls that compute
    it from those, or from what was kept."""
    calls, waiting = [], [quantiser.scale] * (quantiser.scale != NONE)
    size, reductions = graph.elements[quantiser.tensor].size, set()
    for value in waiting:
        maker, parents = graph.producers[value], graph.parents(value)
        if maker != NONE and not graph.ops[maker].is_copy:
            calls.append(maker)
            if parents and graph.elements[value].size < size <= graph.elements[parents[0]].size:
                reductions.add(graph.ops[maker].name)
                continue
            if graph.ops[maker].factors and graph.elements[value].size >= size:
                continue  # another activation, and no scale
        if len(waiting) < _NEAR:
            waiting += [each for each in parents if each not in waiting]
    return reductions, sorted(calls)


def calls_that_quantise(graph: Graph) -> set[int]:
    """With those that compute the scales."""
    found = quantisers_of(graph)
    calls = {call for each in found.found for call in scale_history(graph, each)[1]}
    for value in [v for call in calls | found.calls for v in graph.calls[call].inputs]:
        if (maker := graph.producers[graph.original(value)]) != NONE:
            is_small = graph.elements[value].size == 1
            calls.update([maker] * (is_small or graph.ops[maker].name == "abs"))
    return calls | found.calls


def has_running_scale(graph: Graph, quantiser: Quantiser) -> bool:
    """Whether earlier steps have a part in the scale, as in an observer's moving average."""
    read = (v for call in scale_history(graph, quantiser)[1] for v in graph.calls[call].inputs)
    buffers = {graph.calls[call].inputs[0] for call in graph.by_kind[kinds.BUFFER]}
    kept = (v for v in map(graph.original, read) if graph.producers[v] == NONE)
    return any(v in buffers or graph.values[v].origin == Origin.CARRIED for v in kept)


def is_measured_for_later(graph: Graph, quantiser: Quantiser) -> bool:
    """Whether the step takes the tensor's extremes, as delayed scaling does for the next one."""
    waiting = [graph.original(quantiser.tensor)]
    for value in waiting:
        for call in readers_of(graph, value):
            op = graph.ops[call]
            if op.name in _EXTREMA or "_obs_" in op.name:
                return True
            if (op.is_copy or op.name == "abs") and len(waiting) < _NEAR:
                waiting += [each for each in graph.calls[call].outputs if each not in waiting]
    return False


def is_scale_state(graph: Graph, value: int) -> bool:
    """Whether a run that quantises computes this from tensors' extremes alone, as a history of
    maxima or a scale. It shows in what the quantiser loses."""
    waiting, is_measured = [value] * bool(quantisers_of(graph).found), False
    for current in waiting:
        maker = graph.producers[current]
        if maker != NONE and (graph.ops[maker].name in _EXTREMA or _is_builtin(graph.ops[maker])):
            is_measured = True
        elif len(waiting) > _NEAR or (maker != NONE and graph.ops[maker].factors):
            return False
        elif maker == NONE or graph.ops[maker].signature.traits & REDUCTION == 0:
            waiting += [each for each in graph.parents(current) if each not in waiting]
        else:
            return False
    return is_measured


def _is_builtin(op: OpInfo) -> bool:
    """PyTorch's own operators, which scale, round and clamp in one call."""
    name = op.name.lstrip("_")
    is_named = name.startswith(("fake_quantize_", "quantize_per_", "fused_moving_avg_obs_fq"))
    return op.kind == kinds.OPERATOR and is_named and not name.endswith("backward")


def _is_eight_bits(dtype: str) -> bool:
    return dtype in _INTEGERS or dtype.startswith("float8")


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._all = graph, Quantisers()

    def find(self) -> Quantisers:
        graph = self._graph
        for call in () if graph.step.is_dump else self._roundings():
            record = graph.calls[call]
            parents = graph.parents(record.outputs[0]) if record.outputs else []
            if not parents or call in self._all.calls or graph.elements[parents[0]].size < 2:
                continue
            source = graph.elements[parents[0]]
            if source.is_float and not _is_eight_bits(source.dtype):
                follow = self._builtin if _is_builtin(graph.ops[call]) else self._by_hand
                if found := follow(call, parents[0], record.outputs[0]):
                    self._all.found.append(found)
                    self._all.calls.update(found.calls)
        if self._all.found:
            self._add_masked_gradients()
        return self._all

    def _roundings(self) -> list[int]:
        graph = self._graph
        calls = set(graph.calls_where(lambda op: op.name in ROUNDS or _is_builtin(op)))
        if any(map(_is_eight_bits, graph.dtypes)):
            narrow = np.flatnonzero(graph.by_value(lambda e: _is_eight_bits(e.dtype), bool))
            makers = (graph.producers[value] for value in narrow.data)
            calls.update(c for c in makers if c != NONE and Role.COPY in graph.ops[c].roles)
        return sorted(call for call in calls if graph.ops[call].kind == kinds.OPERATOR)

    def _by_hand(self, call: int, before: int, after: int) -> Quantiser | None:
        graph, found = self._graph, Quantiser(call, before)
        earlier, later = self._to_the_scaling(found), self._to_the_restoring(found, after)
        found.calls = sorted({*earlier, call, *later})
        dtype, limits = graph.elements[after].dtype, self._limits(found.calls)
        number = float_format(dtype) if _is_eight_bits(dtype) else None
        scaled = before if found.scaling == NONE else graph.calls[found.scaling].outputs[0]
        clamps = [c for c in found.calls if graph.ops[c].name in _CLAMPS]
        whole = graph.statistics(scaled)
        unclamped = graph.statistics(graph.calls[clamps[0]].inputs[0] if clamps else before)
        if not (whole and unclamped):
            return None
        is_measured = not scale_history(graph, found)[0].isdisjoint(_EXTREMA)
        if number:
            is_clamped = limits is not None and limits[1] >= _FILLS_THE_RANGE * number.largest
            self._place_in_range(found, unclamped[1:], (-number.largest, number.largest))
            is_meant = is_measured or is_clamped or self._is_undone(found)
            is_meant = found.scaling != NONE and (is_meant or found.peak >= _FILLS_THE_RANGE)
            if not (is_meant or any(graph.ops[c].name.startswith("_scaled_") for c in later)):
                return None
            found.format, most = dtype, number.roundoff / 2 if found.peak > 1 else 1.0
        else:
            if NONE in (found.scaling, found.restoring) or not (is_measured or limits):
                return None
            largest = max(-unclamped[1], unclamped[2], 1.0)
            self._place_in_range(found, unclamped[1:], limits or (-largest, largest))
            found.format = _integer_format(limits or (-largest, largest))
            step = 0.5 if graph.ops[call].name == "round" else 1.0
            most = step * math.sqrt(graph.elements[after].size) / (whole[0] or 1.0)
        found.calls = [c for c in found.calls if Role.MATRIX_PRODUCT not in graph.ops[c].roles]
        self._measure(found, whole[0], most)
        return found

    def _to_the_scaling(self, found: Quantiser) -> list[int]:
        """Back through clamps, zero points and the noise of stochastic rounding."""
        graph, calls, value = self._graph, list[int](), found.tensor
        while (maker := graph.producers[value]) != NONE and len(calls) < _NEAR:
            op, parents = graph.ops[maker], graph.parents(value)
            if not parents or not (op.is_copy or op.name in (*_SCALES, *_SHIFTS, *_CLAMPS)):
                break
            calls.append(maker)
            value = max(parents, key=lambda v: (graph.elements[v].size, graph.from_data[v]))
            if op.name in _SCALES:
                found.scaling, found.tensor = maker, value
                found.scale = next((each for each in parents if each != value), NONE)
                return calls
        return []

    def _to_the_restoring(self, found: Quantiser, value: int) -> list[int]:
        """On to the call that takes the scale out, which may come after a matrix product."""
        graph, waiting = self._graph, [(value, list[int]())]
        for current, path in waiting:
            for call in readers_of(graph, current):
                op, outputs = graph.ops[call], graph.calls[call].outputs
                if not outputs or graph.elements[outputs[0]].dtype == "int64":
                    continue  # an index
                if op.name in _SCALES or op.name.startswith("_scaled_"):
                    found.restoring = call
                    return [*path, call]
                is_on_the_way = op.is_copy or op.name in (*_SHIFTS, *_CLAMPS, "_int_mm")
                if (is_on_the_way or Role.MATRIX_PRODUCT in op.roles) and len(waiting) < _NEAR:
                    waiting += [(each, [*path, call]) for each in outputs[:1] if each != current]
        return []

    def _is_undone(self, found: Quantiser) -> bool:
        """Whether the same scale, or its reciprocal, is applied again."""
        graph = self._graph
        if NONE in (found.scaling, found.restoring):
            return False
        factors = []
        for call in found.scaling, found.restoring:
            other = min(graph.calls[call].inputs, key=lambda value: graph.elements[value].size)
            factor = graph.ops[call].signature.arguments.get("other")
            if not isinstance(factor, int | float):
                factor = (graph.statistics(other) or (0.0, 0.0, 0.0))[2]
            factors.append(1 / factor if factor and graph.ops[call].name == "div" else factor)
        return factors[0] != 1 and math.isclose(factors[0] * factors[1], 1, rel_tol=0.02)

    def _limits(self, calls: list[int]) -> Range | None:
        graph, low, high = self._graph, -math.inf, math.inf
        for call in calls:
            ends = _INTEGERS.get(graph.elements[graph.calls[call].outputs[0]].dtype, (low, high))
            low, high = max(low, ends[0]), min(high, ends[1])
            if graph.ops[call].name in _CLAMPS:
                for name, end in graph.ops[call].signature.arguments.items():
                    if isinstance(end, int | float):
                        low = max(low, end) if name.startswith("min") else low
                        high = min(high, end) if name.startswith("max") else high
        return (low, high) if 0 < high - low < math.inf else None

    @staticmethod
    def _place_in_range(found: Quantiser, values: tuple[float, ...], limits: Range) -> None:
        middle, half = sum(limits) / 2, (limits[1] - limits[0]) / 2
        found.peak = max(abs(end - middle) for end in values) / half
        found.span = (values[1] - values[0]) / (2 * half)

    def _measure(self, found: Quantiser, norm: float, most_rounding: float) -> None:
        """What the rounding call loses beyond `most_rounding` did not fit into the format."""
        graph = self._graph
        for call in found.calls:
            op, result = graph.ops[call], graph.calls[call].outputs[0]
            is_code = not graph.elements[result].is_float
            self._all.codes.update([result] * is_code)
            is_narrowed = is_code and op.is_copy and not op.signature.traits & VIEW
            if call == found.call or is_narrowed or op.name in _CLAMPS:
                source = graph.parents(result)[0]
                loss = self._distance(source, result)
                lost = loss * (graph.statistics(source) or (0.0,))[0] / (norm or 1.0)
                if call == found.call:
                    found.rounding = min(lost, most_rounding)
                    if found.peak <= 1 and lost > most_rounding:
                        loss *= most_rounding / lost  # no quantiser loses more: a wrong kernel
                    lost = math.sqrt(lost**2 - found.rounding**2) * (found.peak > 1)
                found.clipping = math.hypot(found.clipping, lost)
                self._all.losses[call] = loss

    def _builtin(self, call: int, before: int, after: int) -> Quantiser | None:
        graph, found = self._graph, Quantiser(call, before, scaling=call, calls=[call])
        signature, whole = graph.ops[call].signature, graph.statistics(before)
        given = dict(zip(signature.inputs, graph.calls[call].inputs, strict=True))
        given |= graph.results(call)  # an observer in the same call updates the scale first
        found.scale = given.get("scale", given.get("scales", NONE))
        step = signature.arguments.get("scale")
        if found.scale != NONE:
            step = (graph.statistics(found.scale) or (0.0, 0.0, None))[2]
        if not (whole and whole[0] and isinstance(step, int | float) and step > 0):
            return None
        element = graph.elements[after]
        low, high = _INTEGERS.get(element.dtype, (-128, 127))
        low, high = (signature.arguments.get(*x) for x in (("quant_min", low), ("quant_max", high)))
        found.format, found.span = _integer_format((low, high)), (whole[2] - whole[1]) / step
        found.span /= high - low
        most = step / 2 * math.sqrt(element.size) / whole[0]
        kept = graph.statistics(after) if element.dtype == graph.elements[before].dtype else None
        if kept is None:  # the result is the codes, so the step alone tells the error
            found.rounding, found.peak = min(most / math.sqrt(3), 1.0), found.span
            found.clipping = max(1 - 1 / found.peak, 0.0) if found.peak else 0.0
            self._all.codes.add(after)
        else:
            loss = self._distance(before, after)
            found.rounding = min(loss, most)
            if max(whole[2] - kept[2], kept[1] - whole[1]) > step:
                ends = zip(whole[1:], kept[1:], strict=True)
                found.peak = max((a / b for a, b in ends if b), default=1.0)
                found.clipping = math.sqrt(loss**2 - found.rounding**2)
        self._all.losses[call] = found.loss
        return found

    def _add_masked_gradients(self) -> None:
        """The elements that were clipped get no gradient."""
        graph = self._graph
        clipping = [c for c in self._all.losses if graph.ops[c].name not in ROUNDS]
        for call in np.flatnonzero(np.isin(graph.columns.forward, clipping)).tolist():
            op, record = graph.ops[call], graph.calls[call]
            is_mask = op.name in ("where", "mul") or op.name.endswith("backward")
            if record.phase == phases.BACKWARD and is_mask and record.outputs:
                for gradient in list(main_inputs(graph, record.outputs[0]))[:1]:
                    self._all.losses[call] = self._distance(gradient, record.outputs[0])
                    self._all.calls.add(call)

    def _distance(self, before: int, after: int) -> float:
        graph = self._graph
        hashes = graph.hashes[before], graph.hashes[after]
        if not all(hashes) or hashes[0] == hashes[1]:
            return 0.0
        return min(relative_distance(graph.fingerprint(before), graph.fingerprint(after)), 1.0)


def main_inputs(graph: Graph, value: int) -> Iterator[int]:
    """The numbers that a value is made from element by element, as opposed to masks and scales."""
    for parent in graph.parents(value):
        element = graph.elements[parent]
        if element.size == graph.elements[value].size and element.dtype != "bool":
            yield parent


def _integer_format(limits: Range) -> str:
    return f"int{math.ceil(math.log2(round(limits[1] - limits[0]) + 1))}"
