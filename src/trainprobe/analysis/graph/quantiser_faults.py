"""Says whether a quantiser loses more than its format must, because its scale does not fit."""

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.analysis.graph.quantisers import (
    Quantiser,
    has_running_scale,
    is_measured_for_later,
    scale_history,
)
from trainprobe.analysis.graph.tensor_names import tensor_name
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.findings import Cause
from trainprobe.schema.numerals import percent
from trainprobe.schema.records import NONE

# Clipping a Gaussian at 2.3 deviations loses this much, and e4m3's rounding at most as much.
_MOST_LOSS = 1 / 16
# Two measurements of one loss differ by less, and one bit fewer doubles it.
TWICE = 2.0
_UNUSED_RANGE = 0.25  # two bits

Fault = tuple[Cause, str]


def misfit(graph: Graph, quantiser: Quantiser) -> Fault | None:
    """Whether it saturates or underflows, and why."""
    if quantiser.clipping > max(_MOST_LOSS, TWICE * quantiser.rounding):
        if _delayed_scale_lags(graph, quantiser):
            return None
        loss = quantiser.clipping
        if loss > max(quantiser.peak - 1, _MOST_LOSS):  # more than cutting off the peaks can lose
            name, share = tensor_name(graph, quantiser.tensor), percent(loss)
            reason = f"{name} wraps round in {quantiser.format}, and loses {share}: clamp it first"
            return Cause.OVERFLOW, reason
        what = f"saturates in {quantiser.format}: scaled, it reaches {quantiser.peak:.3g} times"
        what += " the largest value"
    elif quantiser.span < _UNUSED_RANGE and quantiser.rounding > _most_rounding(quantiser):
        loss = quantiser.rounding
        what = f"underflows in {quantiser.format}: scaled, it covers {quantiser.span:.2g}"
        what += " of the range"
    else:
        return None
    reason = f"{tensor_name(graph, quantiser.tensor)} {what}, and loses {percent(loss)}"
    if is_stale(graph, quantiser):
        reason += ". Its scale is stale: it does not come from the tensor as it is now"
    return Cause.SATURATION, reason


def _most_rounding(quantiser: Quantiser) -> float:
    return roundoff(quantiser.format) or _MOST_LOSS / 2


def is_stale(graph: Graph, quantiser: Quantiser) -> bool:
    is_its_own = graph.producers[quantiser.scale] == quantiser.call
    return quantiser.scale != NONE and not (is_its_own or scale_history(graph, quantiser)[0])


@heuristic
def _delayed_scale_lags(graph: Graph, quantiser: Quantiser) -> bool:
    """An activation or a gradient may outgrow earlier steps' maxima. A weight moves slowly."""
    is_weight = graph.original(quantiser.tensor) in graph.weight_values
    is_delayed = is_stale(graph, quantiser) or has_running_scale(graph, quantiser)
    is_delayed = is_delayed and is_measured_for_later(graph, quantiser)
    return is_delayed and not is_weight and quantiser.peak < TWICE
