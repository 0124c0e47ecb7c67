"""Writes captures. With `faulty`, the last kernel is slow."""

import gzip
import json
import pickle
import sqlite3
from contextlib import closing

import numpy as np

from trainprobe.formats.profiles.memory_records import MAGIC, RECORD, SIZE

EPOCH_US = 1_736_408_883_973_810
_OPERATORS = ["aten::mm", "aten::add", "aten::convolution", "aten::item", "MmBackward0"]
_SHAPES = {"Input Dims": [[8, 4, 4], [4, 4, 1]], "Input type": ["float"] * 2, "Sequence number": 1}
_SHAPES["Concrete Inputs"] = ["", "", "", "[1]", "[0]", "[1]", "False"]
TABLES = {
    "STRING_IDS": "id, value",
    "RANK_DEVICE_MAP": "rankId",
    "STEP_TIME": "id, startNs, endNs",
    "CANN_API": "startNs, endNs, globalTid, connectionId, name",
    "CONNECTION_IDS": "id, connectionId",
    "PYTORCH_API": "startNs, endNs, globalTid, connectionId, name, type",
    "TASK": "globalTaskId, startNs, endNs, deviceId, streamId, connectionId",
    "COMPUTE_TASK_INFO": "globalTaskId, name, opType, taskType",
    "TASK_PMU_INFO": "globalTaskId, name, value",
    "ENUM_HCCL_DATA_TYPE": "id, name",
    "ENUM_HCCL_LINK_TYPE": "id, name",
    "COMMUNICATION_OP": "opId, opName, startNs, endNs, count, dataType, connectionId",
    "COMMUNICATION_TASK_INFO": "globalTaskId, opId, planeId, taskType, srcRank, dstRank, size, "
    "linkType",
    "OP_MEMORY": "name, size, allocationTime, releaseTime",
    "MEMORY_RECORD": "component, timestamp, totalAllocated, totalReserved",
    "StepTraceTime": "step, computing, communication_not_overlapped, communication, free, "
    "preparing",
    "CommAnalyzerTime": "step, hccl_op_name, group_name, start_timestamp, elapse_time, "
    "transit_time, wait_time, synchronization_time",
    "CommAnalyzerBandwidth": "step, hccl_op_name, group_name, transport_type, transit_size, "
    "transit_time, package_size, count, total_duration",
    "CommAnalyzerMatrix": "step, hccl_op_name, group_name, src_rank, dst_rank, transport_type, "
    "transit_size, transit_time, op_name",
}


def _calls(count, faulty):
    """Each call's number, step, start and length. Threads and steps grow with the count too."""
    for n in range(count):
        yield n, n // 20, 1000 + 100 * n, 1000 * count if faulty and n == count - 1 else 30


def _span(cat, name, start, length, pid, tid, **arguments):
    fields = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid}
    return fields | {"ts": start, "dur": length, "args": arguments}


def _kineto(count, faulty, rank=0):
    events = [{"ph": "M", "name": "thread_name", "pid": 9, "tid": 0, "args": {"name": "main"}}]
    for n, step, at, length in _calls(count, faulty):
        host, memory = (9, n // 20), {"Addr": n // 2, "Bytes": -512 if n % 2 else 512}
        memory |= {"Total Allocated": n, "Total Reserved": 2 * n, "Device Id": 0}
        name, given = "void at::gemm<float>(int)", {"correlation": n}
        if n % 5 == 2:
            name, given = "ncclAllReduce", given | {"In msg nelems": 8, "dtype": "Float"}
        flow = {"cat": "fwdbwd", "name": "fwdbwd", "id": n, "pid": 9, "tid": n // 20}
        if n % 20 == 0:
            events.append(_span("user_annotation", f"ProfilerStep#{step}", at, 2000, 9, 0))
        events += [
            _span("python_function", f"a.py({n % 7}): f", at, 20, *host, Dims=[{"a": 1}, {}]),
            _span("python_function", f"nn.Module: Linear_{n % 3}", at, 15, *host),
            _span("cpu_op", _OPERATORS[n % len(_OPERATORS)], at + 0.125, 12.5, *host, **_SHAPES),
            _span("cuda_runtime", "cudaLaunchKernel", at + 2, 4, *host, correlation=n),
            {"ph": "i", "name": "[memory]", "pid": 9, "tid": n // 20, "ts": at + 3, "args": memory},
            flow | {"ph": "sf"[n % 2], "id": n // 2, "ts": at + 1},
            _span("kernel", name, at + 9.75, length, 0, 7, **given),
        ]
    information = {"rank": rank, "pg_config": [{"pg_name": "pp", "ranks": [0, 1]}]}
    trace = {"distributedInfo": information, "traceEvents": events, "baseTimeNanoseconds": 10**18}
    return json.dumps(trace).replace("}, {", "},\n{").encode()


def trace(folder, count, faulty):
    (folder / "a.pt.trace.json").write_bytes(_kineto(count, faulty))


def packed_trace(folder, count, faulty):
    (folder / "a.pt.trace.json.gz").write_bytes(gzip.compress(_kineto(count, faulty), 1, mtime=0))


def _table(path, header, rows):
    path.write_text("".join(f"{line}\n" for line in (header, *rows)))


def _collectives(folder, calls, group="12345", rank=0):
    collectives, matrix = {}, {}
    for n, step, at, length in calls:
        times = {"Start Timestamp(us)": EPOCH_US + at, "Elapse Time(ms)": length / 1000}
        times |= {"Transit Time(ms)": 0.01, "Wait Time(ms)": 0.02}
        moved = {"Transit Size(MB)": 2.0, "Transit Time(ms)": 0.01}
        name = f"hcom_allReduce__345_{n}_1@{group}"
        collectives.setdefault(f"step{step}", {"collective": {}})["collective"][name] = {
            "Communication Time Info": times,
            "Communication Bandwidth Info": {
                "HCCS": moved | {"Size Distribution": {"2.0": [1, 0.01]}}
            },
        }
        matrix.setdefault(f"step{step}", {"collective": {}})["collective"][name] = {
            f"{rank}-{peer}": moved | {"Transport Type": "HCCS"} for peer in range(4)
        }
    (folder / "communication.json").write_text(json.dumps(collectives))
    (folder / "communication_matrix.json").write_text(json.dumps(matrix))


def tables(folder, count, faulty, rank=0):
    calls = list(_calls(count, faulty))
    _table(
        folder / "kernel_details.csv",
        "Step Id,Device_id,Name,Start Time(us),Duration(us),Shapes,Stream ID,aic_cube_fops",
        (
            f"{step},0,{f'hcom_allReduce__345_{n}_1' if n % 5 == 2 else f'Add{n}'},"
            f'{EPOCH_US + at}.125\t,{length}.5,"2,3;4",{n // 20},1e6'
            for n, step, at, length in calls
        ),
    )
    _table(
        folder / "operator_memory.csv",
        "Name,Size(KB),Allocation Time(us),Release Time(us),Duration(us)",
        (f"aten::op{n},1.5,{EPOCH_US + at}.5,{EPOCH_US + at + 9}.5,9" for n, _, at, _ in calls),
    )
    _table(
        folder / "memory_record.csv",
        "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB)",
        (f"PTA,{EPOCH_US + at}.5,{n}.5,{2 * n}" for n, _, at, _ in calls),
    )
    _table(
        folder / "step_trace_time.csv",
        "Step,Computing,Communication(Not Overlapped),Communication,Free,Preparing",
        (f"{step},500,100,120,1400,3" for _, step, _, _ in calls[::20]),
    )
    _collectives(folder, calls[2::5], f"{rank // 4}345", rank % 4)
    members = list(range(rank - rank % 4, rank - rank % 4 + 4))
    groups = {"parallel_group_info": {"a": {"group_name": "tp", "global_ranks": members}}}
    (folder / "profiler_metadata.json").write_text(json.dumps(groups))
    (folder / f"profiler_info_{rank}.json").write_text(json.dumps({"rank_id": rank}))


def ranks(folder, count, faulty):
    for rank in range(count):
        (own := folder / f"rank{rank}").mkdir()
        tables(own, 5, faulty, rank)


def ascend_trace(folder, count, faulty):
    events = [
        {"ph": "M", "name": "process_name", "pid": 3, "args": {"name": "Ascend Hardware"}},
        {"ph": "M", "name": "thread_name", "pid": 4, "tid": 0, "args": {"name": "Communication"}},
    ]
    for n, step, at, length in _calls(count, faulty):
        now, then = f"{EPOCH_US + at}.125", f"{EPOCH_US + at + 5}.125"
        flow = {"cat": "async_npu", "name": "torch_to_npu", "id": n}
        task = {"src rank": 0, "dst rank": 1, "size(Byte)": 4096, "link type": "HCCS"}
        if n % 20 == 0:
            events.append(_span("cpu_op", f"ProfilerStep#{step}", now, 2000, 9, 1))
        events += [
            _span("cpu_op", "aten::add", now, 4, 9, 1),
            flow | {"ph": "s", "pid": 9, "tid": 1, "ts": now},
            flow | {"ph": "f", "pid": 3, "tid": 1, "ts": then},
            _span("", f"hcom_receive__345_{n}_1", now, 3, 4, 0, count=8, data_type="FP32"),
            _span("", "Memcpy" if n % 2 else "Notify_Wait", now, 2, 4, 1, **task),
            _span("", "aclnnAdd_AddAiCore_Add", then, length, 3, 1, **{"Task Type": "AI_CORE"}),
        ]
    (folder / "trace_view.json").write_text(json.dumps(events))


def _database(path, rows):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA page_size = 512")
        for name, own in rows.items():
            database.execute(f"CREATE TABLE {name} ({TABLES[name]})")
            places = ",".join("?" * len(TABLES[name].split()))
            database.executemany(f"INSERT INTO {name} VALUES ({places})", own)


def databases(folder, count, faulty):
    texts = ["Add", "AI_CORE", "aten::add", "PTA", "hcom_allReduce__345_0_1", "aic_cube_fops"]
    calls = [(n, s, 1000 * at, 1000 * (at + span)) for n, s, at, span in _calls(count, faulty)]
    some = calls[2::5]
    rows = {
        "STRING_IDS": list(enumerate(texts)),
        "RANK_DEVICE_MAP": [(0,)],
        "STEP_TIME": [(step, a, a + 2_000_000) for _, step, a, _ in calls[::20]],
        "CANN_API": [(a - 9, a - 8, step, n, 0) for n, step, a, _ in calls],
        "CONNECTION_IDS": [(n, n) for n, *_ in calls],
        "PYTORCH_API": [(a - 10, a - 7, step, n, 2, 50001) for n, step, a, _ in calls],
        "TASK": [(n, a, b, 0, step, n) for n, step, a, b in calls],
        "COMPUTE_TASK_INFO": [(n, 0, 0, 1) for n, *_ in calls],
        "TASK_PMU_INFO": [(n, 5, 1e6) for n, *_ in calls],
        "ENUM_HCCL_DATA_TYPE": [(0, "FP32")],
        "ENUM_HCCL_LINK_TYPE": [(0, "HCCS")],
        "COMMUNICATION_OP": [(n, 4, a, b, 8, 0, n) for n, _, a, b in some],
        "COMMUNICATION_TASK_INFO": [(n, n, 0, 0, 0, 1, 4096, 0) for n, *_ in some],
        "OP_MEMORY": [(2, 512, a, b) for *_, a, b in calls],
        "MEMORY_RECORD": [(3, a, n, 2 * n) for n, _, a, _ in calls],
    }
    _database(folder / "ascend_pytorch_profiler_0.db", rows)
    keys = [(f"step{step}", texts[4], "12345", a / 1000) for _, step, a, _ in calls[2::20]]
    rows = {
        "StepTraceTime": [(key[0], 500, 100, 120, 1400, 3) for key in keys],
        "CommAnalyzerTime": [(*key, 0.03, 0.01, 0.02, 0.0) for key in keys],
        "CommAnalyzerBandwidth": [(*key[:3], "HCCS", 2.0, 0.01, 2.0, 1, 0.01) for key in keys],
        "CommAnalyzerMatrix": [
            (key[0], "allreduce-total", key[2], 0, 1, "HCCS", 2.0, 0.01, "") for key in keys
        ],
    }
    _database(folder / "analysis.db", rows)


def memory_records(folder, count, faulty):
    (data := folder / "host" / "data").mkdir(parents=True)
    numbers, rows = np.arange(count), np.zeros(count, RECORD)
    columns = {"magic": MAGIC, "length": 48, "count": 100 + numbers, "address": numbers // 2}
    columns |= {"size": np.where(numbers % 2, -512, 512), "operator": numbers // 2 % 3}
    for name, values in (columns | {"allocated": numbers, "reserved": 2 * numbers}).items():
        rows[name] = values
    padded = np.zeros((count, SIZE), np.uint8)
    padded[:, : RECORD.itemsize] = rows.view(np.uint8).reshape(count, -1)
    for number, piece in enumerate(np.array_split(padded.ravel(), 3)):
        piece.tofile(data / f"unaging.additional.task_memory_info.slice_{number}")
    (data / "unaging.additional.hash_dic.slice_0").write_text("0:Add\n1:Mul\n2:Default/a::b\n")
    start = {"collectionTimeBegin": str(EPOCH_US), "clockMonotonicRaw": "4000"}
    (data.parent / "start_info").write_text(json.dumps(start))
    (data.parent / "info.json").write_text(json.dumps({"CPU": [{"Frequency": "100.0"}]}))
    (data.parent / "host_start.log").write_text("[Host]\nclock_monotonic_raw: 5000\ncntvct: 70\n")


def snapshot(folder, count, faulty):
    frames = [{"filename": "model.py", "line": 3, "name": "forward"}]
    history = [
        {"action": ("alloc", "free_completed")[n % 2], "addr": n // 2, "size": 512}
        | {"time_us": n, "frames": frames}
        for n in range(count)
    ]
    blocks = [{"size": 512, "state": "active_allocated", "frames": frames}]
    segments = [{"device": 0, "address": 2**40, "total_size": 512, "blocks": blocks}]
    with (folder / "memory.pickle").open("wb") as file:
        pickle.dump({"segments": segments, "device_traces": [history]}, file)
