"""How a job spreads its model and its batch over ranks."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from trainprobe.schema.errors import TrainprobeError

AXES = ("tensor", "context", "data", "pipeline")


class Lines(NamedTuple):
    """The ranks that differ from one rank along each axis alone. Empty: only itself."""

    data: tuple[int, ...] = ()
    tensor: tuple[int, ...] = ()
    context: tuple[int, ...] = ()
    batch: tuple[int, ...] = ()  # along data and context, if that is more than `data`
    expert: tuple[int, ...] = ()
    expert_tensor: tuple[int, ...] = ()
    expert_data: tuple[int, ...] = ()  # those with the same experts
    tied: tuple[int, ...] = ()  # pipeline stages that each have a copy of the embedding

    def peers(self) -> list[tuple[int, ...]]:
        """They run the same modules."""
        return [line for line in (self.data, self.tensor, self.context) if line]

    def size(self) -> int:
        return math.prod(map(len, self.peers()))


@dataclass(frozen=True)
class ParallelLayout:
    tensor: int = 1
    data: int = 0  # 0: what the others leave of the job
    pipeline: int = 1
    order: tuple[str, ...] = AXES  # neighbouring ranks differ along the first
    micro_batches: int = 0  # 0: not known
    batch_dim: int = 0
    batch_offsets: tuple[int, ...] = ()  # each data rank's first row, where their sizes differ
    shards: Mapping[str, int] = field(default_factory=dict)  # weights' patterns to their dimension
    origin: str = "layout"
    context: int = 1
    expert: int = 1  # this many neighbouring data ranks share out the experts

    def for_header(self) -> dict[str, Any]:
        """As a layout file would give it."""
        given = {name: value for name, value in asdict(self).items() if value and name != "origin"}
        given = {n: v for n, v in given.items() if v != 1 or n not in ("context", "expert")}
        given["order"] = tuple(axis for axis in self.order if axis != "context" or axis in given)
        return {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}

    def sizes(self, world_size: int) -> dict[str, int]:
        data = self.data or max(world_size // (self.tensor * self.context * self.pipeline), 1)
        sizes = {"tensor": self.tensor, "data": data, "pipeline": self.pipeline}
        sizes |= {"context": self.context} if self.context > 1 else {}
        if math.prod(sizes.values()) != world_size:
            given = " x ".join(f"{axis} {size}" for axis, size in sizes.items())
            raise TrainprobeError(
                f"{self.origin}: {given} is not the job's {world_size} ranks. Correct the sizes."
            )
        if data * self.context % self.expert:
            raise TrainprobeError(
                f"{self.origin}: expert {self.expert} does not divide the {data * self.context} "
                "ranks that share out a batch. Correct the sizes."
            )
        if self.batch_offsets and len(self.batch_offsets) != data:
            raise TrainprobeError(
                f"{self.origin}: batch_offsets needs one number for each of {data} data ranks."
            )
        return sizes

    def line(self, axis: str, rank: int, world_size: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` along this axis alone."""
        sizes = {"context": 1} | self.sizes(world_size)
        stride = math.prod(sizes[other] for other in self.order[: self.order.index(axis)])
        first = rank - rank // stride % sizes[axis] * stride
        return tuple(range(first, first + stride * sizes[axis], stride))

    def lines(self, rank: int, world_size: int) -> Lines:
        data, tensor, context = (
            self.line(axis, rank, world_size) for axis in ("data", "tensor", "context")
        )
        batch = tuple(sorted(one + other - rank for one in data for other in context))
        group, place = divmod(batch.index(rank), self.expert)
        expert = batch[group * self.expert : (group + 1) * self.expert]
        copies = batch[place :: self.expert] if self.expert > 1 else ()
        return Lines(data, tensor, context * (self.context > 1), batch, expert, tensor, copies)
