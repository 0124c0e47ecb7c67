"""Records where weights and modules' edges lie in the tensors of the whole job."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainprobe.capture.journal import Journal
from trainprobe.capture.torch import distributed
from trainprobe.capture.torch.job_values import JobValues
from trainprobe.capture.torch.models import Models
from trainprobe.capture.torch_base import private
from trainprobe.numerics import cuts
from trainprobe.numerics.cuts import Box, Seat
from trainprobe.schema.parallel import ParallelLayout
from trainprobe.schema.records import NONE, Group, Header, Share


class Shares:
    def __init__(
        self,
        journal: Journal,
        values: JobValues,
        models: Models,
        header: Header,
        layout: ParallelLayout | None,
    ) -> None:
        self._journal, self._values, self._models = journal, values, models
        self._rank, self._world_size, self._layout = header.rank, header.world_size, layout
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._seats: list[Seat] | None = None
        self._data: tuple[int, ...] = ()
        self._tensor: tuple[int, ...] = ()
        self._wrapped: dict[int, int] = {}  # weights under DDP, to their groups
        self._boxes: dict[Any, tuple[Box, str]] = {}
        self._parts: dict[Any, int] = {}
        self._calls: dict[tuple[int, bool], int] = {}
        self._micro_batch = 0
        self._has_meshes = False  # then a weight that is no DTensor is whole

    def notice(self, module: torch.nn.Module) -> None:
        """DDP may be wrapped around the model that was given."""
        if isinstance(module, DistributedDataParallel) and module not in self._wrappers:
            self._wrappers.add(module)
            self._seats = None

    def begin_model_call(self, module: int) -> None:
        series = module, torch.is_grad_enabled()  # an evaluation takes none of the batch's rows
        self._micro_batch = self._calls[series] = self._calls.get(series, -1) + 1

    def finish_step(self, is_last: bool) -> tuple[int, ...]:
        """The groups whose ranks run the same modules as this one."""
        self._seated()
        self._seats, self._parts, self._calls = None, {}, {}
        if is_last:
            self._boxes.clear()  # a mesh holds its process groups
        lines = (line for line in (self._data, self._tensor) if line)
        return tuple(self._journal.add_group(Group("", line)) for line in lines)

    def add_edge(self, call: int, tensors: Sequence[Any], values: Sequence[int]) -> None:
        for slot, (tensor, value) in enumerate(zip(tensors, values, strict=True)):
            if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
                declared, partial = self._declared(tensor)
                shape, is_float = tuple(tensor.shape), tensor.is_floating_point()
                for seat in self._seated():
                    boxes = cuts.activation_boxes(
                        shape, is_float, seat, self._micro_batch, declared
                    )
                    self._add(call, slot, tensor, value, boxes, partial)

    def add_weight(
        self, call: int, tensor: torch.Tensor, value: int, name: str, owner: torch.Tensor
    ) -> None:
        """`tensor` is the weight `owner`, or its gradient."""
        declared, partial = self._declared(tensor)
        if declared is not None:
            self._add(call, 0, tensor, value, [declared], partial)
            return
        is_split = getattr(owner, "tensor_model_parallel", None)
        dim = int(getattr(owner, "partition_dim", 0)) if is_split else None
        stride = int(getattr(owner, "partition_stride", 1))
        for seat in self._seated() if is_split is not False and not self._has_meshes else ():
            boxes = cuts.weight_boxes(tuple(tensor.shape), seat, name, dim, stride)
            self._add(call, 0, tensor, value, boxes, "")

    def add_replicas(self, call: int, weight: torch.Tensor) -> None:
        self._seated()
        groups = []
        if distributed.is_distributed(weight):
            groups = [group for group, replicates in distributed.mesh_lines(weight) if replicates]
        elif self._layout and hasattr(weight, "tensor_model_parallel"):
            # Megatron marks experts' weights, which differ between data ranks, with allreduce.
            groups += [Group("", self._data)] * getattr(weight, "allreduce", True)
            is_shared = getattr(weight, "allreduce", True) and not weight.tensor_model_parallel
            groups += [Group("", self._tensor)] * is_shared
        for group in groups:
            if len(group.ranks) > 1:
                self._journal.add_replicas(call, self._journal.add_group(group))
        if id(weight) in self._wrapped:
            self._journal.add_replicas(call, self._wrapped[id(weight)])

    def _seated(self) -> list[Seat]:
        if self._seats is None:
            with private.unobserved():
                self._survey()
            rank, layout = self._rank, self._layout
            if layout is not None:
                self._data = layout.line("data", rank, self._world_size)
                self._tensor = layout.line("tensor", rank, self._world_size)
                self._seats = [cuts.seat_in(layout, rank, self._world_size)]
            elif self._data or self._tensor:
                data, tensor = (line or (rank,) for line in (self._data, self._tensor))
                places = [(line.index(rank), len(line)) for line in (data, tensor)]
                self._seats = [Seat("", places[0], places[1])]
            else:
                few = self._world_size <= cuts.MOST_GUESSED_RANKS
                self._seats = cuts.guessed_seats(rank, self._world_size) if few else []
        return self._seats

    def _survey(self) -> None:
        """What the wrappers and the weights say of the layout."""
        modules = list(self._models.modules())
        self._wrappers.update(m for m in modules if isinstance(m, DistributedDataParallel))
        self._data, self._tensor = distributed.sharded_data_ranks(modules), ()
        self._wrapped = {}
        for wrapper in self._wrappers:
            group = distributed.describe_group(wrapper.process_group)
            self._data = max(self._data, group.ranks, key=len)
            for name, weight in wrapper.module.named_parameters():
                if name not in wrapper.parameters_to_ignore:
                    self._wrapped[id(weight)] = self._journal.add_group(group)
        meshes = {
            id(weight.device_mesh): weight  # type: ignore[attr-defined]
            for _, _, weight in self._models.tensors(buffers=False)
            if distributed.is_distributed(weight)
        }
        self._has_meshes = bool(meshes)
        for weight in meshes.values():
            for group, _ in distributed.mesh_lines(weight):
                if not set(group.ranks) <= set(self._data):
                    self._tensor = group.ranks
        is_megatron = any(
            getattr(weight, "tensor_model_parallel", False)
            for _, _, weight in self._models.tensors(buffers=False)
        )
        if is_megatron and not self._tensor and len(self._data) < self._world_size:
            self._data = ()  # the tensor group is not known, so neither is the layout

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
            key = value, box.whole[1:], box.start
            if box.is_in_place:
                part = value
            elif (part := self._parts.get(key, NONE)) == NONE:
                part = self._parts[key] = self._values.part(tensor, box)
            if part != NONE:
                self._journal.add_share(
                    Share(call, slot, box.cut, box.whole, box.start, part, partial)
                )
