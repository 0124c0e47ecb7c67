"""Follows start, stop and step: opens each selected step, and puts the hooks in and out."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainprobe.compat.config import Config, Slice
from trainprobe.compat.dumping.apis import Api
from trainprobe.compat.dumping.dumper import BaseDumper
from trainprobe.compat.dumping.saved_values import SavedValues
from trainprobe.schema.errors import TrainprobeError, say_stored, warn
from trainprobe.store.files import make_folder


class BaseSteps(ABC):
    def __init__(self, dumper: BaseDumper) -> None:
        self.config, self.dumper, self.saved = dumper.config, dumper, SavedValues(dumper)
        self.number = self.first_number = 0
        self.step_folder: Path | None = None  # of the latest dump
        self.dump_path = self.config.dump_path  # of the next start. `config` has that in use.
        self.is_redirected = False
        self.given_rank: int | None = None
        self.models: Any = None
        self._custom_apis: dict[tuple[int, str], Api] = {}
        self._hooks = ExitStack()
        self._has_opened = self.has_started = self._rank_was_chosen = False

    @property
    def is_past_its_steps(self) -> bool:
        spans = self.config.steps.spans
        return bool(spans) and all(self.number > span[-1] for span in spans)

    @property
    def rank_in_job(self) -> int | None:
        rank, process = self._process()
        return rank if process == f"rank{rank}" else None

    @abstractmethod
    def _install(self) -> None:
        """`_hooks` undoes it."""

    @abstractmethod
    def _patch(self) -> None: ...

    @abstractmethod
    def _place_in_job(self) -> tuple[int, int, bool]:
        """The rank, the number of ranks, and whether the process is in a group."""

    def _loads_inputs(self, rank: int) -> bool:
        """Whether the step that opens takes inputs from an earlier dump."""
        return False

    def _unmatched(self) -> list[str]:
        return self.dumper.selection.unmatched()

    def start(self, scheduled_tokens: Mapping[str, int] | None = None) -> None:
        """Does nothing in a step or on a rank that is not selected."""
        config, dumper = self.config, self.dumper
        self.has_started = True
        if dumper.ended or not dumper.in_own_process():
            return
        dumper.values.request_rows = self._rows_of_request(scheduled_tokens)
        if config.level == "debug" and dumper.on:
            return
        self.stop()
        self._follow_redirection()
        if dumper.folder is None and not self._open():
            return
        self._on_start()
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
        dumper.guarded(dumper.finish)
        dumper.on = self.config.level == "debug"  # a saved value's gradient may still come
        self._on_stop()

    def step(self) -> None:
        self._close_step("")
        was_past, self.number = self.is_past_its_steps, self.number + 1
        if self.is_past_its_steps and not was_past and self._has_opened and not self.dumper.ended:
            if self._place_in_job()[0] == self.config.ranks.first:
                say_stored(self.config.dump_path)

    def reset(self) -> None:
        self._close_step("")

    def redirect(self, dump_path: Path) -> None:
        """A dump that is under way stays where it is until `stop`."""
        self.dump_path, self.is_redirected = dump_path, True
        if not self.dumper.on or self.config.level == "debug":
            self._follow_redirection()

    def _follow_redirection(self) -> None:
        if self.dump_path != self.config.dump_path and self.dumper.in_own_process():
            self.stop()
            self._on_close(None)
            self.dumper.on = False
            self.dumper.leave_folder()
            self.config.dump_path = self.dump_path

    def close(self, error: BaseException | None) -> None:
        """`error` is what has ended the program."""
        config, dumper = self.config, self.dumper
        if not dumper.in_own_process():
            return
        self._close_step(
            f"the program raised {type(error).__name__}" if error and dumper.on else ""
        )
        self._on_close(error)
        if error is not None or dumper.ended or config.dump_enable is False:
            return
        if self._has_opened:
            for text in self._unmatched():
                warn(text)
        elif not self.has_started:
            method = "save" if config.level == "debug" else "start"
            method = "monitor" if config.task == "grad_probe" else method
            warn(f"nothing was dumped: {method} was not called")
        elif self._rank_was_chosen and config.steps.spans:
            warn(f"step: {config.steps} matched nothing: the run ended in step {self.number}")
        elif not any(rank in config.ranks for rank in range(self._place_in_job()[1])):
            warn(f"rank: {config.ranks} matched nothing")

    def set_custom_api(self, owner: Any, attribute: str, api: Api | None) -> None:
        self._custom_apis.pop((id(owner), attribute), None)
        if api is not None:
            self._custom_apis[id(owner), attribute] = api
        if self.dumper.on and self.config.level not in ("L0", "debug"):
            self._patch()

    def _open(self) -> bool:
        config, (rank, process) = self.config, self._process()
        load, loads_inputs = config.load, self._loads_inputs(rank)
        self._rank_was_chosen |= rank in config.ranks
        dumps = self.number in config.steps and rank in config.ranks
        dumps &= config.dump_enable is not False and (load is None or load.dump_after_load)
        if not dumps and not loads_inputs:
            return False
        if not self._has_opened and dumps:
            _check_writable(config)
        if dumps:
            self.step_folder = config.dump_path / f"step{self.number}"
            self._on_open()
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
        rank, size, is_grouped = self._place_in_job()
        if self.given_rank is not None:
            return self.given_rank, f"rank{self.given_rank}"
        if size > 1 or is_grouped:
            return rank, f"rank{rank}"
        return rank, "rank" if self.config.version == 8 else f"proc{os.getpid()}"

    def _on_open(self) -> None: ...  # noqa: B027

    def _on_start(self) -> None: ...  # noqa: B027

    def _on_stop(self) -> None: ...  # noqa: B027

    def _on_close(self, error: BaseException | None) -> None: ...  # noqa: B027

    def _close_step(self, problem: str) -> None:
        if self.dumper.in_own_process():
            self.stop()
            self.dumper.on = False
            self.dumper.close_step(problem)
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
        tempfile.TemporaryFile(dir=make_folder(config.dump_path)).close()
    except OSError as error:
        raise TrainprobeError(
            f"cannot write into {config.dump_path}: {error.strerror}. Choose another dump_path."
        ) from None
