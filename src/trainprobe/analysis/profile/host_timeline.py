"""Cuts the time of the threads that feed one device into pieces, each with one activity."""

import re
from typing import NamedTuple

import numpy as np

from trainprobe.analysis.profile.activities import (
    BLOCKING,
    COMPILED,
    READING,
    SYNCHRONISING,
    Activity,
)
from trainprobe.analysis.profile.calls import LONG_NS, Calls, Mask, Rows
from trainprobe.analysis.profile.critical_path import DISPATCH_NS, Path
from trainprobe.numerics.intervals import Times, union
from trainprobe.schema.profile import OPERATOR, PYTHON, RUNTIME, UNKNOWN

_SKEW_NS = 10_000  # between the host's clock and the device's
_QUEUE_FULL_NS = 100_000  # a launch takes a tenth of this, unless the device's queue is full
_SLOW_CALL_NS = 2_000_000  # no dispatch takes so long
_BATCH = 1 << 19  # of pieces, to bound the memory
_MOST_HELPERS = 8  # autograd has a thread for each device
# PyTorch's own ways to its operators: autograd's engine and Functions, and compiled code.
_DISPATCHING = re.compile(
    r"torch/(_tensor|autograd/\w+)\.py\(\d+\): (backward|grad|apply)$|torch/_dynamo/eval_frame\.py"
)


class Waits(NamedTuple):
    """Where the host waited for the device."""

    rows: Rows  # 0 where no span shows it
    starts: Times
    ends: Times
    is_sync: Mask  # the device had then done all its work


class HostTimeline:
    """`launched` has the span of each kernel. Without any, the host's operators compute."""

    def __init__(self, calls: Calls, launched: Rows, path: Path, window: Times) -> None:
        self.calls, spans = calls, calls.spans
        self.main, self.helpers = _threads(calls, launched)
        is_own = np.isin(calls.lanes, [self.main, *self.helpers])
        is_own[0] = False
        self.waits, self.callees = _waits(calls, is_own, path), _callees(calls)
        collections = spans[(calls.activities == Activity.GARBAGE_COLLECTION) & ~is_own]
        self._collecting = union(collections["start"], collections["end"])
        times = [spans["start"][is_own], spans["end"][is_own], self.waits.ends, window]
        edges = np.concatenate([*times, *self._collecting])
        del times
        edges.sort()
        is_new = np.append(True, edges[1:] != edges[:-1])
        edges = edges[is_new & (edges >= window.min()) & (edges <= window.max())]
        edges = np.append(edges, edges[-1] + 1) if len(edges) < 2 else edges
        del is_new
        starts = np.array_split(edges[:-1], 1 + len(edges) // _BATCH)
        rows = np.concatenate([self.doing(each) for each in starts])
        activities = self._of_pieces(edges, rows, launched)
        self._add_unseen_waits(edges, rows, activities, path)
        waiting = union(self.waits.starts, self.waits.ends)
        is_waiting = np.concatenate([waiting.holds(each) for each in starts])
        # Neighbours of one kind and place are joined, or a long trace would fill the memory.
        is_first = np.zeros(len(edges), bool)
        is_first[np.searchsorted(edges[:-1], np.append(self.waits.ends, window))] = True
        is_built_in = calls.named(lambda name: name.startswith("<built-in"))
        for key in (
            calls.sources,
            calls.modules,
            self.callees,
            self._computes,
            is_built_in,
            calls.scopes,
        ):
            is_first[1:-1] |= np.diff(key[rows]) != 0
        is_first[1:-1] |= (np.diff(activities) != 0) | np.diff(is_waiting)
        is_first[:-1] |= np.isin(activities, (Activity.CPU_OPERATORS, Activity.SLOW_CALLS))
        is_first[[0, -1]] = True
        self.edges, firsts = edges[is_first], is_first[:-1]
        self.rows, self.activities = rows[firsts], activities[firsts]
        self.is_waiting = is_waiting[firsts]
        self.is_computing: Mask = self._computes[self.rows]  # a CPU training's arithmetic

    def doing(self, times: Times) -> Rows:
        """While autograd's threads work, the main thread only waits for them."""
        if self.main == UNKNOWN:
            return np.zeros(len(times), np.int32)
        rows = self.calls.on_thread(times, self.main)
        for thread in self.helpers:
            own = self.calls.on_thread(times, thread)
            np.copyto(rows, own, where=self.calls.is_backward[own])
        return rows

    def _of_spans(self, has_device: bool) -> Rows:
        """The activity of each span's own time."""
        calls, spans = self.calls, self.calls.spans
        is_called = np.isin(spans["kind"], (OPERATOR, RUNTIME))
        is_called |= calls.innermost(calls.named(COMPILED.match)) != 0
        lengths = spans["end"] - spans["start"]
        is_brief = (calls.outer != 0) & (lengths[calls.outer] < DISPATCH_NS)
        self._computes: Mask = is_called & ~is_brief & (not has_device)
        own = np.full(len(spans), Activity.UNKNOWN, np.int8)
        if np.isin(spans["kind"], (OPERATOR, PYTHON)).any():
            own[:] = Activity.PYTHON
        is_engine = np.array([bool(_DISPATCHING.search(text)) for text in calls.texts])[
            self.callees
        ]
        own[is_called | is_engine] = Activity.LAUNCHES
        own[self._computes] = Activity.COMPUTING
        named = np.flatnonzero(calls.named(SYNCHRONISING.match) & (spans["kind"] == RUNTIME))
        rows = np.append(self.waits.rows[self.waits.is_sync], named)
        # An operator that does little else is there for its sync.
        is_asked = calls.named(lambda name: "::" in name)[calls.outer[rows]]
        is_asked &= lengths[calls.outer[rows]] < lengths[rows] + LONG_NS
        is_sync = np.zeros(len(spans), bool)
        is_sync[np.where(is_asked, calls.outer[rows], rows)] = True
        own[calls.innermost(is_sync) != 0] = Activity.HOST_SYNC
        found: Rows = np.maximum(own, calls.activities)
        return found

    def _of_pieces(self, edges: Times, rows: Rows, launched: Rows) -> Rows:
        calls, activities = self.calls, self._of_spans(len(launched) > 0)[rows]
        is_python = activities == Activity.PYTHON
        turns = np.flatnonzero(np.diff(is_python, prepend=False, append=False))
        firsts, lasts = turns[::2], turns[1::2]
        is_glue = edges[lasts] - edges[firsts] < LONG_NS
        if self.helpers and not calls.sources.any():  # then no frame says that backward is running
            around = rows[np.maximum(firsts - 1, 0)], rows[np.minimum(lasts, len(rows) - 1)]
            is_glue |= calls.is_backward[around[0]] & calls.is_backward[around[1]]
        activities[np.flatnonzero(is_python)[is_glue.repeat(lasts - firsts)]] = Activity.LAUNCHES

        long = np.flatnonzero(np.diff(edges) >= LONG_NS)
        own, lengths = rows[long], edges[long + 1] - edges[long]
        is_call = (activities[long] == Activity.LAUNCHES) & (calls.spans["kind"][own] != PYTHON)
        is_call &= ~is_python[long]
        activities[long[is_call & (lengths >= _SLOW_CALL_NS)]] = Activity.SLOW_CALLS
        is_hook = (activities[long] == Activity.OPTIMIZER) & (calls.outer[own] == 0)
        activities[long[is_hook & (lengths >= _SLOW_CALL_NS)]] = Activity.PYTHON
        is_aten = calls.named(lambda name: name.startswith("aten::"))
        if launched.any():
            runtime = np.flatnonzero(calls.spans["kind"] == RUNTIME)
            uses_device = calls.holding(np.append(launched, runtime))[calls.outer[own]]
            activities[long[is_call & is_aten[own] & ~uses_device]] = Activity.CPU_OPERATORS
        # gloo works on threads of its own, and the main one waits wherever it needs the result.
        gloo = [(c.start, c.end) for c in calls.capture.collectives if c.group == "gloo"]
        working = union(*np.array(gloo, np.int64).reshape(-1, 2).T)
        is_held = 2 * (working.covered(edges[long + 1]) - working.covered(edges[long])) > lengths
        is_held &= ~is_aten[own] & (activities[long] <= Activity.OPTIMIZER)
        activities[long[is_held]] = Activity.COMMUNICATION
        # A collection on any thread holds the interpreter's lock.
        if len(self._collecting.starts):
            is_stopped = (activities <= Activity.PYTHON) & self._collecting.holds(edges[:-1])
            activities[is_stopped] = Activity.GARBAGE_COLLECTION
        return activities

    def _add_unseen_waits(self, edges: Times, rows: Rows, activities: Rows, path: Path) -> None:
        """A long time without events, which ends just as the device catches up, is a sync."""
        long = np.flatnonzero((np.diff(edges) >= LONG_NS) & (activities <= Activity.PYTHON))
        long = long[(self.calls.frames[rows[long]] == 0) & (self.calls.outer[rows[long]] == 0)]
        starts, ends = edges[long], edges[long + 1]
        late = ends - path.caught_up(starts)
        is_sync = np.abs(late) <= np.maximum((ends - starts) // 50, 2 * _SKEW_NS)
        unseen = np.zeros(len(long), np.int32), starts, ends, is_sync
        self.waits = Waits(
            *(np.append(old, new[is_sync]) for old, new in zip(self.waits, unseen, strict=True))
        )


def _threads(calls: Calls, launched: Rows) -> tuple[int, list[int]]:
    """The thread that runs the program, and those that run its backward."""
    spans = calls.spans
    rows = launched[launched != 0]
    if not len(rows):
        rows = np.flatnonzero(spans["kind"] == OPERATOR)
    forward, backward = (calls.lanes[rows[calls.is_backward[rows] == n]] for n in (0, 1))
    candidates = next((own for own in (forward, backward, calls.lanes[1:]) if len(own)), None)
    if candidates is None:
        return UNKNOWN, []
    counts, host = np.bincount(candidates), calls.capture.host
    marks = [n for n, text in enumerate(calls.texts) if text.startswith("ProfilerStep#")]
    marking = np.intersect1d(calls.threads[host["lane"][np.isin(host["name"], marks)]], candidates)
    main = int(marking[counts[marking].argmax()] if len(marking) else counts.argmax())
    helpers, counts = np.unique(backward[backward != main], return_counts=True)
    return main, helpers[np.argsort(-counts, kind="stable")][:_MOST_HELPERS].tolist()


def _waits(calls: Calls, is_own: Mask, path: Path) -> Waits:
    spans = calls.spans
    is_call = is_own & (spans["kind"] == RUNTIME)
    is_long = spans["end"] - spans["start"] > _QUEUE_FULL_NS
    may_block = calls.named(BLOCKING.match)
    if len(path.rows) and not (is_call & may_block).any():  # the runtime's calls were not captured
        may_block = calls.named(READING.match) & is_long & (calls.outer == np.arange(len(spans)))
        is_call |= is_own & may_block
    is_launch = calls.named(re.compile("LaunchKernel|Memset").search)
    rows = np.flatnonzero(is_call & (may_block | (is_long & is_launch)))
    starts, ends, may_block = spans["start"][rows], spans["end"][rows], may_block[rows]
    done = path.caught_up(np.where(may_block, ends, starts - 1))
    # An asynchronous copy may end within its call too, if the device is idle and the copy small.
    waits = calls.named(SYNCHRONISING.match)[rows] | is_long[rows]
    waits |= calls.named(re.compile(r"(cuda|hip)Free$").match)[rows] & (done <= ends)
    is_sync = waits & may_block & (done <= ends + _SKEW_NS)
    chosen = is_sync | (waits & (done > ends))
    return Waits(rows[chosen], starts[chosen], np.clip(done, starts, ends)[chosen], is_sync[chosen])


def _callees(calls: Calls) -> Rows:
    """For each span, the name of the library's function that the program's own frame called."""
    spans = calls.spans
    is_library = (spans["kind"] == PYTHON) & (spans["source"] == 0)
    called = calls.innermost(is_library & (spans["source"][calls.parents] != 0))
    names: Rows = np.where(called > calls.frames, spans["name"][called], 0)
    return names
