"""Wraps the calls of Cells and of backward, and finds where a monitor's steps end.

No hook is put on a Cell or a Parameter: jit would compile it into the training's graph.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from trainprobe.capture.backend import StartWatch
from trainprobe.capture.mindspore import private
from trainprobe.capture.mindspore.module_hooks import follow_cell_calls
from trainprobe.capture.mindspore.monitor import names
from trainprobe.capture.mindspore.monitor.activations import Activations
from trainprobe.capture.mindspore.monitor.parameters import Parameters
from trainprobe.capture.mindspore.monitor.sampler import Sampler, values_of
from trainprobe.capture.monitor.persistent import Persistent
from trainprobe.capture.monitor.plan import MEASURES, OF_MODULES, Plan
from trainprobe.capture.monitor.readings import Scales
from trainprobe.capture.monitor.sampling import Metric
from trainprobe.capture.monitor.watch import Owner, Watch
from trainprobe.capture.patching import Around, wrap
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.history import Block, Closing

_NOT_TAKEN = frozenset({"attention", "collectives"})


def prepare(model: Any, optimizer: Any, plan: Plan) -> StartWatch:
    """Returns what starts the watch. Wrong input is refused here."""
    if plan.measures & _NOT_TAKEN and plan.measures != frozenset(MEASURES):  # `all` only warns
        raise TrainprobeError(f"{_refusal(plan)}. Choose other measures.")
    return functools.partial(MindSporeWatch, names.as_models(model), names.as_optimizers(optimizer))


def _refusal(plan: Plan) -> str:
    listed = " and ".join(sorted(plan.measures & _NOT_TAKEN))
    return f"{listed} cannot be measured under MindSpore"


class MindSporeWatch(Watch):
    sampler: Sampler

    def __init__(
        self,
        models: list[Any] | None,
        optimizers: list[Any],
        metrics: Mapping[str, Metric],
        owner: Owner,
    ) -> None:
        """Without models or an optimizer, it takes those that it sees updated."""
        super().__init__(models, owner, ms.Tensor)
        private.absorb_numpy_fault()
        self.optimizers, self._finds_optimizers = optimizers, not optimizers
        self.sampler = sampler = Sampler(metrics, owner.on_failure)
        self._parameters, self._activations = Parameters(sampler), Activations(sampler)
        self._persistent = Persistent(sampler, self._parameters)
        self._is_updating = self._in_backward = self._skipped = self._overflowed = False
        self._is_told, self._scales = False, Scales()
        self._scalers: list[Any] | None = None
        self._has_run_backward = False  # never so in graph mode
        self._searched: set[int] = set()
        self._undo = ExitStack()
        self._undo.enter_context(follow_cell_calls(self._while_watching(self._around_cell)))
        backward = self._while_watching(self._around_backward)
        self._undo.enter_context(wrap(type(private.executor), "grad", backward))

    def begin_step(self, plan: Plan, is_live: bool) -> None:
        self.sampler.follow(plan, is_live)
        if plan.measures & _NOT_TAKEN and not self._is_told:
            self._is_told = True
            warn(f"{_refusal(plan)}. The monitor takes the other measures")
        self._activations.look(self.models if self.sampler.measures & set(OF_MODULES) else ())
        if is_live:
            self._parameters.look(self.models)

    def end_step(self, step: int) -> Block | None:
        block = None
        self.sampler.guarded(self._parameters.finish_step)
        if self.sampler.measures:
            block = self._persistent.finish_step(
                self.models, self.optimizers, step, self._skipped, self._scales
            )
        self._updated, self._scales, self.has_just_skipped = [], Scales(), self._skipped
        self._skipped = self._overflowed = False
        return block

    def end_early(self, step: int) -> Block | None:
        if not self.sampler.measures:
            return None
        block = self.sampler.readings.finish(step, self._overflowed, self._scales)
        return block if block.rows["nonfinite"].any() else None

    def look_at_close(self, step: int) -> Closing:
        self.stop()
        self._parameters.look(self.models)
        return self._persistent.at_close(self.models, self.optimizers, step)

    def close(self) -> None:
        self.stop()
        self._undo.close()

    def _while_watching(self, around: Around) -> Around:
        def when_watching(call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if self._is_open and not self.sampler.is_busy and not private.jit_context():
                return around(call, args, kwargs)
            return call(*args, **kwargs)

        return when_watching

    def _around_cell(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        cell = args[0]
        if isinstance(cell, names.OPTIMIZERS):
            return self._around_update(call, args, kwargs)
        if self._overflowed and private.grad_enabled() and not self._in_backward:
            self._safely(self._end_overflowed_step)
        if isinstance(cell, nn.TrainOneStepWithLossScaleCell):
            return self._around_scaled_step(call, args, kwargs)
        output = call(*args, **kwargs)
        if id(cell) in self._activations.paths and private.grad_enabled():
            inputs, measure = (args[1:], kwargs), self._activations.after_call
            self.sampler.guarded(measure, cell, inputs, output, self._in_backward)
        return output

    def _around_update(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        optimizer = args[0]
        is_known = self._knows(optimizer)
        if self._is_updating or not (is_known or self._finds_optimizers):  # LARS calls another
            return call(*args, **kwargs)
        self._safely(self._announce, optimizer)
        given = next(iter((*args[1:], *kwargs.values())), None)
        self.sampler.guarded(self._begin_update, optimizer, given)
        self._is_updating = True
        try:
            result = call(*args, **kwargs)
        finally:
            self._is_updating = False
        self._safely(self._end_update, optimizer)
        return result

    def _around_scaled_step(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """It calls no optimizer after an overflow."""
        cell, updates, scalers = args[0], self._updates, self._scalers
        self.sampler.guarded(self._keep_scale, cell.scale_sense)
        self._scalers = []
        try:
            result = call(*args, **kwargs)
        finally:
            self._scalers = scalers
        if self._updates == updates and self._has_run_backward:
            self._overflowed = True
            self._safely(self._end_overflowed_step)
        return result

    def _around_backward(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        was_in_backward, self._in_backward = self._in_backward, True
        try:
            result = call(*args, **kwargs)
        finally:
            self._in_backward = was_in_backward
        if not was_in_backward:
            self._safely(self._end_backward, args, result)
        return result

    def _end_backward(self, args: Any, result: Any) -> None:
        self._has_run_backward = True
        weights = args[3] if len(args) > 3 else None
        if (gradients := gradients_of_weights(weights, result)) is None:
            return
        if self._scalers is None:  # their methods cannot be wrapped, as jit compiles those
            self._scalers = names.instances(ms.amp.LossScaler)
        if self._scalers:
            if len(self._scalers) == 1:
                self.sampler.guarded(self._keep_scale, getattr(self._scalers[0], "scale_value", 1))
            arrays = (array for array in map(values_of, gradients) if array is not None)
            self._overflowed = not all(np.isfinite(array).all() for array in arrays)
        self.sampler.guarded(self._parameters.after_backward, weights, gradients)

    def _keep_scale(self, scale: Any) -> None:
        self._scales = Scales(float(scale))

    def _end_overflowed_step(self) -> None:
        """Gradients overflowed under a scaler, and the training went on without an update."""
        if self._overflowed:
            self._skipped, self._overflowed = True, False
            if self.has_automatic_steps:
                self._owner.on_step_end()

    def _announce(self, optimizer: Any) -> None:
        if not self._knows(optimizer):
            self.optimizers.append(optimizer)
        if self._finds_models and id(optimizer) not in self._searched:
            self._searched.add(id(optimizer))
            known = {id(cell) for _, cell in names.named_cells(self.models)}
            self.models += [cell for cell in names.owners_of(optimizer) if id(cell) not in known]
            self._parameters.look(self.models)
        super()._announce(optimizer)

    def _count_of(self, optimizer: Any) -> int | None:
        count = values_of(getattr(optimizer, "global_step", None))
        return None if count is None else int(count.item())

    def _begin_update(self, optimizer: Any, gradients: Any) -> None:
        if not isinstance(gradients, tuple | list) or len(gradients) != len(optimizer.parameters):
            raise TrainprobeError("the optimizer was not given one gradient for each parameter")
        if (fixed := float(getattr(optimizer, "loss_scale", 1.0))) != 1:  # it unscales by itself
            self._scales = Scales(fixed, fixed)
        self._parameters.before_update(optimizer, gradients)
        self._persistent.before_update(optimizer)

    def _end_update(self, optimizer: Any) -> None:
        self.sampler.guarded(self._parameters.after_update, optimizer)
        self._updates, self._overflowed = self._updates + 1, False
        self._note_update(optimizer)


def gradients_of_weights(weights: Any, result: Any) -> Sequence[Any] | None:
    """Backward gives the weights' gradients alone, or after those of the inputs."""
    if not (isinstance(weights, tuple | list) and isinstance(result, tuple | list) and result):
        return None
    gradients = result[-1] if isinstance(result[-1], tuple | list) else result
    return gradients if len(gradients) == len(weights) else None
