"""The host's spans as a tree, with the operator, module and source line of each."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.profile.activities import Activity, activity_of
from trainprobe.formats.profiles.frames import function_of
from trainprobe.numerics.intervals import Times, enclosing
from trainprobe.schema.profile import (
    BACKWARD_FLOW,
    HOST,
    OPERATOR,
    OTHER,
    PYTHON,
    RUNTIME,
    SCOPE,
    UNKNOWN,
    Capture,
    Table,
    blank,
)

Mask = NDArray[np.bool_]
Rows = NDArray[Any]  # of spans. Row 0 stands for none, and holds all others.

LONG_NS = 200_000  # the Python between two operators takes less, even under the profiler
_MODULE, _NODE = "nn.Module: ", "autograd::engine::evaluate_function"
_NO_OPERATORS = ("autograd::", "torch::autograd::", "torch::distributed", "torch.distributed")
_DEEPEST = 100


class Calls:
    def __init__(self, capture: Capture) -> None:
        self.capture, self.texts = capture, capture.texts.listed()
        # CANN's calls have a lane of their own for each thread.
        threads: dict[object, int] = {}
        keys = (lane.thread.lower() if capture.is_ascend else lane for lane in capture.lanes)
        self.threads = np.array([*(threads.setdefault(k, len(threads)) for k in keys), UNKNOWN])
        activities = np.array(list(map(activity_of, self.texts)), np.int8)
        host = capture.host
        is_library = (host["kind"] == PYTHON) & (host["source"] == 0)
        is_minor = is_library & (host["end"] - host["start"] < LONG_NS)
        is_left_out = (is_minor & (activities[host["name"]] == 0)) | (host["kind"] == OTHER)
        rows = np.flatnonzero(~is_left_out)
        lanes = self.threads[host["lane"][rows]]
        order = np.lexsort((-host["end"][rows], host["start"][rows], lanes))
        self.lanes = np.append(UNKNOWN, lanes[order]).astype(np.int32)  # each span's thread
        # The capture's own table is put in this order, since a copy would be large.
        order = np.concatenate([rows[order], np.flatnonzero(is_left_out)])
        table = blank(HOST, len(host) + 1)
        capture.host = np.take(host, order, out=table[1:], mode="clip")
        spans = self.spans = table[: len(rows) + 1]
        spans["kind"][0], spans["end"][0] = OTHER, np.iinfo(np.int64).max
        del host, order, rows, lanes
        self._firsts = np.searchsorted(self.lanes, np.arange(len(threads) + 1))
        self.parents = enclosing(spans["end"], self._firsts).astype(np.int32)
        self._place()
        self.activities = self._highest(activities[spans["name"]])

    def named(self, fits: Callable[[str], object]) -> Mask:
        fitting: Mask = np.array([bool(fits(text)) for text in self.texts])[self.spans["name"]]
        return fitting

    def innermost(self, chosen: Mask) -> Rows:
        """For each span, the nearest chosen one of itself and those around it."""
        found = np.where(chosen, np.arange(len(chosen), dtype=np.int32), self.parents)
        waiting = np.flatnonzero(~chosen)
        while len(waiting := waiting[~chosen[found[waiting]] & (found[waiting] != 0)]):
            found[waiting] = found[found[waiting]]
        return found

    def outermost(self, chosen: Mask) -> Rows:
        return self.innermost(chosen & (self.innermost(chosen)[self.parents] == 0))

    def holding(self, rows: Rows) -> Mask:
        """These spans, and all around them."""
        holds = np.zeros(len(self.spans), bool)
        while len(rows := rows[~holds[rows]]):
            holds[rows] = True
            rows = np.unique(self.parents[rows])
        return holds

    def at(self, times: Times, threads: Times) -> Rows:
        """The innermost span of its thread that holds each time."""
        found = np.zeros(len(times), np.int32)
        for thread in np.unique(threads[threads != UNKNOWN]).tolist():
            here = np.flatnonzero(threads == thread)
            found[here] = self.on_thread(times[here], thread, is_closed=True)
        return found

    def launching(self, kernels: Table) -> Rows:
        return self.at(kernels["launch"], self.threads[kernels["launch_lane"]])

    def on_thread(self, times: Times, thread: int, is_closed: bool = False) -> Rows:
        first, last = self._firsts[thread : thread + 2]
        found = np.searchsorted(self.spans["start"][first:last], times, "right").astype(np.int32)
        found[found > 0] += first - 1
        waiting, ends = np.flatnonzero(found), self.spans["end"]
        while len(waiting := waiting[ends[found[waiting]] <= times[waiting] - is_closed]):
            found[waiting] = self.parents[found[waiting]]
        return found

    def text(self, number: int) -> str:
        return self.texts[number]

    def _number(self, text: str) -> int:
        self.texts.append(text)
        return len(self.texts) - 1

    def _highest(self, own: NDArray[np.int8]) -> NDArray[np.int8]:
        activities = np.zeros_like(own)
        for activity in np.flatnonzero(np.bincount(own))[1:].tolist():
            around = self.innermost(own == activity)
            if activity == Activity.OPTIMIZER:
                around[self._in_closures(around)] = 0
            activities[around != 0] = activity
        return activities

    def _in_closures(self, updates: Rows) -> Mask:
        """`step(closure)` runs forward and backward too. The update follows the last backward."""
        starts, ends = self.spans["start"], self.spans["end"]
        backward = np.sort(ends[self.is_backward])
        last = np.append(0, backward)[np.searchsorted(backward, ends, "right")]
        holds_backward = (last > starts) & (updates != 0)
        is_closure = holds_backward & (self.spans["source"] != 0)
        is_closure &= ~self.named(lambda name: name.endswith(": step"))
        is_early = (updates != 0) & holds_backward[updates] & (starts < last[updates])
        found: Mask = is_early | (self.innermost(is_closure) > updates)
        return found

    def _place(self) -> None:
        """A node of backward takes the place of the operator that made it."""
        spans, names = self.spans, self.spans["name"]
        is_operator = (spans["kind"] == OPERATOR) & ~self.named(
            lambda name: name.startswith(_NO_OPERATORS) or re.search(r"Backward\d*$", name)
        )
        is_named = self.is_named = is_operator & self.named(lambda name: "::" in name)
        # The outermost is what the program called, whichever vendor's operator does the work.
        outer, self.inner = self.outermost(is_named), self.innermost(is_named)
        for others in is_operator, spans["kind"] == OPERATOR:
            self.inner = np.where(self.inner != 0, self.inner, self.innermost(others))
        self.outer = np.where(outer != 0, outer, self.inner)
        self.frames = self.innermost(spans["source"] != 0)
        self.sources, self.operators = spans["source"][self.frames], names[self.outer]
        is_module = (spans["kind"] == SCOPE) & self.named(lambda name: name.startswith(_MODULE))
        modules = self.innermost(is_module)
        self.modules = self._paths(np.flatnonzero(is_module), modules)[names[modules]]

        is_engine = self.named(lambda name: name.startswith(_NODE))
        is_node = self.named(re.compile(r"\w+Backward\d*$").match) & (spans["kind"] != RUNTIME)
        nodes = self.innermost(is_engine | (is_node & ~is_engine[self.parents]))
        self.is_backward = nodes != 0
        flows = self.capture.flows
        flows = flows[flows["name"] == self.capture.texts.numbers.get(BACKWARD_FLOW, UNKNOWN)]
        made = np.zeros(len(spans), np.int32)
        ends = [self.at(flows[end], self.threads[flows[f"{end}_lane"]]) for end in ("from", "to")]
        made[nodes[ends[1]]] = ends[0]
        # A module inside a node is recomputed there, or is of a nested backward.
        forward = made[nodes]
        rows = np.flatnonzero((forward != 0) & ((modules < nodes) | (self.frames < nodes)))
        known = self.sources[forward[rows]]
        self.sources[rows] = np.where(known, known, self.sources[rows])
        rows = np.flatnonzero(modules < nodes)
        forward = forward[rows]
        self.modules[rows] = self.modules[forward]
        is_linked = outer[forward] != 0
        called, inverse = np.unique(self.operators[forward[is_linked]], return_inverse=True)
        labels = [self._number(f"{self.texts[name]} backward") for name in called.tolist()]
        self.operators[rows[is_linked]] = np.array(labels, np.int32)[inverse]

    def _paths(self, rows: Rows, modules: Rows) -> Rows:
        """From a module's name to its path, which is that of its first call outside backward."""
        names, given = self.spans["name"], self.capture.module_paths
        paths, depths = np.zeros(len(self.texts), np.int32), {0: 0}
        rows = rows[np.argsort(self.spans["start"][rows], kind="stable")]
        for row in rows[np.sort(np.unique(names[rows], return_index=True)[1])].tolist():
            own = self.texts[names[row]].removeprefix(_MODULE)
            above = int(paths[names[modules[self.parents[row]]]])
            above *= depths[above] < _DEEPEST
            path = given.get(own) or (f"{self.texts[above]}/{own}" if above else own)
            paths[names[row]] = number = self._number(path)
            depths[number] = depths[above] + 1
        return paths

    @cached_property
    def scopes(self) -> Rows:
        """For each span, the name of the innermost annotation or module."""
        names: Rows = self.spans["name"][self.innermost(self.spans["kind"] == SCOPE)]
        return names

    @cached_property
    def functions(self) -> Rows:
        """From a source line to the frame that it lies in. Many functions are called `forward`."""
        sources, numbers = self.spans["source"], dict[str, int]()
        names, functions = np.zeros((2, len(self.texts)), np.int32)
        for source in np.unique(sources).tolist():
            names[source] = numbers.setdefault(function_of(self.texts[source]), source)
        is_frame = (sources != 0) & (names[sources] != names[sources[self.parents]])
        functions[sources] = sources[self.innermost(is_frame)] * (sources != 0)
        found: Rows = functions
        return found
