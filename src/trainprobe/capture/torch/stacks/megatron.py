"""megatron-core: its process groups, master weights and distributed optimizer."""

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from trainprobe.capture.torch.stacks.stack import Slice, Stack, owned_weights, ranks_of
from trainprobe.schema.parallel import Lines

_STATE = "megatron.core.parallel_state"
_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_GROUPS = {
    "data": "_DATA_PARALLEL_GROUP",
    "tensor": "_TENSOR_MODEL_PARALLEL_GROUP",
    "context": "_CONTEXT_PARALLEL_GROUP",
    "batch": "_DATA_PARALLEL_GROUP_WITH_CP",
    "expert": "_EXPERT_MODEL_PARALLEL_GROUP",
    "expert_tensor": "_EXPERT_TENSOR_PARALLEL_GROUP",
    "expert_data": "_EXPERT_DATA_PARALLEL_GROUP",
    "tied": "_EMBEDDING_GROUP",
}


def is_initialised() -> bool:
    return getattr(sys.modules.get(_STATE), _GROUPS["data"], None) is not None


def is_own(module: Any) -> bool:
    return any(base.__name__ == "MegatronModule" for base in type(module).__mro__)


def is_split(module: Any, name: str, weight: Any) -> bool | None:
    """Between tensor-parallel ranks. Without `perform_initialization`, no attribute says how."""
    if getattr(weight, "tensor_model_parallel", False):
        return True
    kind = type(module).__name__
    is_parallel = "ColumnParallel" in kind or (name == "weight" and "Parallel" in kind)
    return None if is_parallel and not name.startswith("layer_norm") else False


def is_tied(weight: Any) -> bool:
    return getattr(weight, "shared_embedding", False) is True


def global_lines() -> Lines:
    state = sys.modules.get(_STATE)
    found: Any = {axis: ranks_of(getattr(state, name, None)) for axis, name in _GROUPS.items()}
    return Lines(**found)


def micro_batches(frame: FrameType | None) -> int:
    """Only the schedule that calls the model knows their number. 0 if there is none."""
    while frame is not None:
        if frame.f_globals.get("__name__") == _SCHEDULES and frame.f_code.co_name == "forward_step":
            count = frame.f_locals.get("num_microbatches")
            return count if isinstance(count, int) else 0
        frame = frame.f_back
    return 0


class Megatron(Stack):
    home = "megatron.core.distributed.distributed_data_parallel"
    wrapper_class = "DistributedDataParallel"
    marks = ("main_grad",)

    def resting(self) -> Iterator[Slice]:
        """With overlap, the other ranks' parts arrive only when the module is called."""
        if self._overlaps():
            yield from self._own_parts()

    def updated(self) -> Iterator[Slice]:
        for own in self._own_parts():
            master = getattr(own.weight, "main_param", None)
            yield own if master is None else own._replace(flat=master, offset=0)

    def lines(self) -> Lines:
        """A model may have been given other groups than the global ones."""
        names = ("dp", "tp", "dp_cp", "ep", "expt_dp")
        given = (ranks_of(getattr(self.wrapper, f"{name}_group", None)) for name in names)
        axes = zip(("data", "tensor", "batch", "expert", "expert_data"), given, strict=True)
        found: Any = {axis: ranks for axis, ranks in axes if ranks}
        return global_lines()._replace(**found)

    def sharding(self) -> str:
        config, overlap = self.wrapper.ddp_config, " with overlap" * self._overlaps()
        return f"distributed optimizer{overlap}" if config.use_distributed_optimizer else ""

    def _overlaps(self) -> bool:
        return bool(getattr(self.wrapper.ddp_config, "overlap_param_gather", False))

    def _own_parts(self) -> Iterator[Slice]:
        """The distributed optimizer cuts each bucket into equal parts, through the weights."""
        ranges = dict(self._ranges()) if self.wrapper.ddp_config.use_distributed_optimizer else {}
        for module, name, weight in owned_weights(self.wrapper):
            if hasattr(weight, "main_grad") and weight.requires_grad:
                first, end = ranges.get(id(weight), (0, weight.numel()))
                shape = tuple(weight.shape)
                yield Slice(module, name, weight, shape, first, end - first, weight, first)

    def _ranges(self) -> Iterable[tuple[int, tuple[int, int]]]:
        for buffer in (*self.wrapper.buffers, *self.wrapper.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                size = bucket.grad_data.numel() // group.size()
                for weight in bucket.params_list:
                    low = bucket.offset + group.rank() * size - buffer.param_index_map[weight][0]
                    first, end = (min(max(x, 0), weight.numel()) for x in (low, low + size))
                    yield id(weight), (first, end)
