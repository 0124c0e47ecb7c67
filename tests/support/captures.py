"""Runs the command, and makes up small captures."""

import contextlib
import io
import json

import numpy as np
import pytest

from support.paths import SHARED_SAMPLES
from trainprobe.cli.main import main
from trainprobe.formats.profiles.memory_records import MAGIC, RECORD, SIZE

SAMPLES = SHARED_SAMPLES / "profiles"
needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="needs the third-party captures in ../shared/samples/profiles"
)
EPOCH_US = 1_736_408_883_973_810


def command(*arguments):
    """The exit code, and all that was printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        return main(["profile", *map(str, arguments)]), printed.getvalue()


def profile(*arguments, code=0):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        assert main(["profile", *map(str, arguments), "--json"]) == code, printed.getvalue()
    return json.loads(printed.getvalue(), parse_constant=pytest.fail)


def span(cat, name, start, length, lane=1, **arguments):
    pid = 0 if cat in ("kernel", "gpu_memcpy") else 99
    fields = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": lane}
    return {**fields, "ts": start, "dur": length, "args": arguments}


def gpu_job(folder, ranks=4, steps=4, compute=lambda rank, step: 600, loading=lambda rank: 0):
    """Each step loads data, multiplies and reduces; the reduction ends on all ranks together."""
    folder.mkdir()
    events, now = [[] for _ in range(ranks)], 1000
    for step in range(steps):
        end = now + 20 + max(loading(r) + compute(r, step) for r in range(ranks)) + 100
        for rank, own in enumerate(events):
            start, length = now + loading(rank), compute(rank, step)
            reduce = start + 10 + length
            own += [
                span("user_annotation", f"ProfilerStep#{step}", now, end - now),
                span("user_annotation", "forward", start, 5),
                span("cpu_op", "aten::mm", start + 1, 3),
                span("cuda_runtime", "cudaLaunchKernel", start + 2, 1, correlation=2 * step),
                span("cuda_runtime", "cudaLaunchKernel", start + 6, 1, correlation=2 * step + 1),
                span("kernel", "gemm", start + 10, length, 7, correlation=2 * step),
                span("kernel", "ncclAllReduce", reduce, end - reduce, 9, correlation=2 * step + 1),
            ]
        now = end
    for rank, own in enumerate(events):
        trace = {"traceEvents": own, "distributedInfo": {"rank": rank}}
        (folder / f"worker{ranks - rank}.pt.trace.json").write_text(json.dumps(trace, indent=1))
    return folder


def all_to_all_trace(path, note="nccl:all_to_all"):
    """The first of two SendRecv kernels was launched where the capture does not show it."""
    events = [
        span("user_annotation", "ProfilerStep#0", 0, 1000),
        span("kernel", "ncclKernel_SendRecv_RING", 10, 300, 9),
        span("user_annotation", note, 20, 5),
        span("cuda_runtime", "cudaLaunchKernel", 21, 1, correlation=1),
        span("kernel", "ncclKernel_SendRecv_RING", 310, 300, 9, correlation=1),
        span("cuda_runtime", "cudaLaunchKernel", 30, 1, correlation=2),
        span("kernel", "gemm", 610, 390, 7, correlation=2),
    ]
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def kernel_rows(count=12):
    rows = [["Step Id", "Name", "Type", "Accelerator Core", "Start Time(us)", "Duration(us)"]]
    for index in range(count):
        kind = ["hcom_allReduce__1_0_1", "N/A", "HCCL"] if index == 5 else ["Add", "Add", "AI_CORE"]
        rows.append(["3", *kind, f"{EPOCH_US + 1103 * index}.{125 + index}\t", "1000.501"])
    return rows


def encoded(**columns):
    """Records as msprof writes them."""
    records = np.zeros(len(columns["size"]), RECORD)
    fixed = {"magic": MAGIC, "level": 10000, "type": 6, "thread": 7, "length": 48}
    for name, values in (fixed | columns).items():
        records[name] = values
    padded = np.zeros((len(records), SIZE), np.uint8)
    padded[:, : RECORD.itemsize] = records.view(np.uint8).reshape(len(records), -1)
    return padded.tobytes()


def write_slices(folder, data, cuts=(), stream="unaging", kind="task_memory_info", first=0):
    (folder := folder / "host" / "data").mkdir(parents=True, exist_ok=True)
    ends = [0, *sorted(cuts), len(data)]
    for number in range(len(ends) - 1):
        path = folder / f"{stream}.additional.{kind}.slice_{first + number}"
        path.write_bytes(data[ends[number] : ends[number + 1]])
        path.with_name(path.name + ".done").write_text(f"filesize:{path.stat().st_size}")
    return folder
