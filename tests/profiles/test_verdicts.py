import json
from pathlib import Path

import polars
import pytest

from support.captures import (
    SAMPLES,
    all_to_all_trace,
    command,
    gpu_job,
    needs_samples,
    profile,
    span,
)
from support.processes import torchrun, warm

pytestmark = warm


@pytest.mark.heavy(but={"slowed": [1]})
@pytest.mark.parametrize("slowed", [1, -1])
def test_a_slowed_rank_of_a_real_job_is_named(slowed, tmp_path):
    torchrun(2, tmp_path, Path(__file__).parent / "slowed_job.py", tmp_path / "traces", slowed)
    data = profile(tmp_path / "traces")
    assert data["slow_rank"] == (1 if slowed == 1 else None)
    assert [len(rank["steps"]) for rank in data["ranks"]] == [6, 6]
    assert "aten::addmm" in {each["name"] for each in data["kernels"]["by_host_operator"]}
    assert data["ranks"][0]["memory"]["component"] == "CPU"


def test_a_healthy_job_is_bound_by_compute(tmp_path):
    data = profile(gpu_job(tmp_path / "job"))
    assert (data["status"], data["slow_rank"], data["warnings"]) == ("compute-bound", None, [])
    assert [rank["rank"] for rank in data["ranks"]] == [0, 1, 2, 3]
    step = data["ranks"][2]["steps"][1]
    assert (step["step"], step["computing_us"], step["exposed_communication_us"]) == (1, 600, 110)
    launchers = [data["kernels"][key][0]["name"] for key in ("by_operator", "by_scope")]
    assert launchers == ["aten::mm", "forward"]


def test_a_slow_loader_shows_though_it_lies_between_the_steps(tmp_path):
    data = profile(gpu_job(tmp_path / "job", loading=lambda rank: 5000))
    assert (data["status"], data["step"]["idle_us"]) == ("host-bound", 5010)
    assert data["ranks"][0]["longest_gaps"][0]["cause"] == "host"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"compute": lambda rank, step: 900 if rank == 2 else 600}, "computing for 300 us more"),
        ({"loading": lambda rank: 300 * (rank == 2)}, "idle for 300 us more"),
    ],
)
def test_a_slow_rank_is_named_with_its_reason(fault, words, tmp_path):
    _, text = command(gpu_job(tmp_path / "job", **fault))
    assert "Rank 2 is slow: it arrives last at 4 of 4" in text
    assert words in text


@pytest.mark.parametrize(
    "compute",
    [
        lambda rank, step: 2000 if rank == step % 4 else 600,
        lambda rank, step: 9000 if (rank, step) == (1, 0) else 600,
    ],
    ids=["in turn", "once"],
)
def test_ranks_that_are_late_now_and_then_are_not_slow(compute, tmp_path):
    assert profile(gpu_job(tmp_path / "job", steps=8, compute=compute))["slow_rank"] is None


def test_a_slow_link_is_named_by_global_ranks(tmp_path):
    members = [4, 5, 6, 7]
    for local, rank in enumerate(members):
        target, time = (local + 1) % 4, 50.0 if rank == 6 else 5.0 + local / 10
        link = {"Transport Type": "HCCS", "Transit Size(MB)": 100, "Transit Time(ms)": time}
        matrix = {"step1": {"collective": {"allreduce-total@77": {f"{local}-{target}": link}}}}
        (folder := tmp_path / f"rank{rank}" / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
        (folder / "communication_matrix.json").write_text(json.dumps(matrix))
    (slow,) = json.loads(command(tmp_path, "--json")[1])["slow_links"]
    assert (slow["source"], slow["target"], slow["gb_per_s"]) == (6, 7, 2.0)
    assert slow["lost_ms"] == pytest.approx(45, abs=0.3)


def test_only_exposed_receives_are_subtracted(tmp_path):
    events = [
        span("kernel", "gemm", 0, 100),
        span("kernel", "ncclKernel_SendRecv", 50, 70, 2),
        span("kernel", "ncclKernel_ReduceScatter", 130, 10, 2),
    ]
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    (rank,) = profile(tmp_path)["ranks"]
    keys = "bubble_us", "stage_us", "overlapped_us", "exposed_without_receives_us", "free_us"
    assert [rank["total"][key] for key in keys] == [70, 70, 50, 10, 10]
    assert list(rank["communication"]["collective"]["types"]) == ["reducescatter"]


@pytest.mark.parametrize(("note", "bubble"), [("nccl:all_to_all", 0), ("nccl:coalesced", 600)])
def test_a_kernel_without_an_annotation_does_what_its_namesakes_do(tmp_path, note, bubble):
    data = profile(all_to_all_trace(tmp_path / "t.json", note))
    assert (data["step"]["bubble_us"], data["warnings"]) == (bubble, [])


def test_without_any_annotation_a_pipeline_is_in_doubt(tmp_path):
    (warning,) = profile(all_to_all_trace(tmp_path / "t.json", "forward"))["warnings"]
    assert "may be all-to-alls" in warning


@needs_samples
@pytest.mark.parametrize("name", ["diff-test", "nccl-2rank"])
def test_real_all_to_alls_are_no_pipeline(name):
    ranks = profile(SAMPLES / "kineto" / name)["ranks"]
    assert not any(rank["total"]["bubble_us"] or "p2p" in rank["communication"] for rank in ranks)


def test_the_slow_rank_is_among_those_that_are_listed(tmp_path):
    job = gpu_job(tmp_path / "job", 16, compute=lambda rank, step: 900 if rank == 13 else 600)
    assert "\n13    4 " in command(job)[1]


def test_a_threshold_fails_a_build(tmp_path):
    baseline = gpu_job(tmp_path / "before")
    slower = gpu_job(tmp_path / "now", steps=6, compute=lambda rank, step: 672)
    against = profile(slower, "--against", baseline, "--threshold", 5, code=1)["against"]
    assert against["change_percent"] == pytest.approx(10)
    assert (against["kernels"][0]["name"], against["kernels"][0]["change_us"]) == ("gemm", 72)
    assert command(slower, "--against", baseline, "--threshold", "15%")[0] == 0
    assert command(slower, "--against", baseline)[0] == 0
    cut = next(slower.iterdir())
    cut.write_bytes(cut.read_bytes()[:3000])
    code, text = command(slower, "--against", baseline, "--threshold", 15)
    assert (code, text.split()[0]) == (3, "INCONCLUSIVE")


def test_workers_give_the_same_answer(tmp_path):
    job = gpu_job(tmp_path / "job", loading=lambda rank: 300 * (rank == 2))
    assert profile(job, "--workers", 2) == profile(job, "--workers", 1)


def test_written_files(tmp_path):
    job, out = gpu_job(tmp_path / "job"), tmp_path / "out"
    profile(job, "--out", out)
    steps = polars.read_csv(out / "step_trace_time.csv")
    assert (steps.height, steps["Computing"].unique().to_list()) == (16, [600])
    kernels = polars.read_parquet(out / "rank3" / "kernels.parquet")
    assert kernels["operator", "start_ns"].row(0) == ("aten::mm", 1_010_000)
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    starts, ends = ([e["id"] for e in events if e["ph"] == phase] for phase in "sf")
    assert starts == ends and len(set(starts)) == 32 and max(starts) < 2**53
    named = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    assert {(e["pid"], e["tid"]) for e in events if e["ph"] != "M"} == named
    assert {e["pid"] for e in events if e["name"] == "process_name"} == {pid for pid, _ in named}


def test_the_trace_can_be_cut(tmp_path):
    def kernels(*options):
        profile(job, "--out", tmp_path / "out", *options)
        events = json.loads((tmp_path / "out" / "trace.json").read_text())["traceEvents"]
        return sum(event["name"] == "gemm" for event in events)

    job = gpu_job(tmp_path / "job", steps=40)
    assert kernels("--trace-steps", "2-4", "--trace-ranks", "1,3") == 6
    assert 0 < kernels("--trace-size", "16kB") < 160
    assert (tmp_path / "out" / "trace.json").stat().st_size <= 16_000


def test_nothing_is_written_into_the_input(tmp_path):
    code, text = command(gpu_job(tmp_path / "job"), "--out", tmp_path / "job" / "out")
    assert (code, "would write into the capture" in text) == (2, True)
    assert not (tmp_path / "job" / "out").exists()
