"""Gives the monitor the parts of weights that Megatron, DeepSpeed and FSDP1 keep, by name."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import distributed, nn

from trainprobe.capture.module_tree import joined
from trainprobe.capture.monitor.readings import Readings
from trainprobe.capture.torch.monitor.names import named_modules
from trainprobe.capture.torch.monitor.sampler import as_shard
from trainprobe.capture.torch.stacks import experts, megatron
from trainprobe.capture.torch.stacks.stack import Slice
from trainprobe.capture.torch.stacks.wrappers import Wrappers
from trainprobe.capture.torch_base import private
from trainprobe.schema.history import DATA_GROUP, VALUE, Key


class Part(NamedTuple):
    name: str
    of: Slice
    is_shard: bool  # also a whole weight, if no other rank updates it

    def cut(self, tensor: Any) -> Any:
        """Of a tensor like the one that holds it."""
        return as_shard(self.of.of(tensor)) if self.is_shard else tensor

    def gradient(self) -> Any:
        return as_shard(self.of.gradient()) if self.is_shard else self.of.gradient()

    def state(self, optimizer: Any) -> Any:
        found = self.of.state(optimizer.state)
        is_cut = self.is_shard and isinstance(found, Mapping)
        return {name: as_shard(each) for name, each in found.items()} if is_cut else found


class Sharded:
    def __init__(self) -> None:
        self._models: Sequence[nn.Module] = ()
        self._wrappers = Wrappers(lambda: (m for model in self._models for m in model.modules()))
        self._resting: dict[int, list[Part]] = {}  # by the weight that the model has
        self._updated: dict[int, dict[int, list[Part]]] = defaultdict(dict)  # by optimizer, tensor

    def look(self, models: Sequence[nn.Module]) -> None:
        self._models, self._resting = models, {}
        self._wrappers.look()
        for part in self._named(self._wrappers.resting(), is_shard=True):
            self._resting.setdefault(id(part.of.weight), []).append(part)

    def forget(self) -> None:
        self._models, self._resting = (), {}
        self._updated.clear()

    def at_rest(self, name: str, weight: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """What this rank has of it between two steps. FSDP1's flat weight stands for several."""
        if id(weight) not in self._resting:
            yield name, weight
        for part in self._resting.get(id(weight), ()):
            if part.of.length:
                yield part.name, part.cut(part.of.flat)

    def notice(self, optimizer: Any, held: list[torch.Tensor]) -> list[Part]:
        """What it is about to update. ZeRO hands it one flat tensor at a time."""
        found, is_shard = self._wrappers.updated(held), self._wrappers.cuts_weights()
        named = self._named([each for own in found.values() for each in own], is_shard)
        for flat in found:
            self._updated[id(optimizer)][flat] = []
        for part in named:
            self._updated[id(optimizer)][id(part.of.flat)].append(part)
        return named

    def of(self, optimizer: Any) -> list[Part]:
        """All that it has been seen to update."""
        return [part for own in self._updated.get(id(optimizer), {}).values() for part in own]

    def flats(self, optimizer: Any) -> set[int]:
        return set(self._updated.get(id(optimizer), ()))

    def elsewhere(self) -> list[Part]:
        """Those that other ranks update."""
        return self._named(self._wrappers.elsewhere(), is_shard=True)

    def describe_peers(self, readings: Readings) -> None:
        """Equal values would not show replicas whose very first gradients are not reduced."""
        if not (lines := self._wrappers.lines()) or not lines.data:
            return
        rank, is_megatron = distributed.get_rank(), megatron.is_initialised()
        readings.put_number(Key(VALUE, "", 0, DATA_GROUP), min(lines.data))
        for path, module in named_modules(self._models):
            for name, weight in private.own_tensors(module, False):
                if experts.is_expert(weight):
                    first = min(lines.expert_data or [rank])
                else:
                    first = min(lines.batch or lines.data)
                    if is_megatron and megatron.is_split(module, name, weight) is False:
                        first += min(lines.tensor or [rank]) - rank
                readings.first_replicas[joined(path, name)] = first

    def _named(self, slices: list[Slice], is_shard: bool) -> list[Part]:
        """A tied weight has its first name."""
        paths = {id(m): path for path, m in named_modules(self._models)} if slices else {}
        found: dict[object, Part] = {}
        for each in (each for each in slices if id(each.module) in paths):
            name = joined(paths[id(each.module)], each.name)
            place = id(each.weight), each.offset if each.length else name, each.length
            found.setdefault(place, Part(name, each, is_shard))
        return list(found.values())
