"""Runs with `per_token` that pad, pack or decode the same sequences differently."""

import threading
from functools import partial

import pytest
import torch
from torch import nn

import trainprobe
from support import decoder
from support.decoder import Decoder, decoded, left_padded, packed, recorded, texts, whole
from trainprobe.cli.main import main
from trainprobe.store.reader import open_run

LAYOUTS = {
    "left": left_padded,
    "packed": packed,
    "decoded": decoded,
    "chunked": partial(decoded, chunks=(3, 6)),
}


def compare(tmp_path, work, model=None, sequences=None, reference=whole, **options):
    theirs = recorded(tmp_path / "reference", reference, None, sequences, **options)
    return trainprobe.compare(
        theirs, recorded(tmp_path / "suspect", work, model, sequences, **options)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_healthy_layouts_pass(tmp_path, layout, dtype):
    verdict = compare(tmp_path, LAYOUTS[layout], Decoder().to(dtype))
    assert verdict.status == "rounding", verdict
    assert trainprobe.compare(tmp_path / "suspect", tmp_path / "reference").passed


@pytest.mark.parametrize("depth", ["operators", "modules"])
@pytest.mark.parametrize(
    ("layout", "fault", "pattern"),
    [
        ("left", "no mask", "only tokens of padded rows"),
        ("packed", "no mask", "only tokens after a document's boundary"),
        ("decoded", "stale cache", "only decoded tokens"),
        ("packed", "window", "only tokens from position 6 on"),
    ],
)
def test_a_fault_is_placed_with_the_tokens_that_it_hits(tmp_path, layout, fault, pattern, depth):
    culprit = compare(tmp_path, LAYOUTS[layout], Decoder(fault).bfloat16(), depth=depth).culprit
    assert (culprit.module, culprit.phase) == ("blocks.1.attn", "forward")
    assert culprit.reason.endswith(pattern)


def test_the_finding_names_the_sequence_and_the_position(tmp_path):
    def spoil(module, args, out):
        out[0, 9 + 14 + 3] *= -1

    model = Decoder()
    model.blocks[0].mlp[2].register_forward_hook(spoil)
    culprit = compare(tmp_path, packed, model).culprit
    assert culprit.module == "blocks.0.mlp.2"
    assert "sequence 2, position 3 (here in model call 0, row 0, column 26)" in culprit.details[0]


def test_decoding_against_decoding_in_other_batches(tmp_path):
    def one_by_one(model, sequences):
        for each in sequences:
            decoded(model, [each], new=3)

    assert compare(tmp_path, one_by_one, reference=decoded).passed
    faulty = recorded(tmp_path / "faulty", one_by_one, Decoder("stale cache"))
    assert trainprobe.compare(tmp_path / "reference", faulty).culprit.module == "blocks.1.attn"


def test_packing_without_boundaries_is_blamed_on_the_positions_and_not_the_data(tmp_path):
    verdict = compare(tmp_path, lambda model, sequences: model(torch.cat(sequences)[None]))
    assert verdict.culprit.module == "place"
    assert verdict.culprit.reason.endswith("after a document's boundary")


def test_a_mask_that_is_not_passed_is_blamed_on_the_model(tmp_path):
    verdict = compare(tmp_path, lambda model, each: model(decoder.padded(each, "left")[0]))
    assert verdict.culprit.phase == "forward" and "padded rows" in verdict.culprit.reason


@pytest.mark.parametrize("change", [lambda x: x.flip(0), lambda x: torch.cat([x[:1] % 7 + 1, x])])
def test_other_tokens_are_blamed_on_the_data(tmp_path, change):
    verdict = compare(tmp_path, lambda model, own: packed(model, [*own[:3], change(own[3])]))
    assert verdict.culprit.kind == "input data"


def test_a_missing_sequence_does_not_pass(tmp_path):
    verdict = compare(tmp_path, lambda model, sequences: packed(model, sequences[:3]))
    assert verdict.status == "inconclusive" and "12 tokens of the reference" in str(verdict)


def test_other_sampled_tokens_are_no_fault_of_the_model(tmp_path):
    def sampled_otherwise(model, sequences):
        decoded(model, [torch.cat([x[:-4], x[-4:].flip(0) % 5 + 1]) for x in sequences])

    verdict = compare(tmp_path, sampled_otherwise)
    assert verdict.status == "inconclusive" and "lockstep" in str(verdict)


@pytest.mark.parametrize("ids", [4, 60])
def test_long_sequences_keep_few_rows_and_still_show_a_fault(tmp_path, ids):
    sequences = texts((900, 1200, 700), ids=ids)
    assert compare(tmp_path, left_padded, sequences=sequences, depth="modules").passed
    rows = open_run(tmp_path / "reference").step(0, 0).rows
    assert sorted(len(each.sketch) // 64 for each in rows)[-2] <= 1024
    faulty = recorded(
        tmp_path / "faulty", left_padded, Decoder("window"), sequences, depth="modules"
    )
    assert trainprobe.compare(tmp_path / "reference", faulty).culprit.module == "blocks.1.attn"


def test_a_fault_in_a_token_that_was_not_kept_shows_at_the_outputs(tmp_path):
    sequences = texts((900, 900))
    kept = open_run(recorded(tmp_path / "probe", packed, None, sequences)).step(0, 0).tokens[0].kept
    column = min(set(range(1800)) - set(memoryview(kept).cast("i")))

    def spoil(module, args, out):
        out[0, column] *= -1

    model = Decoder()
    model.blocks[1].register_forward_hook(spoil)
    assert compare(tmp_path, packed, model, sequences).culprit.kind == "unrecorded code"


def with_experts(tmp_path, model, **options):
    sequences = texts((60, 90, 70, 80))
    theirs = recorded(
        tmp_path / "reference", whole, Decoder(has_experts=True), sequences, **options
    )
    return trainprobe.compare(
        theirs, recorded(tmp_path / "suspect", packed, model, sequences, **options)
    )


def test_tokens_that_rounding_reroutes_are_counted_and_set_aside(tmp_path):
    verdict = with_experts(tmp_path, Decoder(has_experts=True).bfloat16())
    assert verdict.passed and "of 300 tokens to another expert" in str(verdict)


def test_without_operators_rerouted_tokens_are_no_finding(tmp_path):
    verdict = with_experts(tmp_path, Decoder(has_experts=True).bfloat16(), depth="modules")
    assert verdict.status == "inconclusive" and "depth='operators'" in str(verdict)


def test_a_wrong_expert_is_placed_although_it_sees_only_some_tokens(tmp_path):
    model = Decoder(has_experts=True).bfloat16()
    model.blocks[1].mlp.experts[4].register_forward_hook(lambda module, args, out: out * 0.5)
    assert with_experts(tmp_path, model).culprit.module == "blocks.1.mlp.experts.4"


@pytest.mark.parametrize(("is_training", "module"), [(False, None), (True, "1")])
def test_images_in_another_order(tmp_path, is_training, module):
    images = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for name, batches in ("reference", [images]), ("suspect", images.flip(0).split(2)):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 5)
        )
        with trainprobe.record(model.train(is_training), tmp_path / name, per_token=True):
            for each in batches:
                model(each)
    verdict = trainprobe.compare(tmp_path / "reference", tmp_path / "suspect")
    assert verdict.passed == (module is None)
    assert module is None or (verdict.culprit.module == module and "statistics" in str(verdict))


@pytest.mark.parametrize("fault", ["", "stale cache"])
def test_a_model_on_another_thread(tmp_path, fault):
    def on_a_thread(model, sequences):
        thread = threading.Thread(target=torch.no_grad()(decoded), args=(model, sequences))
        thread.start()
        thread.join()

    verdict = compare(tmp_path, on_a_thread, Decoder(fault))
    assert verdict.culprit.module == "blocks.1.attn" if fault else verdict.passed


def test_without_rows_the_option_is_named(tmp_path):
    verdict = compare(tmp_path, decoded, per_token=False)
    assert verdict.status == "inconclusive" and "per_token=True" in str(verdict)


def test_pages_and_tables_are_written(tmp_path):
    compare(tmp_path, decoded, Decoder("stale cache"))
    runs = [str(tmp_path / name) for name in ("reference", "suspect")]
    page, table = tmp_path / "page.html", tmp_path / "table.csv"
    assert main(["compare", *runs, "--html", str(page), "--csv", str(table)]) == 1
    assert page.stat().st_size and "blocks.1.attn.qkv" in table.read_text()


@pytest.mark.parametrize("recorder", ["native", "python"])
def test_rows_change_no_bit_of_the_training(tmp_path, monkeypatch, recorder):
    monkeypatch.setenv("TRAINPROBE_RECORDER", recorder)
    for name in "plain", "rows":
        model = Decoder(has_experts=True)
        with (
            trainprobe.record(model, tmp_path / name, per_token=name == "rows"),
            torch.autocast("cpu"),
        ):
            whole(model, texts()).float().square().mean().backward()
    assert trainprobe.compare(tmp_path / "plain", tmp_path / "rows").status == "identical"


def test_dropout_in_the_reference_alone_is_named(tmp_path):
    def with_dropout():
        model = Decoder()
        model.blocks[0].mlp.append(nn.Dropout())
        return model

    theirs = recorded(tmp_path / "reference", whole, with_dropout().train())
    verdict = trainprobe.compare(theirs, recorded(tmp_path / "own", decoded, with_dropout().eval()))
    assert verdict.culprit.kind == "random state" and "on one side only" in str(verdict), verdict
