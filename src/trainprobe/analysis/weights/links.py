"""Which elements of one checkpoint stand for which of the other."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainprobe.formats.checkpoints.stored import Checkpoint, UncheckableError

REFERENCE, SUSPECT = 0, 1
NUMBER = re.compile(r"(?<![^.])\d{1,9}(?![^.])")  # a whole part of a dotted name
_SHORT_ROW = 8


class Link(NamedTuple):
    reference: str
    suspect: str
    by: str  # name, mapping, value, analogy or tie


class Fusion(NamedTuple):
    """The rows of `whole` are `groups` rounds, each with an equal share of every part in turn."""

    side: int  # of the whole
    whole: str
    parts: tuple[str, ...]
    groups: int
    turned: tuple[bool, bool]  # whether the whole, and the parts, are transposed first


@dataclass
class Pairing:
    sides: tuple[Checkpoint, Checkpoint]
    links: list[Link] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)

    def free(self, side: int) -> list[str]:
        """The weights that have no counterpart yet."""
        taken = {link[side] for link in self.links}
        for fusion in self.fusions:
            taken.update([fusion.whole] if fusion.side == side else fusion.parts)
        return [name for name in self.sides[side].weights if name not in taken]

    def shape(self, side: int, name: str) -> tuple[int, ...]:
        return self.sides[side].weights[name].shape

    def try_load(self, side: int, name: str) -> NDArray[Any] | None:
        try:
            return self.sides[side].weights[name].load()
        except UncheckableError as error:
            self.sides[side].unreadable[name] = str(error)
            return None


def row_shape(shape: tuple[int, ...], turned: bool) -> tuple[int, int]:
    """As a matrix. Stacked matrices lie one below the other; a convolution has a row a filter."""
    if len(shape) < 2:
        return math.prod(shape), 1
    if turned:
        shape = (*shape[:-2], shape[-1], shape[-2])
    if len(shape) == 3 and shape[-1] >= _SHORT_ROW:
        return shape[0] * shape[1], shape[2]
    return shape[0], math.prod(shape[1:])


def as_rows(array: NDArray[Any], turned: bool) -> NDArray[Any]:
    shape = row_shape(array.shape, turned)
    return (np.swapaxes(array, -1, -2) if turned and array.ndim > 1 else array).reshape(shape)


def template(name: str) -> str:
    return NUMBER.sub("*", name)


def layer_of(name: str) -> str:
    found = NUMBER.search(name)
    return found[0] if found else ""
