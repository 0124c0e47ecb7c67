"""Follows start, stop and step: opens each selected step, and puts the hooks in and out."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import distributed

from trainprobe.capture.torch.compile_gate import CompileGate, Region
from trainprobe.capture.torch.recorder import rank_and_world_size
from trainprobe.compat.config import Config, Slice
from trainprobe.compat.pytorch.api_calls import ApiCalls
from trainprobe.compat.pytorch.api_list import Api, apis
from trainprobe.compat.pytorch.dumper import Dumper
from trainprobe.compat.pytorch.earlier_dumps import EarlierStep
from trainprobe.compat.pytorch.module_calls import ModuleCalls
from trainprobe.compat.pytorch.operator_run import Fixes, OperatorRun
from trainprobe.compat.pytorch.patching import Patches
from trainprobe.compat.pytorch.saved_values import SavedValues
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.session import open_recorder


class Steps:
    def __init__(self, config: Config) -> None:
        self.config, self.dumper = config, Dumper(config)
        self.number = 0
        self.has_batch = False  # with `enable_dataloader`: the next batch ends a step
        self.given_rank: int | None = None
        self.models: Any = None
        self._custom_apis: dict[tuple[int, str], Api] = {}
        self.apis, self.modules = ApiCalls(self.dumper), ModuleCalls(self.dumper)
        self.saved = SavedValues(self.dumper)
        self._operators: OperatorRun | None = None
        self._patches, self._hooks, self._lifted = Patches(), ExitStack(), ExitStack()
        self._watches_modules = self._has_named_modules = self._has_opened = False
        self._has_started = self._rank_was_chosen = False

    def start(self, scheduled_tokens: Mapping[str, int] | None = None) -> None:
        """Does nothing in a step or on a rank that is not selected."""
        config, dumper = self.config, self.dumper
        self._has_started = True
        if dumper.ended or not dumper.in_own_process():
            return
        dumper.values.request_rows = self._rows_of_request(scheduled_tokens)
        if config.level == "debug" and dumper.on:
            return
        self.stop()
        if dumper.folder is None and not self._open():
            return
        if self._operators is not None:
            self._operators.start(self.number, self.modules.tokens is not None)
        dumper.guarded(dumper.switch_on)
        try:
            if config.level != "debug" and not dumper.ended:
                self._install()
        except Exception as error:
            self._hooks.close()
            dumper.fail(error)

    def stop(self) -> None:
        dumper = self.dumper
        if not dumper.on or not dumper.in_own_process():
            return
        self._hooks.close()
        self._watches_modules = False
        dumper.guarded(self.apis.finish)
        dumper.guarded(dumper.finish)
        dumper.on = self.config.level == "debug"  # a saved value's gradient may still come
        if self._operators is not None:
            self._operators.stop()

    def step(self) -> None:
        self._close_step("")
        self.number += 1
        if self._operators is not None:
            self._operators.next_step()

    def close(self, error: BaseException | None) -> None:
        """`error` is what has ended the program."""
        config, dumper = self.config, self.dumper
        if not dumper.in_own_process():
            return
        self._close_step(
            f"the program raised {type(error).__name__}" if error and dumper.on else ""
        )
        if self._operators is not None:
            self._operators.close(error)
            self._operators = None
        if error is not None or dumper.ended or config.dump_enable is False:
            return
        if self._has_opened:
            wanted = config.load.modules if config.load and self.modules.lender else ()
            absent = [name for name in wanted if name not in self.modules.loaded]
            unmatched = [f"load.modules: {name!r} matched nothing" for name in absent]
            for text in dumper.selection.unmatched() + unmatched:
                warn(text)
        elif not self._has_started:
            method = "save" if config.level == "debug" else "start"
            method = "monitor" if config.task == "grad_probe" else method
            warn(f"nothing was dumped: {method} was not called")
        elif self._rank_was_chosen and config.steps.spans:
            warn(f"step: {config.steps} matched nothing: the run ended in step {self.number}")
        elif not any(rank in config.ranks for rank in range(rank_and_world_size()[1])):
            warn(f"rank: {config.ranks} matched nothing")

    def name_module(self, module: torch.nn.Module, name: str) -> None:
        self.modules.name_tree(module, name)
        self._has_named_modules = self.apis.muted = True
        if self.dumper.on and self.config.level != "debug":
            self._watch_modules()

    def set_custom_api(self, owner: Any, attribute: str, api: Api | None) -> None:
        self._custom_apis.pop((id(owner), attribute), None)
        if api is not None:
            self._custom_apis[id(owner), attribute] = api
        if self.dumper.on and self.config.level not in ("L0", "debug"):
            self._patch()

    def enter_compiled(self, region: Region) -> None:
        name = region.name if region.module is None else type(region.module).__name__
        self.dumper.warn_once(
            f"{name} is compiled, so the calls inside it get no entries. "
            "`trainprobe run -o DIR --inside-compiled` records them"
        )
        self._lifted.enter_context(self._patches.lifted())

    def leave_compiled(self, region: Region, result: Any) -> None:
        self._lifted.close()

    def _open(self) -> bool:
        config, (rank, process) = self.config, self._process()
        load, self.modules.lender = config.load, None
        if load is not None and self.number in load.steps and rank in load.ranks:
            self.modules.lender = EarlierStep("load.path", load.path, self.number, rank)
        self._rank_was_chosen |= rank in config.ranks
        dumps = self.number in config.steps and rank in config.ranks
        dumps &= config.dump_enable is not False and (load is None or load.dump_after_load)
        if not dumps and self.modules.lender is None:
            return False
        if not self._has_opened and dumps:
            _check_writable(config)
        if dumps and config.records_operators and not config.fixes and self._operators is None:
            self.apis.listener = self._operators = OperatorRun(self.dumper, self.models)
        writes, is_first = dumps and not config.records_operators, not self._has_opened
        self._has_opened = True
        try:
            self.dumper.open_step(self.number, rank, process, writes)
        except (OSError, TrainprobeError) as error:
            if is_first and isinstance(error, TrainprobeError) and config.bench_path:
                raise
            self.dumper.fail(error)
        return not self.dumper.ended

    def _process(self) -> tuple[int, str]:
        """The rank, and the name of its folder."""
        rank, size = rank_and_world_size()
        if self.given_rank is not None:
            return self.given_rank, f"rank{self.given_rank}"
        if size > 1 or (distributed.is_available() and distributed.is_initialized()):
            return rank, f"rank{rank}"
        return rank, "rank" if self.config.version == 8 else f"proc{os.getpid()}"

    def _install(self) -> None:
        config, hooks, recorder = self.config, self._hooks, open_recorder()
        # Two gates would hide compiled calls from each other.
        gate = (recorder and recorder.attachments.gate) or hooks.enter_context(CompileGate())
        listeners = gate.listeners
        listeners.append(self)
        hooks.callback(listeners.remove, self)
        self.dumper.in_tokens = True
        by_module = config.level in ("L0", "mix") or self.modules.lender or self.modules.tokens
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
            self._patches.lift_during(owner, name)

    def _watch_modules(self) -> None:
        if not self._watches_modules:
            self._watches_modules = True
            self.modules.install(self._hooks)

    def _close_step(self, problem: str) -> None:
        if self.dumper.in_own_process():
            self.stop()
            self.dumper.on = False
            self.dumper.close_step(problem)
            self.modules.next_step()
            self.saved.next_step()

    def _rows_of_request(self, scheduled_tokens: Mapping[str, int] | None) -> Slice | None:
        request = self.config.request_id
        if not request:
            return None
        if not isinstance(scheduled_tokens, Mapping):
            raise TrainprobeError(
                "request_id needs each request's token count. Pass start(scheduled_tokens={...})."
            )
        begin, total = 0, sum(scheduled_tokens.values())
        for name, count in scheduled_tokens.items():
            if str(name) == request:
                return Slice(0, begin, begin + count, total)
            begin += count
        self.dumper.warn_once(f"request_id: {request!r} is not in every batch; those show no rows")
        return Slice(0, 0, 0, total)


def _check_writable(config: Config) -> None:
    try:
        config.dump_path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=config.dump_path).close()
    except OSError as error:
        raise TrainprobeError(
            f"cannot write into {config.dump_path}: {error.strerror}. Choose another dump_path."
        ) from None
