"""Costs by module and line, FLOPs and memory, on real traces of the CPU and on made-up ones."""

import gzip
import json
import pickle
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import schedule
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from support.captures import command, profile, span
from support.gpu_program import traced

aten = torch.ops.aten


def profiled(path, step):
    options = {"with_stack": True, "record_shapes": True, "profile_memory": True}
    with torch.profiler.profile(schedule=schedule(wait=0, warmup=1, active=2), **options) as taken:
        for number in range(3):
            step()
            if number < 2:
                taken.step()
    taken.export_chrome_trace(str(path))
    return profile(path)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped = nn.Conv2d(4, 8, 3, stride=2, padding=1, dilation=2, groups=2)
        self.transposed, self.line = nn.ConvTranspose2d(8, 4, 4, 2), nn.Conv1d(4, 6, 5, padding=2)
        self.attention = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)

    def forward(self, x):
        x = self.line(self.transposed(self.grouped(x)).flatten(2))[..., :16]
        x = checkpoint(self.attention, x, use_reentrant=False)
        return torch.einsum("bij,bkj->bik", x, x) @ x


@pytest.mark.parametrize("has_autocast", [False, True])
def test_flops_agree_with_the_flop_counter(has_autocast, tmp_path):
    model, x = Zoo(), torch.randn(3, 4, 12, 14)

    def step():
        with torch.autocast("cpu", enabled=has_autocast):
            loss = model(x).sum()
        loss.backward()

    # It has these formulas, but does not apply them to the CPU's kernel.
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    formulas = {
        flash: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
        backward: lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4]),
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    found = profiled(tmp_path / "trace.json", step)["roofline"]
    # It counts a grouped convolution's weight gradient once for each group.
    repeated = counter.get_flop_counts()["Zoo.grouped"][aten.convolution]
    assert (found["flop"], found["uncounted_us"]) == (counter.get_total_flops() - repeated, 0)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(64, 32, bias=False), nn.Linear(32, 2048, bias=False)

    def forward(self, x):
        return self.large(self.small(x)).relu()


def test_backward_and_memory_are_charged_to_the_forward_module(tmp_path):
    model, x = Pair(), torch.randn(256, 64)
    data = profiled(tmp_path / "trace.json", lambda: model(x).sum().backward())
    modules = {row["name"]: row for row in data["modules"]}
    assert modules["Pair_0/Linear_0"]["flop"] == 2 * (2 * 256 * 64 * 32)  # x needs no gradient
    assert modules["Pair_0/Linear_1"]["flop"] == 3 * (2 * 256 * 32 * 2048)
    assert modules["Pair_0/Linear_1"]["backward_us"] > 0 < modules["Pair_0"]["backward_us"]
    (source,) = (row for row in data["sources"] if row["flop"])
    assert source["name"].endswith(f".py({Pair.forward.__code__.co_firstlineno}): forward")
    assert {row["name"] for row in data["operators"] if row["flop"]} == {
        *("aten::linear", "aten::linear backward")
    }
    held = {each["name"]: each["bytes"] for each in data["ranks"][0]["memory"]["by_module"]}
    assert held["Pair"] >= 256 * 2048 * 4


def test_a_sleeping_data_set_leads_on_a_cpu(tmp_path):
    class Slow(torch.utils.data.Dataset):
        def __getitem__(self, index):
            time.sleep(0.05)
            return torch.ones(64)

    model, batches = Pair(), iter(torch.utils.data.DataLoader(Slow(), sampler=range(9)))
    data = profiled(tmp_path / "trace.json", lambda: model(next(batches)).sum().backward())
    found = data["findings"][0]
    assert (found["kind"], found["where"].endswith("__getitem__")) == ("data loader", True)
    assert found["time_us"] >= 50_000
    assert sum(part["time_us"] for part in data["account"]) == pytest.approx(
        data["step"]["time_us"]
    )


def test_shares_of_the_peak(tmp_path):
    def step(p):
        p.operator("aten::mm", 2000, shapes=[[10_000, 10_000], [10_000, 4945]])
        p.operator("aten::add", 400, "elementwise", shapes=[[167_500_000], [1]])
        p.operator("flash_attn::_flash_attn_forward", 100, "flash")
        p.item()

    path = traced(tmp_path / "trace.json", step)
    data = profile(path)
    rows = [(row["bound"], row["share_of_peak"]) for row in data["roofline"]["operators"]]
    assert rows == [("compute", pytest.approx(0.5)), ("memory", pytest.approx(0.5))]
    assert data["roofline"]["share_of_peak"] == pytest.approx(1000 / data["step"]["time_us"])
    assert data["roofline"]["uncounted_us"] == 100
    given = profile(path, "--peak-tflops", 1978)["roofline"]["operators"][0]
    assert given["share_of_peak"] == pytest.approx(0.25)


@pytest.mark.parametrize("shown", ["capture", "eager run", "nothing"])
def test_kernels_of_a_cuda_graph_go_to_their_operators(shown, tmp_path):
    def step(p):
        if p.now == 1000 and shown != "nothing":
            p.work(5, "cudaStreamBeginCapture" * (shown == "capture"), "cuda_runtime")
            with p.inside("nn.Module: Net_0"):
                p.operator("aten::mm", 100, shapes=[[8, 8], [8, 8]])
                p.operator("aten::relu", 30, "clamp")
            if shown == "capture":
                p.events[:] = [event for event in p.events if event["cat"] != "kernel"]
                p.work(5, "cudaStreamEndCapture", "cuda_runtime")
        else:
            p.launch(100, call="cudaGraphLaunch")
            second = span("kernel", "clamp", p.streams[7] + 1, 30, 7, **p.events[-1]["args"])
            p.events.append(second)
        p.work(200)

    data = profile(traced(tmp_path / "trace.json", step))
    runs = {"capture": 3, "eager run": 4, "nothing": 0}[shown]
    times = {row["name"]: (row["time_us"], row["flop"]) for row in data["operators"]}
    expected = {"aten::mm": (25 * runs, 256 * runs), "aten::relu": (7.5 * runs, 0)}
    assert times == (expected if runs else {})
    assert ("CUDA graphs" in " ".join(data["missing"])) == (not runs)


def test_two_vendors_pair_by_operator(tmp_path):
    for name, length in ("sm90_gemm", 1000), ("Cijk_gemm", 1200):
        traced(tmp_path / f"{length}.json", lambda p: p.operator("aten::mm", length, name))  # noqa: B023
    against = profile(tmp_path / "1200.json", "--against", tmp_path / "1000.json")["against"]
    change = {"name": "aten::mm", "baseline_us": 1000, "us": 1200, "change_us": 200}
    assert against["kernels"] == against["operators"] == [change]
    assert (against["cause"]["name"], against["cause"]["where"]) == ("computing", "aten::mm")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("std::enable_if<((8)>(0)), void>::type mine::norm_kernel<half, 8>(half*)", "norm_kernel"),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(Params)", "kernel"),
        ("void at::native::(anonymous namespace)::softmax<float, 2>(float*)", "softmax"),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm>(Params)", "cutlass_80_simt_sgemm"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
    ],
)
def test_a_kernels_type_is_its_function(name, kind, tmp_path):
    data = profile(traced(tmp_path / "trace.json", lambda p: p.launch(100, name)))
    assert [each["name"] for each in data["kernels"]["by_type"]] == [kind]


def snapshot():
    def event(action, address, size, line):
        frames = [{"filename": "/env/site-packages/torch/nn/linear.py", "line": 9, "name": "f"}]
        frames.append({"filename": "/job/model.py", "line": line, "name": "forward"})
        return {"action": action, "addr": address, "size": size, "frames": frames, "time_us": 7}

    blocks = [{"size": 1024, "state": "active_allocated", "frames": []}]
    blocks += [{"size": 512, "state": "active_allocated"}, {"size": 8704, "state": "inactive"}]
    history = [event("free_completed", 8192, 2048, 1), event("alloc", 1024, 300, 2)]
    history += [event("alloc", 2048, 4000, 3), event("free_completed", 2048, 4000, 4)]
    segment = {"device": 0, "address": 0, "total_size": 10240, "blocks": blocks}
    return {"segments": [segment], "device_traces": [history]}


def test_a_memory_snapshot(tmp_path):
    (tmp_path / "memory.pickle").write_bytes(pickle.dumps(snapshot()))
    data = profile(tmp_path)
    memory = data["ranks"][0]["memory"]
    assert (data["status"], memory["peaks"]["GPU 0"]["allocated_bytes"]) == ("memory only", 5632)
    assert [(each["name"], each["bytes"]) for each in memory["alive_at_peak"]] == [
        *(("/job/model.py(3): forward", 4096), ("(from before the history)", 1024)),
        ("/job/model.py(2): forward", 512),
    ]


def test_a_snapshot_that_is_cut_or_holds_code_is_refused(tmp_path):
    class Runs:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for data in pickle.dumps(snapshot())[:-40], pickle.dumps({"segments": Runs()}):
        (path := tmp_path / "memory.pickle").write_bytes(data)
        code, text = command(path)
        assert (code, f"{path} is not a whole memory snapshot" in text) == (2, True)
    assert not (tmp_path / "ran").exists()


# Of Linear(512, 1024), ReLU and Linear(1024, 256) on 4,096 rows, with SGD and torch 2.11.
H100 = Path(__file__).parent / "h100"


def test_a_real_graph_that_was_captured_and_replayed_three_times():
    flops = {
        row["name"]: row["flop"] for row in profile(H100 / "graph-captured.json.gz")["modules"]
    }
    assert flops["Sequential_0/Linear_0"] == 3 * 2 * (2 * 4096 * 512 * 1024)
    assert flops["Sequential_0/Linear_1"] == 3 * 3 * (2 * 4096 * 1024 * 256)


def test_a_real_snapshot_peaks_where_the_allocator_said(tmp_path):
    taken = json.loads(gzip.decompress((H100 / "snapshot.json.gz").read_bytes()))
    (path := tmp_path / "snapshot.pickle").write_bytes(pickle.dumps(taken))
    assert profile(path)["ranks"][0]["memory"]["peaks"]["GPU 0"]["allocated_bytes"] == 133_180_928
