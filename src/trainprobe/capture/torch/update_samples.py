"""Samples PyTorch's tensors without waiting for their devices."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch

from trainprobe.capture.journal import MENTION
from trainprobe.capture.torch.context import Context
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import dtype_name, has_data, unwrap
from trainprobe.capture.update_samples import UpdateSampler, encoded
from trainprobe.numerics.samples import sampled
from trainprobe.schema.records import Sample

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Every device can slice and join these.
_COMMON = frozenset((torch.float64, torch.float32, torch.float16, torch.bfloat16))
_COUNTS = frozenset((torch.int64, torch.int32))


class TorchSampler(UpdateSampler):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._context, self._values = context, context.values
        self._waiting: dict[Any, list[tuple[Sample, torch.Tensor]]] = defaultdict(list)
        self._copies: list[tuple[list[Sample], torch.Tensor]] = []

    def _sample_each(self, tensors: list[Any]) -> list[Sample | None]:
        if self._context.native is None:
            return super()._sample_each(tensors)
        return self._context.native.sample_each(tensors, self._sample)  # type: ignore[no-any-return]

    def _sample(self, tensor: Any) -> Sample | None:
        if not isinstance(tensor, torch.Tensor):
            return None
        local, form = tensor, ""
        if type(tensor) not in _PLAIN:
            with private.unobserved():
                local, form = unwrap(tensor)
        if not has_data(form) or local.is_meta or local.is_nested or local.layout != torch.strided:
            return None
        sample = Sample(self._values.read(tensor, MENTION), dtype_name(local.dtype), local.numel())
        if local.dtype == tensor.dtype and (local.dtype in _COMMON or local.dtype in _COUNTS):
            self._waiting[local.device, local.dtype].append((sample, local))
        return sample

    def _copy_out(self) -> None:
        waiting, self._waiting = self._waiting, defaultdict(list)
        for group in waiting.values():
            # Without samples an update is still judged, by its calls and its new weights.
            with private.unobserved(), suppress(RuntimeError):
                group = [each for each in group if can_be_read(each[1])]
                joined = (
                    torch.cat([sampled_elements(tensor) for _, tensor in group]) if group else None
                )
                if joined is not None:
                    self._copies.append(([sample for sample, _ in group], joined))

    def _fetch(self) -> None:
        copies, self._copies = self._copies, []
        for samples, joined in copies:
            with private.unobserved(), suppress(RuntimeError):
                stored, start = encoded(joined.cpu().double().numpy()), 0
                for sample in samples:
                    length = 4 * len(range(sample.size)[sampled(sample.size)])
                    sample.elements, start = stored[start : start + length], start + length


def can_be_read(tensor: torch.Tensor) -> bool:
    if private.is_wrapper(tensor) or private.is_functorch_wrapper(tensor):
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    # Sharded training frees storages, and leaves their tensors.
    return tensor.untyped_storage().nbytes() > 0 and not is_captured


def sampled_elements(tensor: torch.Tensor) -> torch.Tensor:
    part = tensor.reshape(-1)[sampled(tensor.numel())]
    return part if tensor.is_contiguous() else part.clone()  # lets go of the whole copy
