import json
import warnings

import pytest
import torch

import trainprobe
from support.processes import python, warm
from support.runs import calls, find, mlp, record_training, stats, steps_of, train
from trainprobe.capture.torch.values import ValueTracker
from trainprobe.schema.records import Kind

pytestmark = warm

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ON_STAND_IN = """
import contextlib, dataclasses, json, sys, threading, torch, trainprobe
from support.runs import mlp, train
from support.trainings import Net, checkpoint, nn
from support.stand_in_device import DEV, KERNELS, TRAFFIC, skip_trials
from trainprobe.capture.torch import values

skip_trials()
values._PENDING_SECONDS = float("inf")  # so that only the ends of steps flush
for name in "operators", "again", "modules", "saved":
    model = mlp().to(DEV)
    TRAFFIC.reset()
    depth = "modules" if name == "modules" else "operators"
    with trainprobe.record(model, f"{sys.argv[1]}/{name}", depth=depth, tensors=name == "saved"):
        train(model, 3, DEV)
    print(json.dumps(dataclasses.asdict(TRAFFIC)))

torch.npu.get_amp_supported_dtype = lambda: [torch.float16]  # checkpoint asks
for reentrant in True, False:
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = Net(block, lambda block, x: checkpoint(block, x, **options)).to(DEV)
    x, threads = torch.ones(2, 8).to(DEV), set()
    model.first.weight.register_hook(lambda _: threads.add(threading.get_ident()))
    with trainprobe.record(model, f"{sys.argv[1]}/checkpoint {reentrant}") as run:
        for _ in range(2):
            model(model(x)).sum().backward()
            run.step()
    assert threading.get_ident() not in threads

def copy_later(target, source, non_blocking=False):
    if not non_blocking:
        return target.copy_(source)
    queued.append(lambda: target.copy_(source))
    return target.fill_(torch.nan)

def to_copy(source, non_blocking=False, **options):
    return copy_later(torch.ops.aten._to_copy(source, **options), source, non_blocking)

def synchronize():
    while queued:
        queued.pop()()

queued, stream = [], type("Stream", (), {"synchronize": staticmethod(synchronize)})()
torch.npu.current_stream, torch.npu.stream = lambda _: stream, contextlib.nullcontext
KERNELS.update({torch.ops.aten.copy_.default: copy_later, torch.ops.aten._to_copy.default: to_copy})
with trainprobe.record(None, f"{sys.argv[1]}/offload"):
    x.to("cpu", non_blocking=True)
    torch.zeros(2, 8).copy_(x, non_blocking=True)
"""


def assert_like_cpu(folder, reference, device):
    for step, expected in zip(steps_of(folder), steps_of(reference), strict=True):
        assert not step.notes
        for kind in Kind.EXIT, Kind.GRADIENT, Kind.PARAMETER:
            for ours, theirs in zip(
                calls(step, kind=kind), calls(expected, kind=kind), strict=True
            ):
                assert step.spec(ours.inputs[0]).device == device
                sketch = stats(expected, theirs.inputs[0]).sketch
                assert stats(step, ours.inputs[0]).sketch == pytest.approx(sketch, abs=1e-5)
    verdict = trainprobe.compare(reference, folder)
    assert verdict.status in ("identical", "rounding"), verdict


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npu")
    return folder, [
        json.loads(line) for line in python("-c", ON_STAND_IN, folder).stdout.splitlines()
    ]


@pytest.mark.stand_in
def test_fingerprints_reach_the_host_once_a_step(stand_in):
    assert [(t["host_copies"], t["host_reads"]) for t in stand_in[1][:3]] == [(3, 0)] * 3


@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.stand_in
def test_stand_in_agrees_with_the_cpu(stand_in, tmp_path, depth):
    record_training(tmp_path, 3, depth=depth)
    assert_like_cpu(stand_in[0] / depth, tmp_path, "npu:0")


@pytest.mark.stand_in
def test_stand_in_reruns_identically_and_saves_tensors(stand_in):
    folder = stand_in[0]
    assert trainprobe.compare(folder / "operators", folder / "again").status == "identical"
    step = steps_of(folder / "saved")[0]
    weight = calls(step, "weight", Kind.PARAMETER)[0].inputs[0]
    assert step.tensor(weight).tolist() == mlp()[0].weight.tolist()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.stand_in
def test_checkpoint_on_autograds_own_thread_keeps_its_modules(stand_in, reentrant):
    for step in steps_of(stand_in[0] / f"checkpoint {reentrant}"):
        assert [step.module_path(i) for i in find(step, "aten.tanh")] == ["block.1"] * 4
        assert [step.module_path(i) for i in find(step, "aten.tanh_backward")] == ["block.1"] * 2
        layers = ["last", "last", "block.2", "block.2", "block.0", "block.0", "first", "first"]
        assert [step.module_path(i) for i in find(step, "aten.mm")] == (layers * 2)[:-1]


@pytest.mark.stand_in
def test_a_copy_to_the_host_that_does_not_block_is_read_once_it_is_there(stand_in):
    (step,) = steps_of(stand_in[0] / "offload")
    copies = calls(step, "aten._to_copy") + calls(step, "aten.copy_")
    assert [stats(step, call.outputs[0]).mean for call in copies] == [1, 1]


@needs_cuda
@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_cuda_agrees_with_the_cpu(tmp_path, depth):
    record_training(tmp_path / "cpu", 3, depth=depth)
    model = mlp().cuda()
    with trainprobe.record(model, tmp_path / "cuda", depth=depth):
        train(model, 3, "cuda")
    assert_like_cpu(tmp_path / "cuda", tmp_path / "cpu", "cuda:0")


@needs_cuda
def test_cuda_is_waited_for_once_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr("trainprobe.capture.torch.values._PENDING_SECONDS", float("inf"))
    model, x = mlp().cuda(), torch.ones(3, 4, device="cuda")
    with warnings.catch_warnings(record=True) as caught, trainprobe.record(model, tmp_path) as run:
        warnings.simplefilter("always")
        model(x).sum().backward()  # each recording checks the kernel at its first use, which waits
        run.step()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(3):
                model(x).sum().backward()
                run.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchroniz" in str(w.message)]
    assert len(waits) == 3, "\n".join(waits)
    for step in steps_of(tmp_path):
        assert stats(step, step.calls[find(step, "aten.tanh_backward")[0]].outputs[0]).norm > 0


def test_a_rounded_master_weight_is_found_where_each_look_is_a_new_value(tmp_path, monkeypatch):
    def as_on_a_device(self, site, memory, old):
        old.fingerprint = b""  # it has not arrived yet
        return look_again(self, site, memory, old)

    look_again = ValueTracker._look_again
    monkeypatch.setattr(ValueTracker, "_look_again", as_on_a_device)
    monkeypatch.setenv("TRAINPROBE_RECORDER", "python")
    for name in "reference", "suspect":
        torch.manual_seed(0)
        model, x = torch.nn.Linear(8, 8, bias=False).bfloat16(), torch.randn(4, 8).bfloat16()
        master = model.weight.detach().float().requires_grad_()
        optimizer = torch.optim.SGD([master], 0.01)
        with trainprobe.record(model, tmp_path / name) as run:
            model(x).float().square().mean().backward()
            with torch.no_grad():
                master.grad = model.weight.grad.float()
                optimizer.step()
                model.weight.copy_(master)
                if name == "suspect":
                    master.copy_(model.weight)
            run.step()
    verdict = trainprobe.compare(tmp_path / "reference", tmp_path / "suspect")
    assert "is overwritten with its own copy in bfloat16" in str(verdict)
