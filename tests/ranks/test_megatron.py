"""megatron-core itself, on CPUs. No test says what a job's layout is."""

from importlib.util import find_spec

import pytest

import trainprobe
from support.long_runs import Stored, trend
from support.stack_runs import assert_no_alarm, culprit, place, results, run_jobs
from support.toy import assert_healthy
from trainprobe.cli.main import main
from trainprobe.store.reader import open_run

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core"),
]
BF16, OVERLAP = {"dtype": "bfloat16"}, {"zero": True, "overlap": True}
SKIPS = {"dtype": "float16", "scale": 2.0**20, "steps": 4}
ALONE = {
    "one": {},
    "one llama": {"llama": True},
    "one moe": {"moe": True, "rows": 4},
    "one gathering": {"gathering": True},
    "one deep": {"layers": 4},
    "one skips": SKIPS,
    "one bf16": BF16,
    "one bf16 doubled_gradient": BF16 | {"fault": "doubled_gradient"},
}
# Each with the run of one process that it is to agree with.
ON_TWO = {
    "tp": ("one", {"tp": 2}),
    "tp fp16": ("one", {"tp": 2, "dtype": "float16", "given": "none", "recompute": True}),
    "sp": ("one", {"tp": 2, "sp": True}),
    "pp": ("one", {"pp": 2}),
    "virtual": ("one deep", {"pp": 2, "virtual": 2, "layers": 4}),
    "zero": ("one", {"zero": True}),
    "zero bf16": ("one", {"zero": True, **BF16}),
    "overlap bf16": ("one", {**OVERLAP, **BF16, "given": "inner"}),
    "zero skips": ("one skips", {"zero": True, **SKIPS}),
    "llama pp": ("one llama", {"pp": 2, "llama": True}),
    "cp": ("one gathering", {"cp": 2, "gathering": True}),
    "ep": ("one moe", {"ep": 2, "moe": True}),  # as many micro-batches, each of the same rows
    "moe sp": ("one moe", {"tp": 2, "sp": True, "moe": True}),
}
ON_FOUR = {
    "llama tp overlap": ("one llama", {"tp": 2, "sp": True, "llama": True, **OVERLAP}),
    "llama pp zero": ("one llama", {"pp": 2, "llama": True, "zero": True, **BF16}),
    "ep tp zero": ("one moe", {"ep": 2, "tp": 2, "sp": True, "moe": True, "zero": True}),
    "cp tp": ("one gathering", {"cp": 2, "tp": 2, "sp": True, "gathering": True}),
}
HEALTHY = ON_TWO | ON_FOUR
UP = "decoder.layers.1.mlp.linear_fc1"
# A layout, its fault, and the end of the module's path, the phase and some words of the finding.
FAULTS = [
    ("zero", "doubled_gradient", UP, "backward", " 2 times"),
    ("overlap bf16", "doubled_gradient", UP, "backward", "times"),
    ("pp", "other_activation", "mlp", "forward", ""),
    ("overlap bf16", "other_weight", "layers.1.mlp.linear_fc2", "parameter", "1.2"),
    ("tp", "nan_gradient", UP, "backward", "NaN"),
    ("ep", "swapped_experts", "", "forward", ""),
    ("ep", "scaled_expert", "local_experts.1.linear_fc2", "forward", ""),
    ("moe sp", "router_599", "mlp.router", "backward", "nothing reduces them"),
    ("sp", "final_norm_1446", "decoder.final_layernorm", "backward", "nothing reduces them"),
    ("llama pp", "untied_656", "output_layer", "backward", ""),
    ("cp", "context_scale_906", "", "backward", "29 of 29 gradients are 2 times"),
    ("ep", "expert_scale_7165", "", "backward", " 2 times"),
    ("tp", "short_norm_5916", "", "backward", "the gradients agree, but clipping"),
]
WATCHED = {
    "sp": {},
    "overlap bf16": {},
    "zero skips": {"given": "none"},
    "ep": {"given": "none"},
    "sp final_norm_1446": {},
    "tp nan_gradient": {},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    two = {name: case for name, (_, case) in ON_TWO.items()}
    two |= {f"{name} {fault}": two[name] | {"fault": fault} for name, fault, *_ in FAULTS}
    two |= {"pp again": two["pp"], "zero bf16 stale": two["zero bf16"] | {"fault": "stale_weights"}}
    two["ep crash"] = two["ep"] | {"fault": "crash"}
    for name, given in WATCHED.items():
        two[f"watched {name}"] = two[name] | given | {"watch": "monitor", "steps": 8, "rows": 4}
    two |= {f"bare {name}": two[name] | {"watch": ""} for name in ("overlap bf16", "zero skips")}
    four = {name: case for name, (_, case) in ON_FOUR.items()}
    folder = tmp_path_factory.mktemp("megatron")
    return run_jobs(folder, "megatron_jobs.py", {1: ALONE, 2: two, 4: four})


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_layout_raises_no_alarm(runs, name):
    assert_no_alarm(runs, HEALTHY[name][0], name)


@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        *(("one", "one bf16"), ("zero", "zero bf16"), ("pp", "pp again"), ("tp", "tp fp16")),
        *(("tp", "sp"), ("pp", "overlap bf16"), ("llama pp zero", "llama tp overlap")),
        *(("ep", "one moe"), ("llama pp", "one llama")),
    ],
)
def test_healthy_pair(runs, reference, suspect):
    assert_healthy(trainprobe.compare(runs / reference, runs / suspect))


@pytest.mark.parametrize("name", ["overlap bf16", "zero skips"])
def test_recording_changes_nothing(runs, name):
    assert results(runs, name) == results(runs, f"bare {name}") != []


def test_a_skipped_update_ends_its_step(runs):
    updates = results(runs, "zero skips")[0]["updates"]
    ends = [open_run(runs / "zero skips").step(1, number).end for number in range(SKIPS["steps"])]
    assert 0 < updates == sum(not end.skipped for end in ends) < len(ends)
    assert Stored(runs / "watched zero skips").steps == list(range(8))


@pytest.mark.parametrize(("name", "fault", "module", "phase", "words"), FAULTS)
def test_fault_is_placed(runs, name, fault, module, phase, words):
    for reference in HEALTHY[name][0], name:
        found = culprit(runs, reference, f"{name} {fault}")
        assert place(found)[0].endswith(module) and found.phase == phase, found
        assert words in found.reason
        assert ("experts" in found.module) == ("expert" in fault)


def test_a_step_that_is_cut_short_blames_no_expert(runs):
    assert trainprobe.compare(runs / "one moe", runs / "ep crash").status == "inconclusive"


def test_master_weights_have_their_names(runs):
    found = culprit(runs, "one bf16", "one bf16 doubled_gradient")
    assert place(found) == (UP, "backward")
    assert culprit(runs, "zero bf16", "zero bf16 stale").kind == "stale value"
    assert not trainprobe.compare(runs / "one", runs / "zero bf16 stale").passed


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("moe sp router_599", "router.weight"),
        ("sp final_norm_1446", "final_layernorm"),
        ("llama pp untied_656", "the tied embedding"),
    ],
)
def test_replicas_that_part_need_no_reference(runs, name, words, capsys):
    assert main(["ranks", str(runs / name)]) == 1
    assert words in capsys.readouterr().out


def test_nan_and_trend_agree(runs):
    found = trainprobe.find_nonfinite(runs / "tp nan_gradient").culprit
    assert (found.step, found.rank, *place(found)) == (1, 1, UP, "backward")
    alert = trend(runs / "watched tp nan_gradient")["culprit"]
    assert (alert["step"], alert["rank"], alert["module"]) == (7, 1, UP)


@pytest.mark.parametrize("name", ["sp", "overlap bf16", "zero skips", "ep"])
def test_healthy_history(runs, name):
    assert trend(runs / f"watched {name}")["status"] == "healthy"
    names = Stored(runs / f"watched {name}").names("gradient")
    assert "decoder.final_layernorm.weight" in names
    assert not any(each.startswith("optimizer.") for each in names)


def test_history_shows_replicas_that_were_never_equal(runs):
    alert = trend(runs / "watched sp final_norm_1446")["culprit"]
    assert (alert["step"], alert["module"]) == (0, "decoder.final_layernorm")
