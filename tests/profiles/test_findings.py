"""Each finding on a made-up GPU: the promise, against running the mended program."""

import random

import pytest

from support.captures import command, gpu_job, profile
from support.gpu_program import traced

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
PRODUCT = [[8192, 4096], [4096, 8192]]  # 0.55 TFLOP, or 0.85 ms at 65% of the peak


def model(p):
    with p.inside("model.py(5): forward"):
        for _ in range(12):
            p.operator("aten::mm", 850, shapes=PRODUCT)


def host_pause(name, cat="python_function"):
    def plant(p, is_mended):
        with p.inside("train.py(40): prepare"):
            if not is_mended:
                p.work(6000, name, cat)

    return plant


def cpu_operator(p, is_mended):
    with p.inside("train.py(40): prepare"):
        if not is_mended:
            p.work(6000, "aten::sort", "cpu_op")


def syncs(p, is_mended):
    with p.inside("train.py(40): prepare"):
        for _ in range(100):
            p.operator("aten::sum", 60, "reduce")
            p.work(50)
            if not is_mended:
                p.item()


def tiny_kernels(p, is_mended):
    with p.inside("train.py(40): prepare"):
        for _ in range(1 if is_mended else 400):
            p.operator("aten::add", 2, "elementwise")


def optimizer(p, is_mended):
    with p.inside("Optimizer.step#AdamW.step", "user_annotation"):
        for name in ["_fused_adamw_"] if is_mended else ["mul_", "lerp_", "sqrt", "addcdiv_"] * 99:
            p.operator(f"aten::{name}", 2, "elementwise")


def allocation(p, is_mended):
    with p.inside("train.py(40): prepare"):
        for call in () if is_mended else ("cudaFree", "cudaMalloc"):
            p.work(1500, call, "cuda_runtime")


def copy(p, is_mended):
    name = f"Memcpy HtoD ({'Pinned' if is_mended else 'Pageable'} -> Device)"
    with p.inside("train.py(40): prepare"), p.inside("aten::to", "cpu_op"):
        p.launch(1000 if is_mended else 6000, name, call="cudaMemcpyAsync", bytes=50_000_000)
        p.sync()


def kernels(slow, mended):
    def plant(p, is_mended):
        with p.inside("train.py(40): prepare"):
            for arguments in mended if is_mended else slow:
                p.operator(*arguments)

    return plant


FAST = [("aten::mm", 850, "gemm", PRODUCT)]
PLANTS = {
    "data loader": host_pause(LOADER, "user_annotation"),
    "python": host_pause(None),
    "garbage collection": host_pause("Python GC"),
    "recompilation": host_pause("_compile.compile_inner (dynamo_timed)", "user_annotation"),
    "slow call": host_pause("cuModuleLoad", "cuda_driver"),
    "cpu operator": cpu_operator,
    "host sync": syncs,
    "tiny kernels": tiny_kernels,
    "optimizer": optimizer,
    "allocation": allocation,
    "pageable copy": copy,
    "fp32 matmul": kernels([("aten::mm", 12000, "sgemm", PRODUCT, "float")], FAST),
    "unaligned shapes": kernels([("aten::mm", 5000, "gemm", [[8192, 4096], [4096, 8191]])], FAST),
    "layout conversion": kernels([("aten::conv2d", 3000, "void nchwToNhwcKernel<float>()")], []),
    "communication": kernels([("c10d::allreduce_", 4000, "ncclDevKernel_AllReduce")], []),
}


def planted(path, kind, is_mended):
    def step(p):
        with p.inside("train.py(10): step"):
            PLANTS[kind](p, is_mended)
            model(p)
            p.item()

    return profile(traced(path, step))


@pytest.mark.parametrize("kind", PLANTS)
def test_the_first_finding_is_the_planted_one_and_keeps_its_promise(kind, tmp_path):
    slow, mended = (planted(tmp_path / f"{n}.json", kind, n) for n in (False, True))
    first, gain = slow["findings"][0], slow["step"]["time_us"] - mended["step"]["time_us"]
    assert first["kind"] == kind
    assert first["time_us"] == pytest.approx(gain, rel=0.1)
    assert ("AdamW" if kind == "optimizer" else "train.py(40): prepare") in first["where"]
    left = [each["kind"] for each in mended["findings"]]
    assert left == ["exposed copy"] * (kind == "pageable copy")
    parts = [part["time_us"] for part in slow["account"]]
    assert sum(parts) == pytest.approx(slow["step"]["time_us"])
    assert "unknown" not in [part["kind"] for part in slow["account"]]


def test_python_behind_a_busy_device_promises_only_what_shows(tmp_path):
    def findings(length):
        def step(p):
            model(p)
            p.work(length, "train.py(40): log")
            p.item()

        return profile(traced(tmp_path / "trace.json", step))["findings"]

    assert findings(9000) == []
    assert findings(13000)[0]["time_us"] == pytest.approx(2900, abs=100)


def test_a_faster_kernel_promises_nothing_where_the_host_is_slower(tmp_path):
    def step(p):
        p.operator("aten::mm", 12000, "sgemm", PRODUCT, "float")
        p.work(20000, "train.py(40): log")

    assert [f["kind"] for f in profile(traced(tmp_path / "t.json", step))["findings"]] == ["python"]


@pytest.mark.parametrize(("length", "kinds"), [(6000, []), (30000, ["communication"])])
def test_only_the_longer_of_two_streams_has_findings(length, kinds, tmp_path):
    def step(p):
        p.operator("c10d::allreduce_", length, "ncclDevKernel_AllReduce", stream=9)
        p.operator("aten::mm", 12000, "sgemm", PRODUCT, "float" if kinds else "c10::Half")
        p.item()

    found = profile(traced(tmp_path / "trace.json", step))["findings"]
    assert [each["kind"] for each in found] == kinds
    assert [each["time_us"] for each in found] == pytest.approx([18000] * len(kinds), rel=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_the_replay_is_exact_for_any_program(seed, tmp_path):
    def run(has_loader):
        def step(p):
            draw = random.Random(seed)
            pause = draw.randrange(30)
            for turn in range(30):
                if turn == pause and has_loader:
                    p.work(40_000, LOADER, "user_annotation")
                p.operator("aten::add", draw.choice([20, 300, 4000]), "elementwise")
                p.work(draw.choice([0, 100]))
                if draw.random() < 0.1 or turn == 29:
                    p.item()

        return profile(traced(tmp_path / "trace.json", step))

    slow, mended = run(True), run(False)
    (promise,) = (each["time_us"] for each in slow["findings"] if each["kind"] == "data loader")
    assert promise == pytest.approx(slow["step"]["time_us"] - mended["step"]["time_us"], abs=30)


def test_kernels_queued_before_the_capture_lengthen_no_step(tmp_path):
    def step(p):
        if not p.streams:
            p.launch(500), p.launch(9000, after=1500)
            del p.events[-4], p.events[-2]  # their launches
        model(p)
        p.item()

    data = profile(traced(tmp_path / "trace.json", step))
    assert data["step"]["computing_us"] == 12 * 850


def test_the_profilers_cost_is_not_promised(tmp_path):
    def step(p):
        tiny_kernels(p, False)
        model(p)
        p.item()

    data = profile(traced(tmp_path / "seen.json", step))
    notes = {"plain_step_us": [data["step"]["time_us"] - 1500]}
    told = profile(traced(tmp_path / "told.json", step, trainprobe=notes))
    assert told["findings"][0]["time_us"] == pytest.approx(
        data["findings"][0]["time_us"] - 1500, abs=60
    )
    ahead = profile(traced(tmp_path / "ahead.json", step, trainprobe={"plain_step_us": [4000]}))
    assert (ahead["plain_step_us"], ahead["findings"]) == (None, data["findings"])


def test_a_built_in_call_that_raised_does_not_swallow_the_step(tmp_path):
    def step(p):
        with p.inside("train.py(10): step"):
            with p.inside("dynamo", "cpu_op"), p.inside("torch/_dynamo/guards.py(1): build"):
                p.work(300)
                with p.inside("<built-in function next>") as unclosed:
                    pass
                p.work(9000)
            unclosed["dur"] = 10**6 - unclosed["ts"]
            model(p)
            p.item()

    (found,) = profile(traced(tmp_path / "trace.json", step))["findings"]
    assert (found["kind"], found["time_us"]) == ("recompilation", pytest.approx(9300, abs=20))


def test_a_comparison_names_the_part_that_grew(tmp_path):
    for kind, words in (
        ("data loader", "data loader, most of all in DataLoader"),
        (
            "communication",
            "communication, most of all in c10d::allreduce_",
        ),
        ("unaligned shapes", "computing, most of all in aten::mm"),
    ):
        planted(slow := tmp_path / "slow.json", kind, False)
        planted(fast := tmp_path / "fast.json", kind, True)
        assert f"more goes to {words}" in command(slow, "--against", fast)[1].splitlines()[1]
        assert f"less goes to {words}" in command(fast, "--against", slow)[1].splitlines()[1]


def test_the_report_names_the_settings_that_a_capture_lacks(tmp_path):
    def step(p):
        p.operator("aten::mm", 850)

    text = command(traced(tmp_path / "trace.json", step))[1]
    assert "with_stack=True, record_shapes=True, profile_memory=True" in text
    assert list(planted(tmp_path / "full.json", "python", True)["missing"]) == ["memory"]


@pytest.mark.parametrize("has_stacks", [True, False])
def test_a_closure_is_not_the_optimizers_time(has_stacks, tmp_path):
    def step(p):
        with p.inside("Optimizer.step#AdamW.step", "user_annotation"):
            with p.inside("train.py(7): closure" if has_stacks else "closure"):
                p.work(900)
                model(p)
                with p.inside("autograd::engine::evaluate_function: MmBackward0", "cpu_op"):
                    p.operator("aten::mm", 850, shapes=PRODUCT)
            p.operator("aten::_fused_adamw_", 100)
        p.item()

    data = profile(traced(tmp_path / "trace.json", step))
    assert [each["kind"] for each in data["findings"]] == ["python"]
    assert "optimizer" not in [part["kind"] for part in data["account"]]


def test_without_stacks_a_pause_is_placed_in_its_own_annotation(tmp_path):
    def step(p):
        with p.inside("forward", "user_annotation"):
            p.operator("aten::mm", 850)
            p.item()
            p.work(5)
        p.work(3000, "logging", "user_annotation")

    assert profile(traced(tmp_path / "trace.json", step))["findings"][0]["where"] == "logging"


@pytest.mark.parametrize(("length", "gains"), [(5000, []), (15000, [4900])])
def test_filling_the_queue_once_is_no_cost_of_each_step(length, gains, tmp_path):
    def step(p):
        p.work(length, LOADER, "user_annotation")
        model(p)

    found = profile(traced(tmp_path / "trace.json", step))["findings"]
    assert [each["time_us"] for each in found] == pytest.approx(gains, abs=50)


def test_one_long_pause_is_told_as_such_and_is_never_more_than_the_step(tmp_path):
    def step(p):
        p.work(300_000 * (10_000 < p.now < 20_000), "train.py(40): log")
        model(p)
        p.item()

    data = profile(traced(tmp_path / "trace.json", step, trainprobe={"plain_step_us": [10_200]}))
    assert data["findings"][0]["detail"].endswith("in 1 of 4 steps")
    assert data["findings"][0]["time_us"] == pytest.approx(75_000, rel=0.01)
    assert data["findings"][0]["time_us"] < data["plain_step_us"]


def test_a_threshold_does_not_pass_what_the_profilers_cost_hides(tmp_path):
    def step(p):
        model(p)
        p.work(20_000)

    paths = [
        traced(tmp_path / f"{time}.json", step, trainprobe={"plain_step_us": [time]})
        for time in (18_000, 11_000)
    ]
    code, text = command(paths[0], "--against", paths[1], "--threshold", 20)
    assert (code, "+64% before it was started" in text) == (3, True)


@pytest.mark.parametrize(
    ("slow", "fault", "kind"),
    [
        ([2, 3], {"compute": lambda rank, step: 1200 if rank > 1 else 600}, "slow rank"),
        ([1], {"compute": lambda rank, step: 1200 if rank == 1 else 600}, "slow rank"),
        ([1], {"loading": lambda rank: 600 * (rank == 1)}, "python"),
        ([], {"compute": lambda rank, step: 1400 if rank == step else 600}, "uneven ranks"),
    ],
)
def test_what_makes_ranks_late_costs_all_their_delay(slow, fault, kind, tmp_path):
    data = profile(gpu_job(tmp_path / "job", **fault))
    first = data["findings"][0]
    assert (data["slow_ranks"], first["kind"]) == (slow, kind)
    assert (first["time_us"], first["ranks"]) == (pytest.approx(600, abs=15), slow or [0, 1, 2, 3])


def test_a_kernel_without_a_time_stretches_no_step(tmp_path):
    def step(p):
        model(p)
        p.item()
        p.events[-3].update(ts=0, dur=0)

    data = profile(traced(tmp_path / "trace.json", step, baseTimeNanoseconds=10**18))
    assert data["step"]["time_us"] < 10_500
    assert data["warnings"] == ["rank 0: 4 of its kernels have no time, and are left out"]
