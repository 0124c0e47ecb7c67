"""Where PyTorch keeps gradients, and an optimizer's settings and state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from trainprobe.capture.state_listing import Listing, StateListing, full_name
from trainprobe.capture.torch.context import Context
from trainprobe.capture.torch.masters import MasterWeights
from trainprobe.capture.torch.update_samples import TorchSampler
from trainprobe.schema.records import Kind, Phase


class StateRecorder(StateListing):
    def __init__(self, context: Context) -> None:
        super().__init__(context, TorchSampler(context))
        self._shares, self._master_weights = context.shares, MasterWeights()

    def _masters(self, weights: list[Any], held: list[Any]) -> Mapping[int, int]:
        return self._master_weights.of(weights, held)

    def _gradient_of(self, weight: torch.Tensor, gradients: Any) -> Any:
        # Megatron-style trainers accumulate beside the parameter.
        gradient = getattr(weight, "main_grad", None)
        return weight.grad if gradient is None and weight.is_leaf else gradient

    def _weights_of(self, optimizer: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for number, group in enumerate(optimizer.param_groups):
            for index, weight in enumerate(group["params"]):
                yield f"param_groups[{number}][{index}]", weight

    def _settings_of(self, optimizer: Any) -> list[dict[str, Any]]:
        groups = [
            {name: value for name, value in group.items() if name not in ("params", "param_names")}
            for group in optimizer.param_groups
        ]
        # In older releases, only the class tells these two apart.
        for group in groups if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) else ():
            group.setdefault("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW))
        return groups

    def _state_of(self, optimizer: Any) -> Callable[[Any], Mapping[str, Any]]:
        # With `get`, since `state` is a defaultdict. A wrapper may have none of its own.
        state = getattr(optimizer, "state", None)
        return lambda weight: state.get(weight, {}) if isinstance(state, Mapping) else {}

    def _on_listed(self, kind: Kind, phase: Phase, listed: Iterable[Listing]) -> None:
        if self._shares is None or kind == Kind.BUFFER:
            return
        for ((entry, name, weight), tensor), (call, value) in listed:
            self._shares.add_weight(call, tensor, value, full_name(entry, name), weight)
            if phase == Phase.PARAMETER:
                self._shares.add_replicas(call, weight)
