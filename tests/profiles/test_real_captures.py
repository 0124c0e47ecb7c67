"""Figures of real captures, against the vendor's own and against decimal arithmetic."""

import csv
import json
import re
import shutil
from collections import Counter

import pytest

from support.captures import SAMPLES, needs_samples, profile
from trainprobe.cli.main import main

pytestmark = needs_samples
ASCEND, KINETO = SAMPLES / "ascend", SAMPLES / "kineto"
OUTPUT = "ASCEND_PROFILER_OUTPUT"
DERIVED = ("step_trace_time.csv", "communication*.json", "analysis.db", "*_statistic.csv")
PARTS = ("computing_us", "communication_us", "exposed_communication_us", "free_us", "span_us")


def expected(pattern):
    """The numbers of each row of the samples' tables that begins so."""
    for line in (SAMPLES / "README.md").read_text().splitlines():
        cells = [cell.strip(" `") for cell in line.split("|")[1:-1]]
        if cells and re.fullmatch(pattern, cells[0]) and re.match(r"\d", cells[2]):
            yield cells


def without(folder, target, *names):
    return shutil.copytree(folder, target / "copy", ignore=shutil.ignore_patterns(*names))


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        *((n, r) for n in ("text-level0", "text-level1") for r in ((), DERIVED)),
        *((n, r) for n in ("db-level0", "db-level1", "qwen3") for r in ((), DERIVED)),
        *((n, (*DERIVED, "kernel_details.csv")) for n in ("text-level0", "text-level1")),
        *((n, (*DERIVED, "trace_view*")) for n in ("text-level0", "text-level1")),
    ],
)
def test_ascend_step_times(name, removed, tmp_path):
    (folder,) = (path for path in ASCEND.glob(f"torch-{name}*") if "cluster" not in path.name)
    ranks = {each["rank"]: each for each in profile(without(folder, tmp_path, *removed))["ranks"]}
    rows = [row for row in expected(rf"{name}, \d") if not (removed and row[0] in UNSEEN)]
    assert len(rows) == len(ranks) >= 2
    for label, *times, preparing in rows:
        (step,) = ranks[int(label[-1])]["steps"]
        assert [step[key] for key in PARTS] == pytest.approx(list(map(float, times)), abs=0.3)
        if not removed or (name != "qwen3" and "trace_view*" not in removed):
            assert step["preparing_us"] == pytest.approx(float(preparing), abs=0.3)


UNSEEN = ("qwen3, 1", "qwen3, 3")  # they have only derived files


@pytest.mark.parametrize("removed", [(), ("msprof_*",)])
def test_iterations_of_2023(removed, tmp_path):
    ranks = profile(without(ASCEND / "msprof-2023-mindspore", tmp_path, *removed))["ranks"]
    rows = list(expected(r"msprof_\d_\d_\d"))
    assert len(rows) == 6
    for label, *times in rows:
        step = ranks[int(label[7])]["steps"][int(label[-1]) - 1]
        found = [step[key] for key in ("computing_us", "communication_us", "free_us")]
        assert found == pytest.approx(list(map(float, times)), abs=0.3)


def test_kineto_totals():
    rows = [row for row in expected(r"[a-z][\w-]+(`, rank \d)?") if row[2].count(",") == 4]
    assert len(rows) == 12
    for label, _, times, _ in rows:
        name, _, rank = label.partition("`, rank ")
        total = profile(KINETO / name)["ranks"][int(rank or 0)]["total"]
        wanted = list(map(float, times.split(",")))
        assert [total[key] for key in PARTS] == pytest.approx(wanted, abs=0.1), label


def test_steps_add_up_to_the_capture_though_the_host_runs_ahead():
    data = profile(KINETO / "diff-test")
    (rank,) = data["ranks"]
    length = data["step"]["time_us"] * len(rank["steps"])
    queued = 39_242  # from the first kernel to the last that was launched before the capture
    assert length == pytest.approx(rank["total"]["span_us"] - queued, rel=0.002)


def test_kernels_that_were_launched_before_the_capture_are_of_no_step():
    assert profile(KINETO / "mi300-qwen")["step"]["computing_us"] == pytest.approx(29743, abs=1)


def test_a_capture_without_a_device():
    data = profile(KINETO / "cpu-only")
    assert (data["status"], data["ranks"][0]["rank"]) == ("host only", 34)


@pytest.mark.parametrize("removed", [(), DERIVED])
def test_collective_totals(removed, tmp_path):
    data = profile(without(ASCEND / "torch-text-level1", tmp_path, *removed))
    total = data["ranks"][0]["communication"]["collective"]
    assert (total["operations"], total["wait_ratio"]) == (4, 0.6173)
    assert total["elapse_ms"] == pytest.approx(105.9919, abs=1e-4)
    wanted = {"megabytes": 427.5961, "transit_ms": 27.3157, "gb_per_s": 15.6539}
    assert total["transports"]["HCCS"] == pytest.approx(wanted, abs=1e-4)
    assert (data["slow_rank"], data["slow_links"]) == (None, [])


def test_waiting_is_told_from_transferring():
    data = profile(ASCEND / "torch-db-level1")
    found = [r["across_ranks"][k] for r in data["ranks"] for k in ("transferring_us", "waiting_us")]
    assert found == pytest.approx([98585.109, 3522.991, 98585.109, 5.081], abs=0.01)
    assert (data["slow_rank"], data["slow_links"]) == (None, [])


def test_a_pipeline():
    data = profile(ASCEND / "torch-qwen3-4rank")
    elapse = [rank["communication"]["p2p"]["elapse_ms"] for rank in data["ranks"]]
    assert elapse == pytest.approx([313.8778, 322.9806, 72.6637, 74.9867], abs=1e-3)
    bubbles = [rank["steps"][0]["bubble_us"] / 1000 for rank in data["ranks"]]
    assert bubbles == pytest.approx(elapse, rel=0.01)
    assert [rank["pipeline_stage"] for rank in data["ranks"]] == [0, 0, 1, 1]
    pairs = {(k["source"], k["target"]) for k in data["links"] if k["type"] == "batchsendrecv"}
    assert {pair for pair in pairs if pair[0] != pair[1]} == {(0, 2), (2, 0), (1, 3), (3, 1)}
    assert (len(data["groups"]), data["slow_rank"], data["slow_links"]) == (12, None, [])


@pytest.mark.parametrize(
    ("folder", "allocated", "reserved", "blocks", "kept"),
    [
        ("torch-text-level1/rank0_ascend_pt", 1187.981, 1452, 184, 24),
        ("torch-qwen3-4rank/rank_0_ascend_pt", 10282.749, 10372, 3103, 1),
        ("torch-qwen3-4rank/rank_2_ascend_pt", 10818.063, 10868, 3226, 5),
    ],
)
def test_memory_and_kernel_types(folder, allocated, reserved, blocks, kept):
    data = profile(ASCEND / folder)
    memory = data["ranks"][0]["memory"]
    peaks = [memory["peaks"]["PTA"][key] / 2**20 for key in ("allocated_bytes", "reserved_bytes")]
    assert peaks == pytest.approx([allocated, reserved], abs=1e-3)
    assert (memory["blocks"], memory["never_released_blocks"]) == (blocks, kept)
    counts, times = Counter(), Counter()
    with (ASCEND / folder / OUTPUT / "op_statistic.csv").open() as file:
        for row in csv.DictReader(file):
            counts[row["OP Type"]] += int(row["Count"])
            times[row["OP Type"]] += float(row["Total Time(us)"])
    types = data["kernels"]["by_type"]
    assert {each["name"]: each["count"] for each in types} == counts
    assert {each["name"]: each["total_us"] for each in types} == pytest.approx(times, abs=0.02)


def test_flops(tmp_path):
    flops = profile(ASCEND / "arithmetic-fops", "--out", tmp_path)["flops"]
    summary = json.loads((tmp_path / "flops_summary.json").read_text())
    assert (flops["cube_flop"], flops["vector_flop"]) == (4_511_556_935_680, 27_550_920_896)
    rates = (
        flops["cube_gflops"],
        flops["vector_gflops"],
        summary["cube_FLOPS"],
        summary["vec_FLOPS"],
    )
    assert rates == pytest.approx([11369.649, 69.432] * 2, abs=1e-3)
    assert len((tmp_path / "flops.csv").read_text().splitlines()) == 1 + 591


def leaves(tree, path=()):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key.partition("@")[0]))
        elif key != "Start Timestamp(us)" and "Size Distribution" not in path:
            yield (*path, key), value


@pytest.mark.parametrize("name", ["communication.json", "communication_matrix.json"])
def test_the_vendors_files_follow_from_the_trace_alone(name, tmp_path):
    folder = ASCEND / "torch-text-level1" / "rank0_ascend_pt"
    profile(without(folder, tmp_path, *DERIVED), "--out", tmp_path / "out")
    theirs, ours = (
        dict(leaves(json.loads((place / name).read_text())))
        for place in (folder / OUTPUT, tmp_path / "out")
    )
    # The vendor leaves the bandwidth of totals out.
    wanted = {k: v for k, v in theirs.items() if v and not ("Total Op Info" in k and "GB" in k[-1])}
    assert len(wanted) > 50
    for key, value in wanted.items():
        near = value if isinstance(value, str) else pytest.approx(value, rel=1e-3, abs=1e-4)
        assert ours.get(key) == near, key


def test_an_npu_against_a_gpu_is_compared_by_operator():
    against = profile(ASCEND / "torch-text-level1", "--against", KINETO / "a100-nccl-args")
    changes = {each["name"]: each for each in against["against"]["kernels"]}
    both = changes["aten::convolution_backward"]
    assert both["us"] > 0 < both["baseline_us"]


def test_the_input_is_left_alone(tmp_path):
    folder = without(ASCEND / "torch-db-level1", tmp_path)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    profile(folder, "--out", tmp_path / "out")
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


@pytest.mark.parametrize("export", ["text", "db"])
def test_the_merged_trace_has_flows_between_host_threads(export, tmp_path):
    profile(ASCEND / f"torch-{export}-level1" / "rank0_ascend_pt", "--out", tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    flows = [event["cat"] for event in events if event["ph"] == "s"]
    assert (flows.count("async_task_queue"), flows.count("fwdbwd")) == (159, 27)


def test_a_slow_loader_leads_and_explains_the_comparison():
    slow, fixed = KINETO / "resnet-loader-slow", KINETO / "resnet-loader-fixed"
    data = profile(slow, "--against", fixed)
    assert data["findings"][0]["kind"] == data["against"]["cause"]["name"] == "data loader"
    # The device works off the step before during a seventh of it.
    assert 0.8 < data["findings"][0]["time_us"] / (415791 / 6) < 0.9
    assert "for 69.3 ms a step" in data["findings"][0]["detail"]
    assert "data loader" not in [each["kind"] for each in profile(fixed)["findings"]]


def test_the_report_says_how_little_of_the_peak_it_can_name(capsys):
    main(["profile", str(KINETO / "resnet-loader-slow")])
    assert "The blocks alive then are 127" in capsys.readouterr().out


def test_nvidia_pairs_with_amd_by_module():
    modules = profile(KINETO / "mi300-vit", "--against", KINETO / "h100-vit")["against"]["modules"]
    assert len(modules) > 100
    assert all(each["us"] and each["baseline_us"] for each in modules)
    assert sum(each["baseline_us"] for each in modules) == pytest.approx(1220.9, rel=0.01)
    assert sum(each["us"] for each in modules) == pytest.approx(1716.3, rel=0.01)
