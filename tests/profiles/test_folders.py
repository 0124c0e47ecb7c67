"""Captures as users lay them out, and the rank that each is taken for."""

import json

import pytest

from support.captures import command, gpu_job, kernel_rows, profile, span
from trainprobe.api.profiling import profile_job
from trainprobe.workers.executor import Executor


def slow_on_rank_2(rank, step):
    return 900 if rank == 2 else 600


def moved(job, pattern, cycles=1, keeps_rank=False):
    """Its traces get names after `pattern`, and the steps of each are cut into `cycles` files."""
    for path in list(job.iterdir()):
        trace = json.loads(path.read_text())
        path.unlink()
        rank, events = trace["distributedInfo"]["rank"], trace["traceEvents"]
        for cycle in range(cycles):
            own = events[cycle * len(events) // cycles : (cycle + 1) * len(events) // cycles]
            target = job / pattern.format(rank=rank + 8, cycle=cycle)
            target.parent.mkdir(exist_ok=True)
            target.write_text(json.dumps((trace if keeps_rank else {}) | {"traceEvents": own}))
    return job


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(",".join, rows)))


@pytest.mark.parametrize("keeps_rank", [True, False])
def test_the_cycles_of_a_schedule_are_one_rank(keeps_rank, tmp_path):
    job = gpu_job(tmp_path / "job", steps=6, compute=lambda r, s: 900 if r == 2 and s > 1 else 600)
    whole = profile(job)
    data = profile(moved(job, "host_{rank}.171234567{cycle}.pt.trace.json", 3, keeps_rank))
    assert (data["slow_rank"], data["warnings"], data["step"]) == (2, [], whole["step"])
    for rank, expected in zip(data["ranks"], whole["ranks"], strict=True):
        assert (rank["steps"], rank["across_ranks"]) == (
            expected["steps"],
            expected["across_ranks"],
        )
        assert rank["communication"]["collective"]["operations"] == 6


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("trace_rank{rank}.json", "Rank 10 is slow"),
        ("rank_{rank}/trace.json", "Rank 10 is slow"),
        ("t{rank}.json", "t10.json) is slow"),
    ],
)
def test_ranks_come_from_names(pattern, words, tmp_path):
    assert words in command(moved(gpu_job(tmp_path / "job", compute=slow_on_rank_2), pattern))[1]


def test_a_capture_without_a_rank_leaves_the_named_ones_theirs(tmp_path):
    for name in "ab":
        write_table(tmp_path / name / "kernel_details.csv", kernel_rows())
    (tmp_path / "b" / "profiler_info_0.json").write_text("{}")
    data = profile(tmp_path)
    found = [(rank["rank"], rank["path"][-1], rank["is_rank_named"]) for rank in data["ranks"]]
    assert (found, data["warnings"]) == ([(0, "b", True), (1, "a", False)], [])


@pytest.mark.parametrize(("devices", "ranks"), [((4, 5), [4, 5]), ((0, 0), [0, 1])])
def test_devices_stand_for_ranks_only_if_they_differ(devices, ranks, tmp_path):
    for node, device in enumerate(devices):
        folder = tmp_path / f"PROF_000001_2025_{node}"
        write_table(folder / "mindstudio_profiler_output" / "op_summary_1.csv", kernel_rows())
        (folder / f"device_{device}").mkdir()
    data = profile(tmp_path)
    assert ([rank["rank"] for rank in data["ranks"]], data["warnings"]) == (ranks, [])


def test_files_of_several_ranks_in_one_folder_stay_apart(tmp_path):
    for rank in 3, 5:
        write_table(tmp_path / f"kernel_details_{rank}.csv", kernel_rows())
    assert [rank["rank"] for rank in profile(tmp_path)["ranks"]] == [3, 5]


def test_only_the_slices_of_the_latest_export_count(tmp_path):
    header, *rows = kernel_rows()
    for hour, count in (16, 3), (17, 2):
        for number in range(count):
            name = f"op_summary_slice_{number}_20250109{hour}000{number}.csv"
            write_table(tmp_path / name, [header, *rows[number::count]])
    data = profile(tmp_path)
    assert (data["kernels"]["by_type"][0]["count"], data["warnings"]) == (11, [])
    for path in tmp_path.glob("*slice_0*"):
        path.unlink()
    assert "is missing" in profile(tmp_path)["warnings"][0]


@pytest.mark.parametrize("content", ["", '{"schemaVersion": 1, "devi', '{"traceEvents": []}'])
@pytest.mark.parametrize("pattern", ["{rank}.pt.trace.json", "t{rank}.json"])
def test_a_rank_that_was_not_read_never_passes(pattern, content, tmp_path):
    job = moved(gpu_job(tmp_path / "job"), pattern)
    (job / pattern.format(rank=9)).write_text(content)
    code, text = command(job, "--against", gpu_job(tmp_path / "before"), "--threshold", 5)
    assert (code, text.split()[0]) == (3, "INCONCLUSIVE")


def test_a_folder_that_was_not_exported_is_named(tmp_path):
    (raw := tmp_path / "host_1_20250109154801_ascend_pt" / "FRAMEWORK").mkdir(parents=True)
    code, text = command(raw.parent)
    assert (code, "has not been exported" in text) == (2, True)
    write_table(tmp_path / "other" / "kernel_details.csv", kernel_rows())
    assert raw.parent.name in profile(tmp_path)["warnings"][0]


def test_written_files_hide_no_capture(tmp_path):
    job = gpu_job(tmp_path / "job")
    expected = profile(job, "--out", tmp_path / "out")
    for name in "trace.json", "step_trace_time.csv":
        (tmp_path / "out" / name).rename(job / name)
    assert profile(job) == expected
    assert command(job / "trace.json")[0] == command(job / "step_trace_time.csv")[0] == 2


def test_the_vendors_files_are_not_written_over(tmp_path):
    trace = {"traceEvents": [span("kernel", "gemm", 0, 1)]}
    (tmp_path / "rank0").mkdir()
    for path in tmp_path / "trace_view.json", tmp_path / "rank0" / "t.json":
        path.write_text(json.dumps(trace))
    for name in "trace_view.json", "rank0":
        assert "would write into" in command(tmp_path / name, "--out", tmp_path)[1]


def test_chosen_ranks_share_the_size_of_the_trace(tmp_path):
    job = moved(gpu_job(tmp_path / "job", steps=40), "rank{rank}.json")
    profile(job, "--out", tmp_path / "out", "--trace-ranks", "8-10", "--trace-size", "40kB")
    assert 20_000 < (tmp_path / "out" / "trace.json").stat().st_size <= 40_000


def test_progress_ends_though_the_last_capture_is_unreadable(tmp_path):
    job, told = gpu_job(tmp_path / "job", ranks=2), []
    max(job.iterdir()).write_text("not a trace")
    profile_job(job, Executor(1), progress=lambda *counts: told.append(counts))
    assert told == [(1, 2), (2, 2)]


def test_memory_timelines_are_made_only_for_a_page(tmp_path, monkeypatch):
    job, made = gpu_job(tmp_path / "job", ranks=1), []
    monkeypatch.setattr(
        "trainprobe.analysis.profile.summary.timelines", lambda _: made.append(1) or {}
    )
    profile(job, "--against", job, "-o", tmp_path / "out")
    assert not made
    profile(job, "--against", job, "--html", tmp_path / "page.html")
    assert len(made) == 1
