"""Writes TrainerMon's output for as long as one configuration holds."""

import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, NamedTuple

from trainprobe.capture.disk import ROW_BYTES
from trainprobe.compat.monitor import outputs
from trainprobe.compat.monitor.adapters import Pipeline
from trainprobe.compat.monitor.anomalies import Rules, append_events
from trainprobe.compat.monitor.collectives import CollectiveFilter
from trainprobe.compat.monitor.requests import Record
from trainprobe.compat.monitor.session import Session
from trainprobe.compat.monitor.settings import Settings
from trainprobe.formats.msprobe.monitor_folders import between, find_starts, stamp_of
from trainprobe.report.verdict import printable
from trainprobe.schema import history
from trainprobe.schema.errors import warn
from trainprobe.store.atomic import write_text
from trainprobe.store.files import output_folder

_FILES = {
    history.ACTIVATION: "actv",
    history.ACTIVATION_GRADIENT: "actv_grad",
    history.MICRO_GRADIENT: "grad_unreduced",
    history.LOCAL_GRADIENT: "grad_unreduced",
    history.COLLECTIVE: "cc",
    history.GRADIENT: "grad_reduced",
    history.WEIGHT_BEFORE: "param_origin",
    history.WEIGHT: "param_updated",
    **{kind: kind for kind in history.MOMENTS},
}
_TAGS = {"grad_unreduced": "acc_grad", "grad_reduced": "post_grad", "other": "mg_direction"}
_NUMBERED = (
    *(history.ACTIVATION, history.ACTIVATION_GRADIENT),
    *(history.MICRO_GRADIENT, history.COLLECTIVE),
)
_UNCALLED = ("param_origin", "param_updated", "linear_hook", "other", *history.MOMENTS)
_MSPROBE_ZONE = timezone(timedelta(hours=8))


class Line(NamedTuple):
    file: str
    record: Record
    values: dict[str, float]  # by column


class Collection:
    def __init__(self, settings: Settings, root: Path, session: Session, group: Pipeline) -> None:
        self.settings, self.count, self.lines = settings, 0, list[Line]()
        self._root, self._session, self._group = root, session, group
        self._rules, self._collectives = (
            Rules(settings.rules),
            CollectiveFilter(settings.collectives),
        )
        self._folder: Path | None = None
        self._board: Any = None
        self._stacks_written: set[str] = set()

    def open(self) -> None:
        """Before the first step, so that a bad folder or a missing TensorBoard shows at once."""
        if self._folder is None and self.settings.format != "api":
            self._folder = self._choose_folder()
            if self.settings.format == "tensorboard":
                self._board = outputs.summary_writer(self._folder)

    def close(self) -> None:
        board, self._board = self._board, None
        if board is not None:
            with suppress(OSError):  # a full disk has stopped the monitor, with a warning
                board.close()

    def tag(self, line: Line) -> str:
        record, kind = line.record, _TAGS.get(line.file, line.file)
        micro = f":{record.key.micro}" * (record.key.kind in _NUMBERED)
        return f"{record.stage}:{record.name}{micro}/rank{self._session.rank}/{kind}"

    def add(self, step: int, records: list[Record]) -> None:
        self.open()
        self.count += 1
        self.lines = [
            line for each in self._collectives.kept(records) for line in self._lines(each)
        ]
        if self._folder is not None:
            self._session.take_room(self._folder, len(self.lines) * ROW_BYTES)
        if self._board is not None:
            self._draw(step)
        elif self._folder is not None:
            self._write(self._folder, step)
        if self._folder is not None and self.settings.request.with_stacks:
            self._write_stacks(self._folder)
        if self.settings.rules:
            self._apply_rules(step)

    def write_structure(self, records: list[Record]) -> None:
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for record in records:
            if record.key.kind in _NUMBERED[:2] and record.shape is not None:
                module, _, side = record.name.rpartition(".")
                side += "_grad" * (record.key.kind == history.ACTIVATION_GRADIENT)
                text = f"size={tuple(record.shape)}, dtype={record.dtype}"
                found[f"{record.stage}:{module}"].setdefault(side, text)
        folder = output_folder(self._root, "module_struct", f"rank{self._session.rank}")
        write_text(folder / "module_struct.json", json.dumps(found, indent=2))
        print(printable(f"trainprobe: the modules are listed in {folder}"), file=sys.stderr)

    def _choose_folder(self) -> Path:
        rank, stamps = self._session.rank, self.settings.continues
        if stamps:
            starts = find_starts(self._root, with_empty=True) if self._root.is_dir() else []
            own = [start.folder for start in between(starts, *stamps) if start.rank == rank]
            if own and not own[-1].is_symlink():
                return own[-1]
            warn(f"append_output: no folder of rank {rank} has such a stamp. A new one is made")
        stamp = stamp_of(datetime.now(_MSPROBE_ZONE))
        return output_folder(self._root, f"{stamp}-rank{rank}-{os.urandom(4).hex()}")

    def _lines(self, record: Record) -> Iterator[Line]:
        values, ops = record.values, self.settings.ops
        if "spectral_norm" in values:
            shown = {"sr": math.sqrt(values["stable_rank"]), "kernel_norm": values["spectral_norm"]}
            yield Line("linear_hook", record, shown)
        elif "entropy" in values:
            yield Line("attention_hook", record, {n: values[n] for n in ("entropy", "softmax_max")})
        elif record.key.kind != history.GRADIENT or self.settings.with_gradients:
            yield Line(_FILES[record.key.kind], record, {n: values.get(n, math.nan) for n in ops})
        if (share := values.get("agreement")) is not None:
            shown = {op: {"nans": 0, "zeros": float(share == 0)}.get(op, share) for op in ops}
            yield Line("other", record._replace(shape=[], dtype="torch.float32"), shown)

    def _write(self, folder: Path, step: int) -> None:
        tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for file, record, values in self.lines:
            row: dict[str, Any] = {"vpp_stage": record.stage, "name": record.name, "step": step}
            row |= {"micro_step": record.key.micro} if record.key.kind in _NUMBERED else {}
            row |= {name: round(value, self.settings.digits) for name, value in values.items()}
            if math.isfinite(row.get("nans", math.nan)):
                row["nans"] = int(row["nans"])
            if not file.endswith("_hook"):
                row["shape"] = math.nan if record.shape is None else str(record.shape)
                row["dtype"] = record.dtype or math.nan
            tables[file].append(row)
        for file, rows in tables.items():
            path = folder / f"{file}_{self.settings.schedule.span_of(step)}.csv"
            outputs.append_rows(path, list(rows[0]), ([*row.values()] for row in rows))

    def _draw(self, step: int) -> None:
        for line in self.lines:
            for name, value in line.values.items() if line.record.values else ():
                self._board.add_scalar(f"{self.tag(line)}_{name}", value, step)
        if self.settings.with_updates:
            self._session.watch.sampler.guarded(self._draw_updates, step)

    def _draw_updates(self, step: int) -> None:
        """Adam's update before the learning rate, with its epsilon and without."""
        framework = self._session.framework
        for name, state, group in framework.states():
            count = float(state.get("step", group.get("step", 0)))
            parts = [
                framework.floats(state[kind], dense=True)
                for kind in history.MOMENTS
                if kind in state
            ]
            moments = [part for part in parts if part is not None]
            if len(moments) < 2 or not count or "betas" not in group:
                continue
            mean, square = (
                m / (1 - b**count) for m, b in zip(moments, group["betas"], strict=False)
            )
            stage, own = self._session.split(name)
            for word, eps in ("adam_update", group.get("eps", 0.0)), ("adam_ratio", 0.0):
                values = mean / (square.sqrt() + eps)
                if len(values := values[values.isfinite()]):
                    tag = f"{stage}:{own}/rank{self._session.rank}/{word}"
                    self._board.add_histogram(tag, values, step)

    def _write_stacks(self, folder: Path) -> None:
        stacks, split = self._session.sides.stacks, self._session.split
        if new := [path for path in stacks if path not in self._stacks_written]:
            self._stacks_written.update(new)
            rows = (("{}:{}".format(*split(path)), stacks[path]) for path in new)
            outputs.append_rows(folder / "stack_info.csv", ("module_name", "stack_info"), rows)

    def _apply_rules(self, step: int) -> None:
        events, rank = [], self._session.rank
        for number, line in enumerate(self.lines):
            record, tag = line.record, self.tag(line)
            if record.values and (message := self._rules.message(tag, step, line.values)):
                events.append(
                    {
                        **{"rank": rank, "step": step, "micro_step": record.key.micro},
                        **{"pp_stage": self._group.stage, "vpp_stage": record.stage},
                        "call_id": -1 if line.file in _UNCALLED else number,
                        **{"tag_name": tag, "message": message, "group_mates": self._group.mates},
                    }
                )
        if events:
            more = f" {len(events) - 1:,} more fired in this step." * (len(events) > 1)
            print(printable(f"trainprobe: {events[0]['message']}{more}"), file=sys.stderr)
        if events and self.settings.keeps_anomalies:
            folder = output_folder(self._root, "anomaly_detected", f"rank{rank}")
            append_events(folder / "anomaly.json", events)
