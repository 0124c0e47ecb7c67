"""Finds the copies of a model's weights that an optimizer holds in their place."""

from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress

import torch

from trainprobe.capture.torch.update_samples import can_be_read, sampled_elements
from trainprobe.capture.torch_base import private

_WIDE = (torch.float32, torch.float64)


class MasterWeights:
    def __init__(self) -> None:
        self._found: dict[tuple[int, ...], dict[int, int]] = {}

    def of(self, weights: list[torch.Tensor], held: list[torch.Tensor]) -> dict[int, int]:
        """From a weight's id to its master's. They are matched once, before their first update,
        since that waits for the device."""
        key = tuple(map(id, held))
        if key not in self._found:
            self._found[key] = {}
            with private.unobserved(), suppress(RuntimeError):
                self._found[key] = _matched(weights, held)
        return self._found[key]


def _matched(weights: list[torch.Tensor], held: list[torch.Tensor]) -> dict[int, int]:
    """Equal weights, such as those of fresh norms, go by their order. So do all, if the values
    differ and the shapes leave no doubt."""
    weights = [each for each in weights if each.requires_grad and _is_plain(each)]
    found, wide = {}, [each for each in held if each.dtype in _WIDE and _is_plain(each)]
    if [each.shape for each in weights] == [each.shape for each in wide]:
        in_order = dict(zip(map(id, weights), map(id, wide), strict=True))
    else:
        in_order = {}
    for dtype in {each.dtype for each in weights if wide}:
        waiting = defaultdict(list)
        for master in reversed(wide):
            waiting[_contents(master, dtype)].append(master)
        for weight in (each for each in weights if each.dtype == dtype):
            if masters := waiting[_contents(weight, dtype)]:
                found[id(weight)] = id(masters.pop())
    return found if len(found) >= len(in_order) else in_order


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and can_be_read(tensor)


def _contents(tensor: torch.Tensor, dtype: torch.dtype) -> Hashable:
    return tensor.shape, *sampled_elements(tensor).cpu().to(dtype).tolist()
