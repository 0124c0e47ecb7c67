"""Puts a dump's hooks into PyTorch, for the steps that are selected."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from trainprobe.api.session import open_session
from trainprobe.capture.patching import Patches
from trainprobe.capture.torch.compile_gate import CompileGate, Region
from trainprobe.capture.torch.settings import rank_and_world_size
from trainprobe.compat.config import Config
from trainprobe.compat.dumping.steps import BaseSteps
from trainprobe.compat.pytorch.api_calls import ApiCalls
from trainprobe.compat.pytorch.api_list import apis
from trainprobe.compat.pytorch.dumper import Dumper
from trainprobe.compat.pytorch.input_override import DumpedInputs
from trainprobe.compat.pytorch.module_calls import ModuleCalls
from trainprobe.compat.pytorch.operator_run import Fixes, OperatorRun
from trainprobe.compat.pytorch.patching import lift_during


class Steps(BaseSteps):
    dumper: Dumper

    def __init__(self, config: Config) -> None:
        super().__init__(Dumper(config))
        self.has_batch = False  # with `enable_dataloader`: the next batch ends a step
        self.apis, self.modules = ApiCalls(self.dumper), ModuleCalls(self.dumper)
        self._operators: OperatorRun | None = None
        self._recorded: set[Path] = set()
        self._patches, self._lifted = Patches(), ExitStack()
        self._watches_modules = self._has_named_modules = False

    def step(self) -> None:
        super().step()
        if self._operators is not None:
            self._operators.next_step()

    def name_module(self, module: torch.nn.Module, name: str) -> None:
        self.modules.name_tree(module, name)
        self._has_named_modules = self.apis.muted = True
        if self.dumper.on and self.config.level != "debug":
            self._watch_modules()

    def enter_compiled(self, region: Region) -> None:
        name = region.name if region.module is None else type(region.module).__name__
        self.dumper.warn_once(
            f"{name} is compiled, so the calls inside it get no entries. "
            "`trainprobe run -o DIR --inside-compiled` records them"
        )
        self._lifted.enter_context(self._patches.lifted())

    def leave_compiled(self, region: Region, result: Any) -> None:
        self._lifted.close()

    def _place_in_job(self) -> tuple[int, int, bool]:
        return *rank_and_world_size(), distributed.is_available() and distributed.is_initialized()

    def _loads_inputs(self, rank: int) -> bool:
        load, self.modules.input_override = self.config.load, None
        if load is not None and self.number in load.steps and rank in load.ranks:
            self.modules.input_override = DumpedInputs("load.path", load.path, self.number, rank)
        return self.modules.input_override is not None

    def _unmatched(self) -> list[str]:
        wanted = (
            self.config.load.modules if self.config.load and self.modules.input_override else ()
        )
        absent = [name for name in wanted if name not in self.modules.loaded]
        return super()._unmatched() + [f"load.modules: {name!r} matched nothing" for name in absent]

    def _on_open(self) -> None:
        if self.config.records_operators and not self.config.fixes and self._operators is None:
            if self.config.dump_path in self._recorded:
                self.dumper.warn_once(
                    "a run of operators cannot go on after dump_path has changed, so its earlier "
                    "steps are replaced. Give each step its own dump_path, or choose one `step`"
                )
            self._recorded.add(self.config.dump_path)
            self.apis.listener = self._operators = OperatorRun(self.dumper, self.models)

    def _on_start(self) -> None:
        if self._operators is not None:
            self._operators.start(self.number, self.dumper.tokens is not None)

    def _on_stop(self) -> None:
        if self._operators is not None:
            self._operators.stop()

    def _on_close(self, error: BaseException | None) -> None:
        if self._operators is not None:
            self._operators.close(error)
            self._operators = None

    def _install(self) -> None:
        config, hooks, recorder = self.config, self._hooks, open_session()
        # Two gates would hide compiled calls from each other.
        gate = (recorder and recorder.attachments.gate) or hooks.enter_context(CompileGate())
        listeners = gate.listeners
        listeners.append(self)
        hooks.callback(listeners.remove, self)
        hooks.callback(self.dumper.guarded, self.apis.finish)
        by_module = (
            config.level in ("L0", "mix") or self.modules.input_override or self.dumper.tokens
        )
        if self.models is not None and by_module:
            self.modules.set_models(self.models)
        if by_module or self._has_named_modules:
            self._watch_modules()
        if config.fixes:
            self.apis.listener = fixes = Fixes(self.dumper)
            fixes.install(hooks)
        if config.level != "L0":
            hooks.callback(self._patches.remove)
            hooks.callback(self._lifted.close)
            self._patch()

    def _patch(self) -> None:
        self._patches.remove()
        stock = apis(self.config.custom_op_namespaces, self.config.version)
        chosen = {(id(api.owner), api.attribute): api for api in stock}
        self.apis.patch(self._patches, list({**chosen, **self._custom_apis}.values()))
        for owner, name in (torch, "save"), (torch.jit, "script"), (torch.jit, "trace"):
            lift_during(self._patches, owner, name)

    def _watch_modules(self) -> None:
        if not self._watches_modules:
            self._watches_modules = True
            self._hooks.callback(setattr, self, "_watches_modules", False)
            self.modules.install(self._hooks)

    def _close_step(self, problem: str) -> None:
        super()._close_step(problem)
        if self.dumper.in_own_process():
            self.modules.next_step()
