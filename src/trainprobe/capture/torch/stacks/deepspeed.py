"""DeepSpeed: its process groups, and the flat tensors of its optimizers."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from trainprobe.capture.torch.stacks import megatron
from trainprobe.capture.torch.stacks.stack import Slice, Stack, owned_weights, ranks_of
from trainprobe.schema.parallel import Lines

_Place = tuple[int, int, torch.Tensor, int]  # a `Slice`'s last four fields


class DeepSpeed(Stack):
    home = "deepspeed.runtime.engine"
    wrapper_class = "DeepSpeedEngine"
    marks = ("ds_tensor", "_hp_mapping")

    def resting(self) -> Iterator[Slice]:
        """ZeRO-3 gathers a weight only while its module runs."""
        for module, name, weight in owned_weights(self.wrapper):
            if (part := getattr(weight, "ds_tensor", None)) is not None:
                first, length = _partition(weight)
                length *= part.numel() >= length  # it may be on a disk
                yield Slice(module, name, weight, tuple(weight.ds_shape), first, length, part)

    def updated(self) -> Iterator[Slice]:
        places = dict(_places(vars(self.wrapper).get("optimizer")))
        for module, name, weight in owned_weights(self.wrapper):
            if id(weight) in places:
                shape = tuple(getattr(weight, "ds_shape", weight.shape))
                yield Slice(module, name, weight, shape, *places[id(weight)])

    def sharding(self) -> str:
        return f"ZeRO-{int(self.wrapper.zero_optimization_stage())}"

    def lines(self) -> Lines:
        if megatron.is_initialised():
            return megatron.global_lines()
        engine, mpu = vars(self.wrapper), vars(self.wrapper).get("mpu")
        getters = "get_tensor_model_parallel_group", "get_slice_parallel_group"
        tensor = next((getattr(mpu, name)() for name in getters if hasattr(mpu, name)), None)
        lines = Lines(
            data=ranks_of(engine.get("data_parallel_group")),
            tensor=ranks_of(tensor),
            context=ranks_of(engine.get("seq_parallel_group")),
            batch=ranks_of(engine.get("seq_data_parallel_group")),
        )
        used = {getattr(weight, "group_name", None) for _, _, weight in owned_weights(self.wrapper)}
        experts, copies = (
            [ranks_of(group) for key, group in (engine.get(name) or {}).items() if key in used]
            for name in ("expert_parallel_group", "expert_data_parallel_group")
        )
        if len(experts) == len(copies) == 1:  # layers may each have their own
            lines = lines._replace(expert=experts[0], expert_data=copies[0])
        return lines


def _partition(weight: Any) -> tuple[int, int]:
    """The last ranks' partitions end in padding."""
    size = weight.ds_tensor.ds_numel
    first = min(weight.ds_process_group.rank() * size, weight.ds_numel)
    return first, min(size, weight.ds_numel - first)


def _places(optimizer: Any) -> Iterator[tuple[int, _Place]]:
    known = getattr(optimizer, "__dict__", {})
    if flats := known.get("single_partition_of_fp32_groups"):  # stages 1 and 2
        yield from _fragments(known, "bit16", flats)
    elif flats := known.get("fp32_groups_flat_partition"):  # bf16, with gradients in fp32
        yield from _fragments(known, "bf16", flats)
    elif groups := known.get("fp32_groups"):  # stage 0, with a master for each weight
        for weight, master in zip(chain(*known["fp16_groups"]), chain(*groups), strict=True):
            yield id(weight), (0, weight.numel(), master, 0)
    elif flats := known.get("fp32_partitioned_groups_flat") or known.get("fp32_groups_flat"):
        for weights, flat in zip(known["fp16_groups"], flats, strict=True):  # stages 3 and 0
            offset = 0
            for weight in weights:
                part = getattr(weight, "ds_tensor", None)
                first, length = (0, weight.numel()) if part is None else _partition(weight)
                yield id(weight), (first, length, flat, offset)
                offset += length if part is None else part.ds_numel


def _fragments(known: dict[str, Any], prefix: str, masters: Any) -> Iterator[tuple[int, _Place]]:
    """A group's weights are views of one flat tensor, of which each rank updates an equal part.

    DeepSpeed's own `_hp_mapping` is wrong under `round_robin_gradients`.
    """
    names = f"{prefix}_groups", f"{prefix}_groups_flat", "real_dp_process_group"
    for weights, flat, group, master in zip(*map(known.__getitem__, names), masters, strict=False):
        size = flat.numel() // group.size()
        for weight in weights:
            start = weight.storage_offset() - flat.storage_offset() - group.rank() * size
            first, end = (min(max(x - start, 0), weight.numel()) for x in (0, size))
            yield id(weight), (first, end - first, master, max(start, 0))
