"""A step's time is all of it, also where the device has nothing to do."""

import json

import pytest

from support.captures import command, gpu_job, profile, span


def trace(path, steps, marked=True):
    """Each step is the host's time before a kernel, the kernel's, and the host's time after it."""
    events, now = [], 1000
    for number, (before, kernel, after) in enumerate(steps):
        length = before + (kernel or 0) + after
        events.append(span("cpu_op", "aten::work", now, length))
        if marked:
            events.append(span("user_annotation", f"ProfilerStep#{number}", now, length))
        if kernel != 0:  # None is one that the profiler dropped
            events.append(span("cuda_runtime", "cudaLaunchKernel", now, 1, correlation=number))
        if kernel:
            events.append(span("kernel", "gemm", now + before, kernel, 7, correlation=number))
        now += length
    path.write_text(json.dumps({"traceEvents": events}))
    return path


USUAL = 10, 1000, 90


@pytest.mark.parametrize(
    ("steps", "mean"),
    [
        ([USUAL], 1100),
        ([(10, 1000, 9990)], 11000),
        ([(9910, 1000, 90)], 11000),
        ([USUAL, USUAL, (10, 1000, 9990)], 4400),
        ([USUAL, (10, 1000, 9990), USUAL], 4400),
        ([USUAL, (0, 0, 11000), USUAL], 4400),
        ([USUAL, USUAL, (0, 0, 11000)], 4400),
        ([USUAL, USUAL, (0, 0, 30)], 1100),  # the profiler stops just after step()
    ],
)
def test_the_hosts_time_counts_once_wherever_it_lies(steps, mean, tmp_path):
    baseline, capture = trace(tmp_path / "a.json", [USUAL] * 2), trace(tmp_path / "b.json", steps)
    data = profile(capture, "--against", baseline, "--threshold", 5, code=int(mean > 1100))
    assert data["step"]["time_us"] == pytest.approx(mean)


def test_a_capture_without_steps_is_timed_from_end_to_end(tmp_path):
    data = profile(trace(tmp_path / "t.json", [(500, 1000, 8500)], marked=False))
    assert (data["status"], data["step"]["time_us"]) == ("host-bound", 10000)
    assert data["ranks"][0]["total"]["span_us"] == 1000


def test_a_step_whose_kernels_were_dropped_is_not_called_idle(tmp_path):
    baseline = trace(tmp_path / "a.json", [USUAL])
    capture = trace(tmp_path / "b.json", [USUAL, (10, None, 5000)])
    data = profile(capture, "--against", baseline, "--threshold", 5, code=3)
    assert data["step"]["time_us"] == 1100
    assert "step 1 launches kernels that were not captured" in data["warnings"][0]


def test_host_time_that_only_the_baseline_shows_gives_no_pass(tmp_path):
    baseline, table = trace(tmp_path / "a.json", [(0, 1000, 9000)]), tmp_path / "kernel_details.csv"
    table.write_text("Step Id,Name,Start Time(us),Duration(us)\n0,gemm,50,5000\n")
    code, text = command(table, "--against", baseline, "--threshold", 5)
    assert code == 3
    assert "only one of the captures shows the host's time" in text


def test_a_long_wait_after_the_loop_is_no_step(tmp_path):
    events = json.loads(trace(path := tmp_path / "t.json", [USUAL] * 2).read_text())["traceEvents"]
    events.append(span("user_annotation", "ProfilerStep#2", 3200, 700))
    path.write_text(json.dumps({"traceEvents": events}))
    assert profile(path)["step"]["time_us"] == 1100


@pytest.mark.parametrize(
    ("steps", "code"),
    [([USUAL] * 4, 0), ([(10, 1500, 90)] * 4, 1), ([(10, 1500, 90)] * 2, 3), ([USUAL] * 8, 3)],
)
def test_unmarked_captures_may_hold_other_numbers_of_steps(steps, code, tmp_path):
    baseline = trace(tmp_path / "a.json", [USUAL] * 4, marked=False)
    capture = trace(tmp_path / "b.json", steps, marked=False)
    assert command(capture, "--against", baseline, "--threshold", 5)[0] == code


def test_one_slow_rank_does_not_vanish_in_the_mean(tmp_path):
    for name, last in ("a", USUAL), ("b", (10, 1330, 90)):
        (tmp_path / name).mkdir()
        for rank in range(8):
            trace(tmp_path / name / f"rank{rank}.json", [last if rank == 3 else USUAL] * 2)
    code, text = command(tmp_path / "b", "--against", tmp_path / "a", "--threshold", 5)
    assert code == 1
    assert "of the slowest rank" in text and "+30.0%" in text


def test_missing_ranks_give_no_pass(tmp_path):
    whole, part = gpu_job(tmp_path / "a"), gpu_job(tmp_path / "b", ranks=1)
    assert command(part, "--against", whole, "--threshold", 5)[0] == 3
    assert command(whole, "--against", part, "--threshold", 5)[0] == 0


def test_a_credential_in_an_annotation_is_hidden(tmp_path):
    events = json.loads(trace(path := tmp_path / "t.json", [USUAL]).read_text())["traceEvents"]
    events.append(span("user_annotation", "GET https://bob:made-up@host.invalid/x", 1000, 50))
    path.write_text(json.dumps({"traceEvents": events}))
    shown = json.dumps(profile(path, "--out", tmp_path / "out"))
    for text in shown, (tmp_path / "out" / "trace.json").read_text():
        assert "host.invalid" in text and "made-up" not in text
