"""A Llama and a ResNet, between the stand-ins for CUDA and for Ascend."""

import pytest

import trainprobe
from support.processes import python, warm
from support.runs import steps_of
from support.vendors.faults import FAULTS, SHORTCUT
from trainprobe.analysis.compare.bound import operators

pytest.importorskip("transformers")
pytestmark = [warm, pytest.mark.stand_in, pytest.mark.heavy]

ON_CUDA, ON_ASCEND = ("cuda", "flash-attn", "transformer engine"), ("ascend", "fused ascend")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendors")
    assert "trainprobe:" not in python("-m", "support.vendors.trainings", folder).stderr
    return folder


@pytest.mark.parametrize(
    ("name", "stacks"),
    [("llama", (a, b)) for a in ON_CUDA for b in ON_ASCEND]
    + [("resnet", (a, "ascend")) for a in ("cuda", "cpu")],
    ids=str,
)
def test_a_healthy_model_passes_both_ways(runs, name, stacks):
    for theirs, ours in stacks, stacks[::-1]:
        verdict = trainprobe.compare(runs / f"{name} {theirs}", runs / f"{name} {ours}")
        assert verdict.status == "rounding", verdict


@pytest.mark.parametrize(
    ("name", "stack", "kernel", "result", "module"),
    [(name, stack, *fault) for (name, _, stack), faults in FAULTS.items() for fault in faults],
)
def test_a_wrong_kernel_is_placed_from_the_other_vendors_run(
    runs, name, stack, kernel, result, module
):
    reference = runs / f"{name} {'cuda' if stack in ON_ASCEND else 'ascend'}"
    verdict = trainprobe.compare(reference, runs / f"{name} {kernel} {result}")
    assert verdict.status == "diverged", verdict
    phase = "backward" if "backward" in kernel or "_grad" in kernel else "forward"
    assert (verdict.culprit.module, verdict.culprit.phase) == (module, phase), verdict
    # Where several calls in a row have no counterparts, all are listed.
    assert kernel in verdict.culprit.op + verdict.culprit.reason, verdict


@pytest.mark.parametrize("result", [0, 1, 2])
def test_a_wrong_batch_norm_gradient_is_placed_between_the_cpu_and_ascend(runs, result):
    """One saves the inverse deviation for backward, and the other the variance."""
    pair = runs / "resnet cpu", runs / f"resnet native_batch_norm_backward {result}"
    for reference, suspect in pair, pair[::-1]:
        verdict = trainprobe.compare(reference, suspect)
        assert verdict.status == "diverged", verdict
        # Every layer has the fault. The first bias gradient's bound is wider than it.
        assert result == 2 or verdict.culprit.module == f"{SHORTCUT}.normalization", verdict
        assert verdict.culprit.op == "aten.native_batch_norm_backward", verdict


def test_a_result_that_was_not_compared_excuses_none_of_its_readers(runs, monkeypatch):
    """The backward calls are kept from pairing, so that the CPU's saved deviation is read."""
    monkeypatch.setattr(operators, "shared_inputs", lambda *items: items)
    verdict = trainprobe.compare(runs / "resnet cpu", runs / "resnet native_batch_norm_backward 0")
    assert verdict.status == "diverged", verdict
    assert verdict.culprit.op == "aten.native_batch_norm_backward", verdict


def test_what_kernels_leave_unwritten_is_not_compared(runs):
    assert (
        trainprobe.compare(runs / "llama fused ascend", runs / "llama again").status == "identical"
    )
    assert trainprobe.compare(runs / "resnet ascend", runs / "resnet again").passed


@pytest.mark.parametrize("stack", ON_CUDA + ON_ASCEND)
def test_it_is_no_nan_either(runs, stack):
    assert trainprobe.find_nonfinite(runs / f"llama {stack}").status == "clean"


def test_a_nan_from_a_kernel_that_writes_into_empty_is_placed(runs):
    culprit = trainprobe.find_nonfinite(runs / "nan").culprit
    assert (culprit.module, culprit.op) == ("model.norm", "unseen.EngineRMSNorm_backward")


@pytest.mark.parametrize("stack", ON_CUDA[1:] + ON_ASCEND)
def test_dropout_inside_a_kernel_is_turned_off(runs, stack):
    def hashes(run):
        step = steps_of(run)[0]
        names = (step.signature(index).name for index in range(len(step.calls)))
        losses = (x for x, name in zip(step.calls, names, strict=True) if "nll_loss" in name)
        return [step.values[call.outputs[0]].fingerprint[:8] for call in losses]

    assert hashes(runs / f"no dropout {stack}") == hashes(runs / f"llama {stack}") != []


def test_all_of_a_llamas_operators_are_checked_on_ascend(runs):
    (step,) = steps_of(runs / "checked")
    found = {(step.signature(index).name, check.result) for index, check in step.checks.items()}
    assert {result for _, result in found} <= {"passed", "exempt"}
    for name in "aten.matmul_backward", "npu.npu_fusion_attention_grad_v3":
        assert (name, "passed") in found
