"""Conversions that lose weights, and weights that are named like training state."""

import pytest
import torch
from safetensors.torch import save_file


def with_tiny(share):
    weight = torch.randn(32, 16) * 0.02
    weight[: round(32 * share)] *= 1e-8
    return weight


@pytest.mark.parametrize(
    ("make", "dtype", "reason"),
    [
        (lambda: with_tiny(1), torch.float16, "512 of its 512 nonzero elements underflowed"),
        (lambda: with_tiny(0.5), torch.float16, "256 of its 512 nonzero elements underflowed"),
        (lambda: torch.tensor([1e-9]), torch.float16, "underflowed"),
        (lambda: torch.randn(512) * 3e-7, torch.float16, "too small for float16"),
        (lambda: torch.randn(512) * 1e-3, torch.float8_e4m3fn, "underflowed"),
    ],
)
def test_a_cast_that_underflows_is_a_difference(diff, weights, make, dtype, reason):
    weights["scale"] = make()
    cast = {name: x.to(dtype) for name, x in weights.items()}
    widened = {name: x.float() for name, x in cast.items()}
    other_half = {name: x.bfloat16() for name, x in weights.items()}
    others = [(weights, widened), (other_half, cast)] * (dtype == torch.float16)
    for a, b in (weights, cast), (cast, weights), *others:
        code, answer = diff(a, b)
        assert code == 1 and answer["counts"]["different"] == 1
    assert reason in diff(weights, cast)[1]["culprit"]["reason"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dead_channels_and_small_biases_are_an_ordinary_cast(diff, weights, dtype):
    weights |= {"conv": with_tiny(0.1), "bias": torch.randn(64) * 1e-5}
    assert diff(weights, {name: x.to(dtype) for name, x in weights.items()})[0] == 0


NAMES = """
    scheduler.betas scheduler.mlp.0.weight scheduler optimizer.gain loops.gate callbacks.table
    moment1.scale rng.scale momentum lr best_guess step norm._extra_state
""".split()


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_named_like_training_state_is_compared(diff, weights, name, tmp_path):
    sides = [weights | {name: torch.tensor([value])} for value in (0.5, 0.7)]
    assert diff(*sides)[1]["culprit"]["suspect"] == name
    for number, side in enumerate(sides):
        torch.save(side, tmp_path / f"{number}.pt")
    assert diff(tmp_path / "0.pt", tmp_path / "1.pt")[1]["culprit"]["suspect"] == name


def test_a_schedule_of_learning_rates_is_left_out_and_one_of_noise_is_not(diff, tmp_path):
    def saved(name, rate, noise):
        model = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
        model.weight.fill_(1)
        optimizer = torch.optim.SGD(model.parameters(), torch.tensor(rate))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        state["lr_scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict()
        state |= {"scheduler": {"betas": torch.tensor([noise])}, "loss": torch.tensor(rate)}
        torch.save(state, tmp_path / name)
        return tmp_path / name

    assert diff(saved("a.pt", 0.1, 1.0), saved("b.pt", 0.2, 1.0))[0] == 0
    assert diff(tmp_path / "a.pt", saved("c.pt", 0.1, 2.0))[0] == 1


def test_a_file_of_weights_that_was_not_read_rules_out_a_pass(diff, weights, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    save_file(weights, folder / "model.safetensors")
    torch.save({}, folder / "optimizer.pt")
    assert diff(weights, folder)[0] == 0
    torch.save({"w": torch.ones(2)}, folder / "value_head.bin")
    assert diff(weights, folder)[0] == 3


def test_keys_and_values_that_changed_places_in_every_layer(diff, weights):
    def renamed(key, value):
        return {n.replace(".k.", key).replace(".v.", value): x for n, x in weights.items()}

    def fused(order):
        found = dict(weights)
        for layer in range(4):
            parts = [found.pop(f"layers.{layer}.{name}.weight") for name in order]
            found[f"layers.{layer}.qkv.weight"] = torch.cat(parts)
        return found

    assert [diff(weights, x)[0] for x in (renamed(".wk.", ".wv."), fused("qkv"))] == [0, 0]
    assert [diff(weights, x)[0] for x in (renamed(".wv.", ".wk."), fused("qvk"))] == [1, 1]


def test_layers_and_statistics_that_changed_places_under_new_names(diff):
    torch.manual_seed(0)
    leaves = "running_mean", "running_var"
    weights = {f"blocks.{i}.bn.{leaf}": torch.rand(8) for i in range(3) for leaf in leaves}

    def renamed(layers=(0, 1, 2), names=leaves):
        return {
            f"stage.{2 * new}.norm.{name}": weights[f"blocks.{old}.bn.{leaf}"]
            for old, new in enumerate(layers)
            for leaf, name in zip(leaves, names, strict=True)
        }

    converted = renamed(), renamed(layers=(2, 1, 0)), renamed(names=leaves[::-1])
    assert [diff(weights, each)[0] for each in converted] == [0, 1, 1]
