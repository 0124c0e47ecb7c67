"""A paged engine with fused and renamed modules, against transformers' model."""

import csv

import pytest
import torch

import trainprobe
from trainprobe.cli.main import main
from trainprobe.compat import PrecisionDebugger

pytest.importorskip("transformers", reason="needs transformers")
from mutations.batching import models
from mutations.batching.engine import Engine
from mutations.batching.sorts import SORTS, judge

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def prompts():
    return models.sequences(3, torch.Generator().manual_seed(0))


@pytest.mark.heavy(but={"name": ["engines"], "seed": [1]})
@pytest.mark.parametrize("seed", [1, 4, 7])
@pytest.mark.parametrize("name", SORTS)
def test_the_benchmarks_pairs(tmp_path, name, seed):
    judged = judge(name, seed, tmp_path)
    assert judged.healthy.passed, judged.healthy
    assert judged.is_placed, judged.faulty


@pytest.mark.parametrize("shift", [0, 1])
def test_two_runs(tmp_path, shift):
    model = models.build("llama", 0)
    engine = Engine(model).bfloat16()
    engine.stages[1].mixer.shift = shift
    with trainprobe.record(engine, tmp_path / "rollout", per_token=True):
        sequences = engine.serve(prompts(), 5, 16)
    with trainprobe.record(model, tmp_path / "training", per_token=True):
        model(**models.padded(sequences)).logits.mean().backward()
    verdict = trainprobe.compare(tmp_path / "training", tmp_path / "rollout")
    assert "the weights are the same version" in str(verdict)
    assert verdict.culprit.module == "stages.1.mixer" if shift else verdict.passed


@pytest.mark.parametrize("is_synced", [True, False])
def test_weights_that_are_never_sent_show_although_the_cast_hides_the_update(tmp_path, is_synced):
    model = models.build("llama", 0)
    engine, optimizer = Engine(model).bfloat16(), torch.optim.AdamW(model.parameters(), 1e-6)
    with trainprobe.record([model, engine], tmp_path, per_token=True):
        for _ in range(2):
            model(**models.padded(engine.serve(prompts(), 3, 99))).logits.mean().backward()
            optimizer.step()
            if is_synced:
                engine.load_state_dict(Engine(model).state_dict())
    assert main(["compare", str(tmp_path)]) == (0 if is_synced else 1)
    assert is_synced or trainprobe.compare(tmp_path).culprit.kind == "weights"


def test_one_run_needs_rows_and_a_rollout(tmp_path):
    model = models.build("llama", 0)
    for name in "plain", "rows":
        with trainprobe.record(model, tmp_path / name, per_token=name == "rows"):
            model(**models.padded(prompts()))
    with pytest.raises(trainprobe.TrainprobeError, match="per_token=True"):
        trainprobe.compare(tmp_path / "plain")
    assert trainprobe.compare(tmp_path / "rows").status == "inconclusive"


@pytest.mark.parametrize(
    ("task", "scale", "word"),
    [("tensor", 1, "ROUNDING"), ("tensor", 0.5, "DIVERGED"), ("statistics", 1, "INCONCLUSIVE")],
)
def test_msprobes_consistent_check(tmp_path, capsys, task, scale, word):
    model, (ids, *_) = models.build("llama", 0), prompts()
    engine = Engine(model).bfloat16()
    engine.stages[1].mixer.scaling *= scale
    for own, work in (
        (model, lambda: model(ids[None])),
        (engine, lambda: engine.serve([ids], 1, 99)),
    ):
        debugger = PrecisionDebugger(
            task=task, level="L0", dump_path=str(tmp_path / type(own).__name__)
        )
        debugger.start(model=own)
        work()
        debugger.stop()
        debugger.step()
    paths = [
        "-tp",
        tmp_path / "LlamaForCausalLM",
        "-gp",
        tmp_path / "Engine",
        "-o",
        tmp_path / "out",
    ]
    main(["msprobe", "compare", *map(str, paths), "--consistent_check", "--backend", "fsdp"])
    report = capsys.readouterr().out
    assert word in report and (scale == 1 or "model.layers.1.self_attn" in report)
    (table,) = (tmp_path / "out").rglob("*.csv")
    rows = {row["NPU Name"]: row for row in csv.DictReader(table.open(encoding="utf-8-sig"))}
    row = rows["Module.model.layers.0.mlp.down_proj.Linear.forward.0.output.0"]
    assert row["Bench Name"] == "Module.stages.0.ffn.narrow.Linear.forward.0.output.0"
    assert task != "tensor" or float(row["Cosine"]) > 0.999
