"""How much of each piece of the host's time may be the profiler's own."""

import re

import numpy as np

from trainprobe.analysis.profile.critical_path import Amounts
from trainprobe.analysis.profile.host_timeline import HostTimeline
from trainprobe.schema.profile import PYTHON

_EVENT_NS = 750  # a Python call, an operator and a launch each measure 500 to 900
_CLOCK = re.compile(r"<built-in \w+ (perf_counter|monotonic|time|process_time|now)(_ns)?[ >]")


def profiler_cost(host: HostTimeline, work: Amounts) -> Amounts:
    """Usually: that of each event, and Python's slower interpreter while it is traced."""
    calls, edges = host.calls, host.edges
    spans = calls.capture.host
    spans = spans[np.isin(calls.threads[spans["lane"]], [host.main, *host.helpers])]
    functions = calls.functions
    is_call = functions[spans["source"]] == spans["source"]  # a source line costs nothing
    is_call |= spans["kind"] != PYTHON
    is_clock = np.array([bool(_CLOCK.match(text)) for text in calls.texts])[spans["name"]]
    turns = np.searchsorted(edges, spans["start"]), np.searchsorted(edges, spans["end"], "right")
    events, clocks = (
        np.add(*(np.bincount(each, weights, len(edges) + 1)[1:-1] for each in turns)) / 2
        for weights in (is_call, is_clock)
    )
    cost = np.minimum(_EVENT_NS * events, work)
    rows = calls.spans[host.rows]
    is_bytecode = (rows["kind"] == PYTHON) & (functions[rows["source"]] == rows["source"])
    is_bytecode &= ~calls.named(lambda name: name.startswith(("<built-in", "Python GC")))[host.rows]
    cost += is_bytecode * (work - cost) * (1 - 1 / calls.capture.python_slowdown)
    cost[3 * clocks > np.maximum(events, 1)] = 0.0  # waiting for a clock takes as long in any case
    found: Amounts = cost
    return found
