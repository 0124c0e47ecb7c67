"""How a job spreads its model and its batch over ranks."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from trainprobe.schema.errors import TrainprobeError

AXES = ("tensor", "data", "pipeline")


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

    def for_header(self) -> dict[str, Any]:
        """As a layout file would give it."""
        given = {name: value for name, value in asdict(self).items() if value and name != "origin"}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}

    def sizes(self, world_size: int) -> dict[str, int]:
        data = self.data or max(world_size // (self.tensor * self.pipeline), 1)
        sizes = {"tensor": self.tensor, "data": data, "pipeline": self.pipeline}
        if math.prod(sizes.values()) != world_size:
            given = " x ".join(f"{axis} {size}" for axis, size in sizes.items())
            raise TrainprobeError(
                f"{self.origin}: {given} is not the job's {world_size} ranks. Correct the sizes."
            )
        if self.batch_offsets and len(self.batch_offsets) != data:
            raise TrainprobeError(
                f"{self.origin}: batch_offsets needs one number for each of {data} data ranks."
            )
        return sizes

    def line(self, axis: str, rank: int, world_size: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` along this axis alone."""
        sizes = self.sizes(world_size)
        stride = math.prod(sizes[other] for other in self.order[: self.order.index(axis)])
        first = rank - rank // stride % sizes[axis] * stride
        return tuple(range(first, first + stride * sizes[axis], stride))
