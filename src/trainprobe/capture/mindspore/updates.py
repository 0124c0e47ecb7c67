"""Marks the backward pass and the optimizer phase, which is how the end of a step is found."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np

from trainprobe.capture.mindspore import elements
from trainprobe.capture.mindspore.backward import Backward
from trainprobe.capture.mindspore.context import Context
from trainprobe.capture.mindspore.state import StateRecorder
from trainprobe.schema.records import Phase


class Updates:
    def __init__(
        self,
        context: Context,
        state: StateRecorder,
        backward: Backward,
        before_update: Callable[[Any], None],
    ) -> None:
        self._context, self._recording, self._state = context, context.recording, state
        self._backward, self._before_update = backward, before_update
        self.scaled = self.has_scaler = False

    def around_backward(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        context = self._context
        if not context.is_attentive:
            return call(*args, **kwargs)
        context.in_backward += 1
        try:
            result = call(*args, **kwargs)
        finally:
            context.in_backward -= 1
            if not context.in_backward:
                self._recording.outside_phase = Phase.BACKWARD
                self._backward.end_pass()
        if not context.in_backward:
            context.look(self._after_backward, args[3] if len(args) > 3 else None, result)
        return result

    def around_optimizer(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        optimizer, gradients = args[0], next(iter((*args[1:], *kwargs.values())), None)
        depth = self._recording.in_optimizer
        try:
            self._context.look(self._begin, optimizer, gradients)
            result = call(*args, **kwargs)
        finally:
            self._recording.in_optimizer = depth
        self._context.look(self._end, optimizer)
        return result

    def around_scaled_step(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """It skips the update on overflow, and that ends a step too."""
        result = call(*args, **kwargs)
        self.scaled |= self._recording.live
        self._recording.updated = True
        return result

    def after_unseen_update(self, optimizer: Any) -> None:
        """Compiled code has called the optimizer."""
        self._begin(optimizer, None)
        self._recording.in_optimizer -= 1
        self._end(optimizer)

    def _after_backward(self, weights: Any, result: Any) -> None:
        weights = [weights] if isinstance(weights, ms.Tensor) else weights or ()
        gradients = result if isinstance(result, tuple | list) else [result]
        if gradients and isinstance(gradients[-1], tuple | list):  # after those of the inputs
            gradients = gradients[-1]
        if not weights or len(gradients) != len(weights):
            return
        if self._recording.live:
            self._state.after_backward(weights, gradients)
        if self.has_scaler:
            self.scaled |= self._recording.live
            dense = (each for each in gradients if isinstance(each, ms.Tensor))
            if not all(np.isfinite(elements.copied(each)).all() for each in dense):
                self._recording.updated = True  # the training will skip this update

    def _begin(self, optimizer: Any, gradients: Any) -> None:
        recording = self._recording
        recording.in_optimizer += 1
        if recording.in_optimizer == 1:  # not one that another wraps
            self._before_update(optimizer)
            if recording.live:
                # Such an optimizer is given scaled gradients, and takes the factor out itself.
                self.scaled |= getattr(optimizer, "need_scale", False) is True
                self._state.before_update(optimizer, self._context.whole_place(), gradients)

    def _end(self, optimizer: Any) -> None:
        recording = self._recording
        recording.updated, recording.outside_phase = True, Phase.OPTIMIZER
        if recording.live and not recording.in_optimizer:
            self._state.after_update(optimizer, self._context.whole_place())
