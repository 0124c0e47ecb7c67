"""No device of a process is lost, and nothing that a capture leaves empty is read as 0."""

import json
import sqlite3
from contextlib import closing

import pytest

from support.captures import command, profile, span

GIB = 1 << 30
STEPS = "Device_id,Step,Computing,Communication(Not Overlapped),Communication,Free,Preparing"
KERNELS = "Device_id,Step Id,Name,Accelerator Core,Start Time(us),Duration(us),aic_cube_fops"
USAGE = "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB),Device Type"
BLOCKS = "Name,Size(KB),Allocation Time(us),Release Time(us),Device Type"


def table(folder, name, *lines):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.csv").write_text("\n".join(lines) + "\n")
    return folder


def step_table(folder, rows):
    cells = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
    return table(folder, "step_trace_time", STEPS, *cells)


def step_database(folder, rows):
    folder.mkdir(exist_ok=True)
    columns = "deviceId, step, computing, communication_not_overlapped, communication, free"
    with closing(sqlite3.connect(folder / "analysis.db")) as database, database:
        database.execute(f"CREATE TABLE StepTraceTime ({columns}, preparing)")
        database.executemany("INSERT INTO StepTraceTime VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
    return folder


def spans_by_device(data):
    return {rank["device"]: rank["total"]["span_us"] for rank in data["ranks"]}


@pytest.mark.parametrize("write", [step_table, step_database])
@pytest.mark.parametrize("step", [None, 5])
def test_the_vendors_summary_keeps_every_device(write, step, tmp_path):
    rows = [(device, step, 900, 0, 0, 100 + 1000 * device, 0) for device in range(4)]
    data = profile(write(tmp_path, rows))
    assert (spans_by_device(data), data["warnings"]) == ({0: 1000, 1: 2000, 2: 3000, 3: 4000}, [])


def test_a_device_without_kernels_keeps_its_summary(tmp_path):
    table(tmp_path, "kernel_details", KERNELS, "0,5,Add,AI_CORE,10,700,1")
    step_table(tmp_path, [(0, 5, 700, 0, 0, 0, 0), (1, 5, 900, 0, 0, 8100, 0)])
    assert spans_by_device(profile(tmp_path)) == {0: 700, 1: 9000}


@pytest.mark.parametrize("labels", [("NPU 0", "NPU 1"), ("NPU", "NPU")])
def test_the_devices_of_an_ascend_trace_stay_apart(labels, tmp_path):
    events = []
    for device, label in enumerate(labels):
        place = {"pid": (77 << 10) + device, "tid": 1}
        task = {"name": "Add", "ts": 10, "dur": 100 + device, "args": {"Task Type": "AI_CORE"}}
        events += [
            place | {"ph": "M", "name": "process_name", "args": {"name": "Ascend Hardware"}},
            place | {"ph": "M", "name": "process_labels", "args": {"labels": label}},
            place | {"ph": "X"} | task,
        ]
    (tmp_path / "trace_view.json").write_text(json.dumps(events))
    assert spans_by_device(profile(tmp_path)) == {0: 100, 1: 101}


@pytest.mark.parametrize("write", [step_table, step_database])
@pytest.mark.parametrize("cell", [None, "n/a"])
@pytest.mark.parametrize("column", range(1, 7))
def test_a_missing_step_time_gives_no_pass(write, cell, column, tmp_path):
    rows = [[0, step, 900, 50, 50, 50, 10] for step in (1, 2)]
    baseline = write(tmp_path / "before", rows)
    rows[0][column] = cell
    data = profile(write(tmp_path / "now", rows), "--against", baseline, "--threshold", 5, code=3)
    assert f"has no {STEPS.split(',')[column]}" in data["warnings"][0]
    assert data["step"]["computing_us"] == 900


def test_a_summary_without_a_whole_row_is_refused(tmp_path):
    code, text = command(step_table(tmp_path, [(0, 1, "N/A", 0, 0, 100, 0)]))
    assert code == 2
    assert "step 1 of step_trace_time.csv has no Computing" in text


def test_empty_cells_among_kernels(tmp_path):
    rows = "3,1,a,AI_CORE,10,100,5", ",N/A,b,AI_CORE,110,100,", "3,1,c,AI_CORE,210,100,5"
    data = profile(table(tmp_path, "kernel_details", KERNELS, *rows))
    assert (spans_by_device(data), data["step"]["computing_us"]) == ({3: 300}, 300)
    assert "no FLOP count for 1 of its kernels" in data["warnings"][0]


def test_empty_cells_among_memory_records(tmp_path):
    table(tmp_path, "operator_memory", BLOCKS, "a,2048,5,,NPU:0", "b,N/A,6,,NPU:0")
    table(tmp_path, "memory_record", USAGE, "PTA,5,,,NPU:0")
    _, text = command(tmp_path)
    assert "Memory peaks at 2.0 MiB or more" in text
    assert "no size for 1 of its blocks" in text


def test_the_fullest_npu_is_shown_with_its_own_blocks(tmp_path):
    table(tmp_path, "operator_memory", BLOCKS, "large,4096,5,,NPU:0", "small,1024,5,,NPU:1")
    table(tmp_path, "memory_record", USAGE, "PTA,5,4,8,NPU:0", "PTA,6,1,8,NPU:1")
    memory = profile(tmp_path)["ranks"][0]["memory"]
    assert memory["component"] == "PTA NPU:0"
    assert [holder["name"] for holder in memory["alive_at_peak"]] == ["large"]


def peak_of(folder, *records):
    events = [
        {"ph": "i", "name": "[memory]", "pid": 99, "tid": 1, "ts": time, "args": record}
        for time, record in enumerate(records, 1)
    ]
    (folder / "t.json").write_text(
        json.dumps({"traceEvents": [span("kernel", "a", 0, 9), *events]})
    )
    memory = profile(folder)["ranks"][0]["memory"]
    peak = memory["peaks"][memory["component"]]
    return memory["component"], peak["allocated_bytes"], peak["is_lower_bound"]


@pytest.mark.parametrize("totals", [{}, {"Total Allocated": 0}, {"Total Allocated": None}])
def test_a_peak_without_totals_is_a_lower_bound(totals, tmp_path):
    records = ({"Bytes": size, "Device Id": 0} | totals for size in (GIB, GIB, -GIB))
    assert peak_of(tmp_path, *records) == ("GPU 0", 2 * GIB, True)


def test_the_fullest_gpu_is_shown(tmp_path):
    records = (
        {"Addr": 1, "Bytes": 8, "Device Id": device, "Total Allocated": total}
        for device, total in enumerate((GIB, 3 * GIB, GIB))
    )
    assert peak_of(tmp_path, *records) == ("GPU 1", 3 * GIB, False)
