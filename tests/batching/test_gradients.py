"""Micro-batches against one batch, from recordings without rows."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprobe
from support.decoder import PAD, Decoder, Experts, padded, texts
from trainprobe.analysis.compare.batching.mixing import has_experts_beside
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.store.reader import open_run


def train(folder, parts=1, fault="", clips=False, change=None, seed=0, dtype=None, **options):
    model = Decoder().to(dtype)
    if change:
        change(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3 if fault == "rate" else 1e-3)
    with trainprobe.record(model, folder, **options):
        for step in range(2):
            sequences = texts((4, 6, 13, 17), seed + step)
            tokens = sum(len(each) - 1 for each in sequences)
            for start in range(0, 4, 4 // parts):
                ids, mask = padded(sequences[start : start + 4 // parts])
                labels = ids[:, 1:].roll(int(fault == "labels"), 1)
                logits = model(ids, mask)[:, :-1].float().mT
                total = F.cross_entropy(logits, labels, ignore_index=PAD, reduction="sum")
                means = mask[:, 1:].sum() * parts
                (total / {"sum": tokens / parts, "means": means}.get(fault, tokens)).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
    return folder


def compare(tmp_path, both=None, **suspect):
    theirs = train(tmp_path / "reference", **both or {})
    return trainprobe.compare(theirs, train(tmp_path / "suspect", 2, **(both or {}) | suspect))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("both", [{}, {"clips": True}, {"depth": "modules"}, {"per_token": True}])
def test_accumulation_passes(tmp_path, both, dtype):
    verdict = compare(tmp_path, both, dtype=dtype)
    assert verdict.status == "rounding" and "batched differently" in str(verdict)


@pytest.mark.parametrize("both", [{}, {"clips": True}, {"depth": "modules"}])
def test_a_missing_division_is_named(tmp_path, both):
    culprit = compare(tmp_path, both, fault="sum", dtype=torch.bfloat16).culprit
    assert culprit.kind == "accumulation" and "not divided by its 2 micro" in culprit.reason


def test_a_mean_of_means_is_named_with_its_weights_in_either_run(tmp_path):
    culprit = compare(tmp_path, fault="means").culprit
    assert culprit.kind == "accumulation" and "backward()" in culprit.source
    assert culprit.reason.endswith(f"{8 / 18:.3g}, {28 / 18:.3g}")
    swapped = trainprobe.compare(tmp_path / "suspect", tmp_path / "reference").culprit
    assert swapped.reason.startswith("the reference's 2 micro-batches")


def test_the_update_and_the_weights_are_compared_as_ever(tmp_path):
    culprit = compare(tmp_path, fault="rate").culprit
    assert (culprit.kind, culprit.phase) == ("setting", "optimizer")
    step = open_run(tmp_path / "suspect").step(0, 0)
    assert step.signature(culprit.call).name == "AdamW"
    other = train(tmp_path / "other", 2, change=lambda model: model.head.bias.data.add_(0.1))
    assert trainprobe.compare(tmp_path / "reference", other).culprit.kind == "weights"


def test_a_fault_in_backward_is_placed_on_the_first_weight_that_it_reaches(tmp_path):
    def change(model):
        def halve(module, args, out):
            out.register_hook(lambda gradient: gradient / 2)

        model.blocks[0].mlp[2].register_forward_hook(halve)

    culprit = compare(tmp_path, change=change).culprit
    assert (culprit.module, culprit.phase) == ("blocks.0.mlp.2", "backward")


def test_what_gradients_cannot_place_asks_for_rows_and_those_blame_the_loss(tmp_path):
    verdict = compare(tmp_path / "a", fault="labels")
    assert verdict.status == "inconclusive" and "per_token=True" in str(verdict)
    culprit = compare(tmp_path / "b", {"per_token": True}, fault="labels").culprit
    assert culprit.op == "the loss" and "every token's output agrees" in culprit.reason


def test_other_data_is_blamed_for_its_values(tmp_path):
    assert compare(tmp_path, seed=7).culprit.kind == "input data"


def test_dropout_is_named(tmp_path):
    verdict = compare(tmp_path, {"change": lambda model: model.blocks[0].mlp.append(nn.Dropout())})
    assert verdict.status == "inconclusive" and "dropout=False" in str(verdict)


def test_while_the_suspect_runs(tmp_path):
    reference = train(tmp_path / "reference")
    train(tmp_path / "healthy", 2, against=reference, stop=True)
    with pytest.raises(trainprobe.DivergenceError, match="not divided"):
        train(tmp_path / "faulty", 2, "sum", against=reference, stop=True)


def test_one_wrong_gradient_is_no_factor(tmp_path):
    def shrink(model):
        model.blocks[0].norm.bias.register_hook(lambda gradient: 0.2 * gradient)

    assert compare(tmp_path, change=shrink, dtype=torch.bfloat16).culprit.module == "blocks.0.norm"


@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_16_bits_a_router_may_get_other_tokens(tmp_path, dtype, depth):
    def with_experts(model, share=0.0):
        model.blocks[1].mlp = Experts().to(dtype)
        model.blocks[1].mlp.experts[0].weight.register_hook(
            lambda gradient: gradient + share * gradient.flip(0)
        )

    both = {"change": with_experts, "dtype": dtype, "depth": depth}
    verdict = compare(tmp_path, both, change=lambda model: with_experts(model, 0.3))
    assert verdict.status == ("diverged" if dtype == torch.float32 else "inconclusive"), verdict


def test_blocks_10_and_11_are_no_experts_of_block_1(tmp_path):
    def block():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    model = nn.Sequential(*(block() for _ in range(12)))
    with trainprobe.record(model, tmp_path / "run", depth="modules"):
        model(torch.ones(2, 4))
    graph = Graph(open_run(tmp_path / "run").processes[0].step(0), Catalogue())
    modules = {each.path: index for index, each in enumerate(graph.step.tables.modules)}
    assert not has_experts_beside(graph, modules["1.0"])
    assert has_experts_beside(graph, modules["1"])
