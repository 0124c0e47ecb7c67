"""Finds the module inside compiled code whose backward first hands on a wrong gradient."""

from bisect import bisect
from collections.abc import Callable

from trainprobe.analysis.compare.bound.trace import Trace
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.compiled import gradient_taps, unit_of_gradient
from trainprobe.schema.records import NONE

_MOST_TRIED = 16  # gradients on either side of one's norm


def first_wrong_backward(trace: Trace, limit: float) -> int:
    """The suspect's EXIT call of that module, or NONE. Errors up to `limit` are rounding."""
    for side, graph in enumerate(trace.graphs):
        other, taps = trace.graphs[1 - side], gradient_taps(graph)
        if taps and (gradient_taps(other) or not other.is_compiled):
            has_counterpart = _search_in(trace, 1 - side, limit)
            wrong = next((tap for tap in taps if not has_counterpart(tap)), NONE)
            unit = NONE if wrong == NONE else unit_of_gradient(graph, wrong)
            return unit if side or unit == NONE else trace.pairing.partners[0][unit]
    return NONE


def _search_in(trace: Trace, side: int, limit: float) -> Callable[[int], bool]:
    """An eager run does not say which value is a module's gradient, so any that agrees will do."""
    graph, tapped = trace.graphs[side], trace.graphs[1 - side]
    by_size: dict[int, dict[bytes, tuple[float, int]]] = {}
    for call, op in zip(graph.calls, graph.ops, strict=True):
        if call.phase == phases.BACKWARD and op.kind != kinds.GRADIENT:
            for value in (*call.inputs, *call.outputs):
                if found := graph.statistics(value):
                    alike = by_size.setdefault(graph.elements[value].size, {})
                    alike[graph.hashes[value]] = found[0], value
    by_norm = {size: sorted(alike.values()) for size, alike in by_size.items()}
    scale = trace.distances.scale if side else 1 / trace.distances.scale

    def has_counterpart(tap: int) -> bool:
        (value,) = tapped.calls[tap].inputs
        size, found = tapped.elements[value].size, tapped.statistics(value)
        if not found or size not in by_norm or tapped.hashes[value] in by_size[size]:
            return True
        middle = bisect(by_norm[size], (found[0] * scale, 0))
        for _, other in by_norm[size][max(middle - _MOST_TRIED, 0) : middle + _MOST_TRIED]:
            a, b = (value, other) if side else (other, value)
            call = tap if side == 0 else _last_backward_call(trace)
            if (distance := trace.distances.between(a, b, call)) and distance.actual <= limit:
                return True
        return False

    return has_counterpart


def _last_backward_call(trace: Trace) -> int:
    suspect = trace.graphs[1]
    return next(reversed(suspect.by_kind[kinds.GRADIENT]), len(suspect.calls) - 1)
