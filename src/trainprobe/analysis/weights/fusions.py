"""Finds weights that are several of the other side's put together, by where their rows turn up."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.weights.links import (
    NUMBER,
    REFERENCE,
    SUSPECT,
    Fusion,
    Pairing,
    as_rows,
    layer_of,
    row_shape,
)

_COLUMNS = 32  # of a row: enough to know it again
# Relative distance of a row from itself after a cast. Few columns come that near by chance.
_NEAR, _NEAR_IF_NARROW, _NARROW = 0.1, 0.01, 8
_MOST_CANDIDATES = 4096
_BLOCK = 1024


def find_fusions(pairing: Pairing) -> None:
    for side in REFERENCE, SUSPECT:
        _Search(pairing, side).run()


class _Search:
    def __init__(self, pairing: Pairing, side: int) -> None:
        self._pairing, self._side = pairing, side
        self._parts: dict[str, dict[str, None]] = defaultdict(dict)  # by layer
        for name in pairing.free(1 - side):
            self._parts[layer_of(name)][name] = None
        self._edges: dict[tuple[str, bool], NDArray[np.float64] | None] = {}

    def run(self) -> None:
        pairing, side = self._pairing, self._side
        for name in pairing.free(side):
            if len(pairing.shape(side, name)) > 1:
                self._take(self._by_rows(name))
        found = {fusion.whole: fusion for fusion in pairing.fusions if fusion.side == side}
        examples = _usual_ones(found.values())
        # A layer that is put together unlike the others is held to their order.
        odd = [
            fusion
            for name, fusion in found.items()
            if (usual := examples.get(_pattern(name))) and _recipe(usual) != _recipe(fusion)
        ]
        for fusion in odd:
            pairing.fusions.remove(fusion)
            for part in fusion.parts:
                self._parts[layer_of(part)][part] = None
        for fusion in odd:
            usual = examples[_pattern(fusion.whole)]
            self._take(self._by_analogy(fusion.whole, usual) or fusion)
        # Biases have no rows to know them by, and a changed weight's rows are not found.
        found = {fusion.whole: fusion for fusion in pairing.fusions if fusion.side == side}
        for name in pairing.free(side):
            weight = name.removesuffix("bias") + "weight"
            if example := found.get(weight) or examples.get(_pattern(name)):
                self._take(self._by_analogy(name, example))

    def _take(self, fusion: Fusion | None) -> None:
        if fusion and all(part in self._parts[layer_of(part)] for part in fusion.parts):
            self._pairing.fusions.append(fusion)
            for part in fusion.parts:
                del self._parts[layer_of(part)][part]

    def _rows(self, part: str, turned: bool) -> tuple[int, int]:
        return row_shape(self._pairing.shape(1 - self._side, part), turned)

    def _by_analogy(self, whole: str, example: Fusion) -> Fusion | None:
        old, new = example.whole.rpartition(".")[2], whole.rpartition(".")[2]
        parts = list(example.parts)
        if layer_of(whole) != layer_of(example.whole):
            parts = [NUMBER.sub(layer_of(whole), part, count=1) for part in parts]
        parts = [part.removesuffix(old) + new if old != new else part for part in parts]
        if not all(part in self._parts[layer_of(part)] for part in parts):
            return None
        fusion = example._replace(whole=whole, parts=tuple(parts))
        return fusion if self._fits(fusion) else None

    def _fits(self, fusion: Fusion) -> bool:
        count, width = row_shape(self._pairing.shape(self._side, fusion.whole), fusion.turned[0])
        shapes = [self._rows(part, fusion.turned[1]) for part in fusion.parts]
        return sum(n for n, _ in shapes) == count and all(
            w == width and n and n % fusion.groups == 0 for n, w in shapes
        )

    def _by_rows(self, whole: str) -> Fusion | None:
        shape, array = self._pairing.shape(self._side, whole), None
        scopes = [list(self._parts[layer_of(whole)])]
        if len(scopes[0]) < sum(map(len, self._parts.values())) <= _MOST_CANDIDATES:
            scopes.append([name for names in self._parts.values() for name in names])
        for names, *turned in itertools.product(scopes, (False, True), (False, True)):
            count, width = row_shape(shape, bool(turned[0]))
            sizes = {name: self._rows(name, bool(turned[1])) for name in names}
            parts = [name for name, (n, w) in sizes.items() if w == width > 1 and 0 < n < count]
            if sum(sizes[name][0] for name in parts) < count or len(parts) < 2:
                continue
            edges = {n: e for n in parts if (e := self._edge_rows(n, bool(turned[1]))) is not None}
            array = self._pairing.try_load(self._side, whole) if array is None else array
            if array is None or not edges:
                return None
            rows = as_rows(array, bool(turned[0]))
            places = _places(np.concatenate(list(edges.values())), rows).reshape(-1, 2)
            for end in 0, 1:
                # Of equal parts, the first gets the place.
                at = {int(p[end]): n for n, p in reversed([*zip(edges, places, strict=True)])}
                order = sorted(place for place in at if place >= 0)
                if len(order) > 1:
                    share = order[-1] - order[-2] if end else order[1] - order[0]
                    groups = max(sizes[at[order[-end]]][0] // share, 1)
                    found = tuple(at[place] for place in order)
                    how = bool(turned[0]), bool(turned[1])
                    if self._fits(fusion := Fusion(self._side, whole, found, groups, how)):
                        return fusion
        return None

    def _edge_rows(self, part: str, turned: bool) -> NDArray[np.float64] | None:
        """The start of its first row and of its last: either will do if the other has changed."""
        if (part, turned) not in self._edges:
            array = self._pairing.try_load(1 - self._side, part)
            for way in False, True:
                rows = None if array is None else as_rows(array, way)[[0, -1]]
                self._edges[part, way] = None if rows is None else _starts(rows)
        return self._edges[part, turned]


def _pattern(name: str) -> str:
    """Equal for a weight and a bias, in every layer."""
    return NUMBER.sub("*", name, count=1).removesuffix("weight").removesuffix("bias")


def _recipe(fusion: Fusion) -> tuple[str, ...]:
    """Equal for layers that are put together alike. Empty if a part is another layer's."""
    is_local = all(layer_of(part) == layer_of(fusion.whole) for part in fusion.parts)
    return tuple(map(_pattern, fusion.parts)) if is_local else ()


def _usual_ones(fusions: Iterable[Fusion]) -> dict[str, Fusion]:
    alike: dict[tuple[str, ...], list[Fusion]] = defaultdict(list)
    for fusion in filter(_recipe, fusions):
        alike[(_pattern(fusion.whole), *_recipe(fusion))].append(fusion)
    return {_pattern(each[0].whole): each[0] for each in sorted(alike.values(), key=len)}


def _starts(rows: NDArray[Any]) -> NDArray[np.float64]:
    start = rows[:, :_COLUMNS]
    return np.nan_to_num((start.real if start.dtype.kind == "c" else start).astype(np.float64))


@np.errstate(all="ignore")
def _places(wanted: NDArray[np.float64], rows: NDArray[Any]) -> NDArray[np.int64]:
    """The nearest row to each, or -1 if none is near."""
    squares = np.square(wanted).sum(1)
    best = squares * (_NEAR if rows.shape[1] >= _NARROW else _NEAR_IF_NARROW) ** 2
    best[squares == 0] = -math.inf
    places = np.full(len(wanted), -1, np.int64)
    for start in range(0, len(rows), _BLOCK):
        block = _starts(rows[start : start + _BLOCK])
        apart = squares[:, None] + np.square(block).sum(1) - 2 * wanted @ block.T
        nearest = apart.min(1)
        better = nearest < best
        places[better], best[better] = start + apart.argmin(1)[better], nearest[better]
    return places
