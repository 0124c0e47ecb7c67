"""Pairs the tensors that outlive a step in both runs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainprobe.analysis.compare.align.persistent import Persistent, persistent_tensors
from trainprobe.analysis.compare.align.results import Result, ResultKind
from trainprobe.analysis.compare.differences import RUNS, Pair
from trainprobe.analysis.compare.history import StepPair
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.culprits import source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.quantisers import is_scale_state
from trainprobe.schema.records import NONE


class _Look(NamedTuple):
    """One look at a tensor in both runs."""

    result: Result
    is_lopsided: bool  # only one run shows it after the update


class _Paired(NamedTuple):
    names: tuple[str, str]
    written: _Look  # after the last write that was seen
    last: _Look | None  # as the step ended, which also shows writes that were not seen


@dataclass(frozen=True)
class PersistentPairs:
    pairs: Sequence[_Paired] = ()
    gaps: Sequence[str] = ()
    # By side: the names of those that were written after the update.
    written_later: tuple[frozenset[str], ...] | None = None


def pair_persistent(pair: StepPair, partner: Sequence[int]) -> PersistentPairs:
    """Depends on the steps' structure alone."""
    return (
        _Pairer(pair, partner).pair() if all(g.step.end for g in pair.graphs) else PersistentPairs()
    )


def changed_results(pair: StepPair, found: PersistentPairs) -> tuple[list[Result], list[str]]:
    """Those of the tensors that the step has changed and that can be compared, and the gaps."""
    evidence, (reference, suspect) = pair.evidence, pair.graphs
    theirs, ours, results, stops = reference.hashes, suspect.hashes, [], []
    closed = [bool(graph.step.end and graph.step.end.closed) for graph in pair.graphs]
    # Another optimizer may keep something else under the same name.
    classes = [[g.ops[i].name for i in g.by_kind[kinds.OPTIMIZER]] for g in pair.graphs]
    has_one_state = classes[0] == classes[1] and not (evidence.is_port or pair.updates_differ)
    for names, look, last in found.pairs:
        a, b = look.result.values
        if last is not None:
            x, y = last.result.values
            if theirs[a] != theirs[x] or ours[b] != ours[y]:
                look, a, b = last, x, y
        result = look.result
        if look.is_lopsided and not evidence.sees_writes:
            continue  # an update by hand was not seen, and shows as the next step begins
        if evidence.overlap.is_partial and not (theirs[a] and ours[b]):
            continue
        if (
            result.start
            and theirs[a] == theirs[result.start[0]]
            and ours[b] == ours[result.start[1]]
        ):
            continue  # the step has left it as it was
        if result.kind is ResultKind.STATE:
            left, right = reference.elements[a], suspect.elements[b]
            if not has_one_state or (left.size, left.is_float) != (right.size, right.is_float):
                continue
        if any(closed) and theirs[a] != ours[b]:
            if stopped := _stopped_before(pair, closed, result.calls, names):
                stops = [f"the {stopped} may have stopped before it updated {result.name}"]
                continue
        results.append(result)
    return results, [*stops, *found.gaps]


def _stopped_before(pair: StepPair, closed: list[bool], calls: Pair, names: tuple[str, str]) -> str:
    """The run that closed in this step without the other's write after the update, if the other
    goes on, or if it made that write itself in the step before."""
    wrote = list(map(is_written_later, pair.graphs, calls))
    if any(each.updates_by_hand for each in pair.graphs) and any(
        each.by_kind[kinds.OPTIMIZER] for each in pair.graphs
    ):
        return ""  # the write is the update, which the other run's optimizer has made
    for side, before in enumerate(pair.history.written_later):
        if closed[side] and wrote[1 - side] and not wrote[side]:
            if not closed[1 - side] or names[side] in before:
                return RUNS[side]
    return ""


class _Pairer:
    def __init__(self, pair: StepPair, partner: Sequence[int]) -> None:
        self._graphs, self._partner = pair.graphs, partner
        self._sees_writes = pair.evidence.sees_writes

    def pair(self) -> PersistentPairs:
        lone = [persistent_tensors(graph, self._sees_writes) for graph in self._graphs]
        written = tuple(
            frozenset(each.name for each in tensors if is_written_later(graph, each.call))
            for graph, tensors in zip(self._graphs, lone, strict=True)
        )
        pairs: list[tuple[Persistent, Persistent]] = []
        for key in self._by_name, self._by_call, self._by_weight, self._by_line, self._by_size:
            pairs += _take_pairs(lone, key)
        gaps = []
        for side, tensors in enumerate(lone):
            missed = [each for each in tensors if self._needs_a_counterpart(side, each)]
            missed += self._buffers_of_an_average(side, tensors, [pair[side] for pair in pairs])
            for each in missed[:1]:
                where = source_line(self._graphs[side], each.call)
                gaps.append(f"only the {RUNS[side]} updates {each.name}{where}")
        return PersistentPairs([self._paired(*each) for each in pairs], gaps, written)

    def _paired(self, theirs: Persistent, ours: Persistent) -> _Paired:
        def values(calls: Pair) -> Pair:
            reference, suspect = self._graphs
            return reference.calls[calls[0]].inputs[0], suspect.calls[calls[1]].inputs[0]

        def look(seen: Pair, calls: Pair) -> _Look:
            result = Result(self._kind(ours), ours.name, seen, calls, start, ours.weight)
            return _Look(result, (calls[0] == theirs.listing) != (calls[1] == ours.listing))

        start, last = None, (theirs.last_look, ours.last_look)
        if ours.listing != NONE and self._graphs[1].calls[ours.listing].phase == phases.PARAMETER:
            start = values((theirs.listing, ours.listing))
        written = look((theirs.value, ours.value), (theirs.call, ours.call))
        if last.count(NONE) == 1 and not self._graphs[last[0] == NONE].by_kind[kinds.OPTIMIZER]:
            # An update by hand may give a weight new memory, which only the last look shows.
            side = int(last[0] == NONE)
            seen, calls = list(written.result.values), list(written.result.calls)
            if self._sees_writes and calls[side] == (theirs, ours)[side].listing:
                seen[side], calls[side] = self._graphs[side].calls[last[side]].inputs[0], last[side]
                written = look((seen[0], seen[1]), (calls[0], calls[1]))
        names = theirs.name, ours.name
        return _Paired(names, written, None if NONE in last else look(values(last), last))

    def _by_name(self, side: int, tensor: Persistent) -> Hashable:
        return self._in_reference(side, tensor.listing)

    def _by_call(self, side: int, tensor: Persistent) -> Hashable:
        call = self._in_reference(side, tensor.call)
        if call is None or tensor.listing != NONE:
            return None
        return call, self._graphs[side].calls[tensor.call].outputs.index(tensor.value)

    def _by_weight(self, side: int, tensor: Persistent) -> Hashable:
        size = self._by_size(side, tensor, follows=True)
        return size and (size, tensor.weight or self._in_reference(side, tensor.follows))

    def _by_line(self, side: int, tensor: Persistent) -> Hashable:
        size, stack = self._by_size(side, tensor), self._graphs[side].step.stack(tensor.call)
        return size and (size, stack[0].text if stack else "")

    def _by_size(self, side: int, tensor: Persistent, follows: bool = False) -> Hashable:
        """Of an unnamed tensor that no optimizer keeps, and that `follows` a weight or does not."""
        graph = self._graphs[side]
        is_the_optimizers = graph.in_optimizer(tensor.call) and (
            tensor.weight or not graph.updates_by_hand
        )
        if tensor.listing != NONE or is_the_optimizers:
            return None
        if follows != bool(tensor.weight or tensor.follows != NONE):
            return None
        element, call = graph.elements[tensor.value], graph.calls[tensor.call]
        return (element.size, element.is_float) if call.module == NONE else None

    def _in_reference(self, side: int, call: int) -> int | None:
        call = self._partner[call] if side and call != NONE else call
        return None if call == NONE else call

    def _needs_a_counterpart(self, side: int, tensor: Persistent) -> bool:
        """The new weights stand for an optimizer's state. A snapshot or a metric that only one
        run keeps changes nothing, or else shows in what reads it."""
        graph = self._graphs[side]
        if not self._sees_writes or is_scale_state(graph, tensor.value):
            return False
        if tensor.listing == NONE:
            is_average = not (tensor.is_copy or tensor.weight)
            return is_average and self._by_weight(side, tensor) is not None
        is_buffer = graph.ops[tensor.listing].kind == kinds.BUFFER
        is_updated = is_buffer and graph.producers[tensor.value] != NONE
        is_computed = is_updated and graph.from_model[tensor.value]
        return bool(is_computed) and graph.elements[tensor.value].size > 1

    def _buffers_of_an_average(
        self, side: int, lone: list[Persistent], paired: list[Persistent]
    ) -> list[Persistent]:
        """Both runs average their weights, and one copies its buffers too. A snapshot would
        copy the weights with them."""

        def following(tensors: list[Persistent], kind: int) -> list[Persistent]:
            ops = self._graphs[side].ops
            return [e for e in tensors if e.follows != NONE and ops[e.follows].kind == kind]

        has_average = any(not each.is_copy for each in following(paired, kinds.PARAMETER))
        is_snapshot = bool(following(lone, kinds.PARAMETER))
        return following(lone, kinds.BUFFER) if has_average and not is_snapshot else []

    def _kind(self, tensor: Persistent) -> ResultKind:
        graph = self._graphs[1]
        named = tensor.follows if tensor.listing == NONE else tensor.listing
        if tensor.weight or (named != NONE and graph.ops[named].kind == kinds.STATE):
            return ResultKind.STATE
        if named != NONE and graph.ops[named].kind == kinds.PARAMETER:
            return ResultKind.WEIGHT
        is_update = graph.calls[tensor.call].phase == phases.OPTIMIZER
        return ResultKind.STATE if is_update else ResultKind.OUTPUT


def is_written_later(graph: Graph, call: int) -> bool:
    """By an operator outside the models and their optimizers."""
    is_outside = graph.ops[call].kind == kinds.OPERATOR and graph.calls[call].module == NONE
    return is_outside and (graph.updates_by_hand or not graph.in_optimizer(call))


def _take_pairs(
    lone: list[list[Persistent]], key: Callable[[int, Persistent], Hashable]
) -> Iterator[tuple[Persistent, Persistent]]:
    """Those with equal keys, in order. They are taken out of `lone`."""
    waiting = defaultdict(list)
    for tensor in reversed(lone[0]):
        waiting[key(0, tensor)].append(tensor)
    waiting.pop(None, None)
    paired = set()
    for ours in lone[1]:
        if found := waiting.get(key(1, ours)):
            theirs = found.pop()
            paired |= {id(theirs), id(ours)}
            yield theirs, ours
    lone[:] = [[each for each in tensors if id(each) not in paired] for tensors in lone]
