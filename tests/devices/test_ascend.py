"""What is peculiar to Ascend, on small models."""

import json

import pytest
import torch

import trainprobe
from support.processes import python, warm
from support.runs import calls, steps_of
from trainprobe.capture.torch.settings import reduced_precision

pytestmark = [warm, pytest.mark.stand_in]

SCRIPT = """
import contextlib, json, sys, warnings, torch, trainprobe
from torch import nn
from support.stand_in_device import DEV, KERNELS, skip_trials
from support.vendors.ascend import DTYPES, FRACTAL_NZ, ascend, npu
from support.vendors.cuda import cuda
from trainprobe.capture.device import scan, trials

found = {"unlisted": sorted(scan.OPERATORS - DTYPES.keys()), "refused": []}
with ascend():
    for dtype in "float32", "bfloat16", "bool", "int64", "float64":
        try:
            trials.check("operators", DEV, dtype)
        except RuntimeError:
            found["refused"].append(dtype)
skip_trials()

def train(name, vendor, after, prepare=lambda model: None, **options):
    torch.manual_seed(0)
    device = "cpu" if vendor is contextlib.nullcontext else DEV
    with vendor():
        model, x = nn.Linear(24, 20).to(device), torch.randn(5, 24).to(device)
        prepare(model)
        with trainprobe.record(model, f"{sys.argv[1]}/{name}", **options):
            after(model(x)).square().sum().backward()
    found[name] = model.bias.grad.cpu().tolist()

for name, vendor in ("cpu", contextlib.nullcontext), ("ascend", ascend):
    train(f"dropout {name}", vendor, lambda y: nn.functional.dropout(y, 0.3), random_on_cpu=True)
    native = lambda y: torch.native_dropout(y, 0.3, True)[0]
    train(f"native {name}", vendor, native, random_on_cpu=True)

def in_blocks(model):
    model.weight = nn.Parameter(npu._npu_format_cast(model.weight.detach(), FRACTAL_NZ))

train("plain", cuda, lambda y: y.half().float())
cast = lambda y: npu._npu_dtype_cast(npu._npu_format_cast(y, FRACTAL_NZ), torch.float16).float()
train("blocks", ascend, cast, in_blocks)
for name in "eye", "eye again":
    train(name, ascend, lambda y: y @ torch.eye(20, device=DEV))

def hand_over(y):
    y.record_stream(torch.Stream("cpu"))
    return y

KERNELS[torch.ops.aten.record_stream.default] = lambda *_: None
train("stream", cuda, hand_over)

library = torch.library.Library("npu", "FRAGMENT")
library.define("npu_noise(Tensor self) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
KERNELS[npu.npu_noise.default] = torch.rand_like
with warnings.catch_warnings(record=True) as caught:
    train("noise", ascend, lambda y: y + npu.npu_noise(y.detach()), random_on_cpu=True)
found["warnings"] = [str(each.message) for each in caught]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ascend")
    return folder, json.loads(python("-c", SCRIPT, folder).stdout)


@pytest.mark.heavy
def test_it_has_the_plain_operators_for_all_but_float64(scenes):
    assert scenes[1]["refused"] == ["float64"]
    # Its table of dtypes lists no limit for these, or none that is checked.
    unlisted = "__lshift__ __rshift__ _to_copy copy_ masked_fill new_full new_ones rsub where"
    assert scenes[1]["unlisted"] == unlisted.split()


@pytest.mark.heavy
@pytest.mark.parametrize("call", ["dropout", "native"])
def test_random_on_cpu_gives_its_backward_a_packed_mask(scenes, call):
    folder, found = scenes
    for other in "dropout cpu", "native cpu":  # the second is what CUDA runs
        assert found[f"{call} ascend"] == pytest.approx(found[other], rel=1e-5)
        verdict = trainprobe.compare(folder / other, folder / f"{call} ascend")
        assert verdict.passed, verdict


@pytest.mark.heavy
def test_a_draw_without_a_cpu_kernel_stays_on_the_device(scenes):
    (warning,) = scenes[1]["warnings"]
    assert "npu.npu_noise.default draws its random numbers on the device" in warning


@pytest.mark.heavy
@pytest.mark.parametrize("names", [("plain", "blocks"), ("eye", "eye again")], ids=str)
def test_casts_and_resized_results_change_no_value(scenes, names):
    verdict = trainprobe.compare(*(scenes[0] / name for name in names))
    assert verdict.status == "identical", verdict


@pytest.mark.heavy
def test_record_stream_is_no_write(scenes):
    (step,) = steps_of(scenes[0] / "stream")
    assert calls(step, "aten.addmm") and not calls(step, "aten.record_stream")


@pytest.mark.parametrize(
    ("settings", "is_reduced"),
    [
        ({"allow_hf32": True}, True),
        ({"allow_hf32": False}, False),
        ({"allow_hf32": False, "cube_math_type": 3}, True),
        ({"allow_hf32": True, "cube_math_type": 0}, False),
    ],
)
def test_its_switches_answer_none_to_other_names(monkeypatch, settings, is_reduced):
    switch = type("Switch", (), {"__getattr__": lambda _, name: settings.get(name)})()
    monkeypatch.setattr(torch, "npu", type("npu", (), {"matmul": switch}), raising=False)
    assert ("npu.matmul" in reduced_precision()) == is_reduced
