"""Weights that differ and are no fault: in another order, widened, or drifted by noise."""

from functools import partial

import pytest
import torch
from torch import nn

import trainprobe
from support.toy import WIDTH, Toy, compare, rewrite

ORDER = torch.randperm(2 * WIDTH, generator=torch.Generator().manual_seed(0))


def permuted(model, readers=True):
    block = model.blocks[0]
    block.up.weight.data, block.up.bias.data = block.up.weight[ORDER], block.up.bias[ORDER]
    if readers:
        block.down.weight.data = block.down.weight[:, ORDER]


def transposed(model):
    layer = model.blocks[0].up
    layer.weight = nn.Parameter(layer.weight.T.contiguous())
    rewrite(layer, lambda self, x: x @ self.weight + self.bias)


precisions = pytest.mark.parametrize("precision", ["fp32", "amp-bf16", "bf16"])


@pytest.mark.heavy(but={"precision": ["amp-bf16"], "change": [permuted]})
@precisions
@pytest.mark.parametrize("change", [permuted, transposed])
def test_weights_may_change_their_order_along_with_their_readers(tmp_path, change, precision):
    verdict = compare(tmp_path, {"change": change, "precision": precision}, steps=3)
    assert verdict.passed, verdict
    assert "blocks.0.up.weight holds the reference's values in another order" in str(verdict)


@pytest.mark.heavy(but={"precision": ["bf16"]})
@precisions
def test_but_not_without_them(tmp_path, precision):
    change = partial(permuted, readers=False)
    culprit = compare(tmp_path, {"change": change, "precision": precision}).culprit
    assert (culprit.module, culprit.phase) == ("blocks.0.up", "parameter")


@pytest.mark.heavy
def test_a_fault_beside_permuted_weights_is_placed(tmp_path):
    def change(model):
        permuted(model)
        model.blocks[1].norm.eps = 1e-3

    assert compare(tmp_path, {"change": change}).culprit.module == "blocks.1.norm"


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base, self.down = layer, nn.Linear(layer.in_features, 4, bias=False)
        self.up = nn.Linear(4, layer.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x.float())).to(x.dtype)


def adapt(model, name):
    setattr(model.blocks[0], name, Adapted(getattr(model.blocks[0], name)))


@pytest.mark.heavy
def test_an_adapter_on_another_layer_is_named(tmp_path):
    theirs, ours = ({"change": partial(adapt, name=name)} for name in ("up", "down"))
    reason = compare(tmp_path, ours, theirs).culprit.reason
    assert "is on blocks.0.down here, and on blocks.0.up in the reference" in reason


@pytest.mark.heavy
@pytest.mark.parametrize("base", [torch.bfloat16, torch.float32])
def test_an_adapter_may_have_been_rounded_only_to_its_bases_dtype(tmp_path, base):
    for name, dtype in ("reference", torch.float32), ("suspect", torch.bfloat16):
        torch.manual_seed(0)
        model = Adapted(nn.Linear(16, 16)).to(dtype).float()
        model.base.to(base if name == "suspect" else dtype)
        x = torch.randn(8, 16).to(model.base.weight.dtype)
        with trainprobe.record(model, tmp_path / name):
            model(x).float().square().mean().backward()
    verdict = trainprobe.compare(tmp_path / "reference", tmp_path / "suspect")
    assert verdict.status == ("rounding" if base == torch.bfloat16 else "diverged")


@pytest.mark.heavy
def test_a_late_recording_allows_for_noise_in_part_of_a_fused_bias(tmp_path):
    def build():
        attention = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.0, "gelu")
        return nn.Sequential(nn.Linear(8, WIDTH), attention, nn.Linear(WIDTH, 5))

    options = {"build": build, "steps": 41, "steps_recorded": 40}
    assert compare(tmp_path, {"precision": "amp-bf16"}, **options).culprit is None


def test_other_labels_are_no_choice_of_roundings(tmp_path):
    for name, dtype in ("reference", torch.float32), ("suspect", torch.bfloat16):
        torch.manual_seed(0)
        model, x, labels = Toy(1).to(dtype), torch.randn(24, 8).to(dtype), torch.randint(5, (24,))
        labels[0] = (labels[0] + (name == "suspect")) % 5
        with trainprobe.record(model, tmp_path / name):
            nn.functional.cross_entropy(model(x).float(), labels).backward()
    verdict = trainprobe.compare(tmp_path / "reference", tmp_path / "suspect")
    assert verdict.culprit.kind == "input data"
