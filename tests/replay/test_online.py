"""record(check=True): what passes, what fails, and what is left unchecked."""

import gc
import subprocess
import sys

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F

import trainprobe
from support.ascend_schemas import SCHEMAS
from support.checks import command, stored
from support.toy import train
from trainprobe.replay.invocation import Invocation
from trainprobe.replay.registry import REGISTERED


def checked(folder, action):
    torch.manual_seed(0)
    with trainprobe.record([], folder, check=True):
        action()
    return dict(stored(folder))


@pytest.mark.heavy(but={"precision": ["amp-bf16"]})
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16", "amp-fp16"])
@pytest.mark.parametrize("way", [{}, {"foreach": True}, {"fused": True}])
def test_healthy_training_passes_and_is_unchanged(tmp_path, precision, way):
    settings = {"precision": precision, "optimizer": lambda p: torch.optim.AdamW(p, **way)}
    runs = [train(tmp_path / str(check), check=check, **settings) for check in (False, True)]
    assert {check.result for _, check in stored(runs[1])} == {"passed"}
    assert trainprobe.compare(*runs).status == "identical"


def test_stored_evidence_needs_no_framework(tmp_path):
    train(tmp_path, check=True, steps=1)
    code = "import sys; sys.modules['torch'] = None; from trainprobe.cli.main import main; "
    done = subprocess.run([sys.executable, "-c", code + "sys.exit(main())", "check", tmp_path])
    assert done.returncode == 0 and not (tmp_path / "check").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_ill_conditioned_and_ambiguous_calls_are_no_alarm(tmp_path, dtype):
    def action():
        x = torch.randn(40, 300).to(dtype)
        torch.cat([x, -x], 1).sum(1)
        F.layer_norm(x + 200, [300])
        torch.addcmul(x * x, x, x, value=-0.999)
        (x * 30).softmax(-1), (x * 1000).sin(), (x * 8).exp(), F.gelu(x - 6), x.round().topk(9)
        (x * 10).floor_divide(0.1), x.round().argmax(1), x > 0.1, x.log(), x.abs().pow(0.3)
        x.new_zeros(3, 300).index_put_((torch.randint(3, (40,)),), x)
        F.scaled_dot_product_attention(*[x.view(1, 2, 100, 60) * 9] * 3, is_causal=True)

    torch.manual_seed(0)
    with trainprobe.record([], tmp_path, check=True):
        action()
    assert [(n, c) for n, c in stored(tmp_path) if c.result in ("failed", "unchecked")] == []


def test_random_calls_are_listed_with_their_reason(tmp_path, capsys):
    checked(tmp_path, lambda: F.dropout(torch.ones(9)) + torch.empty(9).zero_())
    code, found = command(capsys, "check", tmp_path)
    assert code == 0 and "aten.bernoulli_: it draws random numbers" in found["notes"][0]


def test_run_with_nothing_to_check_does_not_pass(tmp_path, capsys):
    checked(tmp_path / "wide", lambda: torch.ones(3, dtype=torch.float64).sin())
    train(tmp_path / "modules", depth="modules", steps=1)
    for run in "wide", "modules":
        assert command(capsys, "check", tmp_path / run)[0] == 3


@torch.library.custom_op("online::noisy", mutates_args=())
def noisy(x: Tensor) -> Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("online::total", mutates_args=())
def total(x: Tensor, wide: bool) -> Tensor:
    return x.sum(0) if wide else sum(x.unbind(0))


@torch.library.custom_op("online::always_fp32", mutates_args=())
def always_fp32(x: Tensor) -> Tensor:
    return x.float().tanh()


@torch.library.custom_op("online::wrong_swish", mutates_args=())
def wrong_swish(x: Tensor, slope: float = 1.0) -> Tensor:
    return x * torch.sigmoid(1.01 * slope * x)


def test_custom_operator_that_draws_numbers(tmp_path):
    found = checked(tmp_path, lambda: noisy(torch.ones(5)))["online.noisy"]
    after = torch.get_rng_state()
    torch.manual_seed(0)
    noisy(torch.ones(5))
    assert found.result == "exempt" and torch.equal(after, torch.get_rng_state())


@pytest.mark.parametrize(("wide", "result"), [(True, "passed"), (False, "failed")])
def test_custom_operator_is_its_own_reference(tmp_path, wide, result):
    found = checked(tmp_path, lambda: total(torch.rand(256, 64).bfloat16(), wide))
    assert found["online.total"].result == result


def test_custom_operator_that_cannot_be_widened_does_not_pass(tmp_path):
    found = checked(tmp_path, lambda: always_fp32(torch.randn(9)))
    assert found["online.always_fp32"].result == "unchecked"


def test_registered_reference_finds_a_wrong_formula(tmp_path, monkeypatch):
    def action():
        wrong_swish(torch.randn(50))

    assert checked(tmp_path / "itself", action)["online.wrong_swish"].result == "passed"
    monkeypatch.setitem(REGISTERED, "online.wrong_swish", None)
    trainprobe.register_reference("online::wrong_swish")(lambda x, slope: F.silu(x * slope) / slope)
    assert checked(tmp_path / "formula", action)["online.wrong_swish"].result == "failed"
    with pytest.raises(trainprobe.TrainprobeError, match="namespace"):
        trainprobe.register_reference("wrong_swish")


def test_shipped_reference_judges_an_ascend_operator(tmp_path):
    def kernel(x, gamma, epsilon=1e-6):
        rstd = (x.float().square().mean(-1, keepdim=True) + forgotten * epsilon).rsqrt()
        return (x.float() * rstd * gamma).to(x.dtype), rstd

    def action():
        x = torch.randn(7, 32) / 20
        torch.ops.npu.npu_rms_norm(x.bfloat16(), torch.rand(32).bfloat16(), 1e-3)

    library = torch.library.Library("npu", "FRAGMENT")
    try:
        library.define(SCHEMAS["npu_rms_norm"])
        library.impl("npu_rms_norm", kernel, "CPU")
        for forgotten, result in (1, "passed"), (0, "failed"):
            assert checked(tmp_path / str(forgotten), action)["npu.npu_rms_norm"].result == result
    finally:
        library._destroy()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("used", ["output", "state"])
def test_lstm_on_the_cpu_is_checked(tmp_path, bias, used):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(10, 24, 2, bias=bias, batch_first=True, bidirectional=True)
    x, state = torch.randn(5, 40, 10), torch.randn(2, 4, 5, 24).unbind()
    with trainprobe.record(lstm, tmp_path, check=True):
        out, (h, c) = lstm(x, state)
        (out if used == "output" else h * c).square().sum().backward()
    assert [(n, c) for n, c in stored(tmp_path) if c.result != "passed"] == []


def test_compiled_code_does_not_pass(tmp_path, capsys):
    model = torch.compile(torch.nn.Linear(4, 4), backend="eager")
    with trainprobe.record(model, tmp_path, check=True):
        model(torch.randn(3, 4)).square().mean().backward()
    code, found = command(capsys, "check", tmp_path)
    assert code == 3 and "compiled" in found["gaps"][0]


def test_no_copy_waits_for_the_garbage_collector(tmp_path):
    """Trainers switch it off, and a check's copies are several times the model's size."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    optimizer = torch.optim.AdamW(model.parameters())
    with trainprobe.record(model, tmp_path, check=True):
        for flags in 0, gc.DEBUG_SAVEALL:  # the first step imports
            gc.collect()
            gc.set_debug(flags)
            model(torch.randn(4, 8)).square().sum().backward()
            optimizer.step()
        gc.collect()
        gc.set_debug(0)
    held = [each for each in gc.garbage if type(each) in (Tensor, Invocation)]
    gc.garbage.clear()
    assert not held
