"""Pairs the tensors that outlive a step in both runs, and compares what the step leaves in them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from trainprobe.analysis.compare.inquiry import Inquiry
from trainprobe.analysis.compare.persistent import Persistent, persistent_tensors
from trainprobe.analysis.compare.step_results import Result, ResultKind
from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.culprits import source_line
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import NONE

_RUNS = "reference", "suspect"


class PersistentPairs:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._graphs = inquiry, inquiry.graphs
        self._partner = inquiry.alignment.suspect.partner
        self._is_partial = inquiry.history.overlap.is_partial
        is_hidden = inquiry.is_port or any(graph.is_compiled for graph in inquiry.graphs)
        self._sees_writes = inquiry.expectations.sees_operators and not is_hidden
        self._sees_writes &= not (self._is_partial or inquiry.has_dump)
        self.gaps: list[str] = []
        self.last_difference = NONE  # the suspect's last call after which one of them differs

    def compare(self) -> None:
        """Adds to the inquiry's results. A difference that reaches one of them is confirmed."""
        is_whole = all(graph.step.end for graph in self._graphs)
        if not is_whole or self._inquiry.history.overlap.lopsided:
            return
        lone = [persistent_tensors(graph, self._sees_writes) for graph in self._graphs]
        written = [
            frozenset(each.name for each in tensors if _is_written_later(graph, each.call))
            for graph, tensors in zip(self._graphs, lone, strict=True)
        ]
        pairs: list[tuple[Persistent, Persistent]] = []
        for key in self._by_name, self._by_call, self._by_weight, self._by_line, self._by_size:
            pairs += _take_pairs(lone, key)
        for pair in pairs:
            self._compare(*pair)
        self._inquiry.history.written_later = tuple(written)
        for side, tensors in enumerate(lone):
            missed = [each for each in tensors if self._needs_a_counterpart(side, each)]
            missed += self._buffers_of_an_average(side, tensors, [pair[side] for pair in pairs])
            for each in missed[:1]:
                where = source_line(self._graphs[side], each.call)
                self.gaps.append(f"only the {_RUNS[side]} updates {each.name}{where}")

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
        if not self._sees_writes:
            return False
        if tensor.listing == NONE:
            is_average = not (tensor.is_copy or tensor.weight)
            return is_average and self._by_weight(side, tensor) is not None
        is_buffer = graph.roles[tensor.listing].kind == kinds.BUFFER
        is_updated = is_buffer and graph.producers[tensor.value] != NONE
        is_computed = is_updated and graph.from_model[tensor.value]
        return bool(is_computed) and graph.elements[tensor.value].size > 1

    def _buffers_of_an_average(
        self, side: int, lone: list[Persistent], paired: list[Persistent]
    ) -> list[Persistent]:
        """Both runs average their weights, and one copies its buffers too. A snapshot would
        copy the weights with them."""

        def following(tensors: list[Persistent], kind: int) -> list[Persistent]:
            roles = self._graphs[side].roles
            return [e for e in tensors if e.follows != NONE and roles[e.follows].kind == kind]

        has_average = any(not each.is_copy for each in following(paired, kinds.PARAMETER))
        is_snapshot = bool(following(lone, kinds.PARAMETER))
        return following(lone, kinds.BUFFER) if has_average and not is_snapshot else []

    def _compare(self, theirs: Persistent, ours: Persistent) -> None:
        inquiry, graphs = self._inquiry, self._graphs
        values, calls = (theirs.value, ours.value), (theirs.call, ours.call)
        if NONE not in (theirs.last_look, ours.last_look):
            looks = [_first_input(g, t.last_look) for g, t in zip(graphs, (theirs, ours))]  # noqa: B905
            if any(g.hashes[x] != g.hashes[v] for g, x, v in zip(graphs, looks, values)):  # noqa: B905
                values, calls = (looks[0], looks[1]), (theirs.last_look, ours.last_look)
        is_stale = [call == each.listing for call, each in zip(calls, (theirs, ours), strict=True)]
        if is_stale[0] != is_stale[1] and not self._sees_writes:
            return  # an update by hand was not seen, and shows as the next step begins
        if self._is_partial and not (graphs[0].hashes[values[0]] and graphs[1].hashes[values[1]]):
            return
        kind, start = self._kind(ours), None
        if ours.listing != NONE and graphs[1].calls[ours.listing].phase == phases.PARAMETER:
            start = _first_input(graphs[0], theirs.listing), _first_input(graphs[1], ours.listing)
            if all(g.hashes[v] == g.hashes[s] for g, v, s in zip(graphs, values, start)):  # noqa: B905
                return  # the step has left it as it was
        if kind == ResultKind.STATE and not self._is_comparable_state(values):
            return
        if (stopped := self._stopped_before(calls, (theirs.name, ours.name))) is not None:
            if graphs[0].hashes[values[0]] != graphs[1].hashes[values[1]]:
                self.gaps[:] = [f"the {stopped} may have stopped before it updated {ours.name}"]
                return
        inquiry.results.append(Result(kind, ours.name, values, calls, start, ours.weight))
        if graphs[0].hashes[values[0]] == graphs[1].hashes[values[1]]:
            inquiry.meet(*values, calls)
            return
        self.last_difference = max(self.last_difference, calls[1])
        # No rule predicts the error of what an optimizer itself has written into its state.
        is_by_hand = any(graph.updates_by_hand for graph in graphs)
        if kind != ResultKind.STATE or (
            any(map(_is_written_later, graphs, calls)) and not is_by_hand
        ):
            found = inquiry.meet(*values, calls)
            inquiry.confirm(found.leads if found else ())
        elif found := inquiry.measure(*values, calls[1]):
            inquiry.pairs.setdefault(
                (graphs[0].hashes[values[0]], graphs[1].hashes[values[1]]), found
            )

    def _kind(self, tensor: Persistent) -> ResultKind:
        graph = self._graphs[1]
        named = tensor.follows if tensor.listing == NONE else tensor.listing
        if tensor.weight or (named != NONE and graph.roles[named].kind == kinds.STATE):
            return ResultKind.STATE
        if named != NONE and graph.roles[named].kind == kinds.PARAMETER:
            return ResultKind.WEIGHT
        is_update = graph.calls[tensor.call].phase == phases.OPTIMIZER
        return ResultKind.STATE if is_update else ResultKind.OUTPUT

    def _is_comparable_state(self, values: tuple[int, int]) -> bool:
        """Another optimizer may keep something else under the same name."""
        classes = [[g.roles[i].name for i in g.by_kind[kinds.OPTIMIZER]] for g in self._graphs]
        theirs, ours = (g.elements[v] for g, v in zip(self._graphs, values, strict=True))
        is_alike = (theirs.size, theirs.is_float) == (ours.size, ours.is_float)
        inquiry = self._inquiry
        if inquiry.is_port or inquiry.history.updates_differ:
            return False
        return is_alike and classes[0] == classes[1]

    def _stopped_before(self, calls: tuple[int, int], names: tuple[str, str]) -> str | None:
        """The run that closed in this step without the other's write after the update, if the
        other goes on, or if it made that write itself in the step before."""
        closed = [bool(graph.step.end and graph.step.end.closed) for graph in self._graphs]
        wrote = list(map(_is_written_later, self._graphs, calls))
        for side, before in enumerate(self._inquiry.history.written_later):
            if closed[side] and wrote[1 - side] and not wrote[side]:
                if not closed[1 - side] or names[side] in before:
                    return _RUNS[side]
        return None


def _is_written_later(graph: Graph, call: int) -> bool:
    """By an operator outside the models and their optimizers."""
    is_outside = graph.roles[call].kind == kinds.OPERATOR and graph.calls[call].module == NONE
    return is_outside and (graph.updates_by_hand or not graph.in_optimizer(call))


def _first_input(graph: Graph, call: int) -> int:
    return graph.calls[call].inputs[0]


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
