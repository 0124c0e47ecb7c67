import copy
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainprobe
from support import toy
from support.processes import warm
from trainprobe.cli.main import main
from trainprobe.store.reader import open_run

pytestmark = [warm, pytest.mark.filterwarnings("error::trainprobe.TrainprobeWarning")]
BF16 = torch.bfloat16


@torch.library.custom_op("what_if::row_sum", mutates_args=())
def row_sum(x: torch.Tensor) -> torch.Tensor:
    if not NARROW_ACCUMULATOR:
        return x.sum(-1, keepdim=True)
    total = torch.zeros_like(x[:, :1])
    for column in x.split(1, -1):
        total += column
    return total


NARROW_ACCUMULATOR = []


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.qkv = fused, nn.Linear(toy.WIDTH, 3 * toy.WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).view(1, -1, 6, 16).transpose(1, 2).chunk(3, 1)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT / 4).float().softmax(-1).to(v.dtype) @ v
        centred = mixed.transpose(1, 2).reshape(x.shape) + 4
        return x + (centred - centred.mean(-1, keepdim=True))


def with_attention():
    model = toy.Toy()
    model.blocks.extend([Attention(True), Attention(False)])
    return model


def gradients(model, x):
    model.zero_grad()
    out = model(x)
    out.sum().backward()
    return [out.detach(), *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize(("narrow", "wide"), [(BF16, torch.float32), (torch.float32, torch.double)])
@pytest.mark.parametrize("options", [{}, {"ranks": 1}, {"depth": "modules"}])
def test_widened_module_equals_the_wide_module_rounded_once(tmp_path, narrow, wide, options):
    torch.manual_seed(0)
    model, x = nn.Sequential(toy.Block()).to(narrow), torch.randn(24, toy.WIDTH).to(narrow)
    expected = [each.to(narrow) for each in gradients(copy.deepcopy(model).to(wide), x.to(wide))]
    assert not torch.equal(gradients(model, x)[0], expected[0])
    with trainprobe.record(model, tmp_path, widen="0", **options):
        found = gradients(model, x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_intermediates_stay_wide_inside_a_module_and_not_beyond_it(tmp_path):
    model = nn.Sequential(
        nn.Sequential(Lambda(lambda x: x + 1024), Lambda(lambda x: x.T[1:] - 1024))
    )
    x = torch.ones(2, 2, dtype=BF16)
    for widen, expected in (("0", 1), ("0.*", 0), ("add,sub", 0)):
        with trainprobe.record(model, tmp_path, widen=widen, overwrite=True):
            assert model(x).tolist() == [[expected] * 2]


def test_writes_views_and_types_behave(tmp_path):
    def forward(x):
        y = x.clone()
        assert y[:, :1].add_(1024).sub_(1024).data_ptr() == y.data_ptr()
        out = torch.empty(0, dtype=BF16)
        assert torch.add(y, 1024, out=out) is out
        stale = x + 1024
        stale.view(torch.int16).numpy()[:] = 0
        return y, out - 1024, stale * 2, x.sum(dtype=torch.float16), x.argmax(), x.T.exp()

    model, x = Lambda(forward), torch.ones(2, 3, dtype=BF16)
    usual = model(x)
    with trainprobe.record(model, tmp_path, widen="*"):
        found = model(x)
    assert [(t.dtype, t.stride()) for t in found] == [(t.dtype, t.stride()) for t in usual]
    assert [found[i].unique().tolist() for i in range(3)] == [[1], [1], [0]]


def test_random_numbers_and_running_statistics_are_as_usual(tmp_path):
    def run(model):
        torch.manual_seed(0)
        return model(torch.randn(8, 4)), model[0].state_dict(), torch.get_rng_state()

    models = [nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()) for _ in range(2)]
    with trainprobe.record(models[0], tmp_path, widen="*"):
        found = run(models[0])
    torch.testing.assert_close(found, run(models[1]))


def test_widening_undoes_autocast_inside_the_module_only(tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(8, 32)
    with trainprobe.record(model, tmp_path, widen="0"), torch.autocast("cpu", BF16):
        out = model(x)
    assert torch.equal(out, model(x).to(BF16))


def test_backward_of_a_matching_operator_is_widened(tmp_path):
    x = torch.randn(500, requires_grad=True)
    expected = torch.autograd.grad(x.double().sin().sum(), x)[0]
    with trainprobe.record(None, tmp_path, widen="sin"):
        found = torch.autograd.grad(x.sin().sum(), x)[0]
    assert torch.equal(found, expected)
    assert not torch.equal(x.cos(), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_calls_are_widened(tmp_path, reentrant):
    block, x = toy.Block().to(BF16), torch.randn(4, toy.WIDTH, dtype=BF16, requires_grad=True)
    model = Lambda(block)
    with trainprobe.record(model, tmp_path, widen="function"):
        expected = gradients(model, x)
        outer = Lambda(lambda x: checkpoint(block, x, use_reentrant=reentrant))
        outer.block = block
        found = gradients(outer, x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.heavy(but={"precision": ["bf16"]})
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
@pytest.mark.parametrize("widen", ["*", "blocks.[134]", "addmm,mean"])
def test_widened_healthy_run_raises_no_alarm(tmp_path, precision, widen):
    verdict = toy.compare(tmp_path, {"widen": widen}, build=with_attention, precision=precision)
    toy.assert_healthy(verdict)
    assert "the training was changed (widen)" in str(verdict)


def test_widening_clears_a_narrow_accumulator_and_not_other_code(tmp_path):
    def record(name, factor=1.0, **options):
        model = nn.Sequential(Lambda(row_sum), Lambda(lambda x: x * factor))
        torch.manual_seed(0)
        with trainprobe.record(model, tmp_path / name, **options):
            model(torch.rand(16, 2048).to(BF16))
        return trainprobe.compare(tmp_path / "reference", tmp_path / name)

    record("reference")
    NARROW_ACCUMULATOR.append(True)
    try:
        toy.assert_blames(record("faulty"), "0", "forward")
        toy.assert_blames(record("elsewhere", widen="1"), "0", "forward")
        toy.assert_healthy(record("widened", widen="0"))
        toy.assert_blames(record("other", 1.1, widen="*"), "1", "forward")
    finally:
        NARROW_ACCUMULATOR.clear()


def test_unselected_steps_and_ranks_train_alike(tmp_path):
    reference = toy.train(tmp_path / "reference", tensors="blocks", steps=3, precision="bf16")
    weights = []
    for number, options in enumerate([{}, {"steps_recorded": 1}, {"ranks": 1}, {"widen": None}]):
        models = []
        options = {"widen": "blocks.1", "precision": "bf16", "steps": 3, **options}
        override = {"inputs_from": reference, "inputs_of": "blocks.2"}
        toy.train(tmp_path / str(number), models.append, **options, **override)
        weights.append(torch.cat([each.flatten() for each in models[0].parameters()]))
    assert [torch.equal(weights[0], each) for each in weights] == [True, True, True, False]


def test_what_cannot_be_changed_is_named(tmp_path):
    def forward(x):
        return F.scaled_dot_product_attention(x, x, x), single_only(x)

    @torch.library.custom_op("what_if::single_only", mutates_args=())
    def single_only(x: torch.Tensor) -> torch.Tensor:
        return x @ torch.eye(4)

    model, x = Lambda(forward), torch.randn(1, 1, 4, 4)
    with (
        pytest.warns(trainprobe.TrainprobeWarning) as caught,
        trainprobe.record(model, tmp_path, widen="*,absent", on_cpu="mm"),
    ):
        assert torch.equal(model(x)[1], x)
    printed = str(trainprobe.find_nonfinite(tmp_path))
    for text in ("single_only ran unchanged", "widen='absent' matched", "on_cpu='mm' matched"):
        assert text in printed
        assert any(text in str(each.message) for each in caught)


def two_faults(model):
    toy.rewrite(model.blocks[0], lambda self, x: x + self.down(F.silu(self.up(self.norm(x)))))
    toy.rewrite(
        model.blocks[2], lambda self, x: x + 1.001 * self.down(F.gelu(self.up(self.norm(x))))
    )


@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("trains", [True, False])
def test_overridden_inputs_keep_a_fault_from_hiding_the_next(tmp_path, depth, trains):
    both = {"steps": 1, "depth": depth} | ({} if trains else {"backward": lambda *_: None})
    reference = toy.train(tmp_path / "reference", tensors="blocks", **both)
    override = {"inputs_from": reference, "inputs_of": "blocks.?"}
    suspect = toy.train(tmp_path / "suspect", two_faults, **override, **both)
    verdict = trainprobe.compare(reference, suspect)
    assert [each.module for each in (verdict.culprit, *verdict.further)] == ["blocks.0", "blocks.2"]

    def results_of_block_1(folder):
        step = open_run(folder).processes[0].step(0)
        inside = (c for i, c in enumerate(step.calls) if step.module_path(i) == "blocks.1")
        forward = [call for call in inside if call.phase.label == "forward"]
        return [step.values[value].fingerprint for call in forward for value in call.inputs]

    assert results_of_block_1(suspect) == results_of_block_1(reference)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_overridden_inputs_raise_no_alarm(tmp_path, precision):
    reference = toy.train(tmp_path / "reference", tensors="blocks")
    override = {"inputs_from": reference, "inputs_of": "blocks.*"}
    suspect = toy.train(tmp_path / "suspect", precision=precision, **override)
    toy.assert_healthy(trainprobe.compare(reference, suspect))


def test_overridden_inputs_follow_calls_keywords_and_recomputation(tmp_path):
    inner = Lambda(lambda pair, *, scale, count: pair[0] * pair[1] * scale["by"] * count)

    def run(folder, start, **options):
        x, results = torch.full((2,), start, requires_grad=True), []
        with trainprobe.record(inner, tmp_path / folder, **options):
            for y in (x, x + 1):
                extra = {"scale": {"by": y.detach()}, "count": torch.tensor(int(start))}
                results.append(checkpoint(inner, [y, y], use_reentrant=False, **extra))
            sum(results).sum().backward()
        return [each[0].item() for each in (*results, x.grad)]

    assert run("reference", 1.0, tensors=True) == [1, 8, 10]
    assert run("suspect", 3.0, inputs_from=tmp_path / "reference", inputs_of="*") == [3, 24, 30]


def test_overridden_inputs_that_are_missing(tmp_path):
    reference = toy.train(tmp_path / "reference", tensors="blocks.0", steps=1)
    with pytest.raises(trainprobe.TrainprobeError, match=r"--tensors 'blocks\.\?'"):
        toy.train(tmp_path / "refused", inputs_from=reference, inputs_of="blocks.?")
    assert not (tmp_path / "refused").exists()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        toy.train(tmp_path / "longer", inputs_from=reference, inputs_of="blocks.0,absent")
    assert ["no counterpart" in str(caught[0].message), len(caught)] == [True, 2]
    assert "inputs_of='absent' matched nothing" in str(caught[1].message)


@pytest.mark.parametrize(
    "options", [{"inputs_of": "a"}, {"inputs_from": "a"}, {"widen": 3}, {"widen": "a", "check": 1}]
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(trainprobe.TrainprobeError, match=next(iter(options))):
        trainprobe.record(None, tmp_path, **options)


def test_show_names_the_change(tmp_path, capsys):
    toy.train(tmp_path, widen="head")
    assert open_run(tmp_path).processes[0].header.options["widen"] == ["head"]
    main(["show", str(tmp_path)])
    assert "'head' computed in a higher precision" in capsys.readouterr().out


ON_DEVICE = """
import sys, torch, trainprobe
from support import toy
from support.stand_in_device import DEV, Dev, skip_trials
from trainprobe.cli.main import main

skip_trials()
sound = Dev.__torch_dispatch__.__func__

def faulty(cls, func, types, args=(), kwargs=None):
    result = sound(cls, func, types, args, kwargs)
    if func in (torch.ops.aten.gelu.default, torch.ops.aten.gelu_backward.default):
        result.host.mul_(1.01)
    return result

def run(folder, *flags):
    assert main(["run", "-o", folder, *flags, "train.py"]) == 0
    return trainprobe.compare("reference", folder)

run("reference")
Dev.__torch_dispatch__ = classmethod(faulty)
assert run("faulty").culprit.module == "blocks.0"
assert run("partly", "--on-cpu", "blocks.0").culprit.module == "blocks.1"
toy.assert_healthy(run("moved", "--on-cpu", "blocks"))
toy.assert_healthy(run("operator", "--on-cpu", "gelu"))
toy.assert_healthy(run("both", "--on-cpu", "*", "--widen", "blocks"))
"""
TRAINING = """
import torch
from support import toy
from support.stand_in_device import DEV
torch.manual_seed(0)
model = toy.Toy(2).to(DEV)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
out = model(torch.randn(4, 8).to(DEV))
out.square().mean().backward()
optimizer.step()
assert out.device == model.head.weight.grad.device == DEV
"""


@pytest.mark.stand_in
def test_on_cpu_avoids_a_faulty_device_kernel(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    command = [sys.executable, "-c", ON_DEVICE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "trainprobe:" not in done.stderr
