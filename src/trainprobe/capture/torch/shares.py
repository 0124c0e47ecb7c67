"""Records where weights and modules' edges lie in the tensors of the whole job."""

import math
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace

from trainprobe.capture.recording import Recording
from trainprobe.capture.torch import distributed
from trainprobe.capture.torch.job_values import JobValues
from trainprobe.capture.torch.models import Models
from trainprobe.capture.torch.place_in_job import PlaceInJob
from trainprobe.capture.torch.stacks import experts
from trainprobe.capture.torch.stacks.stack import Slice
from trainprobe.capture.torch.stacks.wrappers import Wrappers
from trainprobe.capture.torch_base import private
from trainprobe.numerics import cuts
from trainprobe.numerics.cuts import Box
from trainprobe.schema.records import NONE, Group, Share, StepEnd


class Shares:
    def __init__(
        self, recording: Recording, values: JobValues, models: Models, wrappers: Wrappers
    ) -> None:
        self._journal, self._values = recording.journal, values
        self._place = PlaceInJob(recording.header, recording.options.layout, models, wrappers)
        self._boxes: dict[Any, tuple[Box, str]] = {}
        self._parts: dict[Any, int] = {}
        self._calls: dict[tuple[int, bool], int] = {}
        self._micro_batch = 0

    def notice(self, module: torch.nn.Module) -> None:
        self._place.notice(module)

    def begin_model_call(self, module: int, frame: FrameType | None) -> None:
        series = module, torch.is_grad_enabled()  # an evaluation takes none of the batch's rows
        self._micro_batch = self._calls[series] = self._calls.get(series, -1) + 1
        self._place.begin_model_call(frame)

    def finish_step(self, end: StepEnd, is_last: bool) -> StepEnd:
        place = self._place
        end = replace(
            end,
            peers=tuple(self._journal.add_group(Group("", x)) for x in place.lines().peers()),
            layout=place.description(),
            first_experts=place.first_experts(),
            tied=place.tied_modules(),
        )
        place.forget()
        self._parts, self._calls = {}, {}
        if is_last:
            self._boxes.clear()  # a mesh holds its process groups
        return end

    def add_edge(self, call: int, tensors: Sequence[Any], values: Sequence[int]) -> None:
        for slot, (tensor, value) in enumerate(zip(tensors, values, strict=True)):
            if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
                declared, partial = self._declared(tensor)
                shape, is_float = tuple(tensor.shape), tensor.is_floating_point()
                for seat in self._place.seats():
                    boxes = cuts.activation_boxes(
                        shape, is_float, seat, self._micro_batch, declared
                    )
                    self._add(call, slot, tensor, value, boxes, partial)

    def add_weight(self, call: int, tensor: torch.Tensor, value: int, name: str, of: Slice) -> None:
        """`tensor` holds these elements of a weight, or of its gradient."""
        declared, partial = self._declared(tensor)
        if declared is not None:
            self._add(call, 0, tensor, value, [declared], partial)
        elif of.is_whole:
            own = cuts.entire(cuts.DECLARED, tuple(tensor.shape))
            boxes = (box for box in self._weight_boxes(own, name, of) if box != own)
            self._add(call, 0, tensor, value, boxes, "")
        else:
            for own in cuts.run_boxes(of.shape, of.first, of.length):
                with private.unobserved():
                    piece = tensor[own.offset - of.first :][: math.prod(own.shape)].view(own.shape)
                for box in self._weight_boxes(own, name, of):
                    if (part := self._values.part(piece, box)) != NONE:
                        cut = box.cut + cuts.FLAT
                        self._journal.add_share(Share(call, 0, cut, box.whole, box.start, part))

    def add_replicas(self, call: int, of: Slice) -> None:
        for group in self._place.replicas(of):
            if len(group.ranks) > 1:
                self._journal.add_replicas(call, self._journal.add_group(group))

    def _weight_boxes(self, own: Box, name: str, of: Slice) -> list[Box]:
        is_split, boxes = self._place.is_split(of), list[Box]()
        dim = int(getattr(of.weight, "partition_dim", 0)) if is_split else None
        stride = int(getattr(of.weight, "partition_stride", 1))
        seats, is_expert = self._place.seats(), experts.is_expert(of.weight)
        for seat in seats if is_split is not False else ():
            seat = seat._replace(tensor=seat.expert_tensor) if is_expert else seat
            boxes += cuts.weight_boxes(own, seat, name, dim, stride)
        if not any(box.cut == cuts.DECLARED for box in boxes):
            boxes.append(own._replace(cut="replicated") if boxes and not of.is_whole else own)
        if is_expert and len(seats) == 1 and own.whole and self._place.is_stacked(of.module):
            index, size = seats[0].expert
            boxes = [b.along(b.cut, 0, index * b.whole[0], size * b.whole[0]) for b in boxes]
        return boxes

    def _declared(self, tensor: Any) -> tuple[Box | None, str]:
        if not distributed.is_distributed(tensor) or not tensor.device_mesh.get_coordinate():
            return None, ""
        key = tensor.shape, tensor.device_mesh, tensor.placements
        if key not in self._boxes:
            with private.unobserved():
                self._boxes[key] = distributed.declared_box(tensor)
        return self._boxes[key]

    def _add(
        self,
        call: int,
        slot: int,
        tensor: torch.Tensor,
        value: int,
        boxes: Iterable[Box],
        partial: str,
    ) -> None:
        for box in boxes:
            key = value, box.whole[1:], box.start, box.shape, *(x.start for x in box.within)
            if box.is_in_place:
                part = value
            elif (part := self._parts.get(key, NONE)) == NONE:
                part = self._parts[key] = self._values.part(tensor, box)
            if part != NONE:
                self._journal.add_share(
                    Share(call, slot, box.cut, box.whole, box.start, part, partial)
                )
