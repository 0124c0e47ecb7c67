"""Each update is judged from its own gradient and state."""

from functools import partial

import pytest
import torch
from torch import nn

from support.optimizers import HandAdam, HandSGD, KahanSGD, Lamb
from support.toy import Toy, compare

small = partial(Toy, 1)
momentum = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
fused = partial(torch.optim.AdamW, lr=1e-3, fused=True)
foreach = partial(torch.optim.AdamW, lr=1e-3, foreach=True)
plain = partial(torch.optim.AdamW, lr=1e-3)


def pair(tmp_path, reference, suspect, precision="amp-bf16", steps=3, **options):
    ours = {"optimizer": suspect, "precision": precision, **options.pop("suspect_only", {})}
    return compare(tmp_path, ours, {"optimizer": reference}, build=small, steps=steps, **options)


@pytest.mark.heavy(but={"precision": ["amp-bf16"], "reference": [plain]})
@pytest.mark.parametrize("precision", ["fp32", "amp-bf16", "bf16"])
@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        (plain, HandAdam),
        (HandAdam, plain),
        (fused, HandAdam),
        (foreach, partial(HandAdam, master=True)),
        (momentum, HandSGD),
        (HandSGD, momentum),
        (Lamb, partial(Lamb, rewritten=True)),
    ],
)
def test_another_spelling_of_an_optimizer_passes(tmp_path, reference, suspect, precision):
    verdict = pair(tmp_path, reference, suspect, precision, steps=4)
    assert verdict.passed, verdict


@pytest.mark.heavy(but={"reference": [plain], "fault": ["stuck count"], "precision": ["amp-bf16"]})
@pytest.mark.parametrize("precision", ["fp32", "amp-bf16", "bf16"])
@pytest.mark.parametrize("reference", [plain, fused])
@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("stuck count", 1),
        ("other beta", 1),
        ("coupled decay", 0),
        ("eps in the root", 0),
        ("one weight", 0),
    ],
)
def test_a_wrong_formula_is_found_in_any_precision(tmp_path, reference, fault, step, precision):
    suspect = partial(HandAdam, fault=fault, master=precision == "bf16")
    culprit = pair(tmp_path, reference, suspect, precision).culprit
    assert (culprit.kind, culprit.phase, culprit.step) == ("update rule", "optimizer", step)
    assert fault != "one weight" or "the update of blocks.0.up.weight is 1.05" in culprit.reason


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("reference", "suspect", "options"),
    [
        (momentum, partial(HandSGD, fault="dampened"), {}),
        (Lamb, partial(Lamb, factor=1.2, rewritten=True), {}),
        (plain, partial(HandAdam, lr=1.3e-3), {"depth": "modules"}),
    ],
)
def test_an_update_of_another_size_is_found(tmp_path, reference, suspect, options):
    culprit = pair(tmp_path, reference, suspect, **options).culprit
    assert (culprit.kind, culprit.phase, culprit.step) == ("update rule", "optimizer", 0)


@pytest.mark.heavy
@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_a_learning_rate_in_a_tensor_is_compared(tmp_path, factor):
    optimizers = (partial(fused, lr=torch.tensor(1e-3 * each)) for each in (1, factor))
    verdict = pair(tmp_path, *optimizers)
    assert verdict.passed if factor == 1 else verdict.culprit.phase == "optimizer", verdict


class Gated(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 16), nn.Linear(24, 5)
        gate, up = (nn.Linear(16, 24, bias=False) for _ in range(2))
        self.parts = nn.ModuleDict({"gate": gate, "up": up})
        if is_fused:
            self.parts = nn.ModuleDict({"gate_up": nn.Linear(16, 48, bias=False)})
            self.parts["gate_up"].weight.data = torch.cat([gate.weight, up.weight]).detach()

    def forward(self, x):
        x = self.embed(x)
        gate, up = torch.cat([part(x) for part in self.parts.values()], -1).chunk(2, -1)
        return self.head(gate.sigmoid() * up)


@pytest.mark.heavy
@pytest.mark.parametrize("factor", [1.0, 1.3])
def test_the_update_of_a_fused_weight_is_judged_by_its_parts(tmp_path, factor):
    def optimizer(weights):
        rates = [(each, 1e-3 * (factor if len(each) == 48 else 1)) for each in weights]
        return torch.optim.AdamW([{"params": [each], "lr": rate} for each, rate in rates])

    def build(is_fused):
        model = Gated(is_fused)
        torch.manual_seed(2)  # the same batches for both
        return model

    suspect = {"build": partial(build, True), "precision": "amp-bf16"}
    verdict = compare(tmp_path, suspect, {"build": partial(build, False)}, optimizer=optimizer)
    assert verdict.passed if factor == 1 else verdict.culprit.phase == "optimizer", verdict


def losing(what):
    def backward(loss, optimizer):
        loss.backward()
        if any(state["step"] == 2 for state in optimizer.state.values()):
            what(optimizer.state)
        optimizer.step()

    return {"backward": backward}


def zero_means(state):
    for each in state.values():
        each["exp_avg"].zero_()


@pytest.mark.heavy(but={"what": [dict.clear], "first": [0]})
@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize(
    ("what", "words"),
    [(dict.clear, "empty here, at step 2 in the reference"), (zero_means, "exp_avg is zero here")],
)
def test_lost_state_is_named(tmp_path, what, words, first):
    options = {"suspect_only": losing(what), "steps_recorded": range(first, 3)}
    culprit = pair(tmp_path, plain, plain, **options).culprit
    assert (culprit.kind, culprit.step) == ("lost state", 2)
    assert words in culprit.reason


@pytest.mark.heavy(but={"depth": ["modules"]})
@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_master_weights_that_are_copied_back_pass(tmp_path, depth):
    masters = {}

    def optimizer(weights):
        masters.update({each: each.detach().float() for each in weights})
        return plain(list(masters.values()))

    def backward(loss, optimizer):
        loss.backward()
        for weight, master in masters.items():
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        for weight, master in masters.items():
            weight.detach().copy_(master)

    options = {"suspect_only": {"backward": backward}, "depth": depth}
    verdict = pair(tmp_path, plain, optimizer, "bf16", **options)
    assert verdict.passed, verdict


slow = partial(torch.optim.AdamW, lr=1e-4)


def test_a_weight_whose_updates_round_away_is_a_finding(tmp_path):
    culprit = pair(tmp_path, slow, slow, "bf16", steps=5).culprit
    assert (culprit.kind, culprit.step) == ("lost updates", 4)
    assert "blocks.0.norm.weight has not moved in 5 updates" in culprit.reason


@pytest.mark.heavy
def test_over_fewer_updates_it_is_a_note(tmp_path):
    verdict = pair(tmp_path, slow, slow, "bf16", steps=4)
    assert verdict.passed
    assert "blocks.0.norm.weight has not moved in 4 updates" in str(verdict)


@pytest.mark.heavy
def test_lost_updates_come_after_any_other_cause(tmp_path):
    late = {"data": lambda step, x: x.flip(0) if step == 6 else x}
    found = pair(tmp_path, slow, slow, "bf16", steps=7, suspect_only=late).to_dict()
    kinds = [each["kind"] for each in (found["culprit"], *found["further"])]
    assert kinds == ["input data", "lost updates"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        (slow, partial(HandAdam, lr=1e-4, master=True)),
        (partial(torch.optim.SGD, lr=1e-3), partial(KahanSGD, lr=1e-3)),
    ],
)
def test_a_weight_may_stand_still_if_its_updates_are_kept(tmp_path, reference, suspect):
    verdict = pair(tmp_path, reference, suspect, "bf16", steps=7)
    assert verdict.passed, verdict


def grouped(is_spared, settings=(("weight_decay", 0.0),), **options):
    def optimizer(weights):
        groups = [{"params": []}, {"params": [], **dict(settings)}]
        for number, weight in enumerate(weights):
            groups[is_spared(number, weight)]["params"].append(weight)
        return torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.1, **options)

    return optimizer


def is_vector(number, weight):
    return weight.dim() == 1


def is_bias(number, weight):
    return weight.dim() == 1 and number != 2


@pytest.mark.heavy(but={"options": [{}], "is_spared": [is_bias], "precision": ["amp-bf16"]})
@pytest.mark.parametrize("precision", ["fp32", "amp-bf16", "bf16"])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("is_spared", [is_bias, lambda *_: False], ids=["a gain", "none"])
def test_a_weight_in_another_group_is_named(tmp_path, is_spared, options, precision):
    optimizers = grouped(is_vector, **options), grouped(is_spared, **options)
    culprit = pair(tmp_path, *optimizers, precision, steps=1).culprit
    assert (culprit.kind, culprit.phase) == ("setting", "optimizer")
    assert "is in a group whose weight_decay is 0.1 here and 0 in the" in culprit.reason
    assert is_spared is not is_bias or culprit.reason.startswith("blocks.0.norm.weight is")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        (grouped(is_vector), grouped(is_vector, foreach=True)),
        (grouped(is_vector, fused=True), grouped(is_vector)),
        (grouped(is_vector, ()), grouped(is_bias, ())),
        (grouped(is_vector, [("tag", 1)]), grouped(is_bias, [("tag", 1)])),
    ],
)
def test_other_groups_with_the_same_settings_pass(tmp_path, reference, suspect):
    verdict = pair(tmp_path, reference, suspect)
    assert verdict.passed, verdict
