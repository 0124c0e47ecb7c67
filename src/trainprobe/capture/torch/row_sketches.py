"""Sketches the rows of a tensor on its device. Callers are `unobserved`."""

import torch

from trainprobe.capture.token_batches import Fit, signs
from trainprobe.schema.records import ROW_SKETCH

_AT_ONCE = 1 << 22  # elements, which bounds the memory on top of the training's
_MOST_WIDTHS = 256


class RowSketcher:
    """Number `j` of a sketch is the sum of the row's elements `j`, `j + 16`, ..., with signs."""

    def __init__(self) -> None:
        self._signs: dict[tuple[int, torch.device], torch.Tensor] = {}

    def sketch(
        self, tensor: torch.Tensor, fit: Fit, kept: torch.Tensor | None, is_result: bool = False
    ) -> torch.Tensor:
        """The infinities of a result, such as forbidden tokens' logits, count as zero."""
        rows = as_rows(tensor, fit, kept)
        count, width = rows.shape
        if count * width <= _AT_ONCE:
            return self._folded(rows, is_result)
        parts = rows.split(max(_AT_ONCE // width, 1))
        return torch.cat([self._folded(part, is_result) for part in parts])

    def _folded(self, rows: torch.Tensor, is_result: bool) -> torch.Tensor:
        count, width = rows.shape
        if (known := self._signs.get((width, rows.device))) is None:
            if len(self._signs) >= _MOST_WIDTHS:
                self._signs.clear()
            known = self._signs[width, rows.device] = torch.from_numpy(signs(width)).to(rows.device)
        terms = (rows if rows.element_size() in (2, 4) else rows.float()) * known
        if is_result:
            terms.nan_to_num_(torch.nan, 0.0, 0.0)
        if width % ROW_SKETCH:
            terms = torch.nn.functional.pad(terms, (0, -width % ROW_SKETCH))
        return terms.reshape(count, -1, ROW_SKETCH).sum(1)


def as_rows(tensor: torch.Tensor, fit: Fit, kept: torch.Tensor | None) -> torch.Tensor:
    if fit.axes[-1] != len(fit.axes) - 1:
        tensor = tensor.movedim(fit.axes, tuple(range(len(fit.axes))))
    if kept is None:
        return tensor.reshape(fit.count, -1)
    kept = kept.to(tensor.device)
    if len(fit.axes) == 2:  # without a copy of the whole
        return tensor[kept // tensor.shape[1], kept % tensor.shape[1]].reshape(len(kept), -1)
    return tensor.reshape(fit.count, -1)[kept]


def margins(scores: torch.Tensor, chosen: int) -> torch.Tensor:
    """How far each row's last chosen score is ahead of the next, as a share of their usual size."""
    scores = scores.float()
    best = scores.topk(chosen + 1).values
    size = scores.nan_to_num(0.0, 0.0, 0.0).square().mean(1).sqrt()
    return (best[:, -2] - best[:, -1]) / torch.maximum(size, best[:, -2].abs()).clamp_min(1e-30)
