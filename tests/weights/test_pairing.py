import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from trainprobe.cli.main import main
from trainprobe.compat.checkpoints import compare_checkpoints

NEW_NAMES = {
    "layers": "h",
    ".q.": ".wq.",
    ".k.": ".wk.",
    ".v.": ".wv.",
    "norm": "ln",
    "embed": "wte",
}


def renamed(weights):
    for old, new in NEW_NAMES.items():
        weights = {name.replace(old, new): x for name, x in weights.items()}
    return weights


def fused(weights, groups=1, turned=False):
    found = dict(weights)
    for layer in range(4):
        for kind in "weight", "bias":
            parts = [found.pop(f"layers.{layer}.{name}.{kind}") for name in "qkv"]
            whole = torch.cat([x.unflatten(0, (groups, -1)) for x in parts], 1).flatten(0, 1)
            found[f"layers.{layer}.qkv.{kind}"] = whole.t() if turned else whole
    return found


def cast(weights, *types):
    for dtype in types:
        weights = {name: x.to(dtype) for name, x in weights.items()}
    return weights


CONVERSIONS = {
    "bf16": (lambda w: cast(w, torch.bfloat16), {"cast"}),
    "fp8": (lambda w: cast(w, torch.float8_e4m3fn), {"cast"}),
    "widened": (lambda w: cast(w, torch.float64), {"cast"}),
    "through fp16": (lambda w: cast(w, torch.float16, torch.float32), {"cast"}),
    "wrapped": (lambda w: {f"module._orig_mod.{n}": x for n, x in w.items()}, {"renamed"}),
    "prefixed": (lambda w: {f"backbone.{n}": x for n, x in w.items()}, {"renamed"}),
    "renamed": (renamed, {"renamed"}),
    "transposed": (lambda w: {n: x.t() for n, x in w.items()}, {"transposed"}),
    "fused": (fused, {"fused"}),
    "interleaved": (lambda w: fused(w, groups=2), {"fused"}),
    "tied": (lambda w: {**w, "head.weight": w["embed.weight"]}, {"tied"}),
    "padded": (
        lambda w: {**w, "embed.weight": torch.cat([w["embed.weight"], torch.zeros(8, 16)])},
        {"padded"},
    ),
    "all at once": (
        lambda w: cast(renamed(fused(w, 2, turned=True)), torch.bfloat16),
        {"cast", "renamed", "fused", "transposed"},
    ),
}


def wrong(answer):
    return {pair["reference"] for pair in answer["pairs"] if pair["result"] != "same"}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_a_conversion_is_explained_and_hides_no_fault(diff, weights, conversion):
    convert, kinds = CONVERSIONS[conversion]
    code, answer = diff(weights, convert(weights))
    assert (code, answer["status"]) == (0, "equivalent")
    assert {kind for pair in answer["pairs"] for kind in pair["explained"]} == kinds
    assert diff(convert(weights), weights)[0] == 0

    name = "layers.2.k.weight"
    one = weights[name].clone()
    one[0, 3] += 0.01
    for fault in one, torch.randn(8, 16), weights[name] * 1.25:
        code, answer = diff(weights, convert({**weights, name: fault}))
        assert (code, wrong(answer)) == (1, {name})
    name = "layers.1.v.bias"
    assert wrong(diff(weights, convert({**weights, name: torch.ones(8)}))[1]) == {name}


@pytest.mark.parametrize("convert", [dict, renamed, fused])
@pytest.mark.parametrize("other", ["layers.1.v.weight", "layers.3.k.weight"])
def test_swapped_weights_do_not_pass_as_renamed(diff, weights, convert, other):
    name = "layers.1.k.weight"
    code, answer = diff(weights, convert({**weights, name: weights[other], other: weights[name]}))
    assert (code, wrong(answer)) == (1, {name, other})
    assert convert is fused or "holds the values of" in answer["culprit"]["reason"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x * 2, "2 times"),
        (lambda x: x * 0, "all zeros"),
        (lambda x: x.t(), "transposed, while"),
        (lambda x: x.flip(0), "same rows in another order"),
        (lambda x: x[:12], "first 12 rows are equal"),
        (lambda x: x.reshape(8, 32), "same elements in the same order"),
        (lambda x: x.index_fill(0, torch.tensor(3), torch.nan), "NaN or Inf"),
        (lambda x: torch.nextafter(x, x + 1), "bad elements"),
        (lambda x: (x * 1.01).bfloat16(), "bad elements"),
    ],
)
def test_a_difference_is_described(diff, weights, change, reason):
    name = "layers.0.o.weight"
    code, answer = diff(weights, {**weights, name: change(weights[name])})
    assert (code, wrong(answer)) == (1, {name})
    assert reason in answer["culprit"]["reason"]


def test_what_metrics_skip_is_still_a_difference(diff):
    for a, b in (-1e9, -2e9), (2**60, 2**60 + 1):
        assert diff({"x": torch.tensor([a])}, {"x": torch.tensor([b])})[0] == 1
    large = {"x": torch.tensor([1e6, 1.0])}
    assert diff(large, cast(large, torch.float16))[0] == 1


def test_a_small_step_from_round_numbers_is_no_cast(diff, weights):
    trained = {**weights, "norm.weight": 1 + torch.rand(16) / 1000}
    assert diff(weights, trained)[0] == 1
    assert diff(cast(weights, torch.bfloat16, torch.float32), trained)[0] == 0


def test_two_casts_of_one_source(diff, weights):
    assert diff(cast(weights, torch.float16), cast(weights, torch.bfloat16))[0] == 0


@pytest.mark.parametrize("name", ["layers.3.q.bias", "layers.3.norm.weight", "layers.3.o.weight"])
def test_a_lost_weight_is_not_taken_for_tied(diff, weights, name):
    weights["layers.3.o.weight"] = weights["layers.0.o.weight"]
    code, answer = diff(weights, {n: x for n, x in weights.items() if n != name})
    assert (code, wrong(answer), answer["counts"]["missing"]) == (1, {name}, 1)


def test_stacked_experts(diff):
    torch.manual_seed(0)
    names = [f"moe.{expert}.{part}" for expert in range(4) for part in ("gate", "up")]
    apart = {name: torch.randn(12, 16) for name in names}
    stacked = torch.stack(list(apart.values())).view(4, 24, 16)
    for whole in stacked, stacked.mT:
        assert diff(apart, {"moe.gate_up": whole})[0] == 0


def test_mapping(diff, weights, tmp_path):
    trained = {name.replace("layers", "h"): torch.randn_like(x) for name, x in weights.items()}
    (tmp_path / "map.yaml").write_text("h.*: layers.*\n")
    answer = diff(weights, trained, "--mapping", tmp_path / "map.yaml")[1]
    assert answer["counts"]["different"] == len(weights)
    (tmp_path / "map.yaml").write_text("layers.*: h.*\n")
    code, answer = diff(weights, trained, "--mapping", tmp_path / "map.yaml")
    assert code == 2 and "pairs no weights" in answer["error"]


def test_reports(weights, tmp_path, capsys):
    a, b = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save({**weights, "=1+1\x1b": torch.ones(1)}, a)
    torch.save({name: x + 1 for name, x in weights.items()}, b)
    tables = [f"--{kind}={tmp_path}/all.{kind}" for kind in ("csv", "xlsx", "parquet")]
    assert main(["diff-weights", str(a), str(b), *tables]) == 1
    text = capsys.readouterr().out
    assert text.startswith("DIFFERENT") and text.count("\n") < 24 and "\x1b" not in text
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == len(weights) + 1 and rows[-1]["reference"].startswith("'=")

    report = compare_checkpoints(a, b, tmp_path / "ckpt_similarity.json")
    entry = json.loads((tmp_path / "ckpt_similarity.json").read_text())["norm.weight"]
    assert entry == {"l2": 4.0, "cos": 1.0, "numel": 16, "shape": [16]}
    assert report.to_dict()["status"] == "different" and str(report) == text.rstrip()


def test_square_weights_that_a_conversion_forgot(diff, weights):
    weights |= {f"layers.{n}.mix.weight": torch.eye(16) + n * torch.rand(16, 16) for n in range(3)}

    def turned(*but):
        return {n: x if any(part in n for part in but) else x.t() for n, x in weights.items()}

    assert diff(weights, turned())[1]["status"] == "equivalent"
    assert wrong(diff(weights, turned("layers.2.q."))[1]) == {"layers.2.q.weight"}
    assert wrong(diff(weights, turned("0.o.", "1.o.", "2.o."))[1]) == {"layers.3.o.weight"}
    code, answer = diff(weights, turned(".q."))
    assert code == 0 and "layers.0.q.weight and 3 more" in answer["notes"][0]
    squares = {name: x for name, x in weights.items() if ".q.w" in name}
    one = squares | {"layers.1.q.weight": squares["layers.1.q.weight"].t()}
    assert wrong(diff(squares, one)[1]) == {"layers.1.q.weight"}


def test_a_module_named_like_training_state_is_compared(diff, weights, tmp_path):
    weights["loops.0.weight"] = torch.randn(3, 2)
    assert diff(weights, weights | {"loops.0.weight": torch.randn(3, 2)})[0] == 1
    state = {"best_val_loss": torch.ones(()), "np_state": np.random.RandomState(0).get_state()}
    state |= {"callbacks": {"average": {"embed.weight": torch.zeros(40, 16)}}}
    torch.save({"model": weights, **state}, tmp_path / "last.pt")
    assert diff(weights, tmp_path / "last.pt")[0] == 0


def test_other_weights_in_the_folder_are_named(diff, weights, tmp_path):
    (tmp_path / "saved" / "dense").mkdir(parents=True)
    for name in "model", "value_head", "dense/model":
        save_file(weights, tmp_path / "saved" / f"{name}.safetensors")
    (note,) = diff(weights, tmp_path / "saved")[1]["notes"]
    assert note.endswith("suspect's folder: dense/model.safetensors, value_head.safetensors")
