"""The database exports of torch_npu: the profile itself, and the vendor's analysis of it."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.formats.profiles.ascend_tables import (
    adopt_blocks,
    adopt_steps,
    adopt_usage,
    kernel_inputs,
    kernel_row,
)
from trainprobe.formats.profiles.communication_files import (
    adopt_collectives,
    adopt_matrix,
    step_number,
)
from trainprobe.formats.profiles.frames import innermost_own
from trainprobe.formats.profiles.hccl import SubTask, add_sub_tasks, collective_named
from trainprobe.formats.profiles.kineto import is_annotation, name_sources
from trainprobe.formats.profiles.lanes import numbering
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import (
    BACKWARD_FLOW,
    FLOW,
    FREQUENCY,
    HOST,
    KERNEL,
    OPERATOR,
    OTHER,
    PYTHON,
    RUNTIME,
    SCOPE,
    UNKNOWN,
    Capture,
    Collective,
    Link,
    Mark,
    MatrixRow,
    Transport,
)
from trainprobe.store.files import opened

Query = Callable[[str], Iterator[Any]]
_OPERATORS, _QUEUE, _FRAMES = 50001, 50002, 50003  # PYTORCH_API.type
_INSTRUCTIONS, _ROUND = 10, 10_000  # for each byte of a file, and between two looks
_FLOWS = {_OPERATORS: BACKWARD_FLOW, _QUEUE: "async_task_queue"}  # as the text export names them


@contextmanager
def _opened(path: Path, capture: Capture) -> Iterator[Query]:
    """A query on a table that this export lacks gives no rows."""

    def query(text: str) -> Iterator[Any]:
        try:
            return connection.execute(text)
        except sqlite3.OperationalError as error:
            if "no such" not in str(error):
                raise
            if "no such column" in str(error):
                capture.warnings.append(f"a table of {path.name} was left out ({error})")
            return iter(())

    try:
        # Immutable, so that no journal appears beside it.
        uri = f"{path.absolute().as_uri()}?immutable=1"
        with opened(path), closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = lambda raw: raw.decode(errors="replace")
            connection.execute("PRAGMA trusted_schema = OFF")
            # A view in a table's place could run for ever, and a join on equal keys nearly so.
            connection.set_authorizer(
                lambda action, a, b, c, view: sqlite3.SQLITE_DENY if view else sqlite3.SQLITE_OK
            )
            rounds = iter(range(10 + _INSTRUCTIONS * path.stat().st_size // _ROUND))
            connection.set_progress_handler(lambda: next(rounds, None) is None, _ROUND)
            yield query
    except (sqlite3.Error, TypeError, ValueError, OverflowError, AttributeError) as error:
        cause = "its keys repeat beyond all measure" if str(error) == "interrupted" else error
        raise TrainprobeError(
            f"cannot read the database {path}: {cause!s:.200}. Export it again."
        ) from None


def _names(query: Query, text: str) -> dict[int, str]:
    return defaultdict(str, ((number, str(name or "")) for number, name in query(text)))


def _device_column(query: Query, table: str) -> str:
    """Older exports are of one device, and do not name it."""
    columns = [row[1].lower() for row in query(f"PRAGMA table_info({table})")]
    return f"ifnull(deviceId, {UNKNOWN})" if "deviceid" in columns else str(UNKNOWN)


def _optional(query: Query, table: str, *names: str) -> str:
    """For a query: these columns, or NULL for each that the export lacks."""
    columns = {row[1] for row in query(f"PRAGMA table_info({table})")}
    return ", ".join(name if name in columns else "NULL" for name in names)


def _real(cell: Any) -> float | None:
    """None for NULL, and for text such as `N/A`."""
    try:
        return number if math.isfinite(number := float(cell)) else None
    except (TypeError, ValueError):
        return None


def _whole(number: Any) -> int:
    """SQLite lets any column hold any type."""
    if not abs(whole := int(number)) < 2**62:
        raise ValueError(f"the number {whole} is out of range")
    return whole


def read_database(capture: Capture, paths: list[Path]) -> None:
    """Fills in what the text export has not."""
    with _opened(paths[0], capture) as query:
        strings = _names(query, "SELECT id, value FROM STRING_IDS")
        if capture.rank is None:
            ranks = (int(rank) for (rank,) in query("SELECT rankId FROM RANK_DEVICE_MAP"))
            capture.rank = next((rank for rank in ranks if 0 <= rank < 10**7), None)
        capture.marks = capture.marks or [
            Mark(_whole(step), _whole(start), _whole(end))
            for step, start, end in query("SELECT id, startNs, endNs FROM STEP_TIME")
        ]
        launches = {} if len(capture.host) else _read_host(capture, query, strings)
        collectives = _read_collectives(query, strings)
        capture.collectives = capture.collectives or [collective for collective, _ in collectives]
        if not len(capture.kernels):
            _read_kernels(capture, query, strings, launches, collectives)
        if not len(capture.frequencies):
            rows = query(
                "SELECT timestampNs, freq, deviceId FROM AICORE_FREQ "
                "WHERE freq > 0 AND timestampNs NOT NULL AND deviceId NOT NULL"
            )
            capture.frequencies = np.array(list(rows), FREQUENCY)
        if not len(capture.blocks):
            rows = query(
                "SELECT name, size, allocationTime, releaseTime, "
                f"{_device_column(query, 'OP_MEMORY')} FROM OP_MEMORY"
            )
            blocks = [
                (strings[name], size, int(a or UNKNOWN), int(b or UNKNOWN), int(device))
                for name, size, a, b, device in rows
            ]
            adopt_blocks(capture, blocks, paths[0])
        if not capture.usage:
            rows = query(
                f"SELECT component, {_device_column(query, 'MEMORY_RECORD')}, timestamp, "
                "totalAllocated, totalReserved FROM MEMORY_RECORD"
            )
            usage = [
                (strings[name], *(UNKNOWN if cell is None else int(cell) for cell in cells))
                for name, *cells in rows
            ]
            adopt_usage(capture, usage, paths[0])


def _read_host(
    capture: Capture, query: Query, strings: dict[int, str]
) -> dict[int, tuple[int, int]]:
    """Returns when, and on which lane, the task of each connection was launched."""
    rows, launches, lane_of = [], {}, numbering(capture)

    def lane(process: str, thread: int) -> int:
        return lane_of(process, f"Thread {thread & 0xFFFFFFFF}")

    for start, end, thread, connection, name in query(
        "SELECT startNs, endNs, globalTid, connectionId, name FROM CANN_API"
    ):
        rows.append((start, end, capture.texts(strings[name]), lane("CANN", thread), RUNTIME, 0, 0))
        launches[connection] = start, lane("CANN", thread)
    connections, flow_ends = defaultdict(list), defaultdict(list)
    for number, connection in query("SELECT id, connectionId FROM CONNECTION_IDS"):
        connections[number].append(connection)
    stacks = defaultdict(list)
    for number, frame in query("SELECT id, stack FROM PYTORCH_CALLCHAINS ORDER BY stackDepth"):
        stacks[number].append(strings[frame])
    extras = _optional(query, "PYTORCH_API", "inputShapes", "inputDtypes", "callchainId")
    for start, end, thread, number, name, kind, shapes, dtypes, stack in query(
        f"SELECT startNs, endNs, globalTid, connectionId, name, type, {extras} FROM PYTORCH_API"
    ):
        text = strings[name]
        is_operator = kind == _OPERATORS and not text.startswith("ProfilerStep#")
        role = OPERATOR if is_operator else PYTHON if kind == _FRAMES else OTHER
        if text.startswith("nn.Module") or (is_operator and is_annotation(text)):
            role = SCOPE
        place = int(start), lane("Python", thread)
        inputs = capture.numbered(kernel_inputs(strings[shapes], strings[dtypes], ""))
        source = capture.texts(innermost_own(stacks.get(stack, ())))
        rows.append((place[0], int(end), capture.texts(text), place[1], role, inputs, source))
        for connection in connections.get(number, ()):
            flow_ends[kind, connection].append(place)
            if is_operator:
                launches[connection] = place
    for start, end, thread in query("SELECT startNs, endNs, globalTid FROM GC_RECORD"):
        rows.append((start, end, capture.texts("GC"), lane("Python", thread), PYTHON, 0, 0))
    capture.host = np.array(rows, HOST)
    name_sources(capture)
    flows = [
        (capture.texts(_FLOWS[kind]), *min(ends), *max(ends))
        for (kind, _), ends in flow_ends.items()
        if kind in _FLOWS and len(ends) == 2
    ]
    capture.flows = np.array(flows, FLOW)
    return launches


def _read_collectives(query: Query, strings: dict[int, str]) -> list[tuple[Collective, int]]:
    types = _names(query, "SELECT id, name FROM ENUM_HCCL_DATA_TYPE")
    links = _names(query, "SELECT id, name FROM ENUM_HCCL_LINK_TYPE")
    tasks = defaultdict(list)
    for operation, start, end, plane, name, source, target, size, link in query(
        "SELECT opId, startNs, endNs, planeId, c.taskType, srcRank, dstRank, size, linkType "
        "FROM COMMUNICATION_TASK_INFO c JOIN TASK USING (globalTaskId) "
        "WHERE startNs NOT NULL AND endNs NOT NULL ORDER BY planeId, startNs"
    ):
        start, end = _whole(start), _whole(end)
        source, target, size = (_whole(n or 0) for n in (source, target, size))  # a wait has none
        tasks[operation].append(
            SubTask(start, end, plane, strings[name], source, target, size, links[link])
        )
    found = []
    for number, name, start, end, count, dtype, connection in query(
        "SELECT opId, opName, startNs, endNs, count, dataType, connectionId FROM COMMUNICATION_OP"
    ):
        start, end, count = map(_whole, (start, end, count or 0))
        found.append((collective_named(strings[name], start, end, count, types[dtype]), connection))
        add_sub_tasks(found[-1][0], tasks.pop(number, ()))
    return found


def _read_kernels(
    capture: Capture,
    query: Query,
    strings: dict[int, str],
    launches: dict[int, tuple[int, int]],
    collectives: list[tuple[Collective, int]],
) -> None:
    counted = defaultdict(float, (((task, strings[name]), value) for task, name, value in query(
        "SELECT globalTaskId, name, p.value FROM TASK_PMU_INFO p JOIN STRING_IDS s ON s.id = name "
        "WHERE s.value IN ('aic_cube_fops', 'aiv_vector_fops') AND p.value NOT NULL"
    )))  # fmt: skip
    rows, device, none, lane_of = [], 0, (UNKNOWN, UNKNOWN), numbering(capture)
    extras = _optional(query, "COMPUTE_TASK_INFO", "inputShapes", "inputDataTypes", "outputShapes")
    for task, start, end, device, stream, connection, name, kind, unit, *shapes in query(
        "SELECT globalTaskId, startNs, endNs, deviceId, streamId, connectionId, name, opType, "
        f"c.taskType, {extras} FROM TASK JOIN COMPUTE_TASK_INFO c USING (globalTaskId)"
    ):
        lane = lane_of("Ascend Hardware", f"Stream {stream}")
        first = kernel_row(capture, start, end, strings[name], strings[kind], strings[unit], lane)
        flops = counted[task, "aic_cube_fops"], counted[task, "aiv_vector_fops"]
        inputs = capture.numbered(kernel_inputs(*(strings[each] for each in shapes)))
        rows.append((*first, device, UNKNOWN, *launches.get(connection, none), *flops, inputs, 0))
    devices = dict(query("SELECT connectionId, deviceId FROM TASK WHERE deviceId NOT NULL"))
    for each, connection in collectives:
        lane = lane_of("HCCL", f"Group {each.group}")
        first = kernel_row(capture, each.start, each.end, each.name, each.type, "HCCL", lane)
        own = devices.get(connection, device)
        rows.append((*first, own, UNKNOWN, *launches.get(connection, none), 0.0, 0.0, 0, 0))
    capture.kernels = np.array(rows, KERNEL)


def read_analysis(capture: Capture, paths: list[Path], with_communication: bool) -> None:
    with _opened(paths[0], capture) as query:
        names = "computing", "exposed", "communication", "free", "preparing"
        if not capture.given_steps:
            rows = query(
                f"SELECT {_device_column(query, 'StepTraceTime')}, step, computing, "
                "communication_not_overlapped, communication, free, preparing FROM StepTraceTime"
            )
            steps = [
                (int(device), step_number(step), dict(zip(names, map(_real, times), strict=True)))
                for device, step, *times in rows
            ]
            adopt_steps(capture, steps, paths[0])
        if with_communication:
            _read_communication(capture, query)


def _read_communication(capture: Capture, query: Query) -> None:
    found = {}
    for step, name, group, start, elapse, *waits in query(
        "SELECT step, hccl_op_name, group_name, start_timestamp, elapse_time, transit_time, "
        "wait_time, synchronization_time FROM CommAnalyzerTime WHERE hccl_op_name NOT LIKE 'Total%'"
    ):
        start = round(float(start) * 1000)
        collective = found[step, name, group] = collective_named(
            f"{name}@{group}", start, start + round(elapse * 1e6)
        )
        collective.step = step_number(step)
        collective.waits = float(waits[0]), float(waits[1]), float(waits[2])
    for *key, transport, megabytes, milliseconds, size, count, time in query(
        "SELECT step, hccl_op_name, group_name, transport_type, transit_size, transit_time, "
        "package_size, count, total_duration FROM CommAnalyzerBandwidth"
    ):
        if (owner := found.get((key[0], key[1], key[2]))) and megabytes:
            total = owner.transports.setdefault(
                str(transport), Transport(float(megabytes), float(milliseconds))
            )
            if count:
                total.sizes[float(size)] = int(count), float(time)
    adopt_collectives(capture, list(found.values()))
    rows = query(
        "SELECT step, hccl_op_name, group_name, src_rank, dst_rank, transport_type, transit_size, "
        "transit_time, op_name FROM CommAnalyzerMatrix"
    )
    matrix = []
    for step, name, group, a, b, kind, size, time, operation in rows:
        ends, link = (int(a), int(b)), Link(str(kind), float(size), float(time))
        name, group, operation = (str(text or "") for text in (name, group, operation))
        matrix.append(MatrixRow(step_number(step), name, "", group, *ends, link, operation))
    adopt_matrix(capture, matrix)
