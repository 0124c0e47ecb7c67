"""FSDP1, which joins the weights of each unit into one flat parameter and cuts that."""

from collections.abc import Iterator
from typing import Any

from torch import distributed

from trainprobe.capture.torch.stacks.stack import Slice, Stack, ranks_of
from trainprobe.schema.parallel import Lines


class Fsdp(Stack):
    home = "torch.distributed.fsdp.fully_sharded_data_parallel"
    wrapper_class = "FullyShardedDataParallel"
    marks = ("_fsdp_flattened", "_is_flat_param")

    def resting(self) -> Iterator[Slice]:
        if flat := self._flat():
            yield from _slices(flat[0], getattr(flat[0], "_local_shard", flat[0]))

    def updated(self) -> Iterator[Slice]:
        for flat in self._flat():
            for each in _slices(flat, flat):
                is_original = flat._params is not None  # then it is a view of its own part
                yield each._replace(flat=each.weight, offset=0) if is_original else each

    def sharding(self) -> str:
        return "FSDP1"

    def lines(self) -> Lines:
        is_hybrid = vars(self.wrapper).get("_inter_node_pg") is not None
        everyone = tuple(range(distributed.get_world_size()))
        return Lines(data=everyone if is_hybrid else ranks_of(self.wrapper.process_group))

    def _flat(self) -> list[Any]:
        handle = vars(self.wrapper).get("_handle")
        return [] if handle is None else [handle.flat_param]


def _slices(flat: Any, shard: Any) -> Iterator[Slice]:
    found = {}
    weights = flat._params or [flat] * len(flat._shapes)
    for info, weight, shape, own in zip(
        flat._param_infos, weights, flat._shapes, flat._shard_param_infos, strict=True
    ):
        first, length = own.intra_param_start_idx or 0, own.numel_in_shard or 0
        place = first, length, shard, own.offset_in_shard or 0
        found[info.module, info.param_name] = each = Slice(
            info.module, info.param_name, weight, tuple(shape), *place
        )
        yield each
    for tied in flat._shared_param_infos:
        each = found[tied.prim_module, tied.prim_param_name]
        yield each._replace(module=tied.module, name=tied.param_name)
