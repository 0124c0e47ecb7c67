"""Across layouts, with what real training scripts do besides."""

import json

import pytest

import trainprobe
from support.jobs.habit_jobs import record
from support.paths import JOBS
from support.processes import needs_fsdp, torchrun, warm
from support.toy import assert_healthy

pytestmark = [pytest.mark.heavy, warm, needs_fsdp]

# What one process does, and what two ranks do.
HEALTHY = [
    ("language, evaluates", "language, evaluates"),
    ("language", "language, evaluates"),
    ("language", "language, uneven"),
    ("language", "language, ring"),
    ("language, chosen", "language, chosen"),
    ("language, late", "language, late"),
    ("language, late", "language, tensor, late"),
    ("language", "language, tensor"),
    ("layers", "layers, stages"),
]
# Then the module, the rank, and words of the report.
FAULTS = [
    ("language", "language, uneven, unweighted", "", 0, "number of rows or tokens"),
    ("language", "language, factor", "", 0, "2 times"),
    ("language", "language, tensor, unreduced", "body.2.attn.out", 0, "output"),
    ("language", "language, tensor, doubled", "body.2.mlp.up", 1, "result"),
    ("layers", "layers, stages, skipped", "1", 1, "no rank here does"),
    ("layers", "layers, stages, twice", "1", 1, "two stages"),
    ("layers, batch norm", "layers, batch norm", "module.1", 0, "SyncBatchNorm"),
]
BOTH_ON_TWO_RANKS = [
    ("layers, fsdp", "layers, dtensor"),  # as many weights on each rank
    ("layers, dtensor, widening, bf16", "layers, dtensor, widening"),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    one, two = map(tmp_path_factory.mktemp, ("one", "two"))
    names = {case[1] for case in HEALTHY + FAULTS}.union(*BOTH_ON_TWO_RANKS)
    torchrun(2, two, JOBS / "habit_jobs.py", two, json.dumps(sorted(names)))
    for name in {case[0] for case in HEALTHY + FAULTS}:
        record(one, name)
    return one, two


@pytest.mark.parametrize(("reference", "suspect"), HEALTHY)
def test_no_alarm(runs, reference, suspect):
    assert_healthy(trainprobe.compare(runs[0] / reference, runs[1] / suspect))


@pytest.mark.parametrize(("reference", "suspect"), BOTH_ON_TWO_RANKS)
def test_no_alarm_between_jobs(runs, reference, suspect):
    assert_healthy(trainprobe.compare(runs[1] / reference, runs[1] / suspect))


@pytest.mark.parametrize(("reference", "suspect", "module", "rank", "words"), FAULTS)
def test_fault_is_placed(runs, reference, suspect, module, rank, words):
    verdict = trainprobe.compare(runs[0] / reference, runs[1] / suspect)
    assert verdict.culprit and (verdict.culprit.module, verdict.culprit.rank) == (module, rank), (
        verdict
    )
    assert words in str(verdict)


def test_what_was_left_out_is_said(runs):
    for suspect, words in ("evaluates", "not compared"), ("uneven", "judged by its gradients"):
        assert words in str(
            trainprobe.compare(runs[0] / "language", runs[1] / f"language, {suspect}")
        )
    verdict = trainprobe.compare(runs[0] / "language", runs[1] / "language, chosen")
    assert verdict.status == "inconclusive" and "holds no values" in str(verdict), verdict
