"""Sketches the rows of a tensor: with the C kernel where it can, or else on the tensor's device."""

import numpy as np
import torch

from trainprobe.capture.torch_base import private
from trainprobe.numerics import scan
from trainprobe.numerics.rows import MASKED, Fit, signs
from trainprobe.schema.records import ROW_SKETCH

if scan.KERNELS != ("plain",):
    from trainprobe.numerics._kernel import sketch_rows

_AT_ONCE = 1 << 22  # elements, which bounds the memory on top of the training's
_MOST_KNOWN = 256
_IS_BFLOAT16 = {torch.float32: False, torch.bfloat16: True}
_IN_ORDER = (), (0,), (0, 1)


class RowSketcher:
    def __init__(self) -> None:
        self._signs: dict[int, bytes] = {}
        self._on_device: dict[tuple[bytes, str, torch.device], torch.Tensor] = {}

    def sketch(self, tensor: torch.Tensor, fit: Fit, kept: bytes | None) -> bytes | torch.Tensor:
        """`kept` are the rows' indices as int32."""
        size = tensor.numel()
        if (known := self._signs.get(width := size // fit.count)) is None:
            if len(self._signs) >= _MOST_KNOWN:
                self._signs.clear()
            known = self._signs[width] = signs(width).tobytes()
        is_short = _IS_BFLOAT16.get(tensor.dtype)
        if (
            is_short is not None
            and tensor.is_cpu
            and fit.axes in _IN_ORDER
            and scan.KERNEL != "plain"
        ):
            end = (tensor.storage_offset() + size) * (2 if is_short else 4)
            if tensor.is_contiguous() and end <= tensor.untyped_storage().nbytes():
                if not tensor.is_neg() and (address := tensor.data_ptr()):
                    return sketch_rows(address, is_short, fit.count, known, kept)
        with private.unobserved():
            own = self._moved(known, "<f4", tensor.device)
            parts = self.rows(tensor, fit, kept).split(max(_AT_ONCE // width, 1))
            folded = [_folded(part, own) for part in parts]
            return folded[0] if len(folded) == 1 else torch.cat(folded)

    def rows(self, tensor: torch.Tensor, fit: Fit, kept: bytes | None) -> torch.Tensor:
        """Callers are `unobserved`."""
        if fit.axes not in _IN_ORDER:
            tensor = tensor.movedim(fit.axes, tuple(range(len(fit.axes))))
        if kept is None:
            return tensor.reshape(fit.count, -1)
        chosen = self._moved(kept, "<i4", tensor.device).long()
        if len(fit.axes) == 2:  # without a copy of the whole
            return tensor[chosen // tensor.shape[1], chosen % tensor.shape[1]].reshape(
                len(chosen), -1
            )
        return tensor.reshape(fit.count, -1)[chosen]

    def _moved(self, data: bytes, dtype: str, device: torch.device) -> torch.Tensor:
        if (key := (data, dtype, device)) not in self._on_device:
            if len(self._on_device) >= _MOST_KNOWN:
                self._on_device.clear()
            self._on_device[key] = torch.from_numpy(np.frombuffer(data, dtype).copy()).to(device)
        return self._on_device[key]


def _folded(rows: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    rows = rows.float()
    terms = rows.masked_fill(rows <= MASKED, 0.0).mul_(signs)
    if rest := -len(signs) % ROW_SKETCH:
        terms = torch.nn.functional.pad(terms, (0, rest))
    return terms.reshape(len(rows), -1, ROW_SKETCH).sum(1)


def margins(scores: torch.Tensor, chosen: int) -> torch.Tensor:
    """How far each row's last chosen score is ahead of the next, as a share of their usual size."""
    scores = scores.float()
    best = scores.topk(chosen + 1).values
    size = scores.nan_to_num(0.0, 0.0, 0.0).square().mean(1).sqrt()
    return (best[:, -2] - best[:, -1]) / torch.maximum(size, best[:, -2].abs()).clamp_min(1e-30)
