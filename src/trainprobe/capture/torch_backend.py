"""PyTorch's backend, which joins `torch` and `interventions`. A job imports only its own parts."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trainprobe.capture.backend import (
    Backend,
    FrameworkRecorder,
    Gate,
    Intervention,
    RecordingRequest,
    StartWatch,
    Weight,
)
from trainprobe.capture.interventions.determinism import make_attention_repeat
from trainprobe.capture.options import Options
from trainprobe.capture.script_hooks import after_import
from trainprobe.capture.torch import settings
from trainprobe.capture.torch.weights import named_weights
from trainprobe.capture.torch_base import private

if TYPE_CHECKING:
    from trainprobe.capture.config.keeper import ConfigKeeper
    from trainprobe.capture.disk import Held
    from trainprobe.capture.monitor.plan import Plan


class TorchBackend(Backend):
    def rank_and_world_size(self) -> tuple[int, int]:
        return settings.rank_and_world_size()

    def seed(self, seed: int, deterministic: bool) -> None:
        settings.seed_framework(seed, deterministic, torch.use_deterministic_algorithms)
        if deterministic and torch.backends.cuda.is_built():
            make_attention_repeat()

    def seed_on_import(self, seed: int, undo: ExitStack) -> None:
        def tell_compiler(_: object) -> None:
            torch.use_deterministic_algorithms(
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )

        settings.seed_framework(seed, True, private.use_deterministic_kernels)
        if torch.backends.cuda.is_built():
            make_attention_repeat()
        undo.enter_context(after_import(private.COMPILER_SETTINGS, tell_compiler))

    def check_options(self, options: Options, rank: int) -> None:
        from trainprobe.capture.interventions.lockstep import open_leader
        from trainprobe.capture.interventions.start_from import open_start_run
        from trainprobe.capture.interventions.what_if import WhatIf

        if options.inputs_from:
            WhatIf(None, options, rank)
        if options.start_from and rank in options.ranks:
            open_start_run(options.start_from, rank)
        if options.lockstep and rank in options.ranks:
            open_leader(options.lockstep, rank)

    def prepare_process(self, options: Options, undo: ExitStack) -> Gate:
        from trainprobe.capture.interventions import randomness
        from trainprobe.capture.torch.compile_gate import CompileGate

        gate = undo.enter_context(CompileGate())
        if not options.dropout:
            undo.enter_context(randomness.dropout_off())
        if options.random_on_cpu:
            undo.enter_context(randomness.RandomOnCpu())
        return gate

    def start_intervention(
        self, model: Any, options: Options, rank: int, gate: Gate | None, undo: ExitStack
    ) -> Intervention | None:
        from trainprobe.capture.interventions.what_if import WhatIf
        from trainprobe.capture.torch.models import as_models

        if not (options.widen or options.on_cpu or options.inputs_of):
            return None
        what_if = undo.enter_context(WhatIf(as_models(model), options, rank))
        _listen(gate, what_if, undo)
        return what_if

    def start_recorder(self, request: RecordingRequest, undo: ExitStack) -> FrameworkRecorder:
        from trainprobe.capture.interventions import lockstep
        from trainprobe.capture.interventions.start_from import StartFromRun, open_start_run
        from trainprobe.capture.torch.native_recorder import twins_for
        from trainprobe.capture.torch.recorder import TorchRecorder

        start_from = None
        if folder := request.options.start_from:
            source_run = open_start_run(folder, self.rank_and_world_size()[0])
            start_from = functools.partial(StartFromRun, source_run=source_run)
        new_lockstep: Any = lockstep.Leader if request.options.save_lockstep else None
        if folder := request.options.lockstep:
            leader = lockstep.open_leader(folder, self.rank_and_world_size()[0])
            new_lockstep = functools.partial(lockstep.Follower, leader=leader)
        recorder = TorchRecorder(request, start_from, twins_for(request.options), new_lockstep)
        for listener in recorder.listeners:
            _listen(request.gate, listener, undo)
        return recorder

    def prepare_watch(self, model: Any, optimizer: Any, plan: "Plan") -> StartWatch:
        from trainprobe.capture.torch.models import as_models
        from trainprobe.capture.torch.monitor.watching import TorchWatch

        return functools.partial(TorchWatch, as_models(model), optimizer)

    def config_keeper(self, folder: Path, rank: int) -> "ConfigKeeper":
        from trainprobe.capture.torch.config import Keeper

        return Keeper(folder, rank)

    def checkpoint_tensors(
        self, models: Iterable[Any], optimizers: Iterable[Any]
    ) -> tuple[list["Held"], list["Held"]]:
        from trainprobe.capture.torch.checkpoints import held_by

        return held_by(models, optimizers)

    def living(self) -> tuple[list[Any], list[Any]]:
        from trainprobe.capture.torch.checkpoints import living

        return living()

    def weights(self, model: Any) -> Iterator[tuple[str, Weight]] | None:
        return named_weights(model) if isinstance(model, torch.nn.Module) else None


def _listen(gate: Gate | None, listener: object, undo: ExitStack) -> None:
    assert gate is not None
    gate.listeners.append(listener)
    undo.callback(gate.listeners.remove, listener)


BACKEND = TorchBackend()
