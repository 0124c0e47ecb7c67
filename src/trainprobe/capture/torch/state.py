"""Where PyTorch keeps gradients, and an optimizer's settings and state."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from trainprobe.capture.module_tree import Entry, Member
from trainprobe.capture.state_listing import Listing, StateListing, full_name, no_state
from trainprobe.capture.torch.context import Context
from trainprobe.capture.torch.masters import MasterWeights
from trainprobe.capture.torch.stacks.stack import Slice, gradient_of
from trainprobe.capture.torch.update_samples import TorchSampler
from trainprobe.capture.torch_base import private
from trainprobe.capture.update_samples import StateOf
from trainprobe.schema.records import Kind, Phase

_Owned = tuple[Entry, str, Any]
_Listed = TypeVar("_Listed", _Owned, Member)


class StateRecorder(StateListing):
    def __init__(self, context: Context) -> None:
        super().__init__(context, TorchSampler(context))
        self._context, self._master_weights = context, MasterWeights()
        self._slices: dict[int, tuple[torch.Tensor, Slice]] = {}  # by the tensor that is listed

    def after_update(self, optimizer: Any, place: int) -> None:
        super().after_update(optimizer, place)
        self._slices.clear()  # a view keeps memory that the trainer means to free

    def before_forward(self, place: int, has_new_model: bool = False) -> None:
        super().before_forward(place, has_new_model)
        if not self._recording.in_optimizer:
            self._slices.clear()

    def finish_step(self, last: bool) -> None:
        super().finish_step(last)
        self._slices.clear()

    def _weights(self) -> Sequence[_Owned]:
        self._context.wrappers.look()
        members, slices = super()._weights(), self._context.wrappers.resting()
        if not slices:
            return members
        replaced = {id(each.weight) for each in slices}
        homes = {(id(each.module), each.name) for each in slices}  # a view may stand there by now
        kept = [
            (entry, name, weight)
            for entry, name, weight in members
            if id(weight) not in replaced and (id(entry.module()), name) not in homes
        ]
        return _in_order([*kept, *self._listed_slices(slices)])

    def _named(self, optimizer: Any, weights: list[Any]) -> list[Member]:
        slices = self._context.wrappers.updated(weights)
        if not slices:
            return super()._named(optimizer, weights)
        first_names: dict[tuple[int, int, int], Slice] = {}
        for each in (each for own in slices.values() for each in own):
            first_names.setdefault((id(each.flat), each.offset, each.length), each)
        others = super()._named(optimizer, [each for each in weights if id(each) not in slices])
        return _in_order([*others, *self._listed_slices(first_names.values())])

    def _listed_slices(self, slices: Iterable[Slice]) -> Iterator[_Owned]:
        for each in slices:
            if each.length and (entry := self._context.models.find(each.module)):
                tensor, learns = each.of(each.flat), each.weight.requires_grad
                with private.unobserved():
                    if tensor.requires_grad != learns:
                        tensor = tensor.detach().requires_grad_(learns)
                self._slices[id(tensor)] = tensor, each
                yield entry, each.name, tensor

    def _slice_of(self, tensor: torch.Tensor) -> Slice | None:
        return self._slices[id(tensor)][1] if id(tensor) in self._slices else None

    def _masters(self, weights: list[Any], held: list[Any]) -> Mapping[int, int]:
        return self._master_weights.of(weights, held)

    def _gradients_of(self, members: Sequence[Member], gradients: Any) -> list[Any]:
        return [
            each.gradient() if (each := self._slice_of(weight)) else gradient_of(weight)
            for _, _, weight in members
        ]

    def _weights_of(self, optimizer: Any) -> list[torch.Tensor]:
        return [weight for group in optimizer.param_groups for weight in group["params"]]

    def _names_of(self, optimizer: Any) -> list[str]:
        return [
            f"param_groups[{number}][{index}]"
            for number, group in enumerate(optimizer.param_groups)
            for index in range(len(group["params"]))
        ]

    def _settings_of(self, optimizer: Any) -> list[dict[str, Any]]:
        groups = [
            {name: value for name, value in group.items() if name not in ("params", "param_names")}
            for group in optimizer.param_groups
        ]
        # In older releases, only the class tells these two apart.
        for group in groups if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) else ():
            group.setdefault("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW))
        return groups

    def _state_of(self, optimizer: Any) -> StateOf:
        state = getattr(optimizer, "state", None)  # a wrapper may have none of its own
        if not (isinstance(state, Mapping) and state):
            return no_state
        if not self._slices:  # once for each weight of every step
            return lambda weights: [state.get(each, {}) for each in weights]  # it is a defaultdict
        return lambda weights: [
            own.state(state) if (own := self._slice_of(each)) else state.get(each, {})
            for each in weights
        ]

    def _on_listed(self, kind: Kind, phase: Phase, listed: Iterable[Listing]) -> None:
        if (shares := self._context.shares) is None or kind == Kind.BUFFER:
            return
        for (entry, name, weight), tensor, call, value in listed:
            module = entry.module() if entry else None
            each = self._slice_of(weight) or Slice.entire(module, name, weight)
            shares.add_weight(call, tensor, value, full_name(entry, name), each)
            if phase == Phase.PARAMETER or (kind != Kind.STATE and not each.is_whole):
                shares.add_replicas(call, each)


def _in_order(members: list[_Listed]) -> list[_Listed]:
    return sorted(members, key=lambda member: member[0].index if member[0] else sys.maxsize)
