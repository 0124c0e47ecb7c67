"""DeepSpeed's ZeRO and PyTorch's FSDP1 themselves, on CPUs."""

import shutil
import sys
from importlib.util import find_spec
from unittest.mock import Mock

import pytest
import torch

import trainprobe
from support.long_runs import Stored, trend
from support.processes import needs_fsdp
from support.stack_runs import assert_no_alarm, culprit, place, results, run_jobs
from support.toy import assert_healthy
from trainprobe.cli.main import main

pytestmark = [
    pytest.mark.heavy,
    needs_fsdp,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed"),
]
BF16, SKIPS = {"dtype": "bfloat16"}, {"dtype": "float16", "scale": 14, "steps": 5}
MODULES = {"options": {"depth": "modules"}}
ALONE = {
    "one": {},
    "one modules": MODULES,
    "one unclipped": {"clip": 1e9},
    "one group": {"zero": {"one_group": True}},
    "alone": {"stack": "zero3"},
}
WIDE_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}  # another optimizer class
HEALTHY = {
    "zero0": {"stack": "zero0", "save": True},
    "zero1": {"stack": "zero1", "save": True},
    "zero1 bf16": {"stack": "zero1", **BF16, "config": WIDE_GRADIENTS, "save": True},
    "zero2": {"stack": "zero2", "zero": {"round_robin_gradients": True}, "save": True},
    "zero2 bf16": {"stack": "zero2", **BF16, "given": "inner", "save": True},
    "zero3": {"stack": "zero3", "save": True},
    "zero3 bf16": {"stack": "zero3", **BF16, "zero": {"sub_group_size": 400}, "save": True},
    "zero3 fp16": {"stack": "zero3", "dtype": "float16", "given": "none"},
    "fsdp": {"stack": "fsdp"},
    "fsdp bf16": {"stack": "fsdp", **BF16, "given": "none"},
    "originals bf16": {"stack": "fsdp originals", **BF16, "given": "inner"},
}
FAULTS = {
    "weight": ("blocks.1.up", "parameter"),
    "gradient": ("blocks.1.up", "backward"),
    "activation": ("blocks.1.act", "forward"),
    "decay": ("", "optimizer"),
}
FAULTY = [(name, fault) for name in ("zero2 bf16", "zero3") for fault in FAULTS]
FAULTY += [("fsdp", "weight"), ("fsdp", "gradient"), ("originals bf16", "gradient")]
# Each with the step, phase and some words of its finding.
WRONG_UPDATES = {
    "rate": (0, "optimizer", "lr is 0.013"),
    "kernel": (0, "optimizer", "1.3 times as large"),
    "edit": (1, "parameter", "something else has written"),
    "omitted": (1, "parameter", "was not updated"),
}
WATCHED = ["zero1", "zero2 bf16", "zero3 fp16", "fsdp bf16", "originals bf16"]


def alone(name):
    return "one group" if name.startswith("fsdp") else "one"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    two = HEALTHY | {f"{name} {fault}": HEALTHY[name] | {"fault": fault} for name, fault in FAULTY}
    two |= {f"watched {name}": HEALTHY[name] | {"watch": "monitor", "steps": 8} for name in WATCHED}
    two |= {f"bare {name}": HEALTHY[name] | {"watch": ""} for name in ("zero3 bf16", "fsdp")}
    two |= {f"zero{stage} skips": {"stack": f"zero{stage}", **SKIPS} for stage in (2, 3)}
    two |= {"zero3 again": HEALTHY["zero3"], "zero0 fp16": {"stack": "zero0", "dtype": "float16"}}
    two |= {fault: {"stack": "zero1", "fault": fault, "clip": 1e9} for fault in WRONG_UPDATES}
    two["watched omitted"] = {"stack": "zero3", "fault": "omitted", "watch": "monitor", "steps": 8}
    two["unseen clipping"] = {"stack": "fsdp originals", "fault": "gradient", **MODULES}
    return run_jobs(tmp_path_factory.mktemp("zero"), "zero_jobs.py", {1: ALONE, 2: two})


@pytest.mark.parametrize("name", HEALTHY)
def test_shards_merge_into_one_process(runs, name):
    assert "norm, mean and range" not in str(assert_no_alarm(runs, alone(name), name))


@pytest.mark.parametrize(
    ("reference", "suspect"),
    [
        *(("one", "alone"), ("zero1", "zero2 bf16"), ("zero3", "originals bf16")),
        *(("zero3", "zero3 fp16"), ("fsdp", "fsdp bf16"), ("zero2 skips", "zero3 skips")),
    ],
)
def test_healthy_pair(runs, reference, suspect):
    assert_healthy(trainprobe.compare(runs / reference, runs / suspect))


def test_uninitialised_padding_is_not_compared(runs):
    assert trainprobe.compare(runs / "zero3", runs / "zero3 again").status == "identical"
    assert_healthy(trainprobe.compare(runs / "zero3", runs / "zero3 bf16"))


@pytest.mark.parametrize("name", ["zero3 bf16", "fsdp"])
def test_recording_changes_nothing(runs, name):
    assert results(runs, name) == results(runs, f"bare {name}") != []


@pytest.mark.parametrize("name", ["zero2 skips", "zero3 skips"])
def test_an_overflow_that_is_skipped_is_no_fault(runs, name):
    verdict = trainprobe.find_nonfinite(runs / name)
    assert 0 < results(runs, name)[0]["skipped"] < SKIPS["steps"]
    assert verdict.status == "clean" and "in 5 steps" in str(verdict)


@pytest.mark.parametrize(("name", "fault"), FAULTY)
def test_fault_is_placed(runs, name, fault):
    for reference in alone(name), name:
        assert place(culprit(runs, reference, f"{name} {fault}")) == FAULTS[fault]


@pytest.mark.parametrize("fault", WRONG_UPDATES)
def test_a_wrong_update_does_not_pass_for_drift(runs, fault):
    found, (step, phase, words) = culprit(runs, "one unclipped", fault), WRONG_UPDATES[fault]
    assert (found.step, found.phase) == (step, phase) and words in found.reason
    assert found.rank == 1 or fault in ("kernel", "omitted")


def test_history_shows_a_partitioned_weight_that_no_optimizer_has(runs):
    alert = trend(runs / "watched omitted")["culprit"]
    assert (alert["kind"], alert["module"]) == ("frozen", "blocks.1.up")


def test_one_file_of_a_checkpoint_stands_for_all(runs, tmp_path, capsys):
    files = [
        next((runs / f"{name}.checkpoint").glob("*/zero_pp_rank_0_*_model_states.pt"))
        for name in ("zero3", "zero3 weight")
    ]
    assert main(["diff-weights", *map(str, files)]) == 1
    torch.save(torch.load(files[0], weights_only=False)["module"], empty := tmp_path / "model.pt")
    assert main(["diff-weights", str(empty), str(empty)]) == 2
    assert "are empty" in capsys.readouterr().err
    assert main(["diff-weights", *[str(runs / "zero1 bf16.checkpoint")] * 2]) == 0


def test_clipping_that_is_not_recorded_blames_no_other_gradient(runs):
    assert place(culprit(runs, "one modules", "unseen clipping")) == FAULTS["gradient"]


def test_a_release_that_is_not_known_is_still_recorded(tmp_path, monkeypatch):
    class Engine(torch.nn.Linear):
        """It lacks all that DeepSpeed's has."""

    monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", Mock(DeepSpeedEngine=Engine))
    monkeypatch.setattr("trainprobe.capture.torch.stacks.steps._STEPS", {})
    model = Engine(2, 2)
    recording = trainprobe.record(model, tmp_path, layout="data=1")
    with pytest.warns(UserWarning, match="unknown way"), recording:
        model(torch.ones(2)).sum().backward()
    assert trainprobe.find_nonfinite(tmp_path).status == "clean"


def test_a_loss_scale_that_deepspeed_forgets(runs):
    """Without ZeRO, release 0.20.4 divides the gradients by a scale that it has not applied."""
    assert "12 of 12 gradients are 0.000976" in culprit(runs, "one", "zero0 fp16").reason


@pytest.mark.parametrize("name", WATCHED)
def test_history_names_the_layers(runs, name):
    verdict = trend(runs / f"watched {name}")
    assert verdict["status"] == "healthy" and "never had a gradient" not in verdict["text"]
    stored = Stored(runs / f"watched {name}")
    assert stored.steps == list(range(8))
    assert {"blocks.0.up.weight", "blocks.1.down.bias"} <= stored.names("gradient")


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero2 bf16", "zero3", "zero3 bf16"])
def test_checkpoint_is_joined_as_deepspeed_joins_it(runs, name, tmp_path, capsys):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    folder = runs / f"{name}.checkpoint"
    frozen = {"blocks.0.norm.weight": torch.ones(15), "blocks.0.norm.bias": torch.zeros(15)}
    # Of stage 1, its own tool drops the frozen weights.
    torch.save(frozen | get_fp32_state_dict_from_zero_checkpoint(folder), tmp_path / "whole.pt")
    assert main(["diff-weights", str(tmp_path / "whole.pt"), str(folder)]) == 0
    assert "15 weights" in capsys.readouterr().out


def test_checkpoints_that_differ_or_lack_a_rank(runs, tmp_path, capsys):
    healthy = runs / "zero3.checkpoint"
    assert main(["diff-weights", str(healthy), str(runs / "zero3 weight.checkpoint")]) == 1
    assert capsys.readouterr().out.splitlines()[1].strip() == "blocks.1.up.weight"
    for name, kind in ("zero3", "model"), ("zero3", "optim"), ("zero1", "optim"):
        copy = shutil.copytree(runs / f"{name}.checkpoint", tmp_path / name / kind)
        next(copy.glob(f"*/zero_pp_rank_1_*_{kind}_states.pt")).unlink()
        assert main(["diff-weights", str(healthy), str(copy)]) == 2
        assert "from all machines" in capsys.readouterr().err


def test_checkpoint_whose_model_has_left_its_masters(runs, tmp_path, capsys):
    healthy = runs / "zero2 bf16.checkpoint"
    file = next(shutil.copytree(healthy, tmp_path / "copy").glob("*/*_model_states.pt"))
    state = torch.load(file, weights_only=False)
    state["module"]["blocks.0.up.bias"] += 1
    torch.save(state, file)
    assert main(["diff-weights", str(healthy), str(tmp_path / "copy")]) == 1
    assert "is not its master's" in capsys.readouterr().out
