"""The tensors that outlive a step, and the values that the step leaves in them.

Weights, buffers and optimizer state are listed by name. Others, such as a moving average of the
weights, are found in the dataflow: they were there before the step, and the step updates them.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.schema.records import COLLECTIVE, NONE, VIEW, Origin

_LISTED = (kinds.PARAMETER, kinds.BUFFER, kinds.STATE)
_SUMS, _SCALES = ("add", "lerp"), ("mul", "div")
_OLDER = (Origin.EXTERNAL, Origin.CARRIED)
_MOST_ANCESTORS = 32  # an average is a few calls away from its weight


@dataclass(slots=True)
class Persistent:
    name: str
    value: int  # after the last write that was seen
    call: int  # wrote it, or listed it
    listing: int = NONE  # the first call that names it
    last_look: int = NONE  # as the step ended, which also shows writes that were not seen
    follows: int = NONE  # the listing of the weight that an unnamed tensor is computed from
    is_copy: bool = True  # of an unnamed one: nothing was computed for it, as for a snapshot
    weight: str = ""  # the one that an optimizer, hand-written too, keeps it for


def persistent_tensors(graph: Graph, follows_writes: bool = True) -> list[Persistent]:
    """Without `follows_writes`, only those that are listed, as they were listed."""
    return _Finder(graph).find(follows_writes)


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # For each value, the first value of the same memory.
        self._memory = array("i", range(len(graph.values)))
        self._place = array("i", self._memory)  # the same, of the same size: in a flat buffer
        self._listings: dict[int, int] = {}  # by memory
        self._firsts: dict[tuple[int, str], int] = {}  # listings, by module and name
        self._gradients: dict[int, int] = {}
        self._writes: dict[tuple[int, int], tuple[int, int]] = {}  # memory and size: value, call
        self._writes_in_place: dict[int, tuple[int, int]] = {}

    def find(self, follows_writes: bool) -> list[Persistent]:
        if not follows_writes:
            return list(self._named())
        self._follow_memory()
        found = [*self._named(), *self._updated_in_place(), *self._replaced()]
        return sorted(found, key=lambda each: each.call)

    def _follow_memory(self) -> None:
        graph, memory = self._graph, self._memory
        aliases: dict[int, int] = {}
        writes = []
        for index in graph.calls_where(
            lambda op: op.signature.written or op.signature.traits & VIEW
        ):
            call, signature = graph.calls[index], graph.ops[index].signature
            if signature.written:
                for value, slot in _written(graph, index):
                    aliases.setdefault(value, call.inputs[slot])
                    writes.append((value, index))
            elif signature.traits & VIEW and call.inputs:
                for value in call.outputs:
                    aliases.setdefault(value, call.inputs[0])
        sources = graph.columns.sources
        sourced = np.flatnonzero(sources.lengths())
        for value, source in zip(
            sourced.data, sources.items[sources.starts[sourced]].data, strict=True
        ):
            is_buffer = len(graph.values[value].sources) > 1  # around several weights
            if not (is_buffer and graph.elements[value].size > graph.elements[source].size):
                aliases[value] = source
        for value in sorted(aliases):
            if (source := aliases[value]) < value:
                memory[value] = memory[source]
                if graph.elements[value].size == graph.elements[source].size:
                    self._place[value] = self._place[source]
        for value, index in writes:
            if graph.hashes[value] and not graph.is_garbage(value):
                self._writes[memory[value], graph.elements[value].size] = value, index
                self._writes_in_place[self._place[value]] = value, index
        for index in sorted(index for kind in _LISTED for index in graph.by_kind[kind]):
            self._listings.setdefault(memory[graph.calls[index].inputs[0]], index)
            self._firsts.setdefault((graph.calls[index].module, graph.ops[index].name), index)
        for index in graph.by_kind[kinds.GRADIENT]:
            self._gradients[memory[graph.calls[index].inputs[0]]] = index

    def _named(self) -> Iterator[Persistent]:
        graph, found = self._graph, dict[tuple[int, str], Persistent]()
        for index in sorted(index for kind in _LISTED for index in graph.by_kind[kind]):
            call, op = graph.calls[index], graph.ops[index]
            known = found.get((call.module, op.name))
            if known is None:
                name = graph.qualified_name(index)
                weight = name.rpartition(".")[0] * (op.kind == kinds.STATE)
                found[call.module, op.name] = Persistent(
                    name, call.inputs[0], index, index, weight=weight
                )
            elif op.kind == kinds.STATE and call.place == NONE:
                known.last_look = index
            else:
                known.value, known.call = call.inputs[0], index
        firsts: dict[int, Persistent] = {}
        for each in found.values():  # a master is listed under a tied weight's first name alone
            first = firsts.setdefault(graph.calls[each.listing].inputs[0], each)
            if each.call == each.listing and first.call != first.listing:
                each.value, each.call = first.value, first.call
        places = {self._place[each.value] for each in found.values()}
        sharing = Counter(self._memory[place] for place in places)
        for each in found.values():
            key = self._memory[each.value], graph.elements[each.value].size
            value, index = self._writes.get(key, (NONE, NONE))
            if sharing[key[0]] > 1:
                value, index = self._writes_in_place.get(self._place[each.value], (NONE, NONE))
            if index > each.call:
                each.value, each.call = value, index
            yield each

    def _updated_in_place(self) -> Iterator[Persistent]:
        graph = self._graph
        for (memory, size), (value, index) in self._writes.items():
            if memory in self._listings or memory in self._gradients or size < 2:
                continue  # a single number is a counter, or a sum for the log
            # The next batch comes from outside too, and may be normalised in place.
            if graph.values[memory].origin in _OLDER and graph.from_data[value]:
                if not self._is_scratch(index):
                    yield self._unnamed(value, index)

    def _replaced(self) -> Iterator[Persistent]:
        """As in `average = 0.9 * average + 0.1 * value`."""
        graph = self._graph
        stored = {
            self._memory[value]
            for index in graph.calls_where(lambda op: op.signature.written)
            for value in graph.calls[index].inputs
        }
        for index in graph.calls_where(lambda op: op.kind == kinds.OPERATOR and op.name in _SUMS):
            call, signature = graph.calls[index], graph.ops[index].signature
            if signature.written or self._is_scratch(index):
                continue
            for value in call.outputs if call.module == NONE or not signature.requires_grad else ():
                is_last = not (graph.used[value] or value in stored or value in self._listings)
                if is_last and graph.elements[value].size > 1 and graph.from_data[value]:
                    if self._adds_to_old_version(value):
                        yield self._unnamed(value, index)

    def _adds_to_old_version(self, total: int) -> bool:
        """As opposed to a difference or a ratio of two versions, which is made for the log."""
        graph, waiting = self._graph, [total]
        for value in waiting:
            maker, memory = graph.producers[value], self._memory[value]
            if graph.elements[value].size != graph.elements[total].size or memory in self._listings:
                continue
            if graph.values[value].origin in _OLDER:
                return True
            parents = [each for each in graph.parents(value) if graph.elements[each].size > 1]
            is_sum = maker != NONE and graph.ops[maker].name in _SUMS
            is_scaled = (
                maker == NONE or graph.ops[maker].is_copy or graph.ops[maker].name in _SCALES
            )
            if (is_sum or (is_scaled and len(parents) == 1)) and len(waiting) < _MOST_ANCESTORS:
                waiting += parents
        return False

    def _is_scratch(self, index: int) -> bool:
        """What autograd and the distributed wrappers keep are buffers to work in."""
        call, signature = self._graph.calls[index], self._graph.ops[index].signature
        in_autograd = call.phase == phases.BACKWARD and max(call.module, call.forward) != NONE
        return in_autograd or bool(signature.traits & COLLECTIVE) or signature.name[:5] == "fsdp."

    def _unnamed(self, value: int, index: int) -> Persistent:
        graph, found = self._graph, Persistent("", value, index)
        for ancestor in self._ancestors(value):
            memory = self._memory[ancestor]
            if memory in self._gradients:
                found.weight = graph.qualified_name(self._gradients[memory])
            if memory not in self._listings and (maker := graph.producers[ancestor]) != NONE:
                found.is_copy &= graph.ops[maker].is_copy
            if found.follows == NONE:
                found.follows = self._first_listing(self._listings.get(memory, NONE))
        found.name = "a persistent tensor"
        if found.weight:
            found.name += f" that follows the gradient of {found.weight}"
        elif found.follows != NONE:
            found.name += f" that follows {graph.qualified_name(found.follows)}"
        return found

    def _first_listing(self, call: int) -> int:
        """A master weight is listed under its weight's name, after the update."""
        graph = self._graph
        return (
            NONE if call == NONE else self._firsts[graph.calls[call].module, graph.ops[call].name]
        )

    def _ancestors(self, value: int) -> Iterator[int]:
        """The nearest first, as far as weights, gradients and what modules have computed."""
        graph, waiting = self._graph, [value]
        for current in waiting:
            yield current
            memory, maker = self._memory[current], graph.producers[current]
            if memory in self._listings or memory in self._gradients:
                continue
            if len(waiting) < _MOST_ANCESTORS and (maker == NONE or graph.calls[maker].module < 0):
                waiting += [each for each in graph.parents(current) if each not in waiting]


def _written(graph: Graph, index: int) -> Iterator[tuple[int, int]]:
    """The results that a call leaves in its inputs, each with the input's slot."""
    signature, outputs = graph.ops[index].signature, graph.calls[index].outputs
    by_name = dict(zip(signature.outputs, outputs, strict=True))
    # Those that it does not return have the input's name. The others come first, in order.
    returned = (value for name, value in by_name.items() if name not in signature.inputs)
    for slot in signature.written:
        name = signature.inputs[slot]
        value = by_name[name] if name in by_name else next(returned, NONE)
        if value != NONE:
            yield value, slot
