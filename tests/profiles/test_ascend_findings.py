"""Each of Ascend's findings on a made-up capture, and its absence on a healthy one."""

import csv
import json

import pytest

from support.captures import EPOCH_US, profile

HEADER = "Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,"
HEADER += "Input Data Types,Output Shapes,aicore_time(us),aic_total_cycles"
COLLECTIVE = "hcom_allReduce__123_0_1"


def product(length=400, inner=4096, dtype="DT_BF16"):
    shapes = f'"4096,{inner};4096,{inner}"', f"{dtype};{dtype}", '"4096,4096"'
    return "aclnnMm", "MatMulV3", "AI_CORE", length, *shapes, length, length * 1800 * 24


def capture(folder, *extra, events=(), transports=None):
    (output := folder / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    rows, now = [HEADER.split(",")], EPOCH_US
    for name, kind, unit, length, *rest in [*extra, *[product()] * 10]:
        rows.append([1, name, kind, unit, f"{now}.000", length, *rest, *["N/A"] * (5 - len(rest))])
        now += length + 1
    with (output / "kernel_details.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    if events:
        (output / "trace_view.json").write_text(json.dumps(events))
    if transports:
        times = {"Start Timestamp(us)": EPOCH_US, "Elapse Time(ms)": extra[0][3] / 1000}
        times |= {"Transit Time(ms)": extra[0][3] / 1000, "Wait Time(ms)": 0}
        times["Synchronization Time(ms)"] = 0
        told = {"Communication Time Info": times, "Communication Bandwidth Info": transports}
        steps = {"step1": {"collective": {f"{COLLECTIVE}@77123": told}}}
        (output / "communication.json").write_text(json.dumps(steps))
    return profile(folder)


def first(data):
    found = data["findings"][0]
    return found["kind"], pytest.approx(found["time_us"], rel=0.1), found["where"]


def frequency(*points):
    counter = {"ph": "C", "name": "AI Core Freq", "pid": 5, "tid": 0}
    return [counter | {"ts": EPOCH_US + at, "args": {"MHz": value}} for at, value in points]


def sending(name, packets, megabytes, milliseconds):
    sizes = {str(megabytes / packets): [packets, milliseconds]}
    sent = {"Transit Size(MB)": megabytes, "Transit Time(ms)": milliseconds}
    transports = {name: sent | {"Size Distribution": sizes}}
    return [(COLLECTIVE, "hcom_allReduce_", "HCCL", round(1000 * milliseconds))], transports


def test_a_healthy_capture_has_no_finding_and_shows_its_peak(tmp_path):
    data = capture(tmp_path, events=frequency((-5, 1800), (2000, 1790)))
    assert data["findings"] == []
    (row,) = data["roofline"]["operators"]
    assert row["flop"] == 10 * 2 * 4096**3
    assert data["roofline"]["peak"]["float16"] == pytest.approx(353.9, abs=0.1)
    assert row["share_of_peak"] == pytest.approx(0.971, abs=0.001)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (("aclnnSort", "Sort", "AI_CPU", 9000, '"4096"', "INT64"), ("ai cpu", 9000, "Sort")),
        (("trans_1", "TransData", "AI_VECTOR_CORE", 900), ("layout conversion", 900, "TransData")),
        (product(1600, dtype="FLOAT"), ("fp32 matmul", 1200, "MatMulV3")),
        (product(2000, inner=4090), ("unaligned shapes", 1400, "MatMulV3")),
    ],
)
def test_a_slow_kernel(kernel, expected, tmp_path):
    assert expected == first(capture(tmp_path, kernel))


def test_throttling(tmp_path):
    data = capture(tmp_path, events=frequency((-5, 1800), (2005, 900)))
    assert first(data) == ("throttling", 1000, "NPU 0")


@pytest.mark.parametrize(
    ("sent", "kind", "time"),
    [
        (("RDMA", 100, 2, 5), "small packets", 4900),
        (("RDMA", 2, 100, 4305), "retransmission", 4_300_000),
        (("RDMA", 2, 100, 5), "communication", 5000),
        (("RDMA", 2, 100_000, 5000), "communication", 5_000_000),
    ],
)
def test_slow_transfers(sent, kind, time, tmp_path):
    kernels, transports = sending(*sent)
    assert first(capture(tmp_path, *kernels, transports=transports))[:2] == (kind, time)


@pytest.mark.parametrize(("length", "kinds"), [(5000, ["dynamic shapes"]), (50, [])])
def test_operators_that_are_compiled_for_each_shape(length, kinds, tmp_path):
    host, start = {"ph": "X", "pid": 1, "tid": 1}, EPOCH_US - length - 40
    flow = {"cat": "async_npu", "name": "torch_to_npu", "id": 1}
    events = [
        {"ph": "M", "name": "process_name", "pid": 2, "args": {"name": "CANN"}},
        host | {"cat": "cpu_op", "name": "ProfilerStep#1", "ts": start, "dur": length + 4060},
        host | {"cat": "cpu_op", "name": "aten::conv2d", "ts": start + 5, "dur": 10},
        {"ph": "X", "pid": 2, "tid": 2, "name": "AscendCL@opCompile", "ts": start + 20}
        | {"dur": length},
        host | flow | {"ph": "s", "ts": start + 6},
        flow | {"ph": "f", "pid": 3, "tid": 3, "ts": EPOCH_US},
    ]
    found = capture(tmp_path, events=events)["findings"]
    assert [(each["kind"], each["time_us"]) for each in found] == [(k, length) for k in kinds]


def test_the_timeline_of_older_mindspore(tmp_path):
    def event(name, start, pid=3, tid=5):
        return {"name": name, "ph": "X", "pid": pid, "tid": tid, "ts": start, "dur": 80.0}

    events = [event(f"Default/Conv2D-op{n}", 1000 + 100 * n) for n in range(3)]
    events += [event("Default/Conv2D-op0", 1000, tid=100001), event("Sort-op7", 1300, 9000)]
    events += [event("AllReduce-op9", 1400, 10000), event("Cast-op8", 1500, 11000)]
    (path := tmp_path / "ascend_timeline_display_3.json").write_text(json.dumps(events))
    data = profile(path)
    assert [rank["device"] for rank in data["ranks"]] == [3]
    assert (data["step"]["computing_us"], data["step"]["exposed_communication_us"]) == (320, 80)
    assert {each["kind"] for each in data["findings"]} == {"ai cpu", "communication"}
