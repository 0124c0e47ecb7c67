"""Puts a dump's hooks into MindSpore, or leaves the dump to its graphs."""

from collections.abc import Mapping
from pathlib import Path

from trainprobe.capture.frameworks import MINDSPORE
from trainprobe.capture.mindspore import graph_dump
from trainprobe.capture.mindspore.private import absorb_numpy_fault
from trainprobe.compat.config import Config
from trainprobe.compat.dumping.steps import BaseSteps
from trainprobe.compat.mindspore import internals
from trainprobe.compat.mindspore.api_list import apis
from trainprobe.compat.mindspore.calls import Calls
from trainprobe.compat.mindspore.dumper import Dumper


class Steps(BaseSteps):
    def __init__(self, config: Config) -> None:
        absorb_numpy_fault()
        dumper = Dumper(config)
        super().__init__(dumper)
        self._calls, self._stock = Calls(dumper), apis()

    def start(self, scheduled_tokens: Mapping[str, int] | None = None) -> None:
        self.dumper.ended |= MINDSPORE.is_scheduler()  # it would write over rank 0
        super().start(scheduled_tokens)

    def _place_in_job(self) -> tuple[int, int, bool]:
        return internals.place_in_job()

    def _install(self) -> None:
        if not internals.shows_autograd():
            self.dumper.warn_once(
                "this MindSpore hides its autograd, so there are no backward entries"
            )
        self._hooks.callback(self._calls.patches.remove)
        self._calls.set_models(self.models)
        self._patch()

    def _patch(self) -> None:
        chosen = {(id(api.owner), api.attribute): api for api in self._stock} | self._custom_apis
        self._calls.patch([] if self.config.level == "L0" else list(chosen.values()))

    def _close_step(self, problem: str) -> None:
        super()._close_step(problem)
        self._calls.parameters.forget()


class KernelSteps(Steps):
    """MindSpore counts iterations itself, so `start`, `stop` and `step` change nothing."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        kinds = {"tensor": "tensors", "statistics": "statistics", "exception_dump": "exceptions"}
        values = "all" if len(config.sides) == 2 else f"{min(config.sides)}s"
        self._dump = graph_dump.GraphDump(
            config.dump_path, kinds[config.task], config.steps, config.ranks, config.listed, values,
            overwrite=True,  # as msprobe does
        )  # fmt: skip
        graph_dump.set_up(self._dump)

    def start(self, scheduled_tokens: Mapping[str, int] | None = None) -> None:
        pass

    def redirect(self, dump_path: Path) -> None:
        if dump_path != self.dump_path:
            self.dumper.warn_once(f"MindSpore's kernel dump cannot move from {self.dump_path}")

    def close(self, error: BaseException | None) -> None:
        if error is None and self.dumper.in_own_process():
            graph_dump.warn_if_empty(self._dump)
