"""The task grad_probe: a summary of each gradient at each step, and its signs."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any

from trainprobe.capture.disk import ROW_BYTES
from trainprobe.compat.config import Config
from trainprobe.compat.monitor.adapters import NewAdapter
from trainprobe.compat.monitor.outputs import append_rows
from trainprobe.compat.monitor.requests import Record, Request
from trainprobe.compat.monitor.session import Session
from trainprobe.compat.summaries import crc32
from trainprobe.formats.msprobe.monitor_folders import PROBE
from trainprobe.formats.msprobe.sign_files import sign_file
from trainprobe.schema.errors import warn
from trainprobe.schema.history import GRADIENT, Key
from trainprobe.store.atomic import atomic_output
from trainprobe.store.files import output_folder
from trainprobe.store.tensors import write_npy


class GradProbe:
    def __init__(
        self, config: Config, new_adapter: NewAdapter, model: Any, first_step: int
    ) -> None:
        output_folder(config.dump_path)
        self._config, self._rows = config, dict[Key, dict[str, Any]]()
        self._request = Request(frozenset(["gradients"]), config.param_list)
        self._was_due = False
        self.session = Session(self, new_adapter, model, None, first_step)
        self.session.on_tensor = self._summarise
        self.session.begin_step()

    def request(self, step: int) -> Request | None:
        is_due = step in self._config.steps and self.session.rank in self._config.ranks
        return self._request if is_due else None

    def publish(self, step: int, records: list[Record]) -> None:
        rows, self._rows = [self._rows[r.key] for r in records if r.key in self._rows], {}
        self._was_due = True
        if rows:
            self.session.take_room(self._config.dump_path, len(rows) * ROW_BYTES)
            with atomic_output(self._folder() / f"{PROBE}_{step}.csv") as scratch:
                append_rows(scratch, list(rows[0]), ([*r.values()] for r in rows), "utf-8-sig")

    def finish(self) -> None:
        steps, ended = self._config.steps, self.session.step
        if steps.spans and not self._was_due and self.session.rank in self._config.ranks:
            warn(f"step: {steps} matched nothing: the run ended in step {ended}")

    def _folder(self, *inside: str) -> Path:
        return output_folder(self._config.dump_path, f"rank{self.session.rank}", *inside)

    def _summarise(self, key: Key, gradient: Any) -> None:
        framework = self.session.framework
        if key.kind != GRADIENT or (values := framework.floats(gradient, dense=True)) is None:
            return
        size = math.prod(values.shape)
        level, row = self._config.grad_level, dict[str, Any](param_name=key.name)
        if level == "L0":
            row["MD5"] = crc32(framework.on_host(values))
        else:
            self.session.take_room(self._config.dump_path, size)  # a byte for each sign
            path = sign_file(self._folder(f"step{self.session.step}"), key.name)
            write_npy(framework.on_host(values > 0), path)
        if level == "L2":
            for low, high in pairwise((-math.inf, *self._config.bounds, math.inf)):
                inside = ((values > low) & (values <= high)).sum().item()
                row[f"({low}, {high}{']' if high < math.inf else ')'}"] = inside / size
            row["=0"] = (values == 0).sum().item() / size
        row |= {
            "max": values.max().item(),
            "min": values.min().item(),
            "norm": framework.norm(values),
        }
        self._rows[key] = row | {"shape": str(list(values.shape))}
