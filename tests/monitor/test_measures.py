import copy
import math
import pickle

import pytest
import torch
from pytest import approx
from torch import nn

import trainprobe
from support.long_runs import Stored, loss_of, monitored, network, train, trend
from support.processes import python, warm
from trainprobe.capture.torch.monitor import parameters

pytestmark = [warm, pytest.mark.filterwarnings("error::UserWarning")]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))

    def forward(self, x):
        x = torch.utils.checkpoint.checkpoint(self.layer, x.view(4, 4, 8), use_reentrant=False)
        return self.head(x).view(16, 2)


@pytest.mark.parametrize(
    "build", [network, Encoder, lambda: torch.compile(network(), backend="aot_eager")]
)
def test_the_training_and_its_random_state_stay_as_they_are(build, tmp_path):
    plain = build()
    train(plain, torch.optim.AdamW(plain.parameters(), 1e-3), 4)
    state, softmax = torch.get_rng_state(), torch.Tensor.softmax
    careless = {"careless": lambda tensor: tensor.mul_(torch.rand(())).sum()}
    watched = monitored(tmp_path, model=build(), measures="all", metrics=careless)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert Stored(tmp_path).steps == [0, 1, 2, 3]
    assert torch.Tensor.softmax is softmax and not nn.modules.module._global_forward_hooks


def test_values_equal_those_worked_out_by_hand(tmp_path):
    model, wanted = network(), {}
    optimizer, weight = torch.optim.AdamW(model.parameters(), 1e-2), model[3].weight
    with trainprobe.monitor(model, optimizer, tmp_path, measures="all", metrics={"sum": torch.sum}):
        train(model, optimizer, 2)
        optimizer.zero_grad()
        for micro in range(2):
            hidden = model[3](given := model[:3](torch.randn(2, 5, 8)))
            loss = model[4:](hidden).sum()
            outer, own = torch.autograd.grad(loss, (hidden, given), retain_graph=True)
            loss.backward()
            wanted["activation", "3.output", micro] = hidden.norm()
            wanted["activation_gradient", "3.output", micro] = outer.norm()
            wanted["activation_gradient", "3.input", micro] = own.norm()
            wanted["micro_gradient", "3.weight", micro] = (
                outer.flatten(0, 1).T @ given.flatten(0, 1)
            ).norm()
        wanted["activation", "3.input", 1, "spread"] = given.std(-1, correction=0).mean()
        cosines = torch.cosine_similarity(hidden[:, None], hidden[:, :, None], dim=-1)
        wanted["activation", "3.output", 1, "token_similarity"] = (cosines.sum() - 10) / 40
        wanted["local_gradient", "3.weight"] = weight.grad.norm()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        weight.grad[0] = 1e-9
        gradient, state, before = weight.grad, optimizer.state[weight], weight.detach().clone()
        wanted["gradient", "3.weight"] = gradient.norm()
        wanted["gradient", "3.weight", 0, "sum"] = gradient.sum()
        wanted["gradient", "3.weight", 0, "underflow_fp16"] = (gradient.half() == 0).float().mean()
        wanted["gradient", "3.weight", 0, "(0, 1e-06]"] = (
            ((gradient > 0) & (gradient <= 1e-6)).float().mean()
        )
        wanted["gradient", "3.weight", 0, "agreement"] = (
            (gradient * state["exp_avg"] > 0).float().mean()
        )
        optimizer.step()
    singular = torch.linalg.svdvals(weight)
    wanted["weight", "3.weight", 0, "spectral_norm"] = singular[0]
    wanted["weight", "3.weight", 0, "stable_rank"] = singular.square().sum() / singular[0] ** 2
    wanted["exp_avg_sq", "3.weight"], wanted["weight_before", "3.weight"] = (
        state["exp_avg_sq"].norm(),
        before.norm(),
    )
    stored = Stored(tmp_path)
    for key, value in wanted.items():
        assert stored(*key)[-1] == approx(value.item(), rel=0.01 if key[0] == "weight" else 1e-4), (
            key
        )
    update = ((weight - before).norm() / weight.norm()).item()
    assert stored("weight", "3.weight", 0, "update")[-1] == approx(update, rel=0.3)


@pytest.mark.parametrize("way", ["fused", "eager", "core"])
def test_attention_entropy(way, tmp_path):
    class Attention(nn.Linear):
        def forward(self, query, key):
            q, k = (x.permute(1, 2, 0, 3) for x in (query, key))
            scores = q @ k.mT + torch.full((4, 4), -math.inf).triu(1)
            if way == "fused":
                return (
                    nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True) + self.bias
                )
            return (
                nn.functional.softmax(scores, -1) if way == "eager" else scores.exp()
            ) + self.bias

    model = Attention(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with trainprobe.monitor(model, optimizer, tmp_path, measures="attention"):
        model(torch.zeros(4, 3, 2, 8), torch.randn(4, 3, 2, 8)).sum().backward()
        optimizer.step()
    stored = Stored(tmp_path)
    assert stored("activation", "scores", 0, "entropy") == approx([math.log(24) / 4])
    assert stored("activation", "scores", 0, "softmax_max") == approx([25 / 48])


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_is_undone_and_its_skips_raise_no_alert(fused, tmp_path):
    model, norms = network(), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    with trainprobe.monitor(model, optimizer, tmp_path, measures="default,activation_gradients"):
        for step in range(14):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                scaler.scale(loss_of(model, step)).backward()
            norms.append(model[5].weight.grad.norm().item() / scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
    stored = Stored(tmp_path)
    assert stored.steps == list(range(14))
    assert stored.block.skipped[0] and not stored.block.skipped[-1]
    for kind in "local_gradient", "gradient":
        assert stored(kind, "5.weight")[-1] == approx(norms[-1])
    assert trend(tmp_path)["status"] == "healthy"


class MasterWeights:
    """As in Megatron: gradients are summed in `main_grad`, and fp32 copies are updated."""

    def __init__(self, model):
        self.pairs = [(p, p.detach().float()) for p in model.parameters()]
        self.optimizer = torch.optim.Adam([master for _, master in self.pairs])
        self.nodes = [p.expand_as(p).grad_fn.next_functions[0][0] for p, _ in self.pairs]
        for node, (parameter, master) in zip(self.nodes, self.pairs, strict=True):
            parameter.main_param, parameter.main_grad = master, torch.zeros_like(master)
            node.register_hook(lambda *_, p=parameter: self.accumulate(p))

    def accumulate(self, parameter):
        parameter.main_grad += parameter.grad
        parameter.grad = None

    def step(self):
        for parameter, master in self.pairs:
            master.grad = parameter.main_grad
        self.optimizer.step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master)


@pytest.mark.parametrize("is_given", [True, False])
def test_main_grad_behind_a_wrapped_optimizer(is_given, tmp_path):
    model = network().bfloat16()
    optimizer = MasterWeights(model)
    given = (model, optimizer) if is_given else (None, None)
    with trainprobe.monitor(*given, tmp_path, measures="default,moments"):
        for _ in range(2):
            for _ in range(2):
                model(torch.randn(4, 8).bfloat16()).sum().backward()
            optimizer.step()
    stored, weight = Stored(tmp_path), model[0].weight
    for kind in "local_gradient", "gradient":
        assert stored(kind, "0.weight")[-1] == approx(weight.main_grad.norm().item())
    moment = optimizer.optimizer.state[weight.main_param]["exp_avg"]
    assert stored("exp_avg", "0.weight")[-1] == approx(moment.norm().item())
    assert len(stored.names("weight")) == 8


def test_flat_tensors_of_an_unknown_trainer(tmp_path):
    model, flats = network(), [torch.ones(n, requires_grad=True) for n in (3, 4)]
    optimizer = torch.optim.Adam([{"params": [flat]} for flat in flats])
    with trainprobe.monitor(model, optimizer, tmp_path):
        for step in range(3):
            loss_of(model, step).backward()
            model.zero_grad()
            for flat in flats:
                flat.grad = torch.ones_like(flat)
            optimizer.step()
    stored = Stored(tmp_path)
    assert (stored.steps, stored("gradient", "optimizer.1.0")) == ([0, 1, 2], [2, 2, 2])
    (note,) = trend(tmp_path)["notes"]
    assert "cannot be named" in note


def test_a_matrix_of_zeros_has_rank_zero(tmp_path):
    nn.init.zeros_((model := network())[3].weight)
    monitored(tmp_path, 1, model=model, lr=0, measures="weights,spectrum")
    assert Stored(tmp_path)("weight", "3.weight", 0, "stable_rank") == [0]


def test_two_optimizers_share_a_step(tmp_path):
    model = network()
    optimizers = [torch.optim.SGD(part.parameters()) for part in (model[:2], model[2:])]
    with trainprobe.monitor(model, optimizers, tmp_path):
        for step in range(3):
            loss_of(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    stored = Stored(tmp_path)
    assert stored.steps == [0, 1, 2]
    assert all(stored("gradient", "0.weight") + stored("gradient", "5.weight"))


def test_updates_by_hand(tmp_path):
    model = network()
    with trainprobe.monitor(model, None, tmp_path) as run:
        for step in range(3):
            (loss := loss_of(model, step)).backward()
            run.log("loss", loss)
            run.step()
    stored = Stored(tmp_path)
    assert stored("gradient", "0.bias")[2] == approx(model[0].bias.grad.norm().item())
    assert stored("value", "loss")[2] == approx(loss.item())


def test_a_watched_model_can_be_copied_and_pickled(tmp_path):
    def copy_it(step, model):
        loss_of(copy.deepcopy(model), step).backward()
        assert b"trainprobe" not in pickle.dumps(model)

    monitored(tmp_path, 2, copy_it, measures="all")
    assert not any(key.micro for key in Stored(tmp_path).keys)


ON_A_DEVICE = """
import sys, torch, trainprobe
from support.long_runs import Stored
from support.stand_in_device import DEV, TRAFFIC, skip_trials
skip_trials()
for device in "cpu", DEV:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 80), torch.nn.Tanh()).to(device)
    optimizer, data = torch.optim.SGD(model.parameters()), torch.randn(3, 4).to(device)
    with trainprobe.monitor(model, optimizer, f"{sys.argv[1]}/{device}", measures="all"):
        for _ in range(2):
            TRAFFIC.reset()
            model(data).sum().backward()
            assert not (TRAFFIC.host_reads or TRAFFIC.host_copies)
            optimizer.step()
host, other = (Stored(f"{sys.argv[1]}/{device}") for device in ("cpu", DEV))
assert host.keys == other.keys and other.steps == [0, 1]
norms = (each.block.rows["norm"].copy() for each in (host, other))
torch.testing.assert_close(*norms, rtol=1e-4, atol=1e-7)
"""


@pytest.mark.stand_in
def test_a_device_gives_the_same_rows_and_is_not_waited_for_within_a_step(tmp_path):
    python("-c", ON_A_DEVICE, tmp_path)


@pytest.mark.parametrize(
    ("switch", "layer", "is_tf32"),
    [
        ("cpu.conv", nn.Linear(8, 8), False),
        ("cpu.conv", nn.Conv1d(16, 16, 1), True),
        ("cpu.matmul", nn.Linear(8, 8), True),
    ],
)
def test_tf32_counts_only_where_the_model_uses_it(tmp_path, monkeypatch, switch, layer, is_tf32):
    monkeypatch.setattr(parameters, "reduced_precision", lambda: [switch])
    monitored(tmp_path, model=nn.Sequential(layer, network()))
    assert (Stored(tmp_path)("value", "", metric="roundoff")[0] > 1e-4) == is_tf32
