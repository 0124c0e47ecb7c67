"""Finds out how a job is spread over its ranks, and where this one sits."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FrameType

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainprobe.capture.torch import distributed
from trainprobe.capture.torch.models import Models
from trainprobe.capture.torch.stacks import experts, megatron
from trainprobe.capture.torch.stacks.stack import Slice
from trainprobe.capture.torch.stacks.wrappers import Wrappers
from trainprobe.capture.torch_base import private
from trainprobe.numerics import cuts
from trainprobe.numerics.cuts import Seat
from trainprobe.schema.parallel import Lines, ParallelLayout
from trainprobe.schema.records import Group, Header


@dataclass
class _Survey:
    lines: Lines = field(default_factory=Lines)
    seats: list[Seat] = field(default_factory=list)
    is_read: bool = False  # from a trainer's own groups
    is_megatron: bool = False
    has_meshes: bool = False  # then a weight that is no DTensor is whole
    wrapped: dict[int, Group] = field(default_factory=dict)  # weights under DDP
    experts: dict[int, int] = field(default_factory=dict)  # by module: how many it has
    in_experts: set[int] = field(default_factory=set)  # the ids of those, and of all inside


class PlaceInJob:
    """It looks once in each step."""

    def __init__(
        self, header: Header, layout: ParallelLayout | None, models: Models, wrappers: Wrappers
    ) -> None:
        self._rank, self._world_size, self._layout = header.rank, header.world_size, layout
        self._models, self._wrappers = models, wrappers
        self._ddp: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._found: _Survey | None = None

    def notice(self, module: nn.Module) -> None:
        """DDP may be wrapped around the model that was given."""
        if isinstance(module, DistributedDataParallel) and module not in self._ddp:
            self._ddp.add(module)
            self.forget()

    def forget(self) -> None:
        self._found = None

    def begin_model_call(self, frame: FrameType | None) -> None:
        found = self._survey()
        if found.is_megatron and not (self._layout and self._layout.micro_batches):
            count = megatron.micro_batches(frame)
            found.seats = [
                seat._replace(layout=replace(seat.layout, micro_batches=count), is_read=True)
                for seat in found.seats
            ]

    def seats(self) -> list[Seat]:
        return self._survey().seats

    def lines(self) -> Lines:
        return self._survey().lines

    def description(self) -> str:
        """Runs in which it differs cannot be compared rank by rank."""
        if not self._survey().is_read:
            return ""
        sizes = [(axis, len(line)) for axis, line in self.lines()._asdict().items()]
        words = [f"{axis}={n}" for axis, n in sizes if n > 1 and axis not in ("batch", "tied")]
        configs = (vars(module).get("config") for module in self._models.modules())
        words += ["sequence"] * any(getattr(c, "sequence_parallel", 0) is True for c in configs)
        return ", ".join([*words, *self._wrappers.shardings()] or ["one rank"])

    def first_experts(self) -> dict[int, int]:
        found = self._survey()
        index = found.seats[0].expert[0] if len(found.seats) == 1 else 0
        return {module: index * count for module, count in found.experts.items() if index}

    def tied_modules(self) -> tuple[int, ...]:
        weights = self._models.tensors(buffers=False) if len(self.lines().tied) > 1 else ()
        return tuple(entry.index for entry, _, weight in weights if megatron.is_tied(weight))

    def is_stacked(self, module: nn.Module) -> bool:
        """Whether each of its weights holds all of a rank's experts."""
        return id(module) not in self._survey().in_experts

    def is_split(self, of: Slice) -> bool | None:
        """Between tensor-parallel ranks. None if nothing says."""
        if (found := self._survey()).is_megatron:
            return megatron.is_split(of.module, of.name, of.weight)
        return False if found.has_meshes else getattr(of.weight, "tensor_model_parallel", None)

    def replicas(self, of: Slice) -> Iterator[Group]:
        found, weight = self._survey(), of.weight
        lines, is_expert = found.lines, experts.is_expert(weight)
        if distributed.is_distributed(weight):
            yield from (group for group, replicates in distributed.mesh_lines(weight) if replicates)
        elif found.is_read or (self._layout and hasattr(weight, "tensor_model_parallel")):
            yield Group("", lines.expert_data if is_expert else lines.batch or lines.data)
            if self.is_split(of) is False and not found.has_meshes:
                yield Group("", lines.expert_tensor * found.is_read if is_expert else lines.tensor)
            if megatron.is_tied(weight):
                yield Group("", lines.tied)
        if id(weight) in found.wrapped:
            yield found.wrapped[id(weight)]

    def _survey(self) -> _Survey:
        if self._found is None:
            with private.unobserved():
                self._found = found = self._look()
            rank, layout = self._rank, self._layout or ParallelLayout()
            if found.is_megatron and not layout.batch_dim:
                layout = replace(layout, batch_dim=1)
            if found.lines.peers():
                found.seats = [cuts.seat_in(found.lines, rank, layout)]
            elif self._world_size <= cuts.MOST_GUESSED_RANKS:
                found.seats = cuts.guessed_seats(rank, self._world_size)
        return self._found

    def _look(self) -> _Survey:
        modules, found = list(self._models.modules()), _Survey()
        self._look_at_pytorch(modules, found)
        self._wrappers.look()
        found.is_megatron = megatron.is_initialised() and any(map(megatron.is_own, modules))
        read = self._wrappers.lines() or (megatron.global_lines() if found.is_megatron else None)
        if read is not None and read.size() >= found.lines.size():
            found.lines = read._replace(tensor=read.tensor or found.lines.tensor)
            found.is_read = True
        if self._layout and not (found.is_read and found.is_megatron):
            found.lines = self._layout.lines(self._rank, self._world_size)
        for entry in self._models.by_index if len(found.lines.expert) > 1 else ():
            if (module := entry.module()) is not None and (count := experts.count_experts(module)):
                found.experts[entry.index] = count
                found.in_experts.update(map(id, module.modules()))
        return found

    def _look_at_pytorch(self, modules: list[nn.Module], found: _Survey) -> None:
        self._ddp.update(m for m in modules if isinstance(m, DistributedDataParallel))
        data, tensor = distributed.sharded_data_ranks(modules), tuple[int, ...]()
        for wrapper in self._ddp:
            group = distributed.describe_group(wrapper.process_group)
            data = max(data, group.ranks, key=len)
            for name, weight in wrapper.module.named_parameters():
                if name not in wrapper.parameters_to_ignore:
                    found.wrapped[id(weight)] = group
        weights = [weight for _, _, weight in self._models.tensors(buffers=False)]
        meshes = {id(w.device_mesh): w for w in weights if distributed.is_distributed(w)}  # type: ignore[attr-defined]
        for weight in meshes.values():
            for group, _ in distributed.mesh_lines(weight):
                if not set(group.ranks) <= set(data):
                    tensor = group.ranks
        is_split = any(getattr(weight, "tensor_model_parallel", False) for weight in weights)
        if is_split and not tensor and len(data) < self._world_size:
            data = ()  # the tensor group is not known, so neither is the layout
        found.lines, found.has_meshes = Lines(data, tensor), bool(meshes)
