"""MindSpore's gradients, which are handed around and not kept on the weights."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import mindspore as ms

from trainprobe.capture.mindspore import elements
from trainprobe.capture.mindspore.context import Context
from trainprobe.capture.mindspore.settings import parameter_groups
from trainprobe.capture.module_tree import Member
from trainprobe.capture.nested import storable_text
from trainprobe.capture.state_listing import StateListing
from trainprobe.capture.update_samples import StateOf, UpdateSampler, encoded
from trainprobe.numerics.samples import sampled
from trainprobe.schema.records import NONE, Sample


class _Sampler(UpdateSampler):
    def _sample(self, tensor: Any) -> Sample | None:
        dtype = elements.dtype_name(tensor.dtype)
        if not isinstance(tensor, ms.Tensor) or dtype.startswith("complex"):
            return None
        try:
            flat = elements.copied(tensor).reshape(-1)
        except Exception:  # its listing says that it could not be read
            return None
        return Sample(NONE, dtype, flat.size, encoded(flat[sampled(flat.size)]))


class StateRecorder(StateListing):
    def __init__(self, context: Context) -> None:
        super().__init__(context, _Sampler(context))
        # Of the latest backward pass, by weight, for a step in which no optimizer gets them.
        self._latest: dict[int, Any] = {}

    def after_backward(self, weights: Sequence[Any], gradients: Sequence[Any]) -> None:
        if not self._gradients_listed:
            self._latest.update(zip(map(id, weights), gradients, strict=True))

    def before_update(self, optimizer: Any, place: int, gradients: Any) -> None:
        given, self._latest = gradients if isinstance(gradients, tuple | list) else (), {}
        by_weight = dict(zip(map(id, optimizer.parameters), given, strict=False))
        super().before_update(optimizer, place, by_weight)
        if by_weight:
            self.sample(optimizer, by_weight)

    def finish_step(self, last: bool) -> None:
        super().finish_step(last)
        self._latest = {}

    def _gradients_of(self, members: Sequence[Member], gradients: Any) -> list[Any]:
        return [self._gradient_of(member[2], gradients) for member in members]

    def _gradient_of(self, weight: Any, gradients: Any) -> Any:
        gradient = (self._latest if gradients is True else gradients).get(id(weight))
        if gradient is None or isinstance(gradient, ms.Tensor):
            return gradient
        self._observer.unseen(f"gradients of type {type(gradient).__name__} are not read")
        return None

    def _weights_of(self, optimizer: Any) -> list[Any]:
        return list(optimizer.parameters)

    def _names_of(self, optimizer: Any) -> list[str]:
        return [storable_text(weight.name) for weight in optimizer.parameters]

    def _settings_of(self, optimizer: Any) -> list[dict[str, Any]]:
        return parameter_groups(optimizer)

    def _state_of(self, optimizer: Any) -> StateOf:
        """An optimizer names its clones of a weight like `moment1.dense.weight`."""
        state: dict[str, dict[str, Any]] = defaultdict(dict)
        weights = set(map(id, optimizer.parameters))
        for clone in optimizer.get_parameters():
            if id(clone) not in weights:
                prefix, _, weight = clone.name.partition(".")
                state[weight][prefix] = clone
        return lambda given: [state.get(weight.name, {}) for weight in given]
