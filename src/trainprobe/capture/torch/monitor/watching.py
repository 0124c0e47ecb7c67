"""Installs a monitor's hooks, and finds where its steps end."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainprobe.capture.module_tree import joined
from trainprobe.capture.monitor.persistent import Persistent
from trainprobe.capture.monitor.plan import OF_MODULES, Plan
from trainprobe.capture.monitor.readings import Scales
from trainprobe.capture.monitor.sampling import Metric
from trainprobe.capture.monitor.watch import Owner, Watch
from trainprobe.capture.torch.compile_gate import CompileGate
from trainprobe.capture.torch.module_hooks import ModuleHooks
from trainprobe.capture.torch.monitor import names
from trainprobe.capture.torch.monitor.activations import Activations
from trainprobe.capture.torch.monitor.collectives import Collectives
from trainprobe.capture.torch.monitor.parameters import Parameters
from trainprobe.capture.torch.monitor.sampler import Sampler, is_shard
from trainprobe.capture.torch.optimizers import Arguments, with_closure_wrapped
from trainprobe.capture.torch.scalers import scaler_steps
from trainprobe.capture.torch.stacks.steps import TrainerSteps, inner_optimizers
from trainprobe.capture.torch_base import private
from trainprobe.schema.history import REPLICATED, Block, Closing


class TorchWatch(Watch):
    sampler: Sampler

    def __init__(
        self,
        models: Sequence[nn.Module] | None,
        optimizer: Any,
        metrics: Mapping[str, Metric],
        owner: Owner,
    ) -> None:
        """Without models or an optimizer, it takes those that it sees updated."""
        super().__init__(None if models is None else list(models), owner, torch.Tensor)
        self._in_trainer: list[Any] | None = None  # the optimizers that its step has called
        self.sampler = sampler = Sampler(metrics, owner.on_failure)
        self._parameters, self._activations = Parameters(sampler), Activations(sampler)
        self._persistent = Persistent(sampler, self._parameters)
        self._collectives, self._has_scaler = Collectives(sampler), False
        self._skipped, self._scales = False, dict[str, Any]()
        self._has_ended_one, self._unseen_updates = False, 0
        self._undo, self._unsharding = ExitStack(), ExitStack()
        self.gate = self._undo.enter_context(CompileGate())
        self._undo.enter_context(scaler_steps(self._around_scaler))
        self._undo.enter_context(TrainerSteps(self._around_trainer))
        for inner in inner_optimizers(optimizer):
            self._adopt(inner)
        self._finds_optimizers = not self.optimizers
        if self._finds_optimizers:
            self._undo.enter_context(register_optimizer_step_pre_hook(self._discover))

    def begin_step(self, plan: Plan, is_live: bool) -> None:
        self.sampler.follow(plan, is_live)
        measures = self.sampler.measures
        self._activations.remove()
        self._collectives.remove()
        self._unsharding.close()
        if not is_live:
            return
        self._parameters.look(self.models)
        if measures.intersection(OF_MODULES):
            self._activations.look(self.models, "attention" in measures)
        if "collectives" in measures and torch.distributed.is_available():
            self._collectives.look()
        if measures & {"local_gradients", "micro_gradients"}:
            self._hook_unsharded()

    def end_step(self, step: int) -> Block | None:
        block = None
        if self.sampler.measures:
            with private.unobserved():
                self._parameters.finish_step(self.optimizers)
                if not self._has_ended_one and names.are_replicated(self.models):
                    self.sampler.readings.mark(REPLICATED)
                scales = {name: float(value) for name, value in self._scales.items()}
                self._skipped |= bool(scales.pop("found_inf", 0))
                block = self._persistent.finish_step(
                    self.models, self.optimizers, step, self._skipped, Scales(**scales)
                )
        self.has_just_skipped, self._has_ended_one = self._skipped, True
        self._updated, self._skipped, self._scales = [], False, {}
        self._parameters.versions.clear()
        return block

    def unseen_updates(self) -> int:
        return self._unseen_updates

    def end_early(self, step: int) -> Block | None:
        self._unseen_updates = self._parameters.updates_between_backward_passes()
        self._skipped = self._has_scaler
        block = self.end_step(step)
        return block if block is not None and block.rows["nonfinite"].any() else None

    def look_at_close(self, step: int) -> Closing:
        self.stop()
        with private.unobserved():
            self._parameters.look(self.models)
            return self._persistent.at_close(self.models, self.optimizers, step)

    def close(self) -> None:
        self.stop()
        for part in self._activations, self._collectives, self._parameters:
            part.remove()
        self._unsharding.close()
        self._undo.close()

    def _hook_unsharded(self) -> None:
        """FSDP2 puts a whole parameter in each shard's place while its module runs."""
        paths = {
            id(module): path
            for path, module in names.named_modules(self.models)
            if any(is_shard(tensor) for _, tensor in private.own_tensors(module, False))
        }

        def hook(module: nn.Module) -> None:
            for name, tensor in private.own_tensors(module, False):
                if tensor is not None:
                    self._parameters.hook(joined(paths[id(module)], name), tensor)

        def after_forward(module: nn.Module, args: Any, output: Any, frame: FrameType) -> None:
            if id(module) in paths:
                self.sampler.guarded(hook, module)

        if paths:
            self._unsharding.enter_context(ModuleHooks(after=after_forward))

    def _adopt(self, optimizer: Any, trainer: Any = None) -> None:
        self.optimizers.append(optimizer)
        self._undo.enter_context(optimizer.register_step_pre_hook(self._before))
        self._undo.enter_context(optimizer.register_step_post_hook(self._after))
        if self._finds_models:
            known = {id(module) for model in self.models for module in model.modules()}
            self.models += [m for m in names.owners_of(optimizer, trainer) if id(m) not in known]

    def _discover(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        def adopt() -> None:
            for inner in inner_optimizers(optimizer):
                if not self._knows(inner):
                    self._adopt(inner, optimizer)
                    if self.sampler.measures:
                        self._parameters.look(self.models)
                        self._parameters.missed_backward = self._finds_models

        self._safely(adopt)

    def _safely(self, action: Callable[..., object], *args: Any) -> None:
        if not torch.compiler.is_compiling():
            super()._safely(action, *args)

    def _before(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
        if torch.compiler.is_compiling():
            return None
        self._safely(self._announce, optimizer)
        changed = with_closure_wrapped(args, kwargs, self._around_closure)
        if changed is None:
            self._safely(self._begin_update, optimizer)
        return changed

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._in_trainer is None:
            self._safely(self._end_update, optimizer)
        elif not any(each is optimizer for each in self._in_trainer):
            self._in_trainer.append(optimizer)

    def _around_trainer(self, step: Callable[[], Any], trainer: Any, loss_scale: Any) -> Any:
        """Its update is over only when it has copied and gathered the new weights."""
        self._safely(self._keep_scale, "backward", loss_scale)
        self._has_scaler |= loss_scale is not None
        self._in_trainer = stepped = list[Any]()
        if self._finds_optimizers:  # all at once, or the first would end the step alone
            self._discover(trainer, (), {})
        try:
            result = step()
        finally:
            self._in_trainer = None
        for optimizer in stepped:
            self._safely(self._end_update, optimizer)
        for optimizer in () if stepped else inner_optimizers(trainer):
            self._safely(self._skip_update, optimizer)
        return result

    def _around_closure(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        @functools.wraps(closure)
        def run_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._safely(self._begin_update, optimizer)
            return loss

        return run_closure

    def _around_scaler(self, step: Callable[[], Any], scaler: Any, optimizer: Any) -> Any:
        self._safely(self._keep_scale, "backward", private.loss_scale(scaler))
        inner, updates = list(inner_optimizers(optimizer)), self._updates
        self._has_scaler = scaler.is_enabled()
        result = step()
        if self._updates == updates and scaler.is_enabled():
            for each in inner:
                self._safely(self._skip_update, each)
        return result

    def _keep_scale(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and self.sampler.measures:
            with private.unobserved():
                self._scales[name] = value.clone()
        elif isinstance(value, int | float) and self.sampler.measures:
            self._scales[name] = value

    def _skip_update(self, optimizer: Any) -> None:
        if not self.optimizers:
            self._discover(optimizer, (), {})
        if self._knows(optimizer):
            self._announce(optimizer)
            self._skipped = True
            self._begin_update(optimizer)
            self._end_update(optimizer)

    def _count_of(self, optimizer: Any) -> int | None:
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        count = states[0].get("step") if states else None
        return None if count is None else int(count)

    def _begin_update(self, optimizer: Any) -> None:
        # A fused optimizer unscales and skips by itself.
        self._keep_scale("optimizer", getattr(optimizer, "grad_scale", None))
        self._keep_scale("found_inf", getattr(optimizer, "found_inf", None))
        self.sampler.guarded(self._parameters.before_update, optimizer)
        self.sampler.guarded(self._persistent.before_update, optimizer)

    def _end_update(self, optimizer: Any) -> None:
        self.sampler.guarded(self._parameters.after_update, optimizer)
        self._parameters.stepped.add(id(optimizer))
        self._updates += 1
        self._note_update(optimizer)
