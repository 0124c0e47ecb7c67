"""Sums gradients by the values of their weights, which no transposing or fusing changes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_BINS = 1021
_APART = 0.3  # rounding stays far below this, and elements in other places make it 1.4


class ByValue(NamedTuple):
    shape: tuple[int, ...]
    start: tuple[float, ...]  # the first elements, which tell its order
    counts: torch.Tensor
    sums: torch.Tensor


def by_value(weights: Sequence[torch.Tensor], dtype: torch.dtype) -> list[ByValue]:
    """`dtype` is a short one, in which both sides have the same values."""
    found = []
    for weight in weights:
        is_plain = type(weight.grad) is torch.Tensor and weight.grad.layout == torch.strided
        if weight.grad is not None and is_plain and weight.is_floating_point():
            values = weight.detach().cpu().to(dtype).flatten()
            bins = (values.view(torch.int16).int() % _BINS + 1) * (values != 0)  # 0: padding
            sums = bins.bincount(weight.grad.cpu().flatten().float(), _BINS + 1)[1:]
            counts = bins.bincount(minlength=_BINS + 1)[1:]
            found.append(ByValue(tuple(weight.shape), tuple(values[:8].tolist()), counts, sums))
    return found


def are_misplaced(theirs: list[ByValue], ours: list[ByValue]) -> bool:
    """Whether weights that are stored in another way get other weights' gradients."""
    shared = {each[:2] for each in theirs} & {each[:2] for each in ours}
    sides = [[each for each in own if each[:2] not in shared] for own in (theirs, ours)]
    if not all(sides):
        return False
    counts = [torch.stack([each.counts for each in own]).sum(0) for own in sides]
    sums = [torch.stack([each.sums for each in own]).sum(0) for own in sides]
    size = max(each.norm() for each in sums)
    return torch.equal(*counts) and bool((sums[0] - sums[1]).norm() > _APART * size)
