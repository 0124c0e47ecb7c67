"""One process against DDP, FSDP2, tensor and pipeline parallelism, with real ranks."""

import json

import pytest

import trainprobe
from support.jobs.layout_jobs import record
from support.pages import calls_in, contents, written
from support.paths import JOBS
from support.processes import needs_fsdp, torchrun, warm
from support.toy import assert_healthy
from trainprobe.cli.main import main
from trainprobe.store.reader import open_run

pytestmark = [warm, needs_fsdp]
LAYOUTS = ["manual", "ddp", "fsdp", "dtensor", "megatron", "unmarked", "pipeline", "virtual"]
# A layout, a fault, and its module, phase and rank.
FAULTS = [
    ("manual", "factor", "", "backward", 0),
    ("ddp", "factor", "", "backward", 0),
    ("ddp", "all-reduce", "module.blocks.2.mlp.up", "backward", 0),
    ("ddp", "element", "module.blocks.3.mlp.act", "forward", 1),
    ("fsdp", "order", "blocks.1.mlp.up", "parameter", 0),
    ("fsdp", "unit factor", "blocks.2", "backward", 0),
    ("fsdp", "element", "blocks.3.mlp.act", "forward", 1),
    ("dtensor", "all-reduce", "blocks.2.mlp.down", "forward", 0),
    ("dtensor", "element", "blocks.3.mlp.act", "forward", 1),
    ("megatron", "all-reduce", "blocks.2.mlp.down", "forward", 0),
    ("megatron", "backward all-reduce", "blocks.2.mlp.up", "backward", 0),
    ("megatron", "order", "blocks.1.mlp.up", "parameter", 0),
    ("megatron", "element", "blocks.3.mlp.act", "forward", 1),
    ("unmarked", "order", "blocks.1.mlp.up", "parameter", 0),
    ("pipeline", "skipped", "blocks.2", "forward", 1),
    ("pipeline", "twice", "blocks.0", "forward", 1),
    ("pipeline", "factor", "", "backward", 1),
    ("pipeline", "element", "blocks.1.mlp.act", "forward", 1),
    ("virtual", "element", "blocks.0.mlp.act", "forward", 1),
]
# The runs that the default tests read.
QUICK = ["megatron", "megatron again", "megatron bf16", "megatron element"]
QUICK += ["fsdp", "pipeline element"]
HYBRIDS = {
    "dtensor+fsdp": {},
    "megatron+ddp": {"layout": "tp=2,dp=2"},
    "megatron+pipeline": {"layout": {"tensor": 2, "pipeline": 2}},
    "fsdp": {},
    "ddp": {},
}


def run_cases(folder, ranks, cases):
    (folder / "cases.json").write_text(json.dumps(cases))
    torchrun(ranks, folder, JOBS / "layout_jobs.py", folder)
    record(folder / "one", "one")
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory, pytestconfig):
    cases = {name: {"layout": name, "unchanged": True} for name in LAYOUTS}
    cases |= {f"{name} again": {"layout": name} for name in LAYOUTS}
    cases |= {f"{name} bf16": {"layout": name, "dtype": "bfloat16"} for name in LAYOUTS}
    cases |= {f"{name} {fault}": {"layout": name, "fault": fault} for name, fault, *_ in FAULTS}
    cases["shuffled"] = {"layout": "ddp", "fault": "shuffled"}
    cases["shuffled bf16"] = {"layout": "ddp", "fault": "shuffled", "dtype": "bfloat16"}
    for name in "dtensor", "fsdp":
        cases[f"{name} modules"] = {"layout": name, "options": {"depth": "modules"}}
    cases["one rank"] = {"layout": "fsdp", "unchanged": True, "options": {"ranks": 1}}
    wrong = {"layout": "data=2"}
    cases["misdeclared"] = {"layout": "unmarked", "options": wrong}
    cases["misdeclared saved"] = {"layout": "unmarked", "options": {**wrong, "tensors": True}}
    if not pytestconfig.getoption("--heavy"):
        cases = {name: cases[name] for name in QUICK}
    return run_cases(tmp_path_factory.mktemp("two"), 2, cases)


@pytest.mark.heavy(but={"layout": ["megatron"]})
@pytest.mark.parametrize("layout", LAYOUTS)
def test_healthy_layout_raises_no_alarm(runs, layout):
    assert trainprobe.compare(runs / layout, runs / f"{layout} again").status == "identical"
    for reference, suspect in [
        ("one", layout),
        (layout, "one"),
        ("one", f"{layout} bf16"),
        (layout, f"{layout} bf16"),
    ]:
        verdict = trainprobe.compare(runs / reference, runs / suspect)
        assert_healthy(verdict)
        assert "norm, mean and range" not in str(verdict)
    for name in layout, f"{layout} bf16":
        assert trainprobe.find_nonfinite(runs / name).status == "clean"
        assert main(["ranks", str(runs / name)]) == 0


@pytest.mark.heavy(but={"reference": ["fsdp"], "suspect": ["megatron"]})
@pytest.mark.parametrize("reference", ["ddp", "fsdp", "dtensor", "pipeline"])
@pytest.mark.parametrize("suspect", ["fsdp", "megatron", "virtual"])
def test_one_layout_against_another(runs, reference, suspect):
    assert_healthy(trainprobe.compare(runs / reference, runs / suspect))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["shuffled", "shuffled bf16", "dtensor modules", "fsdp modules"])
def test_healthy_with_less_to_go_by(runs, name):
    assert_healthy(trainprobe.compare(runs / "one", runs / name))


@pytest.mark.heavy(but={"layout": ["megatron", "pipeline"], "fault": ["element"]})
@pytest.mark.parametrize(("layout", "fault", "module", "phase", "rank"), FAULTS)
def test_fault_is_placed(runs, layout, fault, module, phase, rank):
    verdict = trainprobe.compare(runs / "one", runs / f"{layout} {fault}")
    found = verdict.culprit
    assert found and (found.module, found.phase, found.rank, found.step) == (
        module,
        phase,
        rank,
        0,
    ), verdict
    assert "one or more" not in str(verdict)
    if fault == "element":
        assert found.source == "result[1, 2, 3] += 0.05"


@pytest.mark.heavy(but={"layout": ["megatron"]})
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "dtensor", "megatron", "pipeline", "virtual"])
def test_other_ranks_are_victims(runs, layout):
    verdict = trainprobe.compare(runs / layout, runs / f"{layout} element")
    assert (verdict.culprit.rank, verdict.culprit.source) == (1, "result[1, 2, 3] += 0.05"), verdict
    assert "it reaches rank 0" in str(verdict)
    assert not verdict.further, verdict


@pytest.mark.heavy
def test_one_rank_alone_records_without_a_deadlock_and_never_passes(runs):
    assert list(open_run(runs / "one rank").processes) == [1]
    verdict = trainprobe.compare(runs / "one", runs / "one rank")
    assert verdict.status == "inconclusive" and "all ranks" in str(verdict)


@pytest.mark.heavy
def test_layout_given_later_needs_saved_tensors(runs):
    assert_healthy(trainprobe.compare(runs / "one", runs / "misdeclared saved", layout="tensor=2"))
    for layout in None, "tensor=2":
        verdict = trainprobe.compare(runs / "one", runs / "misdeclared", layout=layout)
        assert verdict.status == "inconclusive" and "--layout" in str(verdict), verdict


def test_a_page_shows_the_merged_model(runs, tmp_path):
    page = written(tmp_path / "p.html", "compare", runs / "one", runs / "megatron element")
    index, parts = contents(page)
    side = parts["step/0/0"]["sides"][0]
    assert index["isMerged"] and "0.05" in str(index["culprits"][0]["sources"])
    assert [module for module, _ in calls_in(index, side, "cause")] == ["blocks.3.mlp.act"]
    assert "blocks.2" in dict(calls_in(index, side, "agrees"))


@pytest.mark.heavy
def test_placements_are_shown(runs, capsys):
    assert main(["show", str(runs / "dtensor"), "--tensor", "blocks.0.mlp.down.weight"]) == 0
    assert "dim0=2: Shard(dim=1)" in capsys.readouterr().out


@pytest.mark.heavy
def test_four_ranks(tmp_path):
    cases = {}
    for name, options in HYBRIDS.items():
        cases[name] = {"layout": name, "options": options, "unchanged": True}
        cases[f"{name} element"] = {"layout": name, "options": options, "fault": "element"}
    run_cases(tmp_path, 4, cases)
    for name in HYBRIDS:
        for reference in "one", "dtensor+fsdp":
            verdict = trainprobe.compare(tmp_path / reference, tmp_path / name)
            assert_healthy(verdict)
            assert "norm, mean and range" not in str(verdict)
        assert main(["ranks", str(tmp_path / name)]) == 0
        for reference in "one", name:
            verdict = trainprobe.compare(tmp_path / reference, tmp_path / f"{name} element")
            assert verdict.culprit.module.endswith("mlp.act") and verdict.culprit.rank == 3, verdict
