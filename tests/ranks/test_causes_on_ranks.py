"""Collectives that are missing or come to nothing, seeds, and gradients in fewer bits."""

import pytest

import trainprobe
from support.jobs.cause_jobs import WAYS
from support.paths import JOBS
from support.processes import needs_fsdp, torchrun, warm

pytestmark = [pytest.mark.heavy, warm, needs_fsdp]


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    others = "one_seed", "one_batch", "ddp", "ddp_fp16", "fsdp", "fsdp_bf16"
    torchrun(2, folder, JOBS / "cause_jobs.py", folder, *WAYS, *others)
    return lambda reference, suspect: trainprobe.compare(folder / reference, folder / suspect)


@pytest.mark.parametrize(
    ("reference", "suspect", "dtype"),
    [
        ("in_place", "cast_by_hand", "bfloat16"),
        ("ddp", "ddp_fp16", "float16"),
        ("fsdp", "fsdp_bf16", "bfloat16"),
    ],
)
def test_gradients_sent_in_fewer_bits_pass_with_a_note(compare, reference, suspect, dtype):
    verdict = compare(reference, suspect)
    assert verdict.passed, verdict
    assert f"the suspect sends gradients in {dtype}" in str(verdict)


@pytest.mark.parametrize("reference", ["in_place", "assigned", "copied_back"])
@pytest.mark.parametrize(
    ("suspect", "words"),
    [
        ("on_a_copy", "never copied back: the gradient of 0.weight"),
        ("on_a_transposed_copy", "never copied back: the gradient of 0.weight"),
        ("never_copied_back", "never copied back: the gradient of 0.weight"),
        ("discarded", "is dropped: the gradient of 0.weight"),
        ("not_waited_for", "Call wait()"),
    ],
)
def test_the_collective_is_blamed_and_not_its_reader(compare, reference, suspect, words):
    verdict = compare(reference, suspect)
    assert verdict.culprit.kind == "communication", str(verdict)
    assert verdict.culprit.source.endswith(f"# {suspect}"), str(verdict)
    assert words in str(verdict)
    assert not verdict.further, str(verdict)


@pytest.mark.parametrize(("suspect", "weight"), [("one_left_out", "3"), ("none_at_all", "0")])
def test_a_missing_collective_names_the_weight(compare, suspect, weight):
    culprit = compare("in_place", suspect).culprit
    assert culprit.kind == "missing collective"
    assert f"the gradient of {weight}.weight misses the all_reduce" in culprit.reason


def test_a_wrapper_that_is_left_out(compare):
    assert compare("ddp", "none_at_all").culprit.kind == "missing collective"


def test_one_batch_on_all_ranks(compare):
    culprit = compare("in_place", "one_batch").culprit
    assert (culprit.kind, culprit.rank) == ("input data", 1)
    assert "DistributedSampler" in culprit.advice


def test_one_dropout_seed_on_all_ranks(compare):
    verdict = compare("in_place", "one_seed")
    assert (verdict.culprit.kind, verdict.culprit.module) == ("equal seeds", "1")
    assert "dropout" not in verdict.culprit.advice
    assert "Give one seed" in compare("one_seed", "in_place").culprit.advice
