"""Which module of the suspect is which module of the reference."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.analysis.graph.heuristics import heuristic
from trainprobe.analysis.graph.sequences import align
from trainprobe.formats.mapping import ModuleMapping
from trainprobe.numerics.distance import relative_distance
from trainprobe.schema.records import NONE, Kind, Phase
from trainprobe.schema.run import WRAPPER_NAMES

# Equal weights after a cast to bf16 are 0.4% apart at most; unrelated ones, 140%.
_SAME_WEIGHTS = 0.02


class ModuleTree:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.modules = graph, graph.step.tables.modules
        self.weights: dict[int, list[int]] = defaultdict(list)
        for index in graph.by_kind[Kind.PARAMETER]:
            if (call := graph.calls[index]).phase == Phase.PARAMETER:
                self.weights[call.module].append(call.inputs[0])
        self._children: dict[int, list[int]] = defaultdict(list)
        self.contents: list[list[int]] = [[] for _ in self.modules]  # weights, with children's
        for index, module in enumerate(self.modules):
            self._children[module.parent].append(index)
            ancestor, own = index, self.weights.get(index)
            while own and ancestor != NONE:
                self.contents[ancestor] += own
                ancestor = self.modules[ancestor].parent

    def children(self, parent: int) -> list[int]:
        """Each under the name that it has in `parent`, with wrappers looked through."""
        return self._children[self.unwrapped(parent)]

    def unwrapped(self, index: int) -> int:
        while index != NONE and len(inner := self._children[index]) == 1:
            if self.modules[inner[0]].name not in WRAPPER_NAMES:
                break
            index = inner[0]
        return index

    def name(self, index: int) -> str:
        return self.modules[index].name

    def kind(self, index: int) -> str:
        return self.modules[self.unwrapped(index)].class_name

    def sizes(self, index: int) -> tuple[int, ...]:
        return tuple(self.graph.elements[value].size for value in self.contents[index])


@heuristic
def _adapter_around_a_layer(a: ModuleTree, b: ModuleTree, left: int, right: int) -> bool:
    """One module holds the other's weights in a child, and more. They have not moved there."""
    is_leaf = (
        left in a.weights and not a.children(left),
        right in b.weights and not b.children(right),
    )
    sizes = a.sizes(left), b.sizes(right)
    small, large = sizes if is_leaf[0] else sizes[::-1]
    return is_leaf[0] != is_leaf[1] and Counter(small) < Counter(large)


class ModulePairs:
    def __init__(self, reference: Graph, suspect: Graph, mapping: ModuleMapping | None) -> None:
        self._left, self._right = ModuleTree(reference), ModuleTree(suspect)
        self.to_reference: dict[int, int] = {NONE: NONE}
        self._taken = {NONE}
        if mapping is not None:
            self._follow(mapping)
        self._match_children(NONE, NONE)
        self._match_leftovers()

    def _pair(self, left: int, right: int) -> None:
        if self._claim(left, right):
            self._match_children(left, right)

    def _claim(self, left: int, right: int) -> bool:
        """Pairs two modules if both are free. Returns whether they are a pair."""
        left, right = self._left.unwrapped(left), self._right.unwrapped(right)
        if right not in self.to_reference and left not in self._taken:
            self.to_reference[right] = left
            self._taken.add(left)
        return self.to_reference.get(right) == left

    def _follow(self, mapping: ModuleMapping) -> None:
        by_path = {(m.model, m.path): index for index, m in enumerate(self._left.modules)}
        order = {entry: ("*" in entry, place) for place, entry in enumerate(mapping.entries)}
        given = {
            (by_path[module.model, found[1]], index): order[found[0]]
            for index, module in reversed(list(enumerate(self._right.modules)))
            if (found := mapping.lookup(module.path)) and (module.model, found[1]) in by_path
        }
        # All entries first, so that none loses its module to what another implies for children.
        # Of two that want one module, the one that `lookup` would prefer gets it.
        for pair in sorted(given, key=given.__getitem__):
            self._claim(*pair)
        for pair in given:
            self._pair(*pair)

    def _match_children(self, left: int, right: int) -> None:
        a, b = self._left, self._right
        lefts, rights = a.children(left), b.children(right)
        if not (lefts or rights):
            return
        if [(a.name(i), a.kind(i)) for i in lefts] == [(b.name(i), b.kind(i)) for i in rights]:
            for pair in zip(lefts, rights, strict=True):
                self._pair(*pair)
            return
        # A number is only a position, which an inserted layer shifts. A word is a name.
        named = {a.name(i): i for i in lefts if a.name(i) and not a.name(i).isdigit()}
        for index in rights:
            if b.name(index) in named:
                self._pair(named[b.name(index)], index)
        lefts = [i for i in lefts if a.unwrapped(i) not in self._taken]
        rights = [i for i in rights if b.unwrapped(i) not in self.to_reference]
        twins = self._by_weights(lefts, rights, a.contents, b.contents)
        twins = {k: v for k, v in twins.items() if sum(b.sizes(k)) == sum(a.sizes(v))}
        for index, twin in twins.items():
            self._pair(twin, index)

        def both(describe: Callable[[ModuleTree, int], Hashable]) -> tuple[object, object]:
            return (lambda i: describe(a, i)), (lambda i: describe(b, i))

        passes = [
            (lambda i: i, lambda i: twins.get(i, "none")),
            both(lambda tree, i: (tree.kind(i), tree.sizes(i))),
            both(lambda tree, i: tree.sizes(i) or (tree, i)),
            both(lambda tree, i: tree.name(i)),
        ]
        for pair in align(lefts, rights, passes):  # type: ignore[arg-type]
            self._pair(*pair)

    def _match_leftovers(self) -> None:
        """Modules that have moved to another parent are known by their weights."""
        a, b = self._left, self._right
        adapted = [
            (left, right)
            for right, left in self.to_reference.items()
            if NONE not in (left, right) and _adapter_around_a_layer(a, b, left, right)
        ]
        inside = [
            {w for each in adapted for w in t.contents[each[s]]} for s, t in enumerate((a, b))
        ]
        lefts = [i for i in a.weights if i not in self._taken and a.weights[i][0] not in inside[0]]
        rights = [
            i for i in b.weights if i not in self.to_reference and b.weights[i][0] not in inside[1]
        ]
        twins = self._by_weights(lefts, rights, a.weights, b.weights)
        passes = [
            (lambda i: i, lambda i: twins.get(i, "none")),
            (lambda i: (a.kind(i), a.sizes(i)), lambda i: (b.kind(i), b.sizes(i))),
        ]
        for left, right in [*((v, k) for k, v in twins.items()), *align(lefts, rights, passes)]:
            while NONE not in (left, right) and a.sizes(left) == b.sizes(right):
                self._pair(left, right)
                left, right = a.modules[left].parent, b.modules[right].parent

    def _by_weights(
        self,
        lefts: list[int],
        rights: list[int],
        left_weights: list[list[int]] | dict[int, list[int]],
        right_weights: list[list[int]] | dict[int, list[int]],
    ) -> dict[int, int]:
        """Pairs whose largest weights are equal, and equal to no other's."""
        a, b = self._left.graph, self._right.graph

        def largest(graph: Graph, weights: list[int]) -> int:
            known = (value for value in weights if graph.hashes[value])
            return max(known, key=lambda value: graph.elements[value].size, default=NONE)

        candidates = defaultdict(list)
        for index in lefts:
            if (value := largest(a, left_weights[index])) != NONE:
                candidates[a.elements[value].size].append((index, a.fingerprint(value)))
        twins = {}
        for index in rights:
            if (value := largest(b, right_weights[index])) != NONE:
                own = b.fingerprint(value)
                close = [
                    other
                    for other, theirs in candidates[b.elements[value].size]
                    if relative_distance(theirs, own) < _SAME_WEIGHTS
                ]
                if len(close) == 1:
                    twins[index] = close[0]
        return twins
