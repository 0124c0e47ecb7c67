"""Where PyTorch keeps gradients, and an optimizer's settings and state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from trainprobe.capture.module_tree import Member
from trainprobe.capture.state_listing import Listing, StateListing, full_name, no_state
from trainprobe.capture.torch.context import Context
from trainprobe.capture.torch.masters import MasterWeights
from trainprobe.capture.torch.update_samples import TorchSampler
from trainprobe.capture.update_samples import StateOf
from trainprobe.schema.records import Kind, Phase


class StateRecorder(StateListing):
    def __init__(self, context: Context) -> None:
        super().__init__(context, TorchSampler(context))
        self._shares, self._master_weights = context.shares, MasterWeights()

    def _masters(self, weights: list[Any], held: list[Any]) -> Mapping[int, int]:
        return self._master_weights.of(weights, held)

    def _gradients_of(self, members: Sequence[Member], gradients: Any) -> list[Any]:
        # Megatron-style trainers accumulate beside the parameter.
        return [
            weight.grad
            if (main := getattr(weight, "main_grad", None)) is None and weight.is_leaf
            else main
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
        return lambda weights: [state.get(each, {}) for each in weights]  # it is a defaultdict

    def _on_listed(self, kind: Kind, phase: Phase, listed: Iterable[Listing]) -> None:
        if self._shares is None or kind == Kind.BUFFER:
            return
        for (entry, name, weight), tensor, call, value in listed:
            self._shares.add_weight(call, tensor, value, full_name(entry, name), weight)
            if phase == Phase.PARAMETER:
                self._shares.add_replicas(call, weight)
