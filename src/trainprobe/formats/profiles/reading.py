"""Reads one capture from whichever of its files are there."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainprobe.formats.profiles import ascend_tables, communication_files, databases
from trainprobe.formats.profiles.ascend_trace import (
    interpret_ascend,
    interpret_mindspore_timeline,
    is_ascend,
    is_mindspore_timeline,
)
from trainprobe.formats.profiles.hccl import collective_named
from trainprobe.formats.profiles.kineto import add_own_notes, interpret_kineto
from trainprobe.formats.profiles.memory_records import read_memory_records
from trainprobe.formats.profiles.memory_snapshots import read_snapshot
from trainprobe.formats.profiles.sources import Source, missing_slices
from trainprobe.formats.profiles.steps import number_steps
from trainprobe.formats.profiles.trace_events import TraceEvents
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import COMMUNICATION, SCOPE, Capture
from trainprobe.store.redaction import redact_text

MAX_DEVICES = 256  # of one process
_TIMED = {"kernels", "trace", "database", "steps"}  # the files that step times come from


def read_capture(source: Source) -> Capture:
    """A file that cannot be read is a warning, unless nothing else shows the device's time."""
    if source.problem:
        raise TrainprobeError(source.problem)
    capture, failures = Capture(source.path), dict[str, TrainprobeError]()

    def read(kind: str, reader: Callable[[Capture, list[Path]], None]) -> None:
        paths, warned = source.files.get(kind), len(capture.warnings)
        if not paths:
            return
        is_timed = kind in _TIMED or (kind == "analysis" and not len(capture.kernels))
        try:
            reader(capture, paths)
            if missing_slices(paths):
                capture.warnings.append(f"a slice before {paths[-1].name} is missing")
            capture.is_partial |= is_timed and len(capture.warnings) > warned
        except TrainprobeError as error:
            failures[kind] = error
            capture.warnings.append(f"left out: {str(error).rstrip('.')}")

    read("information", _read_rank)
    read("metadata", _read_groups)
    read("kernels", ascend_tables.read_kernels)
    read("trace", _read_trace)
    read("blocks", ascend_tables.read_blocks)
    read("usage", ascend_tables.read_usage)
    read("database", databases.read_database)
    read("steps", ascend_tables.read_steps)
    read("records", read_memory_records)
    read("snapshot", read_snapshot)
    if capture.is_ascend and not capture.collectives:
        texts = capture.texts.listed()
        whole = capture.kernels[capture.kernels["kind"] == COMMUNICATION]
        capture.collectives = [
            collective_named(texts[n], a, b) for n, a, b in whole[["name", "start", "end"]].tolist()
        ]
    read("collectives", communication_files.read_collectives)
    read("matrix", communication_files.read_matrix)
    has_text = "collectives" in source.files and "collectives" not in failures
    read("analysis", functools.partial(databases.read_analysis, with_communication=not has_text))
    # The trace has the host's time, and without kernels the vendor's summary has all of it.
    capture.is_partial |= "trace" in failures and not len(capture.host)
    capture.is_partial |= bool(failures.keys() & _TIMED) and not len(capture.kernels)
    has_times = len(capture.kernels) or capture.given_steps or len(capture.host)
    if not has_times and (
        failures.keys() & {*_TIMED, "analysis"} or len(failures) == len(source.files)
    ):
        raise next(iter(failures.values()))
    if len({*np.unique(capture.kernels["device"]).tolist(), *capture.given_steps}) > MAX_DEVICES:
        raise TrainprobeError(
            f"{source.path} has kernels on over {MAX_DEVICES} devices. Give one rank's capture."
        )
    capture.rank = source.rank if capture.rank is None else capture.rank
    capture.collectives.sort(key=lambda each: each.start)
    number_steps(capture)
    _redact_annotations(capture)
    capture.warnings += capture.other_warnings
    return capture


def _redact_annotations(capture: Capture) -> None:
    """Users write these, and may put a URL or a request into one."""
    texts, names = capture.texts.listed(), capture.host["name"][capture.host["kind"] == SCOPE]
    capture.texts.redacted = {n: redact_text(texts[n]) for n in np.unique(names).tolist()}


def _read_trace(capture: Capture, paths: list[Path]) -> None:
    own = Capture(
        capture.path, texts=capture.texts, inputs=capture.inputs, warnings=capture.warnings
    )
    events = TraceEvents(own)
    events.read(paths)
    capture.kernels["lane"] += len(own.lanes)  # the trace's lanes come first
    capture.lanes = own.lanes + capture.lanes
    add_own_notes(capture, events.keys.get("trainprobe"))
    is_of_cann = len(capture.kernels) or is_ascend(capture, events)
    if not is_of_cann and is_mindspore_timeline(events):
        interpret_mindspore_timeline(capture, events)
    elif is_of_cann:
        interpret_ascend(capture, events)
    else:
        interpret_kineto(capture, events)


def _read_rank(capture: Capture, paths: list[Path]) -> None:
    given = communication_files.read_json(paths[0])
    numbers = (
        str(given.get("rank_id") if isinstance(given, dict) else ""),
        re.sub(r"\D", "", paths[0].name),
    )
    capture.rank = next((int(text) for text in numbers if text.isdecimal() and len(text) < 8), None)


def _read_groups(capture: Capture, paths: list[Path]) -> None:
    given = communication_files.read_json(paths[0])
    add_own_notes(capture, given.get("trainprobe") if isinstance(given, dict) else None)
    groups = given.get("parallel_group_info") if isinstance(given, dict) else None
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(ranks := group.get("global_ranks"), list):
            capture.groups[str(group.get("group_name"))] = tuple(
                r for r in ranks if isinstance(r, int)
            )
