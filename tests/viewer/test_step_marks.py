"""The marks and the map of tokens that a page holds, against the verdict and the table."""

import base64
import json

import numpy as np
import pytest
import torch
from torch import nn

import trainprobe
from support.decoder import Decoder, decoded, left_padded, packed, padded, recorded, texts, whole
from support.pages import as_rank, calls_in, causes_in_table, contents, written


def compared(folder, *runs):
    """The page's index and answers, and the table's causes."""
    page = written(folder / "p.html", "compare", *runs, "--csv", folder / "t.csv")
    return *contents(page), causes_in_table(folder / "t.csv")


def causes_on_page(index, parts):
    steps = {tuple(map(int, k.split("/")[1:])): v for k, v in parts.items() if k[:4] == "step"}
    found = {
        at: {c for c, x in enumerate(step["sides"][0]["state"]) if index["states"][x][1] == "cause"}
        for at, step in steps.items()
    }
    return {at: calls for at, calls in found.items() if calls}


def errors_of(token_map):
    errors = np.frombuffer(base64.b64decode(token_map["errors"]), "<f4")
    return errors.reshape(len(token_map["rows"]), len(token_map["columns"]))


def train(folder, model, work, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with trainprobe.record(model, folder, **options):
        for _ in range(2):
            optimizer.zero_grad()
            work(model)
            optimizer.step()
    return folder


def test_other_code_is_a_cause_again_in_the_next_step(tmp_path):
    for name, activation in ("a", nn.SiLU()), ("b", nn.GELU()):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), activation, nn.Linear(8, 8))
        train(tmp_path / name, model, lambda m: m(torch.randn(4, 8)).square().sum().backward())
    index, parts, in_table = compared(tmp_path, tmp_path / "a", tmp_path / "b")
    assert causes_on_page(index, parts) == in_table and len(index["culprits"]) == 1
    for step in "01":
        assert calls_in(index, parts[f"step/0/{step}"]["sides"][0], "cause") == [("1", "aten.gelu")]


@pytest.mark.parametrize("world_size", [1, 2])  # of a larger job, each step is compared again
def test_other_batches_are_marked_by_token_and_have_only_the_verdicts_cause(tmp_path, world_size):
    def together(model):
        ids = torch.cat(texts())[None]
        positions = torch.cat([torch.arange(len(each)) for each in texts()])[None]
        model(ids, position_ids=positions).square().sum().backward()

    def apart(model):
        ids, mask = padded(texts())
        model(ids, mask)[mask > 0].square().sum().backward()

    with as_rank(0, world_size):
        reference = train(tmp_path / "a", Decoder(), apart, per_token=True)
        suspect = train(tmp_path / "b", Decoder("no mask"), together, per_token=True)
    index, parts, in_table = compared(tmp_path, reference, suspect)
    assert causes_on_page(index, parts) == in_table == {(0, 0): {index["culprits"][0]["call"]}}
    first, second = (parts[f"step/0/{step}"] for step in "01")
    side = first["sides"][0]
    assert len(first["modulePairs"]) == len(side["modules"])
    assert ("blocks.0", "Block output") in calls_in(index, side, "agrees")
    assert ("head", "weight") in calls_in(index, side, "agrees")
    assert ("head", "Linear output") in calls_in(index, side, "victim")
    assert ("head", "aten.addmm") in calls_in(index, side, "unchecked")
    # The wrong update has moved all weights, which is no rounding.
    assert ("blocks.0", "Block output") in calls_in(index, second["sides"][0], "victim")


def test_many_tokens_share_columns_that_keep_the_verdicts_worst(tmp_path):
    def spoil(module, args, out):
        out[0, 300 + 123] *= -1

    model, sequences = Decoder(), texts((300, 400))
    model.blocks[0].mlp[2].register_forward_hook(spoil)
    runs = (
        recorded(tmp_path / "a", whole, None, sequences),
        recorded(tmp_path / "b", packed, model, sequences),
    )
    culprit, found = trainprobe.compare(*runs).culprit, compared(tmp_path, *runs)[1]["tokens/0/0"]
    errors = errors_of(found)
    assert len(found["columns"]) < 300 and sum(x["tokens"] for x in found["columns"]) == 700
    ((row, column), *_), columns = np.argwhere(errors > 0.01), set(np.nonzero(errors > 0.01)[1])
    assert errors[row, column] == pytest.approx(culprit.error_out, rel=1e-5)
    assert found["rows"][row]["calls"][column] == culprit.call
    first, last = (found["columns"][min(columns)][end] for end in ("first", "last"))
    assert first[0] == last[0] == 1 and first[1] <= 123 <= last[1]
    assert found["worst"] == column


@pytest.mark.parametrize("depth", ["operators", "modules"])
def test_the_verdict_counts_what_the_page_shows_as_compared(tmp_path, depth):
    runs = [recorded(tmp_path / work.__name__, work, depth=depth) for work in (whole, packed)]
    coverage = trainprobe.compare(*runs).to_dict()["coverage"]
    index, parts, _ = compared(tmp_path, *runs)
    side = parts["step/0/0"]["sides"][0]
    agreeing = {c for c, state in enumerate(side["state"]) if index["states"][state][1] == "agrees"}
    assert coverage["compared"] == len(agreeing & set(side["counted"]))
    others = [side["signatures"][side["signature"][c]] for c in agreeing - set(side["counted"])]
    assert coverage["boundaries"] == sum(each["tensorName"] is None for each in others) > 0
    assert f"{coverage['boundaries']} module inputs, outputs or gradients" in index["coverage"]


def test_nan_in_both_runs_is_no_agreement(tmp_path):
    model = Decoder()
    model.head.bias.data[0] = torch.nan
    runs = recorded(tmp_path / "a", whole, model), recorded(tmp_path / "b", left_padded, model)
    errors = errors_of(compared(tmp_path, *runs)[1]["tokens/0/0"])
    assert np.isposinf(errors[-1]).all() and (errors[0] < 1e-5).all()


def test_rerouted_tokens_stand_apart_and_are_the_verdicts(tmp_path):
    sequences, model = texts((90, 110, 100)), Decoder(has_experts=True)
    reference = recorded(tmp_path / "a", whole, model, sequences)
    suspect = recorded(tmp_path / "b", packed, model.bfloat16(), sequences)
    index, parts, _ = compared(tmp_path, reference, suspect)
    count = sum(x["tokens"] for x in parts["tokens/0/0"]["columns"] if x["kind"] == "rerouted")
    assert f"sent {count} of 300 tokens to another expert" in str(index["summary"]["lines"])


@pytest.mark.parametrize("work", [whole, decoded])
def test_other_tokens_are_unmatched_and_the_map_tells_nothing_of_any(tmp_path, work):
    """Runs that differ only in what their tokens are have the same map, but for the errors."""
    maps = []
    for shift in 0, 7:
        folder = tmp_path / str(shift)
        *ours, other = (each + shift for each in texts((9, 14, 6, 12, 12), ids=50))
        theirs = [*ours[:3], other]
        runs = recorded(folder / "a", whole, None, theirs), recorded(folder / "b", work, None, ours)
        found = compared(folder, *runs)[1]["tokens/0/0"]
        assert [x["side"] for x in found["unpaired"] if x["kind"] == "unmatched"] == [1, 0]
        maps.append(json.dumps(found | {"errors": ""}))
    assert maps[0] == maps[1]


def test_a_mappings_entry_keeps_its_module_from_what_another_implies(tmp_path):
    for name in "ab":
        inner = (nn.Sequential(nn.Tanh()) for _ in range(2))
        with trainprobe.record(model := nn.Sequential(*inner), tmp_path / name):
            model(torch.ones(2))
    (mapping := tmp_path / "m.yaml").write_text('"0.0": "1.0"\n"1": "1"\n')
    step = compared(tmp_path, tmp_path / "a", tmp_path / "b", "--mapping", mapping)[1]["step/0/0"]
    paths = [each["path"] for each in step["sides"][0]["modules"]]
    assert ("0.0", "1.0") in [(paths[own], paths[other]) for own, other in step["modulePairs"]]
