"""Tells from the models' inputs whether two steps were batched differently."""

import math
from typing import NamedTuple

from trainprobe.analysis.graph import kinds, phases
from trainprobe.analysis.graph.dataflow import Graph, structural
from trainprobe.numerics.distance import FLOOR, relative_distance
from trainprobe.schema.dtypes import roundoff
from trainprobe.schema.records import GRAD_ENABLED


class Totals(NamedTuple):
    """What stays the same however values are ordered and split."""

    size: int
    total: float
    squares: float
    tolerance: float  # relative

    def __add__(self, other: "Totals") -> "Totals":  # type: ignore[override]
        sums = self.size + other.size, self.total + other.total, self.squares + other.squares
        return Totals(*sums, max(self.tolerance, other.tolerance))

    def agree_but_for_padding(self, other: "Totals") -> bool:
        """Whether copies of one number make up the difference."""
        more = abs(self.size - other.size)
        sign = 1 if self.size >= other.size else -1
        total, squares = sign * (self.total - other.total), sign * (self.squares - other.squares)
        filler, tolerance = total / (more or math.inf), max(self.tolerance, other.tolerance)
        slack = tolerance * max(self.squares, other.squares)
        is_whole = tolerance > 1e-9 or abs(filler - round(filler)) < 1e-3
        is_even = abs(total - filler * more) <= tolerance * math.sqrt(self.size * self.squares)
        return is_whole and is_even and abs(squares - filler**2 * more) <= slack


_NOTHING = Totals(0, 0.0, 0.0, 1e-12)


class Input(NamedTuple):
    """The main argument of a model call."""

    call: int
    shape: tuple[int, ...]
    digest: bytes
    totals: Totals | None
    is_trained: bool


@structural
def _main_arguments(graph: Graph) -> list[tuple[int, int]]:
    found = []
    for call in graph.by_kind[kinds.ENTER]:
        record, names = graph.calls[call], graph.ops[call].signature.inputs
        if record.phase == phases.INPUT and record.inputs:
            slot = next((i for i, name in enumerate(names) if name.endswith("input_ids")), 0)
            found.append((call, record.inputs[slot]))
    return found


def inputs_of(graph: Graph) -> list[Input]:
    found = []
    for call, value in _main_arguments(graph):
        element, totals = graph.elements[value], None
        if graph.hashes[value] and element.size and not graph.has_nonfinite(value):
            own = graph.fingerprint(value)
            tolerance = max(4 * roundoff(element.dtype), FLOOR) if element.is_float else 1e-12
            totals = Totals(element.size, own.mean * element.size, own.norm * own.norm, tolerance)
        is_trained = bool(graph.ops[call].signature.traits & GRAD_ENABLED)
        found.append(Input(call, element.shape, graph.hashes[value], totals, is_trained))
    return found


def has_other_shapes(graphs: tuple[Graph, Graph], has_rows: bool) -> bool:
    """Whether the first thing to differ is the shape of a batch. Without rows, a run that only
    makes more model calls, or has its dimensions in another order, is compared call by call."""
    shapes = [[graph.elements[v].shape for _, v in _main_arguments(graph)] for graph in graphs]
    if shapes[0] == shapes[1]:
        return False
    if has_rows:
        return True
    shorter, longer = sorted(map(inputs_of, graphs), key=len)
    rest = iter(longer)
    if all(any(are_the_same(one, other) for other in rest) for one in shorter):
        return False
    for one, other in zip(shorter, longer, strict=False):
        if one.shape != other.shape:
            is_permuted = sorted(one.shape) == sorted(other.shape) and len(shorter) == len(longer)
            is_reshaped = one.shape[:1] == other.shape[:1] and math.prod(one.shape) == math.prod(
                other.shape
            )
            return not (is_permuted or is_reshaped)
        if not are_the_same(one, other):
            break
    return hold_the_same_data(graphs) is True


def has_other_order(graphs: tuple[Graph, Graph]) -> bool:
    """Whether the same values stand in other rows, columns or model calls."""
    pairs = list(zip(*map(_main_arguments, graphs), strict=False))
    if all(graphs[0].hashes[a] == graphs[1].hashes[b] for (_, a), (_, b) in pairs):
        return False
    inputs = [inputs_of(graph) for graph in graphs]
    is_cast = all(_is_cast(graphs, a, b) for (_, a), (_, b) in pairs)
    return len(inputs[0]) == len(inputs[1]) and not is_cast and _agree(inputs) is True


def hold_the_same_data(graphs: tuple[Graph, Graph]) -> bool | None:
    """Of the model calls that are trained on, padding aside. None if that cannot be told."""
    return _agree([[each for each in inputs_of(graph) if each.is_trained] for graph in graphs])


def _agree(inputs: list[list[Input]]) -> bool | None:
    if not all(inputs) or any(each.totals is None for own in inputs for each in own):
        return None
    theirs, ours = (sum((x.totals for x in own if x.totals), _NOTHING) for own in inputs)
    return theirs.agree_but_for_padding(ours)


def are_the_same(one: Input, other: Input) -> bool:
    if one.shape != other.shape or one.digest == other.digest:
        return one.shape == other.shape
    return not (one.totals and other.totals) or one.totals.agree_but_for_padding(other.totals)


def _is_cast(graphs: tuple[Graph, Graph], a: int, b: int) -> bool:
    if graphs[0].hashes[a] == graphs[1].hashes[b] or not (
        graphs[0].hashes[a] and graphs[1].hashes[b]
    ):
        return True
    limit = 0.1 * graphs[1].elements[b].is_float
    return relative_distance(graphs[0].fingerprint(a), graphs[1].fingerprint(b)) <= limit
